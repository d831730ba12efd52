"""What rules build a graph with: dice, a pool of values to choose from, and nodes that run as they are added."""

import itertools
import math
import random
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
from onnx import helper

from .case import Array, DType, Extent, Step, Value
from .oracle import Kind, Oracle, Precision, Rejected, largest_finite

T = TypeVar("T")

F32, F64, I32, I64, BOOL = (np.dtype(name) for name in ("float32", "float64", "int32", "int64", "bool"))
I8, U8 = np.dtype("int8"), np.dtype("uint8")
# Repeats weight the choice of a new input's type.
FLOATS: list[DType] = [F32] * 9 + [F64]
INTEGERS: list[DType] = [I32, I32, I64, I64, I8, U8, *map(np.dtype, ("int16", "uint16", "uint32", "uint64"))]
NUMBERS: list[DType] = [*FLOATS, I32, I64]
ANY: list[DType] = [*FLOATS, *FLOATS, *INTEGERS, BOOL, BOOL]

EXTENTS = [1, 1, 2, 2, 3, 3, 4, 4, 5, 6, 7, 8, 8, 9, 12, 13, 16, 17, 31, 32, 33, 64, 67, 130]
MOST_INPUT_ELEMENTS = 3000
LARGEST_POOLED = 1000


class Dice:
    """Every choice goes on a tape, so that a rule can be played again with one of them changed."""

    def __init__(self, seed: int) -> None:
        self.random = random.Random(seed)
        self.tape: list[float] = []
        self.script: list[float] = []

    def roll(self) -> float:
        self.tape.append(self.script.pop(0) if self.script else self.random.random())
        return self.tape[-1]

    def chance(self, probability: float) -> bool:
        return self.roll() < probability

    def between(self, least: int, most: int) -> int:
        if most < least:
            raise Rejected("nothing to choose from")
        return least + int(self.roll() * (most - least + 1))

    def choice(self, items: Sequence[T]) -> T:
        return items[self.between(0, len(items) - 1)]

    def shuffled(self, items: Sequence[T]) -> list[T]:
        return sorted(items, key=lambda _: self.roll())

    def generator(self) -> np.random.Generator:
        return np.random.default_rng(self.between(0, 2**31))


def fixed(*extents: int) -> list[Extent]:
    return [(extent, extent) for extent in extents]


def random_array(generator: np.random.Generator, dtype: DType, shape: Sequence[int], coarse: bool) -> Array:
    """`coarse` floats are multiples of a half, so that they have ties and zeros."""
    if dtype.kind == "f":
        data = np.asarray(generator.standard_normal(shape))
        return np.asarray(np.round(data * 2) / 2 + 0.0 if coarse else data, dtype)
    return np.asarray(generator.integers(-9 if dtype.kind == "i" else 0, 2 if dtype == BOOL else 10, shape), dtype)


class Builder(Dice):
    def __init__(self, seed: int, precision: Precision) -> None:
        super().__init__(seed)
        self.opset = self.choice([13, 17, 18, 21, 21, 23])
        self.oracle = Oracle(self.opset, precision, seed)
        self.steps: list[Step] = []
        self.pool: list[Value] = []
        self.horizon: int | None = None  # hides the pool's later values
        self.depth = 0  # of subgraphs
        self._numbers = itertools.count()
        # All the symbols grow, or all shrink, so that the two data sets are the ends of the engine's range.
        order = self.choice([1, -1])
        starts = [self.choice([0, *[1, 2, 3, 5, 8] * 4]) for _ in range(self.choice([0, 0, 0, 1, 1, 2, 3]))]
        pairs = [(start, start + self.choice([1, 2, 3, 9]))[::order] for start in starts]
        self.symbols: list[Extent] = [(first, second) for first, second in pairs]

    def name(self, stem: str) -> str:
        return f"{stem}{next(self._numbers)}"

    # ---- New values ----

    def extent(self, most: int = 130, empty: bool = False) -> Extent:
        if self.symbols and self.chance(0.3):
            symbol = self.choice(self.symbols)
            if empty or min(symbol):
                return symbol
        return fixed(0 if empty and self.chance(0.02) else self.choice([e for e in EXTENTS if e <= most]))[0]

    def shape(self, rank: int, empty: bool) -> list[Extent]:
        extents: list[Extent] = []
        for axis in range(rank):
            room = MOST_INPUT_ELEMENTS // math.prod(max(*extent, 1) for extent in extents) // 2 ** (rank - axis - 1)
            extents.append(self.extent(max(room, 1), empty))
        return self.shuffled(extents)

    def input_of(self, arrays: Sequence[Array]) -> Value:
        exact = self.oracle.precision.keeps_inputs or arrays[0].dtype.kind != "f"
        return Value(self.name("x"), list(arrays), list(arrays), exact)

    def input(self, dtype: DType, extents: Sequence[Extent]) -> Value:
        if any(a != b and (a, b) not in self.symbols for a, b in extents):
            raise Rejected("an input cannot have a derived extent")
        generator, coarse = self.generator(), self.chance(0.2)
        x = self.input_of([random_array(generator, dtype, [e[number] for e in extents], coarse) for number in range(2)])
        self.pool.append(x)
        return x

    def constant(self, data: Any, dtype: DType = I64) -> Value:
        array = np.asarray(data, dtype)
        exact = self.oracle.precision.keeps_inputs or dtype.kind != "f"
        return Value(self.name("c"), [array] * 2, [array] * 2, exact, constant=True)

    def steady(self, data: Any, dtype: DType) -> Value:
        return replace(self.constant(data, dtype), exact=True, steady=True)

    def constant_or_input(self, draw: Callable[[], Any], dtype: DType) -> Value:
        """Data that the compiler sees, or only the run does."""
        if self.chance(0.6):
            return self.constant(draw(), dtype)
        return self.input_of([np.asarray(draw(), dtype) for _ in range(2)])

    def weights(self, dtype: DType, *shape: int, fan_in: int = 1) -> Value:
        data = random_array(self.generator(), dtype, shape, coarse=False)
        return self.constant(data / math.sqrt(max(fan_in, 1)) if dtype.kind == "f" else data, dtype)

    def positive(self, dtype: DType, *shape: int) -> Value:
        return self.constant(self.generator().uniform(0.5, 2, shape), dtype)

    # ---- Choosing ----

    def find(self, accept: Callable[[Value], bool]) -> Value | None:
        """A value of the pool, most often a recent one; or, now and then, none."""
        found = [x for x in self.pool[: self.horizon] if accept(x)]
        back, skip = int(self.roll() ** 3 * len(found)), self.chance(0.06)
        return found[-1 - back] if found and not skip else None

    def pick(self, types: Sequence[DType] = ANY, least_rank: int = 0, most_rank: int = 6, empty: bool = True) -> Value:
        found = self.find(lambda x: x.dtype in types and least_rank <= x.rank <= most_rank and (empty or not x.empty))
        if found:
            return found
        rank = self.choice(
            [rank for rank in (0, 1, 1, 2, 2, 2, 3, 3, 3, 4, 4, 5, 6) if least_rank <= rank <= most_rank]
        )
        return self.input(self.choice(types), self.shape(rank, empty))

    def partner(self, x: Value, dtype: DType | None = None) -> Value:
        """A value that broadcasts with x."""
        wanted = x.dtype if dtype is None else dtype

        def fits(other: Value) -> bool:
            pairs = zip(reversed(x.extents), reversed(other.extents), strict=False)
            return other.dtype == wanted and all(a == b or (1, 1) in (a, b) for a, b in pairs)

        found = self.find(lambda other: fits(other) and (other is not x or len(self.steps) % 4 == 0))
        if found and self.chance(0.7):
            return found
        if self.chance(0.15):
            return self.constant(self.choice([0, 1, 2] if wanted.kind in "ub" else [0, 1, -1, 2]), wanted)
        extents = [e if self.chance(0.7) else (1, 1) for e in x.extents[self.choice([0, self.between(0, x.rank)]) :]]
        if self.chance(0.5):
            return self.weights(wanted, *(a if a == b else 1 for a, b in extents))
        return self.input(wanted, [e if e[0] == e[1] or e in self.symbols else (1, 1) for e in extents])

    def like(self, x: Value) -> Value:
        """Another value of x's type and shape."""
        found = self.find(lambda other: other is not x and other.dtype == x.dtype and other.extents == x.extents)
        return found or self.input(x.dtype, x.extents)

    def axis(self, x: Value) -> int:
        return self.between(-x.rank, x.rank - 1)

    def fixed_extent(self, x: Value, axis: int) -> int:
        if not x.is_fixed(axis):
            raise Rejected("the extent varies")
        return x.least(axis)

    # ---- Nodes ----

    def add(
        self,
        kind: Kind,
        op_type: str,
        inputs: Sequence[Value | None],
        output_count: int = 1,
        captured: Sequence[Value] = (),
        **attributes: Any,
    ) -> list[Value]:
        """Adds a node and runs it. Attributes that are None are left out."""
        names = [self.name("v") for _ in range(output_count)]
        node = helper.make_node(op_type, [x.name if x else "" for x in inputs], names, f"n{names[0][1:]}", **attributes)
        while node.input and not node.input[-1]:
            node.input.pop()
        read = list(dict.fromkeys(x for x in (*inputs, *captured) if x))
        outputs = self.oracle.evaluate(node, read, kind)
        self.steps.append(Step(node, read, outputs))
        self.pool += [y for y in outputs if all(is_moderate(array) for array in y.arrays)]
        return outputs

    def exact(self, op_type: str, *inputs: Value | None, **attributes: Any) -> Value:
        return self.add(Kind.EXACT, op_type, inputs, **attributes)[0]

    def rounds(self, op_type: str, *inputs: Value | None, **attributes: Any) -> Value:
        return self.add(Kind.ROUNDS, op_type, inputs, **attributes)[0]

    def jumps(self, op_type: str, *inputs: Value | None, **attributes: Any) -> Value:
        return self.add(Kind.JUMPS, op_type, inputs, **attributes)[0]

    def cast(self, x: Value, dtype: DType) -> Value:
        smooth = dtype in (F32, F64)
        return (self.exact if smooth else self.jumps)("Cast", x, to=helper.np_dtype_to_tensor_dtype(dtype))

    def reduce(self, op_type: str, x: Value, axes: Sequence[int] | None, keepdims: int = 1) -> Value:
        add = self.exact if op_type in ("ReduceMax", "ReduceMin") else self.rounds
        if axes is not None and (self.opset >= 18 or op_type == "ReduceSum"):
            return add(op_type, x, self.constant(axes), keepdims=keepdims)
        return add(op_type, x, axes=axes, keepdims=keepdims)


def is_moderate(array: Array) -> bool:
    """Only such values are built on, so that nothing overflows."""
    return bool(np.isfinite(array).all()) and largest_finite(array) <= LARGEST_POOLED


Rule = Callable[[Builder], object]
RULES: dict[Rule, float] = {}


def rule(weight: float) -> Callable[[Callable[[Builder], T]], Callable[[Builder], T]]:
    """Registers a way to extend a graph, to be tried in proportion to `weight`."""

    def register(function: Callable[[Builder], T]) -> Callable[[Builder], T]:
        RULES[function] = weight
        return function

    return register


def attempt(g: Builder, chosen: Rule, most_steps: int) -> bool:
    """Applies a rule, or leaves the graph as it was."""
    steps, pool = len(g.steps), len(g.pool)
    try:
        chosen(g)
        if len(g.steps) <= most_steps:
            return True
    except Rejected:
        pass
    del g.steps[steps:], g.pool[pool:]
    return False


def choose_rule(g: Builder) -> Rule:
    point = g.roll() * sum(RULES.values())
    return next(chosen for chosen, end in zip(RULES, itertools.accumulate(RULES.values()), strict=True) if point <= end)
