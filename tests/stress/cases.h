// An engine, with seeded inputs at several of its shapes and what a single thread computed from them.
#pragma once

#include <stdbool.h>

#include "ferrule.h"

enum { CASE_COUNT = 6, MOST_DEVICES = 8 };

typedef struct Case {
  ferrule_tensor *inputs, *outputs;
  int input_count, output_count;
} Case;

typedef struct Subject {
  ferrule_engine *engines[MOST_DEVICES]; // one for each device
  Case cases[CASE_COUNT];                // the first has the largest shapes
} Subject;

void subject_load(Subject *subject, const char *path, int devices);
void subject_free(Subject *subject);

// Runs the case, and returns true if every bit is as expected.
bool case_holds(const Case *c, ferrule_context *context);

// These exit with 1.
_Noreturn void give_up(const char *why);
void require(ferrule_status status);
