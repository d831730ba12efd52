#include "job/verdict.h"

#include <math.h>
#include <string.h>

void verdict_note(Verdict *verdict, const char *format, ...) {
  Text text = {.arena = verdict->arena};
  va_list arguments;
  va_start(arguments, format);
  text_vprintf(&text, format, arguments);
  va_end(arguments);
  vec_each (note, &verdict->unchecked)
    if (!strcmp(*note, text_string(&text))) return;
  vec_push(verdict->arena, &verdict->unchecked, text_string(&text));
}

// Two digits, so that the last bits of a host's arithmetic seldom reach the engine file.
static double rounded(double error) {
  if (!isfinite(error) || error < 1e-20) return isfinite(error) ? 0 : error;
  const double scale = pow(10, 1 - floor(log10(error)));
  return round(error * scale) / scale;
}

static Difference overall(const Verdict *verdict) {
  Difference most = {0};
  for (int i = 0; verdict->outputs && i < verdict->signature->outputs.count; ++i) {
    most.relative = fmax(most.relative, verdict->outputs[i].relative);
    most.worst = fmax(most.worst, verdict->outputs[i].worst);
  }
  return most;
}

static const Source *departure_source(const Departure *departure) {
  const Origin *origin = &departure->value->node->origin;
  return origin->count ? origin->sources[origin->count - 1] : NULL;
}

static void print_miss(Text *text, const Verdict *verdict) {
  text_printf(text, "%s", verdict->miss);
  if (verdict->departure.value) {
    const Source *source = departure_source(&verdict->departure);
    text_printf(text, ". The first tensor that departs is '%s'", verdict->departure.name);
    if (source) text_printf(text, ", from node '%s' (%s)", source->name, source->op_type);
  }
  vec_each (culprit, &verdict->culprits)
    text_printf(text, "%s %s '%s'", culprit == verdict->culprits.items ? ". At fault:" : ",", culprit->kind,
                culprit->name);
}

static void print_reservations(Text *text, const Verdict *verdict) {
  int worst = -1;
  for (int i = 0; verdict->excuses && i < verdict->signature->outputs.count; ++i)
    if (verdict->excuses[i] && (worst < 0 || verdict->outputs[i].relative > verdict->outputs[worst].relative))
      worst = i;
  if (worst >= 0)
    text_printf(text, "; in output '%s', %s", verdict->signature->outputs.items[worst].name, verdict->excuses[worst]);
  if (verdict->blind_spot) text_printf(text, "; not checked: %s", verdict->blind_spot);
}

const char *verdict_summary(const Verdict *verdict) {
  Text text = {.arena = verdict->arena};
  if (verdict->status == VERDICT_UNCHECKED) {
    const char *first = verdict->unchecked.count ? verdict->unchecked.items[0] : "nothing ran";
    text_printf(&text, "unchecked: %s", verdict->blind_spot ? verdict->blind_spot : first);
  } else if (verdict->status == VERDICT_FAILED) {
    text_printf(&text, "the engine disagrees with the model: ");
    print_miss(&text, verdict);
  } else {
    text_printf(&text, "agrees with the %smodel on %s (relative error %.2g, limit %g)%s",
                verdict->calibrated ? "quantised " : "", verdict->seeded ? "seeded data" : "the samples",
                rounded(overall(verdict).relative), verdict->limits.relative,
                verdict->place == ON_SIMULATION ? "; kernels unchecked" : "");
    if (verdict->calibrated && isfinite(verdict->source_error))
      text_printf(&text, "; quantising itself makes an error of %.2g", rounded(verdict->source_error));
    print_reservations(&text, verdict);
    if (verdict->status == VERDICT_REPAIRED) {
      text_printf(&text, ", after a repair: ");
      print_miss(&text, verdict);
    }
  }
  return text_string(&text);
}

static void write_errors(json_t *object, Difference difference) {
  json_put(object, "relative_error", json_finite(rounded(difference.relative)));
  json_put(object, "worst_error", json_finite(rounded(difference.worst)));
}

static void write_runs(json_t *object, const Verdict *verdict) {
  const Signature *signature = verdict->signature;
  json_t *runs = json_put(object, "runs", json_array());
  vec_each (inputs, &verdict->runs) {
    json_t *run = json_add(runs, json_object());
    for (int i = 0; i < signature->inputs.count; ++i)
      json_put(run, signature->inputs.items[i].name, json_extents((*inputs)[i].rank, (*inputs)[i].dims));
  }
  json_t *limits = json_put(object, "limits", json_object());
  write_errors(limits, (Difference){.relative = verdict->limits.relative, .worst = verdict->limits.worst});
  write_errors(object, verdict->outputs ? overall(verdict) : (Difference){.relative = NAN, .worst = NAN});
  json_t *outputs = json_put(object, "outputs", json_array());
  for (int i = 0; verdict->outputs && i < signature->outputs.count; ++i) {
    json_t *output = json_add(outputs, json_object());
    json_put(output, "name", json_text(signature->outputs.items[i].name));
    write_errors(output, verdict->outputs[i]);
    json_put(output, "passed", json_boolean(!verdict->outputs[i].problem));
    json_put(output, "problem", json_text(verdict->outputs[i].problem));
    json_put(output, "excuse", json_text(verdict->excuses[i]));
  }
}

static void write_blame(json_t *object, const Verdict *verdict) {
  json_t *departure = json_put(object, "first_departure", verdict->departure.value ? json_object() : json_null());
  if (verdict->departure.value) {
    const Source *source = departure_source(&verdict->departure);
    json_put(departure, "tensor", json_text(verdict->departure.name));
    json_put(departure, "node", json_text(source ? source->name : NULL));
    json_put(departure, "op_type", json_text(source ? source->op_type : NULL));
    json_put(departure, "relative_error", json_finite(rounded(verdict->departure.relative)));
  }
  json_t *culprits = json_put(object, "culprits", json_array());
  vec_each (culprit, &verdict->culprits) {
    json_t *entry = json_add(culprits, json_object());
    json_put(entry, "kind", json_text(culprit->kind));
    json_put(entry, "name", json_text(culprit->name));
  }
}

void verdict_write(json_t *object, const Verdict *verdict) {
  static const char *const statuses[] = {"unchecked", "passed", "repaired", "failed"};
  static const char *const places[] = {"cpu", "cuda", "simulation", "simulation"};
  const bool ran = verdict->runs.count > 0;
  json_put(object, "status", json_text(statuses[verdict->status]));
  json_put(object, "summary", json_text(verdict_summary(verdict)));
  json_put(object, "data", json_text(!ran ? NULL : verdict->seeded ? "seeded" : "samples"));
  json_put(object, "ran_on", json_text(places[verdict->place]));
  json_put(object, "kernels",
           json_text(verdict->place == ON_CPU          ? "none"
                     : verdict->place == ON_GPU && ran ? "checked"
                                                       : "unchecked"));
  json_put(object, "kernels_checked", json_integer(verdict->kernels_checked));
  write_runs(object, verdict);
  json_t *unchecked = json_put(object, "unchecked", json_array());
  vec_each (note, &verdict->unchecked) json_add(unchecked, json_text(*note));
  write_blame(object, verdict);
}
