"""Small models with the layers of real ones, for tests of what happens round a build or a run."""

import numpy as np
import onnx
from harness import Array, make_model
from kernel_checks import conv, normal
from onnx import helper

IMAGE_RANGES = ["--min-shape", "x=1x3x8x8", "--opt-shape", "x=2x3x8x8", "--max-shape", "x=5x3x8x8"]
TEXT_RANGES = ["--min-shape", "x=1x1x2x32", "--opt-shape", "x=2x1x9x32", "--max-shape", "x=3x1x12x32"]


def image_model(seed: int = 0) -> onnx.ModelProto:
    rng = np.random.default_rng(seed)
    constants: dict[str, Array] = {}
    nodes = [
        conv(rng, constants, "x", "stem", 3, 32, (3, 3), pads=[1] * 4, strides=[2, 2]),
        helper.make_node("Relu", ["stem"], ["r"]),
        conv(rng, constants, "r", "c", 32, 32, (3, 3), pads=[1] * 4),
        helper.make_node("Add", ["c", "r"], ["sum"]),
        helper.make_node("GlobalAveragePool", ["sum"], ["y"]),
    ]
    return make_model(nodes, {"x": normal(rng, 1, 3, 8, 8)}, ["y"], constants, shapes={"x": ["n", 3, 8, 8]})


def text_model() -> onnx.ModelProto:
    """Attention and a normalisation, and then a result whose size depends on data and on random numbers."""
    rng = np.random.default_rng(0)
    nodes = [
        helper.make_node("MatMul", ["x", "w"], ["q"]),
        helper.make_node("Attention", ["q", "x", "x"], ["a"]),
        helper.make_node("LayerNormalization", ["a", "gain"], ["y"]),
        helper.make_node("RandomUniformLike", ["y"], ["noise"], seed=1.0),
        helper.make_node("Greater", ["y", "noise"], ["above"]),
        helper.make_node("NonZero", ["above"], ["places"]),
    ]
    constants = {"w": normal(rng, 32, 32, scale=0.2), "gain": normal(rng, 32)}
    feed = {"x": normal(rng, 1, 1, 2, 32)}
    return make_model(nodes, feed, ["y", "places"], constants, opset=23, shapes={"x": ["n", 1, "length", 32]})
