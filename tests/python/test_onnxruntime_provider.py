"""Ferrule as ONNX Runtime's plugin provider. The checks run in a process of their own, which loads the library."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from harness import Ferrule, unavailable

pytestmark = pytest.mark.slow  # Python cannot load a library that was built with sanitizers.


def run_checks(ferrule: Ferrule, provider: str) -> None:
    library = ferrule.binary.parent / "libferrule_onnxruntime.so"
    if not library.is_file():
        unavailable("the provider is not built: see docs/onnxruntime.md")
    script = Path(__file__).with_name("provider_checks.py")
    # The provider keeps its CUDA context until the process ends.
    environment = ferrule.environment | {"STANDIN_STRICT": "0", "PYTHONPATH": os.fspath(script.parent)}
    device = "cpu" if ferrule.device == "cpu" else "cuda"
    command = [sys.executable, str(script), str(library), provider, device]
    done = subprocess.run(command, cwd=ferrule.folder, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-4000:]


def test_tensors_in_host_memory(ferrule: Ferrule) -> None:
    run_checks(ferrule, "FerruleExecutionProvider")


def test_tensors_in_gpu_memory(gpu: Ferrule) -> None:
    run_checks(gpu, "FerruleCudaExecutionProvider")
