"""What a call needs from each array library, for arrays on one device. No library is imported here first."""

import math
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np

from ._dlpack import CUDA_DEVICES, HOST_DEVICES, Borrowed
from ._native import check, library
from ._tensors import (
    CODES_BY_NUMPY_NAME,
    DTYPE_CODES,
    Array,
    Shape,
    TensorInfo,
    numpy_dtype,
    refuse_conversion,
    same_values,
    to_numpy,
)
from .errors import InvalidArgumentError

UNCHANGED = nullcontext()


class Library:
    """NumPy, which also takes whatever NumPy can view."""

    gpu: int | None = None  # the device's index

    def stream(self) -> int:
        return 0

    def on_stream(self, stream: int) -> AbstractContextManager[object]:
        """Makes the library allocate and convert on that stream."""
        return nullcontext()

    def on_device(self) -> AbstractContextManager[object]:
        """Makes the arrays' CUDA context the current one."""
        return nullcontext() if self.gpu is None else primary_context(self.gpu)

    def without_default_device(self) -> AbstractContextManager[object]:
        """Sets aside a default device that would slow every use of an array. Ours are made with their own."""
        return UNCHANGED

    def dtype(self, info: TensorInfo) -> Any:
        return info.dtype

    def accept(self, name: str, value: Any, dtype: Any) -> Any:
        """The value as a dense array of this library, device and type."""
        return to_numpy(name, to_host(value), dtype)

    def writable(self, value: Any, dtype: Any) -> Any:
        """The value itself if an output can go straight into it, or else None."""
        fits = isinstance(value, np.ndarray) and value.dtype == dtype and value.flags.carray
        return value if fits else None

    def address(self, array: Any) -> int:
        return int(array.ctypes.data)

    def empty(self, shape: Shape, dtype: Any) -> Any:
        return np.empty(shape, dtype)

    def reserve(self, size: int) -> Any:
        """Bytes for an output whose shape is not known yet."""
        return self.empty((size,), self.dtype(TensorInfo("", DTYPE_CODES["uint8"], None, "tensor")))

    def settle(self, reserved: Any, shape: Shape, dtype: Any) -> Any:
        return reserved[: math.prod(shape) * dtype.itemsize].view(dtype).reshape(shape)

    def to_host(self, array: Any) -> Any:
        return array

    def from_host(self, array: Array) -> Any:
        return array

    def assign(self, target: Any, array: Array) -> None:
        target[...] = self.from_host(array)


class Torch(Library):
    def __init__(self, device: Any) -> None:
        self.torch, self.device = sys.modules["torch"], device
        if device.type not in ("cpu", "cuda"):
            raise InvalidArgumentError(f"an input is on the device '{device}', and Ferrule reads cpu and cuda")
        self.gpu = device.index if device.type == "cuda" else None
        # The public way makes a Stream object, which would be a quarter of a call's time.
        self.raw_stream = getattr(self.torch._C, "_cuda_getCurrentRawStream", None)

    def stream(self) -> int:
        if self.gpu is None:
            return 0
        return int(
            self.raw_stream(self.gpu) if self.raw_stream else self.torch.cuda.current_stream(self.gpu).cuda_stream
        )

    def on_stream(self, stream: int) -> Any:
        cuda = self.torch.cuda
        return cuda.stream(cuda.ExternalStream(stream, self.device) if stream else cuda.default_stream(self.device))

    def without_default_device(self) -> Any:
        # `with torch.device(...)` and `set_default_device` send each attribute of a tensor through Python.
        overrides = self.torch.overrides
        is_set = type(overrides._get_current_function_mode()).__name__ == "DeviceContext"
        return overrides._pop_mode_temporarily() if is_set else UNCHANGED

    def dtype(self, info: TensorInfo) -> Any:
        return self._dtype_like(info.dtype)

    def _dtype_like(self, dtype: np.dtype[Any]) -> Any:
        if dtype.name in ("int4", "uint4") or not hasattr(self.torch, dtype.name):
            raise InvalidArgumentError(f"PyTorch has no type that holds one {dtype} in a byte: use NumPy arrays")
        return getattr(self.torch, dtype.name)

    def accept(self, name: str, value: Any, dtype: Any) -> Any:
        if not isinstance(value, self.torch.Tensor):
            on_gpu = library_of(value).gpu is not None
            value = (
                self.torch.from_dlpack(value) if on_gpu else self.from_host(to_numpy(name, value, like_numpy(dtype)))
            )
        if value.dtype is not dtype:
            converted = None if value.is_complex() else value.to(dtype)
            if converted is None or not same_values(value, converted, converted.to(value.dtype)):
                raise refuse_conversion(name, value.dtype, dtype)
            value = converted
        if value.device != self.device or value.layout is not self.torch.strided or value.is_neg():
            value = value.to_dense().to(self.device).resolve_neg()
        return value.contiguous()

    def writable(self, value: Any, dtype: Any) -> Any:
        fits = isinstance(value, self.torch.Tensor) and value.dtype is dtype and value.device == self.device
        return value if fits and value.is_contiguous() else None

    def address(self, array: Any) -> int:
        return int(array.data_ptr())

    def empty(self, shape: Shape, dtype: Any) -> Any:
        return self.torch.empty(shape, dtype=dtype, device=self.device)

    def to_host(self, array: Any) -> Any:
        array = array.detach().to_dense().cpu().resolve_neg()
        if array.dtype.is_floating_point and array.dtype.itemsize < 4:
            bits = self.torch.int16 if array.dtype.itemsize == 2 else self.torch.uint8
            return array.view(bits).numpy().view(like_numpy(array.dtype))
        return array.numpy()

    def from_host(self, array: Array) -> Any:
        dtype, bits = self._dtype_like(array.dtype), np.require(array, requirements="W").view(f"i{array.itemsize}")
        return self.torch.from_numpy(bits).view(dtype).to(self.device)


class CuPy(Library):
    def __init__(self, gpu: int) -> None:
        self.cupy, self.gpu = sys.modules["cupy"], gpu

    def stream(self) -> int:
        return int(self.cupy.cuda.get_current_stream(self.gpu).ptr)

    def on_stream(self, stream: int) -> Any:
        return self.cupy.cuda.ExternalStream(stream, self.gpu)

    def accept(self, name: str, value: Any, dtype: Any) -> Any:
        if self.writable(value, dtype) is not None:
            return value
        with self.cupy.cuda.Device(self.gpu):
            if not isinstance(value, self.cupy.ndarray):
                on_gpu = library_of(value).gpu is not None
                value = self.cupy.from_dlpack(value) if on_gpu else to_numpy(name, to_host(value), dtype)
            value = self.cupy.asarray(value, order="C")
            converted = value.astype(dtype, copy=False)
            if converted is not value and not same_values(value, converted, converted.astype(value.dtype)):
                raise refuse_conversion(name, value.dtype, dtype)
            return converted

    def writable(self, value: Any, dtype: Any) -> Any:
        fits = isinstance(value, self.cupy.ndarray) and value.dtype == dtype and value.data.device_id in (self.gpu, -1)
        return value if fits and value.flags.c_contiguous else None

    def address(self, array: Any) -> int:
        return int(array.data.ptr)

    def empty(self, shape: Shape, dtype: Any) -> Any:
        with self.cupy.cuda.Device(self.gpu):
            return self.cupy.empty(shape, dtype)

    def to_host(self, array: Any) -> Any:
        return array.get()

    def from_host(self, array: Array) -> Any:
        with self.cupy.cuda.Device(self.gpu):
            return self.cupy.asarray(array)


class Foreign(Library):
    """GPU arrays that are known through DLPack alone. They can be neither converted nor made."""

    def __init__(self, gpu: int) -> None:
        self.gpu, self.current = gpu, 0

    def stream(self) -> int:
        return self.current

    def on_device(self) -> AbstractContextManager[object]:
        """Their library may have made a CUDA context of its own."""
        return nullcontext() if library.ferrule_device_current() >= 0 else super().on_device()

    @contextmanager
    def on_stream(self, stream: int) -> Iterator[None]:
        self.current = stream
        try:
            yield
        finally:
            self.current = 0

    def accept(self, name: str, value: Any, dtype: Any) -> Any:
        borrowed = self.writable(value, dtype)
        if borrowed is None:
            raise InvalidArgumentError(f"input '{name}' must be a dense {dtype} array on GPU {self.gpu}")
        return borrowed

    def writable(self, value: Any, dtype: Any) -> Any:
        borrowed = Borrowed(value, self.current) if library_of(value).gpu == self.gpu else None
        return borrowed if borrowed and borrowed.dense and borrowed.dtype == dtype.name else None

    def address(self, array: Any) -> int:
        return int(array.address)

    def empty(self, shape: Shape, dtype: Any) -> Any:
        raise InvalidArgumentError("outputs on a GPU are made for PyTorch and CuPy alone: pass arrays as `out`")

    def to_host(self, array: Any) -> Any:
        raise InvalidArgumentError("an input is on a GPU, but the engine runs on the CPU")


NUMPY = Library()


def like_numpy(torch_dtype: Any) -> np.dtype[Any]:
    return numpy_dtype(CODES_BY_NUMPY_NAME[str(torch_dtype).removeprefix("torch.")])


def library_of(value: Any) -> Library:
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    if torch and isinstance(value, torch.Tensor):
        return Torch(value.device)
    if cupy and isinstance(value, cupy.ndarray):
        return CuPy(value.device.id if value.size else cupy.cuda.Device().id)
    kind, index = value.__dlpack_device__() if hasattr(value, "__dlpack_device__") else (HOST_DEVICES[0], 0)
    return Foreign(index) if kind in CUDA_DEVICES else NUMPY


def to_host(value: Any) -> Any:
    return value if type(value) is np.ndarray else library_of(value).to_host(value)


@contextmanager
def primary_context(gpu: int) -> Iterator[None]:
    """The array libraries work in a device's primary context, but need not have made it current on this thread.

    With -1, a context that is current stays so.
    """
    check(library.ferrule_device_enter(gpu))
    try:
        yield
    finally:
        library.ferrule_device_leave()
