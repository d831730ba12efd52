"""Tools that work on ONNX models. They need `onnx`; `compare` and `reduce` also need `onnxruntime`."""

from ._compare import Comparison, check, compare
from ._extract import extract
from ._reduce import reduce
from ._sanitize import sanitize

__all__ = ["Comparison", "check", "compare", "extract", "reduce", "sanitize"]
