// Host threads.
#pragma once

#include <stdint.h>

// The number of processors that this process may use, or FERRULE_THREADS if that is set.
int parallel_width(void);

// Calls body(argument, i) for each i below `count`, on up to parallel_width() threads, and waits for them. The first
// failure stops the loop and is raised again in the caller. Loops may nest, and may run on many threads at once.
void parallel_for(int64_t count, void (*body)(void *argument, int64_t index), void *argument);
