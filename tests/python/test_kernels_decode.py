"""The kernels for few rows, quantised weights, experts and attention with few queries, against ONNX Runtime."""

import ml_dtypes
import numpy as np
import pytest
from decoder_checks import decoder_model, step_feed
from harness import make_model
from kernel_checks import check_engine, normal, tactics_of
from onnx import helper
from seeded_decoders import Decoder

pytestmark = [pytest.mark.kernels, pytest.mark.slow]
MICROSOFT = "com.microsoft"


def on_arch(gpu, arch):
    """The stand-in plays that architecture. A GPU uses only the kernels that the older one has."""
    if gpu.device == "standin":
        gpu.environment["STANDIN_ARCH"] = str(arch)
    return [] if arch == 90 else ["--tier", "portable"]


def kernels_of(report, tactic):
    return [kernel["configuration"] for kernel in report["kernels"] if kernel["tactic"] == tactic]


@pytest.mark.parametrize(
    ("decoder", "precision", "arch"),
    [
        (Decoder(layers=1), "fp16", 90),
        (Decoder(layers=1, fused=True, bits=4, heads=2, key_heads=1), "fp16", 90),
        (Decoder(layers=1, width=120, hidden=200, vocabulary=99, heads=5, key_heads=5), "tf32", 86),
        (Decoder(layers=1, fused=True, width=192, heads=12, key_heads=1), "fp16", 75),
    ],
    ids=["plain", "fused in 4 bits", "ragged on sm_86", "one key head on sm_75"],
)
def test_a_layer_is_five_kernels_when_it_has_few_rows(gpu, rng, tmp_path, decoder, precision, arch):
    steps = [(1, 1, 300), (11, 1, 17), (1, 3, 0), (18, 1, 4), (1, 19, 2)]
    feeds = [step_feed(rng, decoder, *step) for step in steps]
    report = check_engine(
        gpu, decoder_model(decoder, tmp_path), feeds, precision, "--guard", "off", *on_arch(gpu, arch)
    )
    products = [text for text in kernels_of(report, "few_rows") if "1 row" in text]
    assert [("normalising" in text, "gated" in text) for text in products] == [
        (True, False),
        (False, False),
        (True, True),
        (False, False),
        (True, False),  # the head
    ]
    assert precision == "tf32" or "converting the rows" not in kernels_of(report, "few_rows")
    assert "copying the cache" in kernels_of(report, "decode_attention")[0]


def test_rows_are_held_or_streamed_through_several_steps_and_passes(gpu, rng, tmp_path):
    decoder = Decoder(layers=1, width=576, hidden=1096, heads=9, key_heads=3)
    feeds = [step_feed(rng, decoder, rows, 1, 20) for rows in (1, 3, 11)]
    shapes = "--min-shape", "input_ids=1x1", "--max-shape", "input_ids=16x1"
    report = check_engine(gpu, decoder_model(decoder, tmp_path), feeds, "fp16", "--guard", "off", *shapes)
    kinds = ["1 row", "up to 4 rows", "up to 16 rows", "normalising the rows"]
    assert [sum(kind in text for text in kernels_of(report, "few_rows")) for kind in kinds] == [5, 3, 5, 3]


def random_bytes(rng, *shape):
    return rng.integers(0, 256, shape, dtype=np.uint8)


def quantised_products(rng, kinds, depth, columns):
    """A product for each kind of weight, each of rows of its own."""
    nodes, constants = [], {}
    for kind in kinds:
        sizes = {"K": depth, "N": columns, "domain": MICROSOFT}
        if kind == "nf4":
            own = {"b": random_bytes(rng, columns * depth // 2), "s": normal(rng, columns * depth // 32)}
            op, attributes = "MatMulBnb4", sizes | {"quant_type": 1, "block_size": 32}
        elif kind == "onnx":
            own = {"b": (random_bytes(rng, depth, columns) % 16).view(ml_dtypes.int4)}
            own["s"] = normal(rng, depth // 16, columns)
            op, attributes = "DequantizeLinear", {"axis": 0, "block_size": 16}
        else:
            bits, block, zeros = {"4": (4, 32, 0), "4z": (4, 16, 1), "4f": (4, 32, 2), "8z": (8, 128, 1)}[kind]
            blocks = -(-depth // block)
            own = {"b": random_bytes(rng, columns, blocks, block * bits // 8), "s": normal(rng, columns, blocks) / 1e3}
            if zeros:
                own["z"] = random_bytes(rng, columns, -(-blocks * bits // 8)) if zeros == 1 else own["s"] * 1e3 + 8
            op, attributes = "MatMulNBits", sizes | {"bits": bits, "block_size": block}
        constants |= {kind + name: value for name, value in own.items()}
        weights = [kind + name for name in own]
        if kind == "onnx":
            nodes += [
                helper.make_node(op, weights, ["w"], **attributes),
                helper.make_node("MatMul", ["x_onnx", "w"], [kind]),
            ]
        else:
            nodes.append(helper.make_node(op, [f"x_{kind}", *weights], [kind], **attributes))
    return nodes, constants


@pytest.mark.parametrize(
    ("kinds", "precision", "arch"),
    [(["4z", "8z", "nf4"], "fp16", 90), (["4f"], "bf16", 86), (["onnx"], "fp32", 90), (["4"], "fp16", 75)],
)
def test_quantised_weights_stay_narrow_for_any_number_of_rows(gpu, rng, kinds, precision, arch):
    depth, columns = 352, 200
    nodes, constants = quantised_products(rng, kinds, depth, columns)
    feeds = [{f"x_{kind}": normal(rng, rows, depth) for kind in kinds} for rows in (1, 3, 13, 70)]
    model = make_model(nodes, feeds[0], kinds, constants, shapes={name: ["rows", depth] for name in feeds[0]})
    report = check_engine(gpu, model, feeds, precision, "--guard", "off", *on_arch(gpu, arch))
    assert {"few_rows", "quantised_gemm"} <= tactics_of(report)
    assert report["weight_bytes"] < 1.5 * sum(value.nbytes for value in constants.values())


@pytest.mark.parametrize(("kind", "depth"), [("4", 4448), ("4z", 2208), ("8z", 2304)])
def test_a_deep_quantised_product_keeps_its_digits_beside_a_large_channel(gpu, rng, kind, depth):
    """Each warp has several steps, the last is ragged, and one row's zero points apply only to its sums."""
    nodes, constants = quantised_products(rng, [kind], depth, 88)
    feeds = [{f"x_{kind}": normal(rng, rows, depth) + 3} for rows in (1, 2, 9)]
    feeds.append({f"x_{kind}": feeds[0][f"x_{kind}"] * np.where(np.arange(depth) == 70, 3000, 1).astype(np.float32)})
    model = make_model(nodes, feeds[0], [kind], constants, shapes={f"x_{kind}": ["rows", depth]})
    shapes = ["--min-shape", f"x_{kind}=1x{depth}", "--max-shape", f"x_{kind}=16x{depth}"]
    assert tactics_of(check_engine(gpu, model, feeds, "fp16", "--guard", "off", *shapes)) >= {"few_rows"}


@pytest.mark.parametrize("bits", [0, 4])
def test_a_mixture_reads_only_the_experts_that_it_chose(gpu, rng, bits):
    experts, width, hidden = 6, 64, 96
    constants = {}
    for layer, (columns, depth) in enumerate([(2 * hidden, width), (width, hidden)], 1):
        if bits:
            constants[f"w{layer}"] = random_bytes(rng, experts, columns, depth // 2)
            constants[f"s{layer}"] = normal(rng, experts, columns, depth // 32) / 40
        else:
            constants[f"w{layer}"] = normal(rng, experts, columns, depth, scale=depth**-0.5)
        constants[f"b{layer}"] = normal(rng, experts, columns)
    attributes = {"activation_type": "swiglu", "swiglu_fusion": 1, "k": 2, "normalize_routing_weights": 1} | (
        {"block_size": 32} if bits else {}
    )
    node = helper.make_node(
        "QMoE" if bits else "MoE", ["x", "router", *constants], ["y"], domain=MICROSOFT, **attributes
    )
    feeds = [{"x": normal(rng, rows, width), "router": normal(rng, rows, experts)} for rows in (1, 7, 150)]
    model = make_model([node], feeds[0], ["y"], constants, shapes={"x": ["t", width], "router": ["t", experts]})
    tuned = [] if bits else ["--level", "1"]  # The tuner's seeded inputs must name experts that exist.
    report = check_engine(gpu, model, feeds, "fp16", "--guard", "off", *tuned)
    assert ["gated" in text for text in kernels_of(report, "few_rows")] == [True, False]
    assert len(kernels_of(report, "quantised_gemm")) >= 3
    assert not tactics_of(report) & {"generic_matmul", "hopper_gemm", "mma_gemm"}
