// The compile-time parameters that all the attention kernels share. They know them as A.
#pragma once

typedef struct AttentionParameters {
  // ---- The layer ----
  int depth, width;     // the elements of a key and of a value
  int causal, windowed; // the keys that a query sees have an end, or a start, that moves with the query
  int has_lengths;      // each batch entry's number of keys is read on the device
  int has_sinks;        // each head has one more score, without a value
  int capped;           // scores pass through a soft cap
  int masked;           // something is added to the scores
  int replaces;         // in places, that stands for the score and the product is dropped
  int summarised;       // there is a table of the mask's hidden and clear blocks
  int zero_masked_rows; // a query that sees no key gives 0, not NaN
  int half_precision;   // the operands have at most 16 bits, which allows the card's approximate tanh

  // ---- The tiling ----
  int keys;          // that are taken at a time
  int key_alignment; // the first key of each block is a multiple of this
  int columns;       // of the result that a thread block computes, a multiple of 8. A wider head takes several blocks
} AttentionParameters;

// The table of blocks, as ir/composites/attention.h defines it.
enum { SUMMARY_QUERIES = 64, SUMMARY_KEYS = 16, SUMMARY_HIDDEN = 1, SUMMARY_CLEAR = 2 };
