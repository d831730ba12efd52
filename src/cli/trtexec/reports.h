// The lines and JSON files that scripts expect of trtexec.
#pragma once

#include "cli/subject.h"

// `runs` are those of ferrule_context_time, from every stream; `wall_ms` is how long they took together.
void trtexec_print_summary(const Settings *settings, const json_t *runs, double wall_ms);
void trtexec_print_outputs(Arena *arena, Tensors outputs);
void trtexec_print_profiles(Arena *arena, const json_t *description);
void trtexec_print_weights(Arena *arena, const json_t *description);

void trtexec_export_times(Arena *arena, const char *path, const json_t *runs);
void trtexec_export_profile(Arena *arena, const char *path, const json_t *timing);
void trtexec_export_layers(Arena *arena, const char *path, const json_t *description);
void trtexec_export_outputs(Arena *arena, const char *path, Tensors outputs);

// Writes each tensor's bytes to NAME.SIDE.1.3.8.fp32.raw or the like, in the current folder.
void trtexec_export_raw(const Settings *settings, const char *side, Tensors tensors);
