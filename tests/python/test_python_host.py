"""No use of the Python package ends in a signal, hangs or prints."""

import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow  # a library built with sanitizers cannot be loaded into Python

SCRIPT = Path(__file__).with_name("host_scripts.py")


def run(ferrule, name):
    # A process that ends with threads still in the driver keeps its memory, which the stand-in would call a leak.
    environment = ferrule.environment | {"PYTHONPATH": str(SCRIPT.parents[2] / "python"), "STANDIN_STRICT": "0"}
    command = [sys.executable, SCRIPT, name, "cpu" if ferrule.device == "cpu" else "cuda"]
    done = subprocess.run(
        command, cwd=ferrule.folder, env=environment, capture_output=True, text=True, timeout=120, check=False
    )
    assert (done.returncode, done.stdout, done.stderr) == (0, "done\n", "")


@pytest.mark.parametrize(
    "name",
    [
        "exit_while_threads_run_and_build",
        "signals_stop_a_loop",
        "close_and_share",
        "copies_and_misuse",
        "files_rewritten_while_open",
        "ctrl_c_stops_a_build",
    ],
)
def test_on_the_cpu(ferrule, name):
    run(ferrule.on("cpu"), name)


@pytest.mark.parametrize("name", ["exit_while_threads_run_and_build", "signals_stop_a_loop"])
def test_on_the_gpu(gpu, name):
    run(gpu, name)
