// The builder's side of quantisation: whether to calibrate, and what the engine says about its 8-bit layers.
#pragma once

#include "job/job.h"

// Calibrates if the options ask for it, and then makes the job's reference the quantised model.
void quantise_job(Job *job);

// Adds "quantisation" to an engine's "about" section, and logs its gist. docs/quantisation.md gives the fields.
void quantise_write_account(json_t *about, const Job *job, const Candidate *candidate);

// Warns if the engine's scales are made up.
void quantise_warn(const json_t *about, Reporter *reporter);
