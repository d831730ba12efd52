/* Ferrule compiles ONNX models into engines for NVIDIA GPUs, and runs them.
 *
 *   model --ferrule_build--> engine --ferrule_context_create--> context --ferrule_context_enqueue--> outputs
 *
 * Contracts that hold for every function:
 *  - One that can fail returns a status. ferrule_last_error() then says why, and output parameters are untouched.
 *  - The library never aborts, exits or prints. Messages go to the log callback, if there is one.
 *  - Models, options and engines may be read by many threads at once. A context serves one thread at a time.
 *  - Arguments are copied unless the comment says otherwise. Destroying NULL does nothing.
 *  - Tensors are dense and row-major. Types narrower than a byte take one byte per element, in its low bits.
 *  - A structure that starts with `struct_size` may grow at its end: set that field to its sizeof.
 */
#ifndef FERRULE_H
#define FERRULE_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define FERRULE_API __attribute__((visibility("default")))
#define FERRULE_VERSION "0.1.0"

/* ---- Errors ---- */

typedef enum ferrule_status {
  FERRULE_OK = 0,
  FERRULE_INVALID_ARGUMENT = 1, /* a wrong name, type, shape, option or call order */
  FERRULE_INVALID_MODEL = 2,    /* not a valid ONNX model */
  FERRULE_UNSUPPORTED = 3,      /* valid, but outside what Ferrule does */
  FERRULE_INVALID_ENGINE = 4,   /* a damaged engine, or one for another GPU */
  FERRULE_IO_ERROR = 5,
  FERRULE_OUT_OF_MEMORY = 6, /* on the host or on the device */
  FERRULE_DEVICE_ERROR = 7,  /* no driver, no GPU, no NVRTC, or a failed CUDA call */
  FERRULE_CHECK_FAILED = 8,  /* the engine disagrees with its model */
  FERRULE_CANCELLED = 9,
  FERRULE_LIMIT_EXCEEDED = 10,
  FERRULE_INTERNAL_ERROR = 11, /* a bug in Ferrule */
  FERRULE_VALUE_FAULT = 12     /* a run met an FP16 overflow, an index out of range or the like: its results are void */
} ferrule_status;

/* The version of the loaded library. */
FERRULE_API const char *ferrule_version(void);

/* Why this thread's latest failed call failed. Valid until its next failure. */
FERRULE_API const char *ferrule_last_error(void);

/* Frees text or bytes that a function of this library handed over. */
FERRULE_API void ferrule_free(void *memory);

/* ---- Interruption ---- */

/* While any function works for long on the calling thread, such as a build or a run with a Loop, it calls `interrupt`
 * there about 25 times a second. A non-zero result fails the function with FERRULE_CANCELLED, and leaves every object
 * usable. The setting belongs to the thread, and NULL removes it. */
typedef int (*ferrule_interrupt_fn)(void *user);
FERRULE_API void ferrule_set_interrupt(ferrule_interrupt_fn interrupt, void *user);

/* ---- Tensors ---- */

/* The values are those of ONNX's TensorProto.DataType. */
typedef enum ferrule_dtype {
  FERRULE_FLOAT32 = 1,
  FERRULE_UINT8 = 2,
  FERRULE_INT8 = 3,
  FERRULE_UINT16 = 4,
  FERRULE_INT16 = 5,
  FERRULE_INT32 = 6,
  FERRULE_INT64 = 7,
  FERRULE_BOOL = 9,
  FERRULE_FLOAT16 = 10,
  FERRULE_FLOAT64 = 11,
  FERRULE_UINT32 = 12,
  FERRULE_UINT64 = 13,
  FERRULE_BFLOAT16 = 16,
  FERRULE_FLOAT8_E4M3FN = 17,
  FERRULE_FLOAT8_E4M3FNUZ = 18,
  FERRULE_FLOAT8_E5M2 = 19,
  FERRULE_FLOAT8_E5M2FNUZ = 20,
  FERRULE_UINT4 = 21,
  FERRULE_INT4 = 22,
  FERRULE_FLOAT4_E2M1 = 23,
  FERRULE_FLOAT8_E8M0 = 24
} ferrule_dtype;

/* Bytes per element, and a name such as "float32". 0 and NULL for an unknown type. */
FERRULE_API size_t ferrule_dtype_size(ferrule_dtype dtype);
FERRULE_API const char *ferrule_dtype_name(ferrule_dtype dtype);

/* A named tensor in host memory. It owns nothing. */
typedef struct ferrule_tensor {
  const char *name;
  ferrule_dtype dtype;
  int32_t rank;
  const int64_t *dims;
  const void *data;
} ferrule_tensor;

/* An ONNX input or output NAME that is not a plain tensor crosses the API as several tensors:
 *   a sequence   NAME (all its elements, flattened and joined) and NAME.shapes (int64, a row of extents per element);
 *   an optional  those of its content, and NAME.present (a bool scalar). An absent one's content is ignored. */
typedef enum ferrule_value_kind {
  FERRULE_TENSOR = 0,
  FERRULE_SEQUENCE = 1,
  FERRULE_OPTIONAL_TENSOR = 2,
  FERRULE_OPTIONAL_SEQUENCE = 3
} ferrule_value_kind;

typedef enum ferrule_role {
  FERRULE_ROLE_DATA = 0,
  FERRULE_ROLE_STATE = 1, /* a ferrule_state supplies it */
  FERRULE_ROLE_STEERS = 2 /* it decides a shape or a branch on a GPU: see ferrule_context_set_value */
} ferrule_role;

/* An input or output of a model or an engine. The pointers live as long as that model or engine. */
typedef struct ferrule_tensor_info {
  size_t struct_size;
  const char *name;
  ferrule_dtype dtype;
  int32_t rank;            /* -1 where a model does not say */
  const int64_t *dims;     /* -1 for an extent that varies */
  ferrule_value_kind kind; /* of the ONNX value that this tensor is, or is part of */
  ferrule_role role;
} ferrule_tensor_info;

/* Only models have the third: the inputs that an initializer gives a default value. A build takes that value as a
 * weight, unless the input is given a shape range, which makes it an input of the engine. */
typedef enum ferrule_side { FERRULE_INPUT = 0, FERRULE_OUTPUT = 1, FERRULE_DEFAULTED_INPUT = 2 } ferrule_side;

/* Reads a list of shapes, such as "ids:1x128,'a,b'=2,3,scale:scalar", as tensors with neither type nor data. The first
 * may lack a name, which is then NULL. Pass `*shapes` to ferrule_free. */
FERRULE_API ferrule_status ferrule_parse_shapes(const char *text, ferrule_tensor **shapes, int32_t *count);

/* Decodes a serialised ONNX TensorProto, SequenceProto or OptionalProto (a ".pb" file) as the tensors of the value
 * `name`. `*tensors` is one allocation that holds the array and all it points to: pass it to ferrule_free. */
FERRULE_API ferrule_status ferrule_decode_onnx_value(const void *bytes, size_t size, ferrule_value_kind kind,
                                                     const char *name, ferrule_tensor **tensors, int32_t *count);

/* ---- Models ---- */

typedef struct ferrule_model ferrule_model;

/* Reads an ONNX file. External data is read from its folder alone. Later changes to the files do not affect the model.
 */
FERRULE_API ferrule_status ferrule_model_open(const char *path, ferrule_model **model);

/* Reads a model from memory. `folder` holds its external data, and may be NULL. */
FERRULE_API ferrule_status ferrule_model_parse(const void *bytes, size_t size, const char *folder,
                                               ferrule_model **model);
FERRULE_API void ferrule_model_destroy(ferrule_model *model);

/* The paths of the files that the model was read from, external data included, and NULL past the last. */
FERRULE_API const char *ferrule_model_file(const ferrule_model *model, int32_t index);

/* The ONNX graph's inputs and outputs, as declared: one entry for each ONNX value. */
FERRULE_API int32_t ferrule_model_tensor_count(const ferrule_model *model, ferrule_side side);
FERRULE_API ferrule_status ferrule_model_tensor_info(const ferrule_model *model, ferrule_side side, int32_t index,
                                                     ferrule_tensor_info *info);

/* 1 if Ferrule has the operator in that opset of its domain, which is "" for the default one; else 0. A build may still
 * refuse a node for its types or attributes. */
FERRULE_API int ferrule_supports_operator(const char *domain, const char *op_type, int32_t opset);

/* ---- Options ---- */

typedef struct ferrule_options ferrule_options;

FERRULE_API ferrule_status ferrule_options_create(ferrule_options **options);
FERRULE_API void ferrule_options_destroy(ferrule_options *options);

/* Sets an option by name; docs/c-api.md lists them all. An unknown name or value is refused. The main ones:
 *   device     cpu, cuda or cuda:N; by default the GPU if there is one
 *   arch       sm_90 and the like: build for that architecture, without using a GPU
 *   precision  fp32, tf32 (the default), fp16, bf16, int8, fp8 or best
 *   guard      off, quick (the default) or full
 *   strict     true: fail, not repair, when the engine disagrees with the model
 *   portable   true: keep the model in the engine, so that it rebuilds itself on another architecture */
FERRULE_API ferrule_status ferrule_options_set(ferrule_options *options, const char *name, const char *value);

/* The `max` of an axis that has no limit but memory. */
#define FERRULE_OPEN_EXTENT INT32_MAX

/* The shapes that an input may take under a profile (numbered from 0), and the one to tune for. */
FERRULE_API ferrule_status ferrule_options_set_shape_range(ferrule_options *options, int32_t profile, const char *input,
                                                           int32_t rank, const int64_t *min, const int64_t *opt,
                                                           const int64_t *max);

/* Adds one set of real inputs, for the guard and for calibration. An input whose value decides a rank or an axis
 * takes its value from the first set, and the engine refuses any other. */
FERRULE_API ferrule_status ferrule_options_add_sample(ferrule_options *options, const ferrule_tensor *inputs,
                                                      int32_t count);

/* Supplies sample number `index`: sets `*inputs` and returns how many there are, or returns -1 to cancel the build. The
 * tensors must last until the next call. Calls come from any thread, one at a time, and may repeat an index. */
typedef int32_t (*ferrule_sample_fn)(void *user, int64_t index, const ferrule_tensor **inputs);

/* Like ferrule_options_add_sample for `count` samples, which the build asks for as it needs them and does not keep. */
FERRULE_API ferrule_status ferrule_options_set_sample_source(ferrule_options *options, int64_t count,
                                                             ferrule_sample_fn supply, void *user);

typedef enum ferrule_log_level {
  FERRULE_LOG_WARNING = 1,
  FERRULE_LOG_INFO = 2,
  FERRULE_LOG_VERBOSE = 3
} ferrule_log_level;

/* Callbacks may come from any thread, one at a time. A progress callback that returns non-zero cancels the work. */
typedef void (*ferrule_log_fn)(void *user, ferrule_log_level level, const char *message);
typedef int (*ferrule_progress_fn)(void *user, const char *phase, int64_t done, int64_t total);

FERRULE_API void ferrule_options_set_log(ferrule_options *options, ferrule_log_fn log, void *user);
FERRULE_API void ferrule_options_set_progress(ferrule_options *options, ferrule_progress_fn progress, void *user);

/* ---- Engines ---- */

typedef struct ferrule_engine ferrule_engine;

/* Compiles, tunes and checks a model. `options` may be NULL. The engine outlives the model and the options. */
FERRULE_API ferrule_status ferrule_build(const ferrule_model *model, const ferrule_options *options,
                                         ferrule_engine **engine);

/* Saving replaces `path` in one step, or leaves it as it was. Serialised bytes go to ferrule_free. */
FERRULE_API ferrule_status ferrule_engine_save(const ferrule_engine *engine, const char *path);
FERRULE_API ferrule_status ferrule_engine_serialize(const ferrule_engine *engine, void **bytes, size_t *size);

/* An engine holds GPU code: trust it as you would a program. Loading needs no GPU; creating a context does.
 * `options` gives the device and the callbacks, and may be NULL. An engine that was built for the CPU only for want of
 * a GPU is built again if there is one now, unless the device is cpu. */
FERRULE_API ferrule_status ferrule_engine_load(const char *path, const ferrule_options *options,
                                               ferrule_engine **engine);
FERRULE_API ferrule_status ferrule_engine_deserialize(const void *bytes, size_t size, const ferrule_options *options,
                                                      ferrule_engine **engine);

/* Makes an engine like `engine` with other weights, without tuning. They are those of `model`, or of the model that
 * the engine holds if that is NULL, with `weights` in place of the initializers and Constants of their names. `options`
 * gives the guard's settings and samples, the caches and the callbacks, and may be NULL. docs/refit.md has more. */
FERRULE_API ferrule_status ferrule_engine_refit(const ferrule_engine *engine, const ferrule_model *model,
                                                const ferrule_tensor *weights, int32_t count,
                                                const ferrule_options *options, ferrule_engine **refitted);

/* The engine is freed when its last context is, so the two may be destroyed in either order. */
FERRULE_API void ferrule_engine_destroy(ferrule_engine *engine);

/* 1 if the engine's addresses are device memory, 0 if it runs on the CPU. */
FERRULE_API int ferrule_engine_uses_gpu(const ferrule_engine *engine);

/* 1 if ferrule_context_enqueue may hold the calling thread: on the CPU, with a Loop, or where data decides a shape or a
 * branch. */
FERRULE_API int ferrule_engine_may_wait(const ferrule_engine *engine);

FERRULE_API int32_t ferrule_engine_tensor_count(const ferrule_engine *engine, ferrule_side side);
FERRULE_API ferrule_status ferrule_engine_tensor_info(const ferrule_engine *engine, ferrule_side side, int32_t index,
                                                      ferrule_tensor_info *info);

/* Each of `min`, `opt` and `max` receives the input's rank of extents, unless it is NULL. */
FERRULE_API int32_t ferrule_engine_profile_count(const ferrule_engine *engine);
FERRULE_API ferrule_status ferrule_engine_shape_range(const ferrule_engine *engine, int32_t profile, const char *input,
                                                      int64_t *min, int64_t *opt, int64_t *max);

/* A JSON account of the engine: tensors, kernels with their source nodes, types, layouts and tactics, memory and the
 * guard's verdict. docs/c-api.md gives the fields. Pass `*json` to ferrule_free. */
FERRULE_API ferrule_status ferrule_engine_describe(const ferrule_engine *engine, char **json);

/* The kernels that the tuned shapes run, in the JSON of TensorRT's inspector: {Layers, Bindings}. */
FERRULE_API ferrule_status ferrule_engine_describe_layers(const ferrule_engine *engine, char **json);

/* Checks every tactic on the options' GPU, and times a few layers. `only` is NULL, or names parts with commas between.
 * `*json` receives the report, also with FERRULE_CHECK_FAILED; docs/selftest.md gives its fields. */
FERRULE_API ferrule_status ferrule_selftest(const ferrule_options *options, const char *only, char **json);

/* Compares an engine with a model, on the options' samples or on seeded inputs. `*json` receives the verdict, also
 * with FERRULE_CHECK_FAILED. `model` may be NULL if the engine holds its own. */
FERRULE_API ferrule_status ferrule_engine_verify(const ferrule_engine *engine, const ferrule_model *model,
                                                 const ferrule_options *options, char **json);

/* ---- Contexts ---- */

typedef struct ferrule_context ferrule_context;

/* A context holds the shapes, addresses and activations of one inference at a time. It belongs to the thread's
 * current CUDA context, or else to the device's primary one. No call changes which CUDA context is current. The
 * engine stays loaded in that CUDA context, so destroy the engine first. */
FERRULE_API ferrule_status ferrule_context_create(ferrule_engine *engine, ferrule_context **context);
FERRULE_API void ferrule_context_destroy(ferrule_context *context);

/* Profile 0 is selected at first. An input with only one possible shape needs no ferrule_context_set_shape. */
FERRULE_API ferrule_status ferrule_context_set_profile(ferrule_context *context, int32_t profile);
FERRULE_API ferrule_status ferrule_context_set_shape(ferrule_context *context, const char *input, int32_t rank,
                                                     const int64_t *dims);

/* Writes the tensor's rank of extents. One that depends on data is -1 until a run has decided it. */
FERRULE_API ferrule_status ferrule_context_get_shape(ferrule_context *context, const char *tensor, int64_t *dims);

/* The most bytes that an output can take at the current shapes, whatever the data. */
FERRULE_API ferrule_status ferrule_context_output_bound(ferrule_context *context, const char *output, size_t *bytes);

/* Device memory for a GPU engine, host memory for a CPU one. Any address aligned to the element will do; one that is
 * not aligned to 16 bytes costs a copy. Outputs must not overlap each other or the inputs. An output whose size
 * depends on data uses the allocator unless it has an address, which must then have room for any result. */
FERRULE_API ferrule_status ferrule_context_set_address(ferrule_context *context, const char *tensor, void *address);

/* Gives an input of at most 256 bytes, at its present shape, from host memory, in place of an address. The value is
 * copied at once. A shape or a branch that it decides then needs no wait for the stream. */
FERRULE_API ferrule_status ferrule_context_set_value(ferrule_context *context, const char *input, const void *value);

/* Supplies the memory of outputs whose size depends on data, during ferrule_context_enqueue. Returning NULL fails
 * the run. The memory stays the caller's. */
typedef void *(*ferrule_allocate_fn)(void *user, const char *output, size_t bytes);
FERRULE_API void ferrule_context_set_allocator(ferrule_context *context, ferrule_allocate_fn allocate, void *user);

/* The bytes of activation memory that the current shapes need. The context allocates them itself unless it is given
 * memory, aligned to 256 bytes, which contexts that never run at once may share. NULL takes that memory back. */
FERRULE_API ferrule_status ferrule_context_memory_size(ferrule_context *context, size_t *bytes);
FERRULE_API ferrule_status ferrule_context_set_memory(ferrule_context *context, void *memory, size_t bytes);

/* Random operators depend only on their seed and on this counter, which starts at 0 and grows by 1 with each run. */
FERRULE_API void ferrule_context_set_run_counter(ferrule_context *context, int64_t counter);

/* Queues one inference on `stream` (a CUstream or cudaStream_t; NULL is the default stream). It waits for the stream
 * only where data decides a shape or a branch. While the caller captures `stream` it neither allocates nor waits, and
 * fails if it would have to. A CPU engine ignores `stream` and returns when it is done. If an earlier run has ended
 * in a fault that no call has reported, this reports it and queues nothing. */
FERRULE_API ferrule_status ferrule_context_enqueue(ferrule_context *context, void *stream);

/* Like ferrule_context_enqueue, but first times each kernel of a GPU engine, which waits for the stream and takes many
 * runs. `report` gets the names of each kernel's nodes, with " + " between them. */
typedef void (*ferrule_kernel_time_fn)(void *user, const char *nodes, double milliseconds);
FERRULE_API ferrule_status ferrule_context_profile(ferrule_context *context, void *stream,
                                                   ferrule_kernel_time_fn report, void *user);

/* FERRULE_VALUE_FAULT if a run that has ended met a fault that no call has reported yet. That run's float outputs hold
 * NaN, and the context is ready for the next. It does not wait, so wait for the run's stream first. */
FERRULE_API ferrule_status ferrule_context_status(ferrule_context *context);

/* Each fault of a queued run is also logged, as a warning, when it is reported or else when the context is destroyed.
 */
FERRULE_API void ferrule_context_set_log(ferrule_context *context, ferrule_log_fn log, void *user);

/* Runs one inference from host memory and waits for it, on either device. Sets the shapes and leaves the addresses
 * alone. `*outputs` has the engine's outputs in order, and is valid until the context's next run. */
FERRULE_API ferrule_status ferrule_context_run(ferrule_context *context, const ferrule_tensor *inputs, int32_t count,
                                               const ferrule_tensor **outputs);

/* Makes seeded inputs that are valid for the model, at the current shapes or else at the profile's tuned ones.
 * `*inputs` has the engine's inputs in order, and is valid until the next such call on the context. */
FERRULE_API ferrule_status ferrule_context_seed_inputs(ferrule_context *context, const ferrule_tensor **inputs);

typedef struct ferrule_timing_options {
  size_t struct_size;
  int32_t iterations; /* at least this many timed runs, */
  double duration_ms; /* and at least this long */
  double warm_up_ms;
  int32_t transfers;  /* non-zero: copy inputs and outputs between host and device in every run */
  int32_t no_graph;   /* non-zero: launch kernels directly */
  int32_t per_kernel; /* non-zero: also time each kernel */
} ferrule_timing_options;

/* Times inferences on `inputs`, which are in host memory. Inputs left out get seeded values at the current shape, or
 * else at the profile's tuned one. docs/c-api.md gives the fields of `*json`, which goes to ferrule_free. */
FERRULE_API ferrule_status ferrule_context_time(ferrule_context *context, const ferrule_tensor *inputs, int32_t count,
                                                const ferrule_timing_options *options, char **json);

/* ---- State ---- */

/* The memory in which an engine that was built with the option "state" keeps its caches from run to run. It has `rows`
 * rows, one for each sequence of a batch, and its caches have room for `capacity` positions. It starts empty, and
 * belongs to a CUDA context as a ferrule_context does. Only one thread and one stream may use it at a time. */
typedef struct ferrule_state ferrule_state;

FERRULE_API ferrule_status ferrule_state_create(ferrule_engine *engine, int32_t rows, int64_t capacity,
                                                ferrule_state **state);
/* The memory goes once no context has the state. */
FERRULE_API void ferrule_state_destroy(ferrule_state *state);

/* The context's runs then take the tensors of FERRULE_ROLE_STATE from the state, and leave their next values there: as
 * many rows as the other inputs have, from `first_row` on. A run that fails or meets a fault leaves the state as it
 * was. ferrule_context_run gives those outputs without data. NULL takes the state away. */
FERRULE_API ferrule_status ferrule_context_set_state(ferrule_context *context, ferrule_state *state, int32_t first_row);

/* These four wait for `stream`, which is where the state's runs were queued. Each array has an element for each row. A
 * row can be truncated to any length up to its own. Reordering gives row i what row sources[i] held. */
FERRULE_API ferrule_status ferrule_state_get_lengths(ferrule_state *state, int64_t *lengths, void *stream);
FERRULE_API ferrule_status ferrule_state_reset(ferrule_state *state, void *stream);
FERRULE_API ferrule_status ferrule_state_truncate(ferrule_state *state, const int64_t *lengths, void *stream);
FERRULE_API ferrule_status ferrule_state_reorder(ferrule_state *state, const int32_t *sources, void *stream);

/* The memory, on the engine's device, that the state keeps for one of the engine's inputs. A run of an empty state may
 * move it. */
FERRULE_API ferrule_status ferrule_state_get_tensor(ferrule_state *state, const char *input, ferrule_tensor *tensor);

#ifdef __cplusplus
}
#endif
#endif
