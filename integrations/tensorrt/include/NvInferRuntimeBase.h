// TensorRT's C++ interface, on Ferrule: types, shapes, logging and errors.
//
// These headers hold the names of TensorRT 8, 10 and 11 together, and need C++11. Where the releases number an
// enumeration differently, the numbers are 10's. docs/tensorrt.md says how each call behaves.
//
// The methods that a program implements are not declared noexcept, so that it may override them with or without that.
#ifndef NV_INFER_RUNTIME_BASE_H
#define NV_INFER_RUNTIME_BASE_H

#include <cstddef>
#include <cstdint>

#include "NvInferVersion.h"

#if __has_include(<cuda_runtime_api.h>)
#include <cuda_runtime_api.h>
#else
using cudaStream_t = struct CUstream_st *;
using cudaEvent_t = struct CUevent_st *;
#endif

struct cublasContext;
struct cudnnContext;

#define TENSORRTAPI __attribute__((visibility("default")))
#define TRTNOEXCEPT
#define TRT_DEPRECATED
#define TRT_DEPRECATED_API TENSORRTAPI
#define TRT_DEPRECATED_BECAUSE(reason)
#define TRT_DEPRECATED_ENUM
#define TRT_NODISCARD
#define TRT_NODISCARD_BECAUSE(reason)

#if NV_TENSORRT_MAJOR < 10
#define NV_TENSORRT_VERSION_INT(major, minor, patch) ((major)*1000 + (minor)*100 + (patch))
#else
#define NV_TENSORRT_VERSION_INT(major, minor, patch) ((major)*10000L + (minor)*100L + (patch))
#endif
#define NV_TENSORRT_VERSION NV_TENSORRT_VERSION_INT(NV_TENSORRT_MAJOR, NV_TENSORRT_MINOR, NV_TENSORRT_PATCH)

// Makes EnumMax<Type>() the number of an enumeration's values.
#define FERRULE_COUNT(Type, last)                                                                                      \
  template <> constexpr int32_t EnumMax<Type>() noexcept { return static_cast<int32_t>(Type::last) + 1; }

// A getter and a setter for a value that is only remembered here. The builder reads some of them.
#define FERRULE_REMEMBER(Result, Type, Name, initial)                                                                  \
  Result set##Name(Type value) noexcept {                                                                              \
    number(#Name) = (int64_t)value;                                                                                    \
    return static_cast<Result>(true);                                                                                  \
  }                                                                                                                    \
  Type get##Name() const noexcept { return (Type)number(#Name, (int64_t)(initial)); }

// The calls for a remembered mask of flags. `Middle` goes between "set" and "Flag".
#define FERRULE_FLAGS(Result, Type, Middle, initial)                                                                   \
  FERRULE_REMEMBER(Result, uint32_t, Middle##Flags, initial)                                                           \
  Result set##Middle##Flag(Type flag) noexcept {                                                                       \
    return set##Middle##Flags(get##Middle##Flags() | 1U << static_cast<int>(flag));                                    \
  }                                                                                                                    \
  Result clear##Middle##Flag(Type flag) noexcept {                                                                     \
    return set##Middle##Flags(get##Middle##Flags() & ~(1U << static_cast<int>(flag)));                                 \
  }                                                                                                                    \
  bool get##Middle##Flag(Type flag) const noexcept { return get##Middle##Flags() >> static_cast<int>(flag) & 1U; }

#pragma GCC visibility push(default)
namespace nvinfer1 {

using char_t = char;
using AsciiChar = char;

template <typename T> constexpr int32_t EnumMax() noexcept;

enum class DataType : int32_t { kFLOAT, kHALF, kINT8, kINT32, kBOOL, kUINT8, kFP8, kBF16, kINT64, kINT4, kFP4, kE8M0 };
enum class TensorIOMode : int32_t { kNONE, kINPUT, kOUTPUT };
enum class TensorLocation : int32_t { kDEVICE, kHOST };
enum class TensorFormat : int32_t {
  kLINEAR,
  kCHW2,
  kHWC8,
  kCHW4,
  kCHW16,
  kCHW32,
  kDHWC8,
  kCDHW32,
  kHWC,
  kDLA_LINEAR,
  kDLA_HWC4,
  kHWC16,
  kDHWC,
  kNCHW = kLINEAR
};
enum class APILanguage : int32_t { kCPP, kPYTHON };
enum class AllocatorFlag : int32_t { kRESIZABLE };
enum class ErrorCode : int32_t {
  kSUCCESS,
  kUNSPECIFIED_ERROR,
  kINTERNAL_ERROR,
  kINVALID_ARGUMENT,
  kINVALID_CONFIG,
  kFAILED_ALLOCATION,
  kFAILED_INITIALIZATION,
  kFAILED_EXECUTION,
  kFAILED_COMPUTATION,
  kINVALID_STATE,
  kUNSUPPORTED_STATE
};
FERRULE_COUNT(DataType, kE8M0)
FERRULE_COUNT(TensorIOMode, kOUTPUT)
FERRULE_COUNT(TensorLocation, kHOST)
FERRULE_COUNT(TensorFormat, kDHWC)
FERRULE_COUNT(ErrorCode, kUNSUPPORTED_STATE)

using TensorFormats = uint32_t;
using AllocatorFlags = uint32_t;

// ---- Shapes ----

class Dims32 {
public:
  static constexpr int32_t MAX_DIMS = 8;
  int32_t nbDims;
  int32_t d[MAX_DIMS];
};

class Dims64 {
public:
  static constexpr int32_t MAX_DIMS = 8;
  int32_t nbDims;
  int64_t d[MAX_DIMS];
};

namespace ferrule_impl {
#if NV_TENSORRT_MAJOR < 10
using Extent = int32_t;
} // namespace ferrule_impl
using Dims = Dims32;
#else
using Extent = int64_t;
} // namespace ferrule_impl
using Dims = Dims64;
#endif

class Weights {
public:
  DataType type;
  void const *values;
  int64_t count;
};

// ---- What programs implement ----

using InterfaceKind = char const *;

class InterfaceInfo {
public:
  InterfaceKind kind;
  int32_t major;
  int32_t minor;
};

class IVersionedInterface {
public:
  virtual ~IVersionedInterface() = default;
  virtual APILanguage getAPILanguage() const { return APILanguage::kCPP; }
  virtual InterfaceInfo getInterfaceInfo() const = 0;
};

#define FERRULE_INTERFACE(kind, version)                                                                               \
  InterfaceInfo getInterfaceInfo() const override { return InterfaceInfo{kind, version, 0}; }

class ILogger {
public:
  enum class Severity : int32_t { kINTERNAL_ERROR, kERROR, kWARNING, kINFO, kVERBOSE };
  virtual ~ILogger() = default;
  virtual void log(Severity severity, AsciiChar const *message) = 0;
};
FERRULE_COUNT(ILogger::Severity, kVERBOSE)

class IErrorRecorder : public IVersionedInterface {
public:
  using ErrorDesc = char const *;
  using RefCount = int32_t;
  static constexpr size_t kMAX_DESC_LENGTH = 127;
  FERRULE_INTERFACE("IErrorRecorder", 1)
  virtual int32_t getNbErrors() const = 0;
  virtual ErrorCode getErrorCode(int32_t index) const = 0;
  virtual ErrorDesc getErrorDesc(int32_t index) const = 0;
  virtual bool hasOverflowed() const = 0;
  virtual void clear() = 0;
  virtual bool reportError(ErrorCode code, ErrorDesc description) = 0;
  virtual RefCount incRefCount() = 0;
  virtual RefCount decRefCount() = 0;
};

// Implement allocate, and either deallocate or TensorRT 8's free.
class IGpuAllocator : public IVersionedInterface {
public:
  FERRULE_INTERFACE("IGpuAllocator", 1)
  virtual void *allocate(uint64_t size, uint64_t alignment, AllocatorFlags flags) = 0;
  virtual void *reallocate(void *, uint64_t, uint64_t) { return nullptr; }
  virtual void free(void *) {}
  virtual bool deallocate(void *memory) {
    this->free(memory);
    return true;
  }
  virtual void *allocateAsync(uint64_t size, uint64_t alignment, AllocatorFlags flags, cudaStream_t) {
    return allocate(size, alignment, flags);
  }
  virtual bool deallocateAsync(void *memory, cudaStream_t) { return deallocate(memory); }
};

class IGpuAsyncAllocator : public IGpuAllocator {
public:
  void *allocateAsync(uint64_t size, uint64_t alignment, AllocatorFlags flags, cudaStream_t stream) override = 0;
  bool deallocateAsync(void *memory, cudaStream_t stream) override = 0;
  void *allocate(uint64_t size, uint64_t alignment, AllocatorFlags flags) override {
    return allocateAsync(size, alignment, flags, nullptr);
  }
  bool deallocate(void *memory) override { return deallocateAsync(memory, nullptr); }
};

// ---- What the library implements ----

class INoCopy {
protected:
  INoCopy() = default;
  virtual ~INoCopy() = default;

public:
  INoCopy(INoCopy const &) = delete;
  INoCopy &operator=(INoCopy const &) = delete;
};

namespace ferrule_impl {

struct Reporter;

// An object that reports its failures to an error recorder, or else to a logger. Objects may be deleted in any order.
class Object : public INoCopy {
public:
  ~Object() override;
  void destroy() noexcept { delete this; }
  void setErrorRecorder(IErrorRecorder *recorder) noexcept;
  IErrorRecorder *getErrorRecorder() const noexcept;
  ILogger *getLogger() const noexcept;
  Reporter &ferruleReporter() const noexcept;

protected:
  Object();
  int64_t &number(char const *name, int64_t initial = 0) const noexcept;
  char const *text(char const *name, char const *initial) const noexcept;
  void setText(char const *name, char const *value) noexcept;
  void forget() noexcept; // all numbers and texts
  // Reports that the call is not supported, and returns false.
  virtual bool refuse(char const *call) const noexcept;

private:
  struct State;
  State *mState;
};

} // namespace ferrule_impl

class IHostMemory : public INoCopy {
public:
  ~IHostMemory() override = default;
  virtual void *data() const noexcept = 0;
  virtual std::size_t size() const noexcept = 0;
  DataType type() const noexcept { return DataType::kINT8; }
  void destroy() noexcept { delete this; }
};

} // namespace nvinfer1
#pragma GCC visibility pop

inline int32_t getInferLibVersion() noexcept { return NV_TENSORRT_VERSION; }
inline int32_t getInferLibMajorVersion() noexcept { return NV_TENSORRT_MAJOR; }
inline int32_t getInferLibMinorVersion() noexcept { return NV_TENSORRT_MINOR; }
inline int32_t getInferLibPatchVersion() noexcept { return NV_TENSORRT_PATCH; }
inline int32_t getInferLibBuildVersion() noexcept { return NV_TENSORRT_BUILD; }

#endif
