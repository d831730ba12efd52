"""Attention over short sequences, within the kernel of their QKV projection."""

from typing import Any

import numpy as np
import onnx
import pytest
from harness import Array, Ferrule, make_model
from kernel_checks import check_engine, normal, tactics_of

pytestmark = pytest.mark.kernels

FUSED, CHANNELS = "hopper_self_attention", 40

# The projection is reshaped, transposed and split along an axis, which gives [batch, heads, tokens, head] three times.
LAYOUTS = {
    "sections": ("by_head", [0, 2, 1, 3], 1, "q, k, v"),
    "interleaved": ("by_triple", [0, 2, 1, 3], 3, "v, q, k"),
    # Near misses.
    "tokens_first": ("swapped", [1, 2, 0, 3], 1, "q, k, v"),
    "heads_last": ("by_channel", [0, 3, 1, 2], 1, "q, k, v"),
}
# Each makes the masked scores t of s.
MASKS = {
    "none": "t = Identity(s)",
    "padding": "m = Where(real, zero, lowest)  t = Add(s, m)",
    "causal_bias": "b = Add(s, bias)  t = Where(not_later, b, hidden)",
    "of_keys": "m = ReduceMax<keepdims = 1>(kt, depth_axis)  t = Add(s, m)",
}


def feed_of(rng: np.random.Generator, batch: int, tokens: int) -> dict[str, Array]:
    """The first sequence is all padding."""
    lengths = np.append(0, rng.integers(1, tokens + 1, batch - 1)).reshape(-1, 1, 1, 1)
    return {"x": normal(rng, batch, tokens, CHANNELS), "real": np.arange(tokens) < lengths}


def layer(
    rng: np.random.Generator, feed: dict[str, Array], heads: int, head: int, layout: str, mask: str, shapes: Any = None
) -> onnx.ModelProto:
    (batch, tokens, _), columns = feed["x"].shape, 3 * heads * head
    constants = {"w": normal(rng, CHANNELS, columns, scale=CHANNELS**-0.5), "shift": normal(rng, columns, scale=0.3)}
    constants |= {"bias": normal(rng, heads, tokens, tokens), "not_later": np.tri(tokens, dtype=bool)}
    numbers = {"zero": 0, "hidden": -np.inf, "lowest": np.finfo(np.float32).min, "scale": head**-0.5}
    constants |= {name: np.array(value, np.float32) for name, value in numbers.items()}
    integers = {"by_head": [0, 0, -1, head], "by_triple": [0, 0, -1, 3 * head], "by_channel": [0, 0, head, -1]}
    constants |= {
        k: np.array(v) for k, v in (integers | {"swapped": [tokens, batch, -1, head], "depth_axis": [2]}).items()
    }
    shape, order, axis, parts = LAYOUTS[layout]
    body = f"""product = MatMul(x, w)  p = Add(product, shift)  r = Reshape(p, {shape})
               h = Transpose<perm = {order}>(r)  {parts} = Split<axis = {axis}, num_outputs = 3>(h)
               kt = Transpose<perm = [0, 1, 3, 2]>(k)  dots = MatMul(q, kt)  s = Mul(dots, scale)  {MASKS[mask]}
               weights = Softmax(t)  y = MatMul(weights, v)"""
    nodes = list(onnx.parser.parse_graph(f"g () => () {{ {body} }}").node)
    return make_model(nodes, feed, ["y"], constants, opset=18, shapes=shapes)


def check_fused(gpu: Ferrule, report: Any) -> None:
    if report["arch"] == "sm_90" and gpu.device != "cuda":  # a card checks it, but may find it slower
        assert FUSED in tactics_of(report)


@pytest.mark.parametrize(
    ("tokens", "head", "layout", "mask", "precision"),
    [
        (77, 64, "sections", "padding", "fp16"),
        pytest.param(128, 64, "interleaved", "none", "bf16", marks=pytest.mark.slow),
        pytest.param(50, 32, "interleaved", "causal_bias", "fp16", marks=pytest.mark.slow),
    ],
)
def test_the_projection_takes_it_in(
    gpu: Ferrule, rng: np.random.Generator, tokens: int, head: int, layout: str, mask: str, precision: str
) -> None:
    feed = feed_of(rng, 35 if gpu.device == "cuda" else 5, tokens)
    model = layer(rng, feed, 3, head, layout, mask)
    spoilt = feed | {"x": feed["x"].copy()}
    spoilt["x"][2, 0] = np.nan  # a tile of the sequence before reaches this row
    check_fused(gpu, check_engine(gpu, model, [feed, spoilt], precision))


@pytest.mark.slow
def test_one_engine_serves_a_range_of_batches_and_lengths(gpu: Ferrule, rng: np.random.Generator) -> None:
    feeds = [feed_of(rng, *shape) for shape in ((4, 100), (1, 1), (7, 63), (3, 128))]
    model = layer(rng, feeds[0], 2, 32, "sections", "padding", {"x": ["n", "s", CHANNELS], "real": ["n", 1, 1, "s"]})
    points = {"min": (1, 1), "opt": (40 if gpu.device == "cuda" else 4, 100), "max": (40, 128)}
    flags = [f"--{point}-shape=x={n}x{s}x{CHANNELS}" for point, (n, s) in points.items()]
    check_fused(gpu, check_engine(gpu, model, feeds, "fp16", *flags))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "mask"), [("tokens_first", "none"), ("heads_last", "none"), ("sections", "of_keys")]
)
def test_near_misses_keep_their_own_kernels(gpu: Ferrule, rng: np.random.Generator, layout: str, mask: str) -> None:
    feed = feed_of(rng, 3, 70)
    report = check_engine(gpu, layer(rng, feed, 2, 32, layout, mask), [feed], "fp16")
    assert FUSED not in tactics_of(report)
