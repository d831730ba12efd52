// Host tensors: their elements as numbers, and their shapes as text.
#pragma once

#include <stdint.h>

#include "cli/refusal.h"

enum { MAX_RANK = 32 };

typedef Vec(ferrule_tensor) Tensors;

const ferrule_tensor *tensors_find(Tensors tensors, const char *name);

// Refuses a count that no memory could hold.
size_t element_count(int rank, const int64_t *dims);
size_t tensor_count(const ferrule_tensor *tensor);
size_t tensor_bytes(const ferrule_tensor *tensor);

bool dtype_is_float(ferrule_dtype dtype);

// Any element of any type, exactly: a long double holds every 64-bit integer.
long double tensor_get(const ferrule_tensor *tensor, size_t index);
const char *tensor_element_text(Arena *arena, const ferrule_tensor *tensor, size_t index);

// The tensor in another type: a float type of 16 bits or more from any numbers, or an integer type from integers.
// Refuses, naming `source`, a value that does not fit.
ferrule_tensor tensor_convert(Arena *arena, const ferrule_tensor *tensor, ferrule_dtype dtype, const char *source);

// "1x3x?x?", where ? is a negative extent, or "scalar".
const char *shape_text(Arena *arena, int rank, const int64_t *dims);

// "1.5 MB" and the like, in powers of 1000.
const char *quantity_text(Arena *arena, double amount, const char *unit);
