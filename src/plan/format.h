// What the writer and the reader of plans share. docs/formats.md specifies the encoding.
#pragma once

#include "base/table.h"
#include "plan/engine_file.h"

enum { PLAN_VERSION = 2, BLOB_ALIGNMENT = 256, MOST_BLOCK_DEPTH = 256, MOST_SIZE_DEPTH = 4096 };

// Files hold these numbers, so new kinds go at the end.
_Static_assert(BUFFER_REPORT == 7 && ARGUMENT_TENSOR_MAP == 3 && STEP_SWAP == 11 && ATOM_PRODUCT == 4,
               "stored engines depend on the numbering");

// An entry of the size table is an AtomKind or this.
enum { ENTRY_SUM = 5 };

_Noreturn void fail_damaged(const char *what);

static inline void expect(bool condition, const char *what) {
  if (!condition) fail_damaged(what);
}

// Fails unless everything that the runtime takes on trust holds: indices, limits, orders and which sizes are late.
void plan_validate(const Plan *plan);

// ---- Numbers and strings (encoding.c) ----

void put_int(Text *out, int64_t value);
void put_string(Text *out, const char *string); // may be NULL

typedef struct Decoder {
  Arena *arena;
  const uint8_t *cursor, *end;
} Decoder;

int64_t get_int(Decoder *in);
int get_bounded(Decoder *in, int min, int max, const char *what);
// The length of a list whose items each take at least a byte.
int get_count(Decoder *in);
const char *get_string(Decoder *in);

// ---- Sizes (size_table.c) ----

// Start one with size_writer_create. Sizes and symbols are written as references to `entries`, which grows as needed.
typedef struct SizeWriter {
  Text entries;
  int count;
  Table records; // by the address of an atom or a sum
} SizeWriter;

SizeWriter size_writer_create(Arena *arena);
void put_size(SizeWriter *sizes, Text *out, Size size);
void put_symbol(SizeWriter *sizes, Text *out, const Symbol *symbol); // may be NULL

typedef struct SizeTable {
  struct SizeEntry *entries;
  int count;
} SizeTable;

// Reads a count and that many entries, and rebuilds them in the pool.
SizeTable get_size_table(Decoder *in, SizePool *pool);
Size get_size(const SizeTable *table, Decoder *in);
const Symbol *get_symbol(const SizeTable *table, Decoder *in);
