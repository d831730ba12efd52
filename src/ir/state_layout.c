#include "ir/state_layout.h"

const StatePart *state_part_of_input(const StateLayout *layout, int input) {
  for (int i = 0; layout && i < layout->parts.count; ++i)
    if (layout->parts.items[i].input == input) return &layout->parts.items[i];
  return NULL;
}

const StatePart *state_part_of_output(const StateLayout *layout, int output) {
  for (int i = 0; layout && i < layout->parts.count; ++i)
    if (layout->parts.items[i].output == output) return &layout->parts.items[i];
  return NULL;
}

const StatePart *state_part_of_kind(const StateLayout *layout, StateKind kind) {
  for (int i = 0; layout && i < layout->parts.count; ++i)
    if (layout->parts.items[i].kind == kind) return &layout->parts.items[i];
  return NULL;
}
