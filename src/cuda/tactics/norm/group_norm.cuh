// GroupNorm and InstanceNorm over images whose channels are innermost.
//
// A block takes one image's slab of whole groups, and every args.parts-th chunk of its pixels. A thread keeps to one
// vector of channels, so its statistics and the epilogue's constants stay in registers. Three steps follow each other:
//   1. Each thread gathers moments for the atoms of its vector, from pixels or from an earlier kernel's partial
//   moments.
//   2. The block merges those through shared memory, and a cluster then merges those of its blocks.
//   3. It normalises its pixels and runs the epilogue, or else it writes its moments for a later kernel.
// So one kernel does a small norm whole, and reads its pixels again from L1. A large one takes a kernel for the
// statistics, unless the product before it left them, then perhaps one that only merges, and one that applies. Every
// merge has a fixed order, and none subtracts two large sums.
//
// Partial moments lie in slots of [channels / atom] Moments, beside the count of the numbers behind each slot's atoms.
//
// Barriers: in a cluster, each block sends its totals to all with st.async, and waits on its own mbarrier until all
// have come. The cluster barrier at the start shows that every mbarrier has been initialised.
#include "moments.cuh"
#if __CUDA_ARCH__ >= 900
#include "hopper.cuh"
#endif

constexpr NormShared SHARED = norm_shared(P);
constexpr int ATOMS = P.width / P.atom, SLAB_ATOMS = P.slab_vectors * ATOMS;
constexpr int VECTORS = (P.channels + P.width - 1) / P.width, SLABS = (VECTORS + P.slab_vectors - 1) / P.slab_vectors;
constexpr int UNIT_ATOMS = norm_unit_atoms(P), UNITS = norm_units(P), CHUNK = P.lanes * P.batch;
static_assert(P.width % P.atom == 0 && P.group_channels % P.atom == 0, "an atom lies in one vector and one group");
static_assert(P.lanes * P.slab_vectors <= P.threads && P.threads % 32 == 0, "whole warps hold the lanes");
static_assert(P.cluster == 1 || (P.applies && !P.reads_moments), "only a whole norm needs a cluster");
static_assert(P.batch % P.ahead == 0, "the epilogue's operands come in whole rounds");

constexpr int TEAM = norm_team(P);

struct __align__(16) Total {
  f32 count;
  f32 mean, m2, unused;
};

typedef Columns<Element, P.width> Vector;
typedef Pack<Moments, ATOMS> VectorMoments;

struct Place {
  int image, part, slab, lane, vector; // the last is within the slab
  int channel;
  bool live; // the thread has channels
};

template <class T> DEVICE T *shared_at(int offset) { return (T *)(dynamic_shared() + offset); }

DEVICE Place find_place(const Arguments &args) {
  Place at;
  // A cluster's blocks are neighbours. Otherwise the slabs are, which together read whole pixels.
  const u32 block = blockIdx.x, rest = P.cluster > 1 ? block / P.cluster / SLABS : block / SLABS;
  at.slab = (P.cluster > 1 ? block / P.cluster : block) % SLABS;
  at.part = P.cluster > 1 ? block % P.cluster : rest % args.parts;
  at.image = P.cluster > 1 ? rest : rest / args.parts;
  at.lane = threadIdx.x / P.slab_vectors;
  at.vector = threadIdx.x % P.slab_vectors;
  at.channel = (at.slab * P.slab_vectors + at.vector) * P.width;
  at.live = at.lane < P.lanes && (VECTORS % P.slab_vectors == 0 || at.channel < P.channels);
  return at;
}

// ---- Step 1 ----

#if READS_PIXELS
DEVICE int pixel_of(Place at, int chunk, int i) { return chunk * CHUNK + i * P.lanes + at.lane; }

DEVICE void load_batch(const Arguments &args, Place at, int chunk, Vector (&batch)[P.batch]) {
  const Element *from = args.input + (i64)at.image * args.image_step + at.channel;
#pragma unroll
  for (int i = 0; i < P.batch; ++i) {
    batch[i] = {};
    if (at.live && pixel_of(at, chunk, i) < args.pixels)
      load_columns<true, P.reads_moments || !P.applies>(batch[i], from + (i64)pixel_of(at, chunk, i) * args.pixel_step,
                                                        1, P.width);
  }
}

// Each batch is summed about the mean so far, which keeps the sums small. The last batch stays in `batch`.
DEVICE f32 gather_pixels(const Arguments &args, Place at, Vector (&batch)[P.batch], VectorMoments &moments) {
  f32 count = 0;
  for (int chunk = at.part; chunk * CHUNK < args.pixels; chunk += args.parts) {
    load_batch(args, at, chunk, batch);
    f32 sums[ATOMS] = {}, squares[ATOMS] = {};
#pragma unroll
    for (int a = 0; a < ATOMS; ++a)
      if (chunk == at.part) moments.at[a].mean = DECODE(batch[0], a * P.atom);
#pragma unroll
    for (int i = 0; i < P.batch; ++i) {
      if (pixel_of(at, chunk, i) >= args.pixels) break;
      count += P.atom;
#pragma unroll
      for (int c = 0; c < P.width; ++c) {
        const f32 distance = DECODE(batch[i], c) - moments.at[c / P.atom].mean;
        sums[c / P.atom] += distance;
        squares[c / P.atom] += distance * distance;
      }
    }
    const f32 inverse = __fdividef(1, fmaxf(count, 1));
#pragma unroll
    for (int a = 0; a < ATOMS; ++a) {
      moments.at[a].mean += sums[a] * inverse;
      moments.at[a].m2 += squares[a] - sums[a] * (sums[a] * inverse);
    }
  }
  return count;
}
#endif

#if READS_MOMENTS
// A product's tile has slots for each image that it touches, so tile t has those of image n at t + n.
DEVICE void find_slots(const Arguments &args, int image, int &first, int &end) {
  first = image * args.image_slots, end = first + args.image_slots;
  if (!P.tile_slots) return;
  first = (int((u32)first / args.tile_rows) + image) * P.tile_slots;
  end = (int((u32)(end - 1) / args.tile_rows) + image + 1) * P.tile_slots;
}

// A block that applies needs all of its image's slots. One that only merges takes its part of them.
DEVICE f32 gather_moments(const Arguments &args, Place at, VectorMoments &moments) {
  constexpr int AT_ONCE = ATOMS > 4 ? 2 : 4;
  int first, end;
  find_slots(args, at.image, first, end);
  const int step = P.applies ? P.lanes : P.lanes * args.parts;
  f32 count = 0;
  for (int slot = first + (P.applies ? 0 : at.part * P.lanes) + at.lane; slot < end; slot += AT_ONCE * step) {
    VectorMoments more[AT_ONCE] = {};
    f32 counts[AT_ONCE] = {};
#pragma unroll
    for (int i = 0; i < AT_ONCE; ++i) {
      if (slot + i * step >= end) break;
      counts[i] = args.counts[slot + i * step];
      if (at.live)
        more[i] = ((const VectorMoments *)args.moments)[(i64)(slot + i * step) * VECTORS + at.channel / P.width];
    }
#pragma unroll
    for (int i = 0; i < AT_ONCE; ++i) {
      if (counts[i] == 0) continue;
      const f32 share = share_of(counts[i], count + counts[i]);
#pragma unroll
      for (int a = 0; a < ATOMS; ++a) merge_moments(moments.at[a], count, more[i].at[a], share);
      count += counts[i];
    }
  }
  return count;
}
#endif

// ---- Step 2 ----

// Calls `visit(count, moments)` for a team member's share of a unit's entries.
template <class Visit> DEVICE void each_entry(int unit, int member, Visit visit) {
  constexpr int ENTRIES = P.lanes * UNIT_ATOMS;
#pragma unroll 8
  for (int first = 0; first < ENTRIES; first += TEAM) {
    const u32 entry = first + member, lane = entry / UNIT_ATOMS;
    if (unit < UNITS && entry < ENTRIES)
      visit(shared_at<f32>(SHARED.counts)[lane],
            shared_at<Moments>(SHARED.entries)[lane * SLAB_ATOMS + unit * UNIT_ATOMS + entry % UNIT_ATOMS]);
  }
}

// Calls `take(unit, member, total)` in each thread of the team that has merged a unit.
template <class Take> DEVICE void merge_block(Place at, const VectorMoments &moments, f32 count, Take take) {
  Moments *entries = shared_at<Moments>(SHARED.entries);
  f32 *counts = shared_at<f32>(SHARED.counts);
  if (at.lane < P.lanes) {
    ((VectorMoments *)entries)[threadIdx.x] = moments;
    if (at.vector == 0) counts[at.lane] = count;
  }
  __syncthreads();
  const int member = threadIdx.x % TEAM;
#pragma unroll
  for (int first = 0; first < UNITS; first += P.threads / TEAM) {
    if (first + threadIdx.x / 32 * (32 / TEAM) >= UNITS) break;
    const int unit = first + threadIdx.x / TEAM;
    // Means are summed about the first, so that equal ones merge exactly.
    const f32 pivot = entries[min(unit, UNITS - 1) * UNIT_ATOMS].mean;
    Total total = {};
    each_entry(unit, member, [&](f32 n, Moments m) { total.count += n, total.mean += n * (m.mean - pivot); });
    total.count = team_sum<TEAM>(total.count);
    total.mean = pivot + __fdividef(team_sum<TEAM>(total.mean), fmaxf(total.count, 1));
    each_entry(unit, member,
               [&](f32 n, Moments m) { total.m2 += m.m2 + n * (m.mean - total.mean) * (m.mean - total.mean); });
    total.m2 = team_sum<TEAM>(total.m2);
    if (unit < UNITS) take(unit, member, total);
  }
}

#if APPLIES
DEVICE void publish(Place at, int unit, int member, Total total) {
#if __CUDA_ARCH__ >= 900
  if constexpr (P.cluster > 1) {
    const u32 base = shared_address(dynamic_shared()), to = base + SHARED.totals + (at.part * UNITS + unit) * 16;
    for (int rank = member; rank < P.cluster; rank += TEAM)
      store_remote(cluster_address(to, rank), bits_of_float(total.count), bits_of_float(total.mean),
                   bits_of_float(total.m2), 0, cluster_address(base + SHARED.barrier, rank));
    return;
  }
#endif
  if (member == 0) shared_at<Total>(SHARED.totals)[unit] = total;
}

DEVICE void prepare_exchange() {
#if __CUDA_ARCH__ >= 900
  if constexpr (P.cluster > 1) {
    const u32 barrier = shared_address(dynamic_shared()) + SHARED.barrier;
    if (threadIdx.x == 0) {
      barrier_init(barrier, 1);
      barrier_arrive_expecting(barrier, P.cluster * UNITS * 16);
      fence_async_proxy();
    }
    cluster_arrive(), cluster_wait();
  }
#endif
}

DEVICE void await_totals() {
#if __CUDA_ARCH__ >= 900
  if constexpr (P.cluster > 1) return barrier_wait(shared_address(dynamic_shared()) + SHARED.barrier, 0);
#endif
  __syncthreads();
}

// ---- Step 3 ----

struct Scaling {
  f32 mean, inverse_deviation;
};

// The first block of a cluster always has pixels.
DEVICE Scaling scaling_of(int unit) {
  const Total *totals = shared_at<Total>(SHARED.totals) + unit;
  const f32 pivot = totals[0].mean;
  f32 count = 0, mean = 0, m2 = 0;
#pragma unroll
  for (int rank = 0; rank < P.cluster; ++rank) {
    const Total total = totals[rank * UNITS];
    count += total.count, mean += total.count * (total.mean - pivot);
  }
  const f32 inverse = __fdividef(1, count);
  mean = pivot + mean * inverse;
#pragma unroll
  for (int rank = 0; rank < P.cluster; ++rank) {
    const Total total = totals[rank * UNITS];
    m2 += total.m2 + total.count * (total.mean - mean) * (total.mean - mean);
  }
  return {mean, rsqrtf(max_or_nan(m2 * inverse, 0) + EPSILON)};
}

DEVICE void apply_batch(const Arguments &args, Place at, int chunk, const Vector (&batch)[P.batch],
                        const Scaling (&scalings)[ATOMS], const EpilogueShared &shared) {
  const int first_row = at.image * args.pixels;
  EpilogueLoaded loaded[P.ahead];
#pragma unroll
  for (int i = 0; i < P.batch; ++i) {
#pragma unroll
    for (int j = i; i % P.ahead == 0 && j < i + P.ahead; ++j)
      if (pixel_of(at, chunk, j) < args.pixels)
        epilogue_load(args, first_row + pixel_of(at, chunk, j), at.channel, loaded[j - i]);
    if (pixel_of(at, chunk, i) >= args.pixels) break;
    f32 results[P.width];
#pragma unroll
    for (int c = 0; c < P.width; ++c)
      results[c] = (DECODE(batch[i], c) - scalings[c / P.atom].mean) * scalings[c / P.atom].inverse_deviation;
    epilogue_finish(args, first_row + pixel_of(at, chunk, i), at.channel, results, loaded[i % P.ahead], shared);
  }
}

KERNEL(P.threads, P.occupancy) {
  const Place at = find_place(args);
  const int rounds = ((args.pixels + CHUNK - 1) / CHUNK - at.part + args.parts - 1) / args.parts;
  const auto chunk_of = [&](int round) { return at.part + (P.backwards ? rounds - 1 - round : round) * args.parts; };
  prepare_exchange();
  EpilogueShared shared;
  if (P.shares_early && at.live) epilogue_share(args, at.channel, shared);
  await_predecessors();
  release_successors();
  if (!P.shares_early && at.live) epilogue_share(args, at.channel, shared);

  Vector batch[P.batch];
  VectorMoments moments = {};
#if READS_MOMENTS
  if (rounds) load_batch(args, at, chunk_of(0), batch);
  const f32 count = gather_moments(args, at, moments);
#else
  static_assert(P.backwards, "the batch that is still in registers goes first");
  const f32 count = gather_pixels(args, at, batch, moments);
#endif
  merge_block(at, moments, count, [&](int unit, int member, Total total) { publish(at, unit, member, total); });
  await_totals();
  if (!at.live) return;

  Scaling scalings[ATOMS];
#pragma unroll
  for (int a = 0; a < ATOMS; ++a) {
    const int unit = (at.vector * ATOMS + a) / UNIT_ATOMS;
    scalings[a] = a && (at.vector * ATOMS + a) % UNIT_ATOMS ? scalings[a - (a > 0)] : scaling_of(unit);
  }
#pragma unroll 1
  for (int round = 0; round < rounds; ++round) {
    if (round) load_batch(args, at, chunk_of(round), batch);
    apply_batch(args, at, chunk_of(round), batch, scalings, shared);
  }
}
#else
KERNEL(P.threads, P.occupancy) {
  const Place at = find_place(args);
  await_predecessors();
  release_successors();
  VectorMoments moments = {};
#if READS_MOMENTS
  const f32 count = gather_moments(args, at, moments);
#else
  Vector batch[P.batch];
  const f32 count = gather_pixels(args, at, batch, moments);
#endif
  const int slot = at.image * args.parts + at.part;
  merge_block(at, moments, count, [&](int unit, int member, Total total) {
    const int atom = at.slab * SLAB_ATOMS + unit;
    if (member || atom >= VECTORS * ATOMS) return;
    ((Moments *)args.new_moments)[(i64)slot * VECTORS * ATOMS + atom] = {total.mean, total.m2};
    if (atom == 0) args.new_counts[slot] = total.count;
  });
}
#endif
