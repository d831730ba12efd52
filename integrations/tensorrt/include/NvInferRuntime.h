// Loading engines, running them and refitting them.
#ifndef NV_INFER_RUNTIME_H
#define NV_INFER_RUNTIME_H

#include "NvInferRuntimePlugin.h"

#pragma GCC visibility push(default)
namespace nvinfer1 {

class ICudaEngine;
class IExecutionContext;
class IPluginFactory;

enum class DeviceType : int32_t { kGPU, kDLA };
enum class EngineCapability : int32_t {
  kSTANDARD,
  kSAFETY,
  kDLA_STANDALONE,
  kDEFAULT = kSTANDARD,
  kSAFE_GPU = kSAFETY,
  kSAFE_DLA = kDLA_STANDALONE
};
enum class EngineStat : int32_t { kTOTAL_WEIGHTS_SIZE, kSTRIPPED_WEIGHTS_SIZE };
enum class ExecutionContextAllocationStrategy : int32_t { kSTATIC, kON_PROFILE_CHANGE, kUSER_MANAGED };
enum class HardwareCompatibilityLevel : int32_t { kNONE, kAMPERE_PLUS, kSAME_COMPUTE_CAPABILITY };
enum class LayerInformationFormat : int32_t { kONELINE, kJSON };
enum class OptProfileSelector : int32_t { kMIN, kOPT, kMAX };
enum class ProfilingVerbosity : int32_t {
  kLAYER_NAMES_ONLY,
  kNONE,
  kDETAILED,
  kDEFAULT = kLAYER_NAMES_ONLY,
  kVERBOSE = kDETAILED
};
enum class SeekPosition : int32_t { kSET, kCUR, kEND };
enum class SerializationFlag : int32_t { kEXCLUDE_WEIGHTS, kEXCLUDE_LEAN_RUNTIME, kINCLUDE_REFIT };
enum class TacticSource : int32_t { kCUBLAS, kCUBLAS_LT, kCUDNN, kEDGE_MASK_CONVOLUTIONS, kJIT_CONVOLUTIONS };
enum class TempfileControlFlag : int32_t { kALLOW_IN_MEMORY_FILES, kALLOW_TEMPORARY_FILES };
enum class WeightsRole : int32_t { kKERNEL, kBIAS, kSHIFT, kSCALE, kCONSTANT, kANY };
FERRULE_COUNT(DeviceType, kDLA)
FERRULE_COUNT(EngineCapability, kDLA_STANDALONE)
FERRULE_COUNT(HardwareCompatibilityLevel, kSAME_COMPUTE_CAPABILITY)
FERRULE_COUNT(OptProfileSelector, kMAX)
FERRULE_COUNT(ProfilingVerbosity, kDETAILED)
FERRULE_COUNT(TacticSource, kJIT_CONVOLUTIONS)
FERRULE_COUNT(WeightsRole, kANY)

using SerializationFlags = uint32_t;
using TacticSources = uint32_t;
using TempfileControlFlags = uint32_t;

// ---- What programs implement ----

// Each kernel is a layer. It is timed alone, so a profiled inference takes much longer than the sum.
class IProfiler {
public:
  virtual ~IProfiler() = default;
  virtual void reportLayerTime(char const *layerName, float milliseconds) = 0;
};

class IOutputAllocator : public IVersionedInterface {
public:
  FERRULE_INTERFACE("IOutputAllocator", 1)
  virtual int32_t getInterfaceVersion() const { return 1; }
  virtual void *reallocateOutput(char const *, void *, uint64_t, uint64_t) { return nullptr; }
  virtual void *reallocateOutputAsync(char const *name, void *memory, uint64_t size, uint64_t alignment, cudaStream_t) {
    return reallocateOutput(name, memory, size, alignment);
  }
  virtual void notifyShape(char const *name, Dims const &dims) = 0;
};

class IDebugListener : public IVersionedInterface {
public:
  FERRULE_INTERFACE("IDebugListener", 1)
  virtual bool processDebugTensor(void const *address, TensorLocation location, DataType type, Dims const &shape,
                                  char const *name, cudaStream_t stream) = 0;
};

class IStreamReader : public IVersionedInterface {
public:
  FERRULE_INTERFACE("IStreamReader", 1)
  virtual int64_t read(void *destination, int64_t bytes) = 0;
};

class IStreamReaderV2 : public IVersionedInterface {
public:
  FERRULE_INTERFACE("IStreamReaderV2", 1)
  virtual int64_t read(void *destination, int64_t bytes, cudaStream_t stream) = 0;
  virtual bool seek(int64_t offset, SeekPosition where) = 0;
};

class IStreamWriter : public IVersionedInterface {
public:
  FERRULE_INTERFACE("IStreamWriter", 1)
  virtual int64_t write(void const *data, int64_t bytes) = 0;
};

// ---- Settings ----

class IOptimizationProfile : public ferrule_impl::Object {
public:
  virtual bool setDimensions(char const *input, OptProfileSelector select, Dims const &dims) noexcept = 0;
  virtual Dims getDimensions(char const *input, OptProfileSelector select) const noexcept = 0;
  // These make the input a shape tensor, which is then in host memory.
  virtual bool setShapeValues(char const *input, OptProfileSelector select, int32_t const *values,
                              int32_t count) noexcept = 0;
  virtual bool setShapeValuesV2(char const *input, OptProfileSelector select, int64_t const *values,
                                int32_t count) noexcept = 0;
  virtual int32_t getNbShapeValues(char const *input) const noexcept = 0;
  virtual int32_t const *getShapeValues(char const *input, OptProfileSelector select) const noexcept = 0;
  virtual int64_t const *getShapeValuesV2(char const *input, OptProfileSelector select) const noexcept = 0;
  virtual bool isValid() const noexcept = 0;
  bool setExtraMemoryTarget(float target) noexcept {
    number("ExtraMemoryTarget") = static_cast<int64_t>(target * 1e6);
    return target >= 0 && target <= 1;
  }
  float getExtraMemoryTarget() const noexcept {
    return static_cast<float>(number("ExtraMemoryTarget", 1000000)) / 1e6F;
  }
};

// An engine is always saved with its weights.
class ISerializationConfig : public ferrule_impl::Object {
public:
  FERRULE_FLAGS(bool, SerializationFlag, , 0)
};

class IRuntimeConfig : public ferrule_impl::Object {
public:
  FERRULE_REMEMBER(void, ExecutionContextAllocationStrategy, ExecutionContextAllocationStrategy, 0)
};

// ---- Engines ----

class IEngineInspector : public ferrule_impl::Object {
public:
  FERRULE_REMEMBER(bool, IExecutionContext const *, ExecutionContext, nullptr)
  virtual char const *getLayerInformation(int32_t index, LayerInformationFormat format) const noexcept = 0;
  virtual char const *getEngineInformation(LayerInformationFormat format) const noexcept = 0;
};

class ICudaEngine : public ferrule_impl::Object {
public:
  virtual char const *getName() const noexcept = 0;
  virtual int32_t getNbLayers() const noexcept = 0;
  virtual bool isRefittable() const noexcept = 0;
  virtual int64_t getEngineStat(EngineStat stat) const noexcept = 0;
  virtual IHostMemory *serialize() const noexcept = 0;
  virtual IEngineInspector *createEngineInspector() const noexcept = 0;
  ISerializationConfig *createSerializationConfig() noexcept;
  IHostMemory *serializeWithConfig(ISerializationConfig &) const noexcept { return serialize(); }

  // Under any strategy, a context allocates what its shapes need unless it is given memory.
  virtual IExecutionContext *createExecutionContext(
      ExecutionContextAllocationStrategy strategy = ExecutionContextAllocationStrategy::kSTATIC) noexcept = 0;
  IExecutionContext *createExecutionContext(IRuntimeConfig *) noexcept { return createExecutionContext(); }
  IExecutionContext *createExecutionContextWithoutDeviceMemory() noexcept { return createExecutionContext(); }
  IRuntimeConfig *createRuntimeConfig() noexcept;
  virtual int64_t getDeviceMemorySizeV2() const noexcept = 0;
  int64_t getDeviceMemorySizeForProfileV2(int32_t) const noexcept { return getDeviceMemorySizeV2(); }
  size_t getDeviceMemorySize() const noexcept { return static_cast<size_t>(getDeviceMemorySizeV2()); }
  size_t getDeviceMemorySizeForProfile(int32_t) const noexcept { return getDeviceMemorySize(); }

  // Tensors by name. The inputs come first.
  virtual int32_t getNbIOTensors() const noexcept = 0;
  virtual char const *getIOTensorName(int32_t index) const noexcept = 0;
  virtual TensorIOMode getTensorIOMode(char const *name) const noexcept = 0;
  virtual Dims getTensorShape(char const *name) const noexcept = 0;
  virtual DataType getTensorDataType(char const *name) const noexcept = 0;
  virtual bool isShapeInferenceIO(char const *name) const noexcept = 0;
  virtual TensorFormat getTensorFormat(char const *name, int32_t profile = 0) const noexcept = 0;
  virtual char const *getTensorFormatDesc(char const *name, int32_t profile = 0) const noexcept = 0;
  virtual int32_t getTensorVectorizedDim(char const *name, int32_t profile = 0) const noexcept = 0;
  virtual int32_t getTensorComponentsPerElement(char const *name, int32_t profile = 0) const noexcept = 0;
  virtual int32_t getTensorBytesPerComponent(char const *name, int32_t profile = 0) const noexcept = 0;
  TensorLocation getTensorLocation(char const *name) const noexcept {
    return isShapeInferenceIO(name) ? TensorLocation::kHOST : TensorLocation::kDEVICE;
  }

  virtual int32_t getNbOptimizationProfiles() const noexcept = 0;
  virtual Dims getProfileShape(char const *name, int32_t profile, OptProfileSelector select) const noexcept = 0;
  virtual int32_t const *getProfileTensorValues(char const *name, int32_t profile,
                                                OptProfileSelector select) const noexcept = 0;
  virtual int64_t const *getProfileTensorValuesV2(char const *name, int32_t profile,
                                                  OptProfileSelector select) const noexcept = 0;

  // TensorRT 8's bindings: each profile has one for each tensor.
  virtual bool hasImplicitBatchDimension() const noexcept = 0;
  virtual int32_t getMaxBatchSize() const noexcept = 0;
  virtual int32_t getBindingIndex(char const *name) const noexcept = 0;
  virtual char const *getBindingName(int32_t binding) const noexcept = 0;
  int32_t getNbBindings() const noexcept { return getNbIOTensors() * getNbOptimizationProfiles(); }
  char const *getTensorOfBinding(int32_t binding) const noexcept {
    return getIOTensorName(binding >= 0 && binding < getNbBindings() ? binding % getNbIOTensors() : -1);
  }
#define FERRULE_BY_BINDING(Result, name, byName)                                                                       \
  Result name(int32_t binding) const noexcept { return byName(getTensorOfBinding(binding)); }
  FERRULE_BY_BINDING(Dims, getBindingDimensions, getTensorShape)
  FERRULE_BY_BINDING(DataType, getBindingDataType, getTensorDataType)
  FERRULE_BY_BINDING(TensorLocation, getLocation, getTensorLocation)
  FERRULE_BY_BINDING(TensorFormat, getBindingFormat, getTensorFormat)
  FERRULE_BY_BINDING(char const *, getBindingFormatDesc, getTensorFormatDesc)
  FERRULE_BY_BINDING(int32_t, getBindingVectorizedDim, getTensorVectorizedDim)
  FERRULE_BY_BINDING(int32_t, getBindingComponentsPerElement, getTensorComponentsPerElement)
  FERRULE_BY_BINDING(int32_t, getBindingBytesPerComponent, getTensorBytesPerComponent)
  FERRULE_BY_BINDING(bool, isShapeBinding, isShapeInferenceIO)
#undef FERRULE_BY_BINDING
  bool isExecutionBinding(int32_t binding) const noexcept { return !isShapeBinding(binding); }
  bool bindingIsInput(int32_t binding) const noexcept {
    return getTensorIOMode(getTensorOfBinding(binding)) == TensorIOMode::kINPUT;
  }
  Dims getProfileDimensions(int32_t binding, int32_t profile, OptProfileSelector select) const noexcept {
    return getProfileShape(getTensorOfBinding(binding), profile, select);
  }
  int32_t const *getProfileShapeValues(int32_t profile, int32_t binding, OptProfileSelector select) const noexcept {
    return getProfileTensorValues(getTensorOfBinding(binding), profile, select);
  }

  // What is the same for all of Ferrule's engines. None has weights that could be streamed.
  EngineCapability getEngineCapability() const noexcept { return EngineCapability::kSTANDARD; }
  ProfilingVerbosity getProfilingVerbosity() const noexcept { return ProfilingVerbosity::kDETAILED; }
  HardwareCompatibilityLevel getHardwareCompatibilityLevel() const noexcept {
    return isRefittable() ? HardwareCompatibilityLevel::kAMPERE_PLUS : HardwareCompatibilityLevel::kNONE;
  }
  TacticSources getTacticSources() const noexcept { return 0; }
  int32_t getNbAuxStreams() const noexcept { return 0; }
  char const *getAliasedInputTensor(char const *) const noexcept { return nullptr; }
  bool isDebugTensor(char const *) const noexcept { return false; }
  int64_t getStreamableWeightsSize() const noexcept { return 0; }
  int64_t getMinimumWeightStreamingBudget() const noexcept { return 0; }
  int64_t getWeightStreamingAutomaticBudget() const noexcept { return 0; }
  int64_t getWeightStreamingScratchMemorySize() const noexcept { return 0; }
  FERRULE_REMEMBER(bool, int64_t, WeightStreamingBudget, 0)
  FERRULE_REMEMBER(bool, int64_t, WeightStreamingBudgetV2, 0)
};

// A run that meets a fault, such as an overflow of FP16, leaves NaN in its float outputs. A call that waits then
// returns false. After one that does not wait, the next enqueue returns false and queues nothing. The logger names the
// node.
class IExecutionContext : public ferrule_impl::Object {
public:
  virtual ICudaEngine const &getEngine() const noexcept = 0;
  void setName(char const *name) noexcept { setText("Name", name); }
  char const *getName() const noexcept { return text("Name", ""); }

  virtual int32_t getOptimizationProfile() const noexcept = 0;
  virtual bool setOptimizationProfile(int32_t profile) noexcept = 0;
  bool setOptimizationProfileAsync(int32_t profile, cudaStream_t) noexcept { return setOptimizationProfile(profile); }

  virtual bool setInputShape(char const *name, Dims const &dims) noexcept = 0;
  virtual Dims getTensorShape(char const *name) const noexcept = 0;
  virtual Dims getTensorStrides(char const *name) const noexcept = 0;
  virtual int64_t getMaxOutputSize(char const *name) const noexcept = 0;
  virtual int32_t inferShapes(int32_t room, char const **missing) noexcept = 0;
  virtual bool allInputDimensionsSpecified() const noexcept = 0;
  virtual bool allInputShapesSpecified() const noexcept = 0;

  virtual bool setTensorAddress(char const *name, void *address) noexcept = 0;
  virtual void *getOutputTensorAddress(char const *name) const noexcept = 0;
  void const *getTensorAddress(char const *name) const noexcept { return getOutputTensorAddress(name); }
  bool setOutputTensorAddress(char const *name, void *address) noexcept { return setTensorAddress(name, address); }
  bool setInputTensorAddress(char const *name, void const *address) noexcept {
    return setTensorAddress(name, const_cast<void *>(address));
  }
  virtual bool setOutputAllocator(char const *name, IOutputAllocator *allocator) noexcept = 0;
  virtual IOutputAllocator *getOutputAllocator(char const *name) const noexcept = 0;

  virtual size_t updateDeviceMemorySizeForShapes() noexcept = 0;
  virtual void setDeviceMemoryV2(void *memory, int64_t size) noexcept = 0;
  void setDeviceMemory(void *memory) noexcept { setDeviceMemoryV2(memory, getEngine().getDeviceMemorySizeV2()); }

  virtual bool enqueueV3(cudaStream_t stream) noexcept = 0;
  virtual bool executeV2(void *const *bindings) noexcept = 0;
  // The event is recorded when the whole inference has been queued.
  virtual bool setInputConsumedEvent(cudaEvent_t event) noexcept = 0;
  virtual cudaEvent_t getInputConsumedEvent() const noexcept = 0;

  virtual void setProfiler(IProfiler *profiler) noexcept = 0;
  virtual IProfiler *getProfiler() const noexcept = 0;
  virtual bool reportToProfiler() const noexcept = 0;
  FERRULE_REMEMBER(void, bool, EnqueueEmitsProfile, true)

  // TensorRT 8's bindings. The batch size counts only where the batch is implicit.
  virtual bool enqueueV2(void *const *bindings, cudaStream_t stream, cudaEvent_t *inputConsumed) noexcept = 0;
  virtual bool enqueue(int32_t batchSize, void *const *bindings, cudaStream_t stream,
                       cudaEvent_t *inputConsumed) noexcept = 0;
  virtual bool execute(int32_t batchSize, void *const *bindings) noexcept = 0;
  virtual bool setBindingDimensions(int32_t binding, Dims dims) noexcept = 0;
  virtual Dims getBindingDimensions(int32_t binding) const noexcept = 0;
  virtual Dims getStrides(int32_t binding) const noexcept = 0;
  virtual bool setInputShapeBinding(int32_t binding, int32_t const *values) noexcept = 0;
  virtual bool getShapeBinding(int32_t binding, int32_t *values) const noexcept = 0;

  // These cannot change a result, and have no effect.
  FERRULE_REMEMBER(void, bool, DebugSync, false)
  FERRULE_REMEMBER(void, size_t, PersistentCacheLimit, 0)
  FERRULE_REMEMBER(bool, ProfilingVerbosity, NvtxVerbosity, ProfilingVerbosity::kDETAILED)
  FERRULE_REMEMBER(bool, IGpuAllocator *, TemporaryStorageAllocator, nullptr)
  void setAuxStreams(cudaStream_t *, int32_t) noexcept {}
  IRuntimeConfig *getRuntimeConfig() const noexcept { return nullptr; }

  // No engine has debug tensors, so a listener is never called.
  FERRULE_REMEMBER(bool, IDebugListener *, DebugListener, nullptr)
  bool setAllTensorsDebugState(bool) noexcept { return true; }
  bool setUnfusedTensorsDebugState(bool) noexcept { return true; }

  // These are not supported.
  bool setTensorDebugState(char const *, bool on) noexcept { return !on || refuse("setTensorDebugState"); }
  bool setCommunicator(void *) noexcept { return refuse("setCommunicator"); }
  bool getDebugState(char const *) const noexcept { return false; }
  bool getUnfusedTensorsDebugState() const noexcept { return false; }
};

class IRuntime : public ferrule_impl::Object {
public:
  virtual ICudaEngine *deserializeCudaEngine(void const *bytes, std::size_t size,
                                             IPluginFactory *unused = nullptr) noexcept = 0;
  virtual ICudaEngine *deserializeCudaEngine(IStreamReader &reader) noexcept = 0;
  virtual ICudaEngine *deserializeCudaEngine(IStreamReaderV2 &reader) noexcept = 0;
  IPluginRegistry &getPluginRegistry() noexcept { return *nvinfer1::getPluginRegistry(); }
  // It supplies the activations of the engines that are loaded afterwards. Their weights come from the driver.
  FERRULE_REMEMBER(void, IGpuAllocator *, GpuAllocator, nullptr)

  int32_t getNbDLACores() const noexcept { return 0; }
  IRuntime *loadRuntime(char const *) noexcept { return refuse("loadRuntime") ? this : nullptr; }
  // These cannot change a result, and have no effect.
  FERRULE_REMEMBER(void, int32_t, DLACore, -1)
  FERRULE_REMEMBER(bool, int32_t, MaxThreads, 1)
  FERRULE_REMEMBER(void, TempfileControlFlags, TempfileControlFlags, 3)
  FERRULE_REMEMBER(void, bool, EngineHostCodeAllowed, false)
  void setTemporaryDirectory(char const *path) noexcept { setText("TemporaryDirectory", path); }
  char const *getTemporaryDirectory() const noexcept { return text("TemporaryDirectory", nullptr); }
};

// Weights are read when the engine is refitted, and those that are not set keep their values. The engine's contexts
// move to the new weights, so a CUDA graph that was captured from one must be captured again.
class IRefitter : public ferrule_impl::Object {
public:
  virtual int32_t getAllWeights(int32_t room, char const **names) noexcept = 0;
  virtual Weights getWeightsPrototype(char const *name) const noexcept = 0;
  virtual bool setNamedWeights(char const *name, Weights weights,
                               TensorLocation location = TensorLocation::kHOST) noexcept = 0;
  virtual bool unsetNamedWeights(char const *name) noexcept = 0;
  virtual Weights getNamedWeights(char const *name) const noexcept = 0;
  virtual TensorLocation getWeightsLocation(char const *name) const noexcept = 0;
  virtual int32_t getAll(int32_t room, char const **layerNames, WeightsRole *roles) noexcept = 0;
  virtual bool setWeights(char const *layerName, WeightsRole role, Weights weights) noexcept = 0;
  int32_t getMissing(int32_t, char const **, WeightsRole *) noexcept { return 0; }
  int32_t getMissingWeights(int32_t, char const **) noexcept { return 0; }

  // Both return when the engine is ready. Weights in device memory are read on the stream.
  virtual bool refitCudaEngineAsync(cudaStream_t stream) noexcept = 0;
  bool refitCudaEngine() noexcept { return refitCudaEngineAsync(nullptr); }

  FERRULE_REMEMBER(bool, int32_t, MaxThreads, 1)
  FERRULE_REMEMBER(void, bool, WeightsValidation, true)
  bool setDynamicRange(char const *, float, float) noexcept { return refuse("IRefitter::setDynamicRange"); }
  float getDynamicRangeMin(char const *) const noexcept { return 0; }
  float getDynamicRangeMax(char const *) const noexcept { return 0; }
  int32_t getTensorsWithDynamicRange(int32_t, char const **) const noexcept { return 0; }
};

IRuntime *createInferRuntime(ILogger &logger) noexcept;
IRefitter *createInferRefitter(ICudaEngine &engine, ILogger &logger) noexcept;

} // namespace nvinfer1
#pragma GCC visibility pop

#endif
