"""Descriptions of tensors, and NumPy arrays on their way into and out of the library."""

import ctypes
import math
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import _native
from ._native import check, decode, dims_of, encode, library
from .errors import InvalidArgumentError

Array = NDArray[Any]
Shape = tuple[int, ...]
KINDS = ("tensor", "sequence", "optional tensor", "optional sequence")
ROLES = ("data", "state", "steers")
# From Ferrule's name for each type to ONNX's number.
DTYPE_CODES = {name.decode(): code for code in range(64) if (name := library.ferrule_dtype_name(code))}
DTYPE_NAMES = {code: name for name, code in DTYPE_CODES.items()}
NUMPY_NAMES = {"float4_e2m1": "float4_e2m1fn", "float8_e8m0": "float8_e8m0fnu"}
CODES_BY_NUMPY_NAME = {NUMPY_NAMES.get(name, name): code for name, code in DTYPE_CODES.items()}


@cache
def numpy_dtype(code: int) -> np.dtype[Any]:
    name = NUMPY_NAMES.get(DTYPE_NAMES[code], DTYPE_NAMES[code])
    if name in np.sctypeDict:
        return np.dtype(name)
    import ml_dtypes

    return np.dtype(getattr(ml_dtypes, name))


@dataclass(frozen=True)
class TensorInfo:
    """An input or output of a model or an engine."""

    name: str
    onnx_type: int
    shape: Shape | None  # -1 for an extent that varies; None where a model does not give the rank
    kind: str  # of the ONNX value that it is, or is part of
    role: str = "data"  # "state" if a State holds it, or "steers" if it decides a shape or a branch on a GPU

    @property
    def dtype(self) -> np.dtype[Any]:
        return numpy_dtype(self.onnx_type)


def read_infos(count: Any, describe: Any, handle: object, side: int) -> tuple[TensorInfo, ...]:
    infos = []
    for index in range(count(handle, side)):
        info = _native.TensorInfo(struct_size=ctypes.sizeof(_native.TensorInfo))
        check(describe(handle, side, index, ctypes.byref(info)))
        shape = None if info.rank < 0 else tuple(info.dims[: info.rank])
        infos.append(TensorInfo(decode(info.name), info.dtype, shape, KINDS[info.kind], ROLES[info.role]))
    return tuple(infos)


def refuse_conversion(name: str, given: object, wanted: object) -> InvalidArgumentError:
    return InvalidArgumentError(f"input '{name}' is {given}, and converting it to {wanted} would change its values")


def same_values(original: Any, converted: Any, back: Any) -> bool:
    """Whether a conversion lost nothing, in any array library. A round trip alone would miss a change of sign."""
    equal = (back == original) | ((back != back) & (original != original))
    return bool((equal & ((converted < 0) == (original < 0))).all())


def to_numpy(name: str, value: Any, dtype: np.dtype[Any] | None) -> Array:
    """A dense, aligned array of that type, without a copy if the value is one."""
    typed = hasattr(value, "dtype")
    try:
        array = np.from_dlpack(value) if hasattr(value, "__dlpack__") and not hasattr(value, "__array__") else value
        array = np.asarray(array)
    except (ValueError, TypeError, BufferError, RuntimeError) as error:
        raise InvalidArgumentError(f"input '{name}' is not an array in host memory: {error}") from error
    if array.dtype.name not in CODES_BY_NUMPY_NAME:
        raise InvalidArgumentError(f"input '{name}' holds {array.dtype}, not real numbers")
    if dtype is not None and array.dtype != dtype:
        with np.errstate(all="ignore"):
            converted = array.astype(dtype)
            # Python's own numbers have no type to be true to.
            rounds = not typed and "float" in dtype.name and np.array_equal(np.isfinite(converted), np.isfinite(array))
            if not rounds and not same_values(array, converted, converted.astype(array.dtype)):
                raise refuse_conversion(name, array.dtype, dtype)
        array = converted
    if array.flags.c_contiguous and array.flags.aligned and array.dtype.isnative:
        return array
    return array.astype(array.dtype.newbyteorder("="), order="C")


class HostTensors:
    """Named arrays as an array of ferrule_tensor, which lasts as long as this object."""

    def __init__(self, values: Mapping[str, Any], infos: Sequence[TensorInfo] = ()) -> None:
        dtypes = {info.name: info.dtype for info in infos if info.onnx_type}
        self.arrays = {name: to_numpy(name, value, dtypes.get(name)) for name, value in values.items()}
        self.count = len(self.arrays)
        self.items = (_native.Tensor * self.count)(
            *(
                _native.Tensor(encode(name), CODES_BY_NUMPY_NAME[x.dtype.name], x.ndim, dims_of(x.shape), x.ctypes.data)
                for name, x in self.arrays.items()
            )
        )


def copy_tensors(tensors: Any, count: int, left_out: Container[str] = ()) -> dict[str, Array]:
    arrays = {}
    for tensor in tensors[:count]:
        shape = tensor.dims[: tensor.rank]
        if decode(tensor.name) in left_out:
            continue
        arrays[decode(tensor.name)] = array = np.empty(shape, numpy_dtype(tensor.dtype))
        if math.prod(shape):
            ctypes.memmove(array.ctypes.data, tensor.data, array.nbytes)
    return arrays
