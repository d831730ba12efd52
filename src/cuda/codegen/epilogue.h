// Epilogues: the maps that follow a convolution or a matmul, computed on its results while they are in registers.
//
// The result is seen as a matrix: one axis is the columns, and the others, in order, are the rows. epilogue_write adds
// this to a kernel's functions, for use where row < rows, column < columns and column is a multiple of the width:
//
//   struct EpilogueShared;  // the operands of `width` neighbouring columns that are the same in every row, or in
//                           // all of a run of `alike_rows`, which are its base EpilogueConstants
//   struct EpilogueLoaded;  // the others, of one row, which may be fetched early
//   void epilogue_share(const Arguments &, int column, EpilogueShared &, int row = 0);
//   void epilogue_load(const Arguments &, int row, int column, EpilogueLoaded &);
//   void epilogue_prefetch(const Arguments &, int row, int column);  // starts to bring those into L2
//   auto epilogue_finish(const Arguments &, int row, int column, const f32 *results, const EpilogueLoaded &,
//                        const EpilogueShared &);
//
// (the last returns the first output's Columns), and the shorthands of cuda/codegen/epilogue_shorthand.cuh. All leave
// alone what is past the last column, and take any placement, with vector access where it allows.
#pragma once

#include "cuda/codegen/kernel.h"

typedef struct Epilogue {
  Value *root; // the value that the kernel's own code computes: float32, with fewer than 2^31 rows and columns
  int column_axis;
  Vec(Node *) nodes;
  int first_input; // the group's inputs from here on are the epilogue's
  bool unrounded;  // its outputs are internal, and the kernel takes them as float32
  int alike_rows;  // what a thread finishes with one EpilogueShared lies in an aligned run of this many; or 0
} Epilogue;

// Also the most columns. It leaves room for the tiles that hang over the end.
enum { MOST_EPILOGUE_ROWS = INT32_MAX - (1 << 20) };

// True if the rows and the columns of such a value can be few enough. epilogue_claim has each run check that they are.
bool epilogue_fits(const Value *root, int column_axis);
Size epilogue_rows(const Epilogue *epilogue);

// Adds the maps that can follow `root` to the group, with their inputs, and all the group's outputs. These get the
// columns innermost, in rows of whole vectors. Call it after adding the tactic's own nodes and inputs.
void epilogue_claim(Backend *backend, Group *group, Group *const *owners, Value *root, int column_axis,
                    Epilogue *epilogue);

// A generic kernel's maps, as the epilogue of a group that has their operands and that kernel's outputs.
typedef struct Adopted {
  Group group;
  Epilogue epilogue;
} Adopted;

// False unless the kernel's outputs are made of `root` and what it loads by maps alone. Without a root this only lists
// the operands, any of which could be one. (epilogue_adopt.c)
bool epilogue_adopt(Backend *backend, const Group *generic, Value *root, int column_axis, Adopted *adopted);
// True if they load from a buffer that the group writes. As part of its kernel, they would read what is not stored yet.
bool adopted_reads_from(const Adopted *adopted, const Group *group);

// For cost models: the instructions for an element, in which a transcendental function counts as several.
double epilogue_map_work(const Epilogue *epilogue);

// The width at which the first output is written 16 bytes at a time.
int epilogue_natural_width(const Group *group);

// The 32-bit registers that an EpilogueShared and an EpilogueLoaded take.
int epilogue_shared_registers(const Group *group, const Epilogue *epilogue, int width);
int epilogue_loaded_registers(const Group *group, const Epilogue *epilogue, int width);

// True if epilogue_share reads nothing but weights, and so need not wait for earlier kernels.
bool epilogue_shares_weights_only(const Group *group, const Epilogue *epilogue);

// Code for element `i` of some Columns of the type, as a float32.
const char *column_as_float(KernelWriter *k, DType type, const char *columns);

// `width` is 1, 2, 4, 8 or 16.
void epilogue_write(KernelWriter *k, const Group *group, const Epilogue *epilogue, int width);
// Within a namespace, for a kernel that has two.
void epilogue_write_in(KernelWriter *k, const char *space, const Group *group, const Epilogue *epilogue, int width);
