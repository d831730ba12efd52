"""TensorRT's C++ interface: the programs and the plugins of tests/tensorrt."""

import json
import subprocess
from pathlib import Path

import numpy as np
import pytest
from harness import Ferrule, make_model
from onnx import helper

pytestmark = pytest.mark.slow


def built(gpu: Ferrule, name: str) -> Path:
    path = gpu.binary.parent / "tests" / name
    if not path.exists():
        pytest.skip(f"{name} is not built")
    return path


def run(gpu: Ferrule, major: int, *arguments: str | Path) -> None:
    command = [built(gpu, f"tensorrt_programs_{major}"), *arguments]
    done = subprocess.run(command, capture_output=True, text=True, cwd=gpu.folder, env=gpu.environment, check=False)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("major", [8, 10])
@pytest.mark.parametrize("name", ["named_tensors", "bindings", "refusals", "implicit_batch", "calibration", "layers"])
def test_programs(gpu: Ferrule, major: int, name: str) -> None:
    nodes = [helper.make_node("Relu", ["x"], ["r"], "relu"), helper.make_node("Mul", ["r", "w"], ["y"], "mul")]
    model = make_model(
        nodes, {"x": np.zeros((1, 2), np.float32)}, ["y"], {"w": np.float32([2, 3])}, shapes={"x": ["n", 2]}
    )
    run(gpu, major, name, gpu.save(model))


def test_plugins_as_layers(gpu: Ferrule) -> None:
    run(gpu, 10, "plugins", built(gpu, "libtensorrt_plugins.so"))


def test_plugins_as_nodes(gpu: Ferrule) -> None:
    """trtexec loads the library, both to build and to run."""
    library, x = built(gpu, "libtensorrt_plugins.so"), np.float32([[1, 2], [3, 4]])
    steps = [("Batched", "x", "a", 2.0), ("Dynamic", "a", "b", 3.0), ("Third", "b", "y", 5.0)]
    nodes = [helper.make_node(name, [a], [b], domain="trt.plugins", gain=gain) for name, a, b, gain in steps]
    model = gpu.save(make_model(nodes, {"x": x}, ["y"]))
    gpu(f"--onnx={model}", f"--staticPlugins={library}", "--saveEngine=e.engine", "--skipInference", "--level=0")
    engine = gpu.folder / "e.engine"
    np.testing.assert_array_equal(gpu.run(engine, {"x": x}, "--plugin", library)[0], np.tile(30 * x, 8))
    assert "unchecked" in json.dumps(gpu.report("inspect", engine, "--plugin", library)["verdict"])
    assert "Batched" in gpu("--loadEngine=e.engine", status=1).stderr
