// Sizes in a file: a table of expressions, each of which refers to earlier ones.
//
// A pool orders terms by the age of their atoms, which depends on everything that was ever computed in it. The writer
// orders them by a hash of their structure instead, so that the bytes depend on the plan alone.
#include <stdlib.h>

#include "plan/format.h"

// ---- Writing ----

typedef struct Record {
  uint64_t hash;
  int depth;
  int number; // in the table, from 1; 0 until it is written
  struct SortedTerm *terms;
} Record;

typedef struct Factor {
  uint64_t hash;
  const Atom *atom;
} Factor;

typedef struct SortedTerm {
  uint64_t hash;
  int position, degree;
  int64_t coefficient;
  Factor factors[MAX_DEGREE];
} SortedTerm;

SizeWriter size_writer_create(Arena *arena) { return (SizeWriter){.entries.arena = arena, .records.arena = arena}; }

static uint64_t mix(uint64_t hash, uint64_t value) {
  uint64_t state = random_next(&hash) ^ value;
  return random_next(&state);
}

static int compare_factors(const void *left, const void *right) {
  const Factor *a = left, *b = right;
  return a->hash != b->hash ? (a->hash < b->hash ? -1 : 1) : a->atom->id - b->atom->id;
}

static int compare_terms(const void *left, const void *right) {
  const SortedTerm *a = left, *b = right;
  return a->hash != b->hash ? (a->hash < b->hash ? -1 : 1) : b->position - a->position;
}

static Record *new_record(SizeWriter *writer, const void *key) {
  Record *record = arena_new(writer->records.arena, Record, 1);
  table_put_pointer(&writer->records, key, record);
  return record;
}

static Record *atom_record(SizeWriter *writer, const Atom *atom);

static Record *sum_record(SizeWriter *writer, const Sum *sum) {
  Record *record = table_get_pointer(&writer->records, sum);
  if (record) return record;
  record = new_record(writer, sum);
  record->terms = arena_new(writer->records.arena, SortedTerm, sum->count);
  for (int i = 0; i < sum->count; ++i) {
    const Term *term = &sum->terms[i];
    SortedTerm *sorted = &record->terms[i];
    *sorted = (SortedTerm){.position = i, .degree = term->degree, .coefficient = term->coefficient};
    for (int f = 0; f < term->degree; ++f) {
      const Record *factor = atom_record(writer, term->factors[f]);
      sorted->factors[f] = (Factor){factor->hash, term->factors[f]};
      sorted->hash += factor->hash;
      if (factor->depth >= record->depth) record->depth = factor->depth + 1;
    }
    qsort(sorted->factors, (size_t)term->degree, sizeof(Factor), compare_factors);
    sorted->hash = mix(sorted->hash, (uint64_t)term->coefficient);
    record->hash += sorted->hash;
  }
  if (record->depth > MOST_SIZE_DEPTH)
    fail(FERRULE_LIMIT_EXCEEDED, "a size is nested more than %d deep", MOST_SIZE_DEPTH);
  qsort(record->terms, (size_t)sum->count, sizeof(SortedTerm), compare_terms);
  return record;
}

static uint64_t size_hash(SizeWriter *writer, Size size) {
  return mix(size.sum ? sum_record(writer, size.sum)->hash : 0, (uint64_t)size.constant);
}

static int size_depth(SizeWriter *writer, Size size) { return size.sum ? sum_record(writer, size.sum)->depth : 0; }

static bool swaps_operands(SizeWriter *writer, const Atom *atom) {
  return atom_commutes(atom->kind) && size_hash(writer, atom->a) > size_hash(writer, atom->b);
}

static Record *atom_record(SizeWriter *writer, const Atom *atom) {
  Record *record = table_get_pointer(&writer->records, atom);
  if (record) return record;
  record = new_record(writer, atom);
  if (atom->kind == ATOM_SYMBOL) {
    record->hash = mix(mix(digest_of(atom->name, strlen(atom->name)).low, (uint64_t)atom->min), (uint64_t)atom->max);
    return record;
  }
  const uint64_t a = size_hash(writer, atom->a), b = size_hash(writer, atom->b);
  record->hash = swaps_operands(writer, atom) ? mix(mix(atom->kind, b), a) : mix(mix(atom->kind, a), b);
  record->depth = 1 + (int)max_i64(size_depth(writer, atom->a), size_depth(writer, atom->b));
  return record;
}

static int enter_sum(SizeWriter *writer, const Sum *sum);

static int enter_atom(SizeWriter *writer, const Atom *atom) {
  Record *record = atom_record(writer, atom);
  if (record->number) return record->number;
  Text *out = &writer->entries;
  if (atom->kind == ATOM_SYMBOL) {
    put_int(out, ATOM_SYMBOL);
    put_string(out, atom->name);
    put_int(out, atom->min);
    put_int(out, atom->max);
    put_int(out, atom->late);
  } else {
    const bool swapped = swaps_operands(writer, atom);
    const Size operands[] = {swapped ? atom->b : atom->a, swapped ? atom->a : atom->b};
    for (int i = 0; i < 2; ++i) enter_sum(writer, operands[i].sum);
    put_int(out, atom->kind);
    for (int i = 0; i < 2; ++i) put_size(writer, out, operands[i]);
  }
  return record->number = ++writer->count;
}

static int enter_sum(SizeWriter *writer, const Sum *sum) {
  if (!sum) return 0;
  Record *record = sum_record(writer, sum);
  if (record->number) return record->number;
  const SortedTerm *end = record->terms + sum->count;
  for (const SortedTerm *term = record->terms; term < end; ++term)
    for (int f = 0; f < term->degree; ++f) enter_atom(writer, term->factors[f].atom);
  Text *out = &writer->entries;
  put_int(out, ENTRY_SUM);
  put_int(out, sum->count);
  for (const SortedTerm *term = record->terms; term < end; ++term) {
    put_int(out, term->coefficient);
    put_int(out, term->degree);
    for (int f = 0; f < term->degree; ++f) put_int(out, enter_atom(writer, term->factors[f].atom));
  }
  return record->number = ++writer->count;
}

void put_size(SizeWriter *sizes, Text *out, Size size) {
  put_int(out, enter_sum(sizes, size.sum));
  put_int(out, size.constant);
}

void put_symbol(SizeWriter *sizes, Text *out, const Symbol *symbol) {
  put_int(out, symbol ? enter_atom(sizes, symbol) : 0);
}

// ---- Reading ----

// Entry 0 is the constant 0.
typedef struct SizeEntry {
  Size value;
  const Symbol *symbol;
  int depth;
} SizeEntry;

// Also makes `user`, the entry that is being read, deeper than the one that it refers to.
static const SizeEntry *get_entry(const SizeTable *table, Decoder *in, SizeEntry *user) {
  const SizeEntry *entry = &table->entries[get_bounded(in, 0, table->count, "reference to a size")];
  if (user && entry != table->entries && entry->depth >= user->depth) user->depth = entry->depth + 1;
  return entry;
}

static Size get_operand(const SizeTable *table, Decoder *in, SizeEntry *user) {
  const Size value = get_entry(table, in, user)->value;
  return size_plus(value, get_int(in));
}

Size get_size(const SizeTable *table, Decoder *in) { return get_operand(table, in, NULL); }

const Symbol *get_symbol(const SizeTable *table, Decoder *in) {
  const SizeEntry *entry = get_entry(table, in, NULL);
  expect(entry->symbol || entry == table->entries, "reference to a symbol");
  return entry->symbol;
}

// Adds by halves, because the pool keeps every partial sum.
static Size get_terms(const SizeTable *table, Decoder *in, SizeEntry *entry, int count) {
  if (count > 1) {
    const Size first = get_terms(table, in, entry, count / 2);
    return size_add(first, get_terms(table, in, entry, count - count / 2));
  }
  Size term = size_of(get_int(in));
  for (int degree = get_bounded(in, 1, MAX_DEGREE, "degree"); degree; --degree)
    term = size_mul(term, get_entry(table, in, entry)->value);
  return term;
}

static const Symbol *get_new_symbol(Decoder *in, SizePool *pool) {
  const char *name = get_string(in);
  const int64_t min = get_int(in), max = get_int(in);
  expect(name && min <= max, "symbol");
  return symbol_create(pool, name, min, max, get_bounded(in, 0, 1, "symbol"));
}

static SizeEntry get_new_entry(const SizeTable *table, Decoder *in, SizePool *pool) {
  SizeEntry entry = {0};
  const int kind = get_bounded(in, ATOM_SYMBOL, ATOM_KIND_END - 1, "kind of size");
  if (kind == ATOM_SYMBOL) {
    entry.symbol = get_new_symbol(in, pool);
    entry.value = size_of_atom(entry.symbol);
  } else if (kind == ENTRY_SUM) {
    const int count = get_count(in);
    expect(count > 0, "sum");
    entry.value = get_terms(table, in, &entry, count);
  } else {
    const Size a = get_operand(table, in, &entry), b = get_operand(table, in, &entry);
    entry.value = size_apply((AtomKind)kind, a, b);
  }
  expect(entry.depth <= MOST_SIZE_DEPTH, "depth of a size");
  return entry;
}

SizeTable get_size_table(Decoder *in, SizePool *pool) {
  const int count = get_count(in);
  SizeTable table = {arena_new(in->arena, SizeEntry, count + 1), 0};
  for (; table.count < count; ++table.count) table.entries[table.count + 1] = get_new_entry(&table, in, pool);
  return table;
}
