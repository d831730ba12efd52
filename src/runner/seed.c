#include "runner/seed.h"

#include <math.h>
#include <string.h>

#include "runner/tensors.h"

static const char *const kind_names[] = {"normal", "real", "whole", "mask", "flatten", "fixed"};

bool seeds_vary(Seed *seeds, int count, int variation) {
  static const Seed steering[SEED_VARIATIONS] = {[2] = {.kind = SEED_WHOLE, .low = 1, .high = 1},
                                                 [3] = {.kind = SEED_FLATTEN},
                                                 [4] = {.kind = SEED_WHOLE, .low = 2, .high = 2},
                                                 [5] = {.kind = SEED_WHOLE}};
  bool changed = variation == 0;
  for (Seed *seed = seeds; seed < seeds + count; ++seed) {
    if (variation == 1 && seed->kind == SEED_NORMAL) {
      // Within the domain of roots, logarithms and inverse sines.
      *seed = (Seed){.kind = SEED_REAL, .low = 0.05, .high = 0.95};
      changed = true;
    } else if (variation > 1 && seed->steers) {
      *seed = steering[variation];
      changed = true;
    }
  }
  return changed;
}

static double next_fraction(uint64_t *state) { return (double)(random_next(state) >> 11) * 0x1p-53; }

// The sum of four uniform numbers: near enough to normal, and the same on every machine.
static double next_normal(uint64_t *state) {
  const uint64_t bits = random_next(state);
  const uint64_t sum = (bits & 0xFFFF) + (bits >> 16 & 0xFFFF) + (bits >> 32 & 0xFFFF) + (bits >> 48);
  return ((double)sum - 131069.5) * (1.7320508075688772 / 65536);
}

static void fill_mask(HostTensor *tensor, uint64_t *state) {
  const int64_t count = host_tensor_count(tensor), width = tensor->rank ? tensor->dims[tensor->rank - 1] : 1;
  for (int64_t row = 0; row < count; row += width) {
    const int64_t kept = width - (int64_t)(random_next(state) % (uint64_t)ceil_div(width, 2));
    for (int64_t i = 0; i < width; ++i) element_set_int(tensor->type, tensor->data, row + i, i < kept);
  }
}

static double next_value(const Seed *seed, uint64_t *state, bool last) {
  switch (seed->kind) {
  case SEED_NORMAL: return next_normal(state);
  case SEED_REAL: return seed->low + next_fraction(state) * (seed->high - seed->low);
  case SEED_WHOLE: return fmin(seed->high, seed->low + floor(next_fraction(state) * (seed->high - seed->low + 1)));
  default: return last ? -1 : 1;
  }
}

void seed_fill(Arena *arena, const Seed *seed, uint64_t stream, HostTensor *tensor) {
  if (seed->kind == SEED_FIXED) {
    *tensor = tensor_clone(arena, &seed->fixed);
    return;
  }
  tensor->data = arena_alloc(arena, host_tensor_bytes(tensor), 1);
  uint64_t state = random_next(&stream);
  if (seed->kind == SEED_MASK) {
    fill_mask(tensor, &state);
    return;
  }
  const int64_t count = host_tensor_count(tensor);
  for (int64_t i = 0; i < count; ++i) {
    const double value = next_value(seed, &state, i == count - 1);
    if (tensor->type == DTYPE_F32)
      ((float *)tensor->data)[i] = (float)value;
    else
      element_set_double(tensor->type, tensor->data, i, value);
  }
}

void seeds_write(json_t *list, const Seed *seeds, int count) {
  for (const Seed *seed = seeds; seed < seeds + count; ++seed) {
    json_t *entry = json_add(list, json_object());
    json_put(entry, "kind", json_text(kind_names[seed->kind]));
    json_put(entry, "low", json_finite(seed->low));
    json_put(entry, "high", json_finite(seed->high));
    if (seed->kind != SEED_FIXED) continue;
    json_put(entry, "shape", json_extents(seed->fixed.rank, seed->fixed.dims));
    json_put(entry, "data", json_hex(seed->fixed.data, host_tensor_bytes(&seed->fixed)));
  }
}

Seed *seeds_read(Arena *arena, const json_t *list, const Signature *signature) {
  Seed *seeds = arena_new(arena, Seed, signature->inputs.count);
  for (int i = 0; i < signature->inputs.count; ++i) {
    const json_t *entry = json_array_get(list, (size_t)i);
    const char *kind = json_text_field(entry, "kind");
    Seed *seed = &seeds[i];
    // A kind from a later release is read as its range.
    *seed = (Seed){.kind = SEED_REAL, .low = json_number_field(entry, "low"), .high = json_number_field(entry, "high")};
    for (int k = 0; k < COUNT_OF(kind_names); ++k)
      if (!strcmp(kind, kind_names[k])) seed->kind = (SeedKind)k;
    if (seed->kind != SEED_FIXED) continue;
    seed->fixed.type = signature->inputs.items[i].type;
    seed->fixed.rank = json_extents_field(entry, "shape", seed->fixed.dims);
    seed->fixed.data = json_hex_field(arena, entry, "data", host_tensor_bytes(&seed->fixed));
  }
  return seeds;
}
