"""Holding Ferrule against ONNX Runtime, and asking whether it takes a model."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import ModelProto, ValueInfoProto

from .._engine import Source, build
from .._model import Model
from .._tensors import Array, to_numpy
from ..errors import InvalidModelError, UnsupportedError
from . import _graphs as graphs

TOLERANCES = {"fp32": 1e-4, "tf32": 1e-2, "fp16": 2e-2}
COARSE_TOLERANCE = 1e-1


@dataclass(frozen=True)
class Comparison:
    name: str
    node: str  # that made it, as "name (type)"
    relative_error: float  # the L2 norm of the difference, over that of ONNX Runtime's tensor
    worst_error: float  # the largest difference of one element
    problem: str | None


def check(model: Source, **options: Any) -> str | None:
    """None if Ferrule supports the model; or else every part that it does not, with the reason. Needs no GPU."""
    try:
        build(model, **{"device": "cpu", "guard": "off", "cache": "off", **options})
    except (UnsupportedError, InvalidModelError) as error:
        return str(error)
    return None


def showing_all(model: ModelProto) -> ModelProto:
    graph = model.graph
    declared = {y.name: y for y in graph.output}
    names = dict.fromkeys([*graphs.writes(node for node in graph.node if node.op_type != "Constant"), *declared])
    outputs = [declared.get(name, ValueInfoProto(name=name)) for name in names]
    return graphs.assemble(model, graph.node, graphs.true_inputs(model), outputs)


def reference_outputs(model: ModelProto, inputs: Mapping[str, Array]) -> dict[str, Any]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    try:
        runner = onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
        return dict(zip((y.name for y in model.graph.output), runner.run(None, dict(inputs)), strict=True))
    except Exception as error:  # its errors have no other base class
        raise InvalidModelError(f"ONNX Runtime cannot run the model: {error}") from error


def typed_inputs(model: Model, inputs: Mapping[str, Any]) -> dict[str, Array]:
    dtypes = {info.name: info.dtype for info in model.inputs}
    return {name: to_numpy(name, value, dtypes.get(name)) for name, value in inputs.items()}


def seeded_inputs(model: Model, options: Mapping[str, Any]) -> dict[str, Array]:
    kept = {name: options[name] for name in ("shapes", "input_range") if name in options}
    return build(model, device="cpu", guard="off", cache="off", **kept).create_context().seed_inputs()


def measure(actual: Array, expected: Array, rtol: float, atol: float) -> tuple[float, float, str | None]:
    if actual.dtype != expected.dtype or actual.shape != expected.shape:
        return np.inf, np.inf, f"is {actual.dtype}{list(actual.shape)}, not {expected.dtype}{list(expected.shape)}"
    ours, theirs = actual.astype(np.float64).ravel(), expected.astype(np.float64).ravel()
    same = (actual == expected).ravel() | (np.isnan(ours) & np.isnan(theirs))
    with np.errstate(invalid="ignore"):
        errors = np.where(same, 0, np.nan_to_num(np.abs(ours - theirs), nan=np.inf, posinf=np.inf))
    sizes = np.where(np.isfinite(theirs), np.abs(theirs), 0)
    # An element may be small by cancellation, so it is allowed the error of a typical one as well as its own.
    typical = float(np.median(sizes[sizes > 0])) if sizes.any() else 0
    wrong = ~same if actual.dtype.kind in "biu" else errors > atol + rtol * (sizes + typical)
    relative = float(np.linalg.norm(errors) / (np.linalg.norm(sizes) or 1))
    problem = f"differs in {wrong.sum()} of {wrong.size} elements" if wrong.any() else None
    return relative, float(errors.max(initial=0)), problem


def compare(
    model: graphs.Source,
    inputs: Mapping[str, Any] | None = None,
    *,
    layers: bool = False,
    rtol: float | None = None,
    atol: float = 1e-5,
    **options: Any,
) -> list[Comparison]:
    """Compares each output or, with `layers`, each node's, in the graph's order. The inputs are seeded by default.

    The other keywords go to `ferrule.build`. The precision is fp32 and the guard is off, unless they say otherwise.
    """
    model = showing_all(graphs.load(model)) if layers else graphs.load(model)
    opened, options = Model(model), {"precision": "fp32", "guard": "off", **options}
    feed = seeded_inputs(opened, options) if inputs is None else typed_inputs(opened, inputs)
    actual = build(opened, samples=[feed], **options)(feed).as_dict()
    nodes = {name: f"{node.name} ({node.op_type})".strip() for node in model.graph.node for name in node.output}
    allowed = TOLERANCES.get(options["precision"], COARSE_TOLERANCE) if rtol is None else rtol
    comparisons = []
    for name, expected in reference_outputs(model, feed).items():
        if isinstance(expected, list):  # a sequence, which Ferrule gives flattened and joined
            expected = np.concatenate([np.empty(0, actual[name].dtype), *(x.ravel() for x in expected)])
        if expected is not None:
            comparisons.append(Comparison(name, nodes.get(name, ""), *measure(actual[name], expected, allowed, atol)))
    return comparisons
