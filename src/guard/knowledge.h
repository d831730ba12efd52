// What an engine keeps of its samples, so that FP16 and tuning stay right when it is built again without them.
#pragma once

#include "job/job.h"

// The magnitudes that FP16 cannot hold, the ranges of the float inputs, and the sizes that data decided. No sample can
// be made out from them.
void knowledge_write(json_t *about, const Job *job);

// Read what the options' engine kept, if they come from one: the ranges before the cases are made, and the rest
// after, since it overrides what seeds showed.
void knowledge_recall_ranges(Job *job);
void knowledge_recall_magnitudes(Job *job);
void knowledge_recall_late_sizes(Job *job);
