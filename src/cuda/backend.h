// The state of one compilation, and the stages that cuda_compile runs.
#pragma once

#include "base/table.h"
#include "cuda/cuda.h"

typedef struct Group Group;
typedef struct NormFold NormFold;

// A group of the schedule. The tuner may replace the group with a merged one, or with NULL where it merges into a
// later.
typedef struct PendingGroup {
  const Group *group;
  Block *block; // empty until the tuner fills it, if the group has configurations to choose from
} PendingGroup;

// A kernel's text and, after compiler_run, what came of it.
typedef struct KernelSource {
  const char *name, *text;
  int least_registers; // that it must have at entry, or 0
  Bytes cubin;
  bool spills, starved; // slower than it should be; unable to run
} KernelSource;

// Where a launch takes what link_neighbours knows: see kernel_neighbours.
enum { UPCOMING_WEIGHTS = 5 };
typedef struct NeighbourSlots {
  int first_argument;
  bool takes_idle_blocks; // its grid may be made larger than its work: see spread_blocks
} NeighbourSlots;

// The buffers of a part of the state that each run replaces.
typedef struct Replacement {
  int old, computed, next;
} Replacement;

typedef struct Backend {
  Arena *arena;
  Module *module;
  const CudaOptions *options;
  Target target; // the card that the plan is for; without a GPU, a typical one of its architecture
  Plan *plan;
  Bindings *typical;           // the first profile's tuned shapes
  Vec(KernelSource *) sources; // for each of the plan's kernels
  Table kernels, weights;      // by content, so that equal ones are shared
  Table neighbour_slots;       // by step
  Table late_readers;          // steps: see KernelWriter
  Table fault_numbers;         // by message
  int status_buffer;           // once the plan has a fault
  Table packed_matrices;       // by node: see product_note_packed
  Table unit_weights;          // by node: see unit_weights_of
  bool decodes;                // the module attends to a cache
  Size few;                    // 0, or a size that is small in the steps being lowered: see cuda/regimes.h
  Vec(Replacement) replacements;
  Vec(PendingGroup) pending;
  Vec(Node *) generic_products; // the convolutions and matmuls that no tactic took
  Vec(const Group *) offers;    // see cuda/fuser.h
  Vec(NormFold) norm_folds;     // see cuda/tactics/norm/folded_norms.h
  struct Compiler *compiler;
  struct Record *record;         // of this compilation; NULL in a fork
  const struct Record *replayed; // NULL unless it is a refit
  const Symbol *trial_phase;     // made on first use
} Backend;

// A backend like `parent`, with an empty plan of its own.
Backend *backend_fork(const Backend *parent, Arena *arena);

// A weight buffer that holds these bytes, which must last as long as the plan.
int backend_weight(Backend *backend, const void *bytes, size_t size);

// The size at the typical shapes, with what the guard saw, or a guess, for anything late. For heuristics, never for
// correctness.
int64_t backend_typical(const Backend *backend, Size size);

// Likewise at other shapes, where those decide it.
int64_t backend_extent(const Backend *backend, Size size, Bindings *shapes);

// True if, at the typical shapes, a pass over so many elements takes less time than a launch.
bool backend_is_small(const Backend *backend, const Shape *shape);

// ---- Stages ----

// Splits the module's graph into groups, places its values in buffers, and fills plan->main. (lower.c)
void lower_module(Backend *backend);

// Emits steps that compute a tactic's group from and to its operands' places, with generic kernels alone. (lower.c)
void lower_group_generically(Backend *backend, Block *block, const Group *group);

// Fills outcome->slow_products. (generic_products.c)
void explain_generic_products(const Backend *backend, CudaOutcome *outcome);

// Fills the blocks of the pending groups. (tuner.c)
void tune_groups(Backend *backend, CudaOutcome *outcome);

// Adds the kernel that moves the replacements to their places. (state_commit.c)
void emit_state_commit(Backend *backend);

// Ends the plan with the kernel that acts on a fault, if any can be recorded. (fault_report.c)
void emit_fault_report(Backend *backend);

// Runs after the tuner. (overwrite.c)
void overwrite_dead_operands(Backend *backend);

// Fetching more of the next kernel's weights into L2 would push out what is still in use.
static inline int64_t most_prefetched_bytes(const Backend *backend) { return backend->target.l2_bytes / 6; }

// Tells each launch that asked about the ones round it. (neighbours.c)
void link_neighbours(Backend *backend);

// Has launches that do not fill the card put at most one block on each multiprocessor. (spread.c)
void spread_blocks(Backend *backend);

// Compiles the plan's kernels and plans its memory, after which it can run.
void backend_finish(Backend *backend);

// Lets independent steps of the finished plan run at once, if that is faster. (branches.c)
void tune_branches(Backend *backend);

// An estimate for the whole model, which takes its weights to be packed as half floats.
int64_t network_weight_bytes(const Backend *backend);
