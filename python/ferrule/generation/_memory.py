"""Memory on an engine's device, without an array library."""

import ctypes
import weakref
from contextlib import AbstractContextManager, nullcontext

import numpy as np

from .._libraries import primary_context
from .._lifetime import call
from .._native import ON_DEVICE, ON_HOST, check, create, library
from .._tensors import Array


class Device:
    def __init__(self, gpu: int | None) -> None:
        """None is the CPU, and -1 the GPU of the current CUDA context or else the first."""
        self.gpu = gpu

    def entered(self) -> AbstractContextManager[object]:
        """All the other calls are made within this."""
        return nullcontext() if self.gpu is None else primary_context(self.gpu)

    def wait(self) -> None:
        """For the queued work."""
        if self.gpu is not None:
            check(call(library.ferrule_stream_wait, None, is_brief=True))

    def free(self, address: int) -> None:
        with self.entered():
            library.ferrule_device_free(address)


class Buffer:
    """It grows as it has to, and then forgets what it held."""

    def __init__(self, device: Device) -> None:
        self.device, self.address, self.size = device, 0, -1
        self._free: weakref.finalize[..., Buffer] | None = None

    def reserve(self, size: int) -> int:
        if size <= self.size:
            return self.address
        if self.device.gpu is None:
            self._host = np.empty(size, np.uint8)
            self.address = self._host.ctypes.data
        else:
            self.size = -1
            if self._free:
                self._free()
            self.address = create(library.ferrule_device_allocate, size).value or 0
            self._free = weakref.finalize(self, self.device.free, self.address)
            self._free.atexit = False
        self.size = size
        return self.address

    def write(self, array: Array) -> int:
        address = self.reserve(array.nbytes)
        if self.device.gpu is None:
            ctypes.memmove(address, array.ctypes.data, array.nbytes)
        else:
            check(library.ferrule_device_copy(address, ON_DEVICE, array.ctypes.data, ON_HOST, array.nbytes, None))
        return address

    def read(self, count: int) -> list[int]:
        """Its first integers, once the queued work is done."""
        array = np.empty(count, np.int64)
        if self.device.gpu is None:
            ctypes.memmove(array.ctypes.data, self.address, array.nbytes)
        else:
            check(library.ferrule_device_copy(array.ctypes.data, ON_HOST, self.address, ON_DEVICE, array.nbytes, None))
            self.device.wait()
        return list(map(int, array))
