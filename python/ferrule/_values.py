"""ONNX sequences and optionals, to and from the several tensors that each crosses the API as."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ._tensors import Array, TensorInfo, to_numpy


def flatten_value(declared: TensorInfo, value: Any, parts: Mapping[str, TensorInfo]) -> dict[str, Any]:
    """A sequence is a list, and an absent optional is None. `parts` are the engine's inputs, if there is one yet."""
    name, tensors = declared.name, {}
    if declared.kind.startswith("optional"):
        tensors[f"{name}.present"] = np.array(value is not None)
    if declared.kind.endswith("sequence"):
        items = [to_numpy(name, item, declared.dtype) for item in ([] if value is None else value)]
        known = parts.get(f"{name}.shapes")
        rank = max((x.ndim for x in items), default=max(known.shape[1], 0) if known and known.shape else 0)
        rows = [(*x.shape, *[-1] * (rank - x.ndim)) for x in items]
        tensors[f"{name}.shapes"] = np.array(rows, np.int64).reshape(len(items), rank)
        value = np.concatenate([np.empty(0, declared.dtype), *(x.ravel() for x in items)])
    elif value is None and tensors:
        value = np.zeros([abs(extent) for extent in declared.shape or ()], declared.dtype)
    return {name: value, **tensors}


def restore_value(declared: TensorInfo, tensors: Mapping[str, Array]) -> Array | Sequence[Array] | None:
    name = declared.name
    if declared.kind.startswith("optional") and not tensors[f"{name}.present"]:
        return None
    if not declared.kind.endswith("sequence"):
        return tensors[name]
    items, start = [], 0
    for row in tensors[f"{name}.shapes"].tolist():
        shape = [extent for extent in row if extent >= 0]
        items.append(tensors[name][start : start + math.prod(shape)].reshape(shape))
        start += math.prod(shape)
    return items
