// The stand-in driver, for tests that link to it. docs/testing.md lists the environment variables that set it up.
#pragma once

#include "runtime/driver.h"

#pragma GCC visibility push(default)

// NOLINTNEXTLINE(bugprone-macro-parentheses): these are declarators
#define STANDIN_DECLARE(name, version, parameters) CudaResult cu##name##version parameters;
DRIVER_FUNCTIONS(STANDIN_DECLARE)

// Callers of Ferrule use these, although it does not.
CudaResult cuCtxCreate_v2(CudaContext *context, unsigned flags, int device);
CudaResult cuCtxDestroy_v2(CudaContext context);
CudaResult cuCtxSetCurrent(CudaContext context);
CudaResult cuCtxSynchronize(void);
CudaResult cuStreamWaitEvent(CudaStream stream, CudaEvent event, unsigned flags);
CudaResult cuMemcpyHtoD_v2(DeviceAddress to, const void *from, size_t bytes);
CudaResult cuMemcpyDtoH_v2(void *to, DeviceAddress from, size_t bytes);

// `function` is a name such as "cuMemAlloc_v2" or the start of one; "cu" stands for every function.

long standin_calls(const char *function);
// Makes the nth call of `function` from now return `result`; none if `nth` is 0. Calls that only release or restore
// something neither count nor fail. Returns how many calls the previous failure still lay ahead: 0 if it happened.
long standin_fail(const char *function, long nth, CudaResult result);

// Allocations, modules, streams, events, graphs and created contexts that have not been released.
long standin_live_objects(void);
size_t standin_device_bytes(void);

// The number of calls so far that broke one of the driver's rules, and of kernels that faulted. Each says why on
// stderr.
long standin_violations(void);
// Forgets the fault of a kernel, which otherwise fails every later call, as on a card.
void standin_clear_fault(void);

#pragma GCC visibility pop
