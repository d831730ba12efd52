"""The fused kernels for the blocks of mobile networks, on awkward shapes.

The stand-in's tuner compares each candidate with the generic kernels, and then prefers the fewest kernels.
"""

from typing import Any

import numpy as np
import pytest
from harness import Ferrule, make_model
from kernel_checks import normal
from test_kernels_fusions import Network, Rng, assert_fused

pytestmark = pytest.mark.kernels

# ---- Expansions in registers ----

# Precision, tier, input, expanded channels, and the depthwise convolution's taps and attributes.
EXPANSIONS: dict[str, Any] = {
    "even": ("fp16", "portable", (3, 24, 14, 14), 48, (3, 3), {}),
    "strided_and_ragged": ("fp16", "hopper", (3, 8, 19, 33), 72, (3, 3), {"strides": [2, 2], "pads": [0, 1, 1, 0]}),
    "wide_window": ("bf16", "hopper", (1, 40, 9, 21), 104, (5, 3), {"strides": [2, 1], "pads": [6, 0, 1, 4]}),
    "deep": ("fp16", "hopper", (2, 88, 5, 11), 248, (2, 5), {"strides": [2, 2], "pads": [1, 2, 0, 2]}),
}


@pytest.mark.parametrize("case", EXPANSIONS)
@pytest.mark.slow
def test_an_expansion_stays_in_registers(gpu: Ferrule, rng: Rng, case: str) -> None:
    precision, tier, shape, wide, taps, attributes = EXPANSIONS[case]
    n = Network(rng)
    expanded = n.add("PRelu", n.conv("x", shape[1], wide), normal(rng, wide, 1, 1))
    y = n.silu(n.conv(expanded, wide, wide, taps, group=wide, **attributes))
    flags = ["--level", "1", "--strict", "--tier", tier, "--disable-tactics", "separable"]
    assert_fused(gpu, n.check(gpu, [{"x": normal(rng, *shape)}], [y], precision, *flags), "expanded_depthwise")


def test_an_expansion_leaves_sums_for_its_gate(gpu: Ferrule, rng: Rng) -> None:
    """Shapes vary, down to an image of one pixel."""
    n = Network(rng)
    x = n.silu(n.conv(n.silu(n.conv("x", 16, 88)), 88, 88, (3, 3), group=88))
    gate = n.conv(n.silu(n.conv(n.add("GlobalAveragePool", x), 88, 6)), 6, 88)
    y = n.conv(n.add("Mul", x, n.add("Sigmoid", gate)), 88, 400)  # the peak of memory, which leaves room for the sums
    feeds = [{"x": normal(rng, *shape)} for shape in [(3, 16, 9, 17), (1, 16, 1, 1)]]
    ranges = ["--min-shape", "x=1x16x1x1", "--opt-shape", "x=3x16x200x200", "--max-shape", "x=3x16x200x200"]
    gpu.environment["STANDIN_PROCESSORS"] = "132"
    kernels = n.check(gpu, feeds, [y], "fp16", *ranges, "--guard", "off", x=["n", 16, "h", "w"])
    assert gpu.device == "cuda" or any(k.startswith("expanded_depthwise") and "with sums" in k for k in kernels), (
        kernels
    )


# ---- Gates in the convolution after them ----

# Input, gated channels, filters, and the gate's function. Steps of K are 32, 64 and 128 bytes, the last partly full.
GATES: dict[str, Any] = {
    "whole_warps": ((5, 8, 12, 4), 200, 72, "Sigmoid"),
    "one_step": ((7, 8, 4, 4), 16, 40, "HardSigmoid"),
    "small_images": ((23, 8, 3, 5), 24, 24, "Tanh"),
    "one_image": ((1, 8, 13, 11), 264, 21, "Sigmoid"),
}


def gated_convolution(n: Network, channels: int, filters: int, function: str) -> str:
    """The images' gates differ widely. The result has a residual."""
    x = n.add("Relu", n.conv("x", 8, channels, (3, 3)))
    gate = n.add(function, n.add("Add", n.conv(n.add("GlobalAveragePool", x), channels, channels), "levels"))
    return n.add("Add", n.conv(n.add("Mul", gate, x), channels, filters), "skip")


@pytest.mark.parametrize("case", GATES)
def test_a_gate_joins_the_convolution_after_it(gpu: Ferrule, rng: Rng, case: str) -> None:
    shape, channels, filters, function = GATES[case]
    n = Network(rng)
    y = gated_convolution(n, channels, filters, function)
    feed = {"x": normal(rng, *shape), "levels": normal(rng, shape[0], channels, 1, 1, scale=3)}
    feed["skip"] = normal(rng, shape[0], filters, *shape[2:])
    gpu.environment["STANDIN_PROCESSORS"] = "2"
    kernels = n.check(gpu, [feed], [y], "fp16", "--guard", "off", "--strict", "--disable-tactics", "hopper_prologue")
    assert_fused(gpu, kernels, "hopper_channel_gate")


def test_an_unbounded_gate_is_still_checked_for_overflow(gpu: Ferrule, rng: Rng) -> None:
    n = Network(rng)
    y = gated_convolution(n, 16, 8, "Relu")
    feed = {"x": normal(rng, 3, 8, 4, 4), "levels": normal(rng, 3, 16, 1, 1), "skip": normal(rng, 3, 8, 4, 4)}
    engine = gpu.build(make_model(n.nodes, feed, [y], n.constants), "--precision", "fp16", "--guard", "off")
    large = {name: 1000 * values for name, values in feed.items()}
    assert "(Mul)" in gpu("run", engine, *gpu.input_flags(large), status=1).stderr


# ---- Convolutions that read patches in place ----

# Precision, input, filters, taps, attributes, and the columns of a pointwise layer after it.
PATCHES: dict[str, Any] = {
    "residual": ("fp16", (2, 24, 16, 32), 24, (3, 3), {}, 0),
    "dilated": ("bf16", (3, 8, 13, 21), 37, (2, 5), {"dilations": [3, 2], "pads": [3, 0, 1, 9]}, 0),
    "followed": ("fp16", (2, 48, 17, 19), 104, (3, 3), {}, 48),
    "strided_and_followed": ("fp16", (2, 24, 37, 30), 96, (3, 3), {"strides": [2, 2], "pads": [0, 1, 1, 0]}, 21),
}


@pytest.mark.parametrize("case", PATCHES)
@pytest.mark.slow
def test_a_convolution_reads_its_patch_in_place(gpu: Ferrule, rng: Rng, case: str) -> None:
    precision, shape, filters, taps, attributes, columns = PATCHES[case]
    shape = (40 * shape[0], *shape[1:]) if gpu.device == "cuda" else shape  # a card has more multiprocessors to fill
    n = Network(rng)
    x = n.add("Relu", n.conv("x", shape[1], shape[1]))
    y = n.silu(n.conv(x, shape[1], filters, taps, **attributes))
    y = n.conv(y, filters, columns) if columns else y
    y = n.add("Add", y, x) if case in ("residual", "followed") else y
    gpu.environment |= {"STANDIN_PROCESSORS": "1", "STANDIN_SLOW_KERNEL": "hopper_conv"}
    flags = ["--level", "1", "--strict", "--disable-tactics", "hopper_chain,mma_chain"]
    kernels = n.check(gpu, [{"x": normal(rng, *shape)}], [y], precision, *flags)
    assert_fused(gpu, [kernel for kernel in kernels if ("into" in kernel) == bool(columns)], "hopper_patch")


def test_an_infinity_in_a_patch_reaches_its_own_windows_alone(gpu: Ferrule, rng: Rng) -> None:
    """Nine terms leave half of the last step empty. Shapes vary."""
    n = Network(rng)
    y = n.conv("x", 8, 16, (3, 3))
    feeds = [{"x": normal(rng, *shape)} for shape in [(2, 8, 11, 27), (1, 8, 1, 1)]]
    feeds[0]["x"][1, 2, 7, 8] = np.inf
    ranges = ["--min-shape", "x=1x8x1x1", "--opt-shape", "x=8x8x128x128", "--max-shape", "x=8x8x128x128"]
    gpu.environment["STANDIN_PROCESSORS"] = "1"
    kernels = n.check(gpu, feeds, [y], "fp16", *ranges, "--guard", "off", x=["n", 8, "h", "w"])
    assert gpu.device == "cuda" or any(kernel.startswith("hopper_patch") for kernel in kernels), kernels
