// The configurations of the Hopper attention kernels: which there are, what follows from each, and how long it takes.
#pragma once

#include "cuda/tactics/attention/attention.h"
#include "cuda/tactics/attention/hopper_attention_parameters.cuh"

typedef enum HopperOption {
  HOPPER_PIPELINED = 1,     // hopper_pipeline.cuh, and not hopper_attention.cuh
  HOPPER_EARLY_RELEASE = 2, // the rest are those of HopperAttention
  HOPPER_PAIRED = 4,
  HOPPER_PING_PONG = 8,
  HOPPER_LAZY = 16,
  HOPPER_TAIL = 32,
  HOPPER_ONES = 64,
  HOPPER_PERSISTENT = 128, // there is a block for each multiprocessor, and not for each run of tiles
} HopperOption;

// The knobs of a Configuration.
typedef struct HopperBlocking {
  int groups, keys, options;
  int tiles; // that a block takes in a row
  int slices, row_bytes;
} HopperBlocking;

typedef struct HopperTiling {
  bool fits;
  AttentionParameters a;
  HopperAttention p;
  HopperAttentionShared shared;
  int entry_registers; // that each thread must start with, or 0
} HopperTiling;

enum { HOPPER_DEEPEST_HEAD = 768 }; // whose 64 queries leave room for two stages of keys and values

// True if a head of a sequence fits one tile of a QKV projection, and there are enough of those to keep the card busy.
bool hopper_attention_suits_projection(Backend *backend, const Group *group);

// The pipeline's blocks, or pairs of them, that run at once.
int hopper_attention_most_clusters(const Backend *backend, const HopperAttention *p);

HopperTiling hopper_attention_tiling(const Backend *backend, const Group *group, HopperBlocking b);
void hopper_attention_configure(Backend *backend, const Group *group, Bindings *shapes, Candidates *candidates);
