// NumPy's array files. `path` serves the messages.
#pragma once

#include "cli/files/files.h"
#include "cli/tensor.h"

// Reads either byte order and either memory order into a nameless row-major tensor. Elements of a type that NumPy
// lacks (it saves bfloat16 as "V2") are taken as `opaque`, if their size is its size.
ferrule_tensor npy_decode(Arena *arena, Bytes bytes, const char *path, ferrule_dtype opaque);

// A type that NumPy lacks is widened to float32 or to a byte.
void npy_write(Arena *arena, const char *path, const ferrule_tensor *tensor);

typedef struct NpzMember {
  const char *name; // without ".npy"
  Bytes bytes;
} NpzMember;
typedef Vec(NpzMember) NpzMembers;

// The .npy files in an archive from numpy.savez or numpy.savez_compressed.
NpzMembers npz_unpack(Arena *arena, Bytes archive, const char *path);
