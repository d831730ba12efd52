"""Shapes, buffers, and the way that failures reach a logger."""

import functools
import logging
import math
import sys
import time
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, Self

import numpy as np

from .._tensors import CODES_BY_NUMPY_NAME, Array, numpy_dtype
from ..errors import Error
from ._enums import DataType, Severity, data_type_of


class Dims(list[int]):
    """A shape that can be changed in place, and that equals the tuple of its extents."""

    MAX_DIMS = 8

    def __init__(self, shape: Iterable[int] = ()) -> None:
        super().__init__(int(extent) for extent in shape)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, tuple | list) and tuple(self) == tuple(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __getitem__(self, index: Any) -> Any:
        return tuple(self)[index]

    def __repr__(self) -> str:
        return repr(tuple(self))


def dims_of_rank(*extents: Any) -> Dims:
    """Dims2, Dims3 and Dims4 take their extents one by one, or together."""
    return Dims(extents[0] if len(extents) == 1 else extents)


def volume(iterable: Iterable[int]) -> int:
    return math.prod(iterable)


def nptype(trt_type: DataType) -> Any:
    return numpy_dtype(trt_type.onnx_type).type


class Scoped:
    """Older scripts hold these objects in `with` blocks. They are freed by the garbage collector."""

    __slots__ = ()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        pass


class Sealed(Scoped):
    """Once it is made, only its properties and the attributes in `_settable` can be set. Any other would be dropped."""

    _settable: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls) -> None:
        construct = cls.__init__

        @functools.wraps(construct)
        def construct_and_seal(self: Sealed, *arguments: Any, **keywords: Any) -> None:
            construct(self, *arguments, **keywords)
            vars(self)["_sealed"] = type(self) is cls and cls.__module__.startswith(__package__)

        cls.__init__ = construct_and_seal  # type: ignore[method-assign]

    def __setattr__(self, name: str, value: Any) -> None:
        known = name.startswith("_") or name in self._settable or hasattr(getattr(type(self), name, None), "__set__")
        if not known and vars(self).get("_sealed"):
            raise AttributeError(f"setting '{name}' on {type(self).__name__} is not supported")
        super().__setattr__(name, value)


class IHostMemory(bytes, Scoped):
    dtype = DataType.INT8

    @property
    def nbytes(self) -> int:
        return len(self)


class Weights:
    def __init__(self, a: Any = DataType.FLOAT) -> None:
        self._array = np.empty(0, nptype(a)) if isinstance(a, DataType) else np.asarray(a)
        self.size, self.nbytes = self._array.size, self._array.nbytes

    @property
    def dtype(self) -> DataType:
        return data_type_of(CODES_BY_NUMPY_NAME[self._array.dtype.name])

    def numpy(self) -> Array:
        return self._array

    def __len__(self) -> int:
        return self.size


class ILogger(Scoped):
    Severity = Severity
    INTERNAL_ERROR, ERROR, WARNING, INFO, VERBOSE = Severity

    def log(self, severity: Any, msg: str) -> None:
        raise NotImplementedError


class Logger(ILogger):
    def __init__(self, min_severity: Severity = Severity.WARNING) -> None:
        self.min_severity = min_severity

    def log(self, severity: Severity, msg: str) -> None:
        if severity <= self.min_severity:
            letter = "FEWIV"[severity]
            print(f"[{time.strftime('%m/%d/%Y-%H:%M:%S')}] [Ferrule] [{letter}] {msg}", file=sys.stderr)


def log_to(logger: ILogger) -> Callable[[int, str], None]:
    severities = {logging.WARNING: Severity.WARNING, logging.INFO: Severity.INFO}
    return lambda level, message: logger.log(severities.get(level, Severity.VERBOSE), message)


def logged(logger: ILogger, failed: Any, work: Callable[..., Any], *arguments: Any) -> Any:
    """TensorRT reports a failure to the logger, and returns None or False. Work that returns nothing gives True."""
    try:
        result = work(*arguments)
    except Error as error:
        logger.log(Severity.ERROR, str(error))
        return failed
    return True if result is None else result
