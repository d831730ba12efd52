// What all of libnvinfer's classes share. The library uses Ferrule's public C API alone.
//
// Within it a failure is an exception. Each public method is `guarded`, which reports the failure as TensorRT does.
#pragma once

#include <jansson.h>

#include <memory>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "NvInfer.h"
#include "ferrule_device.h"
#include "ferrule_network.h"

namespace nvinfer1::ferrule_impl {

// ---- Failure ----

struct Failure : std::runtime_error {
  ferrule_status status;
  explicit Failure(std::string const &message, ferrule_status why = FERRULE_INVALID_ARGUMENT)
      : std::runtime_error(message), status(why) {}
};

inline void check(ferrule_status status) {
  if (status) throw Failure(ferrule_last_error(), status);
}

// Text that the caller must have given.
inline char const *required(char const *text) {
  if (!text) throw Failure("a name is null");
  return text;
}

inline std::string quoted(std::string const &name) { return "'" + name + "'"; }

struct Reporter {
  ILogger *logger = nullptr;
  IErrorRecorder *recorder = nullptr;

  void log(ILogger::Severity severity, std::string const &message) const noexcept;
  void error(std::exception const &failure) const noexcept;
  // A ferrule_log_fn, whose user is a Reporter.
  static void forward(void *reporter, ferrule_log_level level, char const *message) noexcept;
};

// Gives a new object its maker's logger and error recorder.
template <typename T> T *madeBy(Object const &maker, T *object) {
  object->ferruleReporter().logger = maker.getLogger();
  object->setErrorRecorder(maker.getErrorRecorder());
  return object;
}

// The same for one that a program makes, whose logger becomes the process's.
void adoptLogger(Object &object, ILogger &logger);

// Makes such an object, or logs the failure and returns null.
template <typename T, typename... Arguments> T *createWithLogger(ILogger &logger, Arguments &...arguments) noexcept {
  try {
    auto object = std::make_unique<T>(arguments...);
    adoptLogger(*object, logger);
    return object.release();
  } catch (std::exception const &failure) {
    logger.log(ILogger::Severity::kERROR, failure.what());
    return nullptr;
  }
}

template <typename Result, typename Work> Result guarded(Object const &object, Result failed, Work work) noexcept {
  try {
    return work();
  } catch (std::exception const &failure) {
    object.ferruleReporter().error(failure);
    return failed;
  }
}

template <typename Work> bool succeeds(Object const &object, Work work) noexcept {
  return guarded(object, false, [&] { return work(), true; });
}

// ---- The C API's objects ----

template <auto destroy> struct Destroyer {
  template <typename T> void operator()(T *object) const { destroy(object); }
};
template <typename T, auto destroy> using Owned = std::unique_ptr<T, Destroyer<destroy>>;
using OptionsHandle = Owned<ferrule_options, ferrule_options_destroy>;
using NetworkHandle = Owned<ferrule_network, ferrule_network_destroy>;
using DeviceMemory = Owned<void, ferrule_device_free>;

// Calls a function whose last parameter receives a pointer.
template <typename T, typename Function, typename... Arguments> T *created(Function function, Arguments... arguments) {
  T *result = nullptr;
  check(function(arguments..., &result));
  return result;
}

// Options for the GPU, whose log goes to the object's logger.
OptionsHandle optionsFor(Object const &object);

// Makes a CUDA context current, if none is.
struct DeviceScope {
  DeviceScope() { check(ferrule_device_enter(-1)); }
  DeviceScope(DeviceScope const &) = delete;
  ~DeviceScope() { ferrule_device_leave(); }
};

std::vector<char> download(void const *address, size_t bytes, cudaStream_t stream);

class HostMemory final : public IHostMemory {
public:
  HostMemory(void *bytes, size_t size) : mBytes(bytes), mSize(size) {}
  explicit HostMemory(std::string const &bytes);
  void *data() const noexcept override { return mBytes.get(); }
  size_t size() const noexcept override { return mSize; }

private:
  Owned<void, ferrule_free> mBytes;
  size_t mSize;
};

// ---- JSON ----

using Json = std::shared_ptr<json_t>;

Json takeJson(char *text); // frees the text
std::string textOf(json_t const *value);
// A member that is missing is 0, "" or empty.
inline int64_t integerIn(json_t const *object, char const *key) {
  return json_integer_value(json_object_get(object, key));
}
char const *textIn(json_t const *object, char const *key);
std::vector<json_t *> listIn(json_t const *object, char const *key);

// ---- Types and shapes ----

constexpr Dims kNoDims{-1, {}};

ferrule_dtype toFerrule(DataType type);
DataType fromFerrule(ferrule_dtype type);
ferrule_dtype typeNamed(std::string const &name);
ferrule_shape toFerrule(Dims const &dims);
Dims toDims(int64_t rank, int64_t const *extents);
inline Dims toDims(ferrule_shape const &shape) { return toDims(shape.rank, shape.dims); }
// -1 if an extent is.
int64_t volume(int64_t rank, int64_t const *extents);

} // namespace nvinfer1::ferrule_impl
