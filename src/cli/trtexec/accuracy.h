// --loadRefOutputs, and the flags that say how near is near enough.
#pragma once

#include "cli/settings.h"

#define ACCURACY_ALGORITHMS "l0|l1|l2|lInf|cos"

// Prints the outcome.
bool trtexec_is_accurate(const Settings *settings, const ferrule_tensor *output, const ferrule_tensor *expected);
