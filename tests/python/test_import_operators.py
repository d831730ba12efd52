"""The core operators against ONNX Runtime, where ONNX's own tests stop: older opsets, and awkward attributes."""

import itertools
from typing import Any

import numpy as np
import onnx
import pytest
from harness import Array, Ferrule, make_model
from onnx import TensorProto
from onnx.helper import make_node

END = np.iinfo(np.int64).max


class Fan:
    """Many independent nodes in one model, each of them an output."""

    def __init__(self, opset: int, **inputs: Array) -> None:
        self.opset, self.inputs = opset, inputs
        self.nodes: list[onnx.NodeProto] = []
        self.constants: dict[str, Array] = {}

    def add(self, op: str, *operands: Any, outputs: int = 1, **attributes: Any) -> None:
        """An operand is an input's name, or else a constant."""
        names = []
        for operand in operands:
            names.append(operand if isinstance(operand, str) else f"c{len(self.constants)}")
            if not isinstance(operand, str):
                self.constants[names[-1]] = np.asarray(operand)
        results = [f"{op}_{len(self.nodes)}_{i}" for i in range(outputs)]
        self.nodes.append(make_node(op, names, results, **attributes))

    def model(self, **shapes: list[int | str]) -> onnx.ModelProto:
        outputs = [name for node in self.nodes for name in node.output]
        return make_model(self.nodes, self.inputs, outputs, self.constants, self.opset, shapes)


def normal(rng: np.random.Generator, *shape: int) -> Array:
    return rng.standard_normal(shape).astype(np.float32)


@pytest.mark.parametrize("opset", [7, 9, 10, 11, 12])
def test_meanings_before_opset_13(ferrule: Ferrule, rng: np.random.Generator, opset: int) -> None:
    fan = Fan(opset, x=normal(rng, 2, 4, 1, 6))
    for op, axis in itertools.product(["Softmax", "LogSoftmax", "Hardmax"], [0, 1, 3]):
        fan.add(op, "x", axis=axis)
    for op in "ReduceSum", "ReduceMean", "ReduceL2", "ReduceLogSumExp":
        fan.add(op, "x", axes=[1, 3], keepdims=0)
        fan.add(op, "x")
    fan.add("Softmax", "x")
    fan.add("Squeeze", "x", axes=[2])
    fan.add("Squeeze", "x")
    fan.add("Unsqueeze", "x", axes=[0, 5])
    fan.add("Split", "x", axis=3, split=[1, 5], outputs=2)
    fan.add("Split", "x", axis=1, outputs=2)
    fan.add("Dropout", "x", ratio=0.3) if opset < 12 else fan.add("Dropout", "x", np.float32(0.3))
    fan.add("BatchNormalization", "x", *(np.abs(normal(rng, 4)) for _ in range(4)), epsilon=0.01)
    fan.add("LRN", "x", size=3, alpha=0.5)
    fan.add("DepthToSpace", "x", blocksize=2)
    if opset < 9:
        fan.add("BatchNormalization", "x", *(np.abs(normal(rng, 4, 1, 6)) for _ in range(4)), spatial=0)
    if opset < 10:
        fan.add("Slice", "x", starts=[1, -4], ends=[END, -1], axes=[1, 3])
    if opset < 11:
        fan.add("Clip", "x", min=-0.5, max=0.25)
        fan.add("Clip", "x", max=0.25)
        fan.add("Pad", "x", pads=[0, 0, 1, 2, 0, 1, 0, -1], value=1.5)
        fan.add("Pad", "x", pads=[0, 0, 0, 2, 0, 0, 0, 3], mode="reflect")
    ferrule.compare(fan.model(), fan.inputs)


def test_slices_at_every_length(ferrule: Ferrule) -> None:
    fan = Fan(13, x=np.arange(5, dtype=np.int32))
    for start, end, step in itertools.product([-END - 1, -7, -2, 0, 3, END], [-END, -3, 0, 2, 9], [-2, -1, 1, 3]):
        fan.add("Slice", "x", [start], [end], [0], [step])
    ferrule.compare(fan.model(x=["n"]), *({"x": np.arange(n, dtype=np.int32)} for n in (0, 1, 2, 5, 8)))


def test_windows_at_every_size(ferrule: Ferrule, rng: np.random.Generator) -> None:
    fan = Fan(19, x=normal(rng, 2, 2, 7, 8))
    paddings: list[dict[str, Any]] = [{"pads": [1, 0, 2, 1]}, *({"auto_pad": m} for m in ("SAME_UPPER", "SAME_LOWER"))]
    for padding, strides in itertools.product([*paddings, {"auto_pad": "VALID"}], [[1, 1], [2, 2], [3, 1]]):
        window = {"kernel_shape": [3, 2], "strides": strides, **padding}
        fan.add("Conv", "x", normal(rng, 4, 1, 3, 2), normal(rng, 4), group=2, **window)
        fan.add("ConvTranspose", "x", normal(rng, 2, 3, 3, 2), **window)
        for ceil_mode in [0, 1] if "pads" in padding else [0]:
            fan.add("MaxPool", "x", ceil_mode=ceil_mode, storage_order=ceil_mode, outputs=2, **window)
            fan.add("LpPool", "x", ceil_mode=ceil_mode, p=3, **window)
            for include in 0, 1:
                fan.add("AveragePool", "x", ceil_mode=ceil_mode, count_include_pad=include, **window)
    fan.add("AveragePool", "x", kernel_shape=[2, 2], dilations=[2, 1], pads=[1, 1, 1, 0])
    feeds = [{"x": normal(rng, n, 2, h, w)} for n, h, w in [(2, 7, 8), (1, 4, 5), (1, 6, 3)]]
    ferrule.compare(fan.model(x=["n", 2, "h", "w"]), *feeds)


def test_padding_from_within(ferrule: Ferrule, rng: np.random.Generator) -> None:
    fan = Fan(19, x=normal(rng, 3, 4))
    cases = list(itertools.product(["reflect", "edge", "wrap"], [(0, 1, 2, 0), (7, 9, 5, 0)]))
    for mode, pads in cases:
        fan.add("Pad", "x", pads, mode=mode)
    feeds = [normal(rng, 3, 4), normal(rng, 1, 2)]
    expected = [({"x": x}, [np.pad(x, [p[::2], p[1::2]], mode) for mode, p in cases]) for x in feeds]  # type: ignore[call-overload]
    ferrule.expect(fan.model(x=["h", "w"]), *expected)


def test_gathers_that_are_views_and_that_are_not(ferrule: Ferrule, rng: np.random.Generator) -> None:
    fan = Fan(13, x=normal(rng, 2, 5, 3))
    for indices in [0, -1, [1, 3], [4, 2, 0], [2, 2, 2], [[0, 1], [2, 3]], [-1, 0], [0, 1, 3], np.zeros(0, np.int64)]:
        fan.add("Gather", "x", indices, axis=1)
    fan.add("GatherElements", "x", [[[4], [-1]]], axis=1)
    ferrule.compare(fan.model(x=[2, "n", 3]), fan.inputs, {"x": normal(rng, 2, 7, 3)})


def test_the_length_of_a_float_range(ferrule: Ferrule) -> None:
    fan = Fan(11)
    for bounds in (0.1, 0.4, 0.1), (0, 1, 0.1), (1, 0.7, -0.1), (2, 1, 1):
        fan.add("Range", *np.array(bounds, np.float32))
    ferrule.compare(fan.model())


def test_a_cast_to_half_rounds_and_the_declared_type_is_kept(ferrule: Ferrule) -> None:
    x = np.array([1.0001, 2049, 70000, -1e-9], np.float32)
    nodes = [
        make_node("Cast", ["x"], ["half"], to=TensorProto.FLOAT16),
        make_node("Cast", ["half"], ["back"], to=TensorProto.FLOAT),
        make_node("Abs", ["half"], ["magnitude"]),
        make_node("CastLike", ["x", "magnitude"], ["alike"]),
        make_node("CastLike", ["alike", "back"], ["back_again"]),
    ]
    with np.errstate(over="ignore"):
        half = x.astype(np.float16)
    model = make_model(nodes, {"x": x}, ["back", "magnitude", "back_again"])
    ferrule.expect(model, ({"x": x}, [half.astype(np.float32), abs(half), half.astype(np.float32)]), rtol=0, atol=0)


def test_a_float16_network(ferrule: Ferrule, rng: np.random.Generator) -> None:
    nodes = [
        make_node("Conv", ["x", "w"], ["c"], pads=[1, 1, 1, 1]),
        make_node("BatchNormalization", ["c", "s", "s", "s", "s"], ["n"]),
        make_node("Relu", ["n"], ["r"]),
        make_node("GlobalAveragePool", ["r"], ["p"]),
        make_node("Flatten", ["p"], ["f"]),
        make_node("Gemm", ["f", "g", "s"], ["y"], transB=1),
    ]
    weights = {"w": normal(rng, 8, 3, 3, 3) / 5, "s": 0.5 + abs(normal(rng, 8)), "g": normal(rng, 8, 8) / 3}
    feed = {"x": normal(rng, 2, 3, 6, 6).astype(np.float16)}
    model = make_model(nodes, feed, ["y"], {name: w.astype(np.float16) for name, w in weights.items()}, opset=11)
    ferrule.compare(model, feed, rtol=4e-3, atol=4e-3)


def test_integers_stay_whole(ferrule: Ferrule) -> None:
    big = np.array([2**53 + 1, -(2**53) - 3, 7], np.int64)
    fan = Fan(18, x=big, small=np.array([100, 120, 125], np.int8))
    fan.add("Mod", "x", np.int64(-5))
    fan.add("Div", "x", np.int64(-2))
    fan.add("ReduceMax", "x", keepdims=0)
    fan.add("Pow", "x", np.int32(1))
    fan.add("ReduceMean", "small", keepdims=0)
    quotients = np.array([-(2**52), 2**52 + 1, -3])
    ferrule.expect(fan.model(), (fan.inputs, [big % -5, quotients, big.max(), big, np.int8(115)]), rtol=0, atol=0)
