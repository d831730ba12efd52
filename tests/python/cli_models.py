"""Small models for tests of the command line."""

import struct
import zlib
from collections.abc import Sequence

import numpy as np
import onnx
from harness import Array, make_model
from numpy.typing import DTypeLike
from onnx import helper


def identity(shape: Sequence[int | str], dtype: DTypeLike = np.float32, name: str = "x") -> onnx.ModelProto:
    """Shows what the command line fed it."""
    node = helper.make_node("Identity", [name], ["y"])
    return make_model([node], {name: np.zeros((), dtype)}, ["y"], shapes={name: shape})


def deep_png(levels: Array) -> bytes:
    """A 16-bit picture of 1 to 4 channels, of which Pillow writes only the first kind."""
    height, width, channels = levels.shape
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in levels)
    header = struct.pack(">IIBB3x", width, height, 16, (0, 4, 2, 6)[channels - 1])
    chunks = b"IHDR" + header, b"IDAT" + zlib.compress(rows), b"IEND"
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks
    )


def weighted_sum() -> onnx.ModelProto:
    """y = 2 * a + b:0, both [n, 3]. The second name has a colon, as TensorFlow's do."""
    nodes = [
        helper.make_node("Mul", ["a", "two"], ["doubled"], "double"),
        helper.make_node("Add", ["doubled", "b:0"], ["y"], "add"),
    ]
    zero: Array = np.zeros((), np.float32)
    return make_model(
        nodes, {"a": zero, "b:0": zero}, ["y"], {"two": zero + 2}, shapes={"a": ["n", 3], "b:0": ["n", 3]}
    )


def colour_classifier(batch: int | str = "n") -> onnx.ModelProto:
    """Scores red, green and blue by their mean in an 8 by 8 picture."""
    nodes = [
        helper.make_node("GlobalAveragePool", ["x"], ["means"], "pool"),
        helper.make_node("Flatten", ["means"], ["y"], "flatten"),
    ]
    return make_model(nodes, {"x": np.zeros((), np.float32)}, ["y"], shapes={"x": [batch, 3, 8, 8]})
