"""Attention as exporters spell it, with each kind of mask. A model has a layer for each."""

import math
from collections.abc import Sequence

import numpy as np
import onnx
from harness import Array, make_model
from kernel_checks import normal

# Each makes the masked scores `t` of the scaled products `s`. Names are given a suffix for each layer, but for those of
# the operands, the constants and PRELUDE.
MASKS = {
    "none": "t = Identity(s)",
    "causal": "a = Trilu<upper = 0>(all_ones)  c = Equal(a, zero)  m = Where(c, hidden, zero)  t = Add(s, m)",
    "padding": "m = Where(real, zero, lowest)  t = Add(s, m)",
    "replaced": "t = Where(real, s, hidden)",
    "mild_fill": "a = Where(not_later, s, mild)  m = Where(real, zero, mild)  t = Add(a, m)",
    "window": """d = Abs(distance)  near = LessOrEqual(d, reach)  c = And(near, real)  m = Where(c, zero, hidden)
                 t = Add(s, m)""",
    "documents": """r = Transpose<perm = [0, 1, 3, 2]>(query_documents)  c = Equal(r, documents)  b = And(c, real)
                    t = Where(b, s, lowest)""",
    "mild_documents": """r = Transpose<perm = [0, 1, 3, 2]>(query_documents)  c = Equal(r, documents)
                         m = Where(c, zero, mild)  t = Add(s, m)""",
    "relative": """d = Abs(distance)  i = Min(d, reach)  e = Gather(table, i)  b = Transpose<perm = [2, 0, 1]>(e)
                   m = Where(real, b, lowest)  t = Add(s, m)""",
    "gathered": """p = MatMul(own, positions)  d = Abs(distance)  i = Min(d, reach)  e = Expand(i, scores_shape)
                   b = GatherElements<axis = 3>(p, e)  a = Add(s, b)  t = Where(real, a, lowest)""",
    "rows_and_columns": """a = MatMul(own, by_row)  b = MatMul(own, by_column)  ua = Unsqueeze(a, last)
                           ub = Unsqueeze(b, before_last)  c = Add(ua, ub)  m = Reshape(c, scores_shape)
                           t = Add(s, m)""",
    "capped": "a = Div(s, cap)  b = Tanh(a)  c = Mul(b, cap)  m = Where(not_later, zero, lowest)  t = Add(c, m)",
    "given": "t = Add(s, given)",
}

PRELUDE = """
    real = Cast<to = 9>(documents)
    kt = Transpose<perm = [0, 2, 3, 1]>(k)
    query_place = Range(start, queries, step)  key_place = Range(start, keys, step)
    query_column = Unsqueeze(query_place, last)  distance = Sub(key_place, query_column)
    not_later = LessOrEqual(distance, start)
    all_ones = Expand(one, plane)
    query_documents = Gather<axis = 3>(documents, query_keys)
"""


def attention_feed(
    rng: np.random.Generator, masks: Sequence[str], heads: int, queries: int, keys: int, depth: int, width: int
) -> dict[str, Array]:
    """A batch of two. The first entry is three documents, and the second is one and then padding."""
    place = np.arange(keys)
    documents = np.stack([1 + (place > keys // 5) + (place > keys // 2), place <= keys // 3])
    return {
        **{f"q_{mask}": normal(rng, 2, heads, queries, depth) for mask in masks},
        "k": normal(rng, 2, keys, heads, depth),
        "v": normal(rng, 2, heads, keys, width),
        "documents": documents.astype(np.int64).reshape(2, 1, 1, keys),
        "given": np.where(rng.random((queries, keys)) < 0.3, np.finfo(np.float32).min, normal(rng, queries, keys)),
    }


def attention_model(rng: np.random.Generator, feed: dict[str, Array]) -> onnx.ModelProto:
    masks = [name[2:] for name in feed if name.startswith("q_")]
    (_, heads, queries, depth), keys = feed[f"q_{masks[0]}"].shape, feed["k"].shape[1]
    columns = max(n for n in range(1, math.isqrt(keys) + 1) if keys % n == 0)
    reach = min(keys // 8, 40)
    numbers = {"zero": 0, "one": 1, "hidden": -np.inf, "lowest": np.finfo(np.float32).min, "mild": -1e4, "cap": 2}
    integers = {"start": 0, "step": 1, "queries": queries, "keys": keys, "reach": reach, "last": [-1]}
    integers |= {"before_last": [-2], "plane": [queries, keys], "scores_shape": [2, heads, queries, keys]}
    constants = {name: np.array(value, np.float32) for name, value in (numbers | {"scale": depth**-0.5}).items()}
    constants |= {name: np.array(value) for name, value in integers.items()}
    constants |= {"query_keys": np.arange(queries) * keys // queries, "table": normal(rng, reach + 1, heads)}
    for name, count in ("positions", reach + 1), ("by_row", keys // columns), ("by_column", columns):
        constants[name] = normal(rng, depth, count, scale=0.5 * depth**-0.5)

    nodes = list(onnx.parser.parse_graph(f"g () => () {{ {PRELUDE} }}").node)
    shared = {*feed, *constants, *(node.output[0] for node in nodes)}
    for mask in masks:
        body = f"own = Identity(q_{mask})  p0 = MatMul(own, kt)  s = Mul(p0, scale)  {MASKS[mask]}  w = Softmax(t)"
        body += "  lost = IsNaN(w)  u = Where(lost, zero, w)" if mask == "window" else "  u = Identity(w)"
        for node in onnx.parser.parse_graph(f"g () => () {{ {body}  y = MatMul(u, v) }}").node:
            for names in node.input, node.output:
                names[:] = [name if name in shared else f"{name}_{mask}" for name in names]
            node.name = node.output[0]
            nodes.append(node)
    return make_model(nodes, feed, [f"y_{mask}" for mask in masks], constants)
