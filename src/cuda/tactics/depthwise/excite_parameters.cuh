// What excite.cuh is compiled for, and how it lays out its weights and shared memory.
#pragma once

typedef struct ExciteParameters {
  int channels, hidden, outputs;
  int element_bytes; // of what is pooled
  int cluster;       // the blocks that share an image; 1 for none
  int threads;
} ExciteParameters;

// A block's share of one layer. Its weights are [4][quad of columns][vector] of 16 bytes, and a team of neighbouring
// threads divides the vectors of a quad.
typedef struct ExciteLayer {
  int vectors, quads, team, bytes;
} ExciteLayer;

HOST_AND_KERNEL ExciteLayer excite_layer(ExciteParameters p, int second) {
  ExciteLayer layer = {0};
  layer.vectors = second ? (p.hidden + 7) / 8 : (p.channels / 8 + p.cluster - 1) / p.cluster;
  layer.quads = second ? (p.outputs + 4 * p.cluster - 1) / (4 * p.cluster) : (p.hidden + 7) / 8 * 2;
  layer.team = 1;
  while (layer.team < 32 && layer.team < layer.vectors && 2 * layer.team * layer.quads <= p.threads) layer.team *= 2;
  layer.bytes = 4 * layer.quads * layer.vectors * 16;
  return layer;
}

// Offsets into shared memory.
typedef struct ExciteShared {
  int first, second; // the layers' weights, as they lie in device memory
  int lanes;         // [thread] of 8 partial sums
  int means, hidden; // floats
  int inbox;         // [cluster][hidden] of the first layer's partial sums
  int barrier;       // counts the inbox's bytes
  int bytes;
} ExciteShared;

HOST_AND_KERNEL ExciteShared excite_shared(ExciteParameters p) {
  const ExciteLayer first = excite_layer(p, 0), second = excite_layer(p, 1);
  ExciteShared s = {0};
  s.second = s.first + first.bytes;
  s.lanes = s.second + second.bytes;
  s.means = s.lanes + p.threads * 32;
  s.hidden = s.means + first.vectors * 32;
  s.inbox = s.hidden + first.quads * 16;
  s.barrier = s.inbox + p.cluster * first.quads * 16;
  s.bytes = s.barrier + 8;
  return s;
}
