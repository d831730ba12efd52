// Compares engines with their model, and finds what is at fault when they differ. docs/guard.md describes the method.
//
// A candidate is one build of the model, which may become the engine. A case is one set of inputs, with the reference's
// results. A miss is a case on which a candidate's error is over the limits. A jump is a discontinuous operation, such
// as ArgMax, and its result is a decision. A probe is an inner value that a candidate is built again to give as an
// output.
#pragma once

#include "guard/cases.h"

// Where a candidate went wrong.
typedef struct Miss {
  Case *c; // NULL if it did not
  int output;
  bool faulted; // the run stopped at a check of its values, such as for an overflow of FP16
} Miss;

// Runs the job's cases, up to the first miss, and puts the result in its verdict.
Miss guard_check(Job *job, const Candidate *candidate);

// Looks for the pass, tactic or precision at fault, and for the first tensor that departs. Puts what it finds in the
// verdict, and changes `choices` to avoid it. Returns false if it finds no culprit.
bool guard_investigate(Job *job, const Candidate *candidate, Miss miss, Choices *choices);

// ---- Its steps ----

// Whether dozens of runs would take long.
static inline bool case_is_costly(const Case *c) { return c->trace.operations > CHEAP_OPERATIONS / 4; }

// The same miss on smaller inputs, if runs are costly and there are such; or else the miss itself. (shrink.c)
Miss guard_shrink(Job *job, const Candidate *candidate, Miss miss);

// Puts the first tensor that departs in the verdict, unless one is there. (departure.c)
void guard_find_departure(Job *job, const Candidate *candidate, Miss miss);

// (blame.c)
bool guard_blame(Job *job, const Candidate *candidate, Miss miss, Choices *choices);
