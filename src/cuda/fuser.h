// Fusion across groups. Once a graph is scheduled and every value has its place, tactics look at neighbouring groups
// and offer to do the work of several as one. Offers may overlap. The tuner times each beside the groups that it would
// replace, and picks the cover of the schedule that takes least time.
//
// An offer changes no placement, so declining it leaves the plan as it would have been. What it does not store simply
// gets no memory.
#pragma once

#include "cuda/tactic.h"

// ---- For tactics ----

// The group that stores an input's value, or what that views, where the input is read. NULL if there is none, or if a
// branch, a loop or a plugin comes between.
const Group *fuser_writer(const Fuser *fuser, const Operand *input);

// The groups that read a buffer, once for each of their inputs in it, and then NULL.
const Group *fuser_reader(const Fuser *fuser, int buffer, int index);
// True for an activation that one group writes and some read, and that nothing else uses.
bool fuser_is_temporary(const Fuser *fuser, int buffer);
// The group's index in backend->pending.
int fuser_pending(const Fuser *fuser, const Group *group);

// The group that does the work of these, which are in the order of the schedule, at the place of the last. It has all
// their nodes and outputs, and the inputs that none of them writes. An output that no other group reads is `internal`.
// Returns NULL if a group between them depends on their order, or if a size is late.
Group *fuser_merge(Fuser *fuser, const Tactic *tactic, const Group *const *parts, int count);

// How many of the parts' inputs are outputs of earlier parts. A kernel that hands results on by itself must account for
// every one, such as a residual from two parts back.
int fuser_links(const Group *merged);

// Enters a merged group in the competition.
void fuser_offer(Fuser *fuser, const Group *merged);

// One of the groups that were merged, with its operands where the merged group now has them.
Group group_part(Backend *backend, const Group *merged, int index);
// The same, with the description that the merged group's tactic has made of it.
Group group_part_as(Backend *backend, const Group *merged, int index, void *detail);

// The cost model's estimate for a kernel that only moves these bytes.
double streaming_microseconds(const Backend *backend, double bytes);

// ---- For lowering ----

Fuser *fuser_create(Backend *backend, Arena *arena);
// Appends the last of backend->pending to the schedule.
void fuser_add_group(Fuser *fuser);
// Says that something other than a group uses the buffer. With `between`, no offer reaches across this point.
void fuser_add_outsider(Fuser *fuser, int buffer, bool between);
// Asks the tactics for their offers, and adds those to backend->offers.
void fuser_finish(Fuser *fuser);
