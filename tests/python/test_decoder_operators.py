"""The operators of published language models, against ONNX Runtime."""

import ml_dtypes
import numpy as np
import pytest
from single_node import node_model, normal

MICROSOFT = {"opset": 17, "domain": "com.microsoft"}

# ---- GroupQueryAttention ----

# The new keys, the extent of the past, each entry's length afterwards, and the total length.
STEPS = {
    "a padded first prompt": (5, 0, [5, 2], 5),
    "a first prompt in a cache at its capacity": (3, 9, [3, 3], 3),
    "a step of rows that differ": (1, 6, [7, 3], 7),
    "a step in a cache at its capacity": (1, 9, [4, 6], 6),
    "a later prompt": (3, 4, [7], 7),
}
GROUPED_SHAPES = {
    "q": ["b", "n", 64],
    "packed": ["b", "n", 128],
    "k": ["b", "n", 32],
    "v": ["b", "n", 32],
    "past_k": ["b", 2, "p", 16],
    "past_v": ["b", 2, "p", 16],
    "last": ["b"],
    "positions": ["b", "n"],
    "bias": ["b", 4, "n", "t"],
}


def grouped_feed(rng, step, names):
    new, past, lengths, total = step
    batch = len(lengths)
    extents = {"b": batch, "n": new, "p": past, "t": total}
    feed = {name: normal(rng, *(extents.get(n, n) for n in shape)) for name, shape in GROUPED_SHAPES.items()}
    feed["last"], feed["total"] = np.array(lengths, np.int32) - 1, np.array(total, np.int32)
    feed["positions"] = rng.integers(0, 4, (batch, 1)) + np.arange(new)
    return {name: feed[name] for name in names if name in feed}


@pytest.mark.parametrize(
    ("inputs", "attributes"),
    [
        ("q,k,v,past_k,past_v,last,total", {}),
        ("packed,,,past_k,past_v,last,total,cos,sin", {"do_rotary": 1, "local_window_size": 3, "scale": 0.5}),
        ("q,k,v,past_k,past_v,last,total,cos,sin,positions", {"do_rotary": 1, "rotary_interleaved": 1, "softcap": 1.5}),
        ("q,k,v,past_k,past_v,last,total,,,,bias,sinks", {}),
        ("q,k,v,past_k,past_v,last,total", {"smooth_softmax": 1}),
        ("q,k,v,past_k,past_v,last,total", {"causal": 0}),
    ],
)
def test_grouped_attention(ferrule, rng, inputs, attributes):
    names = inputs.split(",")
    angles = normal(rng, 16, 8)
    constants = {"cos": np.cos(angles), "sin": np.sin(angles), "sinks": normal(rng, 4)}
    steps = [step for step in STEPS.values() if "local_window_size" not in attributes or step[0] <= min(step[2])]
    feeds = [grouped_feed(rng, step, names) for step in steps]
    model = node_model(
        "GroupQueryAttention",
        inputs,
        feeds[0],
        {name: value for name, value in constants.items() if name in names},
        outputs="y,present_k,present_v",
        shapes=GROUPED_SHAPES,
        num_heads=4,
        kv_num_heads=2,
        **MICROSOFT,
        **attributes,
    )
    ferrule.compare(model, *feeds)


def test_grouped_attention_refuses_a_quantised_cache(ferrule, rng):
    inputs = "q,k,v,past_k,past_v,last,total"
    feed = grouped_feed(rng, STEPS["a later prompt"], inputs.split(","))
    attributes = {"num_heads": 4, "kv_num_heads": 2, "k_quant_type": "PER_TENSOR"}
    model = node_model("GroupQueryAttention", inputs, feed, outputs="y,a,b", **MICROSOFT, **attributes)
    assert "a quantised cache is not supported" in ferrule.refusal(model)


# ---- Weights in blocks ----


def random_bytes(rng, *shape):
    return rng.integers(0, 256, shape, dtype=np.uint8)


@pytest.mark.parametrize(
    ("bits", "depth", "block", "inputs"),
    [
        (4, 64, 32, "x,b,scales"),
        (4, 72, 16, "x,b,scales,packed_zeros,,bias"),
        (4, 96, 32, "x,b,scales,float_zeros"),
        (4, 64, 16, "x,b,scales,float_zeros,groups"),  # ONNX Runtime forgets packed zero points beside g_idx
        (8, 80, 32, "x,b,scales,packed_zeros"),
        (8, 64, 64, "x,b,scales"),
        (2, 64, 16, "x,b,scales"),
    ],
)
def test_matmul_nbits(ferrule, rng, bits, depth, block, inputs):
    columns, blocks = 10, -(-depth // block)
    constants = {
        "b": random_bytes(rng, columns, blocks, block * bits // 8),
        "scales": normal(rng, columns, blocks) / 2**bits,
        "packed_zeros": random_bytes(rng, columns, -(-blocks * bits // 8)),
        "float_zeros": normal(rng, columns, blocks) + 8,
        "groups": rng.permutation(np.arange(depth, dtype=np.int32) // block),
        "bias": normal(rng, columns),
    }
    constants = {name: value for name, value in constants.items() if name in inputs.split(",")}
    feed = {"x": normal(rng, 2, 3, depth)}
    attributes = {"K": depth, "N": columns, "bits": bits, "block_size": block}
    ferrule.compare(node_model("MatMulNBits", inputs, feed, constants, **MICROSOFT, **attributes), feed)


def test_matmul_nbits_refuses_weights_of_another_size(ferrule, rng):
    constants = {"b": random_bytes(rng, 4, 1, 16), "scales": normal(rng, 4, 2)}
    attributes = {"K": 64, "N": 4, "bits": 4, "block_size": 32}
    model = node_model("MatMulNBits", "x,b,scales", {"x": normal(rng, 1, 64)}, constants, **MICROSOFT, **attributes)
    assert "the bytes of B" in ferrule.refusal(model)


@pytest.mark.parametrize(("kind", "depth"), [(0, 64), (1, 64), (1, 23)])
def test_matmul_bnb4(ferrule, rng, kind, depth):
    columns, block = 7, 32
    count = columns * depth
    constants = {"b": random_bytes(rng, -(-count // 2)), "scales": normal(rng, -(-count // block))}
    feed = {"x": normal(rng, 3, depth)}
    attributes = {"K": depth, "N": columns, "quant_type": kind, "block_size": block}
    ferrule.compare(node_model("MatMulBnb4", "x,b,scales", feed, constants, **MICROSOFT, **attributes), feed)


@pytest.mark.parametrize(
    ("dtype", "bits", "gathered", "quantised", "zeros"),
    [
        (np.uint8, 4, 0, 1, False),
        (np.uint8, 4, 0, 1, True),
        (np.uint8, 8, 0, 1, True),
        (ml_dtypes.int4, 4, 0, 1, False),
        (ml_dtypes.uint4, 4, 1, 0, True),
        (ml_dtypes.int4, 4, 1, 1, True),
    ],
)
def test_gather_block_quantized(ferrule, rng, dtype, bits, gathered, quantised, zeros):
    shape, blocks = [48, 48], [48, 48]
    blocks[quantised] = 3

    def codes(rows, width):
        if dtype is np.uint8:
            return random_bytes(rng, rows, -(-width * bits // 8))
        return (random_bytes(rng, rows, width) % 16).view(dtype)

    constants = {"data": codes(*shape), "scales": normal(rng, *blocks)} | ({"zeros": codes(*blocks)} if zeros else {})
    feed = {"ids": rng.integers(-48, 48, (2, 3))}
    attributes = {"bits": bits, "block_size": 16, "gather_axis": gathered, "quantize_axis": quantised}
    inputs = "data,ids,scales" + ",zeros" * zeros
    ferrule.compare(
        node_model("GatherBlockQuantized", inputs, feed, constants, domain="com.microsoft", **attributes), feed
    )


# ---- Mixtures of experts ----

EXPERTS, WIDTH, HIDDEN = 4, 32, 64


def mixture_feed(rng, tokens):
    return {"x": normal(rng, tokens, WIDTH), "router": normal(rng, tokens, EXPERTS)}


@pytest.mark.parametrize(
    "attributes",
    [
        {"activation_type": "relu", "k": 1},
        {"activation_type": "gelu", "k": 2, "normalize_routing_weights": 1},
        {"activation_type": "swiglu", "k": 3, "swiglu_fusion": 1, "activation_alpha": 1.7, "activation_beta": 1.0}
        | {"swiglu_limit": 0.8},
    ],
)
def test_mixture(ferrule, rng, attributes):
    first = HIDDEN * (1 + ("swiglu_fusion" in attributes))
    constants = {
        "w1": normal(rng, EXPERTS, first, WIDTH) / 6,
        "b1": normal(rng, EXPERTS, first),
        "w2": normal(rng, EXPERTS, WIDTH, HIDDEN) / 8,
        "b2": normal(rng, EXPERTS, WIDTH),
    }
    feeds = [mixture_feed(rng, tokens) for tokens in (1, 19)]
    shapes = {"x": ["t", WIDTH], "router": ["t", EXPERTS]}
    model = node_model("MoE", "x,router,w1,b1,w2,b2", feeds[0], constants, shapes=shapes, **MICROSOFT, **attributes)
    ferrule.compare(model, *feeds)


@pytest.mark.parametrize(("bits", "block", "zeros"), [(4, 0, False), (8, 0, False), (4, 16, True)])
def test_quantised_mixture(ferrule, rng, bits, block, zeros):
    constants = {}
    for layer, (columns, depth) in enumerate([(2 * HIDDEN, WIDTH), (WIDTH, HIDDEN)], 1):
        blocks = [depth // block] if block else []
        constants[f"w{layer}"] = random_bytes(rng, EXPERTS, columns, depth * bits // 8)
        constants[f"s{layer}"] = abs(normal(rng, EXPERTS, columns, *blocks)) / 2**bits
        if zeros:
            constants[f"z{layer}"] = random_bytes(rng, EXPERTS, columns, blocks[0] * bits // 8)
    attributes = {"activation_type": "swiglu", "swiglu_fusion": 1, "k": 2, "normalize_routing_weights": 1}
    attributes |= {"expert_weight_bits": bits} | ({"block_size": block} if block else {})
    feed = mixture_feed(rng, 5)
    inputs = "x,router,w1,s1,,w2,s2" + ",,,,,z1,z2" * zeros
    ferrule.compare(node_model("QMoE", inputs, feed, constants, **MICROSOFT, **attributes), feed)
