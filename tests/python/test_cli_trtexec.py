"""trtexec's spelling, and the lines and files that its users' scripts read."""

import json
import re
from pathlib import Path
from typing import Any

import numpy as np
import pytest
from cli_models import weighted_sum
from harness import Ferrule

STAMP = r"\[\d\d/\d\d/\d{4}-\d\d:\d\d:\d\d\] \[I\] "
NUMBER = r"\d+\.\d+"
BRIEF = ["--duration=0", "--warmUp=0"]


def trtexec(ferrule: Ferrule, *flags: str, status: int = 0) -> Any:
    done = ferrule(*flags, *ferrule.build_flags, status=status)
    last = done.stdout.splitlines()[-1]
    assert last.startswith("&&&& FAILED" if status else "&&&& PASSED")
    assert last.endswith(f"# ferrule {' '.join([*flags, *ferrule.build_flags])}")
    return done


@pytest.fixture
def onnx_flag(ferrule: Ferrule) -> str:
    return f"--onnx={ferrule.save(weighted_sum())}"


def test_build_save_load_and_time(ferrule: Ferrule, onnx_flag: str) -> None:
    shapes = ["--minShapes=a:1x3,b:0:1x3", "--optShapes='a':4x3,'b:0':4x3", "--maxShapes=*:9x3"]
    text = trtexec(ferrule, "--verbose", onnx_flag, "--fp16", *shapes, "--saveEngine=r.engine", "--best", *BRIEF).stdout
    statistics = ", ".join(
        f"{name} = {NUMBER} ms"
        for name in ["min", "max", "mean", "median", *(rf"percentile\({p}%\)" for p in (90, 95, 99))]
    )
    lines = [rf"Engine built in {NUMBER} sec\.", "=== Performance summary ===", f"Throughput: {NUMBER} qps"]
    lines += [
        f"{title}: {statistics}"
        for title in ("Latency", "Enqueue Time", "H2D Latency", "GPU Compute Time", "D2H Latency")
    ]
    lines += [f"Total Host Walltime: {NUMBER} s", f"Total GPU Compute Time: {NUMBER} s"]
    assert [line for line in lines if not re.search(f"^{STAMP}{line}$", text, re.MULTILINE)] == []
    assert "Input a: float32 4x3" in text

    text = trtexec(
        ferrule, "--loadEngine=r.engine", "--shapes=*:7x3", "--percentile=50", "--infStreams=2", *BRIEF
    ).stdout
    assert "Input a: float32 7x3" in text and "percentile(50%)" in text and "Timed 20 runs" in text
    assert "10x3" in trtexec(ferrule, "--loadEngine=r.engine", "--shapes=*:10x3", status=1).stderr.replace(", ", "x")


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"min": 2}, [2, 2, 2]),
        ({"max": 8}, [8, 8, 8]),
        ({"min": 2, "max": 8}, [2, 8, 8]),
        ({"opt": 4, "max": 8}, [4, 4, 8]),
        ({"min": 2, "opt": 4}, [2, 4, 4]),
    ],
)
def test_missing_shapes(
    ferrule: Ferrule, tmp_path: Path, onnx_flag: str, given: dict[str, int], expected: list[int]
) -> None:
    flags = [f"--{role}Shapes=*:{rows}x3" for role, rows in given.items()]
    assert "Throughput" not in trtexec(ferrule, onnx_flag, *flags, "--saveEngine=e.engine", "--skipInference").stdout
    first = ferrule.report("inspect", tmp_path / "e.engine")["profiles"][0][0]
    assert [first[role][0] for role in ("min", "opt", "max")] == expected


@pytest.mark.parametrize(
    ("flags", "precision"), [("", "tf32"), ("--noTF32", "fp32"), ("--fp16 --noTF32", "fp16"), ("--bf16", "bf16")]
)
def test_precision_flags(gpu: Ferrule, tmp_path: Path, onnx_flag: str, flags: str, precision: str) -> None:
    trtexec(gpu, onnx_flag, *flags.split(), "--shapes=*:2x3", "--saveEngine=e.engine", "--buildOnly", "--guard=off")
    assert gpu.report("inspect", tmp_path / "e.engine")["precision"] == precision


def test_raw_data_and_exports(ferrule: Ferrule, tmp_path: Path, onnx_flag: str) -> None:
    values = np.arange(6, dtype=np.float32)
    values.tofile(tmp_path / "in")
    (3 * values).tofile(tmp_path / "out")
    flags = [onnx_flag, "--shapes=*:2x3", "--loadInputs=a:in,'b:0':in", "--iterations=3", *BRIEF]
    names = ["Output", "Times", "Profile", "LayerInfo"]
    exports = [f"--export{name}={name}.json" for name in names]
    text = trtexec(
        ferrule, *flags, "--loadRefOutputs=y:out", "--dumpOutput", "--dumpProfile", "--dumpLayerInfo", *exports
    ).stdout
    assert "] 0 3 6 9 12 15\n" in text
    outputs, times, profile, layers = (json.loads((tmp_path / f"{name}.json").read_text()) for name in names)
    assert outputs == [{"name": "y", "dimensions": "2x3", "values": [0, 3, 6, 9, 12, 15]}]
    assert len(times) == 3 and len(times[0]) == 12
    assert times[1]["computeMs"] == pytest.approx(times[1]["endComputeMs"] - times[1]["startComputeMs"], abs=1e-6)
    assert profile[0]["count"] > 0 and sum(layer["percentage"] for layer in profile[1:]) == pytest.approx(100)
    assert layers["Bindings"] == ["a", "b:0", "y"]
    assert any("[ONNX Layer: add]" in layer["Metadata"] for layer in layers["Layers"])
    assert layers["Layers"][-1]["Outputs"][0]["Dimensions"] == [2, 3]

    assert "differs in 5 of 6" in trtexec(ferrule, *flags, "--loadRefOutputs=y:in", status=1).stderr
    assert "has 24 bytes" in trtexec(ferrule, onnx_flag, "--shapes=*:3x3", "--loadInputs=a:in", status=1).stderr


def test_flags_that_are_misspelt_idle_or_refused(ferrule: Ferrule, onnx_flag: str) -> None:
    assert "did you mean --saveEngine?" in trtexec(ferrule, onnx_flag, "--save_engine=e", status=2).stderr
    assert "--onnx=MODEL" in trtexec(ferrule, "--fp16", status=2).stderr
    assert (
        "--memPoolSize has no effect"
        in trtexec(ferrule, onnx_flag, "--memPoolSize=workspace:1G", "--skipInference").stderr
    )
    assert "--plugins is not supported" in trtexec(ferrule, onnx_flag, "--plugins=p.so", status=1).stderr
