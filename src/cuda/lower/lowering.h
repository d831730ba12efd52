// Lowering one graph to steps. The nodes are surveyed, then scheduled in order, and only then emitted, since a value is
// written to memory only if something outside its kernel turns out to read it.
#pragma once

#include "cuda/generic/fusion.h"

// Where a graph must leave a value.
typedef struct Destination {
  Value *value;
  Placement at;
  bool grows; // the buffer is allocated, up to the value's end, before the value is written; `at` is then dense
} Destination;

typedef struct Destinations {
  Vec(Destination) list;
} Destinations;

// A further place that holds a value.
typedef struct Copy {
  Placement at;
  Result *result; // NULL for a weight, and for what a tactic writes
} Copy;

// What is known of a value.
typedef struct ValueState {
  bool kept;       // it is computed once, and not by each kernel that reads it
  bool assembled;  // a concatenation whose parts are each written to their place
  bool turned;     // it has been laid out again for a reader
  int cost, loads; // of computing an element on the spot

  // What a tactic asks of `demanded`, which is the value or a view of it, and the layout that gives it that.
  const Value *demanded;
  Demand demand;
  Layout wish;

  // Places that it could be computed straight into: a destination, or from `start` on in a concatenation.
  const Destination *destination;
  Value *whole, *part; // `part` is the value or a view of it
  Size start;

  Result *result;
  Vec(Copy) copies;
} ValueState;

// A generic kernel that further results may join.
typedef struct OpenFusion {
  Fusion *fusion;
  Vec(Value *) reads;
  int cost;
  int weight; // the kernels that it stands for, had no unrelated result joined it
} OpenFusion;

// One of a generic kernel, a tactic's group and a node that steers.
typedef struct Task {
  const Fusion *fusion;
  const Group *group;
  Node *node;
  const Placement *operands; // of the node: its inputs and then its outputs
} Task;

typedef struct Lowering {
  Context context;
  Backend *backend;
  Graph *graph;
  bool uses_tactics, makes_offers;
  Fuser *fuser;
  Group **owners; // by node id
  Table slots;
  Table unallocated; // a STEP_ALLOCATE's sizes, by buffer
  Vec(OpenFusion *) open;
  Vec(Task) tasks;
} Lowering;

// ---- lower.c ----

// `inputs` has a placement for each of the graph's inputs.
void lower_graph(Backend *backend, Graph *graph, bool uses_tactics, Block *block, const Placement *inputs,
                 const Destinations *destinations);
ValueState *slot_of(Lowering *l, const Value *value);

// ---- ports.c ----

// Returns the places of the module's inputs, and lists those of its outputs, without their values.
Placement *place_ports(Backend *backend, Destinations *destinations);

// ---- survey.c ----

// Fills in what the slots say before scheduling.
void survey_graph(Lowering *l, const Destinations *destinations);
// How many times each element of the value would be computed if all its readers did so on the spot.
double survey_evaluations(Lowering *l, const Value *value);

// ---- place.c ----

const Placement *placement_of(Lowering *l, const Value *value); // NULL if it is not in memory
void placement_record(Lowering *l, const Value *value, const Placement *at);
// Finds a layout for what is beneath `value`'s views in which `value` meets the demand.
bool layout_for_demand(Lowering *l, Value *value, const Demand *demand, Layout *layout);
// Where what is beneath `value`'s views must be for `value` to be at `at`. False unless the views only rearrange it.
bool placement_beneath_views(Backend *backend, const Value *value, const Placement *at, Placement *result);

// Chooses and records the place of a value that is about to be computed. `natural` is the layout that suits its
// producer; `group` is that producer, if it is a tactic's, and `demand` is then what it asks.
Placement place_output(Lowering *l, Value *value, Layout natural, const Group *group, const Demand *demand);
// If a tactic's small output is not as the tactic that reads it needs, records a place for a copy that is, which the
// producer must then write too.
bool place_copy_for_reader(Lowering *l, const Group *group, const Operand *output, Placement *at);
Placement place_in_new_buffer(Lowering *l, const Layout *layout, const Shape *shape);
// These make the value ready for a task that is about to be scheduled, copying it if they must.
Placement place_operand(Lowering *l, Value *value, const Demand *demand);
Placement place_densely(Lowering *l, Value *value, DType type);
// Has the value end up at `at`. Returns the result that writes it there, if a generic kernel does.
Result *deliver(Lowering *l, Value *value, const Placement *at);
void assemble_concat(Lowering *l, Value *whole);

void allocate_later(Lowering *l, int buffer, Size kept_bytes, Size bytes);
void allocate_now(Lowering *l, Block *block, int buffer);

// ---- fuse.c ----

// Computes the value of a node that no tactic has, in a kernel that is still open if one can take it.
void fuse_node(Lowering *l, Node *node);
Result *fuse_copy(Lowering *l, Value *value, const Placement *at);
// Has the result stored, and schedules its kernel. It may be NULL.
void fuse_settle(Lowering *l, Result *result);
void fuse_close_all(Lowering *l);
// Drops an open kernel that nothing reads.
void fuse_forget(Lowering *l, const Fusion *fusion);

// ---- recompute.c ----

// If that is faster, has all that read the open kernel's results compute them on the spot, drops it, and returns true.
// The probe has rehearsed the reader at the coordinates `at` of its domain.
bool recompute_in_reader(Lowering *l, const Fusion *fusion, const Node *reader, Emitter *probe, const Shape *domain,
                         const Index *at);

// ---- control.c ----

static inline bool op_steers(Op op) { return op >= OP_READ && op <= OP_LOOP; }
void schedule_control(Lowering *l, Node *node);
void emit_control(Lowering *l, Block *block, const Task *task);

// ---- watch.c ----

// Checks for NaNs in the main graph's inputs, and in the results of the task whose steps end the block.
void watch_inputs(Lowering *l, Block *block);
void watch_task(Lowering *l, Block *block, const Task *task);

// ---- plugin.c ----

void schedule_plugin(Lowering *l, Node *node);
void emit_plugin(Lowering *l, Block *block, const Task *task);
