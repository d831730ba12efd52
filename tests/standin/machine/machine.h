// The emulated card, as the driver sees it. It runs one launch at a time: the caller holds the driver's lock.
#pragma once

#include "cubin.h"

typedef struct Grid {
  const char *name;
  void (*entry)(const void *arguments);
  const void *arguments;
  StandinIndex blocks, threads;
  int cluster, registers;
  bool overlaps, cooperative;
  u8 *static_shared;
  u32 static_bytes, dynamic_bytes;
} Grid;

// Returns false, having said why on stderr, if the kernel did anything that a card forbids or leaves undefined.
bool machine_run(const Grid *grid);

// The 128 bytes of a tensor map. The second word is spare, since callers clear a bit of it for some drivers.
typedef struct EncodedMap {
  u8 *base;
  u64 spare;
  u64 strides[4];
  u32 last[5], magic; // `last` is each extent less one
  u16 box[5];
  i16 lower[3], upper[3];
  u8 steps[5], rank, element_bytes, swizzle_bytes;
  bool im2col, round_to_tf32;
} EncodedMap;

enum { MAP_MAGIC = 0x70614D54, POISON = 0xFF }; // poison is NaN in every float format

// From the driver: whether all of these bytes lie in one allocation that the card can reach.
bool memory_holds(const void *start, size_t bytes);
