"""Shapes, buffers and weights, and what all of the package's objects share."""

import logging
import math
import operator
import os
import re
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

import numpy as np

from .. import errors
from .._tensors import CODES_BY_NUMPY_NAME, Array, numpy_dtype
from ._enums import Choice, DataType, ErrorCodeTRT, Severity, data_type_of
from ._memory import address_of, host_bytes

if TYPE_CHECKING:
    from ._interfaces import IErrorRecorder, ILogger

T = TypeVar("T")


def chosen_version() -> str:
    """The release of TensorRT that the package says it is."""
    asked = os.environ.get("FERRULE_TENSORRT_VERSION") or "10"
    version = {"8": "8.6.1", "10": "10.16.0", "11": "11.1.0"}.get(asked, asked)
    if not re.fullmatch(r"(8|9|10|11)(\.\d+)+", version):
        raise ImportError(f"FERRULE_TENSORRT_VERSION is '{asked}', and must be 8, 10, 11 or a release such as 8.6.1")
    return version


VERSION = chosen_version()
IS_BEFORE_10 = int(VERSION.split(".")[0]) < 10

# ---- Shapes ----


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


class Dims2(Dims):
    """It and its like take their extents one by one, or together."""

    _rank = 2

    def __init__(self, *extents: Any) -> None:
        super().__init__(extents[0] if len(extents) == 1 else extents or [0] * self._rank)
        if len(self) != self._rank:
            raise ValueError(f"{type(self).__name__} takes {self._rank} extents, not {len(self)}")


class Dims3(Dims2):
    _rank = 3


class Dims4(Dims2):
    _rank = 4


class DimsHW(Dims2):
    h = property(lambda self: self[0], lambda self, extent: self.__setitem__(0, extent))
    w = property(lambda self: self[1], lambda self, extent: self.__setitem__(1, extent))


class Permutation(Dims):
    def __init__(self, order: Iterable[int] = range(Dims.MAX_DIMS)) -> None:
        super().__init__(order)


def volume(iterable: Iterable[int]) -> int:
    return math.prod(iterable)


def nptype(trt_type: DataType) -> Any:
    return numpy_dtype(trt_type.onnx_type).type


# ---- Objects ----


class Scoped:
    """Older scripts hold these objects in `with` blocks. They are freed by the garbage collector."""

    def __enter__(self: T) -> T:
        return self

    def __exit__(self, *_: object) -> None:
        pass

    def __del__(self) -> None:
        """Older scripts also call this themselves."""


class Sealed(Scoped):
    """Only its properties and the attributes in `_settings` can be set. Any other would be dropped in silence."""

    _settings: ClassVar[dict[str, Any]] = {}  # with their first values

    def __init_subclass__(cls) -> None:
        for name, value in vars(cls).get("_settings", {}).items():
            setattr(cls, name, value)
        cls._settings = {name: None for base in cls.__mro__ for name in vars(base).get("_settings", ())}

    def _fix(self, **values: Any) -> None:
        vars(self).update(values)

    def __setattr__(self, name: str, value: Any) -> None:
        known = name.startswith("_") or name in self._settings or hasattr(getattr(type(self), name, None), "__set__")
        if not known and type(self).__module__.startswith(__package__):
            raise AttributeError(f"setting '{name}' on {type(self).__name__} is not supported")
        super().__setattr__(name, value)

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...

    def __reduce__(self) -> Any:
        raise TypeError(f"{type(self).__name__} cannot be copied or pickled")


class Flagged(Sealed):
    _settings: ClassVar = {"flags": 0}
    flags: int

    def set_flag(self, flag: Choice) -> bool:
        self.flags |= 1 << int(flag)
        return True

    def clear_flag(self, flag: Choice) -> bool:
        self.flags &= ~(1 << int(flag))
        return True

    def get_flag(self, flag: Choice) -> bool:
        return bool(self.flags >> int(flag) & 1)


ERROR_CODES = {
    errors.InvalidArgumentError: ErrorCodeTRT.INVALID_ARGUMENT,
    errors.InvalidModelError: ErrorCodeTRT.INVALID_ARGUMENT,
    errors.InvalidEngineError: ErrorCodeTRT.INVALID_ARGUMENT,
    errors.UnsupportedError: ErrorCodeTRT.UNSUPPORTED_STATE,
    errors.LimitExceededError: ErrorCodeTRT.UNSUPPORTED_STATE,
    errors.OutOfMemoryError: ErrorCodeTRT.FAILED_ALLOCATION,
    errors.DeviceError: ErrorCodeTRT.FAILED_EXECUTION,
    errors.CheckFailedError: ErrorCodeTRT.FAILED_COMPUTATION,
    errors.ValueFaultError: ErrorCodeTRT.FAILED_COMPUTATION,
    errors.InternalError: ErrorCodeTRT.INTERNAL_ERROR,
}


class Reporting(Sealed):
    """TensorRT reports a failure to an error recorder or else to a logger, and returns None or False."""

    _settings: ClassVar = {"logger": None, "error_recorder": None}
    logger: "ILogger"
    error_recorder: "IErrorRecorder | None"

    def _inherit(self, maker: "Reporting") -> None:
        self.logger, self.error_recorder = maker.logger, maker.error_recorder

    def _report(self, error: errors.Error) -> None:
        if self.error_recorder is None:
            self.logger.log(Severity.ERROR, str(error))
        else:
            self.error_recorder.report_error(ERROR_CODES.get(type(error), ErrorCodeTRT.UNSPECIFIED_ERROR), str(error))

    def _warn(self, message: str) -> None:
        self.logger.log(Severity.WARNING, message)

    def _guarded(self, failed: Any, work: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return work(*arguments)
        except errors.Error as error:
            self._report(error)
            return failed

    def _succeeds(self, work: Callable[..., Any], *arguments: Any) -> bool:
        return self._guarded(False, work, *arguments) is not False

    def _refuse(self, call: str) -> bool:
        self._report(errors.UnsupportedError(f"{call} is not supported"))
        return False


def log_to(logger: "ILogger") -> Callable[[int, str], None]:
    severities = {logging.WARNING: Severity.WARNING, logging.INFO: Severity.INFO}
    return lambda level, message: logger.log(severities.get(level, Severity.VERBOSE), message)


def index_of(number: Any) -> int:
    """For a parameter of 32 bits, which ctypes would wrap round."""
    return max(-1, min(operator.index(number), 2**31 - 1))


# ---- Buffers ----


class IHostMemory(bytes, Scoped):
    dtype = DataType.INT8

    @property
    def nbytes(self) -> int:
        return len(self)


class Weights:
    """An array, a type for empty weights, or a type with an address and a count. Nothing is copied until it is used."""

    def __init__(self, a: Any = None, ptr: Any = 0, count: int = 0, *, type: DataType = DataType.FLOAT) -> None:
        self._array: Array | None = None
        if isinstance(a, Weights):
            vars(self).update(vars(a))
        elif a is None or isinstance(a, DataType):
            self.dtype, self.size, self._address = a or type, operator.index(count), address_of(ptr)
        else:
            self._array = array = np.asarray(a, order="C")
            if array.dtype.name not in CODES_BY_NUMPY_NAME or not array.dtype.isnative:
                raise TypeError(f"weights cannot be of the type {array.dtype}")
            self.dtype, self.size = data_type_of(CODES_BY_NUMPY_NAME[array.dtype.name]), array.size
            if self.is_packed:
                nibbles = np.pad(array.reshape(-1).view(np.uint8) & 15, (0, array.size % 2))
                self._array = nibbles[::2] | nibbles[1::2] << 4
            self._address = self._array.ctypes.data
        if not 0 <= self.size < 2**56:
            raise ValueError(f"weights cannot have {self.size} elements")

    @property
    def is_packed(self) -> bool:
        return self.dtype in (DataType.INT4, DataType.FP4)

    @property
    def nbytes(self) -> int:
        return (self.size + 1) // 2 if self.is_packed else self.size * self.dtype.itemsize

    def _bytes(self) -> Array:
        if self._array is None:
            return host_bytes(self._address, self.nbytes, "weights")
        return self._array.reshape(-1).view(np.uint8)

    def _elements(self, data: Array) -> Array:
        """Of a copy of its bytes."""
        unpacked = np.stack([data & 15, data >> 4], 1).reshape(-1)[: self.size] if self.is_packed else data
        return unpacked.view(nptype(self.dtype))

    def numpy(self) -> Array:
        return self._elements(self._bytes())

    def __len__(self) -> int:
        return self.size
