"""Rules for operators that move elements, or compute with shapes."""

import math

import numpy as np

from .builder import BOOL, F32, I32, I64, NUMBERS, Builder, fixed, rule
from .case import Value
from .oracle import Kind, Rejected

END = np.iinfo(np.int64).max


@rule(5)
def transpose(g: Builder) -> Value:
    x = g.pick(least_rank=2)
    return g.exact("Transpose", x, perm=g.shuffled(range(x.rank)) if g.chance(0.9) else None)


@rule(4)
def reshape(g: Builder) -> Value:
    x = g.pick(empty=False)
    kept = g.between(0, max(x.rank - 1, 0))
    rest = math.gcd(*(math.prod(array.shape[kept:]) for array in x.arrays))
    factors = [-1]
    for _ in range(g.between(0, 3)):
        factors.append(g.choice([d for d in range(1, min(rest, 64) + 1) if rest % d == 0]))
        rest //= factors[-1]
    return g.exact("Reshape", x, g.constant([0] * kept + g.shuffled(factors)))


@rule(3)
def change_rank(g: Builder) -> Value:
    x = g.pick()
    ones = [axis for axis, extent in enumerate(x.extents) if extent == (1, 1)]
    if ones and g.chance(0.5):
        return g.exact("Squeeze", x, g.constant(g.shuffled(ones)[: g.between(1, len(ones))]))
    if x.rank and g.chance(0.3):
        return g.exact("Flatten", x, axis=g.between(-x.rank, x.rank))
    return g.exact("Unsqueeze", x, g.constant([g.between(-x.rank - 1, x.rank)]))


@rule(5)
def slices(g: Builder) -> Value:
    x = g.pick(least_rank=1)
    axes = g.shuffled(range(x.rank))[: g.between(1, 2)]
    starts, ends, steps = [], [], []
    for axis in axes:
        extent, step = x.least(axis), g.choice([1, 1, 1, 2, 3, -1, -2])
        low, high = g.between(0, extent // 2), g.choice([END, extent + 3, -1, extent, extent // 2 + 1, extent // 2 + 1])
        starts.append(low if step > 0 else -1 - low)
        ends.append(high if step > 0 else -1 - high)
        steps.append(step)
    first = g.input_of([np.array(starts), np.array(starts) + 1]) if g.chance(0.1) else g.constant(starts)
    return g.exact("Slice", x, first, g.constant(ends), g.constant(axes), g.constant(steps))


@rule(4)
def concat(g: Builder) -> Value:
    x = g.pick(least_rank=1)
    axis = g.between(0, x.rank - 1)

    def others(value: Value) -> list[tuple[int, int]]:
        return value.extents[:axis] + value.extents[axis + 1 :]

    parts = [x]
    for _ in range(g.between(1, 3)):
        found = g.find(lambda y: y.dtype == x.dtype and y.rank == x.rank and others(y) == others(x))
        extents = [g.extent(9, empty=True) if i == axis else extent for i, extent in enumerate(x.extents)]
        parts.append(found if found and g.chance(0.8) else g.input(x.dtype, extents))
    return g.exact("Concat", *g.shuffled(parts), axis=axis - g.choice([0, x.rank]))


@rule(2)
def split(g: Builder) -> list[Value]:
    x = g.pick(least_rank=1, empty=False)
    axis = g.axis(x)
    extent = g.fixed_extent(x, axis)
    cuts = sorted(g.between(min(1, extent - 1), extent) for _ in range(g.between(1, 2)))
    return g.add(Kind.EXACT, "Split", [x, g.constant(np.diff([0, *cuts, extent]))], len(cuts) + 1, axis=axis)


@rule(3)
def pad(g: Builder) -> Value:
    x = g.pick(NUMBERS, least_rank=1, empty=False)
    mode = g.choice(["constant", "constant", "reflect", "edge", *(["wrap"] if g.opset >= 19 else [])])
    pads = []
    for axis in [*range(x.rank)] * 2:
        least = -1 if mode == "constant" and x.least(axis) > 2 else 0
        most = min(3, x.least(axis) - 1) if mode in ("reflect", "wrap") else 3
        pads.append(g.between(least, most) if g.chance(0.4) else 0)
    fill = g.constant_or_input(lambda: g.between(-2, 2), x.dtype) if mode == "constant" and g.chance(0.5) else None
    return g.exact("Pad", x, g.constant(pads), fill, mode=mode)


@rule(2)
def repeat(g: Builder) -> Value:
    x = g.pick()
    if x.rank and g.chance(0.4):
        return g.exact("Tile", x, g.constant([g.choice([1, 1, 2, 3]) for _ in range(x.rank)]))
    shape = [g.between(1, 4) if extent == (1, 1) else 1 for extent in fixed(1) * g.between(0, 1) + x.extents]
    return g.exact("Expand", x, g.constant(shape))


@rule(1)
def rearrange(g: Builder) -> Value:
    if g.chance(0.5):
        return g.exact("Trilu", g.pick(NUMBERS, 2, empty=False), g.constant(g.between(-2, 2)), upper=g.between(0, 1))
    x = g.input(F32, [g.extent(3), *fixed(4 * g.between(1, 3), 2 * g.between(1, 4), 2 * g.between(1, 4))])
    if g.chance(0.5):
        return g.exact("SpaceToDepth", x, blocksize=2)
    return g.exact("DepthToSpace", x, blocksize=2, mode=g.choice(["DCR", "CRD"]))


@rule(3)
def shape_arithmetic(g: Builder) -> Value:
    x = g.pick(least_rank=1)
    shape = g.exact("Shape", x)
    use = g.choice(["fill", "range", "reshape", "expand", "scale"])
    if use == "fill":
        return g.exact("ConstantOfShape", shape)
    if use == "expand":
        return g.exact("Expand", g.partner(x), shape)
    if use == "reshape":
        order = g.constant(g.shuffled(range(x.rank)))
        return g.exact("Reshape", x, g.exact("Gather", shape, order), allowzero=1 if g.opset >= 14 else None)
    extent = g.exact("Gather", shape, g.constant(g.axis(x)))
    if use == "scale":
        return g.cast(
            g.exact(g.choice(["Add", "Sub", "Mul", "Div", "Mod"]), extent, g.constant(g.choice([2, 3, -2]))), F32
        )
    return g.exact("Range", g.constant(g.between(-1, 2)), extent, g.constant(g.between(1, 3)))


def indices_into(g: Builder, extent: int, shape: list[int], wide: bool = False) -> Value:
    if not extent:
        raise Rejected("nothing to index")
    generator = g.generator()
    return g.constant_or_input(
        lambda: generator.integers(-extent, extent, shape), I64 if wide else g.choice([I32, I64])
    )


@rule(4)
def gather(g: Builder) -> Value:
    x = g.pick(least_rank=1, empty=False)
    axis, op_type = g.axis(x), g.choice(["Gather", "Gather", "GatherElements", "GatherND"])
    if op_type == "GatherND":
        depth = g.between(1, x.rank)
        extent = min(x.least(i) for i in range(depth))
        return g.exact(op_type, x, indices_into(g, extent, [g.between(1, 5), depth], wide=True))
    if op_type == "Gather":
        shape = [g.between(1, 5) for _ in range(g.between(0, 2))]
    else:
        shape = [g.between(1, 6) if i == axis % x.rank else g.between(1, x.least(i)) for i in range(x.rank)]
    return g.exact(op_type, x, indices_into(g, x.least(axis), shape), axis=axis)


@rule(3)
def scatter(g: Builder) -> Value:
    x = g.pick(NUMBERS, least_rank=1, empty=False)
    reduction = g.choice([None, "add", "mul", "min", "max"][: 5 if g.opset >= 18 else 3 if g.opset >= 16 else 1])
    whole_rows = g.chance(0.4)
    axis = 0 if whole_rows else g.between(0, x.rank - 1)
    extent, generator = x.least(axis), g.generator()
    count = g.between(1, extent + 3 if reduction else extent)
    shape = [count if i == axis else g.fixed_extent(x, i) if whole_rows else x.least(i) for i in range(x.rank)]
    index_shape = [count, 1] if whole_rows else shape

    def draw() -> object:
        if reduction:
            return generator.integers(-extent, extent, index_shape)
        places = generator.random([extent if i == axis else e for i, e in enumerate(index_shape)]).argsort(axis)
        return places.take(range(count), axis)  # ONNX does not say which of two updates to one place wins

    operands = x, g.constant_or_input(draw, I64), g.input(x.dtype, fixed(*shape))
    add = g.rounds if reduction in ("add", "mul") else g.exact
    if whole_rows:
        return add("ScatterND", *operands, reduction=reduction)
    return add("ScatterElements", *operands, axis=axis, reduction=reduction)


@rule(2)
def data_decides_the_size(g: Builder) -> Value:
    x = g.pick([F32, I32, I64, BOOL], least_rank=1, most_rank=4)
    if g.chance(0.5):
        found = g.jumps("NonZero", x if x.exact else g.jumps("Greater", x, g.constant(0.3, x.dtype)))
        return g.exact("GatherND", x, g.exact("Transpose", found)) if not x.empty and g.chance(0.5) else found
    axis = g.axis(x)
    return g.exact("Compress", x, g.input(BOOL, [x.extents[axis]]), axis=axis)
