// The weight matrices of an imported graph, and their rounding to 4 or 8 bits in blocks.
#pragma once

#include "ir/graph.h"
#include "ir/scalar_math.h"

// The second operand of a matmul, or the experts of a mixture.
typedef struct Matrix {
  Node *node;
  const char *key;      // its source node's name, made unique; the same in every import of the model
  const char *identity; // the same for matrices of one import that have the same values, as two branches' do
  Value *weight;        // as imported. It can still be read once it has left the graph
  int64_t experts, depth, columns;
} Matrix;

typedef Vec(Matrix) Matrices;

// Those of more than LARGE_WEIGHT floats that multiply something computed, in bodies too. (matrices.c)
Matrices matrices_find(Arena *arena, const Module *module);

static inline int64_t matrix_count(const Matrix *matrix) { return matrix->experts * matrix->depth * matrix->columns; }

// A weight is (code - 2^(bits - 1)) * scale. Each column has a scale, of either sign, for each block of its channels.
typedef struct Blocks {
  int bits, block;
  const uint8_t *codes; // [experts, columns, whole blocks of channels], with a byte's low half first
  const bf16 *scales;   // [experts, columns, blocks]
} Blocks;

// NULL if a weight is not finite, or nearly so. (blocks.c)
const Blocks *blocks_round(Arena *arena, const Matrix *matrix, int bits, int block);

// The same, kept by `to`, with nothing large copied. (blocks.c)
const Blocks *blocks_take(Arena *to, Arena *from, const Matrix *matrix, const Blocks *blocks);

// Of the codes and the scales. (blocks.c)
int64_t blocks_bytes(const Matrix *matrix, int bits, int block);

// Makes the node multiply by the blocks, or for NULL by the imported weights again. (matrices.c)
void matrix_set(const Matrix *matrix, const Blocks *blocks);
