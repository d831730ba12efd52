// Mutations that keep a format's lengths right. One that inserts a byte blindly spoils every length round it, and so
// never gets past the outermost reader.
#pragma once

#include "base/file.h"

typedef struct Mutator {
  Arena *arena;
  uint64_t state;
} Mutator;

// Each returns the changed bytes, or fails if they are not in its format.
typedef Bytes (*Mutation)(Mutator *m, Bytes bytes);
Bytes mutate_message(Mutator *m, Bytes bytes); // Protocol Buffers
Bytes mutate_engine(Mutator *m, Bytes bytes);

// As LLVMFuzzerCustomMutator. Now and then, and if `mutation` fails, it changes bytes blindly.
size_t mutate_with(Mutation mutation, uint8_t *data, size_t size, size_t room, unsigned seed);
