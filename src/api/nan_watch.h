// The option check_nans, on the CPU.
#pragma once

#include "eval/eval.h"

// Fails a run at the first input or node that gives a NaN.
extern const EvalOptions nan_watch;
