"""Rules for layers, and for the patterns that a compiler fuses: each exact, or with one detail changed."""

import math
from typing import Any

import numpy as np

from .builder import F32, FLOATS, I8, NUMBERS, U8, Builder, fixed, rule
from .case import Value
from .oracle import Kind, Rejected
from .rules_attention import attention
from .rules_maps import activate, fake_quantize

CHANNELS = [1, 2, 3, 4, 5, 8, 8, 12, 16, 16, 24, 32, 64]


def image(g: Builder) -> Value:
    found = g.find(lambda x: x.dtype == F32 and 3 <= x.rank <= 5 and not x.empty and x.is_fixed(1))
    if found:
        return found
    rank = g.choice([1, 2, 2, 2, 2, 3])
    return g.input(
        F32, [g.extent(3), *fixed(g.choice(CHANNELS)), *(g.extent([33, 13, 5][rank - 1]) for _ in range(rank))]
    )


def window(g: Builder, x: Value, dilate: bool = True) -> dict[str, Any]:
    """Attributes for a window that fits x, and never lies wholly in the padding."""
    taps, dilations, before, after = [], [], [], []
    for axis in range(2, x.rank):
        count, dilation = g.choice([1, 1, 2, 3, 3, 3, 5]), g.choice([1, 1, 1, 2]) if dilate else 1
        dilation = min(dilation, x.least(axis))
        pads = g.choice([(count // 2, count // 2), (0, 0), (g.between(0, count - 1), g.between(0, count - 1))])
        if (count - 1) * dilation + 1 > x.least(axis) + sum(pads):
            count, pads = 1, (0, 0)
        taps.append(count)
        dilations.append(dilation)
        before.append(pads[0])
        after.append(pads[1])
    strides = [g.choice([1, 1, 1, 2, 2, 3]) for _ in taps]
    return {
        "kernel_shape": taps,
        "strides": strides,
        "pads": before + after,
        "dilations": dilations if dilate else None,
    }


def convolve(g: Builder, x: Value) -> Value:
    channels, attributes = x.least(1), window(g, x)
    groups = g.choice([1, 1, 1, channels, g.choice([d for d in range(1, channels + 1) if channels % d == 0])])
    filters = g.choice([channels, *CHANNELS]) if groups == 1 else groups * g.choice([1, 1, 2, 3])
    taps = attributes["kernel_shape"]
    fan_in = channels // groups * math.prod(taps)
    bias = g.weights(F32, filters) if g.chance(0.6) else None
    if g.chance(0.15):
        w = g.weights(F32, channels, filters // groups, *taps, fan_in=fan_in)
        extra = [g.between(0, stride - 1) for stride in attributes["strides"]]
        return g.rounds("ConvTranspose", x, w, bias, group=groups, output_padding=extra, **attributes)
    if g.chance(0.1):
        attributes |= {"pads": None, "dilations": None, "auto_pad": g.choice(["SAME_UPPER", "SAME_LOWER"])}
        attributes["strides"] = [min(pair) for pair in zip(attributes["strides"], taps, strict=True)]
    w = g.weights(F32, filters, channels // groups, *taps, fan_in=fan_in)
    if g.chance(0.1):
        w = g.input_of(w.arrays)
    elif g.chance(0.08):
        w = fake_quantize(g, w)
    return g.rounds("Conv", x, w, bias, group=groups, **attributes)


def batch_norm(g: Builder, x: Value) -> Value:
    count = x.least(1)
    statistics = [g.weights(F32, count) for _ in range(3)]
    return g.rounds("BatchNormalization", x, *statistics, g.positive(F32, count), epsilon=g.choice([None, 1e-3, 0.3]))


def pool(g: Builder, x: Value) -> Value:
    op_type = g.choice(["MaxPool", "MaxPool", "AveragePool", "AveragePool", "GlobalAveragePool", "GlobalMaxPool"])
    if op_type.startswith("Global"):
        return (g.exact if "Max" in op_type else g.rounds)(op_type, x)
    attributes = window(g, x, dilate=op_type == "MaxPool")
    # Otherwise the last window may start past the input, where runtimes and operator versions differ.
    if not any(attributes["pads"]) and all(np.array(attributes["strides"]) <= attributes["kernel_shape"]):
        attributes["ceil_mode"] = g.between(0, 1)
    if op_type == "AveragePool":
        return g.rounds(op_type, x, count_include_pad=g.between(0, 1) if any(attributes["pads"]) else 0, **attributes)
    if g.chance(0.15):
        return g.add(Kind.JUMPS, op_type, [x], 2, **attributes)[0]
    return g.exact(op_type, x, **attributes)


def zero_pad(g: Builder, x: Value) -> Value:
    """Padding that the next window may absorb, unless the fill or the axis is wrong."""
    pads = [g.between(0, 2) if axis >= 2 else 0 for axis in [*range(x.rank)] * 2]
    changed = g.choice(["", "", "", "fill", "mode", "batch"])
    pads[0] = int(changed == "batch")
    fill = g.constant(0.5, F32) if changed == "fill" else None
    return g.exact("Pad", x, g.constant(pads), fill, mode="edge" if changed == "mode" else None)


def epilogue(g: Builder, y: Value, per_channel: bool) -> Value:
    """Scaling, shifting, a residual and an activation: most often in that order."""
    stages = [stage for stage in ("norm", "scale", "shift", "residual", "activate") if g.chance(0.5)]
    for stage in g.shuffled(stages) if g.chance(0.25) else stages:
        if stage == "norm" and per_channel:
            y = batch_norm(g, y)
        elif stage in ("scale", "shift") and y.rank:
            axis = g.between(0, y.rank - 1) if g.chance(0.2) else 1 if per_channel else y.rank - 1
            shape = [y.least(axis) if y.is_fixed(axis) else 1] + [1] * (y.rank - axis - 1)
            operands = g.shuffled([y, g.positive(y.dtype, *shape)])
            op_type = g.choice(["Mul", "Mul", "Div"] if stage == "scale" else ["Add", "Add", "Sub"])
            y = g.rounds(op_type, *(sorted(operands, key=lambda v: v.constant) if op_type == "Div" else operands))
        elif stage == "residual":
            y = g.rounds(g.choice(["Add", "Add", "Add", "Sub", "Mul"]), *g.shuffled([y, g.partner(y)]))
        elif stage == "activate":
            y = activate(g, y)
    return y


@rule(7)
def convolution_block(g: Builder) -> Value:
    x = image(g)
    if g.chance(0.25):
        x = g.choice([zero_pad, batch_norm])(g, x)
    y = epilogue(g, convolve(g, x), per_channel=True)
    return pool(g, y) if g.chance(0.2) and not y.empty else y


@rule(3)
def pooling(g: Builder) -> Value:
    x = image(g)
    return pool(g, zero_pad(g, x) if g.chance(0.25) else x)


@rule(1)
def resize(g: Builder) -> Value:
    x = image(g)
    scales = g.steady(
        [
            1,
            1,
            *(
                g.choice([2, 2, 1, 4, 0.5] if x.least(i) % 2 == 0 and x.is_fixed(i) else [2, 1])
                for i in range(2, x.rank)
            ),
        ],
        F32,
    )
    transform = g.choice(["half_pixel", "asymmetric"])
    if g.chance(0.5):
        rounding = g.choice(["floor", "round_prefer_floor", "round_prefer_ceil"])
        return g.exact("Resize", x, None, scales, coordinate_transformation_mode=transform, nearest_mode=rounding)
    return g.rounds("Resize", x, None, scales, mode="linear", coordinate_transformation_mode=transform)


@rule(5)
def dense_layer(g: Builder) -> Value:
    x = g.pick([F32], least_rank=1, most_rank=4, empty=False)
    depth, width = g.fixed_extent(x, -1), g.choice([*CHANNELS, 7, 33, 70])
    if x.rank == 2 and g.chance(0.5):
        swap = g.between(0, 1)
        w = g.weights(F32, *((width, depth) if swap else (depth, width)), fan_in=depth)
        bias = g.weights(F32, *g.choice([[width], [1, width], []])) if g.chance(0.7) else None
        y = g.rounds("Gemm", x, w, bias, transB=swap, alpha=g.choice([None, 0.5]), beta=g.choice([None, -2.0]))
        return epilogue(g, y, per_channel=False)
    layers = [g.rounds("MatMul", x, g.weights(F32, depth, width, fan_in=depth)) for _ in range(g.choice([1, 1, 2, 3]))]
    return epilogue(g, layers[0], per_channel=False)


@rule(3)
def product_of_values(g: Builder) -> Value:
    x = g.pick(NUMBERS, least_rank=2, most_rank=5, empty=False)
    if g.chance(0.4):
        swapped = g.exact("Transpose", g.like(x), perm=[*range(x.rank - 2), x.rank - 1, x.rank - 2])
        return g.rounds("MatMul", *g.shuffled([x, swapped]))
    batch = [extent if g.chance(0.6) else (1, 1) for extent in x.extents[g.between(0, x.rank - 2) : -2]]
    other = g.input(x.dtype, [x.extents[-1]] if g.chance(0.15) else [*batch, x.extents[-1], g.extent(33)])
    if x.rank == other.rank == 2 and x.dtype.kind == "f":
        return g.rounds("Einsum", x, other, equation=g.choice(["ij,jk->ki", "ij,jk->i", "ij,jk", "ij,jk->ijk"]))
    return g.rounds("MatMul", x, other)


@rule(0.7)
def integer_layer(g: Builder) -> Value:
    x = g.pick([U8], least_rank=2, most_rank=4, empty=False)
    zero_points = g.weights(U8), g.weights(U8)
    if x.rank == 4:
        attributes = window(g, x)
        w = g.weights(U8, g.between(1, 9), g.fixed_extent(x, 1), *attributes["kernel_shape"])
        return g.exact("ConvInteger", x, w, *zero_points, **attributes)
    if any(array.max() > 127 for array in x.arrays):
        raise Rejected("ONNX Runtime's pairs of 8-bit products saturate on some processors")
    return g.exact("MatMulInteger", x, g.weights(I8, g.fixed_extent(x, -1), g.between(1, 33)), zero_points[0])


@rule(2)
def norm_operator(g: Builder) -> Value:
    op_type = g.choice(["LayerNormalization", "LayerNormalization", "InstanceNormalization", "BatchNormalization"])
    if op_type == "BatchNormalization":
        return batch_norm(g, image(g))
    x = image(g) if op_type == "InstanceNormalization" else g.pick([F32], least_rank=1, empty=False)
    axis = g.choice([-1, -1, g.axis(x)]) if op_type == "LayerNormalization" else None
    shape = [x.least(1)] if axis is None else [g.fixed_extent(x, i) for i in range(axis % x.rank, x.rank)]
    return g.rounds(
        op_type, x, g.weights(F32, *shape), g.weights(F32, *shape), axis=axis, epsilon=g.choice([1e-3, 0.1])
    )


@rule(3)
def spelled_norm(g: Builder) -> Value:
    x = g.pick(FLOATS, least_rank=1, empty=False)
    if g.chance(0.4):
        x = g.rounds("Add", x, g.partner(x))
    changed = g.choice(["", "", "", "rms", "axis", "power", "epsilon", "uncentred", "sum"])
    axes = [g.choice([-1, -1, g.axis(x)])]
    centred = x if changed == "rms" else g.rounds("Sub", x, g.reduce("ReduceMean", x, axes))
    if changed != "power" and g.chance(0.5):
        squares = g.rounds("Mul", centred, centred)
    else:
        exponent = g.steady(4 if changed == "power" else 2, x.dtype)
        squares = g.rounds("Pow", centred, exponent)
    variance = g.reduce(
        "ReduceSum" if changed == "sum" else "ReduceMean", squares, [g.axis(x)] if changed == "axis" else axes
    )
    epsilon = g.constant(g.choice([1e-5, 1e-2]), x.dtype)
    if changed == "epsilon":
        deviation = g.rounds("Add", g.rounds("Sqrt", variance), g.constant(0.1, x.dtype))
    else:
        deviation = g.rounds("Sqrt", g.rounds("Add", variance, epsilon))
    return epilogue(g, g.rounds("Div", x if changed == "uncentred" else centred, deviation), per_channel=False)


def some_rows(g: Builder, x: Value) -> Value:
    """One position or a few, most often along the axis of a matmul's rows."""
    axis = g.choice([-2, -2, -2, g.axis(x)])
    start = g.choice([0, -1, g.between(-x.least(axis), x.least(axis) - 1)])
    if g.chance(0.5):
        return g.exact("Gather", x, g.constant(g.choice([start, [start], [start, 0]])), axis=axis)
    end = start + g.between(1, 4)
    bounds = start, 2**31 if start < 0 <= end else end, axis, g.choice([1, 1, 1, 2])
    return g.exact("Slice", x, *(g.constant([bound]) for bound in bounds))


@rule(2.5)
def encoder_layer(g: Builder) -> Value:
    """Norms between linear layers with residuals, and a head that reads few of the rows."""
    if g.chance(0.4):
        x = g.exact("Reshape", attention(g), g.constant([0, 0, -1]))
    else:
        x = g.pick([F32], least_rank=2, most_rank=4, empty=False)
    depth = g.fixed_extent(x, -1)
    for _ in range(g.between(1, 2)):
        shift = g.weights(F32, depth) if g.chance(0.8) else None
        normal = g.rounds("LayerNormalization", x, g.weights(F32, depth), shift, epsilon=0.1)
        y = g.rounds("MatMul", normal, g.weights(F32, depth, depth, fan_in=depth))
        if g.chance(0.7):
            y = g.rounds("Add", y, g.weights(F32, depth))
        if g.chance(0.2):
            y = g.rounds("Softmax", y, axis=g.axis(y))
        x = g.rounds(g.choice(["Add", "Add", "Add", "Sub"]), *g.shuffled([y, g.choice([normal, normal, x])]))
    if g.chance(0.2):
        some_rows(g, x)
    return some_rows(g, x) if g.chance(0.8) else x


@rule(0.5)
def recurrent_layer(g: Builder) -> list[Value]:
    x = g.pick([F32], least_rank=3, most_rank=3, empty=False)
    if max(x.extents[0]) > 17:
        raise Rejected("too many steps")
    op_type, gates = g.choice([("RNN", 1), ("GRU", 3), ("LSTM", 4)])
    direction, hidden, depth = g.choice(["forward", "reverse", "bidirectional"]), g.between(1, 9), g.fixed_extent(x, 2)
    count = 2 if direction == "bidirectional" else 1
    w, r = (g.weights(F32, count, gates * hidden, width, fan_in=2 * width) for width in (depth, hidden))
    bias = g.weights(F32, count, 2 * gates * hidden) if g.chance(0.7) else None
    return g.add(Kind.ROUNDS, op_type, [x, w, r, bias], 2, direction=direction, hidden_size=hidden)
