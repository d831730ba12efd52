// What stem.cuh is compiled for, and how it lays out shared memory. That file explains the terms.
#pragma once

// The tuner's knobs.
typedef struct Band {
  int pixels, rows; // of the convolution across; of the result down
} Band;

typedef struct StemAxis {
  int taps, stride, dilation, before;
  int pool_taps, pool_before; // 0 without a pool
} StemAxis;

typedef struct StemParameters {
  Band band;
  int occupancy; // thread blocks for each multiprocessor
  int channels, filters, element_bytes;
  int fold; // the lines of the image in one cell: 1, or the stride
  StemAxis y, x;
} StemParameters;

enum { STEM_THREADS = 128, STEM_FILTERS = 64, CELL_BYTES = 16, STEM_STEP_BYTES = 2 * STEM_FILTERS * CELL_BYTES };

// Shared memory has a barrier, the band and the weights. The band comes before the weights because compute-sanitizer
// takes a wgmma's overlapping windows to be a dense tile, and so to reach further than they do.
typedef struct StemLayout {
  int planes, span, steps; // the parts of a cell; the cells that cover a window's width; the pairs of cells in a window
  int strip;               // the result's columns that a band covers
  int lines, line_cells;   // of the band
  int band, weights, bytes;
} StemLayout;

HOST_AND_KERNEL int stem_conv_rows(StemParameters p, int rows) {
  return p.y.pool_taps ? 2 * (rows - 1) + p.y.pool_taps : rows;
}

// wgmma takes integers in columns of 16.
HOST_AND_KERNEL int stem_product_columns(StemParameters p) {
  return p.element_bytes == 1 ? (p.band.pixels + 15) / 16 * 16 : p.band.pixels;
}

HOST_AND_KERNEL StemLayout stem_layout(StemParameters p) {
  StemLayout s = {0};
  s.planes = (p.fold * p.x.stride * p.channels * p.element_bytes + CELL_BYTES - 1) / CELL_BYTES;
  s.span = ((p.x.taps - 1) * p.x.dilation / p.x.stride + 2) / 2 * 2;
  s.steps = (p.y.taps + p.fold - 1) / p.fold * s.planes * s.span / 2;
  s.strip = p.x.pool_taps ? p.band.pixels / 2 - (p.x.pool_taps == 3) : p.band.pixels;
  s.lines = ((stem_conv_rows(p, p.band.rows) - 1) * p.y.stride + (p.y.taps - 1) * p.y.dilation) / p.fold + 1;
  s.line_cells = p.band.pixels + s.span - 1;
  s.band = 128;
  s.weights = s.band + (s.lines * s.planes * s.line_cells * CELL_BYTES + 127) / 128 * 128;
  s.bytes = s.weights + s.steps * STEM_STEP_BYTES;
  return s;
}

// The bytes at which one of a window's products has its operands, counted from the window's first cell and from the
// filter's row. Products are numbered by tap, and then by channel.
typedef struct StemOperands {
  int pixel, weight;
} StemOperands;

HOST_AND_KERNEL StemOperands stem_operands(StemParameters p, int product) {
  const StemLayout s = stem_layout(p);
  const int tap = product / p.channels, down = tap / p.x.taps, y = down / p.fold;
  const int across = tap % p.x.taps * p.x.dilation;
  const int byte =
      ((down % p.fold * p.x.stride + across % p.x.stride) * p.channels + product % p.channels) * p.element_bytes;
  const int plane = byte / CELL_BYTES, cell = across / p.x.stride;
  StemOperands at = {0};
  at.pixel = ((y * p.y.dilation * s.planes + plane) * s.line_cells + cell) * CELL_BYTES + byte % CELL_BYTES;
  at.weight = ((y * s.planes + plane) * s.span + cell) * STEM_FILTERS * CELL_BYTES + byte % CELL_BYTES;
  return at;
}

// A thread has rows r and r + 8 of the product, which hold neighbouring filters.
HOST_AND_KERNEL int stem_filter_row(int filter) {
  return filter % STEM_FILTERS / 16 * 16 + filter % 16 / 2 + filter % 2 * 8;
}
