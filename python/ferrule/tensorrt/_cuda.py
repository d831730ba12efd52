"""The two things that TensorRT's interface needs from the driver itself."""

import ctypes
from contextlib import AbstractContextManager, nullcontext

from .._libraries import primary_context
from .._tensors import Array
from ..errors import DeviceError


def call(name: str, *arguments: object) -> None:
    """Calls the driver in the thread's CUDA context, or else in the first GPU's primary one."""
    driver, current = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
    driver.cuCtxGetCurrent(ctypes.byref(current))
    scope: AbstractContextManager[None] = nullcontext() if current else primary_context(0)
    with scope:
        status = getattr(driver, name)(*arguments)
    if status:
        raise DeviceError(f"{name} failed with CUDA error {status}")


def wait_for_default_stream() -> None:
    call("cuStreamSynchronize", None)


def download(array: Array, address: int) -> Array:
    call("cuCtxSynchronize")
    call("cuMemcpyDtoH_v2", ctypes.c_void_p(array.ctypes.data), ctypes.c_uint64(address), ctypes.c_size_t(array.nbytes))
    return array
