"""The public headers, as ctypes declares them. Calls release the GIL."""

import ctypes
import json
import os
from collections.abc import Sequence
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_double, c_int, c_int32, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any

from .errors import BY_STATUS, Error, InvalidArgumentError

INPUT, OUTPUT, DEFAULTED_INPUT = 0, 1, 2
ON_HOST, ON_DEVICE = 0, 1
OPEN_EXTENT = 2**31 - 1
Dims = POINTER(c_int64)


class Tensor(ctypes.Structure):
    _fields_ = (("name", c_char_p), ("dtype", c_int), ("rank", c_int32), ("dims", Dims), ("data", c_void_p))


class TensorInfo(ctypes.Structure):
    _fields_ = (
        ("struct_size", c_size_t),
        ("name", c_char_p),
        ("dtype", c_int),
        ("rank", c_int32),
        ("dims", Dims),
        ("kind", c_int),
        ("role", c_int),
    )


class TimingOptions(ctypes.Structure):
    _fields_ = (
        ("struct_size", c_size_t),
        ("iterations", c_int32),
        ("duration_ms", c_double),
        ("warm_up_ms", c_double),
        ("transfers", c_int32),
        ("no_graph", c_int32),
        ("per_kernel", c_int32),
    )


LogFunction = CFUNCTYPE(None, c_void_p, c_int, c_char_p)
ProgressFunction = CFUNCTYPE(c_int, c_void_p, c_char_p, c_int64, c_int64)
InterruptFunction = CFUNCTYPE(c_int, c_void_p)
AllocateFunction = CFUNCTYPE(c_void_p, c_void_p, c_char_p, c_size_t)

_P, _OUT, _TEXT, _TENSORS, _STATUS = c_void_p, POINTER(c_void_p), c_char_p, POINTER(Tensor), c_int
# From each name, without its prefix, to its result and then its parameters.
PROTOTYPES: dict[str, tuple[Any, ...]] = {
    "version": (_TEXT,),
    "last_error": (_TEXT,),
    "free": (None, _P),
    "set_interrupt": (None, InterruptFunction, _P),
    "parse_shapes": (_STATUS, _TEXT, POINTER(_TENSORS), POINTER(c_int32)),
    "dtype_name": (_TEXT, c_int),
    "model_open": (_STATUS, _TEXT, _OUT),
    "model_parse": (_STATUS, _P, c_size_t, _TEXT, _OUT),
    "model_destroy": (None, _P),
    "model_file": (_TEXT, _P, c_int32),
    "model_tensor_count": (c_int32, _P, c_int),
    "model_tensor_info": (_STATUS, _P, c_int, c_int32, POINTER(TensorInfo)),
    "options_create": (_STATUS, _OUT),
    "options_destroy": (None, _P),
    "options_set": (_STATUS, _P, _TEXT, _TEXT),
    "options_set_shape_range": (_STATUS, _P, c_int32, _TEXT, c_int32, Dims, Dims, Dims),
    "options_add_sample": (_STATUS, _P, _TENSORS, c_int32),
    "options_set_log": (None, _P, LogFunction, _P),
    "options_set_progress": (None, _P, ProgressFunction, _P),
    "plugin_load": (_STATUS, _TEXT),
    "build": (_STATUS, _P, _P, _OUT),
    "engine_save": (_STATUS, _P, _TEXT),
    "engine_serialize": (_STATUS, _P, _OUT, POINTER(c_size_t)),
    "engine_load": (_STATUS, _TEXT, _P, _OUT),
    "engine_deserialize": (_STATUS, _P, c_size_t, _P, _OUT),
    "engine_destroy": (None, _P),
    "engine_uses_gpu": (c_int, _P),
    "engine_may_wait": (c_int, _P),
    "engine_tensor_count": (c_int32, _P, c_int),
    "engine_tensor_info": (_STATUS, _P, c_int, c_int32, POINTER(TensorInfo)),
    "engine_profile_count": (c_int32, _P),
    "engine_shape_range": (_STATUS, _P, c_int32, _TEXT, Dims, Dims, Dims),
    "engine_describe": (_STATUS, _P, _OUT),
    "engine_verify": (_STATUS, _P, _P, _P, _OUT),
    "engine_refit": (_STATUS, _P, _P, _TENSORS, c_int32, _P, _OUT),
    "context_create": (_STATUS, _P, _OUT),
    "context_destroy": (None, _P),
    "context_set_profile": (_STATUS, _P, c_int32),
    "context_set_shape": (_STATUS, _P, _TEXT, c_int32, Dims),
    "context_get_shape": (_STATUS, _P, _TEXT, Dims),
    "context_set_address": (_STATUS, _P, _TEXT, _P),
    "context_set_value": (_STATUS, _P, _TEXT, _P),
    "context_set_state": (_STATUS, _P, _P, c_int32),
    "context_set_allocator": (None, _P, AllocateFunction, _P),
    "context_memory_size": (_STATUS, _P, POINTER(c_size_t)),
    "context_set_memory": (_STATUS, _P, _P, c_size_t),
    "context_set_run_counter": (None, _P, c_int64),
    "context_enqueue": (_STATUS, _P, _P),
    "context_status": (_STATUS, _P),
    "context_set_log": (None, _P, LogFunction, _P),
    "context_run": (_STATUS, _P, _TENSORS, c_int32, POINTER(_TENSORS)),
    "context_seed_inputs": (_STATUS, _P, POINTER(_TENSORS)),
    "context_time": (_STATUS, _P, _TENSORS, c_int32, POINTER(TimingOptions), _OUT),
    "state_create": (_STATUS, _P, c_int32, c_int64, _OUT),
    "state_destroy": (None, _P),
    "state_get_lengths": (_STATUS, _P, Dims, _P),
    "state_reset": (_STATUS, _P, _P),
    "state_truncate": (_STATUS, _P, Dims, _P),
    "state_reorder": (_STATUS, _P, POINTER(c_int32), _P),
    "device_count": (c_int32,),
    "device_current": (c_int32,),
    "device_enter": (_STATUS, c_int32),
    "device_leave": (None,),
    "device_allocate": (_STATUS, c_size_t, _OUT),
    "device_free": (None, _P),
    "device_copy": (_STATUS, _P, c_int, _P, c_int, c_size_t, _P),
    "stream_wait": (_STATUS, _P),
}


def find_library() -> str:
    """The one that FERRULE_LIBRARY names, the wheel's, a checkout's or the system's."""
    name, package = "libferrule.so.0", Path(__file__).resolve().parent
    places = [package / "lib" / name, package.parents[1] / "build" / name]
    return os.environ.get("FERRULE_LIBRARY") or next((str(place) for place in places if place.exists()), name)


def load_library() -> ctypes.CDLL:
    try:
        loaded = ctypes.CDLL(find_library())
    except OSError as error:
        raise ImportError(f"cannot load Ferrule's library: {error}. Run make, or set FERRULE_LIBRARY") from error
    for name, (result, *parameters) in PROTOTYPES.items():
        function = getattr(loaded, f"ferrule_{name}")
        function.restype, function.argtypes = result, parameters
    return loaded


library = load_library()


def check(status: int) -> None:
    if status:
        raise BY_STATUS.get(status, Error)(library.ferrule_last_error().decode(errors="replace"))


def encode(text: str | os.PathLike[str]) -> bytes:
    """Names and paths need not be UTF-8, and survive the way there and back."""
    encoded = text.encode(errors="surrogateescape") if isinstance(text, str) else os.fsencode(text)
    if b"\0" in encoded:
        raise InvalidArgumentError(f"{text!r} has a null character")
    return encoded


def decode(text: bytes) -> str:
    return text.decode(errors="surrogateescape")


def dims_of(shape: Sequence[int]) -> ctypes.Array[c_int64]:
    if any(not -(2**63) <= extent < 2**63 for extent in shape):
        raise InvalidArgumentError(f"the shape {tuple(shape)} does not fit in 64 bits")
    return (c_int64 * max(len(shape), 1))(*shape)


def create(function: Any, *arguments: Any) -> c_void_p:
    """Calls a function whose last parameter receives a pointer."""
    result = c_void_p()
    check(function(*arguments, ctypes.byref(result)))
    return result


def take_json(text: c_void_p) -> Any:
    try:
        return json.loads(ctypes.string_at(text))
    finally:
        library.ferrule_free(text)
