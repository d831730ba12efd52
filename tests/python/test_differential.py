"""The differential tester passes on Ferrule, reaches every kind of node, and finds and shrinks a planted fault."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from harness import Ferrule, make_model
from onnx import helper

ROOT = Path(__file__).resolve().parents[2]

# Between them, these lower to every primitive and composite.
OPERATORS = """
    Add ArgMax AveragePool Cast Compress Concat Conv ConvTranspose CumSum DequantizeLinear Gather Gemm If Loop MatMul
    MaxPool NonMaxSuppression NonZero Pad QuantizeLinear Range ReduceSum Reshape Scan ScatterElements Shape Slice
    Softmax TopK Transpose Where
"""

# Stands in for the binary. It damages each model that has a Tanh, or dies of it, and otherwise runs the real one.
FAULTY = """#!/bin/bash
for model in "${{@/%//model.onnx}}"; do
  if grep -qs Tanh -- "$model"; then {fault}; fi
done
exec "{binary}" "$@"
"""


def differential(binary: Path, output: Path, *flags: str) -> subprocess.CompletedProcess[str]:
    command = [sys.executable, "-m", "tools.differential", "--binary", str(binary), "--output", str(output), *flags]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)


def test_random_graphs_agree(ferrule: Ferrule) -> None:
    done = differential(ferrule.binary, ferrule.folder, "--count", "300", "--coverage")
    assert done.stdout.endswith("300 passed, 0 failed\n"), done.stdout + done.stderr
    assert done.returncode == 0
    assert set(OPERATORS.split()) <= set(done.stdout.split())


def test_random_graphs_agree_on_the_gpu(gpu: Ferrule) -> None:
    count = "100" if gpu.device == "cuda" else "3"
    done = differential(gpu.binary, gpu.folder, "--device", gpu.device, "--count", count)
    assert done.stdout.endswith(f"{count} passed, 0 failed\n"), done.stdout + done.stderr


@pytest.mark.parametrize(
    ("fault", "status"), [('LC_ALL=C sed -i s/Tanh/Atan/g "$model"', "wrong"), ("kill -KILL $$", "crashed")]
)
@pytest.mark.slow
def test_a_fault_shrinks_to_its_node(ferrule: Ferrule, fault: str, status: str) -> None:
    faulty = ferrule.folder / "faulty"
    faulty.write_text(FAULTY.format(fault=fault, binary=ferrule.binary))
    faulty.chmod(0o755)
    done = differential(faulty, ferrule.folder, "--count", "30", "--shrink", "1")
    assert done.returncode == 1
    assert f": {status}: " in done.stdout, done.stdout + done.stderr
    (saved,) = ferrule.folder.glob("seed_*")
    (node,) = onnx.load(saved / "model.onnx").graph.node
    assert "Tanh" in str(node)
    ferrule("test", saved, "--device", "cpu", "--strict")


def test_a_map_of_a_slice_that_may_be_empty(ferrule: Ferrule) -> None:
    """A slice of at most one element has no stride, but it is not a broadcast."""
    nodes = [helper.make_node("Slice", ["x", "start", "end"], ["part"]), helper.make_node("Neg", ["part"], ["y"])]
    feeds = [{"x": np.ones((1, 3), np.float32), "start": np.array([start])} for start in (0, 1)]
    ferrule.compare(make_model(nodes, feeds[0], ["y"], {"end": np.array([1])}), *feeds)
