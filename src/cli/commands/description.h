// The library's account of an engine, for people.
#pragma once

#include "cli/json.h"

void print_kernels(Arena *arena, const json_t *description);
void print_description(Arena *arena, const json_t *description);

// One page that needs no other file. `timing` is what ferrule_context_time says of each kernel, or NULL.
void write_description_page(Arena *arena, const char *path, const char *title, const json_t *description,
                            const json_t *timing);
