// The page itself is in page/. It draws everything from the description, which goes into it as JSON.
#include <stdlib.h>
#include <string.h>

#include "cli/commands/description.h"
#include "cli/files/files.h"

static const char page[] = {
#include "page.inc"
    0};

static Bytes bytes_of(const char *text, size_t size) { return (Bytes){(const uint8_t *)text, size}; }

// With no "<" in it, nothing in the text can end the element that holds it.
static const char *as_script_data(Arena *arena, const json_t *value) {
  static const char escape[] = "\\u003c";
  char *text = json_dumps(value, JSON_COMPACT | JSON_ENSURE_ASCII | JSON_REAL_PRECISION(9));
  if (!text) fail(FERRULE_OUT_OF_MEMORY, "out of host memory");
  arena_defer(arena, free, text);
  char *escaped = arena_alloc(arena, strlen(text) + 1, strlen(escape)), *to = escaped;
  for (const char *at = text; *at; at++)
    if (*at == '<')
      to = stpcpy(to, escape);
    else
      *to++ = *at;
  return escaped;
}

static bool same_kernel(const json_t *a, const json_t *b) {
  static const char *const keys[] = {"name", "configuration", "nodes"};
  for (int i = 0; i < COUNT_OF(keys); i++)
    if (!json_equal(json_object_get(a, keys[i]), json_object_get(b, keys[i]))) return false;
  return true;
}

static void copy_member(json_t *to, const json_t *from, const char *key) {
  if (json_object_get(from, key)) json_put(to, key, json_incref(json_object_get(from, key)));
}

// A run skips the kernels of other branches, so those that were timed are some of the engine's, in order.
static void add_measurements(json_t *report, const json_t *timing) {
  static const char *const of_run[] = {"median_ms", "peak_flop_per_s", "peak_bytes_per_s"};
  static const char *const of_kernel[] = {"median_ms", "operations", "bytes", "limit_ms", "bound"};
  json_put(report, "measured_on", json_text(text_of(timing, "device")));
  for (int i = 0; i < COUNT_OF(of_run); i++) copy_member(report, timing, of_run[i]);
  size_t next = 0;
  for_each_json (kernel, json_object_get(report, "kernels")) {
    const json_t *timed = json_array_get(json_object_get(timing, "kernels"), next);
    bool ran = timed && same_kernel(kernel, timed);
    json_put(kernel, "reached", json_boolean(ran));
    for (int i = 0; ran && i < COUNT_OF(of_kernel); i++) copy_member(kernel, timed, of_kernel[i]);
    next += ran;
  }
}

void write_description_page(Arena *arena, const char *path, const char *title, const json_t *description,
                            const json_t *timing) {
  static const char slot[] = "@data@";
  json_t *report = json_owned(arena, json_deep_copy(description));
  json_put(report, "title", json_text(title));
  if (timing) add_measurements(report, timing);
  const char *data = as_script_data(arena, report), *place = strstr(page, slot), *rest = place + strlen(slot);
  Bytes parts[] = {bytes_of(page, (size_t)(place - page)), bytes_of(data, strlen(data)), bytes_of(rest, strlen(rest))};
  file_write(path, parts, COUNT_OF(parts));
}
