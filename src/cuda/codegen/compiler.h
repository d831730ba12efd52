// Turns kernels' text into cubins: each distinct text once, in parallel, through a cache on disk.
#pragma once

#include "cuda/backend.h"

typedef struct Compiler Compiler;

Compiler *compiler_create(Arena *arena, const CudaOptions *options, int driver_version);

// The one record of this text. It copies the strings.
KernelSource *compiler_request(Compiler *compiler, const char *name, const char *text, int least_registers);

// Compiles those that have no cubin yet. With FERRULE_DUMP_KERNELS set to a folder, their text is written there.
void compiler_run(Compiler *compiler, KernelSource *const *sources, int count);

// The same, in the order given. Between its own compiles the calling thread calls `use`, with the number of leading
// sources that are ready, so that it can work with those while other threads go on. The last call has them all.
// Progress is then for `use` to report.
typedef void (*CompiledUser)(void *argument, int ready);
void compiler_run_and_use(Compiler *compiler, KernelSource *const *sources, int count, CompiledUser use,
                          void *argument);

// Stands for all that may decide a cubin but its own text: the embedded code, the compiler and the architecture.
Digest compiler_identity(Compiler *compiler);

// Stands for the source's cubin. Of the embedded code, only what the source may include counts.
Digest compiler_key(Compiler *compiler, const KernelSource *source);

// Has a source with this key take this cubin, which must last as long as the compiler.
void compiler_adopt(Compiler *compiler, Digest key, Bytes cubin);
