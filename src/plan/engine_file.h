// The engine file: a checksummed container of named sections. docs/formats.md specifies it.
// Whatever is wrong with a file is FERRULE_INVALID_ENGINE. Messages do not name the file: open a note for that.
#pragma once

#include "plan/plan.h"

// A byte string in parts, so that large ones need not be copied. file_replace takes its items.
typedef Vec(Bytes) Pieces;

size_t pieces_size(const Pieces *pieces);
void pieces_copy(const Pieces *pieces, void *to);

typedef struct Section {
  const char *name; // at most 23 printable ASCII characters
  bool required;    // a reader that does not know it must refuse the file
  Pieces content;   // one piece, in a file that was read
} Section;

// Start one with `EngineFile file = {.arena = arena};`. It points to its sections' bytes and copies none.
typedef struct EngineFile {
  Arena *arena;
  Vec(Section) sections;
} EngineFile;

void engine_file_add(EngineFile *file, const char *name, bool required, Bytes content);

// The bytes of the whole file. Each section starts on a multiple of 256.
Pieces engine_file_write(const EngineFile *file);

// Checks all the checksums. `known` names the sections that the caller understands, besides the plan's; a required
// one that is not among them is refused. Sections point into `bytes`.
EngineFile engine_file_read(Arena *arena, Bytes bytes, const char *const *known, int known_count);

// True if the bytes start as an engine file does.
bool engine_file_recognise(Bytes bytes);

// A section of a file that was read. `data` is NULL if there is none of that name.
Bytes engine_file_find(const EngineFile *file, const char *name);

// ---- Plans ----

// Adds the sections "plan", "kernels" and "weights". Equal plans give equal bytes.
void plan_to_sections(const Plan *plan, EngineFile *file);

// Validates and returns the file's plan, or NULL if it has none. The plan is in the file's arena, and its cubins and
// weights point into the file's bytes.
Plan *plan_from_sections(const EngineFile *file);
