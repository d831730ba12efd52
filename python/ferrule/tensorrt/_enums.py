"""The enumerations of TensorRT 8, 10 and 11 together. Where their numbers differ, these are 10's."""

import enum
import functools


@functools.total_ordering
class Choice(enum.Enum):
    """Converts to an integer, but does not equal one: tools key their tables on the types of several libraries."""

    def __index__(self) -> int:
        return int(self.value)

    def __lt__(self, other: "Choice | int") -> bool:
        return int(self) < int(other)


class DataType(Choice):
    FLOAT, HALF, INT8, INT32, BOOL, UINT8, FP8, BF16, INT64, INT4, FP4, E8M0 = range(12)
    # TensorRT has none of these, but an engine here may.
    DOUBLE, INT16, UINT16, UINT32, UINT64 = range(100, 105)

    @property
    def onnx_type(self) -> int:
        return ONNX_TYPES[self.name][0]

    @property
    def itemsize(self) -> int:
        return ONNX_TYPES[self.name][1]


# ONNX's number for each type, and the bytes of an element.
ONNX_TYPES = {
    **{"FLOAT": (1, 4), "HALF": (10, 2), "BF16": (16, 2), "DOUBLE": (11, 8), "FP8": (17, 1), "FP4": (23, 1)},
    **{"BOOL": (9, 1), "INT4": (22, 1), "INT8": (3, 1), "INT16": (5, 2), "INT32": (6, 4), "INT64": (7, 8)},
    **{"UINT8": (2, 1), "UINT16": (4, 2), "UINT32": (12, 4), "UINT64": (13, 8), "E8M0": (24, 1)},
}


def data_type_of(onnx_type: int) -> DataType:
    for dtype in DataType:
        if dtype.onnx_type == onnx_type:
            return dtype
    raise TypeError(f"TensorRT has no type for ONNX's type {onnx_type}")


class Severity(Choice):
    INTERNAL_ERROR, ERROR, WARNING, INFO, VERBOSE = range(5)


class BuilderFlag(Choice):
    FP16, INT8, DEBUG, GPU_FALLBACK, REFIT, DISABLE_TIMING_CACHE, TF32, SPARSE_WEIGHTS, SAFETY_SCOPE = range(9)
    OBEY_PRECISION_CONSTRAINTS, PREFER_PRECISION_CONSTRAINTS, DIRECT_IO, REJECT_EMPTY_ALGORITHMS = range(9, 13)
    VERSION_COMPATIBLE, EXCLUDE_LEAN_RUNTIME, FP8, ERROR_ON_TIMING_CACHE_MISS, BF16 = range(13, 18)
    DISABLE_COMPILATION_CACHE, STRIP_PLAN, REFIT_IDENTICAL, WEIGHT_STREAMING, INT4, REFIT_INDIVIDUAL = range(18, 24)
    STRICT_NANS, MONITOR_MEMORY, FP4, EDITABLE_TIMING_CACHE, DISTRIBUTIVE_INDEPENDENCE = range(24, 29)
    STRICT_TYPES, ENABLE_TACTIC_HEURISTIC = range(29, 31)
    WEIGHTLESS = STRIP_PLAN


class NetworkDefinitionCreationFlag(Choice):
    EXPLICIT_BATCH, STRONGLY_TYPED, PREFER_JIT_PYTHON_PLUGINS, PREFER_AOT_PYTHON_PLUGINS, EXPLICIT_PRECISION = range(5)


class OnnxParserFlag(Choice):
    NATIVE_INSTANCENORM, ENABLE_UINT8_AND_ASYMMETRIC_QUANTIZATION_DLA, REPORT_CAPABILITY_DLA = range(3)
    ENABLE_PLUGIN_OVERRIDE, ADJUST_FOR_DLA = range(3, 5)


class ErrorCode(Choice):
    SUCCESS, INTERNAL_ERROR, MEM_ALLOC_FAILED, MODEL_DESERIALIZE_FAILED, INVALID_VALUE, INVALID_GRAPH = range(6)
    INVALID_NODE, UNSUPPORTED_GRAPH, UNSUPPORTED_NODE, UNSUPPORTED_NODE_ATTR, UNSUPPORTED_NODE_INPUT = range(6, 11)
    UNSUPPORTED_NODE_DATATYPE, UNSUPPORTED_NODE_DYNAMIC, UNSUPPORTED_NODE_SHAPE, REFIT_FAILED = range(11, 15)


class LayerType(Choice):
    CONVOLUTION, CAST, ACTIVATION, POOLING, LRN, SCALE, SOFTMAX, DECONVOLUTION, CONCATENATION, ELEMENTWISE = range(10)
    PLUGIN, UNARY, PADDING, SHUFFLE, REDUCE, TOPK, GATHER, MATRIX_MULTIPLY, RAGGED_SOFTMAX, CONSTANT = range(10, 20)
    IDENTITY, PLUGIN_V2, SLICE, SHAPE, PARAMETRIC_RELU, RESIZE, TRIP_LIMIT, RECURRENCE, ITERATOR = range(20, 29)
    LOOP_OUTPUT, SELECT, FILL, QUANTIZE, DEQUANTIZE, CONDITION, CONDITIONAL_INPUT, CONDITIONAL_OUTPUT = range(29, 37)
    SCATTER, EINSUM, ASSERTION, ONE_HOT, NON_ZERO, GRID_SAMPLE, NMS, REVERSE_SEQUENCE, NORMALIZATION = range(37, 46)
    PLUGIN_V3, SQUEEZE, UNSQUEEZE, CUMULATIVE, DYNAMIC_QUANTIZE, ATTENTION_INPUT, ATTENTION_OUTPUT = range(46, 53)
    ROTARY_EMBEDDING, KV_CACHE_UPDATE, MOE, DIST_COLLECTIVE, FULLY_CONNECTED, RNN_V2 = range(53, 59)


class MemoryPoolType(Choice):
    WORKSPACE, DLA_MANAGED_SRAM, DLA_LOCAL_DRAM, DLA_GLOBAL_DRAM, TACTIC_DRAM, TACTIC_SHARED_MEMORY = range(6)


class DeviceType(Choice):
    GPU, DLA = range(2)


class ProfilingVerbosity(Choice):
    LAYER_NAMES_ONLY, NONE, DETAILED = range(3)
    DEFAULT, VERBOSE = LAYER_NAMES_ONLY, DETAILED


class EngineCapability(Choice):
    STANDARD, SAFETY, DLA_STANDALONE = range(3)
    DEFAULT, SAFE_GPU, SAFE_DLA = range(3)


class HardwareCompatibilityLevel(Choice):
    NONE, AMPERE_PLUS, SAME_COMPUTE_CAPABILITY = range(3)


class PreviewFeature(Choice):
    PROFILE_SHARING_0806, ALIASED_PLUGIN_IO_10_03, RUNTIME_ACTIVATION_RESIZE_10_10, MULTIDEVICE_RUNTIME_10_16 = range(4)
    FASTER_DYNAMIC_SHAPES_0805, DISABLE_EXTERNAL_TACTIC_SOURCES_FOR_CORE_0805 = range(4, 6)


class QuantizationFlag(Choice):
    CALIBRATE_BEFORE_FUSION = 0


class TacticSource(Choice):
    CUBLAS, CUBLAS_LT, CUDNN, EDGE_MASK_CONVOLUTIONS, JIT_CONVOLUTIONS = range(5)


class CalibrationAlgoType(Choice):
    LEGACY_CALIBRATION, ENTROPY_CALIBRATION, ENTROPY_CALIBRATION_2, MINMAX_CALIBRATION = range(4)


class TensorIOMode(Choice):
    NONE, INPUT, OUTPUT = range(3)


class TensorLocation(Choice):
    DEVICE, HOST = range(2)


class TensorFormat(Choice):
    LINEAR, CHW2, HWC8, CHW4, CHW16, CHW32, DHWC8, CDHW32, HWC, DLA_LINEAR, DLA_HWC4, HWC16, DHWC = range(13)


class ExecutionContextAllocationStrategy(Choice):
    STATIC, ON_PROFILE_CHANGE, USER_MANAGED = range(3)


class LayerInformationFormat(Choice):
    ONELINE, JSON = range(2)


class ErrorCodeTRT(Choice):
    SUCCESS, UNSPECIFIED_ERROR, INTERNAL_ERROR, INVALID_ARGUMENT, INVALID_CONFIG, FAILED_ALLOCATION = range(6)
    FAILED_INITIALIZATION, FAILED_EXECUTION, FAILED_COMPUTATION, INVALID_STATE, UNSUPPORTED_STATE = range(6, 11)


class AllocatorFlag(Choice):
    RESIZABLE = 0


class APILanguage(Choice):
    CPP, PYTHON = range(2)


class EngineStat(Choice):
    TOTAL_WEIGHTS_SIZE, STRIPPED_WEIGHTS_SIZE = range(2)


class RuntimePlatform(Choice):
    SAME_AS_BUILD, WINDOWS_AMD64 = range(2)


class SeekPosition(Choice):
    SET, CUR, END = range(3)


class SerializationFlag(Choice):
    EXCLUDE_WEIGHTS, EXCLUDE_LEAN_RUNTIME, INCLUDE_REFIT = range(3)


class TempfileControlFlag(Choice):
    ALLOW_IN_MEMORY_FILES, ALLOW_TEMPORARY_FILES = range(2)


class TilingOptimizationLevel(Choice):
    NONE, FAST, MODERATE, FULL = range(4)


class WeightsRole(Choice):
    KERNEL, BIAS, SHIFT, SCALE, CONSTANT, ANY = range(6)


# ---- Of layers ----


class ActivationType(Choice):
    RELU, SIGMOID, TANH, LEAKY_RELU, ELU, SELU, SOFTSIGN, SOFTPLUS, CLIP, HARD_SIGMOID, SCALED_TANH = range(11)
    THRESHOLDED_RELU, GELU_ERF, GELU_TANH = range(11, 14)


class AttentionIOForm(Choice):
    PADDED_BHND, PACKED_NHD = range(2)


class AttentionNormalizationOp(Choice):
    NONE, SOFTMAX = range(2)


class BoundingBoxFormat(Choice):
    CORNER_PAIRS, CENTER_SIZES = range(2)


class CausalMaskKind(Choice):
    NONE, UPPER_LEFT, LOWER_RIGHT = range(3)


class CollectiveOperation(Choice):
    ALL_REDUCE, ALL_GATHER, BROADCAST, REDUCE, REDUCE_SCATTER, ALL_TO_ALL, GATHER, SCATTER = range(8)


class CumulativeOperation(Choice):
    SUM = 0


class ElementWiseOperation(Choice):
    SUM, PROD, MAX, MIN, SUB, DIV, POW, FLOOR_DIV, AND, OR, XOR, EQUAL, GREATER, LESS = range(14)


class FillOperation(Choice):
    LINSPACE, RANDOM_UNIFORM, RANDOM_NORMAL = range(3)


class GatherMode(Choice):
    DEFAULT, ELEMENT, ND = range(3)


class InterpolationMode(Choice):
    NEAREST, LINEAR, CUBIC = range(3)


class KVCacheMode(Choice):
    LINEAR = 0


class LoopOutput(Choice):
    LAST_VALUE, CONCATENATE, REVERSE = range(3)


class MatrixOperation(Choice):
    NONE, TRANSPOSE, VECTOR = range(3)


class MoEActType(Choice):
    NONE, SILU = range(2)


class PaddingMode(Choice):
    EXPLICIT_ROUND_DOWN, EXPLICIT_ROUND_UP, SAME_UPPER, SAME_LOWER, CAFFE_ROUND_DOWN, CAFFE_ROUND_UP = range(6)


class PoolingType(Choice):
    MAX, AVERAGE, MAX_AVERAGE_BLEND = range(3)


class ReduceOperation(Choice):
    SUM, PROD, MAX, MIN, AVG, NONE = range(6)


class ResizeCoordinateTransformation(Choice):
    ALIGN_CORNERS, ASYMMETRIC, HALF_PIXEL = range(3)


class ResizeRoundMode(Choice):
    HALF_UP, HALF_DOWN, FLOOR, CEIL = range(4)


class ResizeSelector(Choice):
    FORMULA, UPPER = range(2)


class RNNDirection(Choice):
    UNIDIRECTION, BIDIRECTION = range(2)


class RNNGateType(Choice):
    INPUT, OUTPUT, FORGET, UPDATE, RESET, CELL, HIDDEN = range(7)


class RNNInputMode(Choice):
    LINEAR, SKIP = range(2)


class RNNOperation(Choice):
    RELU, TANH, LSTM, GRU = range(4)


class SampleMode(Choice):
    STRICT_BOUNDS, WRAP, CLAMP, FILL, REFLECT = range(5)
    DEFAULT = STRICT_BOUNDS


class ScaleMode(Choice):
    UNIFORM, CHANNEL, ELEMENTWISE = range(3)


class ScatterMode(Choice):
    ELEMENT, ND = range(2)


class TopKOperation(Choice):
    MAX, MIN = range(2)


class TripLimit(Choice):
    COUNT, WHILE = range(2)


class UnaryOperation(Choice):
    EXP, LOG, SQRT, RECIP, ABS, NEG, SIN, COS, TAN, SINH, COSH, ASIN, ACOS, ATAN, ASINH, ACOSH, ATANH, CEIL = range(18)
    FLOOR, ERF, NOT, SIGN, ROUND, ISINF, ISNAN = range(18, 25)


ResizeMode, SliceMode = InterpolationMode, SampleMode


# ---- Of plugins ----


class DimensionOperation(Choice):
    SUM, PROD, MAX, MIN, SUB, EQUAL, LESS, FLOOR_DIV, CEIL_DIV = range(9)


class PluginCapabilityType(Choice):
    CORE, BUILD, RUNTIME = range(3)


class PluginCreatorVersion(Choice):
    V1, V1_PYTHON = range(2)


class PluginFieldType(Choice):
    FLOAT16, FLOAT32, FLOAT64, INT8, INT16, INT32, CHAR, DIMS, UNKNOWN, BF16, INT64, FP8, INT4, FP4 = range(14)


class QuickPluginCreationRequest(Choice):
    UNKNOWN, PREFER_JIT, PREFER_AOT, STRICT_JIT, STRICT_AOT = range(5)


class TensorRTPhase(Choice):
    BUILD, RUNTIME = range(2)
