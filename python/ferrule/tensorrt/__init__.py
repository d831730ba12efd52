"""TensorRT 10's Python interface, on Ferrule: `import ferrule.tensorrt as trt`. See docs/tensorrt.md."""

from ._basics import Dims, IHostMemory, ILogger, Logger, Weights, dims_of_rank, nptype, volume
from ._builder import Builder
from ._config import (
    IBuilderConfig,
    IInt8Calibrator,
    IInt8EntropyCalibrator,
    IInt8EntropyCalibrator2,
    IInt8LegacyCalibrator,
    IInt8MinMaxCalibrator,
    IOptimizationProfile,
    IProgressMonitor,
    ITimingCache,
)
from ._context import IExecutionContext, IOutputAllocator
from ._enums import (
    BuilderFlag,
    CalibrationAlgoType,
    DataType,
    DeviceType,
    EngineCapability,
    ErrorCode,
    ExecutionContextAllocationStrategy,
    HardwareCompatibilityLevel,
    LayerInformationFormat,
    LayerType,
    MemoryPoolType,
    NetworkDefinitionCreationFlag,
    OnnxParserFlag,
    PreviewFeature,
    ProfilingVerbosity,
    QuantizationFlag,
    TacticSource,
    TensorFormat,
    TensorIOMode,
    TensorLocation,
)
from ._network import ILayer, INetworkDefinition, ITensor, OnnxParser, ParserError
from ._plugins import IPluginRegistry, get_plugin_registry, init_libnvinfer_plugins
from ._refit import OnnxParserRefitter, Refitter
from ._runtime import EngineInspector, ICudaEngine, Runtime

__version__ = "10.9.0"  # of the interface; Ferrule's own is ferrule.__version__

Dims2 = Dims3 = Dims4 = DimsHW = dims_of_rank
float32 = DataType.FLOAT
float16 = DataType.HALF
bfloat16 = DataType.BF16
int4 = DataType.INT4
int8 = DataType.INT8
int32 = DataType.INT32
int64 = DataType.INT64
uint8 = DataType.UINT8
bool = DataType.BOOL
fp8 = DataType.FP8
fp4 = DataType.FP4

__all__ = [
    "Builder",
    "BuilderFlag",
    "CalibrationAlgoType",
    "DataType",
    "DeviceType",
    "Dims",
    "Dims2",
    "Dims3",
    "Dims4",
    "DimsHW",
    "EngineCapability",
    "EngineInspector",
    "ErrorCode",
    "ExecutionContextAllocationStrategy",
    "HardwareCompatibilityLevel",
    "IBuilderConfig",
    "ICudaEngine",
    "IExecutionContext",
    "IHostMemory",
    "IInt8Calibrator",
    "IInt8EntropyCalibrator",
    "IInt8EntropyCalibrator2",
    "IInt8LegacyCalibrator",
    "IInt8MinMaxCalibrator",
    "ILayer",
    "ILogger",
    "INetworkDefinition",
    "IOptimizationProfile",
    "IOutputAllocator",
    "IPluginRegistry",
    "IProgressMonitor",
    "ITensor",
    "ITimingCache",
    "LayerInformationFormat",
    "LayerType",
    "Logger",
    "MemoryPoolType",
    "NetworkDefinitionCreationFlag",
    "OnnxParser",
    "OnnxParserFlag",
    "OnnxParserRefitter",
    "ParserError",
    "PreviewFeature",
    "ProfilingVerbosity",
    "QuantizationFlag",
    "Refitter",
    "Runtime",
    "TacticSource",
    "TensorFormat",
    "TensorIOMode",
    "TensorLocation",
    "Weights",
    "bfloat16",
    "bool",
    "float16",
    "float32",
    "fp4",
    "fp8",
    "get_plugin_registry",
    "init_libnvinfer_plugins",
    "int4",
    "int8",
    "int32",
    "int64",
    "nptype",
    "uint8",
    "volume",
]
