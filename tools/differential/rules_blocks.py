"""Rules for the blocks whose kernels the tuner may merge: each as networks have it, or with one detail changed."""

import math
from typing import Any

from .builder import F32, Builder, fixed, rule
from .case import Value
from .rules_layers import batch_norm, convolve, epilogue, pool, window
from .rules_maps import activate


def pointwise(g: Builder, x: Value, filters: int) -> Value:
    channels = g.fixed_extent(x, 1)
    w = g.weights(F32, filters, channels, *[1] * (x.rank - 2), fan_in=channels)
    return g.rounds("Conv", x, w, g.weights(F32, filters) if g.chance(0.7) else None)


def linear(g: Builder, x: Value, columns: int) -> Value:
    channels = g.fixed_extent(x, -1)
    y = g.rounds("MatMul", x, g.weights(F32, channels, columns, fan_in=channels))
    return g.rounds("Add", y, g.weights(F32, columns)) if g.chance(0.7) else y


def width(g: Builder) -> int:
    """Most often whole vectors of 16 bytes."""
    return g.choice([8, 8, 16, 16, 24, 32, 40, 72, 12, 6])


def feature_map(g: Builder) -> Value:
    """The result of a convolution, which has its channels innermost."""
    found = g.find(lambda x: x.dtype == F32 and x.rank == 4 and not x.empty and x.is_fixed(1))
    x = found if found and g.chance(0.5) else g.input(F32, [g.extent(3), *fixed(8), g.extent(17), g.extent(17)])
    return pointwise(g, x, width(g))


def depthwise(g: Builder, x: Value) -> Value:
    channels, attributes = x.least(1), window(g, x, dilate=g.chance(0.2))
    taps = attributes["kernel_shape"]
    filters = channels * (2 if g.chance(0.1) else 1)
    w = g.weights(F32, filters, 1, *taps, fan_in=taps[0] * taps[1])
    return g.rounds("Conv", x, w, g.weights(F32, filters), group=channels, **attributes)


def excite(g: Builder, x: Value) -> Value:
    changed = g.choice(["", "", "", "", "linear", "linear", "maximum", "sum", "one axis"])
    channels, hidden = x.least(1), g.choice([2, 4, 6, 8, 18])
    if changed == "linear":
        gate = linear(g, activate(g, linear(g, g.reduce("ReduceMean", x, [2, 3], keepdims=0), hidden)), channels)
        gate = g.exact("Unsqueeze", gate, g.constant([2, 3]))
    else:
        op_type = {"maximum": "ReduceMax", "sum": "ReduceSum"}.get(changed, "ReduceMean")
        pooled = g.reduce(op_type, x, [3] if changed == "one axis" else [2, 3])
        gate = pointwise(g, activate(g, pointwise(g, pooled, hidden)), channels)
    return g.rounds("Mul", *g.shuffled([x, g.rounds(g.choice(["Sigmoid", "HardSigmoid"]), gate)]))


@rule(2)
def inverted_residual(g: Builder) -> Value:
    y = x = feature_map(g)
    if g.chance(0.75):
        y = pointwise(g, y, width(g))
        y = epilogue(g, y, per_channel=True) if g.chance(0.25) else activate(g, y)
    y = activate(g, depthwise(g, y))
    if g.chance(0.4):
        y = excite(g, y)
    y = pointwise(g, y, x.least(1) if g.chance(0.6) else width(g))
    return g.rounds("Add", x, y) if x.extents == y.extents else y


@rule(1.5)
def dense_block(g: Builder) -> Value:
    """Layers that read concatenations of earlier results, some of which another concatenation has too."""
    parts = [feature_map(g)]
    for _ in range(g.between(1, 3)):
        chosen = parts if g.chance(0.6) else g.shuffled(parts)[:2]
        y = g.exact("Concat", *chosen, axis=1)
        if g.chance(0.7):
            y = activate(g, batch_norm(g, y))
        parts.append(pointwise(g, y, width(g)))
    y = pointwise(g, g.exact("Concat", *parts, axis=1), width(g))
    return pool(g, y) if g.chance(0.6) else y


@rule(1.5)
def pooled_layer(g: Builder) -> Value:
    """A convolution and a pool whose windows most often tile its result, which may have a second reader."""
    rank, channels = g.choice([1, 2, 2, 2, 3]), width(g)
    extents = [2 * g.between(1, 5) + g.chance(0.1) for _ in range(rank)]
    x = pointwise(g, g.input(F32, [g.extent(3), *fixed(8, *extents)]), channels)
    taps = [g.choice([1, 3, 3, 5]) for _ in range(rank)]
    w = g.weights(F32, width(g), channels, *taps, fan_in=channels * math.prod(taps))
    y = g.rounds("Conv", activate(g, x), w, pads=[tap // 2 for tap in taps] * 2)
    y = epilogue(g, y, per_channel=True) if g.chance(0.4) else activate(g, y)
    kernel = [g.choice([2, 2, 2, 1]) for _ in range(rank)]
    changes: list[dict[str, Any]] = [{}, {}, {}, {}, {"strides": [1] * rank}, {"ceil_mode": 1}]
    changed = g.choice(changes)
    pooled = g.rounds(g.choice(["MaxPool", "AveragePool"]), y, kernel_shape=kernel, **{"strides": kernel} | changed)
    pooled = epilogue(g, pooled, per_channel=True) if g.chance(0.4) else pooled
    return g.rounds("Add", pooled, g.reduce("ReduceMean", y, list(range(2, y.rank)))) if g.chance(0.3) else pooled


@rule(2)
def group_norm_block(g: Builder) -> Value:
    """GroupNorm as PyTorch exports it, between convolutions."""
    x = feature_map(g)
    x = convolve(g, x) if g.chance(0.3) else x
    changed = g.choice(["", "", "", "", "across channels", "across images", "swapped"])
    channels = x.least(1)
    groups = g.choice([d for d in range(1, channels + 1) if channels % d == 0])
    if changed == "across channels":
        groups = 2 * channels
    source = g.exact("Transpose", x, perm=[0, 1, 3, 2]) if changed == "swapped" else x
    y = g.exact("Reshape", source, g.constant([1 if changed == "across images" else 0, groups, -1]))
    plain = g.chance(0.6)
    scale = g.constant([1] * groups, F32) if plain else g.weights(F32, groups)
    shift = g.constant([0] * groups, F32) if plain else g.weights(F32, groups)
    y = g.rounds("InstanceNormalization", y, scale, shift, epsilon=g.choice([1e-3, 0.1]))
    y = epilogue(g, g.exact("Reshape", y, g.exact("Shape", x)), per_channel=True)
    return pointwise(g, y, width(g))


def row_norm(g: Builder, x: Value, centred_share: float) -> Value:
    """A LayerNorm or an RMSNorm, most often along the columns."""
    if g.chance(centred_share):
        shape = [g.fixed_extent(x, axis) for axis in range(x.rank - g.choice([1, 1, 1, 2]), x.rank)]
        return g.rounds(
            "LayerNormalization", x, g.weights(F32, *shape), g.weights(F32, *shape), axis=-len(shape), epsilon=1e-2
        )
    mean = g.reduce("ReduceMean", g.rounds("Mul", x, x), [g.choice([-1, -1, -1, -2])])
    return g.rounds("Div", x, g.rounds("Sqrt", g.rounds("Add", mean, g.constant(1e-2, F32))))


@rule(2)
def normed_layer(g: Builder) -> Value:
    """A norm of a layer's result."""
    if g.chance(0.3):
        x = g.exact(
            "Transpose", feature_map(g), perm=g.choice([[0, 2, 3, 1], [0, 2, 3, 1], [0, 3, 2, 1], [0, 1, 2, 3]])
        )
    else:
        x = g.input(F32, [g.extent(3), g.extent(33), *fixed(16)])
        x = linear(g, x, g.choice([width(g), 264, 520]))
    if g.chance(0.4):
        x = g.rounds("Add", x, g.partner(x))
    y = row_norm(g, x, 0.6)
    y = epilogue(g, y, per_channel=False) if g.chance(0.5) else y
    return linear(g, g.rounds("Add", x, y) if g.chance(0.2) else y, width(g))


@rule(4)
def residual_stream(g: Builder) -> Value:
    """MLPs with a norm before each, which the matmuls round it may take over."""

    def gentle(x: Value, columns: int) -> Value:
        """Small weights keep so deep a chain well conditioned in FP16."""
        channels = g.fixed_extent(x, -1)
        y = g.rounds("MatMul", x, g.weights(F32, channels, columns, fan_in=16 * channels))
        return g.rounds("Add", y, g.weights(F32, columns, fan_in=16))

    columns = g.choice([32, 32, 64, 96, 160, 40])
    x = gentle(g.input(F32, [g.extent(2), g.extent(33), *fixed(16)]), columns)
    for _ in range(g.between(1, 2)):
        y, hidden = row_norm(g, x, 0.15), width(g)
        inner = activate(g, gentle(y, hidden))
        if g.chance(0.3):
            inner = g.rounds("Mul", inner, gentle(y, hidden))
        x = g.rounds(g.choice(["Add", "Add", "Sub"]), *g.shuffled([gentle(inner, columns), g.choice([x, x, x, y])]))
    return x
