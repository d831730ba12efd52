"""Memory that a script names by its address."""

import ctypes
import os
from typing import Any

import numpy as np

from .._libraries import primary_context
from .._lifetime import call
from .._native import ON_DEVICE, ON_HOST, check, library
from .._tensors import Array
from ..errors import InvalidArgumentError

_libc = ctypes.CDLL(None)


def address_of(memory: Any) -> int:
    """Of an integer, a ctypes pointer, or an allocation of PyCUDA or cuda-python."""
    return int((memory.value if isinstance(memory, ctypes.c_void_p) else memory) or 0)


def wait_for(stream: int) -> None:
    with primary_context(-1):
        check(call(library.ferrule_stream_wait, stream, is_brief=True))


def download(address: int, size: int, stream: int = 0) -> Array:
    data = np.empty(size, np.uint8)
    with primary_context(-1):
        check(library.ferrule_device_copy(data.ctypes.data, ON_HOST, address, ON_DEVICE, size, stream))
        wait_for(stream)
    return data


def host_bytes(address: int, size: int, what: str) -> Array:
    """A view of the memory. The kernel tries both its ends first, since reading a device address would crash."""
    if not size:
        return np.empty(0, np.uint8)
    reader, writer = os.pipe()
    try:
        if any(
            _libc.write(writer, ctypes.c_void_p(at), ctypes.c_size_t(1)) < 0 for at in (address, address + size - 1)
        ):
            raise InvalidArgumentError(f"{what} must be in host memory, and {address:#x} is not")
    finally:
        os.close(reader)
        os.close(writer)
    return np.frombuffer(memoryview((ctypes.c_char * size).from_address(address)), np.uint8)
