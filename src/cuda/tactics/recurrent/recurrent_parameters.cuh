// The parameters of recurrent.cuh and the layout of its shared memory, which the host and the kernel share.
#pragma once

enum { RECURRENT_WARPS = 8, RECURRENT_THREADS = 32 * RECURRENT_WARPS, RECURRENT_MOST_PHASES = 2 };

typedef struct RecurrentParameters {
  int directions, hidden;
  int states, slices;            // that a step carries, and that it stacks
  int first_gates, second_gates; // the product of each phase has this many columns for each hidden unit
  int element_bytes;             // of the products' operands
  int units;                     // of one block: 16, 32, 64 or 128
  int rows;                      // of the batch, that a team takes at once: a multiple of 8
  int register_fragments;        // of a thread's weights; the others are in shared memory
} RecurrentParameters;

typedef struct RecurrentLayout {
  int team;          // the blocks that share a direction's hidden units
  int depth_warps;   // the warps that share the depth of one tile of 16 units
  int chunks;        // 64-byte pieces of that depth, for each of them
  int fragments;     // 16 bytes of weights each, for a thread
  int cells;         // pairs of a row and a unit, for a thread
  int operand_words; // in a row of the operand
  // Shared memory. The pitches count words, and keep a warp's accesses in different banks.
  int sums_pitch, operand_pitch;
  int sums, operand, weights, bytes;
} RecurrentLayout;

HOST_AND_KERNEL RecurrentLayout recurrent_layout(RecurrentParameters p) {
  RecurrentLayout l = {0};
  const int most_gates = p.first_gates > p.second_gates ? p.first_gates : p.second_gates;
  l.team = (p.hidden + p.units - 1) / p.units;
  l.depth_warps = RECURRENT_WARPS * 16 / p.units;
  l.operand_words = l.team * p.units * p.element_bytes / 4;
  l.chunks = (l.operand_words + 16 * l.depth_warps - 1) / (16 * l.depth_warps);
  l.fragments = (p.first_gates + p.second_gates) * l.chunks * 2;
  l.cells = (p.units * p.rows + RECURRENT_THREADS - 1) / RECURRENT_THREADS;
  l.sums_pitch = p.units + 4;
  l.operand_pitch = (l.operand_words + 31) / 32 * 32 + 16;
  l.operand = l.sums + l.depth_warps * most_gates * p.rows * l.sums_pitch * 4;
  l.weights = l.operand + (l.team == 1 ? p.rows * l.operand_pitch * 4 : 0);
  l.bytes = l.weights + (l.fragments - p.register_fragments) * RECURRENT_THREADS * 16;
  return l;
}
