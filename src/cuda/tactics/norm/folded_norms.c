// The tactic that folds an RMSNorm into the products round it: see hopper_folded_norms.cuh.
#include "cuda/tactics/norm/folded_norms.h"

#include <float.h>

#include "cuda/fuser.h"
#include "ir/composites/norm.h"

extern const Tactic hopper_gated_tactic, hopper_rotary_tactic, hopper_self_attention_tactic;

enum { CHUNK_COLUMNS = 32, MOST_SLOTS = 32 };

// Readers pay for each of their results, and more with a bias, while the norm's kernel costs by the elements of its
// input. On an H100 a fold still gained where there were eight results for each of those.
enum { MOST_WORK = 8, BIASED_WORK = 3 };

// ---- In the schedule ----

static bool is_half_float(DType type) { return type == DTYPE_F16 || type == DTYPE_BF16; }

static bool is_plain_product(const Backend *backend, const Group *group) {
  if (!group || group->tactic != &hopper_gemm_tactic || group_is_late(backend, group)) return false;
  const Gemm *gemm = group->detail;
  return is_half_float(gemm->format.storage) && product_is_plain(gemm->sum.products);
}

// True if the product multiplies the whole of the norm's result, and does not read it otherwise.
static bool multiplies_rows(const Group *reader, const Operand *normalised, int axis) {
  const LinearSum *sum = &((const Gemm *)reader->detail)->sum;
  for (int i = 1; i < reader->inputs.count; ++i)
    if (reader->inputs.items[i].at.buffer == normalised->at.buffer) return false;
  return sum->product_count == 1 && sum->products[0].pointwise &&
         have_same_rows(reader->inputs.items, sum->products[0].column_axis, normalised, axis);
}

// A model may spell out the rounding that storing the result does anyway.
static Value *before_rounding(const Operand *output) {
  Value *value = output->value;
  while (node_is_map(value->node, SCALAR_CAST) && (value->type == DTYPE_F32 || value->type == output->at.type))
    value = value->node->inputs[0];
  return value;
}

// False unless all the readers suit a fold, and it pays.
static bool find_readers(Backend *backend, const Fuser *fuser, const Operand *normalised, int axis, NormFold *fold) {
  int64_t work = 0;
  const Group *reader;
  for (int i = 0; (reader = fuser_reader(fuser, normalised->at.buffer, i)); ++i) {
    if (!is_plain_product(backend, reader) || !multiplies_rows(reader, normalised, axis)) return false;
    const Gemm *gemm = reader->detail;
    work += gemm->columns.constant * (gemm->sum.bias_count ? BIASED_WORK : 1);
    vec_push(backend->arena, &fold->readers, fuser_pending(fuser, reader));
  }
  return work <= (int64_t)MOST_WORK * fold->columns;
}

static void offer(Backend *backend, Fuser *fuser, const Group *generic) {
  Norm norm;
  if (generic->tactic != &generic_tactic || generic->outputs.count != 1) return;
  const Operand *output = generic->outputs.items;
  if (!match_norm(before_rounding(output), &norm) || norm.centres || __builtin_popcount(norm.axes) != 1 ||
      !(norm.epsilon >= FLT_MIN))
    return;
  const int axis = __builtin_ctz(norm.axes);
  Operand input = {.value = norm.input};
  if (!group_find_operand(generic, norm.input, &input.at) || !is_half_float(input.at.type)) return;
  const Group *writer = fuser_writer(fuser, &input);
  if (!is_plain_product(backend, writer) || !gemm_writes_rows_of(writer, &input, axis) ||
      !have_same_rows(&input, axis, output, axis))
    return;
  const Gemm *gemm = writer->detail;
  NormFold fold = {.pending = fuser_pending(fuser, generic),
                   .writer = fuser_pending(fuser, writer),
                   .input_buffer = input.at.buffer,
                   .output_buffer = output->at.buffer,
                   .rows = epilogue_rows(&gemm->epilogue),
                   .columns = (int)gemm->columns.constant,
                   .epsilon = norm.epsilon};
  if (fold.columns % CHUNK_COLUMNS == 0 && fuser_is_temporary(fuser, input.at.buffer) &&
      fuser_is_temporary(fuser, output->at.buffer) && find_readers(backend, fuser, output, axis, &fold))
    vec_push(backend->arena, &backend->norm_folds, fold);
}

const Tactic hopper_folded_norm_tactic = {.name = "hopper_folded_norm", .tier = TIER_HOPPER, .offer = offer};

// ---- Among the tuner's choices ----

static bool can_read(const SettledKernel *kernel) {
  const Tactic *tactic = kernel ? kernel->group->tactic : NULL;
  return tactic == &hopper_gemm_tactic || tactic == &hopper_gated_tactic || tactic == &hopper_rotary_tactic ||
         tactic == &hopper_self_attention_tactic;
}

bool norm_fold_prepare(Backend *backend, NormFold *fold, const SettledKernel *const *kernels) {
  const SettledKernel *writer = kernels[fold->writer];
  if (!writer || writer->group->tactic != &hopper_gemm_tactic) return false;
  vec_each (reader, &fold->readers) {
    if (!can_read(kernels[*reader])) return false;
  }
  const Tiling tiling = tiling_of(&writer->configuration);
  fold->slot_columns = (int)max_i64(tiling.columns / tiling.split, 4ll * gemm_width(writer->group));
  fold->slots = (int)ceil_div(fold->columns, fold->slot_columns);
  if (fold->slots > MOST_SLOTS) return false;
  fold->squares_buffer = plan_add_buffer(backend->plan, BUFFER_ACTIVATION, 0,
                                         size_times(fold->rows, fold->slots * (int64_t)sizeof(float)));
  return true;
}

const Group *group_with_folding(Backend *backend, const Group *group, const Folding *folding) {
  Group folded = *group;
  folded.folding = arena_copy(backend->arena, folding, sizeof *folding);
  folded.inputs.items = arena_copy(backend->arena, group->inputs.items, (size_t)group->inputs.count * sizeof(Operand));
  folded.inputs.capacity = folded.inputs.count;
  vec_each (input, &folded.inputs) {
    if (folding->input && input->at.buffer == folding->input->output_buffer)
      input->at.buffer = folding->input->input_buffer;
  }
  return arena_copy(backend->arena, &folded, sizeof folded);
}

// ---- The kernel ----

static const char *squares_of(KernelWriter *k, const NormFold *fold, Access access) {
  return fold ? kernel_address(k, NULL, DTYPE_F32, (Address){.buffer = fold->squares_buffer}, access) : "nullptr";
}

void folding_write(KernelWriter *k, const Group *product) {
  const NormFold *input = product->folding->input, *output = product->folding->output;
  const char *read = squares_of(k, input, ACCESS_READ), *written = squares_of(k, output, ACCESS_WRITE);
  kernel_int(k, "slot_rows", epilogue_rows(&((const Gemm *)product->detail)->epilogue));
  kernel_define(k, "INPUT_COLUMNS", input ? input->columns : 0);
  kernel_define(k, "INPUT_SLOTS", input ? input->slots : 0);
  kernel_define(k, "OUTPUT_SLOT_COLUMNS", output ? output->slot_columns : 0);
  text_printf(&k->code,
              "#define EPSILON %s\n"
              "DEVICE const f32 *input_squares(const Arguments &args) { return %s; }\n"
              "DEVICE f32 *output_squares(const Arguments &args) { return %s; }\n"
              "template <class Packed> DEVICE f32 decode_output(const Packed &packed, int i) { return %s; }\n",
              input ? kernel_literal(k, DTYPE_F32, &input->epsilon) : "0", read, written,
              output ? column_as_float(k, product->outputs.items[0].at.type, "packed") : "0");
}

const char *folding_describe(Arena *arena, const Folding *folding) {
  if (!folding) return "";
  return arena_printf(arena, "%s%s", folding->input ? ", normalises its input" : "",
                      folding->output ? ", sums squares" : "");
}
