"""ONNX Runtime's fused operators, against ONNX Runtime."""

from typing import Any

import numpy as np
import onnx
import pytest
from harness import Feed, Ferrule, onnxruntime_outputs
from numpy.random import Generator
from single_node import floats, ints, node_model, normal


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


@pytest.mark.parametrize("queries", [1, 3])
def test_causal_attention_with_fewer_queries_than_keys(ferrule: Ferrule, rng: Generator, queries: int) -> None:
    feeds = [{"q": normal(rng, 2, n, 8), "k": normal(rng, 2, 5, 8), "v": normal(rng, 2, 5, 8)} for n in {queries, 1}]
    model = fused("MultiHeadAttention", "q,k,v", feeds[0], shapes={"q": [2, "n", 8]}, num_heads=2, unidirectional=1)
    ferrule.compare(model, *feeds)


@pytest.mark.parametrize("shape", [(2, 5), (2, 3, 5), (8,)])
def test_negative_mask_entries_hide_keys(ferrule: Ferrule, rng: Generator, shape: tuple[int, ...]) -> None:
    mask = rng.integers(-1, 3, shape, np.int32) if len(shape) > 1 else np.array([4, 2, 0, 3, 6, 0, 5, 10], np.int32)
    mask[..., 0] = 2
    feed = {"q": normal(rng, 2, 3, 8), "k": normal(rng, 2, 5, 8), "v": normal(rng, 2, 5, 8), "mask": mask}
    ferrule.compare(fused("MultiHeadAttention", "q,k,v,,mask", feed, num_heads=2, mask_filter_value=-3.0), feed)


@pytest.mark.parametrize("pairs", [2, 4])
@pytest.mark.parametrize("interleaved", [0, 1])
def test_rotary_dimension(ferrule: Ferrule, rng: Generator, pairs: int, interleaved: int) -> None:
    feed = {"x": normal(rng, 2, 3, 16), "p": rng.integers(0, 8, (2, 3))}
    tables = {"c": normal(rng, 8, pairs), "s": normal(rng, 8, pairs)}
    attributes = {"num_heads": 2, "rotary_embedding_dim": 4, "interleaved": interleaved, "scale": 2.0}
    model = fused("RotaryEmbedding", "x,p,c,s", feed, tables, **attributes)
    ferrule.compare(model, feed)
    negative = ferrule.input_flags(feed | {"p": -1 - feed["p"]})
    assert "out of range" in ferrule("run", ferrule.save(model), *ferrule.device_flags, *negative, status=1).stderr


@pytest.mark.parametrize(
    ("name", "parameters"),
    [("Relu", []), ("Sigmoid", []), ("LeakyRelu", [0.3]), ("Clip", [-1.0, 2.0]), ("HardSigmoid", [0.3, 0.4])],
)
def test_fused_convolution(ferrule: Ferrule, rng: Generator, name: str, parameters: list[float]) -> None:
    feed, constants = (
        {"x": normal(rng, 2, 4, 5, 5), "z": normal(rng, 2, 6, 3, 3)},
        {"w": normal(rng, 6, 2, 3, 3), "b": normal(rng, 6)},
    )
    attributes = {
        "activation": name,
        "activation_params": parameters or None,
        "group": 2,
        "strides": [2, 2],
        "pads": [1] * 4,
    }
    ferrule.compare(fused("FusedConv", "x,w,b,z", feed, constants, **attributes), feed)


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("Tanh", {}),
        ("Elu", {"alpha": 0.7}),
        ("Selu", {"alpha": 1.2, "gamma": 0.8}),
        ("HardSigmoid", {"alpha": 0.3, "beta": 0.4}),
        ("ParametricSoftplus", {"alpha": 0.3, "beta": 1.4}),
    ],
)
def test_fused_gemm(ferrule: Ferrule, rng: Generator, name: str, parameters: dict[str, float]) -> None:
    feed, constants = {"a": normal(rng, 3, 5)}, {"b": normal(rng, 4, 5), "c": normal(rng, 4)}
    named = {f"activation_{key}": value for key, value in parameters.items()}
    ferrule.compare(
        fused("FusedGemm", "a,b,c", feed, constants, transB=1, alpha=0.5, beta=2.0, activation=name, **named), feed
    )


# ONNX Runtime has the next ones only on a GPU, so they are held against its standard operators.


def standard(op_type: str, feed: Feed, **attributes: Any) -> Any:
    return onnxruntime_outputs(node_model(op_type, ",".join(feed), feed, **attributes), feed)[0]


def test_channels_last_convolutions(ferrule: Ferrule, rng: Generator) -> None:
    x, w, b, z = normal(rng, 2, 4, 5, 6), normal(rng, 6, 2, 3, 2), normal(rng, 6), normal(rng, 2, 2, 5, 6)
    y = np.moveaxis(standard("Conv", {"x": x, "w": w, "b": b}, group=2, strides=[2, 1]), 1, -1)
    feed = {"x": np.moveaxis(x, 1, -1), "w": np.moveaxis(w, 1, -1), "b": b}
    ferrule.expect(fused("NhwcConv", "x,w,b", feed, group=2, strides=[2, 1]), (feed, [y]))
    feed |= {"w": w, "z": z}
    model = fused("NhwcFusedConv", "x,w,b,z", feed, group=2, strides=[2, 1], activation="Relu")
    ferrule.expect(model, (feed, [np.maximum(y + z, 0)]))


@pytest.mark.parametrize("skip", [None, (2, 6), (2, 1, 1, 6), (2, 3, 4, 6)])
def test_group_norms(ferrule: Ferrule, rng: Generator, skip: tuple[int, ...] | None) -> None:
    feed = {"x": normal(rng, 2, 3, 4, 6), "gamma": normal(rng, 6), "beta": normal(rng, 6)}
    more = {"skip": normal(rng, *skip), "bias": normal(rng, 6)} if skip else {}
    total = feed["x"] + (more["skip"].reshape(2, *skip[1:-1] or (1, 1), 6) + more["bias"] if skip else 0)
    first = feed | {"x": np.moveaxis(total, -1, 1)}
    y = standard("GroupNormalization", first, num_groups=3, epsilon=0.1)
    if not skip:
        model = fused("GroupNorm", "x,gamma,beta", first, groups=3, epsilon=0.1, activation=0, channels_last=0)
        ferrule.expect(model, (first, [y]))
        return
    feed |= more
    model = fused("SkipGroupNorm", ",".join(feed), feed, outputs="y,s", groups=3, epsilon=0.1, activation=1)
    ferrule.expect(model, (feed, [np.moveaxis(y / (1 + np.exp(-y)), 1, -1), total]))


def test_biases_of_diffusion_models(ferrule: Ferrule, rng: Generator) -> None:
    feed = {"x": normal(rng, 2, 3, 8), "bias": normal(rng, 8)}
    total = feed["x"] + feed["bias"]
    gated = total[..., :4] * standard("Gelu", {"x": total[..., 4:]})
    ferrule.expect(fused("BiasSplitGelu", "x,bias", feed), (feed, [gated]))
    feed["skip"] = normal(rng, 2, 3, 8)
    ferrule.expect(fused("BiasAdd", "x,bias,skip", feed), (feed, [total + feed["skip"]]))


def codes(rng: Generator, dtype: Any, *shape: int) -> Any:
    """Of 7 bits, since ONNX Runtime's sums of 8-bit products saturate on some processors."""
    return rng.integers(0, 64, shape).astype(dtype) * 2 - (64 if dtype == np.int8 else 0)


@pytest.mark.parametrize(("dtype", "columns"), [(np.int8, (6,)), (np.uint8, ())])
def test_products_with_quantised_weights(ferrule: Ferrule, gpu: Ferrule, rng: Generator, dtype, columns) -> None:
    constants = {"w": codes(rng, dtype, 16, 6), "ws": floats(rng.uniform(0.01, 0.02, columns)), "b": normal(rng, 6)}
    constants["wz"] = codes(rng, dtype, *columns)
    feed = {"x": normal(rng, 2, 3, 16)}
    gpu.compare(fused("DynamicQuantizeMatMul", "x,w,ws,wz,b", feed, constants), feed)
    # ONNX Runtime would multiply a bias by a scale for each row, against its own schema.
    for scale, bias in (floats(0.1), ",b"), (floats(rng.uniform(0.1, 0.2, (2, 3, 1))), ""):
        feed = {"x": codes(rng, np.uint8, 2, 3, 16), "xs": scale, "xz": np.array(7, np.uint8)}
        ferrule.compare(fused("MatMulIntegerToFloat", "x,w,xs,ws,xz,wz" + bias, feed, constants), feed)


def test_quantised_attention(ferrule: Ferrule, rng: Generator) -> None:
    feed = {"x": codes(rng, np.uint8, 2, 3, 8), "mask": key_mask(rng, "keys", 3, 3)}
    constants = {
        "w": codes(rng, np.int8, 8, 24),
        "b": normal(rng, 24),
        "xs": floats(0.02),
        "xz": np.array(60, np.uint8),
    }
    constants |= {"ws": floats(rng.uniform(0.01, 0.02, 24)), "wz": codes(rng, np.int8, 24)}
    ferrule.compare(fused("QAttention", "x,w,b,xs,ws,mask,xz,wz", feed, constants, num_heads=2), feed)


@pytest.mark.parametrize(("direction", "columns"), [("bidirectional", ()), ("reverse", (16,))])
def test_quantised_lstm(ferrule: Ferrule, rng: Generator, direction: str, columns: tuple[int, ...]) -> None:
    ways = 2 if direction == "bidirectional" else 1
    feed = {"x": normal(rng, 5, 2, 6), "h": normal(rng, ways, 2, 4)}
    constants = {
        "w": codes(rng, np.int8, ways, 6, 16),
        "r": codes(rng, np.int8, ways, 4, 16),
        "b": normal(rng, ways, 32),
    }
    for name in "wr":
        constants[f"{name}s"] = floats(rng.uniform(0.01, 0.02, (ways, *columns)))
        constants[f"{name}z"] = np.zeros((ways, *columns), np.int8)
    attributes = {"outputs": "y,yh,yc", "hidden_size": 4, "direction": direction}
    ferrule.compare(fused("DynamicQuantizeLSTM", "x,w,r,b,,h,,,ws,wz,rs,rz", feed, constants, **attributes), feed)
