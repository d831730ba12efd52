// Which inputs the guard runs, and what it learns from them of the model's magnitudes.
#pragma once

#include "guard/reference.h"
#include "runner/shapes.h"

// Makes the job's cases from the samples or from seeds, and its magnitudes. The verdict notes what could not be made.
void cases_prepare(Job *job);

// After a miss: runs the reference itself where the cache or repeated rows stood in for it, if memory allows. Returns
// false if there was nothing to do.
bool case_confirm(Job *job, Case *c);

// What an output can show of an engine.
typedef enum Content { CONTENT_NAN, CONTENT_BLANK, CONTENT_VALUES } Content;
// A tensor is blank if it is empty or holds only what pads a list, 0 or -1.
Content content_of(const HostTensor *tensor);

// ---- For the files that make cases ----

// A reference that needs more memory than this runs a few rows at a time, if the model allows it.
#define ROOMY_BYTES 2.5e9

// The most that the reference may take, in bytes.
double reference_memory(const Job *job);

// Its inputs have no type yet; or they have those of the bindings, and no data.
Case *case_create(Arena *arena, const Job *job, int profile);
Case *case_shaped(Arena *arena, const Job *job, int profile, Bindings *bindings);
Cost case_cost(Arena *arena, const Case *c);
const char *case_spell_shapes(Arena *arena, const Case *c);

typedef enum CaseKind { CASE_SAMPLE, CASE_SEEDED, CASE_EXTRA } CaseKind;

// Runs the reference, into the job's arena. An extra case is given up if it would take long.
bool case_compute(Job *job, Case *c, CaseKind kind, Error *error);
// Takes in the case's magnitudes; the second also has the guard run it.
void case_learn(Job *job, const Case *c);
void case_add(Job *job, Case *c);

// (sample_cases.c)
void add_samples(Job *job);

// (seeded_cases.c)
void add_seeded(Job *job);
// Returns the case, or NULL if the model took none of the seeds.
Case *seeded_case(Job *job, int profile, Bindings *bindings, CaseKind kind, Error *error);

// Whether one of the model's bodies ran in the case that has in none of the job's; and noting that it did. (branches.c)
bool branches_are_new(Job *job, const Case *c);
void branches_learn(Job *job, Case *c);
// Adds cases that take the branches which none has taken, and notes those for which it finds none.
void add_branches(Job *job);

// Raises the job's magnitudes to those of inputs that no case has: brighter, larger or longer ones. (extremes.c)
void survey_extremes(Job *job);
