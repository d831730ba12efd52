"""The Python interface of TensorRT 8, 10 and 11, on Ferrule: `import ferrule.tensorrt as trt`. See docs/tensorrt.md."""

# ruff: noqa: F401, F403
import sys

from ._basics import VERSION, Dims, Dims2, Dims3, Dims4, DimsHW, IHostMemory, Permutation, Weights, nptype, volume
from ._builder import Builder
from ._config import IBuilderConfig, IOptimizationProfile, ITimingCache
from ._context import IExecutionContext
from ._enums import *
from ._enums import DataType
from ._interfaces import *
from ._layers import *
from ._network import INetworkDefinition
from ._parser import OnnxParser, OnnxParserRefitter, ParserError, get_nv_onnx_parser_version
from ._plugins import *
from ._refit import Refitter
from ._runtime import EngineInspector, ICudaEngine, IRuntimeConfig, ISerializationConfig, Runtime

__version__ = VERSION  # of the interface; Ferrule's own is ferrule.__version__
tensorrt = sys.modules[__name__]  # the name of TensorRT's extension module, which some scripts reach into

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
e8m0 = DataType.E8M0
