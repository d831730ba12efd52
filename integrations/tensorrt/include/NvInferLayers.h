// Tensors and layers. Each is a handle on a part of a network in Ferrule's C API, and each getter or setter is one of
// that part's attributes. A setter that fails reports why, and the network then refuses to be built.
//
// A layer that came from ONNX has the nearest type, but only the calls of ILayer.
#ifndef NV_INFER_LAYERS_H
#define NV_INFER_LAYERS_H

#include <initializer_list>
#include <type_traits>

#include "NvInferLegacyDims.h"
#include "NvInferRuntime.h"

// A setter and a getter for an attribute. `read` is the method of Part that gets it.
#define FERRULE_ATTRIBUTE(Result, Type, Name, key, read)                                                               \
  Result set##Name(Type value) noexcept { return static_cast<Result>(put({key, value})); }                             \
  Type get##Name() const noexcept { return static_cast<Type>(read(key)); }
#define FERRULE_NUMBER(Type, Name, key) FERRULE_ATTRIBUTE(void, Type, Name, key, integer)
#define FERRULE_CHECKED(Type, Name, key) FERRULE_ATTRIBUTE(bool, Type, Name, key, integer)
#define FERRULE_REAL(Name, key) FERRULE_ATTRIBUTE(void, float, Name, key, real)
#define FERRULE_DIMS(Name, key) FERRULE_ATTRIBUTE(void, Dims, Name, key, dims)
#define FERRULE_PLANE(Name, key) FERRULE_ATTRIBUTE(void, DimsHW, Name, key, plane)
#define FERRULE_WEIGHTS_OF(Name, key) FERRULE_ATTRIBUTE(void, Weights, Name, key, weights)
#define FERRULE_TYPE(Result, Name, key) FERRULE_ATTRIBUTE(Result, DataType, Name, key, dataType)

#pragma GCC visibility push(default)
namespace nvinfer1 {

// clang-format off
enum class LayerType : int32_t {
  kCONVOLUTION, kCAST, kACTIVATION, kPOOLING, kLRN, kSCALE, kSOFTMAX, kDECONVOLUTION, kCONCATENATION, kELEMENTWISE,
  kPLUGIN, kUNARY, kPADDING, kSHUFFLE, kREDUCE, kTOPK, kGATHER, kMATRIX_MULTIPLY, kRAGGED_SOFTMAX, kCONSTANT,
  kIDENTITY, kPLUGIN_V2, kSLICE, kSHAPE, kPARAMETRIC_RELU, kRESIZE, kTRIP_LIMIT, kRECURRENCE, kITERATOR, kLOOP_OUTPUT,
  kSELECT, kFILL, kQUANTIZE, kDEQUANTIZE, kCONDITION, kCONDITIONAL_INPUT, kCONDITIONAL_OUTPUT, kSCATTER, kEINSUM,
  kASSERTION, kONE_HOT, kNON_ZERO, kGRID_SAMPLE, kNMS, kREVERSE_SEQUENCE, kNORMALIZATION, kPLUGIN_V3, kSQUEEZE,
  kUNSQUEEZE, kCUMULATIVE, kDYNAMIC_QUANTIZE, kATTENTION_INPUT, kATTENTION_OUTPUT, kROTARY_EMBEDDING, kKVCACHE_UPDATE,
  kMOE, kDIST_COLLECTIVE, kFULLY_CONNECTED, kRNN_V2
};
enum class ActivationType : int32_t {
  kRELU, kSIGMOID, kTANH, kLEAKY_RELU, kELU, kSELU, kSOFTSIGN, kSOFTPLUS, kCLIP, kHARD_SIGMOID, kSCALED_TANH,
  kTHRESHOLDED_RELU, kGELU_ERF, kGELU_TANH
};
enum class ElementWiseOperation : int32_t {
  kSUM, kPROD, kMAX, kMIN, kSUB, kDIV, kPOW, kFLOOR_DIV, kAND, kOR, kXOR, kEQUAL, kGREATER, kLESS
};
enum class UnaryOperation : int32_t {
  kEXP, kLOG, kSQRT, kRECIP, kABS, kNEG, kSIN, kCOS, kTAN, kSINH, kCOSH, kASIN, kACOS, kATAN, kASINH, kACOSH, kATANH,
  kCEIL, kFLOOR, kERF, kNOT, kSIGN, kROUND, kISINF, kISNAN
};
enum class PaddingMode : int32_t {
  kEXPLICIT_ROUND_DOWN, kEXPLICIT_ROUND_UP, kSAME_UPPER, kSAME_LOWER, kCAFFE_ROUND_DOWN, kCAFFE_ROUND_UP
};
enum class CollectiveOperation : int32_t {
  kALL_REDUCE, kALL_GATHER, kBROADCAST, kREDUCE, kREDUCE_SCATTER, kALL_TO_ALL, kGATHER, kSCATTER
};
// clang-format on
enum class AttentionIOForm : int32_t { kPADDED_BHND, kPACKED_NHD };
enum class AttentionNormalizationOp : int32_t { kNONE, kSOFTMAX };
enum class BoundingBoxFormat : int32_t { kCORNER_PAIRS, kCENTER_SIZES };
enum class CausalMaskKind : int32_t { kNONE, kUPPER_LEFT, kLOWER_RIGHT };
enum class CumulativeOperation : int32_t { kSUM };
enum class FillOperation : int32_t { kLINSPACE, kRANDOM_UNIFORM, kRANDOM_NORMAL };
enum class GatherMode : int32_t { kDEFAULT, kELEMENT, kND };
enum class InterpolationMode : int32_t { kNEAREST, kLINEAR, kCUBIC };
enum class KVCacheMode : int32_t { kLINEAR };
enum class LoopOutput : int32_t { kLAST_VALUE, kCONCATENATE, kREVERSE };
enum class MatrixOperation : int32_t { kNONE, kTRANSPOSE, kVECTOR };
enum class MoEActType : int32_t { kNONE, kSILU };
enum class PoolingType : int32_t { kMAX, kAVERAGE, kMAX_AVERAGE_BLEND };
enum class ReduceOperation : int32_t { kSUM, kPROD, kMAX, kMIN, kAVG, kNONE };
enum class ResizeCoordinateTransformation : int32_t { kALIGN_CORNERS, kASYMMETRIC, kHALF_PIXEL };
enum class ResizeRoundMode : int32_t { kHALF_UP, kHALF_DOWN, kFLOOR, kCEIL };
enum class ResizeSelector : int32_t { kFORMULA, kUPPER };
enum class RNNDirection : int32_t { kUNIDIRECTION, kBIDIRECTION };
enum class RNNGateType : int32_t { kINPUT, kOUTPUT, kFORGET, kUPDATE, kRESET, kCELL, kHIDDEN };
enum class RNNInputMode : int32_t { kLINEAR, kSKIP };
enum class RNNOperation : int32_t { kRELU, kTANH, kLSTM, kGRU };
enum class SampleMode : int32_t { kSTRICT_BOUNDS, kWRAP, kCLAMP, kFILL, kREFLECT, kDEFAULT = kSTRICT_BOUNDS };
enum class ScaleMode : int32_t { kUNIFORM, kCHANNEL, kELEMENTWISE };
enum class ScatterMode : int32_t { kELEMENT, kND };
enum class TopKOperation : int32_t { kMAX, kMIN };
enum class TripLimit : int32_t { kCOUNT, kWHILE };
using ResizeMode = InterpolationMode;
using SliceMode = SampleMode;
FERRULE_COUNT(LayerType, kRNN_V2)
FERRULE_COUNT(ActivationType, kGELU_TANH)
FERRULE_COUNT(ElementWiseOperation, kLESS)
FERRULE_COUNT(UnaryOperation, kISNAN)
FERRULE_COUNT(PaddingMode, kCAFFE_ROUND_UP)
FERRULE_COUNT(PoolingType, kMAX_AVERAGE_BLEND)
FERRULE_COUNT(ReduceOperation, kNONE)
FERRULE_COUNT(InterpolationMode, kCUBIC)
FERRULE_COUNT(SampleMode, kREFLECT)
FERRULE_COUNT(ScaleMode, kELEMENTWISE)

struct Permutation {
  int32_t order[Dims::MAX_DIMS];
};

namespace ferrule_impl {

class Network;

// An attribute's name with a value. It points at what is not a number, and so lasts for one call.
struct Given {
  enum Sort { kUnset, kInteger, kReal, kText, kDims, kOrder, kReals, kWeights, kType };
  char const *name;
  Sort sort;
  int64_t integer = 0;
  double real = 0;
  void const *address = nullptr;

  template <typename T, typename std::enable_if<std::is_integral<T>::value || std::is_enum<T>::value, int>::type = 0>
  Given(char const *key, T value) : name(key), sort(kInteger), integer(static_cast<int64_t>(value)) {}
  explicit Given(char const *key) : name(key), sort(kUnset) {}
  Given(char const *key, DataType value) : name(key), sort(kType), integer(static_cast<int64_t>(value)) {}
  Given(char const *key, double value) : name(key), sort(kReal), real(value) {}
  Given(char const *key, char const *value) : name(key), sort(kText), address(value) {}
  Given(char const *key, Dims const &value) : name(key), sort(kDims), address(&value) {}
  Given(char const *key, Permutation const &value) : name(key), sort(kOrder), address(&value) {}
  Given(char const *key, Weights const &value) : name(key), sort(kWeights), address(&value) {}
  Given(char const *key, float const *values, int32_t count)
      : name(key), sort(kReals), integer(count), address(values) {}
};

// The name of an attribute that has an index, as "output_type.0" does.
struct Key {
  char text[64];
  Key(char const *stem, int32_t index) noexcept;
  Key(char const *stem, int32_t layer, RNNGateType gate, bool isW) noexcept;
  operator char const *() const noexcept { return text; }
};

class Part : public INoCopy {
public:
  FERRULE_ATTRIBUTE(void, char const *, Name, "name", text)

protected:
  friend class Network;
  bool put(Given const &given) noexcept;
  bool has(char const *name) const noexcept;
  int64_t integer(char const *name) const noexcept;
  double real(char const *name, int32_t index = 0) const noexcept;
  int32_t count(char const *name) const noexcept;
  char const *text(char const *name) const noexcept;
  Dims dims(char const *name) const noexcept;
  Permutation order(char const *name) const noexcept;
  Weights weights(char const *name) const noexcept;
  DataType dataType(char const *name) const noexcept;
  DimsHW plane(char const *name) const noexcept { return DimsHW(dims(name).d[0], dims(name).d[1]); }
  bool refuse(char const *call) noexcept;

  Network *mNetwork = nullptr;
  void *mLayer = nullptr, *mValue = nullptr; // the C API's handle is one of these
};

} // namespace ferrule_impl

class ITensor : public ferrule_impl::Part {
public:
  FERRULE_TYPE(void, Type, "type")
  FERRULE_NUMBER(TensorFormats, AllowedFormats, "formats")
  Dims getDimensions() const noexcept { return dims("shape"); }
  void setDimensions(Dims const &dimensions) noexcept;
  void setDimensionName(int32_t axis, char const *name) noexcept;
  char const *getDimensionName(int32_t axis) const noexcept;
  bool isNetworkInput() const noexcept { return integer("is_input"); }
  bool isNetworkOutput() const noexcept { return integer("is_output"); }

  bool setDynamicRange(float min, float max) noexcept {
    float const ends[] = {min, max};
    return put({"range", ends, 2});
  }
  void resetDynamicRange() noexcept { put(ferrule_impl::Given("range")); }
  bool dynamicRangeIsSet() const noexcept { return has("range"); }
  float getDynamicRangeMin() const noexcept { return static_cast<float>(real("range", 0)); }
  float getDynamicRangeMax() const noexcept { return static_cast<float>(real("range", 1)); }

  // An engine takes such an input from host memory only if its profiles give the values. Ask the engine where it lies.
  bool isShapeTensor() const noexcept { return integer("is_shape_tensor"); }
  bool isExecutionTensor() const noexcept { return true; }
  TensorLocation getLocation() const noexcept { return TensorLocation::kDEVICE; }
  void setLocation(TensorLocation location) noexcept;
  bool getBroadcastAcrossBatch() const noexcept { return false; }
  void setBroadcastAcrossBatch(bool on) noexcept { static_cast<void>(on && refuse("setBroadcastAcrossBatch")); }
};

class ILayer : public ferrule_impl::Part {
public:
  LayerType getType() const noexcept { return mType; }
  int32_t getNbInputs() const noexcept;
  int32_t getNbOutputs() const noexcept;
  ITensor *getInput(int32_t index) const noexcept;
  ITensor *getOutput(int32_t index) const noexcept;
  void setInput(int32_t index, ITensor &tensor) noexcept;
  FERRULE_ATTRIBUTE(void, char const *, Metadata, "metadata", text)

  FERRULE_TYPE(void, Precision, "precision")
  bool precisionIsSet() const noexcept { return has("precision"); }
  void resetPrecision() noexcept { put(ferrule_impl::Given("precision")); }
  void setOutputType(int32_t index, DataType type) noexcept { put({outputType(index), type}); }
  void resetOutputType(int32_t index) noexcept { put(ferrule_impl::Given(outputType(index))); }
  bool outputTypeIsSet(int32_t index) const noexcept { return has(outputType(index)); }
  DataType getOutputType(int32_t index) const noexcept {
    return outputTypeIsSet(index) || !getOutput(index) ? dataType(outputType(index)) : getOutput(index)->getType();
  }

  int32_t getNbRanks() const noexcept { return 1; }
  bool setNbRanks(int32_t ranks) noexcept { return ranks == 1 || refuse("setNbRanks"); }

protected:
  friend class ferrule_impl::Network;
  static ferrule_impl::Key outputType(int32_t index) noexcept { return {"output_type.", index}; }
  LayerType mType = LayerType::kPLUGIN;
  void *mCompanion = nullptr; // its plugin, loop, conditional or attention
};

// ---- Windows ----

namespace ferrule_impl {

class WindowLayer : public ILayer {
public:
  FERRULE_DIMS(StrideNd, "stride_nd")
  FERRULE_DIMS(PaddingNd, "padding_nd")
  FERRULE_DIMS(PrePadding, "pre_padding")
  FERRULE_DIMS(PostPadding, "post_padding")
  FERRULE_NUMBER(PaddingMode, PaddingMode, "padding_mode")
  FERRULE_PLANE(Stride, "stride_nd")
  FERRULE_PLANE(Padding, "padding_nd")
};

class FilterLayer : public WindowLayer {
public:
  FERRULE_NUMBER(Extent, NbOutputMaps, "num_output_maps")
  FERRULE_NUMBER(Extent, NbGroups, "num_groups")
  FERRULE_WEIGHTS_OF(KernelWeights, "kernel")
  FERRULE_WEIGHTS_OF(BiasWeights, "bias")
  FERRULE_DIMS(KernelSizeNd, "kernel_size_nd")
  FERRULE_DIMS(DilationNd, "dilation_nd")
  FERRULE_PLANE(KernelSize, "kernel_size_nd")
  FERRULE_PLANE(Dilation, "dilation_nd")
};

} // namespace ferrule_impl

class IConvolutionLayer : public ferrule_impl::FilterLayer {};
class IDeconvolutionLayer : public ferrule_impl::FilterLayer {};

class IFullyConnectedLayer : public ILayer {
public:
  FERRULE_NUMBER(int32_t, NbOutputChannels, "num_output_channels")
  FERRULE_WEIGHTS_OF(KernelWeights, "kernel")
  FERRULE_WEIGHTS_OF(BiasWeights, "bias")
};

class IPoolingLayer : public ferrule_impl::WindowLayer {
public:
  FERRULE_NUMBER(PoolingType, PoolingType, "pooling_type")
  FERRULE_NUMBER(bool, AverageCountExcludesPadding, "average_count_excludes_padding")
  FERRULE_REAL(BlendFactor, "blend_factor")
  FERRULE_DIMS(WindowSizeNd, "window_size_nd")
  FERRULE_PLANE(WindowSize, "window_size_nd")
};

class ILRNLayer : public ILayer {
public:
  FERRULE_NUMBER(ferrule_impl::Extent, WindowSize, "window_size")
  FERRULE_REAL(Alpha, "alpha")
  FERRULE_REAL(Beta, "beta")
  FERRULE_REAL(K, "k")
};

class IPaddingLayer : public ILayer {
public:
  FERRULE_DIMS(PrePaddingNd, "pre_padding_nd")
  FERRULE_DIMS(PostPaddingNd, "post_padding_nd")
  FERRULE_PLANE(PrePadding, "pre_padding_nd")
  FERRULE_PLANE(PostPadding, "post_padding_nd")
};

class IResizeLayer : public ILayer {
public:
  FERRULE_DIMS(OutputDimensions, "shape")
  FERRULE_NUMBER(InterpolationMode, ResizeMode, "resize_mode")
  FERRULE_NUMBER(ResizeCoordinateTransformation, CoordinateTransformation, "coordinate_transformation")
  FERRULE_NUMBER(ResizeSelector, SelectorForSinglePixel, "selector_for_single_pixel")
  FERRULE_NUMBER(ResizeRoundMode, NearestRounding, "nearest_rounding")
  FERRULE_NUMBER(bool, ExcludeOutside, "exclude_outside")
  FERRULE_REAL(CubicCoeff, "cubic_coeff")
  void setScales(float const *scales, int32_t number) noexcept { put({"scales", scales, number}); }
  int32_t getScales(int32_t room, float *scales) const noexcept {
    for (int32_t i = 0; scales && i < room && i < count("scales"); ++i)
      scales[i] = static_cast<float>(real("scales", i));
    return has("scales") ? count("scales") : -1;
  }
  void setAlignCorners(bool align) noexcept {
    put({"coordinate_transformation", align ? "align_corners" : "asymmetric"});
  }
  bool getAlignCorners() const noexcept {
    return getCoordinateTransformation() == ResizeCoordinateTransformation::kALIGN_CORNERS;
  }
};

class IGridSampleLayer : public ILayer {
public:
  FERRULE_NUMBER(InterpolationMode, InterpolationMode, "interpolation_mode")
  FERRULE_NUMBER(bool, AlignCorners, "align_corners")
  FERRULE_CHECKED(SampleMode, SampleMode, "sample_mode")
};

// ---- Elements ----

class IActivationLayer : public ILayer {
public:
  FERRULE_NUMBER(ActivationType, ActivationType, "activation_type")
  FERRULE_REAL(Alpha, "alpha")
  FERRULE_REAL(Beta, "beta")
};

class IUnaryLayer : public ILayer {
public:
  FERRULE_NUMBER(UnaryOperation, Operation, "op")
};

class IElementWiseLayer : public ILayer {
public:
  FERRULE_NUMBER(ElementWiseOperation, Operation, "op")
};

class IScaleLayer : public ILayer {
public:
  FERRULE_NUMBER(ScaleMode, Mode, "mode")
  FERRULE_NUMBER(int32_t, ChannelAxis, "channel_axis")
  FERRULE_WEIGHTS_OF(Shift, "shift")
  FERRULE_WEIGHTS_OF(Scale, "scale")
  FERRULE_WEIGHTS_OF(Power, "power")
};

class ICastLayer : public ILayer {
public:
  FERRULE_TYPE(void, ToType, "to_type")
};

class IAssertionLayer : public ILayer {
public:
  FERRULE_ATTRIBUTE(void, char const *, Message, "message", text)
};

class IIdentityLayer : public ILayer {};
class IParametricReLULayer : public ILayer {};
class ISelectLayer : public ILayer {};

namespace ferrule_impl {

class QuantizationLayer : public ILayer {
public:
  FERRULE_NUMBER(int32_t, Axis, "axis")
  FERRULE_TYPE(void, ToType, "to_type")
  FERRULE_ATTRIBUTE(bool, Dims, BlockShape, "block_shape", dims)
};

} // namespace ferrule_impl

class IQuantizeLayer : public ferrule_impl::QuantizationLayer {};
class IDequantizeLayer : public ferrule_impl::QuantizationLayer {};

class IDynamicQuantizeLayer : public ferrule_impl::QuantizationLayer {
public:
  FERRULE_NUMBER(int32_t, BlockSize, "block_size")
  FERRULE_TYPE(void, ScaleType, "scale_type")
};

// ---- Making and moving ----

class IConstantLayer : public ILayer {
public:
  FERRULE_DIMS(Dimensions, "shape")
  FERRULE_WEIGHTS_OF(Weights, "weights")
};

class IFillLayer : public ILayer {
public:
  FERRULE_DIMS(Dimensions, "shape")
  FERRULE_NUMBER(FillOperation, Operation, "operation")
  FERRULE_TYPE(void, ToType, "to_type")
  void setAlpha(double alpha) noexcept { put({"alpha", alpha}); }
  void setBeta(double beta) noexcept { put({"beta", beta}); }
  void setAlphaInt64(int64_t alpha) noexcept { put({"alpha", alpha}); }
  void setBetaInt64(int64_t beta) noexcept { put({"beta", beta}); }
  double getAlpha() const noexcept { return real("alpha"); }
  double getBeta() const noexcept { return has("beta") ? real("beta") : 1; }
  int64_t getAlphaInt64() const noexcept { return integer("alpha"); }
  int64_t getBetaInt64() const noexcept { return has("beta") ? integer("beta") : 1; }
  bool isAlphaBetaInt64() const noexcept;
};

class IShuffleLayer : public ILayer {
public:
  FERRULE_ATTRIBUTE(void, Permutation, FirstTranspose, "first_transpose", order)
  FERRULE_ATTRIBUTE(void, Permutation, SecondTranspose, "second_transpose", order)
  FERRULE_DIMS(ReshapeDimensions, "reshape_dims")
  FERRULE_NUMBER(bool, ZeroIsPlaceholder, "zero_is_placeholder")
};

class ISliceLayer : public ILayer {
public:
  FERRULE_DIMS(Start, "start")
  FERRULE_DIMS(Size, "shape")
  FERRULE_DIMS(Stride, "stride")
  FERRULE_DIMS(Axes, "axes")
  FERRULE_NUMBER(SampleMode, Mode, "mode")
};

class IConcatenationLayer : public ILayer {
public:
  FERRULE_NUMBER(int32_t, Axis, "axis")
};

class IGatherLayer : public ILayer {
public:
  FERRULE_NUMBER(int32_t, GatherAxis, "axis")
  FERRULE_NUMBER(int32_t, NbElementWiseDims, "num_elementwise_dims")
  FERRULE_NUMBER(GatherMode, Mode, "mode")
};

class IScatterLayer : public ILayer {
public:
  FERRULE_NUMBER(int32_t, Axis, "axis")
  FERRULE_NUMBER(ScatterMode, Mode, "mode")
};

class IOneHotLayer : public ILayer {
public:
  FERRULE_NUMBER(int32_t, Axis, "axis")
};

class INonZeroLayer : public ILayer {
public:
  FERRULE_TYPE(bool, IndicesType, "indices_type")
};

class IReverseSequenceLayer : public ILayer {
public:
  FERRULE_NUMBER(int32_t, BatchAxis, "batch_axis")
  FERRULE_NUMBER(int32_t, SequenceAxis, "sequence_axis")
};

class IShapeLayer : public ILayer {};
class ISqueezeLayer : public ILayer {};
class IUnsqueezeLayer : public ILayer {};

// ---- Reducing and ranking ----

class IReduceLayer : public ILayer {
public:
  FERRULE_NUMBER(ReduceOperation, Operation, "op")
  FERRULE_NUMBER(uint32_t, ReduceAxes, "axes")
  FERRULE_NUMBER(bool, KeepDimensions, "keep_dims")
};

class ISoftMaxLayer : public ILayer {
public:
  FERRULE_NUMBER(uint32_t, Axes, "axes")
};

class IRaggedSoftMaxLayer : public ILayer {};

class ICumulativeLayer : public ILayer {
public:
  FERRULE_CHECKED(CumulativeOperation, Operation, "op")
  FERRULE_NUMBER(bool, Exclusive, "exclusive")
  FERRULE_NUMBER(bool, Reverse, "reverse")
};

class INormalizationLayer : public ILayer {
public:
  FERRULE_REAL(Epsilon, "epsilon")
  FERRULE_NUMBER(uint32_t, Axes, "axes")
  FERRULE_NUMBER(ferrule_impl::Extent, NbGroups, "num_groups")
  FERRULE_TYPE(void, ComputePrecision, "compute_precision")
  bool isV2() const noexcept { return integer("is_v2"); }
};

class ITopKLayer : public ILayer {
public:
  FERRULE_NUMBER(TopKOperation, Operation, "op")
  FERRULE_NUMBER(int32_t, K, "k")
  FERRULE_NUMBER(uint32_t, ReduceAxes, "axes")
  FERRULE_TYPE(bool, IndicesType, "indices_type")
};

class INMSLayer : public ILayer {
public:
  FERRULE_NUMBER(BoundingBoxFormat, BoundingBoxFormat, "bounding_box_format")
  FERRULE_NUMBER(int32_t, TopKBoxLimit, "topk_box_limit")
  FERRULE_TYPE(bool, IndicesType, "indices_type")
};

// ---- Products ----

class IMatrixMultiplyLayer : public ILayer {
public:
  void setOperation(int32_t index, MatrixOperation op) noexcept { put({ferrule_impl::Key("op", index), op}); }
  MatrixOperation getOperation(int32_t index) const noexcept {
    return static_cast<MatrixOperation>(integer(ferrule_impl::Key("op", index)));
  }
};

class IEinsumLayer : public ILayer {
public:
  FERRULE_ATTRIBUTE(bool, char const *, Equation, "equation", text)
};

// One layer of the network is the attention, and both of its boundary layers. Only the padded form is supported.
class IAttention : public ILayer {
public:
  FERRULE_CHECKED(AttentionNormalizationOp, NormalizationOperation, "norm_op")
  FERRULE_CHECKED(bool, Causal, "causal_kind")
  FERRULE_CHECKED(CausalMaskKind, CausalKind, "causal_kind")
  FERRULE_CHECKED(bool, Decomposable, "decomposable")
  FERRULE_TYPE(bool, NormalizationQuantizeToType, "normalization_quantize_to_type")
  bool setName(char const *name) noexcept { return put({"name", name}); }
  bool setMetadata(char const *metadata) noexcept { return put({"metadata", metadata}); }
  bool setInput(int32_t index, ITensor &tensor) noexcept {
    ILayer::setInput(index, tensor);
    return getInput(index) == &tensor;
  }
  bool setMask(ITensor &mask) noexcept { return setInput(3, mask); }
  bool setNormalizationQuantizeScale(ITensor &scale) noexcept { return setInput(4, scale); }
  ITensor *getMask() const noexcept { return getInput(3); }
  ITensor *getNormalizationQuantizeScale() const noexcept { return getInput(4); }
  IAttention *getAttention() const noexcept { return const_cast<IAttention *>(this); }

  bool setQueryForm(AttentionIOForm form) noexcept { return form == getQueryForm() || refuse("setQueryForm"); }
  bool setKeyValueForm(AttentionIOForm form) noexcept { return form == getQueryForm() || refuse("setKeyValueForm"); }
  bool setQueryLengths(ITensor *lengths) noexcept { return !lengths || refuse("setQueryLengths"); }
  bool setKeyValueLengths(ITensor *lengths) noexcept { return !lengths || refuse("setKeyValueLengths"); }
  AttentionIOForm getQueryForm() const noexcept { return AttentionIOForm::kPADDED_BHND; }
  AttentionIOForm getKeyValueForm() const noexcept { return AttentionIOForm::kPADDED_BHND; }
  ITensor *getQueryLengths() const noexcept { return nullptr; }
  ITensor *getKeyValueLengths() const noexcept { return nullptr; }
};
using IAttentionBoundaryLayer = IAttention;
using IAttentionInputLayer = IAttention;
using IAttentionOutputLayer = IAttention;

class IRotaryEmbeddingLayer : public ILayer {
public:
  FERRULE_NUMBER(bool, Interleaved, "interleaved")
  FERRULE_CHECKED(int32_t, RotaryEmbeddingDim, "rotary_embedding_dim")
};

class IKVCacheUpdateLayer : public ILayer {
public:
  FERRULE_CHECKED(KVCacheMode, CacheMode, "cache_mode")
  bool setUpdateForm(AttentionIOForm form) noexcept { return form == getUpdateForm() || refuse("setUpdateForm"); }
  bool setUpdateLengths(ITensor *lengths) noexcept { return !lengths || refuse("setUpdateLengths"); }
  AttentionIOForm getUpdateForm() const noexcept { return AttentionIOForm::kPADDED_BHND; }
  ITensor *getUpdateLengths() const noexcept { return nullptr; }
};

class IMoELayer : public ILayer {
public:
  FERRULE_NUMBER(MoEActType, ActivationType, "activation_type")
  FERRULE_REAL(SwigluParamLimit, "swiglu_param_limit")
  FERRULE_REAL(SwigluParamAlpha, "swiglu_param_alpha")
  FERRULE_REAL(SwigluParamBeta, "swiglu_param_beta")
  void setSwigluParams(float limit, float alpha, float beta) noexcept {
    setSwigluParamLimit(limit);
    setSwigluParamAlpha(alpha);
    setSwigluParamBeta(beta);
  }
  void setGatedWeights(ITensor &gate, ITensor &up, ITensor &down, MoEActType activation) noexcept {
    setThree(3, gate, up, down);
    setActivationType(activation);
  }
  void setGatedBiases(ITensor &gate, ITensor &up, ITensor &down) noexcept { setThree(6, gate, up, down); }
  void setQuantizationStatic(ITensor &, DataType) noexcept { refuse("setQuantizationStatic"); }
  void setQuantizationDynamicDblQ(ITensor &, DataType, Dims const &, DataType) noexcept {
    refuse("setQuantizationDynamicDblQ");
  }
  void setQuantizationToType(DataType) noexcept { refuse("setQuantizationToType"); }
  void setQuantizationBlockShape(Dims const &) noexcept { refuse("setQuantizationBlockShape"); }
  void setDynQOutputScaleType(DataType) noexcept { refuse("setDynQOutputScaleType"); }
  DataType getQuantizationToType() const noexcept { return DataType::kFLOAT; }
  Dims getQuantizationBlockShape() const noexcept { return Dims{}; }
  DataType getDynQOutputScaleType() const noexcept { return DataType::kFLOAT; }

private:
  void setThree(int32_t index, ITensor &gate, ITensor &up, ITensor &down) noexcept {
    for (ITensor *tensor : {&gate, &up, &down}) setInput(index++, *tensor);
  }
};

class IDistCollectiveLayer : public ILayer {};

class IRNNv2Layer : public ILayer {
public:
  FERRULE_NUMBER(RNNOperation, Operation, "op")
  FERRULE_NUMBER(RNNInputMode, InputMode, "input_mode")
  FERRULE_NUMBER(RNNDirection, Direction, "direction")
  int32_t getLayerCount() const noexcept { return static_cast<int32_t>(integer("num_layers")); }
  int32_t getHiddenSize() const noexcept { return static_cast<int32_t>(integer("hidden_size")); }
  int32_t getMaxSeqLength() const noexcept { return static_cast<int32_t>(integer("max_seq_length")); }
  int32_t getDataLength() const noexcept {
    Dims const shape = getInput(0)->getDimensions();
    return shape.nbDims > 0 ? static_cast<int32_t>(shape.d[shape.nbDims - 1]) : 0;
  }
  void setWeightsForGate(int32_t layer, RNNGateType gate, bool isW, Weights values) noexcept {
    put({ferrule_impl::Key("weights", layer, gate, isW), values});
  }
  void setBiasForGate(int32_t layer, RNNGateType gate, bool isW, Weights values) noexcept {
    put({ferrule_impl::Key("bias", layer, gate, isW), values});
  }
  Weights getWeightsForGate(int32_t layer, RNNGateType gate, bool isW) const noexcept {
    return weights(ferrule_impl::Key("weights", layer, gate, isW));
  }
  Weights getBiasForGate(int32_t layer, RNNGateType gate, bool isW) const noexcept {
    return weights(ferrule_impl::Key("bias", layer, gate, isW));
  }
  void setHiddenState(ITensor &state) noexcept { setInput(1, state); }
  void setCellState(ITensor &state) noexcept { setInput(2, state); }
  void setSequenceLengths(ITensor &lengths) noexcept { setInput(3, lengths); }
  ITensor *getHiddenState() const noexcept { return getInput(1); }
  ITensor *getCellState() const noexcept { return getInput(2); }
  ITensor *getSequenceLengths() const noexcept { return getInput(3); }
};

// ---- Plugins ----

class IPluginV2Layer : public ILayer {
public:
  IPluginV2 &getPlugin() noexcept { return *static_cast<IPluginV2 *>(mCompanion); }
};

class IPluginV3Layer : public ILayer {
public:
  IPluginV3 &getPlugin() noexcept { return *static_cast<IPluginV3 *>(mCompanion); }
};

// ---- Loops and conditionals ----

class ILoop;
class IIfConditional;

class ILoopBoundaryLayer : public ILayer {
public:
  ILoop *getLoop() const noexcept { return static_cast<ILoop *>(mCompanion); }
};

class IRecurrenceLayer : public ILoopBoundaryLayer {};

class ITripLimitLayer : public ILoopBoundaryLayer {
public:
  TripLimit getTripLimit() const noexcept { return static_cast<TripLimit>(integer("variety")); }
};

class IIteratorLayer : public ILoopBoundaryLayer {
public:
  FERRULE_NUMBER(int32_t, Axis, "axis")
  FERRULE_NUMBER(bool, Reverse, "reverse")
};

class ILoopOutputLayer : public ILoopBoundaryLayer {
public:
  FERRULE_NUMBER(int32_t, Axis, "axis")
  LoopOutput getLoopOutput() const noexcept { return static_cast<LoopOutput>(integer("variety")); }
};

class IIfConditionalBoundaryLayer : public ILayer {
public:
  IIfConditional *getConditional() const noexcept { return static_cast<IIfConditional *>(mCompanion); }
};

class IConditionLayer : public IIfConditionalBoundaryLayer {};
class IIfConditionalInputLayer : public IIfConditionalBoundaryLayer {};
class IIfConditionalOutputLayer : public IIfConditionalBoundaryLayer {};

namespace ferrule_impl {

using Tensors = std::initializer_list<ITensor *>;
using Givens = std::initializer_list<Given>;

class Block : public Object {
public:
  void setName(char const *name) noexcept { setText("Name", name); }
  char const *getName() const noexcept { return text("Name", "(Unnamed Block)"); }

protected:
  friend class Network;
  ILayer *addBoundary(LayerType type, Tensors inputs, Givens attributes) noexcept;
  Network *mNetwork = nullptr;
  int64_t mNumber = 0;
};

} // namespace ferrule_impl

class ILoop : public ferrule_impl::Block {
public:
  IRecurrenceLayer *addRecurrence(ITensor &first) noexcept {
    return static_cast<IRecurrenceLayer *>(addBoundary(LayerType::kRECURRENCE, {&first}, {}));
  }
  ITripLimitLayer *addTripLimit(ITensor &tensor, TripLimit kind) noexcept {
    return static_cast<ITripLimitLayer *>(addBoundary(LayerType::kTRIP_LIMIT, {&tensor}, {{"variety", kind}}));
  }
  IIteratorLayer *addIterator(ITensor &tensor, int32_t axis = 0, bool reverse = false) noexcept {
    return static_cast<IIteratorLayer *>(
        addBoundary(LayerType::kITERATOR, {&tensor}, {{"axis", axis}, {"reverse", reverse}}));
  }
  ILoopOutputLayer *addLoopOutput(ITensor &tensor, LoopOutput kind, int32_t axis = 0) noexcept {
    return static_cast<ILoopOutputLayer *>(
        addBoundary(LayerType::kLOOP_OUTPUT, {&tensor}, {{"variety", kind}, {"axis", axis}}));
  }
};

class IIfConditional : public ferrule_impl::Block {
public:
  IConditionLayer *setCondition(ITensor &condition) noexcept {
    return static_cast<IConditionLayer *>(addBoundary(LayerType::kCONDITION, {&condition}, {}));
  }
  IIfConditionalInputLayer *addInput(ITensor &input) noexcept {
    return static_cast<IIfConditionalInputLayer *>(addBoundary(LayerType::kCONDITIONAL_INPUT, {&input}, {}));
  }
  IIfConditionalOutputLayer *addOutput(ITensor &whenTrue, ITensor &whenFalse) noexcept {
    return static_cast<IIfConditionalOutputLayer *>(
        addBoundary(LayerType::kCONDITIONAL_OUTPUT, {&whenTrue, &whenFalse}, {}));
  }
};

} // namespace nvinfer1
#pragma GCC visibility pop

#undef FERRULE_NUMBER
#undef FERRULE_CHECKED
#undef FERRULE_REAL
#undef FERRULE_DIMS
#undef FERRULE_PLANE
#undef FERRULE_WEIGHTS_OF
#undef FERRULE_TYPE
#undef FERRULE_ATTRIBUTE

#endif
