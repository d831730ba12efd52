"""Giving an engine new weights."""

from pathlib import Path
from typing import Any

import numpy as np
import onnx
import pytest
from harness import Argument, Array, Ferrule, make_model, onnxruntime_outputs
from onnx import helper, numpy_helper
from onnx.helper import make_node as node

X = np.random.default_rng(0).standard_normal((2, 32, 6, 6), dtype=np.float32)


def weights_of(seed: int) -> dict[str, Array]:
    rng = np.random.default_rng(seed)
    vectors = {name: rng.uniform(0.5, 1.5, 32).astype(np.float32) for name in ("gain", "shift", "mean", "variance")}
    return {"w": rng.standard_normal((32, 32, 3, 3), dtype=np.float32) / 17, **vectors}


def layer(weights: dict[str, Array]) -> onnx.ModelProto:
    """A convolution into which a normalisation is folded. One weight is a Constant, and one a list of floats."""
    nodes = [
        node("Constant", [], ["shift"], value=numpy_helper.from_array(weights["shift"])),
        node("Conv", ["x", "w"], ["a"], pads=[1, 1, 1, 1]),
        node("BatchNormalization", ["a", "gain", "shift", "mean", "variance"], ["b"]),
        node("Relu", ["b"], ["y"]),
    ]
    model = make_model(nodes, {"x": X}, ["y"], {name: weights[name] for name in ("w", "gain", "mean")})
    model.graph.initializer.append(
        helper.make_tensor("variance", onnx.TensorProto.FLOAT, [32], weights["variance"].tolist())
    )
    return model


def refit(ferrule: Ferrule, engine: Path, *flags: Argument) -> Path:
    refitted = ferrule.new_path(".engine")
    ferrule("refit", engine, "-o", refitted, "--strict", *flags)
    return refitted


def archive(ferrule: Ferrule, weights: dict[str, Any]) -> Path:
    path = ferrule.new_path(".npz")
    np.savez(path, **weights)
    return path


def assert_computes(ferrule: Ferrule, engine: Path, weights: dict[str, Array]) -> None:
    (expected,) = onnxruntime_outputs(layer(weights), {"x": X})
    np.testing.assert_allclose(ferrule.run(engine, {"x": X})[0], expected, atol=2e-2)


@pytest.mark.parametrize("on_gpu", [False, True])
def test_refits_by_name_add_up(gpu: Ferrule, on_gpu: bool) -> None:
    ferrule, old, new = gpu if on_gpu else gpu.on("cpu"), weights_of(1), weights_of(2)
    engine = ferrule.build(layer(old), "--portable", "--precision", "fp16")
    assert {"name": "shift", "dtype": "float32", "shape": [32]} in ferrule.report("inspect", engine)["weights"]
    np.save(ferrule.folder / "variance.npy", new["variance"])
    first = refit(ferrule, engine, "--weights", "variance=variance.npy")
    assert_computes(ferrule, first, {**old, "variance": new["variance"]})
    second = refit(ferrule, first, "--weights", archive(ferrule, {n: new[n] for n in new if n != "variance"}))
    assert_computes(ferrule, second, new)
    assert_computes(ferrule, engine, old)


def test_a_refit_keeps_the_tuning_and_compiles_nothing(gpu: Ferrule) -> None:
    engine = gpu.build(layer(weights_of(1)), "--precision", "fp16", "--level", 1)
    refitted, model = gpu.new_path(".engine"), gpu.save(layer(weights_of(2)))
    log = gpu("refit", engine, "-o", refitted, "--model", model, "--cache", "off", "--verbose").stderr
    assert "compiled or found" not in log and "checked and timed" not in log
    before, after = gpu.report("inspect", engine), gpu.report("inspect", refitted)
    assert any(kernel["tuned_us"] for kernel in before["kernels"])
    assert after["kernels"] == before["kernels"] and after["verdict"]["status"] == "passed"
    assert_computes(gpu, refitted, weights_of(2))
    gpu("verify", refitted, "--model", model)
    assert (
        "must be given one"
        in gpu("refit", engine, "-o", refitted, "--weights", archive(gpu, weights_of(2)), status=1).stderr
    )


def test_wrong_weights_are_refused(ferrule: Ferrule) -> None:
    engine, output = ferrule.build(layer(weights_of(1)), "--portable"), ferrule.new_path(".engine")

    def refusal(*flags: Argument) -> str:
        return ferrule("refit", engine, "-o", output, *flags, status=1).stderr

    gain = weights_of(2)["gain"]
    assert "no initializer or Constant named 'bias'" in refusal("--weights", archive(ferrule, {"bias": gain}))
    assert "must be float32 [32], not float32 [31]" in refusal("--weights", archive(ferrule, {"gain": gain[1:]}))
    assert "not float16" in refusal("--weights", archive(ferrule, {"gain": gain.astype(np.float16)}))
    again = archive(ferrule, {"gain": gain})
    assert "given twice" in refusal("--weights", again, "--weights", again)
    assert "'z'" in refusal("--model", ferrule.save(make_model([node("Relu", ["x"], ["z"])], {"x": X}, ["z"])))
    assert not output.exists()


def test_weights_that_share_external_data_change_together(ferrule: Ferrule) -> None:
    x = np.ones(4, np.float32)
    model = make_model(
        [node("Mul", ["x", "a"], ["t"]), node("Add", ["t", "b"], ["y"])], {"x": x}, ["y"], {"a": x, "b": x}
    )
    (ferrule.folder / "tied.data").write_bytes(x.tobytes())
    for tensor in model.graph.initializer:
        tensor.ClearField("raw_data")
        tensor.data_location = onnx.TensorProto.EXTERNAL
        tensor.external_data.add(key="location", value="tied.data")
    engine = ferrule.build(model, "--portable")
    alone = ferrule("refit", engine, "-o", engine, "--weights", archive(ferrule, {"a": 3 * x}), status=1)
    assert "share their data" in alone.stderr
    both = refit(ferrule, engine, "--weights", archive(ferrule, {"a": 3 * x, "b": 3 * x}))
    np.testing.assert_array_equal(ferrule.run(both, {"x": x})[0], 6 * x)


def test_a_calibrated_engine_is_refused(gpu: Ferrule) -> None:
    (gpu.folder / "samples").mkdir()
    for number in range(4):
        np.save(gpu.folder / "samples" / f"{number}.npy", np.roll(X, number, axis=1))
    engine = gpu.build(layer(weights_of(1)), "--precision", "int8", "--samples", "samples")
    done = gpu("refit", engine, "-o", gpu.new_path(), "--model", gpu.save(layer(weights_of(2))), status=1)
    assert "scales suit the old weights" in done.stderr


def test_large_weights_wherever_the_file_has_them(ferrule: Ferrule, rng: np.random.Generator) -> None:
    """A protobuf aligns nothing, and names of these lengths put the weights at each kind of offset."""
    names, x = ["a", "bb", "ccc", "dddd"], rng.standard_normal((1, 128), np.float32)
    old, new = ({name: rng.standard_normal((128, 128), np.float32) for name in names} for _ in range(2))
    nodes = [node("MatMul", ["x", name], [f"y_{name}"]) for name in names]
    cpu = ferrule.on("cpu")
    engine = cpu.build(make_model(nodes, {"x": x}, [f"y_{name}" for name in names], old))
    outputs = cpu.run(refit(cpu, engine, "--weights", archive(cpu, new)), {"x": x})
    for name, y in zip(names, outputs, strict=True):
        np.testing.assert_allclose(y, x @ new[name], atol=1e-4)
