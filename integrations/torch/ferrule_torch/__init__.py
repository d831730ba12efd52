"""A torch.compile back end: `torch.compile(model, backend="ferrule", options={"precision": "fp16"})`."""

import gc
import logging
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch

from ferrule.errors import UnsupportedError, ValueFaultError

from ._compiled import Compiled
from ._graph import Graph, LeftToPyTorch
from ._weights import BuiltIn

__all__ = ["backend"]

MOST_ENGINES = 16  # for each graph and set of weights
MOST_SHAPES = 1024  # whose engine is remembered

_building = threading.RLock()  # PyTorch's exporter serves one thread at a time


def say_left(reason: object) -> None:
    logging.getLogger("ferrule").warning("a graph is left to PyTorch: %s", reason)


class Instance:
    """A graph with one set of weights. Instances of a class share their graph."""

    def __init__(self, graph: Graph, arguments: Sequence[Any], options: Mapping[str, Any]) -> None:
        self.graph, self.options = graph, options
        self.built_in = BuiltIn(arguments, graph.weights)
        self.engines: list[tuple[object, Compiled]] = []  # each with the numbers that it has built in
        self.by_shapes: dict[object, Compiled] = {}
        self.just_changed: set[int] = set()
        self.is_full = False

    def take_new_weights(self, arguments: Sequence[Any], changed: Sequence[int]) -> None:
        """A weight that changes before two calls in a row is taken for state, and becomes an input."""
        constant = [i for i in self.built_in.places if i not in self.just_changed or i not in changed]
        self.engines, self.by_shapes, self.just_changed = [], {}, set(changed)
        self.built_in = BuiltIn(arguments, constant)

    def engine_for(self, arguments: Sequence[Any], numbers: object) -> Compiled | None:
        for built_in, engine in self.engines:
            if built_in == numbers and engine.takes(arguments):
                return engine
        if len(self.engines) == MOST_ENGINES:
            if not self.is_full:
                say_left(f"it has {MOST_ENGINES} engines, and these shapes or numbers would need another")
            self.is_full = True
            return None
        varying = sorted({*self.graph.inputs, *self.graph.weights}.difference(self.built_in.places))
        self.engines.append((numbers, Compiled(self.graph, arguments, varying, self.options)))
        # Building ran the graph eagerly, on copies. PyTorch would keep their memory, and that of its activations.
        gc.collect()
        torch.cuda.empty_cache()
        return self.engines[-1][1]

    def run(self, arguments: Sequence[Any]) -> Sequence[Any] | None:
        """The engine's outputs, or None if this call is left to PyTorch."""
        graph, built_in = self.graph, self.built_in  # before the engine, which another thread may replace meanwhile
        numbers = (*(arguments[i] for i in graph.numbers), *(arguments[i].item() for i in graph.wrapped))
        key = numbers, *(arguments[i].shape for i in graph.inputs)
        engine = self.by_shapes.get(key)
        # The work is queued before the weights are checked, so that the GPU does not wait for the check.
        outputs = engine.start(arguments) if engine and not engine.engine.may_wait else None
        changed = built_in.changed(arguments)
        if changed and engine:
            with suppress(ValueFaultError):  # of the old weights
                engine.finish()
        if changed or not engine:
            with _building:
                if changed and built_in is self.built_in:
                    self.take_new_weights(arguments, changed)
                engine, outputs = self.engine_for(arguments, numbers), None
                if not engine:
                    return None
                if len(self.by_shapes) == MOST_SHAPES:
                    self.by_shapes.clear()
                self.by_shapes[key] = engine
        if not changed:
            self.just_changed.clear()
        if outputs is None:
            outputs = engine.start(arguments)
        engine.finish()
        return outputs


def backend(traced: Any, examples: Sequence[Any], options: Mapping[str, Any] | None = None) -> Callable[..., Any]:
    """`options` are those of `ferrule.build`. Engines are built as calls need them."""
    try:
        graph = Graph(traced, examples)
    except LeftToPyTorch as reason:
        say_left(reason)
        return traced
    if not graph.computed:  # it only takes views
        return traced
    instances: dict[tuple[int, ...], tuple[Instance, object]] = {}
    is_left = False

    def instance_for(arguments: Sequence[Any]) -> Instance:
        """It lasts as long as all its weights do."""
        key = tuple([id(arguments[i]) for i in graph.weights])
        if key not in instances:
            watchers = [weakref.ref(arguments[i], lambda _: instances.pop(key, None)) for i in graph.weights]
            instances[key] = Instance(graph, arguments, options or {}), watchers
        return instances[key][0]

    def run(*arguments: Any) -> Any:
        nonlocal is_left
        if torch.is_grad_enabled() and any(arguments[i].requires_grad for i in graph.weights + graph.inputs):
            raise UnsupportedError("Ferrule computes no gradients: call the model under torch.no_grad()")
        try:
            outputs = None if is_left else instance_for(arguments).run(arguments)
        except LeftToPyTorch as reason:
            say_left(reason)
            is_left, outputs = True, None
            instances.clear()
        return traced(*arguments) if outputs is None else graph.results_from(arguments, outputs)

    return run
