// Sorting rows: tiles in shared memory, and then passes that each merge several sorted runs into one. An entry carries
// its position, so no two are equal and the order is stable.
#pragma once

#include "generic.cuh"

template <class Key> struct __align__(2 * sizeof(Key)) Entry {
  Key key, position;
  __device__ bool precedes(Entry other) const {
    return key < other.key || (key == other.key && position < other.position);
  }
};

// Unsigned keys in the order of the values. Both zeros have one key, and NaN has the largest.
DEVICE u32 sort_key(f32 x) {
  const u32 bits = x == 0 ? 0 : bits_of_float(x);
  return x != x ? ~0u : bits >> 31 ? ~bits : bits | 1u << 31;
}
DEVICE u64 sort_key(f64 x) {
  const u64 bits = x == 0 ? 0 : __double_as_longlong(x);
  return x != x ? ~0ull : bits >> 63 ? ~bits : bits | 1ull << 63;
}
DEVICE u64 sort_key(i64 x) { return (u64)x ^ 1ull << 63; }
DEVICE u64 sort_key(u64 x) { return x; }
DEVICE u32 sort_key(u32 x) { return x; }
DEVICE u32 sort_key(i32 x) { return (u32)x ^ 1u << 31; } // and the narrower integers

// The block sorts SLOTS / TILE tiles. Calls read(row, position) for the keys and write(row, place, entry) with them in
// order.
template <class Key, int TILE, int SLOTS, int THREADS, class Read, class Write>
DEVICE void sort_tiles(Index rows, Index length, Read read, Write write) {
  __shared__ Entry<Key> entries[SLOTS];
  const Index tiles = (length + TILE - 1) / TILE, first = (Index)blockIdx.x * (SLOTS / TILE);
  for (int slot = threadIdx.x; slot < SLOTS; slot += THREADS) {
    const Index tile = first + slot / TILE, row = tile / tiles, position = tile % tiles * TILE + slot % TILE;
    entries[slot] = {row < rows && position < length ? read(row, position) : ~(Key)0, (Key)position};
  }
  // A bitonic network, in the form whose comparisons all point the same way.
  for (int size = 2; size <= TILE; size *= 2) {
    for (int step = size / 2; step; step /= 2) {
      __syncthreads();
      for (int pair = threadIdx.x; pair < SLOTS / 2; pair += THREADS) {
        const int low = 2 * pair - (pair & (step - 1)), high = low ^ (step == size / 2 ? size - 1 : step);
        const Entry<Key> a = entries[low], b = entries[high];
        if (!b.precedes(a)) continue;
        entries[low] = b;
        entries[high] = a;
      }
    }
  }
  __syncthreads();
  for (int slot = threadIdx.x; slot < SLOTS; slot += THREADS) {
    const Index tile = first + slot / TILE, row = tile / tiles, place = tile % tiles * TILE + slot % TILE;
    if (row < rows && place < length) write(row, place, entries[slot]);
  }
}

// Where the entry at `place` goes when its run is merged with its neighbours, WAYS in all.
template <int WAYS, class Key> DEVICE Index merged_place(const Entry<Key> *row, u64 length, u64 run, Index place) {
  const Entry<Key> entry = row[place];
  const u64 start = place / (run * WAYS) * (run * WAYS);
  Index result = (Index)start;
  for (u64 begin = start; begin < start + run * WAYS && begin < length; begin += run) {
    Index low = (Index)begin, high = (Index)(begin + run < length ? begin + run : length);
    if (place >= low && place < high) low = high = place;
    while (low < high) {
      const Index middle = low + (high - low) / 2;
      if (row[middle].precedes(entry))
        low = middle + 1;
      else
        high = middle;
    }
    result += low - (Index)begin;
  }
  return result;
}
