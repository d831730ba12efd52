"""Time ResNet-50 in FP16, built layer by layer and from ONNX, both through TensorRT's interface.

    python3 bench/tensorrt_resnet.py [--batch N]

The layers are those that programs use: a scale for each normalisation, a pool of 7×7 and a fully connected layer. The
weights are seeded. Prints one JSON line, and fails if the layers' engine is over 2% slower or gives another answer.
"""

import argparse
import json
import statistics
import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

import ferrule.tensorrt as trt

Array = NDArray[np.float32]
SLOWDOWN, ERROR, EPSILON, ROUNDS = 1.02, 1e-2, 1e-5, 7
LOGGER = trt.Logger(trt.Logger.WARNING)


class Layers:
    def __init__(self, network: Any, shape: tuple[int, ...]) -> None:
        self.network, self.input = network, network.add_input("x", trt.float32, shape)

    def conv(self, x: Any, w: Array, stride: int, norm: list[Array]) -> Any:
        layer = self.network.add_convolution_nd(x, len(w), w.shape[2:], w)
        layer.stride_nd, layer.padding_nd = (stride,) * 2, (w.shape[2] // 2,) * 2
        gain, bias, mean, variance = norm
        scale = gain / np.sqrt(variance + np.float32(EPSILON))
        shift, power = bias - mean * scale, np.ones_like(scale)
        return self.network.add_scale(layer.get_output(0), trt.ScaleMode.CHANNEL, shift, scale, power).get_output(0)

    def relu(self, x: Any) -> Any:
        return self.network.add_activation(x, trt.ActivationType.RELU).get_output(0)

    def add(self, a: Any, b: Any) -> Any:
        return self.network.add_elementwise(a, b, trt.ElementWiseOperation.SUM).get_output(0)

    def max_pool(self, x: Any) -> Any:
        layer = self.network.add_pooling_nd(x, trt.PoolingType.MAX, (3, 3))
        layer.stride_nd, layer.padding_nd = (2, 2), (1, 1)
        return layer.get_output(0)

    def finish(self, x: Any, w: Array, bias: Array) -> None:
        x = self.network.add_pooling_nd(x, trt.PoolingType.AVERAGE, (7, 7)).get_output(0)
        self.network.mark_output(self.network.add_fully_connected(x, len(w), w, bias).get_output(0))


class Nodes:
    def __init__(self, network: Any, shape: tuple[int, ...]) -> None:
        self.network, self.shape, self.input = network, shape, "x"
        self.nodes: list[Any] = []
        self.constants: list[TensorProto] = []

    def node(self, op_type: str, inputs: list[str], *weights: Array, **attributes: Any) -> str:
        name = f"{op_type}_{len(self.nodes)}"
        constants = [numpy_helper.from_array(w, f"{name}_{i}") for i, w in enumerate(weights)]
        self.constants += constants
        self.nodes.append(helper.make_node(op_type, inputs + [c.name for c in constants], [name], **attributes))
        return name

    def conv(self, x: str, w: Array, stride: int, norm: list[Array]) -> str:
        x = self.node("Conv", [x], w, strides=[stride] * 2, pads=[w.shape[2] // 2] * 4)
        return self.node("BatchNormalization", [x], *norm, epsilon=EPSILON)

    def relu(self, x: str) -> str:
        return self.node("Relu", [x])

    def add(self, a: str, b: str) -> str:
        return self.node("Add", [a, b])

    def max_pool(self, x: str) -> str:
        return self.node("MaxPool", [x], kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)

    def finish(self, x: str, w: Array, bias: Array) -> None:
        y = self.node("Gemm", [self.node("Flatten", [self.node("GlobalAveragePool", [x])])], w, bias, transB=1)
        ports = [[helper.make_tensor_value_info(n, TensorProto.FLOAT, s)] for n, s in (("x", self.shape), (y, None))]
        graph = helper.make_graph(self.nodes, "resnet50", ports[0], ports[1], self.constants)
        if not trt.OnnxParser(self.network, LOGGER).parse(helper.make_model(graph).SerializeToString()):
            sys.exit("the model was refused")


def write_resnet50(writer: Layers | Nodes) -> None:
    rng = np.random.default_rng(0)

    def normal(*shape: int, scale: float) -> Array:
        return rng.standard_normal(shape, np.float32) * np.float32(scale)

    def conv(x: Any, channels: int, filters: int, taps: int, stride: int = 1, power: float = 2) -> Any:
        w = normal(filters, channels, taps, taps, scale=(power / (channels * taps * taps)) ** 0.5)
        return writer.conv(x, w, stride, [np.float32(mean) + normal(filters, scale=0.05) for mean in (1, 0, 0, 1)])

    x, channels = writer.max_pool(writer.relu(conv(writer.input, 3, 64, 7, 2))), 64
    for stage, depth in enumerate((3, 4, 6, 3)):
        for block in range(depth):
            width, stride = 64 << stage, 2 if stage and not block else 1
            y = writer.relu(conv(writer.relu(conv(x, channels, width, 1)), width, width, 3, stride))
            y = conv(y, width, 4 * width, 1, power=1 / depth)
            x = writer.relu(writer.add(y, x if block else conv(x, channels, 4 * width, 1, stride, power=1)))
            channels = 4 * width
    writer.finish(x, normal(1000, channels, scale=channels**-0.5), normal(1000, scale=0.05))


def build(kind: type[Layers | Nodes], shape: tuple[int, ...]) -> Any:
    builder = trt.Builder(LOGGER)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.EXPLICIT_BATCH))
    config = builder.create_builder_config()
    config.set_flag(trt.BuilderFlag.FP16)
    write_resnet50(kind(network, shape))
    engine = builder.build_engine(network, config) or sys.exit("the build failed")
    return engine.native


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--batch", type=int, default=32)
    x = np.random.default_rng(1).standard_normal((parser.parse_args().batch, 3, 224, 224), np.float32)
    engines = [build(kind, x.shape) for kind in (Nodes, Layers)]
    contexts = [engine.create_context() for engine in engines]
    rounds = [[c.time({"x": x}, iterations=1, duration_ms=80)["median_ms"] for c in contexts] for _ in range(ROUNDS)]
    parsed, layered = map(statistics.median, zip(*rounds, strict=True))
    expected, found = (next(iter(context.run({"x": x}).values())).ravel() for context in contexts)
    error = float(np.linalg.norm(found - expected) / np.linalg.norm(expected))
    kernels = [len(engine.describe()["kernels"]) for engine in engines]
    print(json.dumps({"onnx_ms": parsed, "layers_ms": layered, "kernels": kernels, "error": error}))
    return 0 if layered <= SLOWDOWN * parsed and error < ERROR else 1


if __name__ == "__main__":
    sys.exit(main())
