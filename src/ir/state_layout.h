// State: inputs whose next values are outputs, so that they can stay where they lie from one run to the next.
#pragma once

#include "ir/sizes/shape.h"

typedef enum StateKind {
  STATE_REPLACED, // each run computes it anew, as for a recurrent network
  STATE_LENGTHS,  // int64: how much of the growing parts is valid, for each row or for all. It too is replaced
  STATE_GROWING,  // each run adds rows along an axis
  STATE_UPDATED,  // each run overwrites the rows that the model chooses
  STATE_KEPT      // the first run computes it and the others read it, as for an encoder's keys
} StateKind;

typedef struct StatePart {
  StateKind kind;
  int input, output;
  int axis; // along which it grows
} StatePart;

// At first the ports are the model's own. Once the state is resident, a growing part has a fixed capacity along its
// axis, the lengths and the mask's cache are further parts that follow the model's ports, and the mask is given for the
// new rows alone.
typedef struct StateLayout {
  Vec(StatePart) parts;
  Size appended; // to each growing part, by one run
  int mask;      // the input that masks the past and the new rows, or -1
  int started;   // the input that tells a merged decoder whether there is a past, or -1
  bool resident;
} StateLayout;

// Such a part's input and output are one piece of memory while a GPU runs. The others are replaced when the run ends.
static inline bool state_is_in_place(const StatePart *part) { return part->kind >= STATE_GROWING; }

// Each of these takes NULL for no state, and returns NULL if there is no such part.
const StatePart *state_part_of_input(const StateLayout *layout, int input);
const StatePart *state_part_of_output(const StateLayout *layout, int output);
const StatePart *state_part_of_kind(const StateLayout *layout, StateKind kind); // the first

// True for an input that a caller leaves to the state.
static inline bool state_gives_input(const StateLayout *layout, int input) {
  return layout && (input == layout->started || state_part_of_input(layout, input));
}
