// Timing an engine, and the statistics of its times.
#pragma once

#include "cli/subject.h"

// What ferrule_context_time says. `defaults` stand in for the flags that were not given.
json_t *time_context(Arena *arena, const Settings *settings, ferrule_context *context, Tensors inputs,
                     ferrule_timing_options defaults);

// For each run, the time from one of its fields to another; sorted.
Numbers run_intervals(Arena *arena, const json_t *runs, const char *start, const char *end);

// These take sorted numbers, at least one.
double percentile(Numbers sorted, double percent);
double median(Numbers sorted);
double total(Numbers numbers);

// The table of a report's "kernels": time, share, arithmetic rate and memory rate.
void print_kernel_times(Arena *arena, const json_t *report);
