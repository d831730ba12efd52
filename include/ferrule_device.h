/* GPU memory and streams, for programs that have no CUDA toolkit to compile with. These use the driver that Ferrule
 * loads for itself, and what they make may be mixed freely with the CUDA runtime's. The contracts of ferrule.h hold
 * here too.
 */
#ifndef FERRULE_DEVICE_H
#define FERRULE_DEVICE_H

#include "ferrule.h"

#ifdef __cplusplus
extern "C" {
#endif

/* The number of GPUs. With 0, ferrule_last_error() says what is missing. */
FERRULE_API int32_t ferrule_device_count(void);

/* The GPU of the thread's current CUDA context, or -1 if it has none. */
FERRULE_API int32_t ferrule_device_current(void);

/* Makes the GPU's primary context, which the CUDA runtime also uses, current until ferrule_device_leave. With -1 the
 * current context stays, if there is one, and otherwise it is GPU 0's. Pairs of these calls nest. All the functions
 * below need a current context. */
FERRULE_API ferrule_status ferrule_device_enter(int32_t gpu);
FERRULE_API void ferrule_device_leave(void);

/* The memory is aligned to 256 bytes, and is not NULL even for 0 bytes. Freeing it waits for the queued work. */
FERRULE_API ferrule_status ferrule_device_allocate(size_t bytes, void **memory);
FERRULE_API void ferrule_device_free(void *memory);

typedef enum ferrule_place { FERRULE_ON_HOST = 0, FERRULE_ON_DEVICE = 1 } ferrule_place;

/* Queues a copy on `stream`, which is NULL for the default one. A copy within the host is made at once. */
FERRULE_API ferrule_status ferrule_device_copy(void *to, ferrule_place to_place, const void *from,
                                               ferrule_place from_place, size_t bytes, void *stream);

/* A CUstream that does not synchronise with the default stream. */
FERRULE_API ferrule_status ferrule_stream_create(void **stream);
FERRULE_API void ferrule_stream_destroy(void *stream);

/* Records a CUevent or cudaEvent_t on the stream. */
FERRULE_API ferrule_status ferrule_stream_record(void *stream, void *event);

/* Waits for the work that is queued on any stream, or on the default one for NULL. */
FERRULE_API ferrule_status ferrule_stream_wait(void *stream);

#ifdef __cplusplus
}
#endif
#endif
