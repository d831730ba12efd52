"""Options and fixtures. The same tests run on the CPU, on the stand-in driver and on a GPU."""

import os
from pathlib import Path

import numpy as np
import pytest

pytest.register_assert_rewrite("harness")

from harness import Ferrule  # noqa: E402

ROOT = Path(__file__).resolve().parents[2]


def pytest_addoption(parser: pytest.Parser) -> None:
    binary = ROOT / os.environ.get("FERRULE_BUILD", "build") / "ferrule"
    parser.addoption("--ferrule", type=Path, default=binary, help="the binary to test")
    parser.addoption("--device", choices=["cpu", "standin", "cuda"], default="cpu", help="where engines run")


def make_ferrule(config: pytest.Config, folders: pytest.TempPathFactory, folder: Path) -> Ferrule:
    binary = config.getoption("--ferrule").resolve()
    if not binary.is_file():
        pytest.exit(f"{binary} does not exist: run make, or pass --ferrule PATH")
    return Ferrule(binary, config.getoption("--device"), folder, folders.getbasetemp() / "cache")


@pytest.fixture
def ferrule(pytestconfig: pytest.Config, tmp_path_factory: pytest.TempPathFactory, tmp_path: Path) -> Ferrule:
    """The binary on the chosen device, working in the test's tmp_path."""
    return make_ferrule(pytestconfig, tmp_path_factory, tmp_path)


@pytest.fixture(scope="module")
def module_ferrule(pytestconfig: pytest.Config, tmp_path_factory: pytest.TempPathFactory) -> Ferrule:
    """The same, for fixtures that a module's tests share."""
    return make_ferrule(pytestconfig, tmp_path_factory, tmp_path_factory.mktemp("module"))


@pytest.fixture
def gpu(ferrule: Ferrule) -> Ferrule:
    """For tests of the GPU back end: the GPU under --device cuda, else the stand-in driver."""
    return ferrule.on("cuda" if ferrule.device == "cuda" else "standin")


@pytest.fixture
def rng() -> np.random.Generator:
    return np.random.default_rng(0)
