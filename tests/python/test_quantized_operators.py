"""Quantisation and packed formats."""

from typing import Any

import numpy as np
import pytest
from harness import Ferrule, make_model
from numpy.random import Generator
from onnx import TensorProto, helper
from single_node import floats, ints, node_model, normal, with_reference

GGUF_BLOCKS = {
    "q4_0": (32, 18), "q4_1": (32, 20), "q5_0": (32, 22), "q5_1": (32, 24), "q8_0": (32, 34), "q8_1": (32, 36),
    "q2_k": (256, 84), "q3_k": (256, 110), "q4_k": (256, 144), "q5_k": (256, 176), "q6_k": (256, 210),
    "q8_k": (256, 292), "iq4_nl": (32, 18), "iq4_xs": (256, 136), "tq1_0": (256, 54), "tq2_0": (256, 66),
    "mxfp4": (32, 17), "nvfp4": (64, 36), "q1_0": (128, 18), "q2_0": (64, 18),
}  # fmt: skip


@pytest.mark.parametrize("width", [12, 10])
def test_blocked_quantisation(ferrule: Ferrule, rng: Generator, width: int) -> None:
    feed = {"x": 4 * normal(rng, 2, width, 3)}
    constants = {"s": floats(rng.uniform(0.02, 0.1, (2, 3, 3))), "z": rng.integers(-9, 9, (2, 3, 3), dtype=np.int8)}
    nodes = [
        helper.make_node("QuantizeLinear", ["x", "s", "z"], ["q"], axis=-2, block_size=4),
        helper.make_node("DequantizeLinear", ["q", "s", "z"], ["y"], axis=1, block_size=4),
    ]
    ferrule.compare(make_model(nodes, feed, ["q", "y"], constants), feed)


def test_tensorrt_float8_pair_means_what_the_standard_one_does(ferrule: Ferrule, rng: Generator) -> None:
    feed, constants = {"x": 30 * normal(rng, 50)}, {"s": floats(0.1)}
    standard = [
        helper.make_node("QuantizeLinear", ["x", "s"], ["q"], output_dtype=TensorProto.FLOAT8E4M3FN),
        helper.make_node("DequantizeLinear", ["q", "s"], ["y"]),
    ]
    plugin = [
        helper.make_node("TRT_FP8QuantizeLinear", ["x", "s"], ["q"], domain="trt"),
        helper.make_node("TRT_FP8DequantizeLinear", ["q", "s"], ["y"], domain="trt"),
    ]
    ferrule.expect(
        make_model(plugin, feed, ["y"], constants), with_reference(make_model(standard, feed, ["y"], constants), feed)
    )


def test_quantised_convolution_by_channel(ferrule: Ferrule, rng: Generator) -> None:
    feeds = [{"x": rng.integers(0, 256, (n, 4, 6, 7), dtype=np.uint8)} for n in (1, 3)]
    constants: dict[str, Any] = {"xs": floats(0.02), "xz": np.uint8(120), "ys": floats(0.3), "yz": np.uint8(130)}
    constants |= {"w": rng.integers(0, 256, (6, 2, 3, 3), dtype=np.uint8), "ws": floats(rng.uniform(0.005, 0.02, 6))}
    constants |= {"wz": np.full(6, 127, np.uint8), "b": rng.integers(-9000, 9000, 6, dtype=np.int32)}
    model = node_model(
        "QLinearConv",
        "x,xs,xz,w,ws,wz,ys,yz,b",
        feeds[0],
        constants,
        shapes={"x": ["n", 4, 6, 7]},
        group=2,
        pads=[1, 1, 1, 1],
    )
    ferrule.compare(model, *feeds)


def test_integer_products_are_exact_past_float32(ferrule: Ferrule, rng: Generator) -> None:
    feed = {
        "a": rng.integers(200, 256, (3, 3001), dtype=np.uint8),
        "b": rng.integers(100, 128, (3001, 4), dtype=np.int8),
    }
    zeros = {"az": np.array([1, 2, 3], np.uint8), "bz": np.array([-1, 0, 1, 2], np.int8)}
    exact = (ints(feed["a"]) - zeros["az"][:, None]) @ (ints(feed["b"]) - zeros["bz"])
    ferrule.expect(node_model("MatMulInteger", "a,b,az,bz", feed, zeros), (feed, [exact.astype(np.int32)]))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # Random bytes include infinite scales.
@pytest.mark.parametrize("name", GGUF_BLOCKS)
def test_gguf_blocks(ferrule: Ferrule, rng: Generator, name: str) -> None:
    elements, size = GGUF_BLOCKS[name]
    feed = {"x": rng.integers(0, 256, 400 * size, dtype=np.uint8)}
    model = node_model("DequantizePacked", "x", feed, opset=29, format=f"gguf:{name}", shape=[200, 2 * elements])
    ferrule.expect(model, with_reference(model, feed), rtol=1e-6, atol=0)


def test_codebook_formats_are_refused_by_name(ferrule: Ferrule) -> None:
    model = node_model(
        "DequantizePacked", "x", {"x": np.zeros(66, np.uint8)}, opset=29, format="gguf:iq2_xxs", shape=[256]
    )
    assert "gguf:iq2_xxs" in ferrule.refusal(model)


def test_groups_of_63_bits_pack_and_unpack(ferrule: Ferrule, rng: Generator) -> None:
    feed = {"x": rng.integers(0, 5, (60, 2), dtype=np.uint8)}
    packing: dict[str, Any] = {"radix": 5, "group_size": 27, "axis": 0}
    nodes = [
        helper.make_node("Pack", ["x"], ["words"], output_type=TensorProto.UINT32, **packing),
        helper.make_node("Unpack", ["words", "count"], ["y"], **packing),
    ]
    model = make_model(nodes, feed, ["words", "y"], {"count": ints(60)}, opset=29)
    ferrule.expect(model, with_reference(model, feed))


@pytest.mark.parametrize("scales", [(4,), (4, 2), (2, 4)])
def test_tensorrts_scales_lie_along_the_first_axis_or_in_blocks(ferrule: Ferrule, rng: Generator, scales) -> None:
    feed, scale = {"x": normal(rng, 4, 4)}, floats(rng.uniform(0.1, 0.5, scales))
    nodes = [
        helper.make_node("QuantizeLinear", ["x", "s"], ["q"], domain="trt"),
        helper.make_node("DequantizeLinear", ["q", "s"], ["y"], domain="trt"),
    ]
    each = scale.reshape(scales[0], -1)
    each = np.kron(each, np.ones((4 // each.shape[0], 4 // each.shape[1]), np.float32))
    ferrule.expect(make_model(nodes, feed, ["y"], {"s": scale}), (feed, [np.rint(feed["x"] / each) * each]))


def test_weights_that_are_not_yet_quantised_are_refused(ferrule: Ferrule, rng: Generator) -> None:
    model = node_model("DequantizeLinear", "w,s", {}, {"w": normal(rng, 4, 4), "s": floats(0.1)}, domain="trt")
    assert "float32, not codes" in ferrule.refusal(model)
