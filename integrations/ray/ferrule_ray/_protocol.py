"""The HTTP bodies of the Open Inference Protocol (KServe's v2), with the binary tensors that Triton's clients send."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

import ferrule
from ferrule.errors import InvalidArgumentError, UnsupportedError

Array = NDArray[Any]
HEADER_LENGTH = "Inference-Header-Content-Length"
TYPE_NAMES = {
    **{f"{sign}int{bits}": f"{sign.upper()}INT{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)},
    **{f"float{bits}": f"FP{bits}" for bits in (16, 32, 64)},
    "bfloat16": "BF16",
    "bool": "BOOL",
}


@dataclass(frozen=True)
class Request:
    inputs: dict[str, Array]
    outputs: dict[str, bool]  # those that are wanted, and whether as binary data
    id: str | None


def describe_tensors(infos: Sequence[ferrule.TensorInfo]) -> list[dict[str, Any]]:
    for info in infos:
        if info.dtype.name not in TYPE_NAMES:
            raise UnsupportedError(f"'{info.name}' is {info.dtype}, which the protocol lacks")
    return [{"name": x.name, "datatype": TYPE_NAMES[x.dtype.name], "shape": list(x.shape or ())} for x in infos]


def field(owner: Any, where: str, name: str, kind: type, default: Any = ...) -> Any:
    if not isinstance(owner, dict):
        raise InvalidArgumentError(f"{where} is not a JSON object")
    if name not in owner and default is not ...:
        return default
    if type(owner.get(name)) is not kind:
        word = {list: "an array", dict: "an object", str: "a string", int: "an integer", bool: "true or false"}[kind]
        raise InvalidArgumentError(f"{where} needs '{name}' to be {word}")
    return owner[name]


def parameter(owner: Any, where: str, name: str, kind: type, default: Any) -> Any:
    parameters = field(owner, where, "parameters", dict, {})
    for unsupported in parameters.keys() & {"shared_memory_region", "classification"}:
        raise InvalidArgumentError(f"{where} has the parameter '{unsupported}', which this server lacks")
    return field(parameters, where, name, kind, default)


def from_json(data: list[Any], dtype: np.dtype[Any], where: str) -> Array:
    """Flat or nested. Floats are rounded to the type; any other value must be exact."""
    values = np.array(data, object).reshape(-1)
    allowed: set[type] = {bool} if dtype.kind == "b" else {int} if dtype.kind in "iu" else {int, float}
    if not set(map(type, values)) <= allowed:
        raise InvalidArgumentError(f"the data of {where} is not a regular array of {TYPE_NAMES[dtype.name]} values")
    try:
        with np.errstate(over="raise"):
            return np.array(values.tolist(), dtype)
    except (OverflowError, FloatingPointError, TypeError):
        raise InvalidArgumentError(f"{where} has a value that {TYPE_NAMES[dtype.name]} cannot hold") from None


def read_input(entry: Any, info: ferrule.TensorInfo, binary: memoryview) -> tuple[Array, memoryview]:
    """Returns the tensor, and what is left of the binary data."""
    where, wanted = f"input '{info.name}'", TYPE_NAMES[info.dtype.name]
    if (given := field(entry, where, "datatype", str)) != wanted:
        raise InvalidArgumentError(f"{where} is {given}, not {wanted}")
    shape, rank = field(entry, where, "shape", list), len(info.shape or ())
    if len(shape) != rank or not all(type(extent) is int and 0 <= extent < 2**63 for extent in shape):
        raise InvalidArgumentError(f"the shape of {where} must be {rank} integers, none of them negative")
    count, size = math.prod(shape), parameter(entry, where, "binary_data_size", int, None)
    if size is None:
        values = from_json(field(entry, where, "data", list), info.dtype, where)
    elif size != count * info.dtype.itemsize:
        raise InvalidArgumentError(f"{where} has {size} bytes, but its shape needs {count * info.dtype.itemsize}")
    elif size > len(binary):
        raise InvalidArgumentError(f"the body ends within the binary data of {where}")
    else:
        raw, binary = np.frombuffer(binary[:size], np.uint8), binary[size:]
        values = raw != 0 if info.dtype.kind == "b" else raw.view(info.dtype)
    if values.size != count:
        raise InvalidArgumentError(f"{where} has {values.size} values, but its shape needs {count}")
    try:
        return values.reshape(shape), binary
    except ValueError:  # no elements, with other extents that are past counting
        raise InvalidArgumentError(f"the shape of {where} is too large") from None


def by_name(entries: list[Any], side: str, infos: Sequence[ferrule.TensorInfo]) -> dict[str, Any]:
    names, found = [info.name for info in infos], {}
    for entry in entries:
        name = field(entry, f"an {side}", "name", str)
        if name not in names:
            raise InvalidArgumentError(f"there is no {side} '{name[:200]}'; there are {', '.join(names)}")
        if name in found:
            raise InvalidArgumentError(f"{side} '{name}' is given twice")
        found[name] = entry
    return found


def decode(body: bytes, header_length: str | None, engine: ferrule.Engine) -> Request:
    length = len(body)
    if header_length is not None:
        length = int(header_length) if header_length.isdecimal() and len(header_length) < 20 else -1
    if not 0 <= length <= len(body):
        raise InvalidArgumentError(f"{HEADER_LENGTH} must be a number from 0 to the body's {len(body)} bytes")
    try:
        header = json.loads(body[:length])
    except (ValueError, RecursionError) as error:
        raise InvalidArgumentError(f"the request is not JSON: {error}") from None
    where, infos = "the request", {info.name: info for info in engine.inputs}
    inputs, binary = {}, memoryview(body)[length:]
    for name, entry in by_name(field(header, where, "inputs", list), "input", engine.inputs).items():
        inputs[name], binary = read_input(entry, infos[name], binary)
    for name in infos.keys() - inputs.keys():
        raise InvalidArgumentError(f"input '{name}' is missing")
    if len(binary):
        raise InvalidArgumentError(f"the body has {len(binary)} bytes that belong to no input")
    all_binary = parameter(header, where, "binary_data_output", bool, False)
    asked = by_name(field(header, where, "outputs", list, []), "output", engine.outputs)
    outputs = {name: parameter(x, f"output '{name}'", "binary_data", bool, all_binary) for name, x in asked.items()}
    every_output = {info.name: all_binary for info in engine.outputs}
    return Request(
        {name: inputs[name] for name in infos}, outputs or every_output, field(header, where, "id", str, None)
    )


def encode(model: str, request: Request, results: Mapping[str, Array]) -> tuple[bytes, dict[str, str]]:
    """Returns the body and its HTTP headers."""
    entries, pieces = [], []
    for name, is_binary in request.outputs.items():
        y = results[name]
        entry: dict[str, Any] = {"name": name, "datatype": TYPE_NAMES[y.dtype.name], "shape": y.shape}
        if is_binary:
            pieces.append(y.tobytes())
            entry["parameters"] = {"binary_data_size": y.nbytes}
        else:
            entry["data"] = y.ravel().tolist()
        entries.append(entry)
    identity = {} if request.id is None else {"id": request.id}
    header = json.dumps({"model_name": model, **identity, "outputs": entries}).encode()
    if not pieces:
        return header, {"Content-Type": "application/json"}
    return b"".join([header, *pieces]), {"Content-Type": "application/octet-stream", HEADER_LENGTH: str(len(header))}
