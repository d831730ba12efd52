"""Rotary embeddings and norms of heads in their spellings, alone and within the projection's kernel."""

from typing import Any

import numpy as np
import onnx
import pytest
from harness import Array, Ferrule, make_model
from kernel_checks import check_engine, normal, tactics_of

pytestmark = pytest.mark.kernels

HALVES = "a = Slice(x, start, half, last)  b = Slice(x, half, rotated, last)  "
# A video's table has an axis for its frames, and repeats each entry. This is how `y[..., 0::2] = ...` is exported.
ASSIGNED = """a = Slice(x, start, rotated, last, two)  b = Slice(x, one, rotated, last, two)
    cosines = Reshape(frame_cos, by_token)  c = Slice(cosines, start, rotated, last, two)
    sines = Reshape(frame_sin, by_token)  s = Slice(sines, one, rotated, last, two)
    ac = Mul(a, c)  bs = Mul(b, s)  first = Sub(ac, bs)  as = Mul(a, s)  bc = Mul(b, c)  second = Add(as, bc)
    t = Transpose<perm = [3, 1, 2, 0]>(x)  u = Transpose<perm = [3, 1, 2, 0]>(first)
    v = Transpose<perm = [3, 1, 2, 0]>(second)  begun = ScatterND(t, evens, u)  done = ScatterND(begun, {}, v)
    y = Transpose<perm = [3, 1, 2, 0]>(done)"""
# Each makes y of x, both [batch, heads, tokens, head].
ROTATIONS = {
    "halves": HALVES + "n = Neg(b)  r = Concat<axis = 3>(n, a)  c = Mul(x, cos)  s = Mul(r, sin)  y = Add(c, s)",
    "pairs": """p = Reshape(x, paired)  a, b = Split<axis = 4, num_outputs = 2>(p)  n = Neg(b)
                t = Concat<axis = 4>(n, a)  r = Reshape(t, whole)  c = Mul(cos, x)  s = Mul(sin, r)  y = Add(s, c)""",
    "operator": "y = RotaryEmbedding<rotary_embedding_dim = 16>(x, pair_cos, pair_sin)",
    "interleaved_operator": "y = RotaryEmbedding<interleaved = 1, rotary_embedding_dim = 16>(x, pair_cos, pair_sin)",
    "assigned": ASSIGNED.format("odds"),
    "none": "y = Identity(x)",
    # Near misses.
    "other_sign": HALVES + "n = Neg(a)  r = Concat<axis = 3>(b, n)  c = Mul(x, cos)  s = Mul(r, sin)  y = Add(c, s)",
    "assigned_twice": ASSIGNED.format("evens"),
    "not_swapped": HALVES + "n = Neg(a)  r = Concat<axis = 3>(n, b)  c = Mul(x, cos)  s = Mul(r, sin)  y = Add(c, s)",
}
NORMS = {
    "none": "normal = Identity(rows)",
    "rms": "normal = RMSNormalization(rows, gain)",
    "layer": "normal = LayerNormalization(rows, gain, shift)",
}
BATCH, TOKENS, CHANNELS = 2, 75, 64


def layer(rng: np.random.Generator, head: int, norm: str, rotations: tuple[str, str]) -> tuple[Any, dict[str, Array]]:
    """Three heads of queries and one of keys and of values, from one projection."""
    feed = {"tokens": normal(rng, BATCH, TOKENS, CHANNELS), "sin": normal(rng, BATCH, 1, TOKENS, head, scale=0.5)}
    constants = {"cos": normal(rng, TOKENS, head, scale=0.5), "gain": 1 + normal(rng, head, scale=0.1)}
    constants |= {"shift": normal(rng, head, scale=0.1), "pair_cos": normal(rng, BATCH, TOKENS, 8, scale=0.5)}
    constants |= {"pair_sin": normal(rng, BATCH, TOKENS, 8, scale=0.5)}
    constants |= {"frame_cos": normal(rng, 3, TOKENS // 3, head, scale=0.5), "evens": np.arange(0, head, 2)[:, None]}
    constants |= {"frame_sin": normal(rng, 3, TOKENS // 3, head, scale=0.5), "odds": np.arange(1, head, 2)[:, None]}
    constants |= {"one": np.array([1]), "two": np.array([2]), "by_token": np.array([TOKENS, head])}
    integers = {"start": [0], "half": [head // 2], "rotated": [head], "last": [-1], "split": [0, 0, -1, head]}
    constants |= {k: np.array(v) for k, v in (integers | {"paired": [0, 0, 0, -1, 2], "whole": [0, 0, 0, -1]}).items()}
    nodes = []
    for part, heads, rotation in ("q", 3, rotations[0]), ("k", 1, rotations[1]), ("v", 1, "none"):
        constants[f"w{part}"] = normal(rng, CHANNELS, heads * head, scale=CHANNELS**-0.5)
        constants[f"b{part}"] = normal(rng, heads * head, scale=0.1)
        body = f"""product = MatMul(tokens, w{part})  biased = Add(product, b{part})  rows = Reshape(biased, split)
                   {NORMS["none" if part == "v" else norm]}  x = Transpose<perm = [0, 2, 1, 3]>(normal)
                   {ROTATIONS[rotation]}"""
        for node in onnx.parser.parse_graph(f"g () => () {{ {body} }}").node:
            for names in node.input, node.output:
                names[:] = [name if name in feed or name in constants else f"{name}_{part}" for name in names]
            nodes.append(node)
    nodes.append(onnx.helper.make_node("Attention", ["y_q", "y_k", "y_v"], ["y"]))
    return make_model(nodes, feed, ["y"], constants, opset=23), feed


@pytest.mark.parametrize(
    ("head", "norm", "rotations"),
    [
        (64, "rms", ("halves", "pairs")),
        pytest.param(32, "layer", ("interleaved_operator", "none"), marks=pytest.mark.slow),
        pytest.param(128, "none", ("halves", "halves"), marks=pytest.mark.slow),
        pytest.param(32, "rms", ("assigned", "assigned"), marks=pytest.mark.slow),
    ],
)
def test_the_projection_takes_them_in(
    gpu: Ferrule, rng: np.random.Generator, head: int, norm: str, rotations: tuple[str, str]
) -> None:
    model, feed = layer(rng, head, norm, rotations)
    report = check_engine(gpu, model, [feed], "fp16")
    if report["arch"] == "sm_90" and gpu.device != "cuda":  # a card checks it, but may find it slower
        assert "hopper_rotary" in tactics_of(report)
        assert "rotary" not in tactics_of(report)
    assert "generic_reduce" not in tactics_of(report)


@pytest.mark.parametrize(
    ("head", "norm", "rotations", "kernels"),
    [
        (48, "layer", ("operator", "halves"), 2),
        (16, "none", ("assigned", "assigned_twice"), 1),
        pytest.param(16, "none", ("other_sign", "not_swapped"), 0, marks=pytest.mark.slow),
    ],
)
def test_each_is_one_kernel_on_other_cards(
    gpu: Ferrule, rng: np.random.Generator, head: int, norm: str, rotations: tuple[str, str], kernels: int
) -> None:
    model, feed = layer(rng, head, norm, rotations)
    report = check_engine(gpu, model, [feed], "fp32", "--tier", "portable")
    assert sum(kernel["tactic"] == "rotary" for kernel in report["kernels"]) == kernels
    assert "generic_reduce" not in tactics_of(report)


@pytest.mark.slow
@pytest.mark.parametrize("tier", ["hopper", "portable"])
def test_an_overflow_in_the_rotation_is_reported(gpu: Ferrule, rng: np.random.Generator, tier: str) -> None:
    model, feed = layer(rng, 64, "none", ("halves", "none"))
    engine = gpu.build(model, "--precision", "fp16", "--tier", tier, "--guard", "off")
    large = gpu.input_flags({name: 300 * x for name, x in feed.items()})
    assert "'y_q' overflows FP16" in gpu("run", engine, *gpu.device_flags, *large, status=1).stderr
