"""An installed Ferrule, moved elsewhere, serves the command line, pkg-config and CMake."""

import os
import subprocess
from pathlib import Path

import pytest
from harness import Ferrule

pytestmark = pytest.mark.slow

PROGRAM = """
#include <ferrule.h>
#include <stdio.h>
int main(void) { puts(ferrule_version()); }
"""

PROJECT = """
cmake_minimum_required(VERSION 3.20)
project(user C)
find_package(ferrule 0.1 REQUIRED)
add_executable(user user.c)
target_link_libraries(user ferrule::ferrule)
"""


def output_of(*command: str | Path, **environment: str) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, env=os.environ | environment).stdout


def test_an_installation_is_whole(ferrule: Ferrule, tmp_path: Path) -> None:
    if not (ferrule.binary.parent / "cmake_install.cmake").is_file() or ferrule.device == "cuda":
        pytest.skip("this tests a build folder, and needs no card")
    output_of("cmake", "--install", ferrule.binary.parent, "--prefix", tmp_path / "first")
    prefix = (tmp_path / "first").rename(tmp_path / "moved")
    package = next(prefix.rglob("ferrule.pc"))
    version = output_of("pkg-config", "--modversion", package)
    assert version.strip() in output_of(prefix / "bin" / "ferrule", "--version")

    (tmp_path / "user.c").write_text(PROGRAM)
    flags = output_of("pkg-config", "--cflags", "--libs", package).split()
    output_of("cc", tmp_path / "user.c", "-o", tmp_path / "plain", *flags)
    assert output_of(tmp_path / "plain", LD_LIBRARY_PATH=str(package.parents[1])) == version

    (tmp_path / "CMakeLists.txt").write_text(PROJECT)
    output_of("cmake", "-S", tmp_path, "-B", tmp_path / "build", f"-DCMAKE_PREFIX_PATH={prefix}")
    output_of("cmake", "--build", tmp_path / "build")
    assert output_of(tmp_path / "build" / "user") == version
