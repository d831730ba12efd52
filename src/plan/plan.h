// A plan is what a GPU engine holds: kernels, weights, buffers and steps, as plain data. It names no operator, so the
// runtime that follows it need not change when kernels do.
#pragma once

#include "base/file.h"
#include "base/plugin.h"
#include "ir/signature.h"

typedef enum BufferKind {
  BUFFER_INPUT,      // the caller's memory for signature.inputs[index]
  BUFFER_OUTPUT,     // the caller's memory for signature.outputs[index]; a late size needs a STEP_ALLOCATE
  BUFFER_WEIGHT,     // plan->weights[index], shared by all contexts
  BUFFER_ACTIVATION, // part of the context's arena; `bytes` is not late
  BUFFER_GROWING,    // memory of its own, sized by STEP_ALLOCATE
  BUFFER_COUNTERS,   // of constant size; zeroed when the context is made, and left zeroed by each kernel that uses it
  // Each of these two is one 32-bit word of the context, however many buffers name it: 0, or a fault's number.
  BUFFER_STATUS, // the first fault of the run in progress. The run's last kernel clears it, and moves it to
  BUFFER_REPORT  // this word in the host's memory, which the host clears
} BufferKind;

// Every buffer starts on a multiple of 16 bytes, and the runtime's own on a multiple of 256.
typedef struct Buffer {
  BufferKind kind;
  int index;
  Size bytes;
  // From plan_memory: the activations that this one lies above. It starts where the highest of them ends, so offsets
  // follow the shapes in use. They come before it in plan->arena_order.
  Vec(int) above;
} Buffer;

typedef enum Access { ACCESS_READ = 1, ACCESS_WRITE = 2, ACCESS_BOTH = 3 } Access;

typedef struct Address {
  int buffer;
  Size offset; // in bytes
} Address;

// The driver's tensor map, with axes innermost first. Elements are raw bits unless `round_to_tf32`. What lies outside
// the extents reads as zero. An extent of 0 is encoded as 1: the kernel must not use such a map.
typedef struct TensorMap {
  Address base;
  int element_bytes, rank;
  bool round_to_tf32;
  int swizzle_bytes; // 0, 32, 64 or 128
  Size extents[5];
  Size strides[5]; // in bytes; strides[0] is unused
  int element_strides[5];
  int box[5]; // for im2col, box[0] is the channels of a pixel and box[1] the number of pixels
  bool im2col;
  Size lower_corner[3], upper_corner[3];
} TensorMap;

typedef enum ArgumentKind { ARGUMENT_ADDRESS, ARGUMENT_I32, ARGUMENT_I64, ARGUMENT_TENSOR_MAP } ArgumentKind;

// A kernel has one parameter, a structure. This is one of its fields.
typedef struct Argument {
  ArgumentKind kind;
  int position;  // in bytes
  Access access; // of an address or a tensor map
  Address address;
  Size value;
  const TensorMap *map;
} Argument;

typedef struct Kernel {
  const char *name; // of its entry point
  Bytes cubin;
} Kernel;

// What a step stands for. Only people and tools read it.
typedef struct Label {
  const char *tactic, *configuration;
  Vec(const char *) nodes;           // names of source nodes
  Vec(const char *) inputs, outputs; // such as "float16 [batch, 64, 56, 56] NHWC"
  Size operations, bytes;            // the least arithmetic and memory traffic that it needs
  double microseconds;               // as tuned; 0 if it was not timed
} Label;

// Skipped if any extent of the grid is 0.
typedef struct Launch {
  int kernel;
  Size grid[3];
  int threads, shared_bytes; // shared_bytes is the dynamic part
  int cluster;               // blocks along x that form a cluster; 0 for none
  // The kernel waits for its predecessors itself before it touches anything but weights, so it may start early.
  bool overlaps;
  bool cooperative; // its blocks wait for one another, so the driver must run them all at once or refuse
  int argument_bytes;
  Vec(Argument) arguments;
} Launch;

typedef struct ExternalTensor {
  DType type;
  Shape shape;
  Address address; // it is dense
} ExternalTensor;

// A call to a plugin.
typedef struct External {
  PluginUse use;
  int input_count;
  Vec(ExternalTensor) tensors; // the inputs, and then the outputs
} External;

typedef struct Step Step;

typedef struct Block {
  Vec(Step *) steps;
} Block;

typedef enum StepKind {
  STEP_LAUNCH,
  STEP_COPY,       // `size` bytes from `from` to `to`
  STEP_FILL,       // `size` zero bytes at `to`
  STEP_READ,       // waits for the device, and binds `symbols` to the integers of `type` at `from`
  STEP_BIND,       // binds symbols[i] to values[i], all evaluated first
  STEP_CHECK,      // fails the run with `message` if `size` is 0
  STEP_ALLOCATE,   // gives to.buffer at least `size` bytes, keeping the first to.offset bytes that it held
  STEP_IF,         // runs bodies[0] if `size` is not 0, else bodies[1]
  STEP_WHILE,      // runs bodies[0] for as long as `size` is not 0
  STEP_EXTERNAL,   // calls `external`, with a workspace of `size` bytes at `to`
  STEP_PROCESSORS, // binds `symbols` to the number of multiprocessors that the context has
  STEP_SWAP        // the buffers of `to` and `from`, activations of one size, trade their memory
} StepKind;

enum { MOST_STEP_LANES = 4 };

// Steps may always take effect in order. Those of the main block also state what they really depend on, so that
// independent ones can run at once: the step before them in their lane, and those in `after`.
struct Step {
  StepKind kind;
  int lane;
  Vec(int) after;     // earlier steps of the main block, in other lanes
  const Label *label; // may be NULL
  Launch launch;
  const External *external;
  Address to, from;
  Size size;
  DType type; // 0 stands for int64
  Vec(const Symbol *) symbols;
  Vec(Size) values;
  const char *message;
  Block bodies[2];
};

typedef struct Plan {
  Arena *arena;
  SizePool *sizes;
  Signature signature;
  int arch; // 90 for sm_90
  Vec(Kernel) kernels;
  Vec(Bytes) weights;
  Vec(Buffer) buffers;
  Vec(int) arena_order;
  Block main;
  Vec(const char *) faults; // the message of each fault, which are numbered from 1
} Plan;

static inline int plan_add_buffer(Plan *plan, BufferKind kind, int index, Size bytes) {
  vec_push(plan->arena, &plan->buffers, (Buffer){.kind = kind, .index = index, .bytes = bytes});
  return plan->buffers.count - 1;
}

static inline Step *plan_add_step(Plan *plan, Block *block, StepKind kind) {
  Step *step = arena_new(plan->arena, Step, 1);
  step->kind = kind;
  vec_push(plan->arena, &block->steps, step);
  return step;
}

// Lets activations whose lifetimes do not overlap share memory, packing them for the first profile's tuned shapes.
// Drops the kernels and weights that no step uses.
void plan_memory(Plan *plan);

// The arena's size for the bound shapes. Unless it is NULL, `offsets` gets an entry for each of the plan's buffers.
int64_t plan_arena_layout(const Plan *plan, Bindings *bindings, int64_t *offsets);
