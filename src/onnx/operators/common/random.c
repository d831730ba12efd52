// Random numbers as a function of a seed, the run counter, the enclosing loops' iterations and the element's position.
#include "onnx/import/importer.h"

static Value *word(Graph *g, uint64_t bits) { return op_integer(g, DTYPE_U64, (int64_t)bits); }

static Value *fold_down(Graph *g, Value *x, int shift) {
  return op_binary(g, SCALAR_XOR, x, op_binary(g, SCALAR_SHR, x, word(g, (uint64_t)shift)));
}

// Number `index` of the SplitMix64 series that starts at `state`.
static Value *split_mix(Graph *g, Value *state, Value *index) {
  Value *z = op_add(g, state, op_mul(g, op_cast(g, index, DTYPE_U64), word(g, 0x9E3779B97F4A7C15u)));
  z = op_mul(g, fold_down(g, z, 30), word(g, 0xBF58476D1CE4E5B9u));
  z = op_mul(g, fold_down(g, z, 27), word(g, 0x94D049BB133111EBu));
  return fold_down(g, z, 31);
}

Value *random_uniform(Lowering *l, const Shape *shape, DType type, uint64_t seed) {
  Graph *g = l->g;
  Value *state = split_mix(g, word(g, random_next(&seed)), op_size(g, run_counter(l)));
  for (const Iteration *loop = importer_of(l)->iteration; loop; loop = loop->outer)
    state = split_mix(g, state, op_size(g, loop->number));
  Value *bits = split_mix(g, state, op_reshape(g, op_iota(g, shape_count(shape)), shape));
  const int digits = type == DTYPE_F64 ? 53 : 24;
  Value *whole = op_cast(g, op_binary(g, SCALAR_SHR, bits, word(g, 64u - (unsigned)digits)), type);
  return op_binary_number(g, SCALAR_MUL, whole, 1.0 / (double)(INT64_C(1) << digits));
}
