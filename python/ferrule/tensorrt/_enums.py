"""TensorRT 10's enumerations, with its numbers."""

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
    FLOAT, HALF, INT8, INT32, BOOL, UINT8, FP8, BF16, INT64, INT4, FP4 = range(11)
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
    **{"UINT8": (2, 1), "UINT16": (4, 2), "UINT32": (12, 4), "UINT64": (13, 8)},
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
    STRICT_NANS, MONITOR_MEMORY, FP4, EDITABLE_TIMING_CACHE = range(24, 28)


class NetworkDefinitionCreationFlag(Choice):
    EXPLICIT_BATCH, STRONGLY_TYPED = range(2)


class OnnxParserFlag(Choice):
    NATIVE_INSTANCENORM = 0


class ErrorCode(Choice):
    SUCCESS, INTERNAL_ERROR, MEM_ALLOC_FAILED, MODEL_DESERIALIZE_FAILED, INVALID_VALUE, INVALID_GRAPH = range(6)
    INVALID_NODE, UNSUPPORTED_GRAPH, UNSUPPORTED_NODE = range(6, 9)


class LayerType(Choice):
    CONVOLUTION, CAST, ACTIVATION, POOLING, LRN, SCALE, SOFTMAX, DECONVOLUTION, CONCATENATION, ELEMENTWISE = range(10)
    PLUGIN, UNARY, PADDING, SHUFFLE, REDUCE, TOPK, GATHER, MATRIX_MULTIPLY, RAGGED_SOFTMAX, CONSTANT = range(10, 20)
    IDENTITY, PLUGIN_V2, SLICE, SHAPE, PARAMETRIC_RELU, RESIZE, TRIP_LIMIT, RECURRENCE, ITERATOR = range(20, 29)
    LOOP_OUTPUT, SELECT, FILL, QUANTIZE, DEQUANTIZE, CONDITION, CONDITIONAL_INPUT, CONDITIONAL_OUTPUT = range(29, 37)
    SCATTER, EINSUM, ASSERTION, ONE_HOT, NON_ZERO, GRID_SAMPLE, NMS, REVERSE_SEQUENCE, NORMALIZATION = range(37, 46)
    PLUGIN_V3, SQUEEZE, UNSQUEEZE, CUMULATIVE, DYNAMIC_QUANTIZE = range(46, 51)


class MemoryPoolType(Choice):
    WORKSPACE, DLA_MANAGED_SRAM, DLA_LOCAL_DRAM, DLA_GLOBAL_DRAM, TACTIC_DRAM, TACTIC_SHARED_MEMORY = range(6)


class DeviceType(Choice):
    GPU, DLA = range(2)


class ProfilingVerbosity(Choice):
    LAYER_NAMES_ONLY, NONE, DETAILED = range(3)


class EngineCapability(Choice):
    STANDARD, SAFETY, DLA_STANDALONE = range(3)


class HardwareCompatibilityLevel(Choice):
    NONE, AMPERE_PLUS, SAME_COMPUTE_CAPABILITY = range(3)


class PreviewFeature(Choice):
    PROFILE_SHARING_0806, ALIASED_PLUGIN_IO_10_03 = range(2)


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
