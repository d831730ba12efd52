#include "guard/knowledge.h"

#include <math.h>

// Rounds a range's bound outwards to four significant bits, so that the engine reveals no sample's exact value.
static double coarse(double bound, double (*outwards)(double)) {
  int exponent;
  const double fraction = frexp(bound, &exponent);
  return ldexp(outwards(16 * fraction) / 16, exponent);
}

static void write_late_sizes(json_t *about, LateValues sizes) {
  json_t *list = sizes.count ? json_put(about, "late_sizes", json_array()) : NULL;
  for (int i = 0; i < sizes.count; ++i)
    json_add(list, sizes.items[i] == UNSEEN ? json_null() : json_integer(sizes.items[i]));
}

void knowledge_write(json_t *about, const Job *job) {
  write_late_sizes(about, job->late_sizes);
  if (!job->may_use_fp16) return;
  magnitudes_write(json_put(about, "magnitudes", json_array()), &job->magnitudes);
  json_t *list = json_put(about, "input_ranges", json_array());
  for (int i = 0; i < job->subject.reference->signature.inputs.count; ++i) {
    const Span span = {fmin(job->sampled[i].low, job->recalled[i].low),
                       fmax(job->sampled[i].high, job->recalled[i].high)};
    json_t *entry = json_add(list, span.low <= span.high ? json_object() : json_null());
    if (span.low > span.high) continue;
    json_put(entry, "low", json_finite(coarse(span.low, floor)));
    json_put(entry, "high", json_finite(coarse(span.high, ceil)));
  }
}

void knowledge_recall_ranges(Job *job) {
  const json_t *list = json_object_get(job->options->about, "input_ranges");
  for (int i = 0; i < job->subject.reference->signature.inputs.count; ++i) {
    const json_t *entry = json_array_get(list, (size_t)i);
    if (json_is_object(entry))
      job->recalled[i] = (Span){json_number_field(entry, "low"), json_number_field(entry, "high")};
  }
}

void knowledge_recall_magnitudes(Job *job) {
  magnitudes_read(&job->magnitudes, json_object_get(job->options->about, "magnitudes"));
}

void knowledge_recall_late_sizes(Job *job) {
  const json_t *list = json_object_get(job->options->about, "late_sizes");
  if (json_array_size(list) != (size_t)job->late_sizes.count) return;
  for (int i = 0; i < job->late_sizes.count; ++i) {
    const json_t *entry = json_array_get(list, (size_t)i);
    // A refit must tune at the same sizes as the first build, or the engine's recorded choices would not match.
    if (json_is_integer(entry) || job->options->record.data)
      job->late_sizes.items[i] = json_is_integer(entry) ? json_integer_value(entry) : UNSEEN;
  }
}
