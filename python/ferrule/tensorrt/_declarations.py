"""What this package alone needs of the public headers, as ctypes declares it."""

import ctypes
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_double, c_int, c_int32, c_int64, c_size_t, c_void_p
from typing import Any

from .._native import Dims, Tensor, library

UNSET, INTEGER, REAL, TEXT, INTEGERS, REALS, TEXTS, WEIGHTS = range(8)
TO_ENGINE, TO_NETWORK, TO_STRIDES = range(3)
MOST_AXES = 12


class Attribute(ctypes.Structure):
    _fields_ = (("name", c_char_p), ("kind", c_int), ("count", c_int64), ("values", c_void_p))


class Shape(ctypes.Structure):
    _fields_ = (("rank", c_int32), ("dims", c_int64 * MOST_AXES))


KernelTimeFunction = CFUNCTYPE(None, c_void_p, c_char_p, c_double)

_P, _OUT, _TEXT, _STATUS, _ATTRIBUTE = c_void_p, POINTER(c_void_p), c_char_p, c_int, POINTER(Attribute)
# From each name, without its prefix, to its result and then its parameters.
PROTOTYPES: dict[str, tuple[Any, ...]] = {
    **{f"{part}_set": (_STATUS, _P, _ATTRIBUTE) for part in ("network", "layer", "value")},
    **{f"{part}_get": (_STATUS, _P, _TEXT, _ATTRIBUTE) for part in ("network", "layer", "value")},
    **{f"{part}_value_count": (c_int32, _P, c_int) for part in ("network", "layer")},
    **{f"{part}_value": (_P, _P, c_int, c_int32) for part in ("network", "layer")},
    "network_create": (_STATUS, _OUT),
    "network_destroy": (None, _P),
    "network_open": (_STATUS, _P, _TEXT),
    "network_parse": (_STATUS, _P, _P, c_size_t, _TEXT),
    "network_add_input": (_STATUS, _P, _TEXT, c_int, c_int32, Dims, _OUT),
    "network_remove_input": (_STATUS, _P, _P),
    "network_add_layer": (_STATUS, _P, _TEXT, _OUT, c_int32, _OUT),
    "network_add_plugin": (_STATUS, _P, _TEXT, POINTER(Tensor), c_int32, _OUT, c_int32, c_int32, _OUT),
    "network_mark_output": (_STATUS, _P, _P, c_int),
    "network_name_weights": (_STATUS, _P, _P, _TEXT),
    "network_layer_count": (c_int32, _P),
    "network_layer": (_P, _P, c_int32),
    "network_check": (_STATUS, _P, _P),
    "network_build": (_STATUS, _P, _P, _OUT),
    "network_serialize": (_STATUS, _P, _OUT, POINTER(c_size_t)),
    "layer_set_input": (_STATUS, _P, c_int32, _P),
    "plugin_list": (_STATUS, _OUT),
    "supports_operator": (c_int, _TEXT, _TEXT, c_int32),
    "engine_convert_shape": (_STATUS, _P, _TEXT, c_int, c_int64, POINTER(Shape)),
    "engine_describe_layers": (_STATUS, _P, _OUT),
    "context_output_bound": (_STATUS, _P, _TEXT, POINTER(c_size_t)),
    "context_profile": (_STATUS, _P, _P, KernelTimeFunction, _P),
    "stream_record": (_STATUS, _P, _P),
}

for name, (result, *parameters) in PROTOTYPES.items():
    function = getattr(library, f"ferrule_{name}")
    function.restype, function.argtypes = result, parameters
