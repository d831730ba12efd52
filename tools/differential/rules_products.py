"""Rules for the products that share a kernel with their neighbours: each pattern exact, or with one detail changed."""

import math

from .builder import F32, Builder, fixed, rule
from .case import Extent, Value
from .rules_layers import convolve, epilogue, image, window
from .rules_maps import activate


def linear(g: Builder, x: Value, width: int) -> Value:
    depth = g.fixed_extent(x, -1)
    y = g.rounds("MatMul", x, g.weights(F32, depth, width, fan_in=depth))
    return g.rounds("Add", y, g.weights(F32, width)) if g.chance(0.5) else y


def pointwise(g: Builder, x: Value, filters: int) -> Value:
    channels = x.least(1)
    w = g.weights(F32, filters, channels, *[1] * (x.rank - 2), fan_in=channels)
    return g.rounds("Conv", x, w, g.weights(F32, filters) if g.chance(0.5) else None)


@rule(1)
def upsampled_convolution(g: Builder) -> Value:
    changed = g.choice(["", "", "", "rounding", "corners", "linear", "activated", "window"])
    rank = g.choice([1, 2, 2, 2, 3])
    sides = [g.choice([[70], [8, 9], [4, 5]][rank - 1]) for _ in range(rank)]
    x = g.input(F32, [g.extent(3), *fixed(g.choice([5, 8, 16]), *sides)])
    scales = g.steady([1, 1, *(g.choice([2, 2, 2, 1, 4]) for _ in sides)], F32)
    transform, rounding = g.choice([("asymmetric", "floor"), ("half_pixel", "round_prefer_floor")])
    large = (g.rounds if changed == "linear" else g.exact)(
        "Resize",
        x,
        None,
        scales,
        mode="linear" if changed == "linear" else None,
        coordinate_transformation_mode="align_corners" if changed == "corners" else transform,
        nearest_mode=g.choice(["ceil", "round_prefer_ceil", "floor"]) if changed == "rounding" else rounding,
    )
    if changed == "activated":
        large = activate(g, large)
    if changed == "window":
        return convolve(g, large)
    attributes = window(g, large, dilate=False)
    del attributes["strides"]
    taps = attributes["kernel_shape"]
    w = g.weights(F32, g.choice([3, 8, 24]), x.least(1), *taps, fan_in=x.least(1) * math.prod(taps))
    return epilogue(g, g.rounds("Conv", large, w, **attributes), per_channel=True)


@rule(1.5)
def gated_layer(g: Builder) -> Value:
    """Two products of one input, or the halves of one, of which the first gates the second."""
    changed = g.choice(["", "", "", "added", "other input", "read again", "overlapping"])
    x = g.input(F32, [g.extent(3), g.extent(67), *fixed(g.choice([8, 24, 33]))])
    width = g.choice([8, 16, 40, 20])
    if g.chance(0.5):
        gate, value = linear(g, x, width), linear(g, g.like(x) if changed == "other input" else x, width)
    else:
        whole, starts = linear(g, x, 2 * width), g.shuffled([0, width // 2 if changed == "overlapping" else width])
        gate, value = (g.exact("Slice", whole, *(g.constant([n]) for n in (at, at + width, -1))) for at in starts)
    y = g.rounds("Add" if changed == "added" else "Mul", *g.shuffled([activate(g, gate), value]))
    if changed == "read again":
        y = g.rounds("Add", y, g.reduce("ReduceMean", g.choice([gate, value]), [-1]))
    return linear(g, y, g.choice([8, 24])) if g.chance(0.5) else y


@rule(1)
def modulated_layer(g: Builder) -> Value:
    """A product is scaled by a vector for each sequence, or for each token, and joins a residual."""
    batch, tokens, width = g.extent(3), g.choice([*fixed(64, 128, 96), g.extent(67)]), g.choice([40, 72, 136])
    y = linear(g, g.input(F32, [batch, tokens, *fixed(g.choice([8, 24]))]), width)
    gate = g.input(F32, [*g.choice([(batch, *fixed(1)), fixed(1, 1), (*fixed(1), tokens)]), *fixed(width)])
    return g.rounds("Add", *g.shuffled([g.rounds("Mul", *g.shuffled([y, gate])), g.like(y)]))


@rule(1)
def chained_layers(g: Builder) -> Value:
    """A pointwise layer and a narrower one that reads it."""
    changed = g.choice(["", "", "", "window", "read again", "wider"])
    middle = epilogue(g, pointwise(g, image(g), g.choice([24, 64, 72, 33])), per_channel=True)
    if changed == "window":
        return convolve(g, middle)
    y = pointwise(g, middle, middle.least(1) if changed == "read again" else 80 if changed == "wider" else 16)
    return g.rounds("Add", y, middle) if changed == "read again" else epilogue(g, y, per_channel=True)


@rule(1)
def batch_of_products(g: Builder) -> Value:
    """Operands that fill a tile of the tensor cores, with batch axes that either may lack."""
    batch = [g.extent(3) for _ in range(g.between(0, 3))]
    rows, depth, columns = (g.choice([g.extent(67), *fixed(32, 40, 64)]) for _ in range(3))

    def matrix(down: Extent, across: Extent) -> Value:
        own = [extent if g.chance(0.75) else (1, 1) for extent in batch]
        if g.chance(0.6):
            return g.input(F32, [*own, down, across])
        stored = g.input(F32, [*own, across, down])
        return g.exact("Transpose", stored, perm=[*range(len(own)), len(own) + 1, len(own)])

    return epilogue(g, g.rounds("MatMul", matrix(rows, depth), matrix(depth, columns)), per_channel=False)
