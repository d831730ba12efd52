"""Calls an engine that negates a 2x3 array, with GPU memory that is known to it through DLPack alone."""

import ctypes
import logging
import sys
from typing import Any

import numpy as np
import pytest
from serving_models import parse

import ferrule
from ferrule._dlpack import DLTensor

cuda = ctypes.CDLL("libcuda.so.1")
new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)
CAPSULE_NAME = b"dltensor"


class DeviceArray:
    def __init__(self, host: Any, strides: tuple[int, int] = (3, 1)) -> None:
        self.address, self.streams, self.size = ctypes.c_void_p(), list[int](), ctypes.c_size_t(host.nbytes)
        assert not cuda.cuMemAlloc_v2(ctypes.byref(self.address), self.size)
        assert not cuda.cuMemcpyHtoD_v2(self.address, host.tobytes(), self.size)
        pair = ctypes.c_int64 * 2
        self.tensor = DLTensor(self.address, 2, 0, 2, 2, 32, 1, pair(*host.shape), pair(*strides), 0)

    def __dlpack_device__(self) -> tuple[int, int]:
        return 2, 0

    def __dlpack__(self, stream: int) -> object:
        self.streams.append(stream)
        return new_capsule(ctypes.addressof(self.tensor), CAPSULE_NAME, None)

    def read(self) -> list[float]:
        host = (ctypes.c_float * 6)()
        assert not cuda.cuMemcpyDtoH_v2(host, self.address, self.size)
        return list(host)


def main() -> None:
    context, stream = ctypes.c_void_p(), ctypes.c_void_p()
    assert not cuda.cuInit(0) and not cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
    assert not cuda.cuCtxPushCurrent_v2(context) and not cuda.cuStreamCreate(ctypes.byref(stream), 1)
    host = np.arange(6, dtype=np.float32).reshape(2, 3)
    arrays = x, y, transposed = DeviceArray(host), DeviceArray(host), DeviceArray(host, (1, 2))
    with ferrule.build(sys.argv[1], device="cuda", level=0) as engine:
        assert engine(x, out=y, stream=stream.value)[0] is y
        assert not cuda.cuStreamSynchronize(stream)
        assert y.read() == (-host).ravel().tolist() and x.streams == [stream.value]
        assert engine(host)[0].tolist() == (-host).tolist()
        for inputs, out, message in (transposed, y, "input 'x' must be"), (x, None, "`out`"), (x, x, "overlaps 'x'"):
            with pytest.raises(ferrule.Error, match=message):
                engine(inputs, out=out)
    text = "(float[2, 3] x) => (float[2, 3] y) <float[6] t = {1, 2, 3, 4, 5, 6}>"
    text, log = text + "{ i = Cast<to = 7>(x) y = Gather(t, i) }", []
    arrays += (bad := DeviceArray(host + 1),)
    with ferrule.build(parse(text), device="cuda", level=0, guard="off", log=lambda *line: log.append(line)) as engine:
        engine(bad, out=y, stream=stream.value)
        with pytest.raises(ferrule.errors.ValueFaultError, match="Gather"):
            engine.synchronize(stream.value)
        assert np.isnan(y.read()).all() and log[-1][0] == logging.WARNING and "Gather" in log[-1][1]
        engine(x, out=y, stream=stream.value)
        engine.synchronize(stream.value)
        assert y.read() == [1, 2, 3, 4, 5, 6]
    assert not any(cuda.cuMemFree_v2(array.address) for array in arrays) and not cuda.cuStreamDestroy_v2(stream)
    assert not cuda.cuCtxPopCurrent_v2(ctypes.byref(context))
    print("ok")


if __name__ == "__main__":
    main()
