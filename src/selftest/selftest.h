// Has a card prove itself: docs/selftest.md says how, and gives the report's fields.
#pragma once

#include "job/options.h"

// Fills `report`. `only` is NULL, or lists families with commas between. Returns the first failure, or NULL.
const char *selftest_run(json_t *report, const Options *options, const char *only);
