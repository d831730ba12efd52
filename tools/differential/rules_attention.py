"""Rules for attention, its masks and its rotary embeddings: each as exporters spell it, or with a detail changed."""

import numpy as np

from .builder import BOOL, F32, I64, Builder, fixed, rule
from .case import Extent, Value
from .oracle import Kind

LOWEST = float(np.finfo(np.float32).min)
ONE: Extent = (1, 1)


def positions(g: Builder, x: Value, axis: int) -> Value:
    if x.is_fixed(axis):
        return g.constant(np.arange(x.least(axis)))
    return g.exact("Range", g.constant(0), g.exact("Gather", g.exact("Shape", x), g.constant(axis)), g.constant(1))


def distances(g: Builder, q: Value, v: Value) -> Value:
    """key - query, or now and then their sum."""
    queries = g.exact("Unsqueeze", positions(g, q, 2), g.constant([1]))
    return g.exact("Add" if g.chance(0.1) else "Sub", positions(g, v, 2), queries)


def band(g: Builder, q: Value, v: Value) -> Value:
    """Where keys are seen, by their distance."""
    distance, style = distances(g, q, v), g.choice(["causal", "causal", "near", "window", "far"])
    reach = g.between(0, 3) * g.choice([1, 1, 20])
    if style in ("near", "far"):
        return g.exact("LessOrEqual" if style == "near" else "Greater", g.exact("Abs", distance), g.constant(reach))
    seen = g.exact(g.choice(["LessOrEqual", "Less"]), distance, g.constant(g.choice([0, 1, 1, 2])))
    if style == "window":
        seen = g.exact(
            g.choice(["And", "And", "And", "Or"]), seen, g.exact("Greater", distance, g.constant(-reach - 1))
        )
    return seen


def padding(g: Builder, v: Value) -> Value:
    """Each batch entry's first keys, which may be none."""
    (batch, _, keys, _), generator = v.extents, g.generator()
    lengths = [generator.integers(g.between(0, 1), keys[i] + 1, (batch[i], 1, 1, 1)) for i in range(2)]
    return g.input_of([np.arange(keys[i]) < lengths[i] for i in range(2)])


def seen_keys(g: Builder, q: Value, v: Value) -> Value:
    style = g.choice(["band", "band", "padding", "both", "any"])
    if style == "any":
        return g.input(BOOL, [q.extents[2], v.extents[2]])
    if style == "both":
        return g.exact("And", *g.shuffled([band(g, q, v), padding(g, v)]))
    return band(g, q, v) if style == "band" else padding(g, v)


def hide(g: Builder, scores: Value, seen: Value) -> Value:
    fill, style = g.choice([-np.inf, -np.inf, LOWEST, -1e9, -1e4, -3.0]), g.choice(["replaced", "added", "multiplied"])
    if style == "replaced":
        return g.exact("Where", seen, scores, g.steady(fill, F32))
    if style == "multiplied" and np.isfinite(fill):
        mask = g.exact("Mul", g.exact("Sub", g.steady(1, F32), g.cast(seen, F32)), g.steady(max(fill, -1e30), F32))
    else:
        mask = g.exact("Where", seen, g.steady(0, F32), g.steady(max(fill, -1e30) if fill == LOWEST else fill, F32))
    return g.rounds("Add", *g.shuffled([scores, mask]))


def bias(g: Builder, scores: Value, q: Value, v: Value) -> Value:
    style, reach = g.choice(["any", "table", "gathered", "relative_keys", "factored"]), g.between(1, 5)
    depth = q.least(3)
    if style == "factored" and v.is_fixed(2) and v.least(2) % 2 == 0:
        counts = {-1: v.least(2) // 2, -2: 2}
        products = {axis: g.rounds("MatMul", q, g.weights(F32, depth, n, fan_in=depth)) for axis, n in counts.items()}
        terms = [g.exact("Unsqueeze", product, g.constant([axis])) for axis, product in products.items()]
        return g.exact("Reshape", g.rounds("Add", *terms), g.constant([0, 0, 0, -1]))
    if style not in ("table", "gathered", "relative_keys"):
        return g.partner(scores)
    index = g.exact("Clip", distances(g, q, v), g.constant(-reach), g.constant(reach))
    if g.chance(0.7):  # otherwise, negative indices count from the end
        index = g.exact("Add", index, g.constant(reach, I64))
    if style == "table":
        return g.exact("Transpose", g.exact("Gather", g.weights(F32, 2 * reach + 1, q.least(1)), index), perm=[2, 0, 1])
    if style == "relative_keys":
        keys = g.exact("Gather", g.weights(F32, 2 * reach + 1, depth, fan_in=depth), index)
        return g.rounds("Einsum", q, keys, equation="bhld,lrd->bhlr")
    product = g.rounds("MatMul", q, g.weights(F32, depth, 2 * reach + 1, fan_in=depth))
    return g.exact("GatherElements", product, g.exact("Expand", index, g.exact("Shape", scores)), axis=3)


def mask_scores(g: Builder, scores: Value, q: Value, v: Value) -> Value:
    for step in g.shuffled(["bias", "hide", "hide", "cap"])[: g.between(0, 3)]:
        if step == "cap":
            scores = g.rounds("Mul", g.rounds("Tanh", scores), g.constant(g.choice([2, 2, 2, -2]), F32))
        elif step == "bias":
            scores = g.rounds("Add", *g.shuffled([scores, bias(g, scores, q, v)]))
        else:
            scores = hide(g, scores, seen_keys(g, q, v))
    return scores


def attend(g: Builder, q: Value, k: Value, v: Value) -> Value:
    """All three are [batch, heads, tokens, width], and the result is [batch, tokens, heads, width]."""
    changed = g.choice(["", "", "", "", "", "axis", "after"])
    if g.opset >= 23 and g.chance(0.4):
        causal, cap = g.between(0, q.extents[2] == k.extents[2]), g.choice([None, None, 2.0])
        y = g.rounds("Attention", q, k, v, is_causal=causal, scale=g.choice([None, 0.2]), softcap=cap)
        return g.exact("Transpose", y, perm=[0, 2, 1, 3])
    k = g.exact("Transpose", k, perm=[0, 1, 3, 2])
    place = g.choice(["queries", "Mul", "Div"])
    scale = g.constant(g.choice([1, 1, 1, 1, -1]) * q.least(3) ** (0.5 if place == "Div" else -0.5), F32)
    scores = g.rounds("MatMul", g.rounds("Mul", q, scale) if place == "queries" else q, k)
    if place != "queries":
        scores = g.rounds(place, scores, scale)
    weights = g.rounds("Softmax", mask_scores(g, scores, q, v), axis=2 if changed == "axis" else -1)
    if changed == "after":
        weights = g.rounds("Mul", weights, g.partner(weights))
    return g.exact("Transpose", g.rounds("MatMul", weights, v), perm=[0, 2, 1, 3])


@rule(4)
def attention(g: Builder) -> Value:
    heads, width = g.between(1, 3), g.choice([2, 5, 8, 16, 32, 40, 64, 64, 264])
    batch, queries = g.extent(2), g.extent(17)
    keys = g.choice([queries, g.extent(33)])
    if g.chance(0.12):  # long enough for a table of hidden blocks
        heads, width, (batch, queries, keys) = 1, 8, fixed(1, g.between(64, 70), g.between(513, 530))
    q, k, v = (g.input(F32, [batch, length, *fixed(heads, width)]) for length in (queries, keys, keys))
    q, k, v = (g.exact("Transpose", x, perm=[0, 2, 1, 3]) for x in (q, k, k if g.chance(0.15) else v))
    return attend(g, q, k, v)


@rule(1.5)
def self_attention(g: Builder) -> Value:
    """Short sequences whose queries, keys and values are the columns of one product, in some order."""
    changed = g.choice(["", "", "", "", "", "tokens first", "keys twice", "fewer keys"])
    heads, width, depth = g.between(1, 3), g.choice([32, 32, 64, 64, 48]), g.choice([8, 16, 40])
    batch = g.choice([g.extent(3), g.extent(3), *fixed(70 // heads)])  # the last fills a large card
    tokens = g.choice([g.extent(17), *fixed(g.between(60, 70), g.between(126, 130))])
    x = g.input(F32, [*([tokens, batch] if changed == "tokens first" else [batch, tokens]), *fixed(depth)])
    x = g.rounds("MatMul", x, g.weights(F32, depth, 3 * heads * width, fan_in=depth))
    axis, size = g.choice([(1, heads), (3, width)])
    x = g.exact("Reshape", x, g.constant([0, 0, -1, width if axis == 1 else 3 * width]))
    x = g.exact("Transpose", x, perm=[1, 2, 0, 3] if changed == "tokens first" else [0, 2, 1, 3])
    q, k, v = g.shuffled(g.add(Kind.EXACT, "Split", [x, g.constant([size] * 3)], 3, axis=axis))
    if changed == "fewer keys" and min(tokens) > 1:
        k, v = (g.exact("Slice", y, g.constant([0]), g.constant([-1]), g.constant([2])) for y in (k, v))
    return attend(g, q, k, k if changed == "keys twice" else v)


def rotate_by_assignments(g: Builder, x: Value, cosines: Value, sines: Value, changed: str) -> Value:
    """y[..., 0::2] and then y[..., 1::2], from every other entry of the tables."""
    width, order = x.least(3), [3, 1, 2, 0]

    def strand(whole: Value, start: int) -> Value:
        return g.exact("Slice", whole, *(g.constant([n]) for n in (start, width, -1, 2)))

    a, b, cosine, sine = strand(x, 0), strand(x, 1), strand(cosines, g.between(0, 1)), strand(sines, g.between(0, 1))
    first = g.rounds("Add" if changed == "sign" else "Sub", g.rounds("Mul", a, cosine), g.rounds("Mul", b, sine))
    second = g.rounds("Sub" if changed == "minus" else "Add", g.rounds("Mul", a, sine), g.rounds("Mul", b, cosine))
    y = g.exact("Transpose", x, perm=order)
    for start, part in zip({"order": (1, 0), "uneven": (1, 1)}.get(changed, (0, 1)), (first, second), strict=True):
        places = g.constant([[place] for place in range(start, width, 2)])
        y = g.exact("ScatterND", y, places, g.exact("Transpose", part, perm=order))
    return g.exact("Transpose", y, perm=order)


def rotate(g: Builder, x: Value, cosines: Value, sines: Value, changed: str) -> Value:
    if g.chance(0.2):
        return rotate_by_assignments(g, x, cosines, sines, changed)
    width, interleaved = x.least(3), g.chance(0.4)
    source = g.exact("Reshape", x, g.constant([0, 0, 0, -1, 2])) if interleaved else x
    sizes = [1, 1] if interleaved else [width // 2 + 8 * (changed == "uneven"), width // 2 - 8 * (changed == "uneven")]
    first, second = g.add(Kind.EXACT, "Split", [source, g.constant(sizes)], 2, axis=-1)
    parts = [second, g.exact("Neg", first)] if changed == "sign" else [g.exact("Neg", second), first]
    turned = g.exact("Concat", *(parts[::-1] if changed == "order" else parts), axis=-1)
    if interleaved:
        turned = g.exact("Reshape", turned, g.constant([0, 0, 0, -1]))
    terms = [g.rounds("Mul", *g.shuffled(pair)) for pair in ([x, cosines], [turned, sines])]
    return g.rounds("Sub", *terms) if changed == "minus" else g.rounds("Add", *g.shuffled(terms))


@rule(1.5)
def rotary_projection(g: Builder) -> Value:
    """One product whose columns are heads of queries, keys and values."""
    changed = g.choice(["", "", "", "", "", "uneven", "sign", "order", "minus"])
    heads, width, depth = g.between(1, 2), g.choice([16, 32, 64]), g.choice([8, 16, 32])
    batch, tokens = g.extent(2), g.extent(17)
    x = g.rounds(
        "MatMul", g.input(F32, [batch, tokens, *fixed(depth)]), g.weights(F32, depth, 3 * heads * width, fan_in=depth)
    )
    x = g.exact("Transpose", g.exact("Reshape", x, g.constant([0, 0, -1, width])), perm=[0, 2, 1, 3])
    q, k, v = g.add(Kind.EXACT, "Split", [x, g.constant([heads] * 3)], 3, axis=1)
    angles = g.input(F32, [g.choice([batch, ONE]), g.choice([ONE, ONE, ONE, (heads, heads)]), tokens, *fixed(width)])
    cosines, sines, normalises = g.rounds("Cos", angles), g.rounds("Sin", angles), g.opset >= 17 and g.chance(0.4)
    if normalises:
        q, k = (g.rounds("LayerNormalization", y, g.weights(F32, width), epsilon=0.1) for y in (q, k))
    if not normalises or g.chance(0.7):
        q, k = (rotate(g, y, cosines, sines, changed) for y in (q, k))
    scores = g.rounds(
        "MatMul", g.rounds("Mul", q, g.constant(1 / width, F32)), g.exact("Transpose", k, perm=[0, 1, 3, 2])
    )
    return g.rounds("MatMul", g.rounds("Softmax", scores), v)
