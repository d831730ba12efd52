"""What the tests of hand-written kernels share."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from harness import Argument, Array, Feed, Ferrule, onnxruntime_outputs
from onnx import helper

# Relative to the largest expected value.
TOLERANCES = {"fp32": 1e-5, "fp16": 3e-3, "tf32": 3e-3, "bf16": 2.5e-2}


def normal(rng: np.random.Generator, *shape: int, scale: float = 1.0) -> Array:
    return (rng.standard_normal(shape) * scale).astype(np.float32)


def conv(
    rng: np.random.Generator,
    constants: dict[str, Array],
    source: str,
    result: str,
    channels: int,
    filters: int,
    taps: Sequence[int],
    transposed: bool = False,
    **attributes: Any,
) -> onnx.NodeProto:
    """A convolution with a bias, whose weights are added to `constants`."""
    groups = attributes.get("group", 1)
    shape = (channels, filters // groups) if transposed else (filters, channels // groups)
    constants[f"{result}_w"] = normal(rng, *shape, *taps, scale=(channels // groups * int(np.prod(taps))) ** -0.5)
    constants[f"{result}_b"] = normal(rng, filters)
    inputs = [source, f"{result}_w", f"{result}_b"]
    return helper.make_node("ConvTranspose" if transposed else "Conv", inputs, [result], name=result, **attributes)


def check_engine(gpu: Ferrule, model: onnx.ModelProto, feeds: Sequence[Feed], precision: str, *flags: Argument) -> Any:
    """Builds one engine, compares it with ONNX Runtime on each feed, and returns what `inspect` says of it."""
    engine = gpu.build(model, "--precision", precision, *flags)
    for feed in feeds:
        for actual, expected in zip(gpu.run(engine, feed), onnxruntime_outputs(model, feed), strict=True):
            largest = np.abs(expected[np.isfinite(expected)]).max(initial=0)
            np.testing.assert_allclose(actual, expected, rtol=0, atol=TOLERANCES[precision] * largest)
    return gpu.report("inspect", engine)


def tactics_of(report: Any) -> set[str]:
    return {kernel["tactic"] for kernel in report["kernels"]}
