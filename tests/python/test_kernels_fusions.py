"""The tactics that merge several groups, on awkward shapes, and the choice among them.

At level 0 on the stand-in the cost model takes each of these fusions. A card checks them while it tunes, and may then
find the separate kernels faster.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
import pytest
from harness import Array, Feed, Ferrule, make_model
from kernel_checks import check_engine, conv, normal
from onnx.helper import make_node as node

pytestmark = pytest.mark.kernels

Rng = np.random.Generator


class Network:
    """Nodes and constants, with results named in order."""

    def __init__(self, rng: Rng) -> None:
        self.rng = rng
        self.nodes: list[onnx.NodeProto] = []
        self.constants: dict[str, Array] = {}

    def add(self, operator: str, *inputs: str | Array, **attributes: Any) -> str:
        name = f"t{len(self.nodes)}"
        names = [x if isinstance(x, str) else f"{name}_{i}" for i, x in enumerate(inputs)]
        self.constants |= {key: x for key, x in zip(names, inputs, strict=True) if not isinstance(x, str)}
        self.nodes.append(node(operator, names, [name], name=name, **attributes))
        return name

    def conv(self, x: str, channels: int, filters: int, taps: Sequence[int] = (1, 1), **attributes: Any) -> str:
        name = f"t{len(self.nodes)}"
        attributes.setdefault("pads", [tap // 2 for tap in taps] * 2)
        self.nodes.append(conv(self.rng, self.constants, x, name, channels, filters, taps, **attributes))
        return name

    def linear(self, x: str, channels: int, columns: int) -> str:
        product = self.add("MatMul", x, normal(self.rng, channels, columns, scale=channels**-0.5))
        return self.add("Add", product, normal(self.rng, columns))

    def silu(self, x: str) -> str:
        return self.add("Mul", x, self.add("Sigmoid", x))

    def relu6(self, x: str) -> str:
        return self.add("Clip", x, np.array(0, np.float32), np.array(6, np.float32))

    def check(
        self, gpu: Ferrule, feeds: Sequence[Feed], outputs: Sequence[str], precision: str, *flags: str, **shapes: Any
    ) -> list[str]:
        """Compares an engine with ONNX Runtime, and returns "tactic: configuration" for each of its kernels."""
        gpu.environment["STANDIN_PROCESSORS"] = gpu.environment.get("STANDIN_PROCESSORS", "16")
        model = make_model(self.nodes, feeds[0], outputs, self.constants, shapes=shapes)
        report = check_engine(gpu, model, feeds, precision, *flags)
        return [f"{kernel['tactic']}: {kernel['configuration']}" for kernel in report["kernels"] if "tactic" in kernel]


def assert_fused(gpu: Ferrule, kernels: Sequence[str], start: str, count: int = 1) -> None:
    assert gpu.device == "cuda" or sum(kernel.startswith(start) for kernel in kernels) == count, kernels


# ---- Depthwise convolutions with their pointwise neighbours ----

# Precision, input, expanded channels, outputs, and the depthwise convolution's taps and attributes.
INVERTED_RESIDUALS: dict[str, Any] = {
    "residual": ("fp16", (2, 24, 14, 14), 144, 24, (3, 3), {}),
    "strided_and_ragged": ("fp16", (3, 16, 19, 13), 72, 21, (3, 3), {"strides": [2, 2], "pads": [0, 1, 1, 0]}),
    "wide_window": ("bf16", (1, 40, 9, 21), 104, 136, (5, 3), {"strides": [1, 2], "pads": [4, 0, 1, 3]}),
}


@pytest.mark.parametrize("case", INVERTED_RESIDUALS)
@pytest.mark.slow
def test_an_inverted_residual_is_one_kernel(gpu: Ferrule, rng: Rng, case: str) -> None:
    precision, shape, wide, outputs, taps, attributes = INVERTED_RESIDUALS[case]
    n = Network(rng)
    expanded = n.add("PRelu", n.conv("x", shape[1], wide), normal(rng, wide, 1, 1))
    y = n.conv(n.relu6(n.conv(expanded, wide, wide, taps, group=wide, **attributes)), wide, outputs)
    y = n.add("Add", y, "x") if case == "residual" else y
    # The tuner compares the fused kernel with the generic ones, and on the stand-in it prefers the fewest kernels.
    kernels = n.check(gpu, [{"x": normal(rng, *shape)}], [y], precision, "--level", "1")
    assert_fused(gpu, kernels, "separable: expanding and projecting")


def test_a_tensor_that_others_read_is_not_fused_away(gpu: Ferrule, rng: Rng) -> None:
    """A residual reads the first block's expansion and the second's convolution. Shapes vary, on the portable tier."""
    n = Network(rng)
    expanded = n.relu6(n.conv("x", 8, 80))
    summed = n.add("Add", n.conv(n.silu(n.conv(expanded, 80, 80, (3, 3), group=80)), 80, 80), expanded)
    convolved = n.conv(n.relu6(n.conv(summed, 80, 80)), 80, 80, (3, 3), group=80)
    y = n.add("Add", n.conv(convolved, 80, 80), convolved)
    feeds = [{"x": normal(rng, *shape)} for shape in [(2, 8, 9, 17), (1, 8, 1, 1)]]
    ranges = ["--min-shape", "x=1x8x1x1", "--opt-shape", "x=2x8x8x16", "--max-shape", "x=2x8x20x20"]
    kernels = n.check(gpu, feeds, [y], "fp16", *ranges, "--tier", "portable", x=["n", 8, "h", "w"])
    assert_fused(gpu, kernels, "separable: projecting")
    assert_fused(gpu, kernels, "separable: expanding", 0)


# ---- Squeeze and excite ----


@pytest.mark.parametrize("depthwise", [True, False])
def test_squeeze_and_excite_is_one_kernel_and_a_prologue(gpu: Ferrule, rng: Rng, depthwise: bool) -> None:
    channels, hidden = (168, 10) if depthwise else (72, 18)
    n = Network(rng)
    x = n.conv("x", 8, 2 * channels, (3, 3))  # the engine's peak of memory, which leaves room for the sums
    x = n.conv(x, 2 * channels, channels, (3, 3))
    if depthwise:
        x = n.silu(n.conv(x, channels, channels, (3, 3), group=channels, strides=[2, 1]))
        gate = n.conv(n.silu(n.conv(n.add("GlobalAveragePool", x), channels, hidden)), hidden, channels)
    else:
        means = n.add("ReduceMean", x, np.array([2, 3]), keepdims=0)
        gate = n.linear(n.add("Relu", n.linear(means, channels, hidden)), hidden, channels)
        gate = n.add("Unsqueeze", n.add("HardSigmoid", gate), np.array([2, 3]))
    y = n.conv(n.add("Mul", x, n.add("Sigmoid", gate) if depthwise else gate), channels, 40)
    kernels = n.check(gpu, [{"x": normal(rng, 3, 8, 9, 7)}], [y], "fp16", "--disable-tactics", "hopper_channel_gate")
    assert_fused(gpu, kernels, "excite: pooling")
    assert_fused(gpu, kernels, "hopper_prologue")
    assert_fused(gpu, kernels, "generic", 1)


def test_a_gate_that_magnifies_rounding_passes_the_tuner_s_check(gpu: Ferrule, rng: Rng) -> None:
    """The two hidden values are near 700, where FP16 has steps of a half, and their difference makes the gate."""
    n = Network(rng)
    x = n.add("Conv", "x", normal(rng, 32, 8, 1, 1), np.full(32, 22, np.float32))
    weights = 1 + np.round(normal(rng, 2, 32, 1, 1)) / 1024
    hidden = n.add("Relu", n.add("Conv", n.add("GlobalAveragePool", x), weights))
    gate = n.add("Sigmoid", n.add("Conv", hidden, np.tile(np.float32([1, -1]), 32).reshape(32, 2, 1, 1)))
    y = n.conv(n.add("Mul", x, gate), 32, 8)
    model = make_model(n.nodes, {"x": normal(rng, 16, 8, 3, 3)}, [y], n.constants)
    engine = gpu.build(model, "--precision", "fp16", "--level", "1", "--strict", "--guard", "off")
    assert_fused(gpu, [kernel["tactic"] for kernel in gpu.report("inspect", engine)["kernels"]], "excite")


# ---- Prologues ----


def test_dense_layers_normalise_in_their_prologues(gpu: Ferrule, rng: Rng) -> None:
    """Steps of 32, 64 and 128 bytes, with a last one that is partly past the channels."""
    n = Network(rng)
    parts, channels = [n.conv("x", 8, 16, (3, 3))], 16
    for growth in (16, 168, 8):
        whole = n.add("Concat", *parts, axis=1)
        statistics = [normal(rng, channels) for _ in range(3)] + [np.full(channels, 0.7, np.float32)]
        parts.append(n.conv(n.add("Relu", n.add("BatchNormalization", whole, *statistics)), channels, growth))
        channels += growth
    y = n.conv(n.add("Concat", *parts, axis=1), channels, 8)
    assert_fused(gpu, n.check(gpu, [{"x": normal(rng, 2, 8, 11, 9)}], [y], "fp16"), "hopper_prologue", 3)


@pytest.mark.slow
@pytest.mark.parametrize(("precision", "channels"), [("fp16", 232), ("fp16", 96), ("bf16", 24)])
def test_a_gated_prologue_passes_the_tuners_checks(gpu: Ferrule, rng: Rng, precision: str, channels: int) -> None:
    """A gate for each image, in steps of two parts or one. Rows and channels end within a tile."""
    n = Network(rng)
    x = n.conv("x", 8, channels)
    beside = n.conv(x, channels, 8, (3, 3))
    y = n.conv(n.add("Mul", n.add("Relu", n.add("Add", x, normal(rng, channels, 1, 1))), "gate"), channels, 32)
    feed = {"x": normal(rng, 3, 8, 13, 7), "gate": normal(rng, 3, channels, 1, 1)}
    gpu.environment |= {"STANDIN_PROCESSORS": "2", "STANDIN_SKIP_REPLAYS": "1"}
    flags = ["--level", "3", "--guard", "off", "--strict"]
    assert_fused(gpu, n.check(gpu, [feed], [y, beside], precision, *flags), "hopper_prologue")


def test_a_prologue_reports_overflow_in_real_rows_alone(gpu: Ferrule, rng: Rng) -> None:
    """The maps overflow on 0, which is what a tile holds past the last row."""
    n = Network(rng)
    a = n.add("MatMul", "x", np.eye(16, dtype=np.float32))
    steep = n.add("Mul", n.add("Sub", a, np.array(8, np.float32)), np.array(1e4, np.float32))
    both = [n.linear(steep, 16, 8), n.linear(n.add("Relu", a), 16, 8), n.linear(a, 16, 8)]
    x = np.full((5, 16), 8.125, np.float32)
    engine = gpu.build(make_model(n.nodes, {"x": x}, both, n.constants), "--precision", "fp16", "--guard", "off")
    assert_fused(gpu, [kernel["tactic"] for kernel in gpu.report("inspect", engine)["kernels"]], "hopper_prologue", 2)
    assert np.isfinite(gpu.run(engine, {"x": x})[0]).all()
    x[3, 5] = 0
    assert "overflows FP16" in gpu("run", engine, *gpu.input_flags({"x": x}), status=1).stderr


# ---- Pools in the convolution before them ----

# Precision, input, filters, the convolution's taps and attributes, the pool, and its window.
POOLS: dict[str, Any] = {
    "image": ("fp16", (3, 16, 10, 22), 44, (3, 3), {}, "MaxPool", (2, 2)),
    "strided": ("tf32", (2, 8, 23, 20), 24, (3, 2), {"strides": [2, 2], "pads": [1, 0, 1, 0]}, "AveragePool", (2, 2)),
    "volume": ("bf16", (2, 8, 4, 6, 14), 32, (3, 3, 3), {}, "MaxPool", (2, 2, 2)),
    "planes": ("fp16", (2, 16, 6, 3, 10), 16, (1, 1, 1), {}, "MaxPool", (2, 1, 2)),
    "sequence": ("fp16", (3, 16, 70), 16, (5,), {}, "AveragePool", (2,)),
}


@pytest.mark.parametrize("case", POOLS)
def test_a_pool_joins_the_convolution_before_it(gpu: Ferrule, rng: Rng, case: str) -> None:
    """In the first case the convolution has a residual, and its whole result is needed too."""
    precision, shape, filters, taps, attributes, operator, window = POOLS[case]
    n, ones = Network(rng), [1] * len(taps)
    x = n.add("Relu", n.conv("x", shape[1], 8 * filters, ones))  # the peak of memory
    a = n.conv(n.add("Relu", n.conv(x, 8 * filters, 16, ones)), 16, filters, taps, **attributes)
    a = n.add("LeakyRelu", n.add("Add", a, "skip") if case == "image" else a)
    pooled = n.add(operator, a, kernel_shape=window, strides=window)
    outputs = [n.conv(n.add("Abs", n.add("Sub", pooled, normal(rng, filters, *ones))), filters, 8, ones)]
    outputs += [n.conv(a, filters, 8)] if case == "image" else []
    feed = {"x": normal(rng, *shape)} | ({"skip": normal(rng, 3, 44, 10, 22)} if case == "image" else {})
    kernels = n.check(gpu, [feed], outputs, precision, "--disable-tactics", "hopper_chain,mma_chain")
    assert_fused(gpu, kernels, "hopper_pool")


# ---- Norms in the product before them ----

ROW_NORMS: dict[str, Any] = {
    "one_tile": ("fp16", 40, "LayerNormalization"),
    "cluster": ("fp16", 328, "LayerNormalization"),
    "root_mean_square": ("tf32", 260, "RMSNormalization"),
}


@pytest.mark.parametrize("case", ROW_NORMS)
def test_a_row_norm_joins_the_product_before_it(gpu: Ferrule, rng: Rng, case: str) -> None:
    precision, width, operator = ROW_NORMS[case]
    n = Network(rng)
    stream = n.linear(n.add("Relu", n.linear("x", 16, 16)), 16, 3 * width)  # the peak of memory
    stream = n.add("Add", n.linear(stream, 3 * width, width), np.array(3, np.float32))
    if operator == "LayerNormalization":
        normed = n.add(operator, stream, normal(rng, width), normal(rng, width))
    else:
        mean = n.add("ReduceMean", n.add("Mul", stream, stream), np.array([-1]))
        normed = n.add("Div", stream, n.add("Sqrt", n.add("Add", mean, np.array(1e-6, np.float32))))
    moved = n.add("Add", normed, "places")
    outputs = [n.linear(moved, width, 8), n.linear(normed, width, 8)]
    feed = {"x": normal(rng, 3, 47, 16), "places": normal(rng, 47, width)}
    kernels = n.check(gpu, [feed], outputs, precision)
    assert_fused(gpu, kernels, "hopper_row_norm")


def test_normalised_rows_take_the_place_of_the_residual(gpu: Ferrule, rng: Rng) -> None:
    """So the joined layer, which is at the peak of memory, needs no more than the separate ones."""
    n = Network(rng)
    stream = n.linear("x", 16, 192)
    for _ in range(2):
        normed = n.add("LayerNormalization", stream, normal(rng, 192), normal(rng, 192))
        stream = n.add("Add", stream, n.linear(n.add("Relu", n.linear(normed, 192, 384)), 384, 192))
    feed = {"x": normal(rng, 70, 16)}
    model = make_model(n.nodes, feed, [n.linear(stream, 192, 8)], n.constants)
    joined = check_engine(gpu, model, [feed], "fp16", "--disable-tactics", "hopper_chain,mma_chain")
    assert_fused(gpu, [kernel["tactic"] for kernel in joined["kernels"]], "hopper_row_norm", 2)
    stream_bytes = 70 * 192 * 2
    assert joined["activation_bytes"] < 4.5 * stream_bytes  # the hidden layer and the stream take 3, the rows 1


@pytest.mark.parametrize(("channels", "groups"), [(24, 24), (40, 4)])
@pytest.mark.slow
def test_a_convolution_leaves_moments_for_group_norm(gpu: Ferrule, rng: Rng, channels: int, groups: int) -> None:
    """Tiles straddle images, and with strips have gaps between their lines."""
    n = Network(rng)
    x = n.conv(n.conv("x", 8, 3 * channels), 3 * channels, 16, (3, 3))  # the peak of memory
    a = n.conv(x, 16, channels, (3, 3))
    b = n.add("GroupNormalization", a, normal(rng, channels), normal(rng, channels), num_groups=groups)
    y = n.conv(n.add("Add", a, n.silu(b)) if groups == 4 else n.add("Relu", b), channels, 8)
    gpu.environment |= {"STANDIN_PROCESSORS": "1", "STANDIN_SLOW_KERNEL": "hopper_conv", "STANDIN_SKIP_REPLAYS": "1"}
    flags = ["--level", "1", "--guard", "off", "--disable-tactics", "hopper_prologue,hopper_chain,hopper_patch"]
    kernels = n.check(gpu, [{"x": normal(rng, 5, 8, 23, 19)}], [y], "fp16", *flags)
    assert_fused(gpu, kernels, "hopper_moments")
