"""What Dynamo's trace says of a graph: which arguments vary, and how its results lie in memory.

An engine's outputs are dense, and share no memory. So where results are views of an argument or of each other, the
engine computes the tensor that they view, and the views are taken again afterwards.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import sympy
import torch

from ._weights import is_weight

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


class LeftToPyTorch(Exception):
    """The graph does something that an engine cannot follow."""


def example(node: Any) -> Any:
    return node.meta.get("example_value") if isinstance(node, torch.fx.Node) else node


def expression(number: Any) -> Any:
    """A SymPy expression, which is a plain number if it has no symbols."""
    return number.node.expr if isinstance(number, SYMBOLIC) else sympy.sympify(number)


def storage_of(node: Any) -> int | None:
    value = example(node)
    if not isinstance(value, torch.Tensor):
        return None
    if value.layout is not torch.strided or value.is_nested or value.is_conj() or value.is_neg():
        raise LeftToPyTorch(f"'{node}' is sparse, nested or lazily negated")
    return int(value.untyped_storage()._cdata)


@dataclass(frozen=True)
class Output:
    """One of the engine's. Later code may rely on its strides."""

    device: Any
    dtype: Any
    strides: list[Any] | None  # None if data decides them


@dataclass(frozen=True)
class Result:
    """One of the graph's: a tensor or a view of it, a number, or None."""

    base: int | None = None  # among the arguments, followed by the engine's outputs
    view: tuple[list[Any], list[Any], Any] | None = None  # sizes, strides and offset
    number: Any = None
    kind: type = int


def evaluate(value: Any, bindings: dict[Any, int]) -> Any:
    if value is None or isinstance(value, list | tuple):
        return value and [evaluate(item, bindings) for item in value]
    return int(value.xreplace(bindings))


class Graph:
    """`module` takes the same arguments as the traced graph, and returns the engine's outputs."""

    def __init__(self, traced: Any, examples: Sequence[Any]) -> None:
        nodes = list(traced.graph.nodes)
        self.arguments = [node for node in nodes if node.op == "placeholder"]
        if any("as_strided" in str(node.target) for node in nodes if node.op.startswith("call")):
            raise LeftToPyTorch("as_strided reads memory, which an engine lays out in its own way")
        self.sort_arguments(examples)
        self.find_results(nodes, nodes[-1].args[0])
        graph, copies = torch.fx.Graph(), dict[Any, Any]()
        graph.graph_copy(traced.graph, copies)
        graph.output(tuple(copies[node] for node in self.computed))
        self.module = torch.fx.GraphModule(traced, graph)
        self.layouts = lru_cache(1024)(self.find_layouts)

    def sort_arguments(self, examples: Sequence[Any]) -> None:
        tensors = [i for i, x in enumerate(examples) if isinstance(x, torch.Tensor)]
        self.weights = [i for i in tensors if is_weight(examples[i])]
        # Dynamo wraps the floats that it makes dynamic, such as a layer's epsilon, in tensors.
        self.wrapped = [
            i
            for i in tensors
            if i not in self.weights and {user.target for user in self.arguments[i].users} == {"item"}
        ]
        self.inputs = [i for i in tensors if i not in self.weights and i not in self.wrapped]
        self.symbols = {
            i: expression(example(node))
            for i, node in enumerate(self.arguments)
            if isinstance(example(node), torch.SymInt)
        }
        shapes = {i: [expression(extent) for extent in example(self.arguments[i]).shape] for i in self.inputs}
        self.dynamic_axes = {
            i: [axis for axis, extent in enumerate(shape) if extent.free_symbols] for i, shape in shapes.items()
        }
        places = {shapes[i][axis]: (i, axis) for i, axes in self.dynamic_axes.items() for axis in axes}
        # A number that is an input's extent follows that. Any other that the graph uses is built in.
        self.extents = {i: places[symbol] for i, symbol in self.symbols.items() if symbol in places}
        self.numbers = [
            i for i, node in enumerate(self.arguments) if i not in tensors and i not in self.extents and node.users
        ]

    def find_results(self, nodes: Sequence[Any], returned: Sequence[Any]) -> None:
        owners: dict[int | None, Any] = {}  # of each storage: the first node that has it
        for node in nodes[:-1]:
            if isinstance(example(node), torch.Tensor) and example(node).layout is torch.strided:
                owners.setdefault(int(example(node).untyped_storage()._cdata), node)
        sharers = Counter(storage_of(node) for node in set(returned))
        self.computed: list[Any] = []
        self.results = []
        for node in returned:
            value, storage = example(node), storage_of(node)
            if storage is not None:
                repeats = any(expression(stride) == 0 for stride in value.stride())
                is_view = owners[storage].op == "placeholder" or sharers[storage] > 1 or repeats
                self.results.append(self.tensor_result(node, owners[storage] if is_view else node))
            elif isinstance(value, (*SYMBOLIC, bool, int, float)):
                kind = (
                    bool
                    if isinstance(value, torch.SymBool | bool)
                    else float
                    if isinstance(value, torch.SymFloat | float)
                    else int
                )
                self.results.append(Result(number=expression(value), kind=kind))
            elif node is None:
                self.results.append(Result())
            else:
                raise LeftToPyTorch(f"its result '{node}' is neither a tensor nor a number")
        self.find_outputs()

    def tensor_result(self, node: Any, owner: Any) -> Result:
        if owner.op != "placeholder" and owner not in self.computed:
            self.computed.append(owner)
        base = (
            self.arguments.index(owner)
            if owner.op == "placeholder"
            else len(self.arguments) + self.computed.index(owner)
        )
        value, whole = example(node), example(owner)
        if value is whole:
            return Result(base)
        if value.dtype != whole.dtype:
            raise LeftToPyTorch(f"its result '{node}' views a tensor of another type")
        if owner.op == "placeholder" and sum(storage_of(other) == storage_of(owner) for other in self.arguments) > 1:
            raise LeftToPyTorch(f"its result '{node}' views memory that several arguments share")
        offset = expression(value.storage_offset()) - expression(whole.storage_offset())
        return Result(base, ([*map(expression, value.shape)], [*map(expression, value.stride())], offset))

    def find_outputs(self) -> None:
        """Also finds the symbols that data decides, which the outputs' shapes give in each call."""
        known, self.late = set(self.symbols.values()), {}
        for k, node in enumerate(self.computed):
            for axis, extent in enumerate(map(expression, example(node).shape)):
                if extent.is_Symbol and extent not in known:
                    self.late[extent] = k, axis
        known.update(self.late)

        def is_known(*expressions: Any) -> bool:
            return all(item.free_symbols <= known for item in expressions)

        self.outputs = []
        for value in map(example, self.computed):
            strides = [*map(expression, value.stride())]
            self.outputs.append(Output(value.device, value.dtype, strides if is_known(*strides) else None))
        for result in self.results:
            needed = [*result.view[0], *result.view[1], result.view[2]] if result.view else []
            viewed = result.base - len(self.arguments) if result.view and result.base is not None else -1
            if not is_known(*needed, *([] if result.number is None else [result.number])) or (
                viewed >= 0 and self.outputs[viewed].strides is None
            ):
                raise LeftToPyTorch("it returns a number, or a view, that depends on data")

    def find_layouts(self, values: tuple[int, ...]) -> tuple[list[Any], list[Any]]:
        """The strides of the outputs, and each result's view or number, at these values of the symbols."""
        bindings = dict(zip([*self.symbols.values(), *self.late], map(sympy.Integer, values), strict=True))
        strides = [None if y.strides is None else tuple(evaluate(y.strides, bindings)) for y in self.outputs]
        return strides, [
            evaluate(result.view, bindings) if result.number is None else result.kind(result.number.xreplace(bindings))
            for result in self.results
        ]

    def results_from(self, arguments: Sequence[Any], outputs: Sequence[Any]) -> list[Any]:
        values = (*(arguments[i] for i in self.symbols), *(outputs[k].shape[axis] for k, axis in self.late.values()))
        strides, details = self.layouts(values)
        bases = list(arguments)
        for made, wanted, stride in zip(outputs, self.outputs, strides, strict=True):
            y = torch.as_tensor(made, dtype=wanted.dtype, device=wanted.device)
            if stride is not None and y.stride() != stride:
                y = torch.empty_strided(y.shape, stride, dtype=y.dtype, device=y.device).copy_(y)
            bases.append(y)
        results = []
        for result, detail in zip(self.results, details, strict=True):
            if result.base is None:
                results.append(detail)
                continue
            y = bases[result.base]
            results.append(y.as_strided(detail[0], detail[1], y.storage_offset() + detail[2]) if detail else y)
        return results
