#include "runner/magnitudes.h"

#include <float.h>
#include <math.h>

#include "passes/precision/source_facts.h"

float *magnitudes_blank(Arena *arena, const Module *module) {
  float *seen = arena_new(arena, float, module->value_count);
  for (int i = 0; i < module->value_count; ++i) seen[i] = -1;
  return seen;
}

bool is_named_activation(const Value *value) {
  if (!value->name || value->type != DTYPE_F32) return false;
  while (value_is(value, OP_VIEW) || node_is_map(value->node, SCALAR_CAST)) value = value->node->inputs[0];
  return !value_is(value, OP_CONSTANT);
}

static Magnitude *entry_for(Magnitudes *magnitudes, const char *name) {
  Magnitude *entry = table_get_string(&magnitudes->by_name, name);
  if (entry) return entry;
  Arena *arena = magnitudes->by_name.arena;
  entry = arena_new(arena, Magnitude, 1);
  entry->name = arena_string(arena, name);
  table_put_string(&magnitudes->by_name, name, entry);
  vec_push(arena, &magnitudes->all, entry);
  return entry;
}

void magnitudes_raise(Magnitudes *magnitudes, const char *name, double largest) {
  Magnitude *entry = entry_for(magnitudes, name);
  entry->largest = fmax(entry->largest, largest);
}

static void add_graph(Magnitudes *magnitudes, const Graph *graph, const float *seen, double weight, bool only_large) {
  for_each_node (node, graph) {
    for (int i = 0; i < node->output_count; ++i) {
      const Value *value = node->outputs[i];
      const double largest = weight * seen[value->id];
      if (value->name && largest >= 0 && (!only_large || is_too_large_for_f16(largest)))
        magnitudes_raise(magnitudes, value->name, largest);
    }
    for (int b = 0; b < 2 && node->bodies[b]; ++b) add_graph(magnitudes, node->bodies[b], seen, weight, only_large);
  }
}

void magnitudes_add(Magnitudes *magnitudes, const Module *module, const float *seen) {
  add_graph(magnitudes, module->graph, seen, 1, false);
}

void magnitudes_add_large(Magnitudes *magnitudes, const Module *module, const float *seen, double weight) {
  add_graph(magnitudes, module->graph, seen, weight, true);
}

// Rounded away from FP16's range, and coarsely, so that the last bits of a host's arithmetic seldom reach the file.
static double coarse(double largest) {
  const double exponent = log2(fmin(largest, FLT_MAX));
  return exp2(exponent > 0 ? ceil(exponent) : floor(exponent));
}

void magnitudes_write(json_t *list, const Magnitudes *magnitudes) {
  vec_each (entry, &magnitudes->all) {
    if (!is_unfit_for_f16((*entry)->largest)) continue;
    json_t *object = json_add(list, json_object());
    json_put(object, "tensor", json_hex((*entry)->name, strlen((*entry)->name))); // a name need not be UTF-8
    json_put(object, "largest", json_finite(coarse((*entry)->largest)));
  }
}

void magnitudes_read(Magnitudes *magnitudes, const json_t *list) {
  Arena *arena = magnitudes->by_name.arena;
  for (size_t i = 0; i < json_array_size(list); ++i) {
    const json_t *object = json_array_get(list, i);
    const size_t length = strlen(json_text_field(object, "tensor")) / 2;
    char *name = memcpy(arena_alloc(arena, length + 1, 1), json_hex_field(arena, object, "tensor", length), length);
    Magnitude *entry = entry_for(magnitudes, name);
    if (!is_unfit_for_f16(entry->largest)) entry->largest = json_number_field(object, "largest");
  }
}
