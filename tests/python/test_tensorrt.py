"""ferrule.tensorrt, and the package that supplies it as `tensorrt`. Each test is a process with a driver."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from harness import Ferrule, make_model
from onnx import helper

ROOT = Path(__file__).resolve().parents[2]
pytestmark = pytest.mark.slow


def python(gpu: Ferrule, *arguments: str | Path) -> str:
    paths: list[str | Path] = [
        ROOT / "python",
        ROOT / "packages" / "tensorrt",
        *os.environ.get("PYTHONPATH", "").split(":"),
    ]
    environment = gpu.environment | {
        "PYTHONPATH": ":".join(str(Path(path).resolve()) for path in paths if path),
        "FERRULE_LIBRARY": str(gpu.binary.parent / "libferrule.so.0"),
        "STANDIN_STRICT": "0",  # such scripts leave their memory to the end of the process
    }
    command = [sys.executable, *arguments]
    done = subprocess.run(command, capture_output=True, text=True, cwd=gpu.folder, env=environment, check=False)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout


def small_model(gpu: Ferrule) -> Path:
    nodes = [helper.make_node("Relu", ["x"], ["r"], "relu"), helper.make_node("Mul", ["r", "x"], ["y"], "mul")]
    return gpu.save(make_model(nodes, {"x": np.zeros((2, 8), np.float32)}, ["y"], shapes={"x": ["n", 8]}))


def test_ordinary_scripts(gpu: Ferrule) -> None:
    assert python(gpu, Path(__file__).with_name("tensorrt_scripts.py")).count("passed") == 15


def test_each_kind_of_layer(gpu: Ferrule) -> None:
    """Plugins have tests of their own, an attention is one layer, and collectives are refused."""
    printed = python(gpu, Path(__file__).with_name("tensorrt_layers.py"))
    assert printed == "not covered: PLUGIN PLUGIN_V2 PLUGIN_V3 ATTENTION_INPUT DIST_COLLECTIVE\n"


@pytest.mark.skipif(not importlib.util.find_spec("polygraphy"), reason="needs polygraphy")
def test_polygraphy(gpu: Ferrule) -> None:
    tool = ["-c", "import sys; from polygraphy.tools import main; sys.exit(main())"]
    run = [*tool, "run", str(small_model(gpu)), "--trt", "--onnxrt", "--input-shapes", "x:[3,8]"]
    assert "PASSED" in python(gpu, *run, "--fp16", "--save-engine", "saved.engine", "--save-timing-cache", "timings")
    assert "PASSED | Output: 'r'" in python(gpu, *run, "--trt-outputs", "mark", "all", "--onnx-outputs", "mark", "all")
    assert "mul" in python(gpu, *tool, "inspect", "model", "saved.engine", "--show", "layers")


@pytest.mark.skipif(not importlib.util.find_spec("ultralytics"), reason="needs ultralytics")
def test_ultralytics_exporter(gpu: Ferrule) -> None:
    gpu.environment |= {"YOLO_OFFLINE": "true", "YOLO_AUTOINSTALL": "false", "YOLO_CONFIG_DIR": str(gpu.folder)}
    # A build comes first, so that the stand-in's NVRTC is loaded before PyTorch brings the real one.
    scripts = [str(Path(__file__).with_name("tensorrt_scripts.py")), "output_allocators", "ultralytics_export"]
    assert "passed ultralytics" in python(gpu, *scripts)
