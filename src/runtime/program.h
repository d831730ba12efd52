// The inside of a Program, for the executor. Nothing in it changes once it is loaded.
#pragma once

#include "runtime/device.h"
#include "runtime/executor.h"

struct Program {
  const Plan *plan;
  CudaContext context;
  int processors;
  CudaFunction *functions; // for each kernel
  DeviceAddress *weights;
  int input_count, output_count;
  Vec(const Symbol *) shape_symbols; // those that are bound before a run, but for the run counter
  Vec(const Symbol *) bound_symbols; // those that a STEP_BIND binds
  Vec(const Step *) input_reads;     // each STEP_READ of an input at a fixed place, whose value the host may know
  int read_values;                   // that those bind, in all
  bool *on_device;                   // by input: some other step uses it
  bool forbids_capture;              // one of its plugins cannot be part of a CUDA graph
  int step_count, most_symbols, most_argument_bytes;
};
