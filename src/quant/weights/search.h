// What the steps of the search for a mix of widths share.
//
// A site is the matrices that multiply one tensor, and any that equal them. They have one width, since the passes merge
// only like matrices into one kernel. A site's power is the square of the error that it causes alone.
#pragma once

#include "base/table.h"
#include "quant/weights/weights.h"

typedef struct WeightSite {
  Vec(const Matrix *) matrices;
  int64_t count;      // of the distinct weights
  int bits;           // as things stand: 4, 8, or 0 for wide
  int bits_in_graph;  // what the module has now
  const char *reason; // why it has more bits than were asked for
  bool over_budget;   // that is the reason
  double power;       // at its present width; NaN until it is measured
  double harm;        // the error that it caused alone at its first width; likewise
} WeightSite;

typedef struct WeightSearch {
  Arena *arena;
  const WeightRequest *request;
  Vec(WeightSite) sites;
  Table rounded; // from a width and a matrix's identity to its Blocks
  Runner *runner;
} WeightSearch;

// Rounds the matrix on the first call for each width. (trials.c)
const Blocks *search_blocks(WeightSearch *s, const Matrix *matrix, int bits);

// The outputs' error with the given sites at their widths, and all others wide; for NULL, with every site at its width.
// (trials.c)
double search_error(WeightSearch *s, WeightSite *const *only, int count);

// Sets the power of each site that is not wide. `error` is that of them all. (harm.c)
void search_powers(WeightSearch *s, double error);

// Eight bits have a sixteenth of the error of four.
static inline double power_of_width(int bits) { return bits == 4 ? 1 : bits == 8 ? 1.0 / 256 : 0; }
