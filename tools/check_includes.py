"""Checks that each folder includes only the headers of those that it may depend on."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

ROOT = Path(__file__).resolve().parent.parent
SUFFIXES = {".c", ".h", ".cuh", ".cpp"}

# What a folder may include is transitive, and any may include the public header. A subfolder without a row belongs to
# its parent.
MAY_INCLUDE = {
    "base": [],
    "ir": ["base"],
    "target": ["ir"],
    "eval": ["ir"],
    "onnx/format": ["eval"],
    "onnx": ["onnx/format"],
    "passes": ["eval", "target"],
    "plan": ["target"],
    "runtime": ["plan"],
    "cuda/ptx": [],
    "cuda": ["eval", "runtime", "cuda/ptx"],
    "cuda/codegen": ["cuda"],
    "cuda/schedule": ["cuda"],
    "cuda/generic": ["cuda/codegen"],
    "cuda/tactics": ["cuda/generic"],
    "cuda/lower": ["cuda/generic", "cuda/tactics"],
    "cuda/tune": ["cuda/tactics", "cuda/schedule"],
    "runner": ["onnx", "passes", "cuda/codegen"],
    "engine": ["runner"],
    "quant": ["runner"],
    "job": ["engine", "quant"],
    "guard": ["job"],
    "builder": ["guard"],
    "network": ["job"],
    "selftest": ["builder"],
    "api": ["selftest", "network"],
    "cli": ["base"],
}

# A plan names no operator, so these two know the IR's sizes and types, and not its graph.
WITHOUT_GRAPH = {"plan", "runtime"}
SIZES_AND_TYPES = {"ir/dtype.h", "ir/sizes/shape.h", "ir/signature.h", "ir/sizes/size.h"}

# The headers through which a folder reaches one above it, as a driver calls its stages.
INTERFACES = {"onnx/format": {"onnx/onnx.h"}, "cuda": {"cuda/codegen/compiler.h", "cuda/tune/record.h"}}


def room_of(path: str) -> str | None:
    """The most specific row of the table that holds a path within src."""
    return next((str(folder) for folder in PurePosixPath(path).parents if str(folder) in MAY_INCLUDE), None)


def reachable(room: str) -> set[str]:
    return {room}.union(*map(reachable, MAY_INCLUDE[room]))


def is_allowed(room: str, header: str) -> bool:
    if "/" not in header:  # the public header, or device code, which is embedded by its bare name
        return True
    if header.startswith("ir/") and room in WITHOUT_GRAPH:
        return header in SIZES_AND_TYPES
    return room_of(header) in reachable(room) or header in INTERFACES.get(room, ())


def includes(folder: Path) -> Iterator[tuple[Path, int, str]]:
    for path in sorted(path for path in folder.rglob("*") if path.suffix in SUFFIXES):
        for number, line in enumerate(path.read_text().splitlines(), 1):
            if match := re.match(r'#include "(.+)"', line):
                yield path, number, match[1]


def violations() -> Iterator[str]:
    source = ROOT / "src"
    for path, number, header in includes(source):
        room = room_of(path.relative_to(source).as_posix())
        if room is None:
            yield f"{path}: its folder is not in the table of {Path(__file__).name}"
        elif not is_allowed(room, header):
            yield f"{path}:{number}: {room} may not include {header}"
    for path, number, header in (*includes(ROOT / "integrations"), *includes(ROOT / "examples")):
        if (source / header).exists():
            yield f"{path}:{number}: only the public headers may be included here, not {header}"


if __name__ == "__main__":
    sys.exit("\n".join(violations()) or None)
