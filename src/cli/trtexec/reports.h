// The lines and JSON files that scripts expect of trtexec.
#pragma once

#include "cli/subject.h"

// `runs` are those of ferrule_context_time, from every stream; `wall_ms` is how long they took together.
void trtexec_print_summary(const Settings *settings, const json_t *runs, double wall_ms);
void trtexec_print_outputs(Arena *arena, Tensors outputs);

void trtexec_export_times(Arena *arena, const char *path, const json_t *runs);
void trtexec_export_profile(Arena *arena, const char *path, const json_t *timing);
void trtexec_export_layers(Arena *arena, const char *path, const json_t *description);
void trtexec_export_outputs(Arena *arena, const char *path, Tensors outputs);
