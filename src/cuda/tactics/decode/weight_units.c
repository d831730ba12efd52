#include "cuda/tactics/decode/weight_units.h"

#include <math.h>

#include "base/parallel.h"
#include "cuda/codegen/wgmma.h"
#include "cuda/tactics/matmul/packing.h"
#include "ir/arithmetic.h"
#include "ir/scalar_math.h"

// A task's columns fill the cache lines of a [K, N] matrix of bytes.
enum { TASK_COLUMNS = 128, TASK_DEPTH = 2048, SMALLEST_BLOCK = 16, MOST_ELEMENTS = INT32_MAX };

static Value *weight_of(const Node *node) { return node->inputs[1]; }

DType unit_operand_type(UnitFormat format) {
  return format.operand == OPERAND_F16 ? DTYPE_F16 : format.operand == OPERAND_BF16 ? DTYPE_BF16 : DTYPE_F32;
}

// ---- Reading ----

// A piece of one expert's matrix.
typedef struct Piece {
  int64_t expert, column, columns, channel, channels;
} Piece;

static int64_t tasks_along(int64_t extent, int64_t each) { return ceil_div(extent, each); }

static int64_t task_count(const UnitWeights *w) {
  return w->experts * tasks_along(w->columns, TASK_COLUMNS) * tasks_along(w->depth, TASK_DEPTH);
}

static Piece piece_of_task(const UnitWeights *w, int64_t task) {
  const int64_t deep = tasks_along(w->depth, TASK_DEPTH), wide = tasks_along(w->columns, TASK_COLUMNS);
  Piece piece = {task / deep / wide, task / deep % wide * TASK_COLUMNS, 0, task % deep * TASK_DEPTH, 0};
  piece.columns = min_i64(TASK_COLUMNS, w->columns - piece.column);
  piece.channels = min_i64(TASK_DEPTH, w->depth - piece.channel);
  return piece;
}

// A field at every `step`th channel, as [TASK_COLUMNS][TASK_DEPTH / step], with zeros past the piece's ends.
static void *read_piece(Arena *arena, const UnitWeights *w, const Piece *piece, WeightField field, DType type,
                        int64_t step) {
  Value *weight = weight_of(w->node);
  const int last = weight->shape.rank - 1;
  int64_t dims[MAX_RANK];
  for (int axis = 0; axis <= last; ++axis) dims[axis] = 1;
  dims[last - 1] = ceil_div(piece->channels, step);
  dims[last] = piece->columns;
  Tensor to = tensor_shaped(type, last + 1, dims);
  to.strides[last - 1] = 1;
  to.strides[last] = TASK_DEPTH / step;
  to.data = arena_alloc(arena, (size_t)(round_up(piece->columns, UNIT_COLUMNS) * (TASK_DEPTH / step)),
                        (size_t)dtype_bytes(type));
  WeightPart where = {.start = {piece->expert}};
  where.start[last - 1] = piece->channel;
  where.step[last - 1] = step;
  where.start[last] = piece->column;
  weight_read(memory_create(arena), weight, field, &where, &to);
  return to.data;
}

static int64_t block_of(UnitFormat format) { return QUANTISED_UNIT_DEPTH / format.scales; }

// ---- The format ----

// What the scales and the zero points of one task span.
typedef struct Span {
  float largest_scale, lowest_zero, highest_zero;
  bool fractional;
} Span;

typedef struct Surveying {
  const UnitWeights *weights;
  Span *spans;
} Surveying;

static void survey_task(void *argument, int64_t task) {
  const Surveying *s = argument;
  const Piece piece = piece_of_task(s->weights, task);
  const int64_t block = block_of(s->weights->format), blocks = ceil_div(piece.channels, block);
  Arena *arena = arena_open();
  const float *scales = read_piece(arena, s->weights, &piece, WEIGHT_SCALES, DTYPE_F32, block);
  const float *zeros = read_piece(arena, s->weights, &piece, WEIGHT_ZERO_POINTS, DTYPE_F32, block);
  Span span = {0, INFINITY, -INFINITY, false};
  for (int64_t column = 0; column < piece.columns; ++column)
    for (int64_t i = column * (TASK_DEPTH / block), end = i + blocks; i < end; ++i) {
      span.largest_scale = fabsf(scales[i]) > span.largest_scale ? fabsf(scales[i]) : span.largest_scale;
      span.lowest_zero = zeros[i] < span.lowest_zero ? zeros[i] : span.lowest_zero;
      span.highest_zero = zeros[i] > span.highest_zero ? zeros[i] : span.highest_zero;
      span.fractional |= !(fabsf(zeros[i]) < 1 << 20 && zeros[i] == (float)(int)zeros[i]);
    }
  s->spans[task] = span;
  arena_close(arena);
}

static Span survey(const UnitWeights *w) {
  Arena *arena = arena_open();
  Surveying s = {w, arena_new(arena, Span, task_count(w))};
  parallel_for(task_count(w), survey_task, &s);
  Span all = s.spans[0];
  for (const Span *span = s.spans + 1; span < s.spans + task_count(w); ++span)
    all = (Span){fmaxf(all.largest_scale, span->largest_scale), fminf(all.lowest_zero, span->lowest_zero),
                 fmaxf(all.highest_zero, span->highest_zero), all.fractional || span->fractional};
  arena_close(arena);
  return all;
}

static const float e2m1_levels[LEVELS] = {0, 0.5f, 1, 1.5f, 2, 3, 4, 6, -0.f, -0.5f, -1, -1.5f, -2, -3, -4, -6};

// Returns the largest magnitude that a code less its zero point can have, or 0 for codes that the kernels lack.
static double describe_codes(UnitWeights *w, WeightForm form) {
  UnitFormat *f = &w->format;
  f->bits = form.type == DTYPE_U4 || form.type == DTYPE_I4 || form.type == DTYPE_F4_E2M1 ? 4 : 8;
  w->levels = form.type == DTYPE_F4_E2M1 ? e2m1_levels : form.levels;
  f->code = w->levels ? CODE_LEVEL : form.type == DTYPE_F8_E4M3FN ? CODE_E4M3 : CODE_INTEGER;
  if (f->code == CODE_INTEGER) {
    w->code_bias = (int)-dtype_info(form.type)->lowest;
    return dtype_is_integer(form.type) ? 1 << f->bits : 0;
  }
  double largest = f->code == CODE_E4M3 ? dtype_info(form.type)->highest : 0;
  for (int i = 0; w->levels && i < LEVELS; ++i) largest = fmax(largest, fabsf(w->levels[i]));
  return form.has_zero_points ? 0 : largest;
}

static bool describe_quantised(UnitWeights *w) {
  enum { LARGEST_EXPONENT = 12, MOST_SHIFT = 100 }; // of a weight in float16, and of its scaling
  Value *weight = weight_of(w->node);
  UnitFormat *f = &w->format;
  const int64_t block = weight_block(weight, weight->shape.rank - 2);
  double reach = describe_codes(w, weight_form(weight));
  if (reach == 0 || (block < w->depth && block % SMALLEST_BLOCK)) return false;
  for (f->scales = 1; block < w->depth && block % block_of(*f);) f->scales *= 2;
  const Span span = survey(w);
  const float lowest = span.lowest_zero + (float)w->code_bias, highest = span.highest_zero + (float)w->code_bias;
  const bool are_codes = !span.fractional && lowest >= 0 && highest < (float)(1 << f->bits);
  f->zero_points = f->code == CODE_INTEGER && !(are_codes && lowest == highest);
  f->zero_point = f->code == CODE_INTEGER && !f->zero_points ? (int)lowest : 0;
  f->halves = f->operand == OPERAND_F16 && f->code == CODE_INTEGER && are_codes;
  if (f->zero_points && !are_codes) reach += fmaxf(fabsf(lowest), fabsf(highest));
  int exponent = LARGEST_EXPONENT;
  if (f->operand == OPERAND_F16 && isnormal(reach * span.largest_scale)) frexp(reach * span.largest_scale, &exponent);
  w->exponent = (int)max_i64(min_i64(LARGEST_EXPONENT - exponent, MOST_SHIFT), -MOST_SHIFT);
  return true;
}

static bool describe(const Target *target, UnitWeights *w) {
  const Node *node = w->node;
  if (!product_has_matrix(node) || node->arithmetic >= ARITHMETIC_I8) return false;
  const Shape *shape = &weight_of(node)->shape;
  w->experts = node->op == OP_ROUTED ? shape->dims[0].constant : 1;
  w->depth = shape->dims[shape->rank - 2].constant;
  w->columns = shape->dims[shape->rank - 1].constant;
  if (w->experts * round_up(w->columns, UNIT_COLUMNS) > MOST_ELEMENTS / UNIT_ROW_BYTES || w->depth > MOST_ELEMENTS / 4)
    return false;
  const DType type = operand_format(node->arithmetic).storage;
  w->format.operand = !type || !target_multiplies(target, type) ? OPERAND_EXACT
                      : type == DTYPE_F16                       ? OPERAND_F16
                      : type == DTYPE_BF16                      ? OPERAND_BF16
                                                                : OPERAND_TF32;
  if (product_is_quantised(node) && describe_quantised(w)) return true;
  *w = (UnitWeights){w->arena, w->node, w->experts, w->depth, w->columns, .format = {.operand = w->format.operand}};
  return true;
}

UnitWeights *unit_weights_of(Backend *backend, Node *node) {
  UnitWeights *w = table_get_pointer(&backend->unit_weights, node);
  if (!w) {
    w = arena_new(backend->arena, UnitWeights, 1);
    *w = (UnitWeights){.arena = backend->arena, .node = node};
    if (!describe(&backend->target, w)) w->node = NULL;
    table_put_pointer(&backend->unit_weights, node, w);
  }
  return w->node ? w : NULL;
}

// ---- Packing ----

typedef struct Packing {
  const UnitWeights *weights;
  uint8_t *bytes;
} Packing;

static int64_t first_column(const UnitWeights *w, const Piece *piece) {
  return piece->expert * round_up(w->columns, UNIT_COLUMNS) + piece->column;
}

static void pack_plain(void *argument, int64_t task) {
  const Packing *packing = argument;
  const UnitWeights *w = packing->weights;
  const Piece piece = piece_of_task(w, task);
  const DType type = unit_operand_type(w->format);
  const int64_t size = dtype_bytes(type), steps = ceil_div(piece.channels * size, UNIT_ROW_BYTES);
  Arena *arena = arena_open();
  uint8_t *values = read_piece(arena, w, &piece, WEIGHT_VALUES, type, 1);
  for (int64_t i = 0; w->format.operand == OPERAND_TF32 && i < piece.columns * TASK_DEPTH; ++i)
    ((float *)values)[i] = tf32_round(((float *)values)[i]);
  for (int64_t step = 0; step < steps; ++step)
    for (int64_t column = 0; column < piece.columns; ++column)
      memcpy(packing->bytes + (piece.channel * size / UNIT_ROW_BYTES + step) * w->format.step_stride +
                 (first_column(w, &piece) + column) * UNIT_ROW_BYTES,
             values + column * TASK_DEPTH * size + step * UNIT_ROW_BYTES, UNIT_ROW_BYTES);
  arena_close(arena);
}

// `codes` is the unit's corner in a piece. weight_units.cuh gives the order.
static void pack_codes(const UnitWeights *w, const uint8_t *codes, uint8_t *unit) {
  enum { LANES = 32, GROUPS = 4, REGISTERS = 4 };
  const bool halves = operand_bytes(w->format) == 2;
  const int mask = (1 << w->format.bits) - 1, lane_step = halves ? 2 : 1, register_step = halves ? 8 : 4,
            high_step = halves ? 1 : 8;
  for (int lane = 0; lane < LANES; ++lane)
    for (int group = 0; group < GROUPS; ++group) {
      uint32_t words[2] = {0};
      for (int i = 0; i < REGISTERS; ++i) {
        const uint8_t *at = codes + (int64_t)(lane / 4 + i % 2 * 8) * TASK_DEPTH +
                            (16 * group + i / 2 * register_step + lane % 4 * lane_step);
        const uint32_t low = (uint32_t)((at[0] + w->code_bias) & mask),
                       high = (uint32_t)((at[high_step] + w->code_bias) & mask);
        if (w->format.bits == 4)
          words[0] |= (low | high << 16) << 4 * i;
        else
          words[i / 2] |= (low | high << 8) << 16 * (i % 2);
      }
      const int word = group * w->format.bits / 4;
      memcpy(unit + (int64_t)(word / 4 * LANES + lane) * 16 + (int64_t)(word % 4) * 4, words, (size_t)w->format.bits);
    }
}

// `scales` and `zeros` are the unit's corners in a piece.
static void pack_parameters(const UnitWeights *w, const float *scales, const float *zeros, uint8_t *unit) {
  const UnitFormat *f = &w->format;
  const float scaling = ldexpf(1, w->exponent);
  uint8_t *scale_bytes = unit + unit_code_bytes(*f), *zero_bytes = scale_bytes + unit_scale_bytes(*f);
  for (int column = 0; column < UNIT_COLUMNS; ++column)
    for (int block = 0; block < f->scales; ++block) {
      const int64_t from = column * (TASK_DEPTH / block_of(*f)) + block,
                    to = (column % 8 * f->scales + block) * 2 + column / 8;
      const float scale = scales[from] * scaling, zero = zeros ? zeros[from] + (float)w->code_bias : 0;
      const float planted = f->bits == 4 && column >= 8 ? 64 : 1024; // see expand_pairs
      if (f->halves) ((f16 *)scale_bytes)[to] = f16_encode(scale);
      if (f->halves && zeros) ((f16 *)zero_bytes)[to] = f16_encode(-(planted + zero));
      if (!f->halves) ((float *)scale_bytes)[to] = scale;
      if (!f->halves && zeros) ((float *)zero_bytes)[to] = zero;
    }
}

static void pack_quantised(void *argument, int64_t task) {
  const Packing *packing = argument;
  const UnitWeights *w = packing->weights;
  const Piece piece = piece_of_task(w, task);
  const int64_t block = block_of(w->format), units = ceil_div(w->depth, QUANTISED_UNIT_DEPTH);
  Arena *arena = arena_open();
  const uint8_t *codes = read_piece(arena, w, &piece, WEIGHT_CODES, weight_form(weight_of(w->node)).type, 1);
  const float *scales = read_piece(arena, w, &piece, WEIGHT_SCALES, DTYPE_F32, block);
  const float *zeros =
      w->format.zero_points ? read_piece(arena, w, &piece, WEIGHT_ZERO_POINTS, DTYPE_F32, block) : NULL;
  for (int64_t column = 0; column < piece.columns; column += UNIT_COLUMNS)
    for (int64_t channel = 0; channel < piece.channels; channel += QUANTISED_UNIT_DEPTH) {
      const int64_t tile = (first_column(w, &piece) + column) / UNIT_COLUMNS, corner = column * TASK_DEPTH + channel;
      uint8_t *unit =
          packing->bytes + (tile * units + (piece.channel + channel) / QUANTISED_UNIT_DEPTH) * unit_bytes(w->format);
      pack_codes(w, codes + corner, unit);
      pack_parameters(w, scales + corner / block, zeros ? zeros + corner / block : NULL, unit);
    }
  arena_close(arena);
}

static bool adopt_packing(const Backend *backend, UnitWeights *w) {
  const PackedMatrix *packed = product_packed(backend, w->node);
  if (!packed || w->format.code != CODE_NONE || packed->type != unit_operand_type(w->format) ||
      packed->layout.step_bytes > UNIT_ROW_BYTES || packed->layout.step_stride > INT32_MAX ||
      packed->layout.row_stride > INT32_MAX)
    return false;
  w->format.row_bytes = packed->layout.step_bytes;
  w->format.step_stride = (int)packed->layout.step_stride;
  w->format.row_stride = (int)packed->layout.row_stride;
  w->format.steps = (int)ceil_div(w->depth * dtype_bytes(packed->type), packed->layout.step_bytes);
  w->format.swizzled = packed->layout.swizzled;
  w->format.interleaved = packed->layout.width;
  w->bytes = packed->bytes;
  return true;
}

static void pack_own(UnitWeights *w) {
  UnitFormat *f = &w->format;
  const int64_t tiles = w->experts * ceil_div(w->columns, UNIT_COLUMNS), units = ceil_div(w->depth, unit_depth(*f));
  if (f->code == CODE_NONE)
    *f = (UnitFormat){.operand = f->operand,
                      .row_bytes = UNIT_ROW_BYTES,
                      .step_stride = (int)(tiles * unit_bytes(*f)),
                      .row_stride = UNIT_ROW_BYTES,
                      .steps = (int)units};
  const size_t size = (size_t)(tiles * units * unit_bytes(*f));
  Packing packing = {w, arena_alloc(w->arena, size, 1)};
  parallel_for(task_count(w), f->code == CODE_NONE ? pack_plain : pack_quantised, &packing);
  weight_release_pages(weight_of(w->node));
  w->bytes = (Bytes){packing.bytes, size};
}

void unit_weights_pack(Backend *backend, UnitWeights *const *matrices, int count) {
  bool alike = true;
  for (int i = 0; i < count; ++i) {
    if (!matrices[i]->bytes.size && !adopt_packing(backend, matrices[i])) pack_own(matrices[i]);
    alike &= !memcmp(&matrices[i]->format, &matrices[0]->format, sizeof(UnitFormat));
  }
  for (int i = 0; !alike && i < count; ++i) pack_own(matrices[i]);
}

// ---- Kernels ----

const char *unit_weights_describe(KernelWriter *k, const UnitWeights *w) {
  static const char *const operands[] = {"f16", "bf16", "tf32", "f32"};
  const UnitFormat *f = &w->format;
  if (f->code == CODE_NONE) return operands[f->operand];
  return kernel_text(k, "%s from %d bits", operands[f->operand], f->bits);
}

void unit_weights_write(KernelWriter *k, const UnitWeights *w, int matrix) {
  static const float no_levels[LEVELS];
  kernel_weights(k, kernel_text(k, "weights%d", matrix), DTYPE_U8, w->bytes);
  kernel_int(k, kernel_text(k, "unscale%d", matrix), size_of(bits_of_float(ldexpf(1, -w->exponent))));
  if (!matrix)
    kernel_weights(k, "levels", DTYPE_F32,
                   (Bytes){(const uint8_t *)(w->levels ? w->levels : no_levels), sizeof no_levels});
}
