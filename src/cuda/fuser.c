#include "cuda/fuser.h"

#include <math.h>

// A group of the schedule.
typedef struct Entry {
  const Group *group;
  int index, pending; // among the entries, and in backend->pending
  int stretch;        // counts the outsiders before it
  int64_t live_bytes; // of the activations while it runs, at the typical shapes
} Entry;

typedef struct BufferUsers {
  Vec(const Entry *) readers, writers;
  const Entry *first, *last;
  bool outsider;
} BufferUsers;

struct Fuser {
  Backend *backend;
  Arena *arena;
  Vec(Entry *) entries;
  Table by_group, by_buffer;
  int stretch;
  int64_t peak_bytes;
  const Entry *last; // the one that tactics are being asked about
};

static const Entry *entry_of(const Fuser *fuser, const Group *group) {
  return table_get_pointer(&fuser->by_group, group);
}

static const BufferUsers *users_of(const Fuser *fuser, int buffer) {
  return table_get(&fuser->by_buffer, &buffer, sizeof buffer);
}

// ---- The schedule ----

Fuser *fuser_create(Backend *backend, Arena *arena) {
  const Fuser fuser = {.backend = backend, .arena = arena, .by_group.arena = arena, .by_buffer.arena = arena};
  return arena_copy(arena, &fuser, sizeof fuser);
}

static BufferUsers *note_buffer(Fuser *fuser, int buffer) {
  BufferUsers *users = table_get(&fuser->by_buffer, &buffer, sizeof buffer);
  if (users) return users;
  users = arena_new(fuser->arena, BufferUsers, 1);
  table_put(&fuser->by_buffer, &buffer, sizeof buffer, users);
  return users;
}

void fuser_add_group(Fuser *fuser) {
  const int pending = fuser->backend->pending.count - 1;
  Entry *entry = arena_new(fuser->arena, Entry, 1);
  *entry = (Entry){fuser->backend->pending.items[pending].group, fuser->entries.count, pending, fuser->stretch, 0};
  vec_push(fuser->arena, &fuser->entries, entry);
  table_put_pointer(&fuser->by_group, entry->group, entry);
  vec_each (input, &entry->group->inputs) {
    BufferUsers *users = note_buffer(fuser, input->at.buffer);
    vec_push(fuser->arena, &users->readers, entry);
    users->last = entry;
  }
  vec_each (output, &entry->group->outputs) {
    BufferUsers *users = note_buffer(fuser, output->at.buffer);
    vec_push(fuser->arena, &users->writers, entry);
    users->first = users->first ? users->first : entry;
    users->last = entry;
  }
}

void fuser_add_outsider(Fuser *fuser, int buffer, bool between) {
  note_buffer(fuser, buffer)->outsider = true;
  fuser->stretch += between;
}

// The bytes of the activations among the operands that the entry is the first to write or, if `ending`, the last to
// use.
static int64_t bytes_changing(const Fuser *fuser, const Entry *entry, const Operand *operands, int count, bool ending) {
  int64_t bytes = 0;
  for (int i = 0; i < count; ++i) {
    const Buffer *buffer = &fuser->backend->plan->buffers.items[operands[i].at.buffer];
    const BufferUsers *users = users_of(fuser, operands[i].at.buffer);
    bool counts = buffer->kind == BUFFER_ACTIVATION && users->first && (ending ? users->last : users->first) == entry;
    for (int j = 0; j < i; ++j) counts &= operands[j].at.buffer != operands[i].at.buffer;
    if (counts) bytes += backend_typical(fuser->backend, buffer->bytes);
  }
  return bytes;
}

// An estimate of the memory plan without any offer, in which a result takes the place of an operand where it may.
static void find_peak(Fuser *fuser) {
  int64_t live = 0;
  vec_each (item, &fuser->entries) {
    Entry *entry = *item;
    const Group *g = entry->group;
    const int64_t made = bytes_changing(fuser, entry, g->outputs.items, g->outputs.count, false);
    const int64_t reused = g->end_overwritable ? bytes_changing(fuser, entry, g->inputs.items + g->first_overwritable,
                                                                g->end_overwritable - g->first_overwritable, true)
                                               : 0;
    entry->live_bytes = live + made - min_i64(made, reused);
    fuser->peak_bytes = max_i64(fuser->peak_bytes, entry->live_bytes);
    live += made - bytes_changing(fuser, entry, g->inputs.items, g->inputs.count, true);
  }
}

void fuser_finish(Fuser *fuser) {
  find_peak(fuser);
  vec_each (entry, &fuser->entries) {
    fuser->last = *entry;
    tactics_offer(fuser->backend, fuser, (*entry)->group);
  }
}

// ---- Offers ----

// The index of the group's output that the input reads, or -1.
static int output_read_by(const Group *group, const Operand *input) {
  for (const Value *value = input->value;; value = value->node->inputs[0]) {
    for (int i = 0; i < group->outputs.count; ++i)
      if (group->outputs.items[i].value == value && group->outputs.items[i].at.buffer == input->at.buffer) return i;
    if (!value_is(value, OP_VIEW)) return -1;
  }
}

const Group *fuser_writer(const Fuser *fuser, const Operand *input) {
  vec_each (writer, &users_of(fuser, input->at.buffer)->writers) {
    if ((*writer)->stretch == fuser->last->stretch && (*writer)->pending < fuser->last->pending &&
        output_read_by((*writer)->group, input) >= 0)
      return (*writer)->group;
  }
  return NULL;
}

const Group *fuser_reader(const Fuser *fuser, int buffer, int index) {
  const BufferUsers *users = users_of(fuser, buffer);
  return index < users->readers.count ? users->readers.items[index]->group : NULL;
}

bool fuser_is_temporary(const Fuser *fuser, int buffer) {
  const BufferUsers *users = users_of(fuser, buffer);
  return fuser->backend->plan->buffers.items[buffer].kind == BUFFER_ACTIVATION && !users->outsider &&
         users->readers.count && users->writers.count == 1;
}

int fuser_pending(const Fuser *fuser, const Group *group) { return entry_of(fuser, group)->pending; }

static bool is_part(const Group *merged, const Entry *entry) {
  vec_each (part, &merged->parts) {
    if (part->group == entry->group) return true;
  }
  return false;
}

// True if one of these groups, other than the parts, runs after `first` and before `last`.
static bool any_between(const Group *merged, const Entry *const *users, int count, int first, int last) {
  for (int i = 0; i < count; ++i)
    if (users[i]->pending > first && users[i]->pending < last && !is_part(merged, users[i])) return true;
  return false;
}

// True if the part can wait for the group at `last`: nothing between reads what it writes, or writes what it reads.
static bool may_wait(const Fuser *fuser, const Group *merged, const Entry *part, int last) {
  vec_each (output, &part->group->outputs) {
    const BufferUsers *users = users_of(fuser, output->at.buffer);
    if (any_between(merged, users->readers.items, users->readers.count, part->pending, last)) return false;
  }
  vec_each (input, &part->group->inputs) {
    const BufferUsers *users = users_of(fuser, input->at.buffer);
    if (any_between(merged, users->writers.items, users->writers.count, part->pending, last)) return false;
  }
  return true;
}

static bool is_private(const Fuser *fuser, const Group *merged, int buffer) {
  bool private = fuser_is_temporary(fuser, buffer);
  vec_each (reader, &users_of(fuser, buffer)->readers) private &= is_part(merged, *reader);
  return private;
}

// Adds the part's operands and nodes. False if it reads a buffer of which an earlier part writes only a stretch.
static bool add_part(Fuser *fuser, Group *merged, Part *part) {
  Backend *backend = fuser->backend;
  part->sources = arena_new(backend->arena, int, part->group->inputs.count);
  part->first_output = merged->outputs.count;
  for (int i = 0; i < part->group->inputs.count; ++i) {
    const Operand *input = &part->group->inputs.items[i];
    const int output = output_read_by(merged, input);
    part->sources[i] = output >= 0 ? ~output : merged->inputs.count;
    if (output >= 0) continue;
    vec_each (written, &merged->outputs) {
      if (written->at.buffer == input->at.buffer) return false;
    }
    vec_push(backend->arena, &merged->inputs, *input);
  }
  vec_each (output, &part->group->outputs) {
    vec_push(backend->arena, &merged->outputs, *output);
    merged->outputs.items[merged->outputs.count - 1].internal = is_private(fuser, merged, output->at.buffer);
  }
  // Two generic kernels may each compute the same cheap node.
  vec_each (node, &part->group->nodes) {
    if (!group_has_node(merged, *node)) group_add_node(backend, merged, *node);
  }
  return true;
}

Group *fuser_merge(Fuser *fuser, const Tactic *tactic, const Group *const *parts, int count) {
  Arena *arena = fuser->backend->arena;
  const Entry *first = entry_of(fuser, parts[0]), *last = entry_of(fuser, parts[count - 1]);
  if (first->stretch != last->stretch || last->pending - first->pending >= LONGEST_OFFER) return NULL;
  Group merged = {.tactic = tactic, .anchor = parts[count - 1]->anchor};
  for (int i = 0; i < count; ++i) {
    if (group_is_late(fuser->backend, parts[i])) return NULL;
    if (i && entry_of(fuser, parts[i - 1])->pending >= entry_of(fuser, parts[i])->pending) return NULL;
    vec_push(arena, &merged.parts, (Part){.group = parts[i], .pending = entry_of(fuser, parts[i])->pending});
  }
  vec_each (part, &merged.parts) {
    if (!may_wait(fuser, &merged, entry_of(fuser, part->group), last->pending) || !add_part(fuser, &merged, part))
      return NULL;
  }
  return arena_copy(arena, &merged, sizeof merged);
}

int fuser_links(const Group *merged) {
  int links = -merged->inputs.count;
  vec_each (part, &merged->parts) links += part->group->inputs.count;
  return links;
}

// Until the merged group runs, the inputs of its earlier parts stay alive, and their outputs are not made yet.
static bool waits_through_peak(const Fuser *fuser, const Group *merged) {
  const Entry *first = entry_of(fuser, merged->parts.items[0].group);
  const int last = merged->parts.items[merged->parts.count - 1].pending;
  int64_t extra = 0;
  for (int i = first->index; fuser->entries.items[i]->pending < last; ++i) {
    const Entry *entry = fuser->entries.items[i];
    const Group *g = entry->group;
    if (is_part(merged, entry))
      extra += bytes_changing(fuser, entry, g->inputs.items, g->inputs.count, true) -
               bytes_changing(fuser, entry, g->outputs.items, g->outputs.count, false);
    else if (entry->live_bytes + extra > fuser->peak_bytes)
      return true;
  }
  return false;
}

void fuser_offer(Fuser *fuser, const Group *merged) {
  const int64_t live = entry_of(fuser, merged->parts.items[0].group)->live_bytes;
  if (live + backend_typical(fuser->backend, merged->scratch_bytes) <= fuser->peak_bytes &&
      !waits_through_peak(fuser, merged))
    vec_push(fuser->backend->arena, &fuser->backend->offers, merged);
}

Group group_part(Backend *backend, const Group *merged, int index) {
  const Part *part = &merged->parts.items[index];
  Group placed = *part->group;
  placed.folding = merged->folding;
  placed.inputs.items = arena_new(backend->arena, Operand, placed.inputs.count);
  placed.inputs.capacity = placed.inputs.count;
  for (int i = 0; i < placed.inputs.count; ++i) {
    const int source = part->sources[i];
    placed.inputs.items[i] = part->group->inputs.items[i];
    placed.inputs.items[i].at.buffer =
        (source < 0 ? merged->outputs.items[~source] : merged->inputs.items[source]).at.buffer;
  }
  placed.outputs.items = arena_copy(backend->arena, merged->outputs.items + part->first_output,
                                    (size_t)placed.outputs.count * sizeof(Operand));
  placed.outputs.capacity = placed.outputs.count;
  return placed;
}

Group group_part_as(Backend *backend, const Group *merged, int index, void *detail) {
  Group part = group_part(backend, merged, index);
  part.detail = detail;
  return part;
}

double streaming_microseconds(const Backend *backend, double bytes) {
  const double launch = 2, cache_speedup = 1.5, efficiency = 0.85;
  const double cached = fmin(bytes, (double)backend->target.l2_bytes / 3);
  return launch + (cached / cache_speedup + bytes - cached) / (efficiency * backend->target.bytes_per_second) * 1e6;
}
