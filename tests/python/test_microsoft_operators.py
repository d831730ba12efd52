"""ONNX Runtime's fused operators, against ONNX Runtime."""

from typing import Any

import numpy as np
import onnx
import pytest
from harness import Feed, Ferrule
from numpy.random import Generator
from single_node import ints, node_model, normal


def fused(op_type: str, inputs: str, feed: Feed, constants: Feed | None = None, **attributes: Any) -> onnx.ModelProto:
    return node_model(op_type, inputs, feed, constants, opset=17, domain="com.microsoft", **attributes)


def key_mask(rng: Generator, kind: str, queries: int, keys: int) -> Any:
    shape = {"keys": (2, keys), "pairs": (2, queries, keys)}.get(kind)
    if shape:
        return ((rng.random(shape) < 0.7) | (np.arange(keys) == 0)).astype(np.int32)
    return np.array([keys, 3] if kind == "lengths" else [keys, 4, 0, 0], np.int32)


@pytest.mark.parametrize("mask", ["lengths", "ranges", "keys", "pairs"])
@pytest.mark.parametrize("causal", [0, 1])
def test_attention(ferrule: Ferrule, rng: Generator, mask: str, causal: int) -> None:
    feeds = [
        {"x": normal(rng, 2, n, 6), "mask": key_mask(rng, mask, n, n), "bias": normal(rng, 1, 2, n, n)} for n in (5, 8)
    ]
    shapes: dict[str, Any] = {"x": [2, "n", 6], "bias": [1, 2, "n", "n"]}
    shapes |= {"mask": {"keys": [2, "n"], "pairs": [2, "n", "n"]}.get(mask, feeds[0]["mask"].shape)}
    constants = {"w": normal(rng, 6, 28) / 2, "b": normal(rng, 28)}
    model = fused(
        "Attention",
        "x,w,b,mask,,bias",
        feeds[0],
        constants,
        shapes=shapes,
        num_heads=2,
        unidirectional=causal,
        qkv_hidden_sizes=[8, 8, 12],
    )
    ferrule.compare(model, *feeds)


def test_attention_with_a_past(ferrule: Ferrule, rng: Generator) -> None:
    feeds = [{"x": normal(rng, 2, 3, 8), "past": normal(rng, 2, 2, 2, n, 4)} for n in (4, 0)]
    constants = {"w": normal(rng, 8, 24) / 2, "b": normal(rng, 24)}
    model = fused(
        "Attention",
        "x,w,b,,past",
        feeds[0],
        constants,
        outputs="y,present",
        shapes={"past": [2, 2, 2, "p", 4]},
        num_heads=2,
        unidirectional=1,
    )
    ferrule.compare(model, *feeds)


@pytest.mark.parametrize("mask", ["lengths", "keys"])
def test_multi_head_cross_attention(ferrule: Ferrule, rng: Generator, mask: str) -> None:
    feed = {
        "q": normal(rng, 2, 3, 8),
        "k": normal(rng, 2, 5, 8),
        "v": normal(rng, 2, 5, 12),
        "mask": key_mask(rng, mask, 3, 5),
    }
    ferrule.compare(
        fused("MultiHeadAttention", "q,k,v,b,mask", feed, {"b": normal(rng, 28)}, num_heads=2, scale=0.3), feed
    )


def test_multi_head_attention_with_a_past(ferrule: Ferrule, rng: Generator) -> None:
    feed = {name: normal(rng, 2, 3, 8) for name in "qkv"} | {name: normal(rng, 2, 2, 4, 4) for name in ("pk", "pv")}
    ferrule.compare(
        fused("MultiHeadAttention", "q,k,v,,,,pk,pv", feed, outputs="y,nk,nv", num_heads=2, unidirectional=1), feed
    )


def test_packed_operands_mean_what_separate_ones_do(ferrule: Ferrule, rng: Generator) -> None:
    packed = normal(rng, 2, 5, 2, 3, 4)
    separate = {name: packed[:, :, :, i].reshape(2, 5, 8) for i, name in enumerate("qkv")}
    expected = ferrule.run(fused("MultiHeadAttention", "q,k,v", separate, num_heads=2), separate)
    for feed in {"qkv": packed}, {"q": separate["q"], "kv": packed[:, :, :, 1:]}:
        ferrule.expect(fused("MultiHeadAttention", ",".join(feed), feed, num_heads=2), (feed, expected))


@pytest.mark.parametrize(
    ("name", "inputs"),
    [("SkipLayerNormalization", "x,skip,g,beta,b"), ("SkipSimplifiedLayerNormalization", "x,skip,g,b")],
)
def test_skip_norms(ferrule: Ferrule, rng: Generator, name: str, inputs: str) -> None:
    feed = {"x": normal(rng, 2, 3, 8), "skip": normal(rng, 2, 3, 8)}
    constants = {key: normal(rng, 8) for key in inputs.split(",")[2:]}
    ferrule.compare(fused(name, inputs, feed, constants, outputs="y,,,sum", epsilon=0.1), feed)


def test_simplified_norm(ferrule: Ferrule, rng: Generator) -> None:
    feed = {"x": normal(rng, 2, 3, 8)}
    ferrule.compare(
        node_model(
            "SimplifiedLayerNormalization", "x,g", feed, {"g": normal(rng, 3, 8)}, opset=14, axis=1, epsilon=0.1
        ),
        feed,
    )


def test_embedding_norm(ferrule: Ferrule, rng: Generator) -> None:
    feed = {"ids": rng.integers(0, 9, (2, 4), dtype=np.int32), "kinds": rng.integers(0, 2, (2, 4), dtype=np.int32)}
    feed["mask"] = np.array([[1, 1, 1, 1], [1, 1, 0, 0]], np.int32)
    constants = {
        "w": normal(rng, 9, 8),
        "p": normal(rng, 6, 8),
        "s": normal(rng, 2, 8),
        "g": normal(rng, 8),
        "b": normal(rng, 8),
    }
    ferrule.compare(
        fused("EmbedLayerNormalization", "ids,kinds,w,p,s,g,b,mask", feed, constants, outputs="y,lengths,sum"), feed
    )


@pytest.mark.parametrize(
    ("name", "inputs"), [("Gelu", "x"), ("BiasGelu", "x,b"), ("FastGelu", "x,b"), ("QuickGelu", "x")]
)
def test_gelus(ferrule: Ferrule, rng: Generator, name: str, inputs: str) -> None:
    feed = {"x": 2 * normal(rng, 9, 8)}
    ferrule.compare(fused(name, inputs, feed, {"b": normal(rng, 8)}), feed, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("switches", ["transA", "transB", "transBatchA transB", "transA transBatchA transBatchB"])
def test_fused_matmul(ferrule: Ferrule, rng: Generator, switches: str) -> None:
    feed = {"a": normal(rng, 3, 3, 3, 3), "b": normal(rng, 3, 3, 3, 3)}
    attributes: dict[str, Any] = dict.fromkeys(switches.split(), 1)
    ferrule.compare(fused("FusedMatMul", "a,b", feed, alpha=0.5, **attributes), feed)


@pytest.mark.parametrize("positions", [[2], [[3, 1, 0], [4, 5, 6]]])
@pytest.mark.parametrize("interleaved", [0, 1])
def test_rotary_embedding(ferrule: Ferrule, rng: Generator, positions: Any, interleaved: int) -> None:
    feed = {"x": normal(rng, 2, 3, 16), "p": ints(positions)}
    ferrule.compare(
        fused(
            "RotaryEmbedding",
            "x,p,c,s",
            feed,
            {"c": normal(rng, 8, 4), "s": normal(rng, 8, 4)},
            interleaved=interleaved,
        ),
        feed,
    )
