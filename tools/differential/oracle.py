"""Runs one node in ONNX Runtime, and refuses it if two right implementations might disagree about its result."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto

import numpy as np
import onnx
import onnxruntime

from .case import Array, Value, make_model

MOST_ELEMENTS = 40_000
MOST_RANK = 6


class Rejected(Exception):
    """The node is invalid, too large or ill-conditioned, and the generator should try something else."""


class Kind(Enum):
    EXACT = auto()  # moves or picks elements
    ROUNDS = auto()  # is continuous, and rounds
    JUMPS = auto()  # is discontinuous in its float inputs


@dataclass(frozen=True)
class Precision:
    rtol: float
    atol: float
    noise: float  # the relative error that is put into each rounding step
    margin: float  # how far an inexact value must be from a discontinuity
    keeps_inputs: bool = True  # false if even a copy may round


PRECISIONS = {
    "fp32": Precision(rtol=1e-3, atol=1e-4, noise=1e-6, margin=1e-4),
    "tf32": Precision(rtol=3e-2, atol=3e-2, noise=1e-3, margin=3e-2),
    "fp16": Precision(rtol=3e-2, atol=3e-2, noise=1e-3, margin=3e-2, keeps_inputs=False),
}


def is_float(array: Array) -> bool:
    return array.dtype.kind == "f"


def largest_finite(array: Array) -> float:
    return float(np.abs(array[np.isfinite(array)].astype(np.float64)).max(initial=0))


def is_mostly_noise(value: Value, precision: Precision) -> bool:
    """True for what is left when nearly equal tensors cancel. The guard judges an output by its own size."""
    for array, shaken in zip(value.arrays, value.shaken, strict=True):
        finite = np.isfinite(array)
        if is_float(array) and finite.any():
            true, other = array[finite].astype(np.float64), shaken[finite].astype(np.float64)
            size = max(np.linalg.norm(true), precision.atol * true.size**0.5)
            if np.linalg.norm(true - other) > precision.rtol / 3 * size:
                return True
    return False


class Oracle:
    def __init__(self, opset: int, precision: Precision, seed: int) -> None:
        self.opset, self.precision = opset, precision
        self.random = np.random.default_rng(seed)
        self.options = onnxruntime.SessionOptions()
        self.options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        self.options.intra_op_num_threads = 1
        self.options.enable_cpu_mem_arena = False
        self.options.log_severity_level = 4

    def evaluate(self, node: onnx.NodeProto, inputs: Sequence[Value], kind: Kind) -> list[Value]:
        runner = self._load(node, inputs)
        results = [self._run(runner, inputs, [x.arrays[number] for x in inputs]) for number in range(2)]
        for first, second in zip(*results, strict=True):
            if first.ndim != second.ndim or first.ndim > MOST_RANK or max(first.size, second.size) > MOST_ELEMENTS:
                raise Rejected("too large")
        rounds = kind is Kind.ROUNDS and any(is_float(y) for y in results[0])
        exact = not rounds and all(x.exact for x in inputs)
        shaken = results if exact else [self._shaken(runner, inputs, number, rounds) for number in range(2)]
        for number in range(2):
            self._require_close(results[number], shaken[number], share=0.2)
            if kind is Kind.JUMPS and not exact:
                self._require_margin(runner, inputs, number, results[number])
        return [
            Value(name, [r[i] for r in results], [s[i] for s in shaken], exact or not is_float(results[0][i]))
            for i, name in enumerate(node.output)
        ]

    def _load(self, node: onnx.NodeProto, inputs: Sequence[Value]) -> onnxruntime.InferenceSession:
        outputs = [onnx.ValueInfoProto(name=name) for name in node.output]
        graph = onnx.GraphProto(name="step", node=[node], input=[x.declare(None) for x in inputs], output=outputs)
        model = make_model(graph, self.opset).SerializeToString()
        try:
            return onnxruntime.InferenceSession(
                model, self.options, providers=["CPUExecutionProvider"], enable_fallback=False
            )
        except Exception as error:  # its errors have no other base class
            raise Rejected(str(error)) from error

    @staticmethod
    def _run(runner: onnxruntime.InferenceSession, inputs: Sequence[Value], arrays: Sequence[Array]) -> list[Array]:
        try:
            return list(runner.run(None, {x.name: array for x, array in zip(inputs, arrays, strict=True)}))
        except Exception as error:
            raise Rejected(str(error)) from error

    def _wobble(self, array: Array, size: float, floor: float) -> Array:
        """An error for each element, of either sign, that is between a half and the whole of what is asked."""
        draws = self.random.random(array.shape) - 0.5
        return np.asarray(np.nan_to_num((draws + np.copysign(0.5, draws)) * size * (np.abs(array) + floor), posinf=0))

    def _shake(self, array: Array, floor: float) -> Array:
        if not is_float(array):
            return array
        return np.asarray(array + self._wobble(array, self.precision.noise, floor), array.dtype)

    def _shaken(
        self, runner: onnxruntime.InferenceSession, inputs: Sequence[Value], number: int, rounds: bool
    ) -> list[Array]:
        if not rounds:
            return self._run(runner, inputs, [x.shaken[number] for x in inputs])
        # Shaking the inputs stands for cancellation within the node. Approximated functions also err near zero.
        results = self._run(
            runner, inputs, [x.arrays[number] if x.steady else self._shake(x.shaken[number], floor=0) for x in inputs]
        )
        return [self._shake(y, floor=0.2) for y in results]

    def _require_margin(
        self, runner: onnxruntime.InferenceSession, inputs: Sequence[Value], number: int, results: Sequence[Array]
    ) -> None:
        errors = [None if x.exact else self._wobble(x.arrays[number], self.precision.margin, floor=1) for x in inputs]
        for sign in 1, -1:
            moved = [
                x.arrays[number] if error is None else np.asarray(x.arrays[number] + sign * error, x.dtype)
                for x, error in zip(inputs, errors, strict=True)
            ]
            self._require_close(results, self._run(runner, inputs, moved), share=2)

    def _require_close(self, results: Sequence[Array], others: Sequence[Array], share: float) -> None:
        for y, other in zip(results, others, strict=True):
            if y.shape != other.shape:
                raise Rejected("rounding decides a shape")
            close = y == other
            if is_float(y):
                close |= np.abs(y - other) < share * (self.precision.atol + self.precision.rtol * np.abs(y))
            if not close.all():
                raise Rejected("ill-conditioned, or not a number")
