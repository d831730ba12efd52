// TensorRT's calibration cache is text. The first line names the release and the calibrator. Each other one is
// "TENSOR: HEX", where HEX is the bits of a float32: the tensor's largest magnitude over 127.
#include <float.h>
#include <math.h>
#include <stdlib.h>
#include <unistd.h>

#include "ir/scalar_math.h"
#include "quant/calibrator.h"

#define BYTE_ORDER_MARK "\xEF\xBB\xBF"

typedef struct Entry {
  const char *name;
  float scale;
  int line;
} Entry;
typedef Vec(Entry) Entries;

static Entry parse_line(char *line, const char *path, int number) {
  char *colon = strrchr(line, ':'), *digits = colon ? colon + 1 + strspn(colon + 1, " ") : NULL;
  const size_t length = digits ? strspn(digits, "0123456789abcdefABCDEF") : 0;
  if (!length || length > 8 || digits[length + strspn(digits + length, " ")])
    fail(FERRULE_INVALID_ARGUMENT, "%s, line %d: expected a tensor's name, a colon and a scale in hexadecimal", path,
         number);
  // No scale is so small that it has fewer digits. TensorRT writes zero as one.
  if (length < 8 && strspn(digits, "0") < length)
    fail(FERRULE_INVALID_ARGUMENT,
         "%s, line %d: the scale has %zu of its 8 digits, so the file is cut short or damaged", path, number, length);
  *colon = 0;
  return (Entry){line, float_of_bits((uint32_t)strtoul(digits, NULL, 16)), number};
}

static Entries parse(Arena *arena, const char *path) {
  const Bytes bytes = file_map(arena, path);
  char *rest = arena_alloc(arena, bytes.size + 1, 1);
  if (bytes.size) memcpy(rest, bytes.data, bytes.size);
  if (!strncmp(rest, BYTE_ORDER_MARK, strlen(BYTE_ORDER_MARK))) rest += strlen(BYTE_ORDER_MARK);
  if (strncmp(rest + strspn(rest, " \r\n"), "TRT-", 4) != 0)
    fail(FERRULE_INVALID_ARGUMENT, "%s is not a calibration cache: it does not start with 'TRT-'", path);
  bool past_heading = false;
  Entries entries = {0};
  for (int number = 1; rest; ++number) {
    char *line = strsep(&rest, "\n");
    line[strcspn(line, "\r")] = 0;
    if (!line[strspn(line, " ")]) continue;
    if (past_heading) vec_push(arena, &entries, parse_line(line, path, number));
    past_heading = true;
  }
  return entries;
}

// TensorRT also lists tensors of its own making. Its parser names most of them after their layer, as LAYER_output.
static bool is_invented(const char *name) {
  const size_t length = strlen(name), ending = strlen("_output");
  if (length > ending && !strcmp(name + length - ending, "_output")) return true;
  return strstr(name, "Unnamed") || strstr(name, "ONNXTRT") || strchr(name, ' ');
}

static void require_same_model(const Calibrator *c, const Entries *entries, const char *path) {
  Table names = onnx_tensor_names(c->arena, c->request->model);
  const char *stranger = NULL;
  int strangers = 0;
  vec_each (entry, entries) {
    if (is_invented(entry->name) || table_get_string(&names, entry->name)) continue;
    if (!strangers++) stranger = entry->name;
  }
  if (10 * strangers > entries->count)
    fail(FERRULE_INVALID_ARGUMENT, "%s is for another model: this one lacks %d of its %d tensors, such as '%s'", path,
         strangers, entries->count, stranger);
}

void cache_read(Calibrator *c, const char *path) {
  const Entries entries = parse(c->arena, path);
  require_same_model(c, &entries, path);
  vec_each (entry, &entries) {
    const GivenScale scale = {(double)entry->scale * INT8_MAX, entry->line};
    table_put_string(&c->given, entry->name, arena_copy(c->arena, &scale, sizeof scale));
  }
}

double quant_given_range(const QuantOptions *options, const char *tensor) {
  double limit = 0;
  vec_each (range, &options->ranges) {
    if (!strcmp(range->tensor, tensor)) limit = range->limit;
  }
  if (limit > 0 || !options->cache || access(options->cache, F_OK)) return limit;
  Arena *scratch = arena_open();
  const Entries entries = parse(scratch, options->cache);
  vec_each (entry, &entries) {
    if (!strcmp(entry->name, tensor)) limit = (double)entry->scale * INT8_MAX;
  }
  arena_close(scratch);
  return limit > 0 && limit <= FLT_MAX ? limit : 0;
}

void cache_check(const Calibrator *c, const char *path) {
  const char *missing = NULL;
  int misses = 0, count = 0;
  vec_each (site, &c->sites) {
    if (site_is_attention(site)) continue; // which caches often leave out
    ++count;
    const char *name = site->value->name ? site->value->name : "?";
    const GivenScale *scale = table_get_string(&c->given, name);
    if (!scale && !misses++) missing = name;
    // TensorRT writes 0 for a tensor of zeros and infinity for a mask, so only the scales that are used must make
    // sense.
    if (scale && !(scale->limit > 0 && scale->limit <= FLT_MAX))
      fail(FERRULE_INVALID_ARGUMENT, "%s, line %d: the scale of tensor '%s' is %g, and must be above 0 and finite",
           path, scale->line, name, scale->limit / INT8_MAX);
  }
  if (2 * misses > count)
    fail(FERRULE_INVALID_ARGUMENT,
         "%s is for another model: it has no scale for %d of the %d tensors to quantise, such as '%s'", path, misses,
         count, missing);
  if (misses)
    report_log(c->request->reporter, FERRULE_LOG_WARNING,
               "%s has no scale for %d of the tensors, such as '%s': their layers stay in FP16", path, misses, missing);
}

void cache_save(const Calibrator *c, const char *path) {
  const Method method = c->request->options->method;
  Text text = {.arena = c->arena};
  text_printf(&text, "TRT-8601-%s\n", method == METHOD_MIN_MAX ? "MinMaxCalibration" : "EntropyCalibration2");
  for_each_node (node, c->module->graph) {
    for (int i = 0; i < node->output_count; ++i) {
      const Value *value = node->outputs[i];
      const Statistics *statistics = c->statistics[value->id];
      if (!statistics || !value->name || !isfinite(statistics->channels[0].squares)) continue;
      const double limit = range_choose(statistics, method, INT8_MAX, (Weighting){0}).limit;
      text_printf(&text, "%s: %08x\n", value->name, bits_of_float((float)(limit / INT8_MAX)));
    }
  }
  file_replace(path, &(Bytes){(const uint8_t *)text.chars, text.length}, 1, true);
}
