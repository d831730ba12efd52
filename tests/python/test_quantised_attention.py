"""Attention with its scores in FP8, from a model's own scales and from calibration."""

from pathlib import Path
from typing import Any

import numpy as np
import onnx
import pytest
from harness import Array, Ferrule, make_model, onnxruntime_outputs
from kernel_checks import normal, tactics_of
from onnx import TensorProto, helper
from quantised_models import narrow_kernels, node, reasons, spread_error


def attention(feed: dict[str, Array], scales: dict[str, float], shapes: Any = None) -> onnx.ModelProto:
    """The tensors that `scales` names are quantised to FP8 and back."""
    nodes = []

    def read(name: str) -> str:
        if name not in scales:
            return name
        nodes.append(node("QuantizeLinear", [name, f"{name}_scale", "zero"], [f"{name}_codes"]))
        nodes.append(node("DequantizeLinear", [f"{name}_codes", f"{name}_scale", "zero"], [f"{name}_back"]))
        return f"{name}_back"

    nodes.append(node("Transpose", ["k"], ["kt"], perm=[0, 1, 3, 2]))
    nodes.append(node("MatMul", [read("q"), read("kt")], ["products"], name="scores"))
    nodes.append(node("Mul", ["products", "root"], ["scaled"]))
    nodes.append(node("Softmax", ["scaled"], ["weights"]))
    nodes.append(node("MatMul", [read("weights"), read("v")], ["y"], name="mix"))
    constants = {f"{name}_scale": np.array(scale, np.float32) for name, scale in scales.items()}
    constants["root"] = np.array(feed["q"].shape[3] ** -0.5, np.float32)
    constants["zero"] = np.zeros((), helper.tensor_dtype_to_np_dtype(TensorProto.FLOAT8E4M3FN))
    return make_model(nodes, feed, ["y"], constants, opset=19, shapes=shapes)


def operands(rng: np.random.Generator, queries: int, keys: int, depth: int) -> dict[str, Array]:
    return {
        "q": normal(rng, 1, 2, queries, depth),
        "k": normal(rng, 1, 2, keys, depth),
        "v": normal(rng, 1, 2, keys, 24),
    }


@pytest.mark.kernels
@pytest.mark.parametrize(("keys", "depth"), [(50, 40), pytest.param(700, 160, marks=pytest.mark.slow)])
def test_a_model_s_own_scales(gpu: Ferrule, rng: np.random.Generator, keys: int, depth: int) -> None:
    """The kernel leaves the weights in FP16, so its result is that of the model without their rounding."""
    feed, scales = operands(rng, 70, keys, depth), {"q": 1 / 64, "kt": 1 / 128, "v": 1 / 32}
    feed = {name: x.astype(np.float16).astype(np.float32) for name, x in feed.items()}
    engine = gpu.build(attention(feed, scales | {"weights": 1 / 448}), "--precision", "fp16")
    report = gpu.report("inspect", engine)
    if report["arch"] != "sm_90":
        pytest.skip("not a Hopper card")
    assert [kernel["tactic"] for kernel in narrow_kernels(report)] == ["hopper_attention"]
    assert spread_error(gpu.run(engine, feed)[0], onnxruntime_outputs(attention(feed, scales), feed)[0]) < 2e-3


@pytest.mark.kernels
@pytest.mark.parametrize("scale", [1 / 4480, 1.0], ids=["clipped", "flushed"])
def test_weights_that_are_more_than_rounded_stay_apart(gpu: Ferrule, rng: np.random.Generator, scale: float) -> None:
    model = attention(operands(rng, 16, 16, 16), {"weights": scale})
    report = gpu.report("inspect", model, "--precision", "fp16", "--level", 0, "--guard", "off")
    assert not any("attention" in tactic for tactic in tactics_of(report))


@pytest.mark.parametrize(("tuned", "precision"), [(8192, "fp8"), (8192, "best"), (256, "fp8")])
def test_calibration_takes_long_attention(
    ferrule: Ferrule, rng: np.random.Generator, tmp_path: Path, tuned: int, precision: str
) -> None:
    cpu, feed = ferrule.on("cpu"), operands(rng, 12, 12, 128)
    model = attention(feed, {}, {"q": [1, 2, "n", 128], "k": [1, 2, "n", 128], "v": [1, 2, "n", 24]})
    (tmp_path / "rows").mkdir()
    for index in range(10):
        np.savez(tmp_path / "rows" / f"{index}.npz", **operands(rng, 12, 12, 128))
    flags = [f"--{point}-shape=q=1x2x{n}x128" for point, n in (("min", 1), ("opt", tuned), ("max", tuned))]
    flags += ["--precision", precision, "--samples", "rows", "--max-error", "0.1", "--guard", "off"]
    engine = cpu.build(model, *flags, "--export-quantised", "q.onnx")
    error = spread_error(ours := cpu.run(engine, feed)[0], onnxruntime_outputs(model, feed)[0])
    if tuned == 256:
        assert error < 1e-5
        return
    assert not reasons(cpu.report("inspect", engine))
    assert 0.005 < error < 0.08
    assert spread_error(onnxruntime_outputs(onnx.load(tmp_path / "q.onnx"), feed)[0], ours) < error / 10
