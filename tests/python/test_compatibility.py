"""What earlier releases wrote still works. Files in tests/stored are added to, and never made again."""

import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest
from harness import Ferrule, onnxruntime_outputs

ROOT = Path(__file__).resolve().parents[2]
STORED = ROOT / "tests" / "stored"


def error_of(ferrule: Ferrule, engine: Path) -> float:
    """The relative error of an engine of the stored model."""
    feed = {"x": np.random.default_rng(1).uniform(-1, 1, (3, 32)).astype(np.float32)}
    expected = onnxruntime_outputs(onnx.load(STORED / "model.onnx"), feed)[0]
    return float(np.linalg.norm(ferrule.run(engine, feed)[0] - expected) / np.linalg.norm(expected))


@pytest.mark.parametrize(
    ("name", "limit"), [("cpu-v1", 1e-6), ("cpu-int8-v1", 2e-2), ("portable-sm90-v1", 1e-6), ("portable-sm90-v2", 1e-6)]
)
def test_stored_engines_run_on_the_cpu(ferrule: Ferrule, name: str, limit: float) -> None:
    assert error_of(ferrule.on("cpu"), STORED / f"{name}.engine") < limit


@pytest.mark.parametrize(("plan_version", "limit"), [(1, 1e-5), (2, 2e-3)])
def test_a_stored_gpu_engine_loads(ferrule: Ferrule, plan_version: int, limit: float) -> None:
    engine = STORED / f"portable-sm90-v{plan_version}.engine"
    described = ferrule("inspect", engine).stdout
    assert "sm_90" in described and "linear" in described
    if ferrule.device == "cuda":
        assert error_of(ferrule, engine) < limit


def test_a_stored_gpu_engine_can_be_refitted(ferrule: Ferrule, tmp_path: Path) -> None:
    ferrule("refit", STORED / "tuning-v1.engine", "--model", STORED / "model.onnx", "-o", "new.engine")
    assert error_of(ferrule.on("cpu"), tmp_path / "new.engine") < 1e-6


def test_a_stored_calibration_cache_gives_its_scales(ferrule: Ferrule, tmp_path: Path) -> None:
    cache = shutil.copy(STORED / "calibration-v1.cache", tmp_path)
    cpu = ferrule.on("cpu")
    engine = cpu.build(STORED / "model.onnx", "--precision", "int8", "--calibration-cache", cache)
    assert 1e-4 < error_of(cpu, engine) < 2e-2


def test_a_stored_timing_cache_is_read_and_its_lines_are_kept(gpu: Ferrule, tmp_path: Path) -> None:
    stored = (STORED / "timings-v1.cache").read_text().splitlines()
    cache = Path(shutil.copy(STORED / "timings-v1.cache", tmp_path))
    gpu.build(STORED / "model.onnx", "--precision", "fp16", "--level", 1, "--timing-cache", cache)
    written = cache.read_text().splitlines()
    assert len(written) > len(stored)
    assert all(any(line.startswith(old) for line in written) for old in stored)


def test_exported_symbols(ferrule: Ferrule) -> None:
    library = ferrule.binary.parent / "libferrule.so"
    listing = subprocess.run(["nm", "-D", "--defined-only", library], check=True, capture_output=True, text=True).stdout
    exported = {line.split()[-1] for line in listing.splitlines()}
    headers = "".join(path.read_text() for path in (ROOT / "include").glob("*.h"))
    declared = set(re.findall(r"^FERRULE_API[^(;]*\b(ferrule_\w+)\(", headers, re.MULTILINE))
    assert {name for name in exported if not name.startswith("__")} == declared  # sanitizers add their own
    assert {name for path in STORED.glob("symbols-*.txt") for name in path.read_text().split()} <= exported
