#include "common.h"

#include <atomic>
#include <cstdlib>
#include <cstring>
#include <limits>
#include <map>
#include <mutex>

namespace nvinfer1 {
namespace ferrule_impl {

// ---- Reporting ----

static std::atomic<ILogger *> latestLogger;

void Reporter::log(ILogger::Severity severity, std::string const &message) const noexcept {
  if (ILogger *to = logger ? logger : latestLogger.load()) to->log(severity, message.c_str());
}

static ErrorCode errorCodeOf(ferrule_status status) {
  switch (status) {
  case FERRULE_INVALID_ARGUMENT:
  case FERRULE_INVALID_MODEL:
  case FERRULE_INVALID_ENGINE: return ErrorCode::kINVALID_ARGUMENT;
  case FERRULE_UNSUPPORTED:
  case FERRULE_LIMIT_EXCEEDED: return ErrorCode::kUNSUPPORTED_STATE;
  case FERRULE_OUT_OF_MEMORY: return ErrorCode::kFAILED_ALLOCATION;
  case FERRULE_DEVICE_ERROR: return ErrorCode::kFAILED_EXECUTION;
  case FERRULE_CHECK_FAILED:
  case FERRULE_VALUE_FAULT: return ErrorCode::kFAILED_COMPUTATION;
  case FERRULE_INTERNAL_ERROR: return ErrorCode::kINTERNAL_ERROR;
  default: return ErrorCode::kUNSPECIFIED_ERROR;
  }
}

// A recorder takes only a short description, so the logger gets a longer one too.
void Reporter::error(std::exception const &failure) const noexcept {
  auto const *own = dynamic_cast<Failure const *>(&failure);
  std::string const message = failure.what(), brief = message.substr(0, IErrorRecorder::kMAX_DESC_LENGTH);
  if (recorder) recorder->reportError(errorCodeOf(own ? own->status : FERRULE_OK), brief.c_str());
  if (!recorder || brief != message) log(ILogger::Severity::kERROR, message);
}

void Reporter::forward(void *reporter, ferrule_log_level level, char const *message) noexcept {
  using Severity = ILogger::Severity;
  static_cast<Reporter *>(reporter)->log(level == FERRULE_LOG_WARNING ? Severity::kWARNING
                                         : level == FERRULE_LOG_INFO  ? Severity::kINFO
                                                                      : Severity::kVERBOSE,
                                         message);
}

void adoptLogger(Object &object, ILogger &logger) { latestLogger = object.ferruleReporter().logger = &logger; }

// ---- Objects ----

struct Object::State {
  Reporter reporter;
  std::mutex lock;
  std::map<std::string, int64_t, std::less<>> numbers;
  std::map<std::string, std::string, std::less<>> texts;
};

Object::Object() : mState(new State) {}

Object::~Object() {
  setErrorRecorder(nullptr);
  delete mState;
}

void Object::setErrorRecorder(IErrorRecorder *recorder) noexcept {
  if (recorder) recorder->incRefCount();
  if (mState->reporter.recorder) mState->reporter.recorder->decRefCount();
  mState->reporter.recorder = recorder;
}

IErrorRecorder *Object::getErrorRecorder() const noexcept { return mState->reporter.recorder; }
ILogger *Object::getLogger() const noexcept { return mState->reporter.logger; }
Reporter &Object::ferruleReporter() const noexcept { return mState->reporter; }

int64_t &Object::number(char const *name, int64_t initial) const noexcept {
  std::lock_guard const locked(mState->lock);
  return mState->numbers.try_emplace(name, initial).first->second;
}

char const *Object::text(char const *name, char const *initial) const noexcept {
  auto const found = mState->texts.find(name);
  return found == mState->texts.end() ? initial : found->second.c_str();
}

void Object::setText(char const *name, char const *value) noexcept {
  if (value)
    mState->texts[name] = value;
  else
    mState->texts.erase(name);
}

void Object::forget() noexcept {
  mState->numbers.clear();
  mState->texts.clear();
}

bool Object::refuse(char const *call) const noexcept {
  mState->reporter.error(Failure(std::string(call) + " is not supported", FERRULE_UNSUPPORTED));
  return false;
}

// ---- The C API's objects ----

OptionsHandle optionsFor(Object const &object) {
  OptionsHandle options(created<ferrule_options>(ferrule_options_create));
  ferrule_options_set_log(options.get(), Reporter::forward, &object.ferruleReporter());
  check(ferrule_options_set(options.get(), "device", "cuda"));
  return options;
}

std::vector<char> download(void const *address, size_t bytes, cudaStream_t stream) {
  DeviceScope const scope;
  std::vector<char> copy(bytes);
  check(ferrule_device_copy(copy.data(), FERRULE_ON_HOST, address, FERRULE_ON_DEVICE, bytes, stream));
  check(ferrule_stream_wait(stream));
  return copy;
}

HostMemory::HostMemory(std::string const &bytes) : HostMemory(std::malloc(bytes.size() + 1), bytes.size()) {
  if (!mBytes) throw std::bad_alloc();
  std::memcpy(mBytes.get(), bytes.c_str(), bytes.size() + 1);
}

// ---- JSON ----

Json takeJson(char *text) {
  Owned<char, ferrule_free> const owned(text);
  Json json(json_loads(text, JSON_ALLOW_NUL, nullptr), json_decref);
  if (!json) throw std::bad_alloc();
  return json;
}

std::string textOf(json_t const *value) {
  Owned<char, std::free> const text(json_dumps(value, JSON_ENCODE_ANY));
  return text ? text.get() : "";
}

char const *textIn(json_t const *object, char const *key) {
  char const *text = json_string_value(json_object_get(object, key));
  return text ? text : "";
}

std::vector<json_t *> listIn(json_t const *object, char const *key) {
  json_t const *list = key ? json_object_get(object, key) : object;
  std::vector<json_t *> items(json_array_size(list));
  for (size_t i = 0; i < items.size(); ++i) items[i] = json_array_get(list, i);
  return items;
}

// ---- Types and shapes ----

// In the order of DataType.
static ferrule_dtype const dataTypes[] = {FERRULE_FLOAT32, FERRULE_FLOAT16, FERRULE_INT8,          FERRULE_INT32,
                                          FERRULE_BOOL,    FERRULE_UINT8,   FERRULE_FLOAT8_E4M3FN, FERRULE_BFLOAT16,
                                          FERRULE_INT64,   FERRULE_INT4,    FERRULE_FLOAT4_E2M1,   FERRULE_FLOAT8_E8M0};

ferrule_dtype toFerrule(DataType type) {
  if (static_cast<size_t>(type) >= std::size(dataTypes)) throw Failure("the DataType is not valid");
  return dataTypes[static_cast<size_t>(type)];
}

DataType fromFerrule(ferrule_dtype type) {
  for (size_t i = 0; i < std::size(dataTypes); ++i)
    if (dataTypes[i] == type) return static_cast<DataType>(i);
  char const *name = ferrule_dtype_name(type);
  throw Failure(std::string("there is no DataType for ") + (name ? name : "a tensor of unknown type"),
                FERRULE_UNSUPPORTED);
}

ferrule_dtype typeNamed(std::string const &name) {
  for (int number = FERRULE_FLOAT32; number <= FERRULE_FLOAT8_E8M0; ++number) {
    char const *own = ferrule_dtype_name(static_cast<ferrule_dtype>(number));
    if (own && name == own) return static_cast<ferrule_dtype>(number);
  }
  throw Failure("there is no type " + name);
}

ferrule_shape toFerrule(Dims const &dims) {
  if (dims.nbDims < 0 || dims.nbDims > Dims::MAX_DIMS) throw Failure("the Dims are not valid");
  ferrule_shape shape{dims.nbDims, {}};
  std::copy(dims.d, dims.d + dims.nbDims, shape.dims);
  return shape;
}

Dims toDims(int64_t rank, int64_t const *extents) {
  if (rank > Dims::MAX_DIMS) throw Failure("a tensor has more axes than Dims can hold", FERRULE_LIMIT_EXCEEDED);
  Dims dims{static_cast<int32_t>(rank), {}};
  for (int axis = 0; axis < rank; ++axis) {
    dims.d[axis] = static_cast<Extent>(extents[axis]);
    if (dims.d[axis] != extents[axis]) throw Failure("an extent does not fit in 32 bits", FERRULE_LIMIT_EXCEEDED);
  }
  return dims;
}

int64_t volume(int64_t rank, int64_t const *extents) {
  int64_t product = 1;
  for (int axis = 0; axis < rank; ++axis)
    if (extents[axis] < 0 || __builtin_mul_overflow(product, extents[axis], &product)) return -1;
  return product;
}

} // namespace ferrule_impl

ILogger *getLogger() noexcept { return ferrule_impl::latestLogger; }

} // namespace nvinfer1
