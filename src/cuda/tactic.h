// Tactics: the ways of running a group of nodes. Adding one is a kernel file, a host file and a row in tactics.c.
// Nodes that no tactic claims are fused into generic kernels.
#pragma once

#include "cuda/backend.h"

// Where a value's elements are on the device. The offset and the strides count elements of `type`.
typedef struct Placement {
  int buffer;
  DType type; // the value's own, or float16 or bfloat16 for a float32
  Strided walk;
} Placement;

// What a tactic needs of an operand's placement. All zeros accepts any. A value that does not lie so is copied.
typedef struct Demand {
  DType type;
  // `inner_axis` has stride 1. The offset and the other strides are multiples of 16 bytes, and those strides are
  // positive where the extent can exceed 1. If the inner extent is constant, rows are readable up to the next multiple
  // of 16 bytes, though what is past the extent may be anything.
  bool vector_rows;
  int inner_axis;
  // With `vector_rows`: these axes (a bit each), in order, step through memory as one axis would.
  unsigned merged_axes;
  bool may_repeat; // with `vector_rows`: the other strides may also be 0, so a broadcast need not be copied out
} Demand;

typedef struct Operand {
  Value *value;
  Demand demand;
  Placement at; // set after the claim, and before the other calls
  // An output of a merged group that only its own parts read, and so need not be stored; or an input of an epilogue
  // that the kernel itself puts into EpilogueLoaded.
  bool internal;
  bool unrounded; // an internal output that the kernel keeps in float32, whatever type it would be stored in
  // An integer input that decides how much work there is. The tuner gives each element `in_trials`, not a random value.
  bool steers;
  int in_trials;
  // If it is not 0, each of its bytes is this while a kernel is timed: what is usual, though untrue of the seeded data.
  uint8_t in_timings;
} Operand;

typedef struct Tactic Tactic;
typedef struct Fuser Fuser;
typedef struct Folding Folding;

// The parts of a merged group lie within this many groups of the schedule.
enum { LONGEST_OFFER = 64 };

// One of the groups that a merged group stands for: see cuda/fuser.h.
typedef struct Part {
  const Group *group;
  int pending;      // its index in backend->pending
  int *sources;     // for each of its inputs, the index of the merged group's input, or the complement of its output's
  int first_output; // among the merged group's
} Part;

// A group runs at the place of its last node, so whatever else reads one of its values comes after that node. Views
// are never among the nodes that a tactic claims: an input may be a view, and is then placed within what it views where
// that is possible.
struct Group {
  const Tactic *tactic;
  Node *anchor;
  Vec(Node *) nodes; // in graph order
  // Constants that the tactic packs into weights of its own are not inputs. An output's demand is also the layout
  // that it gets if it needs a buffer of its own; an output takes any placement if `any_output_layout`, so it can be
  // written straight into a concatenation or a graph output.
  Vec(Operand) inputs, outputs;
  bool any_output_layout;
  bool writes_copies; // it may be given further outputs, which repeat one of its own in another place
  // The inputs in this range may share the place of the output with index `overwriter`: each element is read by the
  // thread that then writes its counterpart, and by no other.
  int first_overwritable, end_overwritable, overwriter;
  Vec(Part) parts; // of a merged group
  // The part whose configurations a merged group shares, if any. The one that did best there is then tried first.
  const Group *model;
  // Memory that a merged group needs while its first part runs, and that the part alone does not. An offer is dropped
  // if that would raise the engine's peak.
  Size scratch_bytes;
  Vec(Size) requirements; // conditions that each run checks: see group_requires
  const Folding *folding; // the norms whose work its kernel shares, or NULL: see cuda/tactics/norm/folded_norms.h
  void *detail;           // the tactic's own
};

// The values of a tactic's knobs.
typedef struct Configuration {
  int knobs[12];
} Configuration;

typedef struct Candidate {
  Configuration configuration;
  double microseconds; // the cost model's estimate
  double handicap; // the part of that which comes from other kernels, so that timing this one alone does not show it
  // What it fetches from L2, if it keeps the tensor cores busy enough to reach the card's power limit; else 0.
  double fetched_bytes;
  // It is of a kind that the cost model was not fitted to, so it is timed beside the usual number, not in their place.
  bool unfitted;
} Candidate;

typedef struct Candidates {
  Vec(Candidate) list;
} Candidates;

struct Tactic {
  const char *name;
  Tier tier;          // the Hopper tier needs a target with wgmma
  unsigned abilities; // the Ability bits that it brings, where the target has tensor cores for them

  // Offered each node that is not yet in a group, last to first, with the graph's nodes numbered and
  // owners[node->id] the group that has a node, or NULL. Fills in the group and returns true, or returns false. It
  // does not change the graph. NULL for a tactic that only makes offers.
  bool (*claim)(Backend *backend, Node *anchor, Group *const *owners, Group *group);

  // Lists the configurations, always the same ones in the same order, each of which works for every shape in range,
  // with estimates for the bound shapes. The list is in backend->arena. NULL if there is only one.
  void (*configure)(Backend *backend, const Group *group, Bindings *shapes, Candidates *candidates);

  // Adds the group's steps to the block. `configuration` is NULL if `configure` is.
  void (*emit)(Backend *backend, Block *block, const Group *group, const Configuration *configuration);

  // True if `claim` will take this composite. May be NULL.
  bool (*wants_composite)(Backend *backend, Node *node);

  // Shown each group of a graph's schedule, once all are placed. May offer to do its work and that of earlier groups as
  // one: see cuda/fuser.h. An offer for which `configure` lists nothing is dropped. May be NULL.
  void (*offer)(Backend *backend, Fuser *fuser, const Group *last);

  // If it is not 0, the tuner times only one in this many of its usual number of configurations.
  int thrift;

  // Where one of its offers is estimated to be faster than the parts, the tuner spends little on those.
  bool outclasses;

  // It has no configurations, and is emitted after the tuner's choices, so that it can read the weights they packed.
  bool emits_last;
};

// Stands for the generic kernel, or pair of kernels, that computes a group. It is not in the table. (lower/lower.c)
extern const Tactic generic_tactic;

// Offers the node to each tactic that the options and the target allow, best first. Returns the group, or NULL.
Group *tactics_claim(Backend *backend, Node *anchor, Group *const *owners);

// Lets each tactic that is allowed make its offers for the groups that end in this one.
void tactics_offer(Backend *backend, Fuser *fuser, const Group *last);

// The table's rows, and then NULL.
const Tactic *tactics_at(int index);
bool tactics_has(const char *name);
bool tactic_is_allowed(const Backend *backend, const Tactic *tactic);

// True if a tactic would claim this composite; any other is expanded before groups are formed.
bool tactics_want_composite(Backend *backend, Node *node);

// A label that names the group's tactic, source nodes and operands. (label.c)
Label *group_label(Backend *backend, const Group *group, const char *configuration);
// At level 5, a tactic whose cost model is fitted logs what that weighs for each candidate: a struct of doubles.
// tools/fit_cost_model.py pairs those lines with the tuner's timings.
static inline bool tactic_logs_costs(const Backend *backend) { return backend->options->level == 5; }
void tactic_log_cost(Backend *backend, const Group *group, const char *model, const char *configuration,
                     const void *doubles, size_t bytes);
// The bytes of its operands.
Size group_bytes(const Group *group);
const char *placement_describe(Backend *backend, const Shape *shape, const Placement *at);

// Adds a node to the group, keeping graph order. (group.c)
void group_add_node(Backend *backend, Group *group, Node *node);
bool group_has_node(const Group *group, const Node *node);
// Where the value is, if it is one of the group's inputs or a view of one.
bool group_find_operand(const Group *group, const Value *value, Placement *at);
// True if only a run decides the size or the place of one of its operands.
bool group_is_late(const Backend *backend, const Group *group);
// False for a late group unless the bindings give all its sizes, and those suit one another and its requirements.
bool group_can_run_at(const Backend *backend, const Group *group, Bindings *bindings);

// For a claim: requires a <= b, such as that a count of rows fits the kernel's 32 bits. A size that data decides, or
// one of an open range, has no useful bound, so what cannot be proved is checked by each run in which the group has
// results. Returns false if it does not hold even at the typical shapes.
bool group_requires(Backend *backend, Group *group, Size a, Size b);
// The same in two halves, for limits that only huge tensors pass: a claim asks first, and later has each run check.
static inline bool size_may_be_at_most(Size size, int64_t limit) { return size_lower_bound(size) <= limit; }
void group_checks_at_most(Backend *backend, Group *group, Size size, int64_t limit);
// Adds the steps that check those conditions.
void group_emit_requirements(Backend *backend, Block *block, const Group *group);
