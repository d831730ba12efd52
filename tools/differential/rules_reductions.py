"""Rules for operators that combine or rank the elements along an axis."""

import numpy as np

from .builder import F32, FLOATS, I64, NUMBERS, Builder, rule
from .case import Value
from .oracle import Kind, Rejected


@rule(6)
def reduction(g: Builder) -> Value:
    kind = g.choice(["Sum", "Sum", "Mean", "Mean", "Max", "Min", "Prod", "L1", "L2", "SumSquare", "LogSumExp"])
    x = g.pick(NUMBERS if kind in ("Sum", "Max", "Min") else FLOATS, least_rank=1, empty=kind == "Sum")
    axes = [axis - g.choice([0, x.rank]) for axis in g.shuffled(range(x.rank))[: g.between(1, 3)]]
    if x.empty:
        axes = [axis % x.rank for axis in axes]  # ONNX Runtime ignores the negative axes of an empty tensor
    y = g.reduce(f"Reduce{kind}", x, axes if g.chance(0.85) else None, g.between(0, 1))
    if kind == "Prod" and any(a.size > 16 * b.size for a, b in zip(x.arrays, y.arrays, strict=True)):
        raise Rejected("a partial product may overflow")
    return y


@rule(2)
def position_of_the_best(g: Builder) -> Value:
    x = g.pick(NUMBERS, least_rank=1, empty=False)
    op_type = g.choice(["ArgMax", "ArgMin"])
    return g.jumps(op_type, x, axis=g.axis(x), keepdims=g.between(0, 1), select_last_index=g.between(0, 1))


@rule(2)
def running_sum(g: Builder) -> Value:
    x = g.pick(NUMBERS, least_rank=1)
    return g.rounds("CumSum", x, g.constant(g.axis(x)), exclusive=g.between(0, 1), reverse=g.between(0, 1))


@rule(3)
def softmax(g: Builder) -> Value:
    x = g.pick(FLOATS, least_rank=1)
    axis, spelling = g.axis(x), g.choice(["Softmax", "Softmax", "LogSoftmax", "Hardmax", "spelled"])
    if spelling != "spelled":
        return (g.jumps if spelling == "Hardmax" else g.rounds)(spelling, x, axis=axis)
    if x.empty:
        raise Rejected("there is no maximum")
    powers = g.rounds("Exp", g.rounds("Sub", x, g.reduce("ReduceMax", x, [axis])))
    return g.rounds("Div", powers, g.reduce("ReduceSum", powers, [axis if g.chance(0.7) else g.axis(x)]))


@rule(2)
def top_k(g: Builder) -> list[Value]:
    x = g.pick(NUMBERS, least_rank=1, empty=False)
    axis = g.axis(x)
    k = g.constant_or_input(lambda: [g.between(1, x.least(axis))], I64)
    return g.add(Kind.JUMPS, "TopK", [x, k], 2, axis=axis, largest=g.between(0, 1))


@rule(0.5)
def unique(g: Builder) -> list[Value]:
    x = g.pick([F32, I64], least_rank=1, most_rank=2, empty=False)
    if not x.exact or x.arrays[0].size > 500:
        raise Rejected("rounding decides what is equal")
    return g.add(Kind.JUMPS, "Unique", [x], 4, sorted=g.between(0, 1))


@rule(0.7)
def suppression(g: Builder) -> Value:
    batch, classes, count, generator = g.between(1, 2), g.between(1, 3), g.between(1, 40), g.generator()
    # Whole coordinates and an irrational threshold keep every overlap far from it.
    lows = [generator.integers(0, 6, (batch, count, 2)) for _ in range(2)]
    boxes = g.input_of(
        [np.concatenate([low, low + generator.integers(1, 6, low.shape)], 2).astype(F32) for low in lows]
    )
    scores = g.input_of([generator.permutation(batch * classes * count).astype(F32) / 8 for _ in range(2)])
    scores = g.exact("Reshape", scores, g.constant([batch, classes, count]))
    limit, overlap = g.constant([g.between(1, count + 2)]), g.constant([g.choice([0.31831, 0.61803])], F32)
    least_score = g.constant([1.0625], F32) if g.chance(0.5) else None
    return g.jumps("NonMaxSuppression", boxes, scores, limit, overlap, least_score)
