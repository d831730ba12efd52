// Timing a context. Times are in milliseconds.
#pragma once

#include "api/context.h"

// One inference, from the start of the first.
typedef struct TimedRun {
  double enqueue_start, enqueue_end, upload_start, compute_start, compute_end, download_end;
} TimedRun;

// A step of the plan, or a node on the CPU, and its time on each occasion.
typedef struct TimedKernel {
  const Step *step;
  const Node *node;
  Vec(double) times;
  double alone; // of a step, summed over those occasions
} TimedKernel;

// A card's peaks, in each second.
typedef struct Roofline {
  double operations, byte_operations; // in the engine's precision, and on 8-bit operands
  double bytes;
} Roofline;

// Of the current context's card. (roofline.c)
Roofline roofline_of_device(const char *precision);
// Adds a timed kernel's limit, if its work is known.
void roofline_place(json_t *kernel, const Roofline *roofline);

typedef struct Timing {
  Arena *arena;
  ferrule_context *context;
  ferrule_timing_options options;
  const HostTensor *inputs, *outputs;
  bool seeded;       // some of the inputs are
  const char *fault; // that those cause; may be NULL
  Vec(TimedRun) runs;
  double wall;
  Vec(TimedKernel *) kernels;
  Table kernel_index;
  int profile_runs;
  Roofline roofline; // all zeros unless the kernels of a GPU are timed
} Timing;

// Whether to start another run, when `done` have been started since `start` on the clock of seconds_now().
bool timing_wants_more(const Timing *timing, int done, double start);
bool timing_wants_profile(const Timing *timing, double start);
// Fails if the caller gave all the inputs. Seeds that a model cannot take still give a time. `fault` may be NULL.
void timing_note_fault(Timing *timing, const char *fault);
TimedKernel *timing_add_kernel(Timing *timing, const Step *step, const Node *node, double time);

// Each fills in the outputs, the runs, the wall time and the kernels. The context is entered and bound.
void timing_measure_gpu(Timing *timing);
void timing_measure_cpu(Timing *timing);
