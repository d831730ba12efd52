"""Models of one node, for tests of operators."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from harness import Array, Feed, make_model
from onnx import helper
from onnx.reference import ReferenceEvaluator


def node_model(
    op_type: str,
    inputs: str,
    feed: Feed,
    constants: Feed | None = None,
    *,
    outputs: str = "y",
    opset: int = 21,
    shapes: Mapping[str, Sequence[int | str]] | None = None,
    **attributes: Any,
) -> onnx.ModelProto:
    """`inputs` and `outputs` are names with commas between; an empty name is an absent one."""
    results = outputs.split(",")
    node = helper.make_node(op_type, inputs.split(",") if inputs else [], results, **attributes)
    return make_model([node], feed, [name for name in results if name], constants, opset, shapes)


def with_reference(model: onnx.ModelProto, feed: Feed) -> tuple[Feed, Any]:
    """A data set from ONNX's reference implementation, for what ONNX Runtime lacks."""
    return feed, ReferenceEvaluator(model).run(None, dict(feed))


def normal(rng: np.random.Generator, *shape: int) -> Array:
    return np.asarray(rng.standard_normal(shape), np.float32)


def floats(values: Any) -> Array:
    return np.asarray(values, np.float32)


def ints(values: Any) -> Array:
    return np.asarray(values, np.int64)
