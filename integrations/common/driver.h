// The few calls of NVIDIA's driver that an adapter makes itself. It is loaded at run time, as Ferrule loads it.
#pragma once

#include <stdbool.h>
#include <stddef.h>

// Each gives a CUresult, which is 0 for success. Device addresses are pointer-sized.
typedef struct Driver {
  int (*init)(unsigned flags);
  int (*count)(int *devices);
  int (*retain)(void **context, int device);
  int (*push)(void *context);
  int (*pop)(void **context);
  int (*create_stream)(void **stream, unsigned flags);
  int (*destroy_stream)(void *stream);
  int (*wait)(void *stream);
  int (*allocate)(void **memory, size_t bytes);
  int (*free)(void *memory);
  int (*copy[2][2])(void *to, const void *from, size_t bytes, void *stream); // by whether each end is on a GPU
} Driver;

enum { STREAM_NON_BLOCKING = 1, MOST_GPUS = 256 };

extern Driver driver;

// Loads the driver, and says whether there is a GPU. `driver` needs that.
bool driver_open(void);
// Makes the GPU's primary context current until driver_leave. Returns a CUresult.
int driver_enter(int gpu);
void driver_leave(void);
