// Measures a mix. One module is changed in place, so that one runner keeps the weights on the GPU from mix to mix.
#include <math.h>

#include "ir/state_layout.h"
#include "quant/error_power.h"
#include "quant/weights/search.h"

const Blocks *search_blocks(WeightSearch *s, const Matrix *matrix, int bits) {
  const char *name = arena_printf(s->arena, "%d %s", bits, matrix->identity);
  const Blocks *blocks = table_get_string(&s->rounded, name);
  if (!blocks) table_put_string(&s->rounded, name, blocks = blocks_round(s->arena, matrix, bits, s->request->block));
  return blocks;
}

static void set_width(WeightSearch *s, WeightSite *site, int bits) {
  if (site->bits_in_graph == bits) return;
  vec_each (matrix, &site->matrices) matrix_set(*matrix, bits ? search_blocks(s, *matrix, bits) : NULL);
  site->bits_in_graph = bits;
}

// The caller never sees a cache that stays in place, and its error shows in the outputs that are computed from it.
static bool is_judged(const Signature *signature, int output) {
  bool has_others = false;
  for (int i = 0; i < signature->outputs.count; ++i) has_others |= !state_part_of_output(signature->state, i);
  const StatePart *part = state_part_of_output(signature->state, output);
  return !part || part->kind == STATE_REPLACED || !has_others;
}

double search_error(WeightSearch *s, WeightSite *const *only, int count) {
  const WeightRequest *request = s->request;
  vec_each (site, &s->sites) {
    bool is_narrow = !only;
    for (int i = 0; only && i < count; ++i) is_narrow |= only[i] == site;
    set_width(s, site, is_narrow ? site->bits : 0);
  }
  const Signature *signature = &request->module->signature;
  Arena *scratch = arena_open();
  Power *powers = arena_new(scratch, Power, signature->outputs.count);
  vec_each (trial, &request->trials) {
    Bindings *bindings = bindings_create(scratch);
    signature_bind(signature, trial->profile, trial->inputs, bindings);
    // A bad index that rounding causes is an error like any other.
    const HostTensor *outputs =
        runner_run(s->runner, bindings, trial->inputs,
                   (EvalOptions){.unchecked = true, .most_iterations = request->most_iterations});
    for (int i = 0; i < signature->outputs.count; ++i)
      if (is_judged(signature, i))
        powers[i] = power_sum(powers[i], power_between(&trial->expected[i].tensor, &outputs[i]));
  }
  double worst = 0;
  for (int i = 0; i < signature->outputs.count; ++i) worst = fmax(worst, power_error(powers[i]));
  arena_close(scratch);
  return worst;
}
