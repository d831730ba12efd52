// Sorting rows: tiles in shared memory, and then passes that each merge several sorted runs into one. An entry carries
// its position, so no two are equal and the order is stable. A barrier parts each stage of a tile's network from the
// next: that of a warp where both stay within its entries, and otherwise the block's.
#pragma once

#include "generic.cuh"

template <class Key> struct __align__(2 * sizeof(Key)) Entry {
  Key key, position;
  __device__ bool precedes(Entry other) const {
    if constexpr (sizeof(Key) == 4) return ((u64)key << 32 | position) < ((u64)other.key << 32 | other.position);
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

// Sorts each TILE of the entries with a bitonic network, in the form whose comparisons all point the same way.
template <int TILE, int SLOTS, int THREADS, class Key> DEVICE void sort_shared(Entry<Key> *entries) {
  static_assert((TILE & (TILE - 1)) == 0 && SLOTS % TILE == 0, "the slots are whole tiles of a power of two");
  for (int size = 2; size <= TILE; size *= 2) {
    for (int step = size / 2; step; step /= 2) {
      // Up to a step of 32, a warp's pairs make up 64 neighbouring entries.
      if (size > 2 && (step == size / 2 ? step : 2 * step) <= 32)
        __syncwarp();
      else
        __syncthreads();
#pragma unroll
      for (int first = 0; first < SLOTS / 2; first += THREADS) {
        const int pair = first + threadIdx.x;
        if (SLOTS / 2 % THREADS && pair >= SLOTS / 2) break;
        const int low = 2 * pair - (pair & (step - 1)), high = low ^ (step == size / 2 ? size - 1 : step);
        const Entry<Key> a = entries[low], b = entries[high];
        const bool swaps = b.precedes(a);
        entries[low] = swaps ? b : a;
        entries[high] = swaps ? a : b;
      }
    }
  }
  __syncthreads();
}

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
  sort_shared<TILE, SLOTS, THREADS>(entries);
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

// ---- Selection ----

// An entry with this position only fills a place.
template <class Key> DEVICE Entry<Key> no_entry() { return {~(Key)0, ~(Key)0}; }

// A byte of the entry, from the most significant of its key to the least significant of its position.
template <class Key> DEVICE u32 digit_of(Entry<Key> entry, int place) {
  constexpr int BYTES = sizeof(Key);
  return (u32)((place < BYTES ? entry.key : entry.position) >> 8 * (BYTES - 1 - place % BYTES)) & 255;
}

// The first warp finds the digit under which the entry of rank `wanted` lies, and how many lie under lower ones.
DEVICE void find_digit(const u32 *counts, u32 wanted, u32 *found) {
  const Pack<u32, 8> mine = *(const Pack<u32, 8> *)(counts + 8 * threadIdx.x);
  u32 own = 0;
#pragma unroll
  for (int i = 0; i < 8; ++i) own += mine.at[i];
  u32 through = own;
  for (int step = 1; step < 32; step *= 2) {
    const u32 earlier = __shfl_up_sync(~0u, through, step);
    if (threadIdx.x >= step) through += earlier;
  }
  if (through - own >= wanted || (through < wanted && threadIdx.x < 31)) return;
  u32 before = through - own, count = mine.at[0], passed = 0;
#pragma unroll
  for (int i = 1; i < 8; ++i)
    if (before + count < wanted) before += count, count = mine.at[i], passed = i;
  found[0] = 8 * threadIdx.x + passed, found[1] = before, found[2] = count;
}

// Puts at least the `wanted` best of the block's THREADS * EACH entries into `best`, in any order, and fills the rest
// of its ROOM. It is a radix selection: each round takes the entries below one digit, and goes on with those that have
// it, until there is room for them all.
// Positions fit in POSITION_BYTES. A LONG_READ is not unrolled, since that would take seconds to compile.
template <class Key, int EACH, int ROOM, int THREADS, int POSITION_BYTES, bool LONG_READ, class Read>
DEVICE void select_best(u32 wanted, Entry<Key> *best, Read read) {
  static_assert(EACH <= 32 && THREADS % 32 == 0, "a thread has a bit for each entry, and a warp finds the digit");
  __shared__ __align__(16) u32 counts[257]; // the last is for the entries that are not open
  __shared__ u32 found[3], taken;
  const u32 spare = ROOM - wanted;
  Entry<Key> entries[EACH];
  u32 open = 0; // a bit for each entry that is neither taken nor out
  Entry<Key> staged[EACH];
  if constexpr (LONG_READ) {
#pragma unroll 1
    for (int i = 0; i < EACH; ++i) staged[i] = read(i * THREADS + threadIdx.x);
  }
#pragma unroll
  for (int i = 0; i < EACH; ++i) {
    entries[i] = LONG_READ ? staged[i] : read(i * THREADS + threadIdx.x);
    open |= (u32)(entries[i].position != ~(Key)0) << i;
  }
  for (int slot = threadIdx.x; slot < ROOM; slot += THREADS) best[slot] = no_entry<Key>();
  if (!threadIdx.x) taken = 0;
  for (int place = 0; wanted; ++place) {
    if (place == sizeof(Key)) place += sizeof(Key) - POSITION_BYTES;
    for (int digit = threadIdx.x; digit < 256; digit += THREADS) counts[digit] = 0;
    __syncthreads();
    u32 digits[EACH];
    if (open) {
#pragma unroll
      for (int i = 0; i < EACH; ++i) {
        digits[i] = open >> i & 1 ? digit_of(entries[i], place) : 256;
        atomicAdd(&counts[digits[i]], 1u);
      }
    }
    __syncthreads();
    if (threadIdx.x < 32) find_digit(counts, wanted, found);
    __syncthreads();
    const u32 digit = found[0];
    const bool last = found[1] + found[2] <= wanted + spare;
    wanted = last ? 0 : wanted - found[1];
    if (!open) continue;
    u32 chosen = 0, tied = 0;
#pragma unroll
    for (int i = 0; i < EACH; ++i)
      chosen |= (u32)(digits[i] < digit + last) << i, tied |= (u32)(digits[i] == digit) << i;
    open = tied;
    if (!chosen) continue;
    u32 slot = atomicAdd(&taken, __popc(chosen));
#pragma unroll
    for (int i = 0; i < EACH; ++i)
      if (chosen >> i & 1) best[slot++] = entries[i];
  }
  __syncthreads();
}
