// Measured times for calibration's search and the self-test.
#pragma once

#include "job/job.h"

// For QuantRequest.time_engine, with the Job as its user.
EngineTimes stopwatch_time(void *job, Arena *arena, const Scheme *scheme, bool thorough);
