#include "cuda/tune/record.h"

#include <limits.h>

#include "cuda/codegen/compiler.h"
#include "plan/format.h"

enum { RECORD_VERSION = 1 };

static void put_digest(Text *out, Digest digest) {
  put_int(out, (int64_t)digest.low);
  put_int(out, (int64_t)digest.high);
}

static Digest get_digest(Decoder *in) {
  const uint64_t low = (uint64_t)get_int(in);
  return (Digest){low, (uint64_t)get_int(in)};
}

Bytes record_write(const Backend *backend) {
  const Target *target = &backend->target;
  Text out = {.arena = backend->arena};
  const int64_t heading[] = {RECORD_VERSION,
                             target->processors,
                             target->block_shared_bytes,
                             target->processor_shared_bytes,
                             target->l2_bytes,
                             backend->record->choices.count};
  for (int i = 0; i < COUNT_OF(heading); ++i) put_int(&out, heading[i]);
  vec_each (choice, &backend->record->choices) {
    put_digest(&out, choice->key);
    put_int(&out, (int64_t)(choice->microseconds * 1000 + 0.5));
    put_int(&out, COUNT_OF(choice->configuration.knobs));
    for (int k = 0; k < COUNT_OF(choice->configuration.knobs); ++k) put_int(&out, choice->configuration.knobs[k]);
  }
  // The plan has dropped and reordered its kernels, but they still point to their sources' cubins.
  Table sources = {.arena = backend->arena};
  vec_each (source, &backend->sources) table_put_pointer(&sources, (*source)->cubin.data, *source);
  vec_each (kernel, &backend->plan->kernels)
    put_digest(&out, compiler_key(backend->compiler, table_get_pointer(&sources, kernel->cubin.data)));
  return (Bytes){(const uint8_t *)out.chars, out.length};
}

static Timing get_choice(Decoder *in) {
  Timing choice = {.key = get_digest(in)};
  const int64_t nanoseconds = get_int(in);
  expect(nanoseconds >= 0 && nanoseconds < MOST_TUNED_NANOSECONDS, "tuned time");
  choice.microseconds = (double)nanoseconds / 1000;
  for (int k = 0, count = get_count(in); k < count; ++k) {
    const int knob = get_bounded(in, INT_MIN, INT_MAX, "tuned setting");
    if (k < COUNT_OF(choice.configuration.knobs)) choice.configuration.knobs[k] = knob;
  }
  return choice;
}

Record *record_read(Arena *arena, const CudaOptions *options, Compiler *compiler) {
  Decoder in = {arena, options->record.data, options->record.data + options->record.size};
  if (get_int(&in) != RECORD_VERSION)
    fail(FERRULE_UNSUPPORTED, "the engine is from a later release, which is needed to refit it");
  Record *record = arena_new(arena, Record, 1);
  Target *target = &record->target;
  *target = target_typical(options->arch);
  target->name = "the card that the engine was built for";
  target->processors = get_bounded(&in, 1, 1 << 16, "number of multiprocessors");
  target->block_shared_bytes = get_bounded(&in, 48 << 10, 1 << 20, "amount of shared memory");
  target->processor_shared_bytes = get_bounded(&in, 48 << 10, 1 << 20, "amount of shared memory");
  target->l2_bytes = get_bounded(&in, 1, INT_MAX, "size of the cache");
  for (int left = get_count(&in); left; --left) vec_push(arena, &record->choices, get_choice(&in));
  vec_each (kernel, &options->recorded_plan->kernels) compiler_adopt(compiler, get_digest(&in), kernel->cubin);
  return record;
}
