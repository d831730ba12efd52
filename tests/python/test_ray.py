"""Ray Serve and Ray Data, on real clusters. Each has namespaces of its own, with loopback alone."""

import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from harness import Ferrule, unavailable
from serving_models import TEXT, TEXT_RANGES, pixels_of

pytestmark = pytest.mark.slow  # Python cannot load a library that was built with sanitizers.

ISOLATED = ["unshare", "--map-root-user", "--net", "--pid", "--fork", "--mount-proc", "--kill-child"]
ON_REQUEST = pytest.mark.skipif("FERRULE_CLUSTER_TEST" not in os.environ, reason="takes minutes: make cluster-test")


def environment_of(ferrule: Ferrule) -> dict[str, str]:
    library = ferrule.binary.parent / "libferrule.so.0"
    return ferrule.environment | {"PYTHONPATH": os.pathsep.join(sys.path), "FERRULE_LIBRARY": str(library)}


@pytest.fixture
def cpu(ferrule: Ferrule) -> Ferrule:
    if not importlib.util.find_spec("ray"):
        unavailable("needs Ray")
    if not shutil.which("unshare") or subprocess.run([*ISOLATED, "true"], capture_output=True, check=False).returncode:
        unavailable("Ray is started only in a network namespace with loopback alone, and unshare cannot make one here")
    cpu = ferrule.on("cpu")
    cpu.build(TEXT, *TEXT_RANGES).rename(cpu.folder / "text.engine")
    return cpu


def run_isolated(ferrule: Ferrule, *arguments: str | Path) -> subprocess.CompletedProcess[str]:
    command, environment = [*ISOLATED, sys.executable, *arguments], environment_of(ferrule)
    environment["RAY_metrics_report_interval_ms"] = "1000"
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # each of Ray's many processes would compile it afresh
    return subprocess.run(
        command, cwd=ferrule.folder, env=environment, capture_output=True, text=True, timeout=400, check=False
    )


@pytest.mark.parametrize("check", ["one_command", "scoring", pytest.param("two_nodes", marks=ON_REQUEST)])
def test_a_cluster(cpu: Ferrule, check: str) -> None:
    flags = ["--min-shape", "x=1x3x8x8", "--max-shape", "x=16x3x8x8"]
    cpu.build(pixels_of("n, 3, 8, 8"), *flags).rename(cpu.folder / "pictures.engine")
    done = run_isolated(cpu, Path(__file__).with_name("ray_checks.py"), check)
    print(done.stdout[-3000:])
    assert done.returncode == 0, done.stderr[-6000:]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["absent.engine"], "absent.engine"),
        (["model.onnx"], "ferrule build"),
        (["text.engine", "--pad", "id=0"], "no input 'id'"),
        (["text.engine", "--pad", "ids=0.5"], "cannot be padded with 0.5"),
        (["text.engine", "--pad", "ids"], "NAME=NUMBER"),
    ],
)
def test_a_bad_command_is_refused_before_ray_starts(cpu: Ferrule, arguments: list[str], cause: str) -> None:
    done = run_isolated(cpu, "-m", "ferrule_ray", *arguments)
    assert done.returncode in (1, 2) and cause in done.stderr and "Traceback" not in done.stderr
