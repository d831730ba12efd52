#include "eval/noise.h"

#include "eval/chain.h"

NoiseStep noise_step(const Noise *noise, int id) {
  const double sign = noise->trial % 2 ? -1 : 1;
  const uint64_t stream = (noise->breaks_ties ? (uint64_t)id << 8 : 0) + (uint64_t)(noise->trial / 2) + 1;
  return (NoiseStep){sign * noise->relative[id], sign * noise->absolute[id], stream * 0x9E3779B97F4A7C15u,
                     noise->spare_whole_numbers};
}

typedef struct Disturbing {
  Tensor x, y;
  NoiseStep step;
} Disturbing;

static void disturb(void *argument, int64_t first, int64_t end) {
  const Disturbing *d = argument;
  const NoiseStep step = d->step;
  if (d->x.type == DTYPE_F32)
    for (int64_t i = first; i < end; ++i) ((f32 *)d->y.data)[i] = (f32)noise_move(step, ((const f32 *)d->x.data)[i]);
  else
    for (int64_t i = first; i < end; ++i) ((f64 *)d->y.data)[i] = noise_move(step, ((const f64 *)d->x.data)[i]);
}

Tensor noise_apply(Memory *memory, const Tensor *x, NoiseStep step) {
  enum { COST = 8 };
  Disturbing d = {tensor_dense(memory, x), tensor_new(memory, x->type, x), step};
  share_out(tensor_count(x), COST, disturb, &d);
  return d.y;
}
