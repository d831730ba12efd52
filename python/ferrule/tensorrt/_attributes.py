"""The C API's networks, and their attributes in Python's types."""

import ctypes
import operator
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np

from .._lifetime import Handle
from .._native import Tensor, check, decode, dims_of, encode, library
from ..errors import InvalidArgumentError
from ._basics import Dims, Sealed, Weights
from ._declarations import INTEGER, INTEGERS, REAL, REALS, TEXT, TEXTS, UNSET, WEIGHTS, Attribute
from ._enums import Choice, DataType, data_type_of
from ._memory import host_bytes

if TYPE_CHECKING:
    from ._network import INetworkDefinition


class NativeNetwork:
    """Threads take turns with it. While it is built, which calls back into the script, nothing else may use it."""

    def __init__(self) -> None:
        self.handle = Handle(library.ferrule_network_destroy)
        check(library.ferrule_network_create(self.handle.out))
        self.lock, self._is_held = threading.RLock(), False

    @contextmanager
    def turn(self) -> Iterator[Handle]:
        with self.lock:
            if self._is_held:
                raise InvalidArgumentError("a network cannot be used while it is being built")
            yield self.handle

    @contextmanager
    def held(self) -> Iterator[Handle]:
        with self.turn():
            self._is_held = True
        try:
            yield self.handle
        finally:
            self._is_held = False

    def call(self, function: Any, *arguments: Any) -> None:
        with self.turn():
            check(function(*arguments))

    def set(self, function: Any, part: Any, name: str, value: Any) -> None:
        kind, count, data = pack(value)
        self.call(function, part, Attribute(encode(name), kind, count, ctypes.addressof(data)))

    def get(self, function: Any, part: Any, name: str) -> Any:
        attribute = Attribute()
        with self.turn():
            check(function(part, encode(name), attribute))
            return unpack(attribute)


def pack(value: Any) -> tuple[int, int, Any]:
    """The attribute's kind, its count, and an object of ctypes that holds its values."""
    if value is None:
        return UNSET, 0, ctypes.c_char()
    if isinstance(value, str):
        return TEXT, 1, ctypes.create_string_buffer(encode(value))
    if isinstance(value, float):
        return REAL, 1, ctypes.c_double(value)
    if isinstance(value, int):
        return INTEGER, 1, dims_of([value])
    if isinstance(value, Weights):
        return WEIGHTS, 1, Tensor(b"", value.dtype.onnx_type, 1, dims_of([value.size]), value._bytes().ctypes.data)
    if isinstance(value, Dims):
        return INTEGERS, len(value), dims_of(value)
    if value and isinstance(value[0], str):
        return TEXTS, len(value), (ctypes.c_char_p * len(value))(*map(encode, value))
    return REALS, len(value), (ctypes.c_double * len(value))(*value)


def unpack(a: Attribute) -> Any:
    """Lists come as lists, and weights as copies."""
    if a.kind == UNSET:
        return None
    if a.kind == TEXT:
        return decode(ctypes.string_at(a.values))
    if a.kind == WEIGHTS:
        tensor = Tensor.from_address(a.values)
        weights = Weights(data_type_of(tensor.dtype), tensor.data, np.prod(tensor.dims[: tensor.rank], dtype=int))
        return weights._elements(host_bytes(weights._address, weights.nbytes, "weights").copy())
    element: Any = {REAL: ctypes.c_double, REALS: ctypes.c_double, TEXTS: ctypes.c_char_p}.get(a.kind, ctypes.c_int64)
    items = list((element * a.count).from_address(a.values)) if a.count else []
    return items[0] if a.kind in (INTEGER, REAL) else list(map(decode, items)) if a.kind == TEXTS else items


# ---- The sorts of attribute. Each converts a script's value, and raises TypeError as TensorRT's bindings do. ----


def text(value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError(f"text is needed, not {type(value).__name__}")
    return value


def reals(values: Any) -> list[float]:
    return [float(value) for value in values]


def number(value: Any) -> int | float:
    item = np.asarray(value).item()
    return item if isinstance(item, int) else float(item)


def layer_weights(value: Any) -> Weights:
    weights = Weights(value)
    if weights.dtype == DataType.DOUBLE and weights.size:
        raise TypeError("a layer's weights cannot be float64: convert them to float32")
    return weights


def to_attribute(sort: Any, value: Any) -> Any:
    if sort is Weights:
        return layer_weights(value)
    if not (isinstance(sort, type) and issubclass(sort, Choice)):
        return operator.index(value) if sort is int else sort(value)
    if isinstance(value, Choice) and not isinstance(value, sort):
        raise TypeError(f"{sort.__name__} is needed, not {value}")
    return DataType(value).onnx_type if sort is DataType else int(sort(value))


def from_attribute(sort: Any, value: Any) -> Any:
    if sort is DataType:
        return data_type_of(value) if value else DataType.FLOAT
    if sort is Weights:
        return np.empty(0, np.float32) if value is None else value
    return sort(value if value is not None else {text: "", reals: (), Dims: ()}.get(sort, 0))


class Field(property):
    """One of the C API's attributes, which has the field's name unless it is given another."""

    def __init__(self, sort: Callable[..., Any], key: str = "") -> None:
        super().__init__(self.read, self.write)
        self.sort, self.key = sort, key

    def __set_name__(self, _: type, name: str) -> None:
        self.key = self.key or name

    def read(self, part: "Part") -> Any:
        return from_attribute(self.sort, part._get(self.key))

    def write(self, part: "Part", value: Any) -> None:
        part._set(self.key, to_attribute(self.sort, value))


class Part(Sealed):
    """A layer or a tensor. A change that fails is reported, and the network then refuses to be built."""

    _getter: Any
    _setter: Any
    name = Field(text)

    def __init__(self, network: "INetworkDefinition", pointer: int) -> None:
        self._network, self._pointer = network, pointer

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Part) and other._pointer == self._pointer

    def __hash__(self) -> int:
        return self._pointer

    def _get(self, name: str) -> Any:
        return self._network._guarded(None, self._network._native.get, self._getter, self._pointer, name)

    def _set(self, name: str, value: Any) -> bool:
        return self._network._changes(self._network._native.set, self._setter, self._pointer, name, value)


def only(default: Any, what: str) -> property:
    """A property that is refused any other value."""
    return property(lambda _: default, lambda part, value: value == default or part._network._refuse(what))
