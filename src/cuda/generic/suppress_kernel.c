// Suppression of overlapping boxes.
#include "cuda/generic/fusion.h"

// The scratch memory has the counter that hands out chunks, and then each chunk's verdicts.
enum { THREADS = 512, CHUNK = 256, COUNTER_WORDS = 4, VERDICT_WORDS = CHUNK / 16 };

void emit_suppress(Context *context, Block *block, const Result *result) {
  Node *node = result->value->node;
  const Size rows = result->value->shape.dims[0], count = result->value->shape.dims[1];
  const Size room = size_max(size_min(count, node->as.suppress.limit), size_of(0));
  const Size chunks = size_ceil_div(count, size_of(CHUNK)), blocks = size_mul(rows, chunks);
  const Size bytes = size_times(size_plus(size_times(blocks, VERDICT_WORDS), COUNTER_WORDS), sizeof(uint32_t));
  const Address scratch = {.buffer = scratch_buffer(context->backend, block, bytes)};
  Step *fill = plan_add_step(context->backend->plan, block, STEP_FILL);
  fill->to = scratch;
  fill->size = bytes;

  Emitter *e = emitter_begin(context, "generic_suppress", THREADS);
  emitter_note_node(e, node);
  const char *words = kernel_address(e->k, NULL, DTYPE_U32, scratch, ACCESS_BOTH), *row_count = emit_size(e, rows);
  emit_line(e, "const u32 ticket = suppress_ticket(%s), row = ticket %% (u32)%s;", words, row_count);
  Index at[MAX_RANK] = {index_define(e, rows, "row")};

  emit_open(e, "const auto read_box = [&](Index i)");
  at[1] = index_define(e, count, "i");
  const Overlap measure = node->as.suppress.measure;
  emit_line(e, "Box box = {};");
  for (int i = 0; i < overlap_fields(measure); ++i) {
    at[2] = index_of(size_of(i));
    emit_line(e, "box.at[%d] = %s;", i, emit_element(e, node->inputs[0], at, ALWAYS).text);
  }
  emit_line(e, "return box;");
  emit_close_function(e);

  emit_open(e, "const auto read_eligible = [&](Index i) -> bool");
  at[1] = index_define(e, count, "i");
  emit_line(e, "return %s;", emit_element(e, node->inputs[1], at, ALWAYS).text);
  emit_close_function(e);

  emit_open(e, "const auto write = [&](Index i, boolean alive)");
  at[1] = index_define(e, count, "i");
  emit_store(e, result->value, &result->at, at, (Expression){"alive", false}, ALWAYS);
  emit_close_function(e);

  const char *threshold = emit_element(e, node->inputs[2], at, ALWAYS).text, *limit = emit_size(e, room);
  static const char *const measures[] = {"of_areas", "of_pixels", "as_in_caffe", "of_gaussians"};
  emit_line(e, "const auto overlaps = [&](Box a, Box b) { return overlap_%s(a, b) > %s; };", measures[measure],
            threshold);
  emit_line(e, "u32 *const verdicts = %s + %d + (u64)row * %s * %d;", words, COUNTER_WORDS, emit_size(e, chunks),
            VERDICT_WORDS);
  emit_line(e, "suppress_chunk<%d, %d>(ticket / (u32)%s, %s, %s, verdicts, overlaps, read_box, read_eligible, write);",
            THREADS, CHUNK, row_count, emit_size(e, count), limit);
  emitter_finish(e, block, "suppress.cuh", blocks, "");
}
