// How the work of hopper_gemm.cuh is dealt out, and where in the result each row and column of a tile is.

constexpr int CLUSTER = gemm_cluster(P);
constexpr int RESULT_COLUMNS = T.columns >> P.gated; // of a tile
constexpr int PHASES = P.transposed ? P.first.z.stride * P.first.y.stride * P.first.x.stride : 1;
// Some phases meet more taps than others.
constexpr bool UNEVEN = P.transposed && (P.first.z.taps % P.first.z.stride || P.first.y.taps % P.first.y.stride ||
                                         P.first.x.taps % P.first.x.stride);

static_assert(!T.paired || T.split == 1, "a cluster shares either the weights or K");
static_assert(P.across == 1 || !(T.paired || T.split > 1 || T.turns || T.banded || T.tail), "or else one row of tiles");
static_assert(!UNEVEN || !(T.turns || T.resident || T.tail || T.split > 1), "these need every unit to be as long");
static_assert(!T.resident || !(T.banded || T.tail || P.batched || CLUSTER > 1), "a block must keep to its columns");

struct Phase {
  AxisPhase z, y, x;
};

DEVICE Phase phase_of(u32 part) {
  const GemmSegment s = P.first;
  return {axis_phase(s.z, part / s.x.stride / s.y.stride), axis_phase(s.y, part / s.x.stride % s.y.stride),
          axis_phase(s.x, part % s.x.stride)};
}

// Of a whole tile. With strips, a step is a row of the window.
DEVICE int steps_of(const Arguments &args, int part) {
  if (!UNEVEN) return P.batched ? args.steps : (P.first.steps + P.second.steps) / P.strip_taps;
  const Phase phase = phase_of(part);
  return phase.z.taps * phase.y.taps * (P.strip_taps > 1 ? 1 : phase.x.taps) * P.first.channel_steps;
}

// A tile, or one block's share of a tile's K.
struct Unit {
  int row, column;
  int part; // the matrix of a batch, or the phase of a transposed convolution
  int first_step, end_step;
  int tail; // which of the last wave's units it is, if that is split; else negative
};

// A cluster takes units first, first + stride, ... In a pair, a unit is two tiles, one above the other. The tiles from
// `whole` on are each `pieces` units.
struct Work {
  int rank, first, stride, tiles, whole, pieces, units, row_units;
  bool backwards;
};

// A cluster that lies across the columns counts as one.
DEVICE int column_tiles(const Arguments &args) {
  return P.across > 1 ? 1 : (args.columns + RESULT_COLUMNS - 1) / RESULT_COLUMNS;
}

DEVICE Work work_of_block(const Arguments &args) {
  constexpr int UNIT_ROWS = P.rows / LINES << T.paired, FEWEST_STEPS = 4;
  Work work = {CLUSTER > 1 ? (int)cluster_rank() : 0, int(blockIdx.x / CLUSTER), int(gridDim.x / CLUSTER)};
  work.row_units = P.head ? (args.batches + T.paired) >> T.paired : (args.rows + UNIT_ROWS - 1) / UNIT_ROWS;
  work.whole = work.units = work.tiles = work.row_units * column_tiles(args) * (P.batched ? args.batches : PHASES);
  work.pieces = 1;
  work.backwards = args.backwards != 0;
  if (const int left = T.tail ? work.tiles % work.stride : 0) {
    work.pieces = max(min(min(work.stride / left, (int)GEMM_MOST_PIECES), steps_of(args, 0) / FEWEST_STEPS), 1);
    if (work.pieces > 1) work.whole -= left;
    work.units += left * (work.pieces - 1);
  }
  return work;
}

// Columns come first, then phases, rows and the batch, so that tiles which run together share their rows in L2. In
// bands, the tiles of a wave form a rectangle, and a band's weights stay in L2 while it goes down the rows, or up.
DEVICE Unit unit_at(const Arguments &args, const Work &work, int index) {
  Unit unit = {};
  unit.tail = T.tail ? index - work.whole : -1;
  const u32 tile = unit.tail < 0 ? index : work.whole + (u32)unit.tail / work.pieces;
  const u32 wide = column_tiles(args) * PHASES;
  u32 place = work.backwards ? work.tiles - 1 - tile : tile;
  if (P.batched) {
    unit.part = place / (work.row_units * wide);
    place -= unit.part * work.row_units * wide;
  }
  u32 down = place / wide, across = place % wide;
  if (T.banded) {
    const u32 band = place / (P.band * work.row_units), within = place - band * P.band * work.row_units;
    const u32 band_width = min((u32)P.band, wide - band * P.band);
    down = band % 2 ? work.row_units - 1 - within / band_width : within / band_width;
    across = band * P.band + within % band_width;
  }
  if (P.across > 1) across = work.rank;
  unit.row = (T.paired ? down * 2 + work.rank : down) * (P.head ? args.sequence : P.rows / LINES);
  unit.column = (PHASES > 1 ? across % column_tiles(args) : across) * (P.head ? P.head_stride : RESULT_COLUMNS);
  // Uneven phases are shuffled, or else some blocks could get all the long ones.
  if (PHASES > 1) unit.part = (across / column_tiles(args) + (UNEVEN ? down * 0x9E3779B1u >> 16 : 0)) % PHASES;

  const int steps = steps_of(args, unit.part), ways = unit.tail < 0 ? T.split : work.pieces;
  const int piece = T.split > 1 ? work.rank : unit.tail < 0 ? 0 : (u32)unit.tail % work.pieces;
  unit.first_step = steps * piece / ways;
  unit.end_step = steps * (piece + 1) / ways;
  return unit;
}

// ---- From a tile's rows and columns to the result's ----

// Where a tile of heads has each section, from the unit's column on.
DEVICE constexpr int section_start(int section) {
  return section == 0 ? P.head_starts[0] : section == 1 ? P.head_starts[1] : P.head_starts[2];
}

DEVICE int result_column(int chunk) {
  const int column = chunk_column(chunk), section = P.head ? 3 * column / T.columns : 0;
  return section_start(section) + column - section * P.head;
}

DEVICE Pixel output_pixel(const Arguments &args, int place, u32 part) {
  const GemmSegment s = P.first;
  Pixel at = pixel_at(args, place);
  at.x = at.x * s.x.stride + part % s.x.stride;
  at.y = at.y * s.y.stride + part / s.x.stride % s.y.stride;
  at.z = at.z * s.z.stride + part / s.x.stride / s.y.stride;
  return at;
}

DEVICE bool has_result(const Arguments &args, int place, int part) {
  if (P.full_tiles) return true;
  if (!P.transposed) return place < args.rows && (!P.strip_gap || (u32)place % args.width < args.width - P.strip_gap);
  const Pixel at = output_pixel(args, place, part);
  return place < args.rows && at.x < args.out_width && at.y < args.out_height && at.z < args.out_depth;
}

// Where a tile has several lines, `part` says which.
DEVICE int result_row(const Arguments &args, int place, int part) {
  if (P.batched) return part * args.rows + place;
  if (LINES > 1) {
    const u32 line = (u32)place / args.width, planes_between = P.pool_z ? line / args.height + (part >> P.pool_y) : 0;
    return ((line + planes_between * args.height << P.pool_y) + (part & P.pool_y)) * (args.width - P.strip_gap) +
           (place - line * args.width);
  }
  if (!P.transposed) return P.strip_gap ? place - (u32)place / args.width * P.strip_gap : place;
  const Pixel at = output_pixel(args, place, part);
  return ((at.image * args.out_depth + at.z) * args.out_height + at.y) * args.out_width + at.x;
}
