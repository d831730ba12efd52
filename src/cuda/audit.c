#include "cuda/audit.h"

#include "cuda/tactic.h"

const char *audit_next_tactic(const Target *target, Tier tier, int *cursor) {
  const Backend backend = {.options = &(CudaOptions){.tier = tier}, .target = *target};
  for (const Tactic *tactic; (tactic = tactics_at((*cursor)++));)
    if (tactic_is_allowed(&backend, tactic)) return tactic->name;
  return NULL;
}
