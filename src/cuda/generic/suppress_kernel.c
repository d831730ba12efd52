// Suppression of overlapping boxes.
#include "cuda/generic/fusion.h"

enum { THREADS = 256, BOX_BYTES = 20 };

void emit_suppress(Context *context, Block *block, const Result *result) {
  Node *node = result->value->node;
  const Size rows = result->value->shape.dims[0], count = result->value->shape.dims[1];
  const Size room = size_max(size_min(count, node->as.suppress.limit), size_of(0));
  const int kept = scratch_buffer(context->backend, block, size_times(size_mul(rows, room), BOX_BYTES));
  Emitter *e = emitter_begin(context, "generic_suppress", THREADS);
  emitter_note_node(e, node);
  Index at[MAX_RANK] = {index_define(e, rows, "blockIdx.x")};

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
  emit_line(e, "suppress_row<%d>(%s, %s, (Box *)%s + (u64)blockIdx.x * %s, overlaps, read_box, read_eligible, write);",
            THREADS, emit_size(e, count), limit,
            kernel_address(e->k, NULL, DTYPE_U8, (Address){.buffer = kept}, ACCESS_BOTH), limit);
  emitter_finish(e, block, "suppress.cuh", rows, "");
}
