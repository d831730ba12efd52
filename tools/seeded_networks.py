"""ResNets and BERT with seeded weights, written straight as ONNX: they need neither a framework nor a download."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

Array = NDArray[Any]


class Network:
    def __init__(self) -> None:
        self.rng = np.random.default_rng(0)
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []

    def normal(self, *shape: int, scale: float) -> Array:
        return self.rng.standard_normal(shape, np.float32) * np.float32(scale)

    def add(self, op_type: str, *inputs: str | Array, **attributes: Any) -> str:
        name, names = f"{op_type}_{len(self.nodes)}", []
        for index, value in enumerate(inputs):
            names.append(value if isinstance(value, str) else f"{name}_{index}")
            if not isinstance(value, str):
                self.constants.append(numpy_helper.from_array(value, names[-1]))
        self.nodes.append(helper.make_node(op_type, names, [name], name=name, **attributes))
        return name

    def model(self, element: int, shape: Sequence[int]) -> onnx.ModelProto:
        inputs = [helper.make_tensor_value_info("x", element, shape)]
        outputs = [helper.make_tensor_value_info(self.nodes[-1].output[0], TensorProto.FLOAT, None)]
        graph = helper.make_graph(self.nodes, "seeded", inputs, outputs, self.constants)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=9)


def resnet(depths: Sequence[int], batch: int, outliers: float = 0, side: int = 224) -> onnx.ModelProto:
    """A bottleneck ResNet. That share of each tensor's channels is 100 times larger, and its readers undo that."""
    net = Network()

    def gains(channels: int) -> Array:
        return np.where(net.rng.random(channels) < outliers, 100, 1).astype(np.float32)

    def conv(x: str, before: Array, after: Array, taps: int, stride: int = 1, power: float = 2) -> str:
        w = net.normal(len(after), len(before), taps, taps, scale=(power / (len(before) * taps * taps)) ** 0.5)
        w *= after[:, None, None, None] / before[:, None, None]
        bias = net.normal(len(after), scale=0.05) * after
        return net.add("Conv", x, w, bias, strides=[stride] * 2, pads=[taps // 2] * 4)

    stream = gains(64)
    x = net.add("Relu", conv("x", np.ones(3, np.float32), stream, 7, 2))
    x = net.add("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for stage, depth in enumerate(depths):
        for block in range(depth):
            first, second = gains(64 << stage), gains(64 << stage)
            result, stride = (stream, 1) if block else (gains(256 << stage), 2 if stage else 1)
            y = net.add("Relu", conv(x, stream, first, 1))
            y = net.add("Relu", conv(y, first, second, 3, stride))
            y = conv(y, second, result, 1, power=1 / depth)
            x = net.add("Relu", net.add("Add", y, x if block else conv(x, stream, result, 1, stride, power=1)))
            stream = result
    x = net.add("Flatten", net.add("GlobalAveragePool", x))
    net.add("Gemm", x, net.normal(1000, len(stream), scale=len(stream) ** -0.5) / stream, transB=1)
    return net.model(TensorProto.FLOAT, [batch, 3, side, side])


def resnet18(pool_axis: int | None = None) -> onnx.ModelProto:
    """For one picture of 32x32. With `pool_axis` it is a SmoothQuant export: each layer reads its input through a
    multiplier for each channel and Q/DQ nodes, and those round the max pool have scales along that axis."""
    net = Network()

    def round_trip(x: str | Array, scale: Array, **axis: int) -> str:
        parameters = scale.astype(np.float32), np.zeros(scale.shape, np.int8)
        return net.add("DequantizeLinear", net.add("QuantizeLinear", x, *parameters, **axis), *parameters, **axis)

    def conv(x: str, channels: int, filters: int, taps: int, stride: int = 1, power: float = 2) -> str:
        w = net.normal(filters, channels, taps, taps, scale=(power / (channels * taps * taps)) ** 0.5)
        weights: str | Array = w
        if pool_axis is not None:
            multipliers = net.rng.uniform(0.7, 1.4, (channels, 1, 1)).astype(np.float32)
            x, w = round_trip(net.add("Mul", x, multipliers), np.array(0.07)), w / multipliers
            weights = round_trip(w, np.abs(w).max(axis=(1, 2, 3)) / 127, axis=0)
        return net.add("Conv", x, weights, net.normal(filters, scale=0.1), strides=[stride] * 2, pads=[taps // 2] * 4)

    def per_axis(x: str, side: int) -> str:
        if pool_axis is None:
            return x
        return round_trip(x, net.rng.uniform(0.04, 0.07, (1, 64, side, side)[pool_axis]), axis=pool_axis)

    x, channels = per_axis(net.add("Relu", conv("x", 3, 64, 7, 2)), 16), 64
    x = per_axis(net.add("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4), 8)
    for filters in (64, 64, 128, 128, 256, 256, 512, 512):
        stride = filters // channels
        y = conv(net.add("Relu", conv(x, channels, filters, 3, stride)), filters, filters, 3, power=0.5)
        x = net.add("Relu", net.add("Add", y, x if stride == 1 else conv(x, channels, filters, 1, stride, power=1)))
        channels = filters
    x = net.add("Flatten", net.add("GlobalAveragePool", x))
    net.add("Gemm", x, net.normal(1000, channels, scale=channels**-0.5), transB=1)
    return net.model(TensorProto.FLOAT, [1, 3, 32, 32])


def bert(batch: int, layers: int = 12, length: int = 128, words: int = 1000) -> onnx.ModelProto:
    """BERT-base's encoder, on token numbers below `words` and without padding."""
    net, width, heads = Network(), 768, 12

    def linear(x: str, channels: int, columns: int) -> str:
        product = net.add("MatMul", x, net.normal(channels, columns, scale=0.02))
        return net.add("Add", product, net.normal(columns, scale=0.02))

    def norm(x: str) -> str:
        return net.add("LayerNormalization", x, 1 + net.normal(width, scale=0.1), net.normal(width, scale=0.1))

    def by_head(x: str, order: list[int]) -> str:
        return net.add(
            "Transpose", net.add("Reshape", linear(x, width, width), np.array([0, 0, heads, -1])), perm=order
        )

    x = norm(
        net.add("Add", net.add("Gather", net.normal(words, width, scale=1), "x"), net.normal(length, width, scale=1))
    )
    for _ in range(layers):
        q, k, v = by_head(x, [0, 2, 1, 3]), by_head(x, [0, 2, 3, 1]), by_head(x, [0, 2, 1, 3])
        scores = net.add("Mul", net.add("MatMul", q, k), np.array((width / heads) ** -0.5, np.float32))
        mixed = net.add("Transpose", net.add("MatMul", net.add("Softmax", scores), v), perm=[0, 2, 1, 3])
        x = norm(net.add("Add", linear(net.add("Reshape", mixed, np.array([0, 0, -1])), width, width), x))
        x = norm(net.add("Add", linear(net.add("Gelu", linear(x, width, 4 * width)), 4 * width, width), x))
    return net.model(TensorProto.INT64, [batch, length])
