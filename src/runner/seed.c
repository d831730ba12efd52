#include "runner/seed.h"

#include <math.h>
#include <string.h>

#include "base/parallel.h"
#include "runner/tensors.h"

static const char *const kind_names[] = {"normal", "real", "whole", "mask", "flatten", "fixed"};

bool seeds_vary(Seed *seeds, int count, int variation) {
  static const Seed whole[SEED_VARIATIONS] = {[2] = {.kind = SEED_WHOLE, .low = 1, .high = 1},
                                              [3] = {.kind = SEED_FLATTEN},
                                              [4] = {.kind = SEED_WHOLE, .low = 2, .high = 2},
                                              [5] = {.kind = SEED_WHOLE},
                                              [6] = {.kind = SEED_WHOLE, .high = 1},
                                              [7] = {.kind = SEED_WHOLE, .low = 1, .high = 1},
                                              [8] = {.kind = SEED_WHOLE}};
  bool changed = variation == 0;
  for (Seed *seed = seeds; seed < seeds + count; ++seed) {
    const bool last_resort = variation >= SEED_LAST_RESORTS && !seed->given;
    if ((variation == 1 || last_resort) && seed->kind == SEED_NORMAL) {
      // Within the domain of roots, logarithms and inverse sines.
      *seed = (Seed){.kind = SEED_REAL, .low = 0.05, .high = 0.95};
      changed |= variation == 1;
    } else if (last_resort ? seed->kind == SEED_WHOLE || seed->kind == SEED_MASK : variation > 1 && seed->steers) {
      *seed = whole[variation];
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

PictureLayout picture_layout(const HostTensor *tensor) {
  enum { LEAST_SIDE = 8 };
  const int rank = tensor->rank;
  if (!dtype_is_float(tensor->type) || rank < 3 || rank > 5) return NOT_A_PICTURE;
  const int64_t *last = tensor->dims + rank - 1;
  if (last[0] <= 4 && last[0] != 2 && last[-1] >= LEAST_SIDE && last[-2] >= LEAST_SIDE) return CHANNELS_LAST;
  // A video has its channels before or after its frames. One channel without a batch is more likely the batch, and four
  // planes are more likely a latent than a picture.
  const int64_t channels = rank == 5 && last[-3] == 3 ? 3 : last[-2];
  const bool coloured = channels == 3 || (rank > 3 && channels == 1);
  return coloured && last[0] >= LEAST_SIDE && last[-1] >= LEAST_SIDE ? CHANNELS_FIRST : NOT_A_PICTURE;
}

// From -1 to 1, and the same for each cell of a grid.
static double cell_value(uint64_t stream, int64_t plane, int64_t y, int64_t x, int level) {
  uint64_t state =
      stream ^ ((uint64_t)plane << 44 | (uint64_t)level << 40 | (uint64_t)(y >> level) << 20 | (uint64_t)(x >> level));
  return 2 * next_fraction(&state) - 1;
}

typedef struct Painting {
  const HostTensor *tensor;
  uint64_t stream;
  int64_t height, width, inner; // the last are the channels of a pixel, if those are adjacent
  int64_t planes_alike;         // how many planes in a row belong to one picture
  double low, high;
} Painting;

// Patches of every size from 2 to 128 pixels add up, as in photographs. The larger ones have a tint.
static void paint_row(void *argument, int64_t row) {
  const Painting *p = argument;
  const int64_t plane = row / p->height, y = row % p->height;
  for (int64_t channel = 0; channel < p->inner; ++channel) {
    double coarse = 0;
    for (int64_t x = 0; x < p->width; ++x) {
      if (x % 8 == 0) {
        coarse = cell_value(~p->stream, plane * p->inner + channel, y, x, 5);
        for (int level = 3; level <= 7; ++level) coarse += cell_value(p->stream, plane / p->planes_alike, y, x, level);
      }
      const double sum = coarse + 0.5 * cell_value(p->stream, plane / p->planes_alike, y, x, 1);
      const double fraction = fmin(fmax(0.5 + 0.15 * sum, 0), 1);
      element_set_double(p->tensor->type, p->tensor->data, (row * p->width + x) * p->inner + channel,
                         p->low + fraction * (p->high - p->low));
    }
  }
}

void seed_picture(Arena *arena, double low, double high, uint64_t stream, HostTensor *tensor) {
  const bool last = picture_layout(tensor) == CHANNELS_LAST;
  const int64_t *sides = tensor->dims + tensor->rank - 2 - last;
  tensor->data = arena_alloc(arena, host_tensor_bytes(tensor), 1);
  Painting p = {tensor, random_next(&stream), sides[0], sides[1], last ? sides[2] : 1, last ? 1 : sides[-1], low, high};
  if (host_tensor_count(tensor)) parallel_for(host_tensor_count(tensor) / (p.width * p.inner), paint_row, &p);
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
    Seed *seed = &seeds[i];
    // A state's mask hides nothing, and it has a past.
    const StateLayout *state = signature->state;
    if (state && (i == state->mask || i == state->started || (!entry && state_part_of_input(state, i)))) {
      *seed = (Seed){.kind = SEED_WHOLE, .low = 1, .high = 1};
      continue;
    }
    const char *kind = json_text_field(entry, "kind");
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
