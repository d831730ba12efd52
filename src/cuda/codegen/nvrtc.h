// NVIDIA's run-time compiler, which is loaded on first use.
#pragma once

#include "base/file.h"

typedef struct Nvrtc Nvrtc;

// Loads a version whose code a driver of this version (13000 for 13.0; 0 if there is none) can run.
const Nvrtc *nvrtc_load(int driver_version);
int nvrtc_version(const Nvrtc *nvrtc);

typedef struct Compilation {
  Bytes cubin;
  const char *log; // with the assembler's account of registers and spills
} Compilation;

// The text may include the embedded device code. Any thread may call this, with an arena of its own.
Compilation nvrtc_compile(const Nvrtc *nvrtc, Arena *arena, const char *name, const char *text, int arch);
