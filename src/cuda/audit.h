// A record of the tuner's checks. A compilation that keeps one checks every fusion on offer, however slow it looks, and
// goes on after a wrong result.
#pragma once

#include "base/table.h"
#include "cuda/cuda.h"

typedef struct AuditEntry {
  int checked, wrong; // configurations
  int in_engines;     // for the caller to count
} AuditEntry;

// Start one with `{.entries.arena = arena}`.
typedef struct Audit {
  Table entries; // by tactic name
  Vec(const char *) failures;
} Audit;

// Names each tactic that may be used, and then gives NULL. `*cursor` starts at zero.
const char *audit_next_tactic(const Target *target, Tier tier, int *cursor);

static inline AuditEntry *audit_entry(Audit *audit, const char *tactic) {
  if (!table_get_string(&audit->entries, tactic))
    table_put_string(&audit->entries, tactic, arena_new(audit->entries.arena, AuditEntry, 1));
  return table_get_string(&audit->entries, tactic);
}
