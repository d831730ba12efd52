"""Ferrule compiles ONNX models into engines for NVIDIA GPUs, and runs them.

engine = ferrule.build("resnet50.onnx", precision="fp16")
(logits,) = engine(pictures)
"""

from ._call import Outputs
from ._context import Context
from ._engine import Engine, build, load
from ._model import Model, Options, load_plugin
from ._native import library as _library
from ._state import State
from ._tensors import TensorInfo
from .errors import Error

__all__ = [
    "Context",
    "Engine",
    "Error",
    "Model",
    "Options",
    "Outputs",
    "State",
    "TensorInfo",
    "build",
    "load",
    "load_plugin",
]
__version__: str = _library.ferrule_version().decode()
