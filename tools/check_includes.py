"""Checks that each folder includes only the headers of those that it may depend on."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent

# What a folder may include is transitive. Any may include the public header.
MAY_INCLUDE = {
    "base": [],
    "ir": ["base"],
    "eval": ["ir"],
    "onnx": ["eval"],
    "passes": ["eval"],
    "plan": ["ir"],
    "kernels": [],
    "runtime": ["plan"],
    "cuda": ["eval", "kernels", "runtime"],
    "builder": ["onnx", "passes", "cuda"],
    "api": ["builder"],
    "cli": [],
}

# A plan names no operator, so these two know the IR's sizes and types, and not its graph.
WITHOUT_GRAPH = {"plan", "runtime"}
SIZES_AND_TYPES = {"ir/dtype.h", "ir/shape.h", "ir/signature.h", "ir/size.h"}


def reachable(folder: str) -> set[str]:
    return {folder}.union(*map(reachable, MAY_INCLUDE[folder]))


def is_allowed(folder: str, header: str) -> bool:
    target, slash, _ = header.partition("/")
    if not slash:  # its own folder's, the public one, or the scalar functions that device code shares
        return True
    if target == "ir" and folder in WITHOUT_GRAPH:
        return header in SIZES_AND_TYPES
    return target in reachable(folder)


def violations(source: Path) -> Iterator[str]:
    for path in sorted(path for path in source.rglob("*") if path.suffix in {".c", ".h", ".cuh"}):
        folder = path.relative_to(source).parts[0]
        if folder not in MAY_INCLUDE:
            yield f"{path}: the folder '{folder}' is not in the table of {Path(__file__).name}"
            continue
        for number, line in enumerate(path.read_text().splitlines(), 1):
            if (match := re.match(r'#include "(.+)"', line)) and not is_allowed(folder, match[1]):
                yield f"{path}:{number}: {folder} may not include {match[1]}"


if __name__ == "__main__":
    sys.exit("\n".join(violations(ROOT / "src")) or None)
