// The part of Triton's back-end ABI, major version 1, that Ferrule calls. NVIDIA's packages of the server hold no
// headers. Handles are opaque, enumerations are ints, and a null error means success.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct TritonError TritonError;
typedef struct TritonMessage TritonMessage;
typedef struct TritonBackend TritonBackend;
typedef struct TritonModel TritonModel;
typedef struct TritonInstance TritonInstance;
typedef struct TritonRequest TritonRequest;
typedef struct TritonResponse TritonResponse;
typedef struct TritonInput TritonInput;
typedef struct TritonOutput TritonOutput;

enum { TRITON_API_MAJOR = 1, TRITON_CONFIG_VERSION = 1, TRITON_RELEASE_ALL = 1, TRITON_RESPONSE_FINAL = 1 };
enum { TRITON_INTERNAL = 1, TRITON_INVALID_ARGUMENT = 3, TRITON_UNAVAILABLE = 4 };
enum { TRITON_LOG_INFO = 0, TRITON_LOG_WARNING = 1, TRITON_LOG_ERROR = 2, TRITON_LOG_VERBOSE = 3 };
enum { TRITON_MEMORY_CPU = 0, TRITON_MEMORY_GPU = 2 };
enum { TRITON_KIND_CPU = 1, TRITON_KIND_GPU = 2 };

TritonError *TRITONSERVER_ErrorNew(int code, const char *message);
void TRITONSERVER_ErrorDelete(TritonError *);
const char *TRITONSERVER_ErrorMessage(TritonError *);
bool TRITONSERVER_LogIsEnabled(int level);
TritonError *TRITONSERVER_LogMessage(int level, const char *file, int line, const char *message);
int TRITONSERVER_StringToDataType(const char *name);
TritonError *TRITONSERVER_MessageNewFromSerializedJson(TritonMessage **, const char *json, size_t size);
TritonError *TRITONSERVER_MessageSerializeToJson(TritonMessage *, const char **json, size_t *size);
TritonError *TRITONSERVER_MessageDelete(TritonMessage *);

TritonError *TRITONBACKEND_ApiVersion(uint32_t *major, uint32_t *minor);

TritonError *TRITONBACKEND_ModelName(TritonModel *, const char **name);
TritonError *TRITONBACKEND_ModelVersion(TritonModel *, uint64_t *version);
TritonError *TRITONBACKEND_ModelRepository(TritonModel *, int *kind, const char **folder);
TritonError *TRITONBACKEND_ModelConfig(TritonModel *, uint32_t version, TritonMessage **);
TritonError *TRITONBACKEND_ModelAutoCompleteConfig(TritonModel *, bool *wanted);
TritonError *TRITONBACKEND_ModelSetConfig(TritonModel *, uint32_t version, TritonMessage *);
TritonError *TRITONBACKEND_ModelState(TritonModel *, void **state);
TritonError *TRITONBACKEND_ModelSetState(TritonModel *, void *state);

TritonError *TRITONBACKEND_ModelInstanceModel(TritonInstance *, TritonModel **);
TritonError *TRITONBACKEND_ModelInstanceKind(TritonInstance *, int *kind);
TritonError *TRITONBACKEND_ModelInstanceDeviceId(TritonInstance *, int32_t *gpu);
TritonError *TRITONBACKEND_ModelInstanceState(TritonInstance *, void **state);
TritonError *TRITONBACKEND_ModelInstanceSetState(TritonInstance *, void *state);
// The times are nanoseconds of the monotonic clock.
TritonError *TRITONBACKEND_ModelInstanceReportStatistics(TritonInstance *, TritonRequest *, bool succeeded,
                                                         uint64_t start, uint64_t compute_start, uint64_t compute_end,
                                                         uint64_t end);
TritonError *TRITONBACKEND_ModelInstanceReportBatchStatistics(TritonInstance *, uint64_t rows, uint64_t start,
                                                              uint64_t compute_start, uint64_t compute_end,
                                                              uint64_t end);

TritonError *TRITONBACKEND_RequestInput(TritonRequest *, const char *name, TritonInput **);
TritonError *TRITONBACKEND_RequestOutputCount(TritonRequest *, uint32_t *count);
TritonError *TRITONBACKEND_RequestOutputName(TritonRequest *, uint32_t index, const char **name);
TritonError *TRITONBACKEND_RequestRelease(TritonRequest *, uint32_t flags);
// Any result may be left out with NULL. The data lies in `pieces` buffers.
TritonError *TRITONBACKEND_InputProperties(TritonInput *, const char **name, int *type, const int64_t **extents,
                                           uint32_t *rank, uint64_t *bytes, uint32_t *pieces);
// In this and OutputBuffer, `memory` and `gpu` go in as a wish and come back as the fact.
TritonError *TRITONBACKEND_InputBuffer(TritonInput *, uint32_t piece, const void **data, uint64_t *bytes, int *memory,
                                       int64_t *gpu);

TritonError *TRITONBACKEND_ResponseNew(TritonResponse **, TritonRequest *);
TritonError *TRITONBACKEND_ResponseOutput(TritonResponse *, TritonOutput **, const char *name, int type,
                                          const int64_t *extents, uint32_t rank);
TritonError *TRITONBACKEND_OutputBuffer(TritonOutput *, void **data, uint64_t bytes, int *memory, int64_t *gpu);
// Takes the response, but not the error.
TritonError *TRITONBACKEND_ResponseSend(TritonResponse *, uint32_t flags, TritonError *);
