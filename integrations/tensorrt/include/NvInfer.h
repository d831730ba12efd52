// Building engines: networks, their settings, calibration and the builder.
#ifndef NV_INFER_H
#define NV_INFER_H

#include "NvInferLayers.h"

#pragma GCC visibility push(default)
namespace nvinfer1 {

class IBuilder;

// clang-format off
enum class BuilderFlag : int32_t {
  kFP16, kINT8, kDEBUG, kGPU_FALLBACK, kREFIT, kDISABLE_TIMING_CACHE, kTF32, kSPARSE_WEIGHTS, kSAFETY_SCOPE,
  kOBEY_PRECISION_CONSTRAINTS, kPREFER_PRECISION_CONSTRAINTS, kDIRECT_IO, kREJECT_EMPTY_ALGORITHMS,
  kVERSION_COMPATIBLE, kEXCLUDE_LEAN_RUNTIME, kFP8, kERROR_ON_TIMING_CACHE_MISS, kBF16, kDISABLE_COMPILATION_CACHE,
  kSTRIP_PLAN, kREFIT_IDENTICAL, kWEIGHT_STREAMING, kINT4, kREFIT_INDIVIDUAL, kSTRICT_NANS, kMONITOR_MEMORY, kFP4,
  kEDITABLE_TIMING_CACHE, kDISTRIBUTIVE_INDEPENDENCE, kSTRICT_TYPES, kENABLE_TACTIC_HEURISTIC,
  kWEIGHTLESS = kSTRIP_PLAN
};
enum class NetworkDefinitionCreationFlag : int32_t {
  kEXPLICIT_BATCH, kSTRONGLY_TYPED, kPREFER_JIT_PYTHON_PLUGINS, kPREFER_AOT_PYTHON_PLUGINS, kEXPLICIT_PRECISION
};
enum class MemoryPoolType : int32_t {
  kWORKSPACE, kDLA_MANAGED_SRAM, kDLA_LOCAL_DRAM, kDLA_GLOBAL_DRAM, kTACTIC_DRAM, kTACTIC_SHARED_MEMORY
};
enum class PreviewFeature : int32_t {
  kPROFILE_SHARING_0806, kALIASED_PLUGIN_IO_10_03, kRUNTIME_ACTIVATION_RESIZE_10_10, kMULTIDEVICE_RUNTIME_10_16,
  kFASTER_DYNAMIC_SHAPES_0805, kDISABLE_EXTERNAL_TACTIC_SOURCES_FOR_CORE_0805
};
enum class CalibrationAlgoType : int32_t {
  kLEGACY_CALIBRATION, kENTROPY_CALIBRATION, kENTROPY_CALIBRATION_2, kMINMAX_CALIBRATION
};
// clang-format on
enum class QuantizationFlag : int32_t { kCALIBRATE_BEFORE_FUSION };
enum class RuntimePlatform : int32_t { kSAME_AS_BUILD, kWINDOWS_AMD64 };
enum class TilingOptimizationLevel : int32_t { kNONE, kFAST, kMODERATE, kFULL };
FERRULE_COUNT(BuilderFlag, kENABLE_TACTIC_HEURISTIC)
FERRULE_COUNT(NetworkDefinitionCreationFlag, kEXPLICIT_PRECISION)
FERRULE_COUNT(MemoryPoolType, kTACTIC_SHARED_MEMORY)
FERRULE_COUNT(PreviewFeature, kDISABLE_EXTERNAL_TACTIC_SOURCES_FOR_CORE_0805)
FERRULE_COUNT(CalibrationAlgoType, kMINMAX_CALIBRATION)
FERRULE_COUNT(RuntimePlatform, kWINDOWS_AMD64)
FERRULE_COUNT(TilingOptimizationLevel, kFULL)

using BuilderFlags = uint32_t;
using NetworkDefinitionCreationFlags = uint32_t;
using QuantizationFlags = uint32_t;

// ---- Networks ----

// The body of a call that adds a layer: its class, its type, its inputs in braces, and its attributes in braces.
#define FERRULE_ADD(Layer, type, ...)                                                                                  \
  noexcept { return static_cast<Layer *>(addLayer(LayerType::type, __VA_ARGS__)); }

// Weights are copied when they are given.
class INetworkDefinition : public ferrule_impl::Object {
public:
  virtual void setName(char const *name) noexcept = 0;
  virtual char const *getName() const noexcept = 0;
  virtual IBuilder &getBuilder() const noexcept = 0;
  virtual bool hasImplicitBatchDimension() const noexcept = 0;
  virtual NetworkDefinitionCreationFlags getFlags() const noexcept = 0;
  bool getFlag(NetworkDefinitionCreationFlag flag) const noexcept { return getFlags() >> static_cast<int>(flag) & 1U; }
  bool hasExplicitPrecision() const noexcept { return getFlag(NetworkDefinitionCreationFlag::kEXPLICIT_PRECISION); }

  virtual int32_t getNbLayers() const noexcept = 0;
  virtual int32_t getNbInputs() const noexcept = 0;
  virtual int32_t getNbOutputs() const noexcept = 0;
  virtual ILayer *getLayer(int32_t index) const noexcept = 0;
  virtual ITensor *getInput(int32_t index) const noexcept = 0;
  virtual ITensor *getOutput(int32_t index) const noexcept = 0;

  virtual ITensor *addInput(char const *name, DataType type, Dims const &dimensions) noexcept = 0;
  virtual void removeTensor(ITensor &tensor) noexcept = 0;
  virtual void markOutput(ITensor &tensor) noexcept = 0;
  virtual void unmarkOutput(ITensor &tensor) noexcept = 0;

  // All the weights of a refittable engine can be refitted, whichever were marked.
  virtual bool setWeightsName(Weights weights, char const *name) noexcept = 0;
  bool markWeightsRefittable(char const *name) noexcept { return name && (number(name) = 1); }
  bool unmarkWeightsRefittable(char const *name) noexcept { return name && !(number(name) = 0); }
  bool areWeightsMarkedRefittable(char const *name) const noexcept { return name && number(name); }

  // clang-format off
  IConvolutionLayer *addConvolutionNd(ITensor &input, int64_t maps, Dims const &window, Weights kernel, Weights bias)
      FERRULE_ADD(IConvolutionLayer, kCONVOLUTION, {&input},
                  {{"num_output_maps", maps}, {"kernel_size_nd", window}, {"kernel", kernel}, {"bias", bias}})
  IDeconvolutionLayer *addDeconvolutionNd(ITensor &input, int64_t maps, Dims window, Weights kernel, Weights bias)
      FERRULE_ADD(IDeconvolutionLayer, kDECONVOLUTION, {&input},
                  {{"num_output_maps", maps}, {"kernel_size_nd", window}, {"kernel", kernel}, {"bias", bias}})
  IFullyConnectedLayer *addFullyConnected(ITensor &input, int32_t outputs, Weights kernel, Weights bias)
      FERRULE_ADD(IFullyConnectedLayer, kFULLY_CONNECTED, {&input},
                  {{"num_output_channels", outputs}, {"kernel", kernel}, {"bias", bias}})
  IPoolingLayer *addPoolingNd(ITensor &input, PoolingType type, Dims const &window)
      FERRULE_ADD(IPoolingLayer, kPOOLING, {&input}, {{"pooling_type", type}, {"window_size_nd", window}})
  ILRNLayer *addLRN(ITensor &input, int64_t window, float alpha, float beta, float k)
      FERRULE_ADD(ILRNLayer, kLRN, {&input}, {{"window_size", window}, {"alpha", alpha}, {"beta", beta}, {"k", k}})
  IPaddingLayer *addPaddingNd(ITensor &input, Dims const &before, Dims const &after)
      FERRULE_ADD(IPaddingLayer, kPADDING, {&input}, {{"pre_padding_nd", before}, {"post_padding_nd", after}})
  IResizeLayer *addResize(ITensor &input) FERRULE_ADD(IResizeLayer, kRESIZE, {&input}, {})
  IGridSampleLayer *addGridSample(ITensor &input, ITensor &grid)
      FERRULE_ADD(IGridSampleLayer, kGRID_SAMPLE, {&input, &grid}, {})

  IActivationLayer *addActivation(ITensor &input, ActivationType type)
      FERRULE_ADD(IActivationLayer, kACTIVATION, {&input}, {{"activation_type", type}})
  IUnaryLayer *addUnary(ITensor &input, UnaryOperation op) FERRULE_ADD(IUnaryLayer, kUNARY, {&input}, {{"op", op}})
  IElementWiseLayer *addElementWise(ITensor &first, ITensor &second, ElementWiseOperation op)
      FERRULE_ADD(IElementWiseLayer, kELEMENTWISE, {&first, &second}, {{"op", op}})
  IParametricReLULayer *addParametricReLU(ITensor &input, ITensor &slope)
      FERRULE_ADD(IParametricReLULayer, kPARAMETRIC_RELU, {&input, &slope}, {})
  ISelectLayer *addSelect(ITensor &condition, ITensor &whenTrue, ITensor &whenFalse)
      FERRULE_ADD(ISelectLayer, kSELECT, {&condition, &whenTrue, &whenFalse}, {})
  IScaleLayer *addScale(ITensor &input, ScaleMode mode, Weights shift, Weights scale, Weights power)
      FERRULE_ADD(IScaleLayer, kSCALE, {&input}, {{"mode", mode}, {"shift", shift}, {"scale", scale}, {"power", power}})
  IScaleLayer *addScaleNd(ITensor &input, ScaleMode mode, Weights shift, Weights scale, Weights power, int32_t axis)
      FERRULE_ADD(IScaleLayer, kSCALE, {&input},
                  {{"mode", mode}, {"shift", shift}, {"scale", scale}, {"power", power}, {"channel_axis", axis}})
  IIdentityLayer *addIdentity(ITensor &input) FERRULE_ADD(IIdentityLayer, kIDENTITY, {&input}, {})
  ICastLayer *addCast(ITensor &input, DataType type) FERRULE_ADD(ICastLayer, kCAST, {&input}, {{"to_type", type}})
  IAssertionLayer *addAssertion(ITensor &condition, char const *message)
      FERRULE_ADD(IAssertionLayer, kASSERTION, {&condition}, {{"message", message}})

  IQuantizeLayer *addQuantize(ITensor &input, ITensor &scale)
      FERRULE_ADD(IQuantizeLayer, kQUANTIZE, {&input, &scale}, {})
  IQuantizeLayer *addQuantize(ITensor &input, ITensor &scale, DataType type)
      FERRULE_ADD(IQuantizeLayer, kQUANTIZE, {&input, &scale}, {{"to_type", type}})
  IDequantizeLayer *addDequantize(ITensor &input, ITensor &scale)
      FERRULE_ADD(IDequantizeLayer, kDEQUANTIZE, {&input, &scale}, {})
  IDequantizeLayer *addDequantize(ITensor &input, ITensor &scale, DataType type)
      FERRULE_ADD(IDequantizeLayer, kDEQUANTIZE, {&input, &scale}, {{"to_type", type}})
  IDynamicQuantizeLayer *addDynamicQuantize(ITensor &input, int32_t axis, int32_t block, DataType type, DataType scales)
      FERRULE_ADD(IDynamicQuantizeLayer, kDYNAMIC_QUANTIZE, {&input},
                  {{"axis", axis}, {"block_size", block}, {"to_type", type}, {"scale_type", scales}})
  IDynamicQuantizeLayer *addDynamicQuantizeV2(ITensor &input, Dims const &block, DataType type, DataType scales)
      FERRULE_ADD(IDynamicQuantizeLayer, kDYNAMIC_QUANTIZE, {&input},
                  {{"block_shape", block}, {"to_type", type}, {"scale_type", scales}})

  IConstantLayer *addConstant(Dims const &dimensions, Weights weights)
      FERRULE_ADD(IConstantLayer, kCONSTANT, {}, {{"shape", dimensions}, {"weights", weights}})
  IShapeLayer *addShape(ITensor &input) FERRULE_ADD(IShapeLayer, kSHAPE, {&input}, {})
  IFillLayer *addFill(Dims const &dimensions, FillOperation op)
      FERRULE_ADD(IFillLayer, kFILL, {}, {{"shape", dimensions}, {"operation", op}})
  IFillLayer *addFill(Dims const &dimensions, FillOperation op, DataType type)
      FERRULE_ADD(IFillLayer, kFILL, {}, {{"shape", dimensions}, {"operation", op}, {"to_type", type}})
  IOneHotLayer *addOneHot(ITensor &indices, ITensor &values, ITensor &depth, int32_t axis)
      FERRULE_ADD(IOneHotLayer, kONE_HOT, {&indices, &values, &depth}, {{"axis", axis}})
  IShuffleLayer *addShuffle(ITensor &input) FERRULE_ADD(IShuffleLayer, kSHUFFLE, {&input}, {})
  ISqueezeLayer *addSqueeze(ITensor &input, ITensor &axes) FERRULE_ADD(ISqueezeLayer, kSQUEEZE, {&input, &axes}, {})
  IUnsqueezeLayer *addUnsqueeze(ITensor &input, ITensor &axes)
      FERRULE_ADD(IUnsqueezeLayer, kUNSQUEEZE, {&input, &axes}, {})
  ISliceLayer *addSlice(ITensor &input, Dims const &start, Dims const &size, Dims const &stride)
      FERRULE_ADD(ISliceLayer, kSLICE, {&input}, {{"start", start}, {"shape", size}, {"stride", stride}})
  IConcatenationLayer *addConcatenation(ITensor *const *inputs, int32_t count)
      FERRULE_ADD(IConcatenationLayer, kCONCATENATION, inputs, count, {})
  IReverseSequenceLayer *addReverseSequence(ITensor &input, ITensor &lengths)
      FERRULE_ADD(IReverseSequenceLayer, kREVERSE_SEQUENCE, {&input, &lengths}, {})
  IGatherLayer *addGather(ITensor &data, ITensor &indices, int32_t axis)
      FERRULE_ADD(IGatherLayer, kGATHER, {&data, &indices}, {{"axis", axis}})
  IGatherLayer *addGatherV2(ITensor &data, ITensor &indices, GatherMode mode)
      FERRULE_ADD(IGatherLayer, kGATHER, {&data, &indices}, {{"mode", mode}})
  IScatterLayer *addScatter(ITensor &data, ITensor &indices, ITensor &updates, ScatterMode mode)
      FERRULE_ADD(IScatterLayer, kSCATTER, {&data, &indices, &updates}, {{"mode", mode}})
  INonZeroLayer *addNonZero(ITensor &input, DataType type = DataType::kINT32)
      FERRULE_ADD(INonZeroLayer, kNON_ZERO, {&input}, {{"indices_type", type}})

  IReduceLayer *addReduce(ITensor &input, ReduceOperation op, uint32_t axes, bool keep)
      FERRULE_ADD(IReduceLayer, kREDUCE, {&input}, {{"op", op}, {"axes", axes}, {"keep_dims", keep}})
  ISoftMaxLayer *addSoftMax(ITensor &input) FERRULE_ADD(ISoftMaxLayer, kSOFTMAX, {&input}, {})
  IRaggedSoftMaxLayer *addRaggedSoftMax(ITensor &input, ITensor &lengths)
      FERRULE_ADD(IRaggedSoftMaxLayer, kRAGGED_SOFTMAX, {&input, &lengths}, {})
  ICumulativeLayer *addCumulative(ITensor &input, ITensor &axis, CumulativeOperation op, bool exclusive, bool reverse)
      FERRULE_ADD(ICumulativeLayer, kCUMULATIVE, {&input, &axis},
                  {{"op", op}, {"exclusive", exclusive}, {"reverse", reverse}})
  INormalizationLayer *addNormalization(ITensor &input, ITensor &scale, ITensor &bias, uint32_t axes)
      FERRULE_ADD(INormalizationLayer, kNORMALIZATION, {&input, &scale, &bias}, {{"axes", axes}})
  INormalizationLayer *addNormalizationV2(ITensor &input, ITensor &scale, ITensor &bias, uint32_t axes)
      FERRULE_ADD(INormalizationLayer, kNORMALIZATION, {&input, &scale, &bias}, {{"axes", axes}, {"is_v2", true}})
  ITopKLayer *addTopK(ITensor &input, TopKOperation op, int32_t k, uint32_t axes, DataType type = DataType::kINT32)
      FERRULE_ADD(ITopKLayer, kTOPK, {&input}, {{"op", op}, {"k", k}, {"axes", axes}, {"indices_type", type}})
  INMSLayer *addNMS(ITensor &boxes, ITensor &scores, ITensor &mostPerClass, DataType type = DataType::kINT32)
      FERRULE_ADD(INMSLayer, kNMS, {&boxes, &scores, &mostPerClass}, {{"indices_type", type}})

  IMatrixMultiplyLayer *addMatrixMultiply(ITensor &left, MatrixOperation op0, ITensor &right, MatrixOperation op1)
      FERRULE_ADD(IMatrixMultiplyLayer, kMATRIX_MULTIPLY, {&left, &right}, {{"op0", op0}, {"op1", op1}})
  IEinsumLayer *addEinsum(ITensor *const *inputs, int32_t count, char const *equation)
      FERRULE_ADD(IEinsumLayer, kEINSUM, inputs, count, {{"equation", equation}})
  IAttention *addAttention(ITensor &query, ITensor &key, ITensor &value, AttentionNormalizationOp op, bool causal)
      FERRULE_ADD(IAttention, kATTENTION_OUTPUT, {&query, &key, &value}, {{"norm_op", op}, {"causal_kind", causal}})
  IAttention *addAttentionV2(ITensor &query, ITensor &key, ITensor &value, AttentionNormalizationOp op, CausalMaskKind kind)
      FERRULE_ADD(IAttention, kATTENTION_OUTPUT, {&query, &key, &value}, {{"norm_op", op}, {"causal_kind", kind}})
  IRotaryEmbeddingLayer *addRotaryEmbedding(ITensor &input, ITensor &cos, ITensor &sin, bool interleaved, int32_t width)
      FERRULE_ADD(IRotaryEmbeddingLayer, kROTARY_EMBEDDING, {&input, &cos, &sin},
                  {{"interleaved", interleaved}, {"rotary_embedding_dim", width}})
  IKVCacheUpdateLayer *addKVCacheUpdate(ITensor &cache, ITensor &update, ITensor &indices, KVCacheMode mode)
      FERRULE_ADD(IKVCacheUpdateLayer, kKVCACHE_UPDATE, {&cache, &update, &indices}, {{"cache_mode", mode}})
  IMoELayer *addMoE(ITensor &states, ITensor &experts, ITensor &scores)
      FERRULE_ADD(IMoELayer, kMOE, {&states, &experts, &scores}, {})
  IRNNv2Layer *addRNNv2(ITensor &input, int32_t layers, int32_t width, int32_t length, RNNOperation op)
      FERRULE_ADD(IRNNv2Layer, kRNN_V2, {&input},
                  {{"num_layers", layers}, {"hidden_size", width}, {"max_seq_length", length}, {"op", op}})
  // Refused, as an engine runs on one GPU.
  IDistCollectiveLayer *addDistCollective(ITensor &input, CollectiveOperation, ReduceOperation, int64_t, int64_t *, int64_t)
      FERRULE_ADD(IDistCollectiveLayer, kDIST_COLLECTIVE, {&input}, {})
      // clang-format on

      virtual ILoop *addLoop() noexcept = 0;
  virtual IIfConditional *addIfConditional() noexcept = 0;
  // The network takes a clone of the plugin.
  virtual IPluginV2Layer *addPluginV2(ITensor *const *inputs, int32_t count, IPluginV2 &plugin) noexcept = 0;
  virtual IPluginV3Layer *addPluginV3(ITensor *const *inputs, int32_t count, ITensor *const *shapeInputs,
                                      int32_t shapeCount, IPluginV3 &plugin) noexcept = 0;

  // TensorRT 8's calls for two axes.
  IConvolutionLayer *addConvolution(ITensor &input, int32_t maps, DimsHW window, Weights kernel,
                                    Weights bias) noexcept {
    return addConvolutionNd(input, maps, window, kernel, bias);
  }
  IDeconvolutionLayer *addDeconvolution(ITensor &input, int32_t maps, DimsHW window, Weights kernel,
                                        Weights bias) noexcept {
    return addDeconvolutionNd(input, maps, window, kernel, bias);
  }
  IPoolingLayer *addPooling(ITensor &input, PoolingType type, DimsHW window) noexcept {
    return addPoolingNd(input, type, window);
  }
  IPaddingLayer *addPadding(ITensor &input, DimsHW before, DimsHW after) noexcept {
    return addPaddingNd(input, before, after);
  }

  // These are not supported. Mark the tensor as an ordinary output instead.
  bool markOutputForShapes(ITensor &) noexcept { return refuse("markOutputForShapes"); }
  bool markDebug(ITensor &) noexcept { return refuse("markDebug"); }
  bool markUnfusedTensorsAsDebugTensors() noexcept { return refuse("markUnfusedTensorsAsDebugTensors"); }
  bool unmarkOutputForShapes(ITensor &) noexcept { return false; }
  bool unmarkDebug(ITensor &) noexcept { return true; }
  bool unmarkUnfusedTensorsAsDebugTensors() noexcept { return true; }
  bool isDebugTensor(ITensor const &) const noexcept { return false; }

protected:
  virtual ILayer *addLayer(LayerType type, ITensor *const *inputs, int32_t count,
                           ferrule_impl::Givens attributes) noexcept = 0;
  ILayer *addLayer(LayerType type, ferrule_impl::Tensors inputs, ferrule_impl::Givens attributes) noexcept {
    return addLayer(type, inputs.begin(), static_cast<int32_t>(inputs.size()), attributes);
  }
};

#undef FERRULE_ADD

// ---- What programs implement ----

// Each batch is copied to the host, and kept until the build ends. The cache is in TensorRT's format.
class IInt8Calibrator : public IVersionedInterface {
public:
  FERRULE_INTERFACE("IInt8Calibrator", 1)
  virtual int32_t getBatchSize() const = 0;
  virtual bool getBatch(void *bindings[], char const *names[], int32_t count) = 0;
  virtual void const *readCalibrationCache(std::size_t &length) = 0;
  virtual void writeCalibrationCache(void const *cache, std::size_t length) = 0;
  virtual CalibrationAlgoType getAlgorithm() = 0;
};

class IInt8EntropyCalibrator : public IInt8Calibrator {
public:
  CalibrationAlgoType getAlgorithm() override { return CalibrationAlgoType::kENTROPY_CALIBRATION; }
};

class IInt8EntropyCalibrator2 : public IInt8Calibrator {
public:
  CalibrationAlgoType getAlgorithm() override { return CalibrationAlgoType::kENTROPY_CALIBRATION_2; }
};

class IInt8MinMaxCalibrator : public IInt8Calibrator {
public:
  CalibrationAlgoType getAlgorithm() override { return CalibrationAlgoType::kMINMAX_CALIBRATION; }
};

// It calibrates by Ferrule's own percentile, and the log says so.
class IInt8LegacyCalibrator : public IInt8Calibrator {
public:
  CalibrationAlgoType getAlgorithm() override { return CalibrationAlgoType::kLEGACY_CALIBRATION; }
  virtual double getQuantile() const = 0;
  virtual double getRegressionCutoff() const = 0;
  virtual void const *readHistogramCache(std::size_t &length) = 0;
  virtual void writeHistogramCache(void const *cache, std::size_t length) = 0;
};

class IProgressMonitor : public IVersionedInterface {
public:
  FERRULE_INTERFACE("IProgressMonitor", 1)
  virtual void phaseStart(char const *phase, char const *parentPhase, int32_t steps) = 0;
  virtual bool stepComplete(char const *phase, int32_t step) = 0; // false cancels the build
  virtual void phaseFinish(char const *phase) = 0;
};

// Algorithm selectors are not supported, and a build with one is refused. These are here so that programs compile.
class IAlgorithmIOInfo : public INoCopy {
public:
  virtual TensorFormat getTensorFormat() const noexcept = 0;
  virtual DataType getDataType() const noexcept = 0;
  virtual Dims getStrides() const noexcept = 0;
  virtual int64_t getVectorizedDim() const noexcept = 0;
  virtual int64_t getComponentsPerElement() const noexcept = 0;
};

class IAlgorithmVariant : public INoCopy {
public:
  virtual int64_t getImplementation() const noexcept = 0;
  virtual int64_t getTactic() const noexcept = 0;
};

class IAlgorithmContext : public INoCopy {
public:
  virtual char const *getName() const noexcept = 0;
  virtual Dims getDimensions(int32_t index, OptProfileSelector select) const noexcept = 0;
  virtual int32_t getNbInputs() const noexcept = 0;
  virtual int32_t getNbOutputs() const noexcept = 0;
};

class IAlgorithm : public INoCopy {
public:
  virtual IAlgorithmVariant const &getAlgorithmVariant() const noexcept = 0;
  virtual IAlgorithmIOInfo const &getAlgorithmIOInfo(int32_t index) const noexcept = 0;
  virtual IAlgorithmIOInfo const *getAlgorithmIOInfoByIndex(int32_t index) const noexcept = 0;
  virtual float getTimingMSec() const noexcept = 0;
  virtual std::size_t getWorkspaceSize() const noexcept = 0;
};

class IAlgorithmSelector : public IVersionedInterface {
public:
  FERRULE_INTERFACE("IAlgorithmSelector", 1)
  virtual int32_t selectAlgorithms(IAlgorithmContext const &context, IAlgorithm const *const *choices, int32_t count,
                                   int32_t *selection) = 0;
  virtual void reportAlgorithms(IAlgorithmContext const *const *contexts, IAlgorithm const *const *choices,
                                int32_t count) = 0;
};

// ---- Settings ----

struct TimingCacheKey {
  uint8_t data[16];
};

struct TimingCacheValue {
  uint64_t tacticHash;
  float timingMSec;
  static constexpr uint64_t kINVALID_TACTIC_HASH = UINT64_MAX;
};

// It holds Ferrule's timings. One that TensorRT wrote counts as empty.
class ITimingCache : public ferrule_impl::Object {
public:
  virtual IHostMemory *serialize() const noexcept = 0;
  virtual bool combine(ITimingCache const &other, bool ignoreMismatch) noexcept = 0;
  virtual bool reset() noexcept = 0;
  // It cannot be edited.
  int64_t queryKeys(TimingCacheKey *, int64_t) const noexcept { return refuse("queryKeys") ? 0 : -1; }
  TimingCacheValue query(TimingCacheKey const &) const noexcept { return {UINT64_MAX, refuse("query") ? 0.F : -1.F}; }
  bool update(TimingCacheKey const &, TimingCacheValue const &) noexcept { return refuse("update"); }
};

class IBuilderConfig : public ferrule_impl::Object {
public:
  virtual void reset() noexcept = 0;
  FERRULE_FLAGS(void, BuilderFlag, , 1U << static_cast<int>(BuilderFlag::kTF32))
  FERRULE_REMEMBER(void, int32_t, BuilderOptimizationLevel, 3)
  FERRULE_REMEMBER(void, HardwareCompatibilityLevel, HardwareCompatibilityLevel, 0)
  FERRULE_REMEMBER(void, IInt8Calibrator *, Int8Calibrator, nullptr)
  FERRULE_REMEMBER(void, IProgressMonitor *, ProgressMonitor, nullptr)

  // An invalid profile is reported, and the build is then refused.
  virtual int32_t addOptimizationProfile(IOptimizationProfile const *profile) noexcept = 0;
  virtual int32_t getNbOptimizationProfiles() const noexcept = 0;
  virtual bool setCalibrationProfile(IOptimizationProfile const *profile) noexcept = 0;
  virtual IOptimizationProfile const *getCalibrationProfile() const noexcept = 0;

  virtual ITimingCache *createTimingCache(void const *bytes, std::size_t size) const noexcept = 0;
  virtual bool setTimingCache(ITimingCache const &cache, bool ignoreMismatch) noexcept = 0;
  virtual ITimingCache const *getTimingCache() const noexcept = 0;

  // The libraries are loaded for the build, but not stored in the engine.
  virtual void setPluginsToSerialize(char const *const *paths, int32_t count) noexcept = 0;
  virtual char const *getPluginToSerialize(int32_t index) const noexcept = 0;
  virtual int32_t getNbPluginsToSerialize() const noexcept = 0;

  // A build is refused unless these have their first values, or kGPU_FALLBACK stands in for the DLA.
  FERRULE_REMEMBER(void, EngineCapability, EngineCapability, 0)
  FERRULE_REMEMBER(void, RuntimePlatform, RuntimePlatform, 0)
  FERRULE_REMEMBER(void, IAlgorithmSelector *, AlgorithmSelector, nullptr)
  FERRULE_REMEMBER(void, DeviceType, DefaultDeviceType, 0)
  virtual void setDeviceType(ILayer const *layer, DeviceType type) noexcept = 0;
  virtual void resetDeviceType(ILayer const *layer) noexcept = 0;
  virtual bool isDeviceTypeSet(ILayer const *layer) const noexcept = 0;
  virtual DeviceType getDeviceType(ILayer const *layer) const noexcept = 0;
  bool canRunOnDLA(ILayer const *) const noexcept { return false; }
  bool setRemoteAutoTuningConfig(char const *) noexcept { return refuse("setRemoteAutoTuningConfig"); }
  bool setBuildRoute(char const *) noexcept { return refuse("setBuildRoute"); }
  char const *getRemoteAutoTuningConfig() const noexcept { return ""; }
  char const *getBuildRoute() const noexcept { return ""; }
  char const *getAllBuildRoutes() const noexcept { return ""; }

  // These cannot change a result, and have no effect.
  FERRULE_FLAGS(void, QuantizationFlag, Quantization, 0)
  FERRULE_REMEMBER(void, int32_t, AvgTimingIterations, 1)
  FERRULE_REMEMBER(void, int32_t, MinTimingIterations, 1)
  FERRULE_REMEMBER(void, int32_t, DLACore, -1)
  FERRULE_REMEMBER(bool, int32_t, MaxAuxStreams, -1)
  FERRULE_REMEMBER(void, int32_t, MaxNbTactics, -1)
  FERRULE_REMEMBER(bool, int64_t, L2LimitForTiling, -1)
  FERRULE_REMEMBER(bool, TilingOptimizationLevel, TilingOptimizationLevel, 0)
  FERRULE_REMEMBER(void, cudaStream_t, ProfileStream, nullptr)
  FERRULE_REMEMBER(void, ProfilingVerbosity, ProfilingVerbosity, 0)
  FERRULE_REMEMBER(bool, TacticSources, TacticSources, 0)
  void setMemoryPoolLimit(MemoryPoolType pool, std::size_t size) noexcept {
    indexed("Pool", pool) = static_cast<int64_t>(size);
  }
  std::size_t getMemoryPoolLimit(MemoryPoolType pool) const noexcept {
    return static_cast<std::size_t>(indexed("Pool", pool));
  }
  void setMaxWorkspaceSize(std::size_t size) noexcept { setMemoryPoolLimit(MemoryPoolType::kWORKSPACE, size); }
  std::size_t getMaxWorkspaceSize() const noexcept { return getMemoryPoolLimit(MemoryPoolType::kWORKSPACE); }
  void setPreviewFeature(PreviewFeature feature, bool on) noexcept { indexed("Preview", feature) = on; }
  bool getPreviewFeature(PreviewFeature feature) const noexcept { return indexed("Preview", feature); }

private:
  template <typename Enumeration> int64_t &indexed(char const *stem, Enumeration index) const noexcept {
    return number(ferrule_impl::Key(stem, static_cast<int32_t>(index)));
  }
};

// ---- The builder ----

class IBuilder : public ferrule_impl::Object {
public:
  // Without kEXPLICIT_BATCH, the batch is implicit under TensorRT 8's headers. Under later ones it is implicit only if
  // the program shows that: it sets a maximum batch size, or it convolves a tensor that has no batch axis.
  virtual INetworkDefinition *createNetworkV2(NetworkDefinitionCreationFlags flags) noexcept = 0;
  virtual IBuilderConfig *createBuilderConfig() noexcept = 0;
  virtual IOptimizationProfile *createOptimizationProfile() noexcept = 0; // which the builder owns
  virtual void setMaxBatchSize(int32_t size) noexcept = 0;
  virtual int32_t getMaxBatchSize() const noexcept = 0;
  void reset() noexcept { setMaxBatchSize(0); }

  virtual bool isNetworkSupported(INetworkDefinition const &network, IBuilderConfig const &config) const noexcept = 0;
  virtual ICudaEngine *buildEngineWithConfig(INetworkDefinition &network, IBuilderConfig &config) noexcept = 0;
  virtual IHostMemory *buildSerializedNetwork(INetworkDefinition &network, IBuilderConfig &config) noexcept = 0;
  virtual bool buildSerializedNetworkToStream(INetworkDefinition &network, IBuilderConfig &config,
                                              IStreamWriter &writer) noexcept = 0;
  IHostMemory *buildSerializedNetwork(INetworkDefinition &, IBuilderConfig &, IHostMemory *&kernelText) noexcept {
    refuse("buildSerializedNetwork with the kernels' text");
    return kernelText = nullptr;
  }

  IPluginRegistry &getPluginRegistry() noexcept { return *nvinfer1::getPluginRegistry(); }
  bool platformHasTf32() const noexcept { return true; }
  bool platformHasFastFp16() const noexcept { return true; }
  bool platformHasFastInt8() const noexcept { return true; }
  int32_t getNbDLACores() const noexcept { return 0; }
  int32_t getMaxDLABatchSize() const noexcept { return 0; }
  FERRULE_REMEMBER(void, IGpuAllocator *, GpuAllocator, nullptr) // as IRuntime's
  FERRULE_REMEMBER(bool, int32_t, MaxThreads, 1)                 // it has no effect
};

IBuilder *createInferBuilder(ILogger &logger) noexcept;
inline IPluginRegistry *getBuilderPluginRegistry(EngineCapability) noexcept { return getPluginRegistry(); }
inline bool setInternalLibraryPath(AsciiChar const *) noexcept { return true; }

} // namespace nvinfer1
#pragma GCC visibility pop

#endif
