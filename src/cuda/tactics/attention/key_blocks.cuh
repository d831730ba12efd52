// Which blocks of keys a tile of queries must look at: those within the band that its positions allow, less any that
// the mask's summary shows to be hidden.
#pragma once

// A tile of one head's queries, and the slice of the result's columns that is computed for it.
struct Tile {
  int batch, head, first_query, first_column;
};

constexpr int SLICES = (A.width + A.columns - 1) / A.columns;

// `order` maps a tile's place among its head's `tiles` to the tile.
template <class Order> DEVICE Tile locate_tile(const Arguments &args, u32 item, int queries, Order order) {
  const u32 tiles = (args.queries + queries - 1) / queries, place = item / SLICES, head = place / tiles;
  return {int(head / args.heads), int(head % args.heads), int(order(place % tiles, tiles) * queries),
          int(item % SLICES * A.columns)};
}

// With a block for each tile, a causal layer starts with its longest rows.
DEVICE Tile tile_of_block(const Arguments &args, int queries) {
  return locate_tile(args, A.causal ? gridDim.x - 1 - blockIdx.x : blockIdx.x, queries, [](u32 i, u32) { return i; });
}

// The keys that the queries of one batch entry see by position: from first(query) to before end(query).
struct Band {
  int keys, window_offset, causal_offset;
  __device__ int first(int query) const { return A.windowed ? max(0, query + window_offset) : 0; }
  __device__ int end(int query) const { return A.causal ? min(keys, query + causal_offset + 1) : keys; }
};

DEVICE Band band_of(const Arguments &args, int batch) {
  const int keys = A.has_lengths ? max(0, min(key_count(args, batch), args.keys)) : args.keys;
  return {keys, args.window_offset + keys - args.keys, args.causal_offset + keys - args.keys};
}

// `count` blocks, one after another from key `start`.
struct KeyRange {
  int start, count;
};

// With lengths, the blocks end where the keys do, and the first may start before key 0. What lies past the keys may be
// NaN, which a weight of 0 would not hide.
DEVICE KeyRange key_range(Band band, int first_query, int queries) {
  const int first = band.first(first_query) / A.key_alignment * A.key_alignment;
  const int end = band.end(first_query + queries - 1), count = max(0, end - first + A.keys - 1) / A.keys;
  return {A.has_lengths ? end - count * A.keys : first, count};
}

struct KeyBlock {
  int key;    // the first
  bool clear; // the mask need not be computed
  bool last;
};

// Goes through a tile's blocks. All the lanes of a warp take each step together, and classify 32 blocks at a time.
template <int QUERIES> class KeyWalk {
public:
  __device__ KeyWalk(const Arguments &args, Tile tile, KeyRange range) : args(args), tile(tile), range(range) {
    next = find(0);
  }

  __device__ bool done() const { return next >= range.count; }

  __device__ KeyBlock take() {
    KeyBlock block = {range.start + next * A.keys, A.summarised && clear >> (next - classified) & 1};
    next = find(next + 1);
    block.last = done();
    return block;
  }

private:
  const Arguments &args;
  Tile tile;
  KeyRange range;
  int next, classified = -32;
  u32 wanted = 0, clear = 0; // a bit for each block from `classified` on

  __device__ int find(int from) {
    for (; A.summarised && from < range.count; from = classified + 32) {
      if (from >= classified + 32) classify(from);
      if (const u32 ahead = wanted >> (from - classified)) return from + __ffs(ahead) - 1;
    }
    return from;
  }

  __device__ void classify(int from) {
    constexpr int ROWS = (QUERIES + SUMMARY_QUERIES - 1) / SUMMARY_QUERIES;
    constexpr int COLUMNS = A.keys / SUMMARY_KEYS + (A.key_alignment % SUMMARY_KEYS != 0);
    static_assert(QUERIES % SUMMARY_QUERIES == 0 || SUMMARY_QUERIES % QUERIES == 0, "tiles line up with the summary");
    const int block = from + threadIdx.x % 32, key = range.start + min(block, range.count - 1) * A.keys;
    u32 facts = SUMMARY_HIDDEN | SUMMARY_CLEAR;
#pragma unroll
    for (int i = 0; i < ROWS * COLUMNS; ++i) {
      const u32 query = min(tile.first_query + i / COLUMNS * SUMMARY_QUERIES, args.queries - 1);
      const u32 place = min(max(key + min(i % COLUMNS * SUMMARY_KEYS, A.keys - 1), 0), args.keys - 1);
      facts &= block_facts(args, tile.batch, tile.head, query / SUMMARY_QUERIES, place / SUMMARY_KEYS);
    }
    classified = from;
    wanted = __ballot_sync(~0u, block < range.count && !(facts & SUMMARY_HIDDEN));
    clear = __ballot_sync(~0u, facts & SUMMARY_CLEAR);
  }
};
