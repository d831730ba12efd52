// The table of tactics.
#include "cuda/tactic.h"

extern const Tactic hopper_attention_tactic, hopper_stem_tactic, hopper_chain_tactic, hopper_gemm_tactic;
extern const Tactic mma_attention_tactic, simt_attention_tactic, depthwise_tactic, mma_gemm_tactic, simt_gemm_tactic;
extern const Tactic group_norm_tactic, hopper_moments_tactic, hopper_row_norm_tactic, hopper_prologue_tactic;
extern const Tactic hopper_pool_tactic, separable_tactic, excite_tactic, rotary_tactic, hopper_rotary_tactic;

extern const Tactic append_tactic, decode_attention_tactic, few_rows_tactic, quantised_gemm_tactic;
extern const Tactic mma_stem_tactic, mma_chain_tactic, hopper_gated_tactic;
extern const Tactic wide_gemm_tactic, hopper_self_attention_tactic, hopper_folded_norm_tactic;
extern const Tactic recurrent_tactic, expanded_int8_tactic, gated_codes_tactic;
extern const Tactic expanded_tactic, hopper_patch_tactic, hopper_channel_gate_tactic;

// Best first.
// clang-format off
static const Tactic *const tactics[] = {
    &decode_attention_tactic,
    &append_tactic,
    &few_rows_tactic,
    &quantised_gemm_tactic,
    &hopper_attention_tactic,
    &hopper_stem_tactic,
    &hopper_chain_tactic,
    &hopper_patch_tactic,
    &hopper_gated_tactic,
    &hopper_gemm_tactic,
    &mma_attention_tactic,
    &simt_attention_tactic,
    &mma_stem_tactic,
    &depthwise_tactic,
    &mma_chain_tactic,
    &mma_gemm_tactic,
    &simt_gemm_tactic,
    &wide_gemm_tactic,
    &recurrent_tactic,
    &group_norm_tactic,
    &hopper_moments_tactic,
    &hopper_row_norm_tactic,
    &hopper_prologue_tactic,
    &hopper_channel_gate_tactic,
    &gated_codes_tactic,
    &expanded_int8_tactic,
    &hopper_pool_tactic,
    &separable_tactic,
    &expanded_tactic,
    &excite_tactic,
    &rotary_tactic,
    &hopper_rotary_tactic,
    &hopper_self_attention_tactic,
    &hopper_folded_norm_tactic,
};
// clang-format on

const Tactic *tactics_at(int index) { return index < COUNT_OF(tactics) ? tactics[index] : NULL; }

bool tactics_has(const char *name) {
  for (int i = 0; i < COUNT_OF(tactics); ++i)
    if (!strcmp(tactics[i]->name, name)) return true;
  return false;
}

static bool list_has(const char *list, const char *name) {
  const size_t length = strlen(name);
  for (const char *at = list; at && (at = strstr(at, name)); ++at)
    if ((at == list || at[-1] == ',') && (!at[length] || at[length] == ',')) return true;
  return false;
}

static bool is_allowed(const CudaOptions *options, const Target *target, const Tactic *tactic) {
  return tactic->tier >= options->tier && (tactic->tier != TIER_HOPPER || target->wgmma) &&
         !list_has(options->disabled, tactic->name);
}

bool tactic_is_allowed(const Backend *backend, const Tactic *tactic) {
  return is_allowed(backend->options, &backend->target, tactic);
}

unsigned cuda_abilities(const CudaOptions *options) {
  const Target target = target_typical(options->arch);
  unsigned abilities = 0;
  for (int i = 0; i < COUNT_OF(tactics); ++i)
    if (is_allowed(options, &target, tactics[i])) abilities |= tactics[i]->abilities;
  if (!target_multiplies(&target, DTYPE_I8)) abilities &= ~(unsigned)ABILITY_INT8;
  if (!target_multiplies(&target, DTYPE_F8_E4M3FN)) abilities &= ~(unsigned)ABILITY_FP8;
  if (!target.async_copies) abilities &= ~(unsigned)ABILITY_GATED_CODES;
  return abilities;
}

Group *tactics_claim(Backend *backend, Node *anchor, Group *const *owners) {
  for (int i = 0; i < COUNT_OF(tactics); ++i) {
    Group group = {.tactic = tactics[i], .anchor = anchor};
    if (tactics[i]->claim && tactic_is_allowed(backend, tactics[i]) &&
        tactics[i]->claim(backend, anchor, owners, &group))
      return arena_copy(backend->arena, &group, sizeof group);
  }
  return NULL;
}

void tactics_offer(Backend *backend, Fuser *fuser, const Group *last) {
  for (int i = 0; i < COUNT_OF(tactics); ++i)
    if (tactics[i]->offer && tactic_is_allowed(backend, tactics[i])) tactics[i]->offer(backend, fuser, last);
}

bool tactics_want_composite(Backend *backend, Node *node) {
  for (int i = 0; i < COUNT_OF(tactics); ++i)
    if (tactic_is_allowed(backend, tactics[i]) && tactics[i]->wants_composite &&
        tactics[i]->wants_composite(backend, node))
      return true;
  return false;
}
