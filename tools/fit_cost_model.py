"""Fits the constants of a tactic's cost model to the tuner's timings.

    ferrule build model.onnx -o model.engine --level 5 --verbose 2> model.log
    python tools/fit_cost_model.py hopper_gemm *.log --write

The logs must come from fixed shapes and an empty timing cache. The model is compiled from its own source file, so what
is fitted is what the tuner runs. It only has to rank one layer's configurations, and mostly the good ones, so errors
that a layer's configurations share count for little, and so do those of slow configurations.
"""

import argparse
import ctypes
import re
import subprocess
import tempfile
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

SOURCES = Path(__file__).resolve().parents[1] / "src"
WEIGHED = re.compile(r"weighed '(.*)' with (.*): (\w+)((?: \S+)+)$")
TRIED = re.compile(r"tried '(.*)' with (.*): (\S+) us, estimated \S+$")

SHARED_ERROR_WEIGHT = 0.3  # of the error that all of a layer's configurations have
PULL = 0.02  # of each constant towards its present value, which holds those that the timings say little about
Floats = NDArray[np.float64]


@dataclass(frozen=True)
class Layer:
    work: Floats  # a row for each configuration
    microseconds: Floats


class Model:
    def __init__(self, name: str, folder: Path) -> None:
        found = list(SOURCES.rglob(f"{name}_cost.c"))
        if not found:
            raise SystemExit(f"there is no {name}_cost.c under {SOURCES}")
        self.source = found[0]
        built = folder / "model.so"
        subprocess.run(["cc", "-O2", "-shared", "-fPIC", "-I", SOURCES, self.source, "-o", built, "-lm"], check=True)
        library = ctypes.CDLL(str(built))
        fields = re.findall(r"struct \w+Costs \{(.*?)\}", self.source.with_suffix(".h").read_text(), re.DOTALL)[0]
        self.names = [word for word in re.findall(r"\w+", fields) if word != "double"]
        self.constants = np.array((ctypes.c_double * len(self.names)).in_dll(library, f"{name}_costs"))
        self.function = library[f"{name}_microseconds"]
        self.function.argtypes, self.function.restype = [ctypes.c_void_p] * 2, ctypes.c_double

    def estimate(self, constants: Floats, layer: Layer) -> Floats:
        costs, first, stride = constants.ctypes.data, layer.work.ctypes.data, layer.work.strides[0]
        return np.array([self.function(costs, first + row * stride) for row in range(len(layer.work))])

    def write(self, constants: Floats) -> None:
        text = self.source.read_text()
        for name, value in zip(self.names, constants, strict=True):
            text = re.sub(rf"\.{name} = [^,]+,", f".{name} = {float(f'{value:.3g}'):g},", text)
        self.source.write_text(text)


def read_layers(log: Path, model: str) -> list[Layer]:
    weighed: dict[tuple[str, str], list[float]] = {}
    timed: dict[str, list[tuple[list[float], float]]] = defaultdict(list)
    for line in log.read_text().splitlines():
        if (match := WEIGHED.search(line)) and match[3] == model:
            weighed[match[1], match[2]] = [float(word) for word in match[4].split()]
        elif (match := TRIED.search(line)) and (match[1], match[2]) in weighed:
            timed[match[1]].append((weighed[match[1], match[2]], float(match[3])))
    return [
        Layer(np.array([work for work, _ in rows]), np.array([time for _, time in rows]))
        for rows in timed.values()
        if len(rows) > 1
    ]


def errors(model: Model, constants: Floats, layer: Layer) -> Floats:
    estimates = model.estimate(constants, layer)
    weights = np.maximum(layer.microseconds.min() / layer.microseconds, estimates.min() / estimates) ** 2
    error = np.log(estimates / layer.microseconds)
    shared = np.average(error, weights=weights**2)
    return (error - (1 - SHARED_ERROR_WEIGHT) * shared) * weights / np.linalg.norm(weights)


def least_squares(residuals: Callable[[Floats], Floats], count: int) -> Floats:
    """Levenberg and Marquardt's method, from the origin."""
    at, damping, nudge = np.zeros(count), 0.1, 1e-3
    for _ in range(30):
        now = residuals(at)
        slopes = np.stack([(residuals(at + nudge * axis) - now) / nudge for axis in np.eye(count)], axis=1)
        step = np.linalg.solve(slopes.T @ slopes + damping * np.eye(count), -slopes.T @ now)
        better = np.linalg.norm(residuals(at + step)) < np.linalg.norm(now)
        at, damping = (at + step, damping / 3) if better else (at, damping * 10)
    return at


def summary(model: Model, constants: Floats, layers: list[Layer]) -> str:
    """How much time is lost by timing only the configurations that the model ranks first."""
    ranked = [layer.microseconds[np.argsort(model.estimate(constants, layer))] for layer in layers]
    losses = {count: np.mean([times[:count].min() / times.min() for times in ranked]) - 1 for count in (1, 3, 10)}
    return ", ".join(f"the best of {count} loses {loss:.1%}" for count, loss in losses.items())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="hopper_gemm or portable_gemm")
    parser.add_argument("logs", nargs="+", type=Path)
    parser.add_argument("--write", action="store_true", help="put the new constants into the model's source file")
    arguments = parser.parse_args()
    layers = [layer for log in arguments.logs for layer in read_layers(log, arguments.model)]
    if not layers:
        raise SystemExit(f"the logs have no timings of {arguments.model}: build with --level 5 --verbose on a GPU")
    with tempfile.TemporaryDirectory() as folder:
        model = Model(arguments.model, Path(folder))

    def residuals(logarithms: Floats) -> Floats:
        constants = model.constants * np.exp(logarithms)
        return np.concatenate([*(errors(model, constants, layer) for layer in layers), PULL * logarithms])

    fitted = model.constants * np.exp(least_squares(residuals, len(model.names)))
    for name, old, new in zip(model.names, model.constants, fitted, strict=True):
        print(f"{name:32} {old:10.4g} {new:10.3g}")
    print(f"{len(layers)} layers, {sum(len(layer.work) for layer in layers)} timings")
    print("before:", summary(model, model.constants, layers))
    print("after: ", summary(model, fitted, layers))
    if arguments.write:
        model.write(fitted)


if __name__ == "__main__":
    main()
