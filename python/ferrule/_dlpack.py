"""Reads what a DLPack capsule says about its tensor."""

import ctypes
from ctypes import POINTER, c_int32, c_int64, c_uint8, c_uint16, c_uint64, c_void_p
from typing import Any

HOST_DEVICES = (1, 3)  # ordinary and pinned memory
CUDA_DEVICES = (2, 13)  # device and managed memory
FAMILIES = {0: "int", 1: "uint", 2: "float", 4: "bfloat"}
SINGLE_TYPES = {6: "bool", 10: "float8_e4m3fn", 11: "float8_e4m3fnuz", 12: "float8_e5m2", 13: "float8_e5m2fnuz"}
LEGACY_DEFAULT_STREAM = 1


class DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("rank", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )


_capsule_pointer = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Borrowed:
    """An array on a GPU, made ready for work on `stream`. The capsule is not consumed: it frees itself with this."""

    def __init__(self, array: Any, stream: int) -> None:
        self.array, self.capsule = array, array.__dlpack__(stream=stream or LEGACY_DEFAULT_STREAM)
        tensor = DLTensor.from_address(_capsule_pointer(self.capsule, b"dltensor"))
        self.address: int = (tensor.data or 0) + tensor.byte_offset
        self.shape = tuple(tensor.shape[: tensor.rank])
        self.dtype = SINGLE_TYPES.get(tensor.code) or f"{FAMILIES.get(tensor.code, 'unknown')}{tensor.bits}"
        if tensor.lanes != 1:
            self.dtype += f"x{tensor.lanes}"
        self.dense, step = True, 1
        for axis in reversed(range(tensor.rank if tensor.strides and all(self.shape) else 0)):
            self.dense &= self.shape[axis] == 1 or tensor.strides[axis] == step
            step *= self.shape[axis]
