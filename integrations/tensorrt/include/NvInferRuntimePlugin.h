// Plugins, their creators and the registry. Ferrule gives every plugin its tensors in the linear format, and has no
// cuDNN or cuBLAS handles to lend it.
#ifndef NV_INFER_RUNTIME_PLUGIN_H
#define NV_INFER_RUNTIME_PLUGIN_H

#include "NvInferRuntimeBase.h"

#pragma GCC visibility push(default)
namespace nvinfer1 {

using PluginFormat = TensorFormat;

enum class PluginFieldType : int32_t {
  kFLOAT16,
  kFLOAT32,
  kFLOAT64,
  kINT8,
  kINT16,
  kINT32,
  kCHAR,
  kDIMS,
  kUNKNOWN,
  kBF16,
  kINT64,
  kFP8,
  kINT4,
  kFP4
};
enum class PluginVersion : uint8_t { kV2, kV2_EXT, kV2_IOEXT, kV2_DYNAMICEXT, kV2_DYNAMICEXT_PYTHON = 0x43 };
enum class PluginCreatorVersion : int32_t { kV1, kV1_PYTHON = 0x40 };
enum class PluginCapabilityType : int32_t { kCORE, kBUILD, kRUNTIME };
enum class TensorRTPhase : int32_t { kBUILD, kRUNTIME };
enum class DimensionOperation : int32_t { kSUM, kPROD, kMAX, kMIN, kSUB, kEQUAL, kLESS, kFLOOR_DIV, kCEIL_DIV };

class PluginField {
public:
  AsciiChar const *name;
  void const *data;
  PluginFieldType type;
  int32_t length;
  PluginField(AsciiChar const *fieldName = nullptr, void const *fieldData = nullptr,
              PluginFieldType fieldType = PluginFieldType::kUNKNOWN, int32_t fieldLength = 0) noexcept
      : name(fieldName), data(fieldData), type(fieldType), length(fieldLength) {}
};

struct PluginFieldCollection {
  int32_t nbFields;
  PluginField const *fields;
};

struct PluginTensorDesc {
  Dims dims;
  DataType type;
  TensorFormat format;
  float scale;
};

struct DynamicPluginTensorDesc {
  PluginTensorDesc desc;
  Dims min, max, opt;
};

// ---- Symbolic extents ----

class IDimensionExpr : public INoCopy {
public:
  virtual bool isConstant() const noexcept = 0;
  virtual ferrule_impl::Extent getConstantValue() const noexcept = 0;
  virtual bool isSizeTensor() const noexcept = 0;
};

class IExprBuilder : public INoCopy {
public:
  virtual IDimensionExpr const *constant(int64_t value) noexcept = 0;
  virtual IDimensionExpr const *operation(DimensionOperation op, IDimensionExpr const &first,
                                          IDimensionExpr const &second) noexcept = 0;
  // The result must be an output's extent as it is, and no operand of `operation`.
  virtual IDimensionExpr const *declareSizeTensor(int32_t outputIndex, IDimensionExpr const &opt,
                                                  IDimensionExpr const &upper) noexcept = 0;
};

class DimsExprs {
public:
  int32_t nbDims;
  IDimensionExpr const *d[Dims::MAX_DIMS];
};

// ---- Version 2. All but IPluginV2DynamicExt see shapes without their first axis, which is the batch. ----

// The top byte says which of these interfaces a plugin has.
#define FERRULE_PLUGIN_VERSION(version)                                                                                \
  int32_t getTensorRTVersion() const override {                                                                        \
    return static_cast<int32_t>(PluginVersion::version) << 24 | static_cast<int32_t>(NV_TENSORRT_VERSION);             \
  }

class IPluginV2 {
public:
  virtual ~IPluginV2() = default;
  virtual int32_t getTensorRTVersion() const { return NV_TENSORRT_VERSION; }
  virtual AsciiChar const *getPluginType() const = 0;
  virtual AsciiChar const *getPluginVersion() const = 0;
  virtual void setPluginNamespace(AsciiChar const *pluginNamespace) = 0;
  virtual AsciiChar const *getPluginNamespace() const = 0;
  virtual int32_t getNbOutputs() const = 0;
  virtual Dims getOutputDimensions(int32_t index, Dims const *inputs, int32_t nbInputs) = 0;
  virtual bool supportsFormat(DataType type, PluginFormat format) const = 0;
  virtual void configureWithFormat(Dims const *inputs, int32_t nbInputs, Dims const *outputs, int32_t nbOutputs,
                                   DataType type, PluginFormat format, int32_t maxBatchSize) = 0;
  virtual size_t getWorkspaceSize(int32_t maxBatchSize) const = 0;
  virtual int32_t initialize() = 0;
  virtual void terminate() = 0;
  virtual int32_t enqueue(int32_t batchSize, void const *const *inputs, void *const *outputs, void *workspace,
                          cudaStream_t stream) = 0;
  virtual size_t getSerializationSize() const = 0;
  virtual void serialize(void *buffer) const = 0;
  virtual IPluginV2 *clone() const = 0;
  virtual void destroy() = 0;
};

class IPluginV2Ext : public IPluginV2 {
public:
  FERRULE_PLUGIN_VERSION(kV2_EXT)
  IPluginV2Ext *clone() const override = 0;
  virtual DataType getOutputDataType(int32_t index, DataType const *inputTypes, int32_t nbInputs) const = 0;
  virtual void configurePlugin(Dims const *inputs, int32_t nbInputs, Dims const *outputs, int32_t nbOutputs,
                               DataType const *inputTypes, DataType const *outputTypes, bool const *inputIsBroadcast,
                               bool const *outputIsBroadcast, PluginFormat format, int32_t maxBatchSize) = 0;
  virtual void attachToContext(cudnnContext *, cublasContext *, IGpuAllocator *) {}
  virtual void detachFromContext() {}
  // Ferrule never broadcasts across the batch, and so calls neither.
  virtual bool isOutputBroadcastAcrossBatch(int32_t, bool const *, int32_t) const { return false; }
  virtual bool canBroadcastInputAcrossBatch(int32_t) const { return false; }

protected:
  void configureWithFormat(Dims const *, int32_t, Dims const *, int32_t, DataType, PluginFormat, int32_t) override {}
};

// Fills in the methods that a later interface replaces with others.
#define FERRULE_REPLACES_FORMATS                                                                                       \
  bool supportsFormat(DataType, PluginFormat) const override { return false; }                                         \
  void configurePlugin(Dims const *, int32_t, Dims const *, int32_t, DataType const *, DataType const *, bool const *, \
                       bool const *, PluginFormat, int32_t) override {}

class IPluginV2IOExt : public IPluginV2Ext {
public:
  FERRULE_PLUGIN_VERSION(kV2_IOEXT)
  virtual bool supportsFormatCombination(int32_t position, PluginTensorDesc const *inOut, int32_t nbInputs,
                                         int32_t nbOutputs) const = 0;
  virtual void configurePlugin(PluginTensorDesc const *in, int32_t nbInputs, PluginTensorDesc const *out,
                               int32_t nbOutputs) = 0;
  FERRULE_REPLACES_FORMATS
};

class IPluginV2DynamicExt : public IPluginV2Ext {
public:
  static constexpr int32_t kFORMAT_COMBINATION_LIMIT = 100;
  FERRULE_PLUGIN_VERSION(kV2_DYNAMICEXT)
  IPluginV2DynamicExt *clone() const override = 0;
  virtual DimsExprs getOutputDimensions(int32_t index, DimsExprs const *inputs, int32_t nbInputs,
                                        IExprBuilder &builder) = 0;
  virtual bool supportsFormatCombination(int32_t position, PluginTensorDesc const *inOut, int32_t nbInputs,
                                         int32_t nbOutputs) = 0;
  virtual void configurePlugin(DynamicPluginTensorDesc const *in, int32_t nbInputs, DynamicPluginTensorDesc const *out,
                               int32_t nbOutputs) = 0;
  virtual size_t getWorkspaceSize(PluginTensorDesc const *in, int32_t nbInputs, PluginTensorDesc const *out,
                                  int32_t nbOutputs) const = 0;
  virtual int32_t enqueue(PluginTensorDesc const *in, PluginTensorDesc const *out, void const *const *inputs,
                          void *const *outputs, void *workspace, cudaStream_t stream) = 0;
  FERRULE_REPLACES_FORMATS
  Dims getOutputDimensions(int32_t, Dims const *, int32_t) override { return Dims{-1, {}}; }
  size_t getWorkspaceSize(int32_t) const override { return 0; }
  int32_t enqueue(int32_t, void const *const *, void *const *, void *, cudaStream_t) override { return 1; }
};

// ---- Version 3 ----

class IPluginCapability : public IVersionedInterface {};

class IPluginV3 : public IVersionedInterface {
public:
  FERRULE_INTERFACE("PLUGIN", 1)
  virtual IPluginCapability *getCapabilityInterface(PluginCapabilityType type) = 0;
  virtual IPluginV3 *clone() = 0;
};

class IPluginResourceContext {
public:
  virtual ~IPluginResourceContext() = default;
  virtual IGpuAllocator *getGpuAllocator() const noexcept = 0;
  virtual IErrorRecorder *getErrorRecorder() const noexcept = 0;
};

class IPluginResource : public IVersionedInterface {
public:
  FERRULE_INTERFACE("IPluginResource", 1)
  virtual int32_t release() = 0;
  virtual IPluginResource *clone() = 0;
};

class IPluginV3OneCore : public IPluginCapability {
public:
  FERRULE_INTERFACE("PLUGIN_V3ONE_CORE", 1)
  virtual AsciiChar const *getPluginName() const = 0;
  virtual AsciiChar const *getPluginVersion() const = 0;
  virtual AsciiChar const *getPluginNamespace() const = 0;
};

class IPluginV3OneBuild : public IPluginCapability {
public:
  static constexpr int32_t kDEFAULT_FORMAT_COMBINATION_LIMIT = 100;
  FERRULE_INTERFACE("PLUGIN_V3ONE_BUILD", 1)
  virtual int32_t getNbOutputs() const = 0;
  virtual int32_t getOutputDataTypes(DataType *outputTypes, int32_t nbOutputs, DataType const *inputTypes,
                                     int32_t nbInputs) const = 0;
  virtual int32_t getOutputShapes(DimsExprs const *inputs, int32_t nbInputs, DimsExprs const *shapeInputs,
                                  int32_t nbShapeInputs, DimsExprs *outputs, int32_t nbOutputs,
                                  IExprBuilder &builder) = 0;
  virtual bool supportsFormatCombination(int32_t position, DynamicPluginTensorDesc const *inOut, int32_t nbInputs,
                                         int32_t nbOutputs) = 0;
  virtual int32_t configurePlugin(DynamicPluginTensorDesc const *in, int32_t nbInputs,
                                  DynamicPluginTensorDesc const *out, int32_t nbOutputs) = 0;
  virtual size_t getWorkspaceSize(DynamicPluginTensorDesc const *, int32_t, DynamicPluginTensorDesc const *,
                                  int32_t) const {
    return 0;
  }
  // Tactics are not timed: a plugin that has some gets its first.
  virtual int32_t getNbTactics() { return 0; }
  virtual int32_t getValidTactics(int32_t *, int32_t) { return 0; }
  virtual char const *getTimingCacheID() { return nullptr; }
  virtual int32_t getFormatCombinationLimit() { return kDEFAULT_FORMAT_COMBINATION_LIMIT; }
  virtual char const *getMetadataString() { return nullptr; }
};

// A plugin whose output is one of its inputs is refused.
class IPluginV3OneBuildV2 : public IPluginV3OneBuild {
public:
  FERRULE_INTERFACE("PLUGIN_V3ONE_BUILD", 2)
  virtual int32_t getAliasedInput(int32_t) { return -1; }
};

class IPluginV3OneRuntime : public IPluginCapability {
public:
  FERRULE_INTERFACE("PLUGIN_V3ONE_RUNTIME", 1)
  virtual int32_t setTactic(int32_t) { return 0; }
  virtual int32_t onShapeChange(PluginTensorDesc const *in, int32_t nbInputs, PluginTensorDesc const *out,
                                int32_t nbOutputs) = 0;
  virtual int32_t enqueue(PluginTensorDesc const *in, PluginTensorDesc const *out, void const *const *inputs,
                          void *const *outputs, void *workspace, cudaStream_t stream) = 0;
  virtual IPluginV3 *attachToContext(IPluginResourceContext *context) = 0;
  virtual PluginFieldCollection const *getFieldsToSerialize() = 0;
};

// ---- Creators ----

class IPluginCreatorInterface : public IVersionedInterface {
public:
  // Defined in the library, so that every plugin library is linked with it.
  ~IPluginCreatorInterface() override;
};

class IPluginCreator : public IPluginCreatorInterface {
public:
  FERRULE_INTERFACE("PLUGIN CREATOR_V1", 1)
  virtual int32_t getTensorRTVersion() const { return NV_TENSORRT_VERSION; }
  virtual AsciiChar const *getPluginName() const = 0;
  virtual AsciiChar const *getPluginVersion() const = 0;
  virtual void setPluginNamespace(AsciiChar const *pluginNamespace) = 0;
  virtual AsciiChar const *getPluginNamespace() const = 0;
  virtual PluginFieldCollection const *getFieldNames() = 0;
  virtual IPluginV2 *createPlugin(AsciiChar const *name, PluginFieldCollection const *fields) = 0;
  virtual IPluginV2 *deserializePlugin(AsciiChar const *name, void const *data, size_t length) = 0;
};

class IPluginCreatorV3One : public IPluginCreatorInterface {
public:
  FERRULE_INTERFACE("PLUGIN CREATOR_V3ONE", 1)
  virtual AsciiChar const *getPluginName() const = 0;
  virtual AsciiChar const *getPluginVersion() const = 0;
  virtual AsciiChar const *getPluginNamespace() const = 0;
  virtual PluginFieldCollection const *getFieldNames() = 0;
  virtual IPluginV3 *createPlugin(AsciiChar const *name, PluginFieldCollection const *fields, TensorRTPhase phase) = 0;
};

class ILoggerFinder {
public:
  virtual ~ILoggerFinder() = default;
  virtual ILogger *findLogger() = 0;
};

// There is one, for the whole process. It holds the built-in plugins from the start.
class IPluginRegistry : public ferrule_impl::Object {
public:
  using PluginLibraryHandle = void *;
  virtual bool registerCreator(IPluginCreatorInterface &creator, AsciiChar const *pluginNamespace) noexcept = 0;
  virtual bool deregisterCreator(IPluginCreatorInterface const &creator) noexcept = 0;
  virtual IPluginCreatorInterface *getCreator(AsciiChar const *name, AsciiChar const *version,
                                              AsciiChar const *pluginNamespace = "") noexcept = 0;
  virtual IPluginCreator *getPluginCreator(AsciiChar const *name, AsciiChar const *version,
                                           AsciiChar const *pluginNamespace = "") noexcept = 0;
  virtual IPluginCreatorInterface *const *getAllCreators(int32_t *count) const noexcept = 0;
  virtual IPluginCreator *const *getPluginCreatorList(int32_t *count) const noexcept = 0;
  IPluginCreatorInterface *const *getAllCreatorsRecursive(int32_t *count) noexcept { return getAllCreators(count); }
  // The library stays loaded, but its creators can be taken out again.
  virtual PluginLibraryHandle loadLibrary(AsciiChar const *path) noexcept = 0;
  virtual void deregisterLibrary(PluginLibraryHandle handle) noexcept = 0;
  virtual IPluginResource *acquirePluginResource(AsciiChar const *key, IPluginResource *resource) noexcept = 0;
  virtual int32_t releasePluginResource(AsciiChar const *key) noexcept = 0;
  FERRULE_REMEMBER(void, bool, ParentSearchEnabled, true)
  bool isParentSearchEnabled() const noexcept { return getParentSearchEnabled(); }
};

extern "C" IPluginRegistry *getPluginRegistry() noexcept;
// That of the latest builder, runtime or refitter to be made; or NULL.
extern "C" ILogger *getLogger() noexcept;

template <typename Creator> class PluginRegistrar {
public:
  PluginRegistrar() { getPluginRegistry()->registerCreator(mCreator, ""); }

private:
  Creator mCreator{};
};

} // namespace nvinfer1
#pragma GCC visibility pop

// Programs call these with and without the namespace.
using nvinfer1::getLogger;
using nvinfer1::getPluginRegistry;

#define REGISTER_TENSORRT_PLUGIN(Creator)                                                                              \
  static nvinfer1::PluginRegistrar<Creator> pluginRegistrar##Creator {}

#endif
