"""The fused kernels for mobile blocks whose tensors are in 8 bits, on awkward shapes.

Scales are powers of two, so that the sums before each rounding are exact. The stand-in's tuner
compares each candidate with the generic kernels, and then prefers the fewest kernels.
"""

from typing import Any

import numpy as np
import onnx
import pytest
from harness import Array, Ferrule, make_model, onnxruntime_outputs
from kernel_checks import normal
from test_quantised_models import Builder

pytestmark = pytest.mark.kernels

Random = np.random.Generator
FP8 = onnx.helper.tensor_dtype_to_np_dtype(onnx.TensorProto.FLOAT8E4M3FN)


def coarse(rng: Random, *shape: int, step: float = 1 / 8) -> Array:
    return (np.round(normal(rng, *shape) * 4) * step).astype(np.float32)


def kernels_that_agree(gpu: Ferrule, b: Builder, inputs: list[Array], *flags: str, limit: float = 2e-3) -> list[str]:
    """Builds for any batch and picture if there are several inputs."""
    model = make_model(b.nodes, {"x": inputs[0]}, b.nodes[-1].output, b.constants, 21)
    if len(inputs) > 1:
        model.graph.output[0].type.tensor_type.ClearField("shape")
        for axis in (0, 2, 3):
            model.graph.input[0].type.tensor_type.shape.dim[axis].dim_param = f"extent{axis}"
        small, large = ("x=" + "x".join(map(str, x.shape)) for x in (inputs[-1], inputs[0]))
        flags += ("--min-shape", small, "--opt-shape", large, "--max-shape", large)
    engine = gpu.build(model, "--precision", "fp16", "--guard", "off", "--strict", *flags)
    for x in inputs:
        expected = onnxruntime_outputs(model, {"x": x})[0]
        assert np.abs(gpu.run(engine, {"x": x})[0] - expected).max() <= limit * np.abs(expected).max()
    return [f"{kernel['tactic']} {kernel['configuration']}" for kernel in gpu.report("inspect", engine)["kernels"]]


def assert_used(gpu: Ferrule, kernels: list[str], tactic: str, detail: str = "") -> None:
    """A card is free to find other kernels faster."""
    assert gpu.device == "cuda" or any(k.startswith(tactic) and detail in k for k in kernels), kernels


def expand_and_filter(
    b: Builder, channels: int, wide: int, taps: tuple[int, int], types: tuple[Any, Any], **attributes: Any
) -> str:
    """`types` are those of the input, or None for floats, and of the expanded tensor."""
    x, weights = "x", coarse(b.rng, wide, channels, 1, 1, step=1 / 64)
    if types[0]:
        y = b.add("Conv", b.round_trip(x, 1 / 8, 0, types[0]), b.round_trip(weights, 1 / 64), coarse(b.rng, wide))
    else:
        y = b.add("Conv", x, weights, coarse(b.rng, wide))
    filters = b.round_trip(coarse(b.rng, wide, 1, *taps, step=1 / 4), 1 / 16)
    return b.add("Conv", b.round_trip(y, 1 / 32, 0, types[1]), filters, coarse(b.rng, wide), group=wide, **attributes)


def squeeze(b: Builder, x: str, channels: int) -> str:
    hidden = b.add("Conv", b.add("GlobalAveragePool", x), normal(b.rng, 6, channels, 1, 1, scale=1 / channels))
    return b.add("Sigmoid", b.add("Conv", b.add("Relu", hidden), normal(b.rng, channels, 6, 1, 1)))


def narrow(b: Builder, x: str, channels: int) -> None:
    """Reads a tensor with its channels innermost, and gives a result small enough for FP16 to hold well."""
    b.add("Conv", x, normal(b.rng, 8, channels, 1, 1, scale=channels**-0.5))


# Input, expanded channels, taps, the types of the input and the expanded tensor, and the depthwise attributes.
EXPANSIONS: dict[str, Any] = {
    "whole_rows": ((5, 24, 7, 7), 48, (5, 5), (np.int8, np.int8), {"pads": [2] * 4}),
    "strided": ((3, 40, 19, 33), 72, (3, 3), (np.uint8, np.uint8), {"strides": [2, 2], "pads": [0, 1, 1, 0]}),
    "much_padding": ((1, 20, 9, 21), 37, (5, 3), (None, np.int8), {"strides": [2, 1], "pads": [6, 7, 1, 4]}),
    "deep": ((2, 200, 6, 38), 104, (5, 5), (np.int8, np.uint8), {"strides": [1, 2], "pads": [1, 1, 0, 2]}),
    "gaps": ((2, 16, 8, 5), 16, (1, 2), (np.int8, np.int8), {"strides": [2, 2]}),
}


@pytest.mark.parametrize("case", [pytest.param(name, marks=pytest.mark.slow) for name in EXPANSIONS])
def test_an_expansion_in_int8_stays_in_registers(gpu: Ferrule, rng: Random, case: str) -> None:
    shape, wide, taps, types, attributes = EXPANSIONS[case]
    b = Builder(rng)
    y = expand_and_filter(b, shape[1], wide, taps, types, **attributes)
    narrow(b, y if case == "deep" else b.round_trip(y, 1 / 8), wide)
    flags = ["--level", "1", "--disable-tactics", "separable,hopper_prologue"]
    assert_used(gpu, kernels_that_agree(gpu, b, [coarse(rng, *shape)], *flags), "expanded_int8")


def test_a_block_keeps_its_tensors_in_8_bits_at_any_shape(gpu: Ferrule, rng: Random) -> None:
    b = Builder(rng)
    y = expand_and_filter(b, 16, 88, (5, 5), (np.int8, np.int8), pads=[2] * 4)
    y = b.round_trip(y, 2.0 ** rng.integers(-3, 0, 88), 2 * rng.integers(0, 128, 88), np.uint8, axis=1)
    b.add("Conv", b.add("Mul", y, squeeze(b, y, 88)), normal(rng, 24, 88, 1, 1))
    inputs = [coarse(rng, *shape) for shape in [(3, 16, 28, 29), (2, 16, 3, 17), (1, 16, 1, 1)]]
    kernels = kernels_that_agree(gpu, b, inputs, limit=5e-3)
    assert_used(gpu, kernels, "expanded_int8")
    assert_used(gpu, kernels, "gated_codes")


@pytest.mark.slow
def test_an_expansion_in_fp16_leaves_codes_and_their_sums(gpu: Ferrule, rng: Random) -> None:
    b = Builder(rng)
    y = b.add("Conv", b.add("Relu", b.add("Conv", "x", coarse(rng, 72, 16, 1, 1))), coarse(rng, 72, 1, 3, 3), group=72)
    y = b.round_trip(y, 1 / 4, 100, np.uint8)
    y = b.add("Conv", b.add("Mul", y, squeeze(b, y, 72)), normal(rng, 16, 72, 1, 1))
    b.add("Add", y, b.add("Conv", b.round_trip("x", 1 / 8), b.round_trip(coarse(rng, 16, 16, 3, 3), 1 / 8)))
    # Pooling the pixels takes as few kernels, so the stand-in's times would choose by chance. The cost model prefers
    # the sums for large pictures.
    gpu.environment["STANDIN_PROCESSORS"] = "132"
    kernels = kernels_that_agree(gpu, b, [coarse(rng, 3, 16, 199, 200)], limit=5e-3)
    assert_used(gpu, kernels, "expanded_depthwise", "with sums")


# Input, columns, the type of the codes, and the least of the scales.
GATES: dict[str, Any] = {
    "half_a_step": ((3, 8, 5, 3), 21, np.int8, 2**-6),
    "many_chunks": ((2, 744, 3, 5), 104, np.uint8, 2**-6),
    "fp8": ((2, 168, 13, 11), 40, FP8, 2**-6),
    "small_scales": ((1, 48, 150), 16, np.uint8, 2**-20),
}


@pytest.mark.parametrize("case", [pytest.param(name, marks=pytest.mark.slow) for name in GATES])
def test_codes_are_gated_on_their_way_into_a_convolution(gpu: Ferrule, rng: Random, case: str) -> None:
    shape, columns, dtype, least = GATES[case]
    b, channels, window = Builder(rng), shape[1], (1,) * (len(shape) - 2)
    gains = b.round_trip(np.full((channels, 1, *window), least * 64, np.float32), least)
    x = b.add("Conv", b.round_trip("x", 1 / 8), gains, group=channels)
    zero_points = 0 if dtype is FP8 else 2 * rng.integers(np.iinfo(dtype).min // 2, np.iinfo(dtype).max // 2, channels)
    decoded = b.round_trip(x, least * 2.0 ** rng.integers(0, 3, channels), zero_points, dtype, axis=1)
    hidden = b.add("Conv", b.add("GlobalAveragePool", decoded), normal(rng, 8, channels, *window, scale=1e-3 / least))
    mixed = b.add("Conv", b.add("Tanh", hidden), normal(rng, channels, 8, *window))
    weights = normal(rng, columns, channels, *window, scale=channels**-0.5 / (least * 64))
    y = b.add("Conv", b.add("Mul", b.add("Sigmoid", mixed), decoded), weights, normal(rng, columns))
    b.add("Add", y, b.add("Slice", "x", np.array([0]), np.array([1]), np.array([1])))
    flags = ["--level", "1", "--disable-tactics", "hopper_chain,mma_chain,excite"]
    assert_used(gpu, kernels_that_agree(gpu, b, [coarse(rng, *shape)], *flags, limit=4e-3), "gated_codes")
