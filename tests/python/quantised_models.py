"""Small networks for the tests of quantisation."""

from pathlib import Path
from typing import Any

import numpy as np
import onnx
from harness import Array, make_model
from kernel_checks import conv, normal
from onnx import helper

node = helper.make_node


def residual_network(rng: np.random.Generator, batch: int | str = 1, outlier: float = 1, opset: int = 17) -> Any:
    """A stem, a block with a projected shortcut, a plain block and a classifier.

    `outlier` scales one channel of a tensor, and the layer that reads it undoes that.
    """
    constants: dict[str, Array] = {}
    pads = {"pads": [1] * 4}
    nodes = [
        conv(rng, constants, "x", "stem", 3, 16, (3, 3), False, **pads),
        node("Relu", ["stem"], ["stem_relu"]),
        node("MaxPool", ["stem_relu"], ["pool"], kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4),
        conv(rng, constants, "pool", "a1", 16, 32, (3, 3), False, **pads),
        node("Relu", ["a1"], ["a1_relu"]),
        conv(rng, constants, "a1_relu", "a2", 32, 32, (3, 3), False, **pads),
        conv(rng, constants, "pool", "shortcut", 16, 32, (1, 1)),
        node("Add", ["a2", "shortcut"], ["a"]),
        node("Relu", ["a"], ["a_relu"]),
        conv(rng, constants, "a_relu", "b1", 32, 32, (1, 1)),
        node("Add", ["b1", "a_relu"], ["b"]),
        node("Relu", ["b"], ["b_relu"]),
        node("GlobalAveragePool", ["b_relu"], ["mean"]),
        node("Flatten", ["mean"], ["flat"]),
        node("Gemm", ["flat", "fc_w", "fc_b"], ["y"], name="fc", transB=1),
    ]
    constants |= {"fc_w": normal(rng, 10, 32, scale=0.2), "fc_b": normal(rng, 10, scale=0.1)}
    constants["a1_w"][3] *= outlier
    constants["a1_b"][3] = abs(constants["a1_b"][3]) * outlier
    constants["a2_w"][:, 3] /= outlier
    return make_model(nodes, {"x": pictures(rng, 1)}, ["y"], constants, opset, {"x": [batch, 3, 12, 12]})


def pictures(rng: np.random.Generator, count: int) -> Array:
    return normal(rng, count, 3, 12, 12) + normal(rng, count, 3, 1, 1)


def encoder_layer(rng: np.random.Generator, batch: int = 2) -> onnx.ModelProto:
    """Attention and a feed-forward block on [batch, 16, 64], with the batch written into its reshapes."""
    constants: dict[str, Array] = {
        "split": np.array([batch, 16, 2, 32]),
        "join": np.array([batch, 16, 64]),
        "root": np.array(32**-0.5, np.float32),
        "gamma": 1 + normal(rng, 64, scale=0.1),
        "beta": normal(rng, 64, scale=0.1),
    }

    def linear(source: str, result: str, channels: int, columns: int) -> list[onnx.NodeProto]:
        constants[f"{result}_w"] = normal(rng, channels, columns, scale=channels**-0.5)
        constants[f"{result}_b"] = normal(rng, columns, scale=0.1)
        product = node("MatMul", [source, f"{result}_w"], [f"{result}_p"], name=result)
        return [product, node("Add", [f"{result}_p", f"{result}_b"], [result])]

    nodes = [node("LayerNormalization", ["x", "gamma", "beta"], ["normal"])]
    for name, order in {"q": [0, 2, 1, 3], "k": [0, 2, 3, 1], "v": [0, 2, 1, 3]}.items():
        nodes += linear("normal", name, 64, 64)
        nodes += [
            node("Reshape", [name, "split"], [f"{name}4"]),
            node("Transpose", [f"{name}4"], [f"{name}h"], perm=order),
        ]
    nodes += [
        node("MatMul", ["qh", "kh"], ["products"], name="scores"),
        node("Mul", ["products", "root"], ["scores"]),
        node("Softmax", ["scores"], ["weights"]),
        node("MatMul", ["weights", "vh"], ["heads"]),
        node("Transpose", ["heads"], ["rows"], perm=[0, 2, 1, 3]),
        node("Reshape", ["rows", "join"], ["joined"]),
        *linear("joined", "out", 64, 64),
        node("Add", ["out", "x"], ["stream"]),
        *linear("stream", "up", 64, 128),
        node("Relu", ["up"], ["active"]),
        *linear("active", "down", 128, 64),
        node("Add", ["down", "stream"], ["y"]),
    ]
    return make_model(nodes, {"x": normal(rng, batch, 16, 64)}, ["y"], constants, 17)


def save_samples(folder: Path, *arrays: Array) -> Path:
    folder.mkdir(exist_ok=True)
    for index, array in enumerate(arrays):
        np.save(folder / f"{index}.npy", array)
    return folder


def spread_error(actual: Array, expected: Array) -> float:
    """The error as Ferrule's budget measures it: against each row's spread round its mean."""
    rows = expected.reshape(len(expected), -1)
    return float(np.linalg.norm(actual - expected) / np.linalg.norm(rows - rows.mean(axis=1, keepdims=True)))


def reasons(report: Any) -> dict[str, str]:
    """Why each layer that runs in floats does."""
    return {layer["node"]: layer["reason"] for layer in report["quantisation"]["layers"] if layer["reason"]}


def narrow_kernels(report: Any) -> list[Any]:
    """The kernels that multiply 8-bit operands on tensor cores."""
    return [kernel for kernel in report["kernels"] if {"u8", "i8", "e4m3fn"} & set(kernel["configuration"].split())]
