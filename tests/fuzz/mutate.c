#include "mutate.h"

#include "base/integer.h"
#include "fuzz.h"
#include "onnx/format/writer.h"
#include "plan/engine_file.h"

enum { GROWTH = 32, LAST_FIELD_NUMBER = 25 };

static size_t below(Mutator *m, size_t limit) { return random_next(&m->state) % limit; }

// Mostly small, as ranks, axes and types are; else at the edge of some integer type.
static int64_t telling_number(Mutator *m) {
  static const int bits[] = {8, 16, 20, 31, 32, 40, 62, 63};
  if (below(m, 4)) return (int64_t)below(m, below(m, 4) ? 8 : 32) - 2;
  const uint64_t edge = (UINT64_C(1) << bits[below(m, COUNT_OF(bits))]) - below(m, 2);
  return (int64_t)(below(m, 3) ? edge : -edge);
}

static Bytes mutate_blindly(Mutator *m, Bytes bytes) {
  uint8_t *data = arena_alloc(m->arena, bytes.size + GROWTH, 1);
  if (bytes.size) memcpy(data, bytes.data, bytes.size);
  if (!bytes.size || bytes.size % sizeof(int64_t) || below(m, 2))
    return (Bytes){data, LLVMFuzzerMutate(data, bytes.size, bytes.size + GROWTH)};
  ((int64_t *)data)[below(m, bytes.size / sizeof(int64_t))] = telling_number(m);
  return (Bytes){data, bytes.size};
}

typedef struct Try {
  Mutation mutation;
  Mutator *mutator;
  Bytes bytes;
} Try;

static void run_mutation(void *argument) {
  Try *call = argument;
  call->bytes = call->mutation(call->mutator, call->bytes);
}

static Bytes mutate_somehow(Mutation mutation, Mutator *m, Bytes bytes) {
  Try call = {mutation, m, bytes};
  Error error;
  return below(m, 16) && attempt(run_mutation, &call, &error) ? call.bytes : mutate_blindly(m, bytes);
}

// ---- Protocol Buffers ----

typedef Vec(Field) Fields;

// Mostly by size, which leads into the graph.
static const Field *choose_field(Mutator *m, const Fields *fields, size_t size) {
  const Field *field = fields->items;
  if (!below(m, 4)) return field + below(m, (size_t)fields->count);
  for (const size_t after = below(m, size); field->rest.size > after;) ++field;
  return field;
}

static void put_changed(Mutator *m, Text *out, Field field, const Field *other) {
  switch (below(m, 24)) {
  case 0: return;
  case 1: proto_put_field(out, &field); break;
  case 2: proto_put_int(out, 1 + (int)below(m, LAST_FIELD_NUMBER), telling_number(m)); break;
  case 3:
    field = (Field){.number = field.number, .type = other->type, .bits = other->bits, .bytes = other->bytes};
    break;
  case 4: field.bytes.size = field.bits = 0; break;
  default:
    if (field.type == WIRE_BYTES)
      field.bytes = mutate_somehow(mutate_message, m, field.bytes);
    else if (field.type == WIRE_VARINT)
      field.bits = (uint64_t)telling_number(m);
    else
      field.bits = random_next(&m->state);
  }
  proto_put_field(out, &field);
}

Bytes mutate_message(Mutator *m, Bytes bytes) {
  Fields fields = {0};
  for_each_field (field, bytes) vec_push(m->arena, &fields, field);
  if (!fields.count) return mutate_blindly(m, bytes);
  const Field *chosen = choose_field(m, &fields, bytes.size);
  Text out = {.arena = m->arena};
  vec_each (field, &fields) {
    if (field == chosen)
      put_changed(m, &out, *field, &fields.items[below(m, (size_t)fields.count)]);
    else
      proto_put_field(&out, field);
  }
  return text_bytes(&out);
}

// ---- Engines ----

Bytes mutate_engine(Mutator *m, Bytes bytes) {
  static const char *const known[] = {"about", "model"};
  const EngineFile file = engine_file_read(m->arena, bytes, known, COUNT_OF(known));
  // The kernels and weights are not read, so they get few turns.
  const char *const names[] = {"about", "model", "plan", "plan"}, *name = names[below(m, COUNT_OF(names))];
  if (!file.sections.count) return mutate_blindly(m, bytes);
  Section *chosen = &file.sections.items[below(m, (size_t)file.sections.count)];
  vec_each (section, &file.sections) {
    if (!strcmp(section->name, name)) chosen = section;
  }
  chosen->content.items[0] = mutate_blindly(m, chosen->content.items[0]);
  const Pieces pieces = engine_file_write(&file);
  uint8_t *data = arena_alloc(m->arena, pieces_size(&pieces), 1);
  pieces_copy(&pieces, data);
  return (Bytes){data, pieces_size(&pieces)};
}

// ---- The driver's call ----

typedef struct Call {
  Mutation mutation;
  uint8_t *data;
  size_t size, room;
  unsigned seed;
} Call;

static void mutate_in_place(void *argument) {
  Call *call = argument;
  Mutator m = {arena_open(), call->seed};
  const Bytes changed = mutate_somehow(call->mutation, &m, (Bytes){call->data, call->size});
  call->size = changed.size < call->room ? changed.size : call->room;
  if (call->size) memcpy(call->data, changed.data, call->size);
  arena_close(m.arena);
}

size_t mutate_with(Mutation mutation, uint8_t *data, size_t size, size_t room, unsigned seed) {
  Call call = {mutation, data, size, room, seed};
  Error error;
  if (!attempt(mutate_in_place, &call, &error)) abort();
  return call.size;
}
