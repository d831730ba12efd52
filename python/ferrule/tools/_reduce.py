"""Making a failing model small."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, ValueInfoProto, numpy_helper

from .._model import Model
from .._tensors import Array
from ..errors import Error, InvalidArgumentError
from . import _graphs as graphs
from ._compare import compare, reference_outputs, seeded_inputs, showing_all, typed_inputs

Inputs = dict[str, Array]
Test = Callable[[ModelProto, Inputs], object]


def guess_inputs(model: Model, options: Mapping[str, Any]) -> Inputs:
    try:
        return seeded_inputs(model, options)
    except Error:  # which may be the very failure
        random, shapes = np.random.default_rng(0), options.get("shapes") or {}
        return {
            x.name: np.asarray(random.random(shapes.get(x.name, [abs(e) for e in x.shape or ()])), x.dtype)
            for x in model.inputs
        }


def failure_of(model: ModelProto, inputs: Inputs, options: Mapping[str, Any]) -> str | None:
    try:
        return "a wrong answer" if any(c.problem for c in compare(model, inputs, **options)) else None
    except Error as error:
        return type(error).__name__


def reduce(
    model: graphs.Source, inputs: Mapping[str, Any] | None = None, *, fails: Test | None = None, **options: Any
) -> tuple[ModelProto, Inputs]:
    """Removes nodes for as long as the model still fails, and returns what is left with its inputs.

    A removed node's outputs become inputs, with the values that ONNX Runtime gave them. `fails(model, inputs)` says
    whether a model fails; by default, whether `compare`, given the other keywords, goes wrong as it did at first.
    """
    model = graphs.load(model)
    graph = model.graph
    feed = guess_inputs(Model(model), options) if inputs is None else typed_inputs(Model(model), inputs)
    options.pop("shapes", None)
    first = fails(model, feed) if fails else failure_of(model, feed, options)
    if not first:
        raise InvalidArgumentError("the model does not fail, so there is nothing to reduce")
    test = fails or (lambda smaller, arrays: failure_of(smaller, arrays, options) == first)
    values = {**feed, **reference_outputs(showing_all(model), feed)}
    literals = [node for node in graph.node if node.op_type == "Constant"]
    constants, outputs = graphs.constant_names(graph) | set(graphs.writes(literals)), {y.name for y in graph.output}
    # What depends on constants alone must stay constant: it may decide a shape.
    derived: dict[str, Array] = {}
    for node in graph.node:
        if all(name in constants or name in derived for name in graphs.reads(node)):
            derived |= {name: values[name] for name in node.output if isinstance(values.get(name), np.ndarray)}

    def model_of(nodes: Sequence[NodeProto]) -> tuple[ModelProto, Inputs] | None:
        read = {name for node in nodes for name in graphs.reads(node)}
        ends = [name for name in graphs.writes(nodes) if name in outputs or name not in read]
        free = graphs.free_names(nodes, ())
        arrays = {name: values[name] for name in free if name not in constants and name not in derived}
        if not nodes or not all(isinstance(x, np.ndarray) for x in arrays.values()):
            return None
        known = [numpy_helper.from_array(derived[name], name) for name in free if name in derived.keys() - constants]
        smaller = graphs.assemble(
            model,
            [*(node for node in literals if node.output[0] in read), *nodes],
            [graphs.declare(name, x) for name, x in arrays.items()],
            [
                graphs.declare(n, values[n]) if isinstance(values[n], np.ndarray) else ValueInfoProto(name=n)
                for n in ends
            ],
            [*graph.initializer, *known],
        )
        return smaller, arrays

    nodes, best = [node for node in graph.node if node.op_type != "Constant"], (model, feed)
    count = max(len(nodes) // 2, 1)
    while True:
        before = len(nodes)
        for start in reversed(range(0, before, count)):
            fewer = nodes[:start] + nodes[start + count :]
            if (candidate := model_of(fewer)) and test(*candidate):
                nodes, best = fewer, candidate
        if count == 1 and len(nodes) == before:
            return best
        count = max(min(count, len(nodes)) // 2, 1)
