"""The Hopper tactics on awkward shapes. On a card the tuner also checks each candidate that it times."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
import pytest
from harness import Array, Feed, Ferrule, make_model
from kernel_checks import check_engine, conv, normal, tactics_of
from onnx import helper

pytestmark = pytest.mark.kernels


def check(gpu: Ferrule, model: onnx.ModelProto, feeds: Sequence[Feed], precision: str, tactic: str, *flags: str) -> Any:
    """Checks an engine that must use the tactic, and returns its kernels."""
    report = check_engine(gpu, model, feeds, precision, *flags)
    if report["arch"] != "sm_90":
        pytest.skip("not a Hopper card")
    assert tactic in tactics_of(report)
    return report["kernels"]


def check_fusion(
    gpu: Ferrule, model: onnx.ModelProto, feeds: Sequence[Feed], precision: str, tactic: str, *flags: str
) -> Any:
    """The same for a tactic that competes with the groups that it merges. A card checks it, but may find it slower."""
    return check(gpu, model, feeds, precision, "hopper_gemm" if gpu.device == "cuda" else tactic, *flags)


CONVOLUTIONS: dict[str, Any] = {
    "pointwise": ("fp16", (2, 64, 9, 7), 96, (1, 1), {}),
    "padded": ("fp16", (3, 64, 9, 7), 64, (3, 3), {"pads": [1, 1, 1, 1]}),
    "odd_channels": ("fp16", (2, 21, 11, 6), 37, (3, 2), {"pads": [0, 1, 2, 0], "strides": [2, 1]}),
    "dilated": ("bf16", (1, 40, 17, 19), 24, (3, 5), {"pads": [6, 0, 5, 3], "dilations": [6, 2], "strides": [1, 3]}),
    "strided_pointwise": ("tf32", (2, 72, 7, 8), 130, (1, 1), {"strides": [2, 2]}),
    "deep": ("fp16", (1, 256, 4, 4), 64, (3, 3), {"pads": [1, 1, 1, 1]}),
    "one_dimension": ("tf32", (2, 10, 150), 33, (5,), {"pads": [2, 1], "strides": [2]}),
    "padded_pointwise": ("fp16", (1, 8, 5, 5), 8, (1, 1), {"pads": [2, 0, 1, 3]}),
}


@pytest.mark.parametrize("case", CONVOLUTIONS)
def test_convolution(gpu: Ferrule, rng: np.random.Generator, case: str) -> None:
    precision, shape, filters, taps, attributes = CONVOLUTIONS[case]
    feed = {"x": normal(rng, *shape)}
    constants: dict[str, Array] = {}
    nodes = [
        conv(rng, constants, "x", "c", shape[1], filters, taps, **attributes),
        helper.make_node("Relu", ["c"], ["y"]),
    ]
    check(gpu, make_model(nodes, feed, ["y"], constants), [feed], precision, "hopper_gemm")


STRIPS: dict[str, Any] = {
    "padded": ("fp16", (4, 64, 19, 23), 64, (3, 3), {"pads": [1, 1, 1, 1]}),
    "unpadded": ("tf32", (3, 8, 39, 43), 32, (2, 4), {"strides": [2, 1]}),
    "dilated": ("bf16", (5, 32, 13, 60), 32, (3, 3), {"pads": [2, 5, 0, 3], "dilations": [1, 4]}),
    "overpadded": ("fp16", (9, 160, 250), 40, (2,), {"pads": [3, 2]}),
}


@pytest.mark.parametrize("case", STRIPS)
def test_strips_and_resident_weights(gpu: Ferrule, rng: np.random.Generator, case: str) -> None:
    precision, shape, filters, taps, attributes = STRIPS[case]
    feed = {"x": normal(rng, *shape)}
    constants: dict[str, Array] = {}
    model = make_model([conv(rng, constants, "x", "y", shape[1], filters, taps, **attributes)], feed, ["y"], constants)
    kernels = check(gpu, model, [feed], precision, "hopper_gemm")
    # A real card has too many processors for so little work to gain by either.
    assert gpu.device == "cuda" or "strips, resident weights" in kernels[-1]["configuration"]


@pytest.mark.parametrize("precision", ["fp16", "tf32"])
def test_residual_blocks_take_a_kernel_for_each_layer(gpu: Ferrule, rng: np.random.Generator, precision: str) -> None:
    constants: dict[str, Array] = {}
    nodes = [
        conv(rng, constants, "x", "a", 24, 32, (3, 3), pads=[1, 1, 1, 1], strides=[2, 2]),
        helper.make_node("Relu", ["a"], ["a1"]),
        conv(rng, constants, "a1", "b", 32, 64, (1, 1)),
        conv(rng, constants, "x", "shortcut", 24, 64, (1, 1), strides=[2, 2]),
        helper.make_node("Add", ["b", "shortcut"], ["sum"]),
        helper.make_node("Relu", ["sum"], ["block"]),
        conv(rng, constants, "block", "c", 64, 64, (3, 3), pads=[1, 1, 1, 1]),
        helper.make_node("Add", ["c", "block"], ["sum2"]),
        helper.make_node("Relu", ["sum2"], ["y"]),
    ]
    feeds = [{"x": normal(rng, *shape)} for shape in [(1, 24, 5, 4), (2, 24, 12, 13), (5, 24, 21, 16)]]
    model = make_model(nodes, feeds[0], ["y"], constants, shapes={"x": ["n", 24, "h", "w"]})
    ranges = ["--min-shape", "x=1x24x4x4", "--opt-shape", "x=2x24x12x12", "--max-shape", "x=5x24x21x21"]
    kernels = check(gpu, model, feeds, precision, "hopper_gemm", *ranges)
    assert any({"b", "shortcut"} <= set(kernel["nodes"]) for kernel in kernels)


@pytest.mark.parametrize(
    ("precision", "rows", "depth", "columns"),
    [("fp16", (3, 70), 200, 1000), ("fp16", (1,), 2048, 10), ("bf16", (2, 2, 33), 7, 65), ("tf32", (130,), 100, 3)],
)
def test_matmul_with_an_epilogue_of_two_outputs(
    gpu: Ferrule, rng: np.random.Generator, precision: str, rows: tuple[int, ...], depth: int, columns: int
) -> None:
    feed = {"x": normal(rng, *rows, depth), "skip": normal(rng, *rows, columns), "gate": normal(rng, *rows, 1)}
    constants = {"w": normal(rng, depth, columns, scale=depth**-0.5), "b": normal(rng, columns)}
    nodes = [
        helper.make_node("MatMul", ["x", "w"], ["p"]),
        helper.make_node("Add", ["b", "p"], ["q"]),
        helper.make_node("Gelu", ["q"], ["g"]),
        helper.make_node("Mul", ["g", "gate"], ["h"]),
        helper.make_node("Add", ["h", "skip"], ["y"]),
    ]
    check(gpu, make_model(nodes, feed, ["y", "g"], constants), [feed], precision, "hopper_gemm")


STEMS: dict[str, Any] = {
    "seven_and_pool": ("fp16", (2, 3, 45, 70), 64, (7, 7), {"pads": [3] * 4, "strides": [2, 2]}, {"pads": [1] * 4}),
    "in_tf32": ("tf32", (1, 3, 30, 31), 70, (7, 7), {"pads": [3] * 4, "strides": [2, 2]}, {"ceil_mode": 1}),
    "grey": ("bf16", (3, 1, 14, 150), 6, (5, 5), {}, {"kernel_shape": [2, 2]}),
    "no_pool": ("fp16", (2, 3, 19, 37), 33, (3, 3), {"pads": [0, 0, 1, 1], "strides": [2, 2]}, None),
    "wide_stride": ("fp16", (1, 4, 40, 50), 16, (7, 6), {"strides": [4, 3], "dilations": [1, 2]}, None),
}


@pytest.mark.parametrize("case", STEMS)
def test_stem(gpu: Ferrule, rng: np.random.Generator, case: str) -> None:
    precision, shape, filters, taps, attributes, pool = STEMS[case]
    feed = {"x": normal(rng, *shape)}
    constants: dict[str, Array] = {}
    nodes = [
        conv(rng, constants, "x", "c", shape[1], filters, taps, **attributes),
        helper.make_node("Relu", ["c"], ["r"]),
    ]
    if pool is not None:
        nodes.append(helper.make_node("MaxPool", ["r"], ["y"], **{"kernel_shape": [3, 3], "strides": [2, 2], **pool}))
    kernels = check(gpu, make_model(nodes, feed, nodes[-1].output, constants), [feed], precision, "hopper_stem")
    assert len(kernels) == 1


ATTENTIONS: dict[str, Any] = {
    # precision, heads, key heads, queries, keys, depth, width, mask's shape, causal
    "plain": ("fp16", 2, 2, 70, 197, 64, 64, None, 0),
    "padding_mask": ("fp16", 3, 3, 100, 300, 32, 32, (2, 1, 1, 300), 0),
    "full_mask": ("bf16", 2, 1, 33, 41, 80, 40, (1, 2, 33, 41), 0),
    "causal": ("fp16", 4, 2, 150, 150, 128, 128, None, 1),
    "many_queries": ("fp16", 4, 4, 330, 100, 64, 64, (2, 1, 330, 100), 0),
    "one_query": ("fp16", 2, 2, 1, 5, 20, 12, None, 0),
}


@pytest.mark.parametrize("case", ATTENTIONS)
def test_attention(gpu: Ferrule, rng: np.random.Generator, case: str) -> None:
    precision, heads, key_heads, queries, keys, depth, width, mask_shape, causal = ATTENTIONS[case]
    feed = {
        "q": normal(rng, 2, heads, queries, depth),
        "k": normal(rng, 2, key_heads, keys, depth),
        "v": normal(rng, 2, key_heads, keys, width),
    }
    nodes = []
    if mask_shape:
        feed["m"] = np.where(rng.random(mask_shape) < 0.3, np.finfo(np.float32).min, normal(rng, *mask_shape))
        nodes.append(helper.make_node("Expand", ["m", "mask_shape"], ["mask"]))
    nodes.append(helper.make_node("Attention", ["q", "k", "v", *(["mask"] * len(nodes))], ["y"], is_causal=causal))
    constants = {"mask_shape": np.array([2, heads, queries, keys])} if mask_shape else {}
    check(gpu, make_model(nodes, feed, ["y"], constants, opset=23), [feed], precision, "hopper_attention")


@pytest.mark.parametrize(
    ("precision", "wide", "narrow"), [("fp16", 256, 64), ("fp16", 1000, 136), ("bf16", 136, 20), ("tf32", 100, 40)]
)
def test_a_block_is_chained_to_the_next_one(
    gpu: Ferrule, rng: np.random.Generator, precision: str, wide: int, narrow: int
) -> None:
    constants: dict[str, Array] = {}
    feed = {"x": normal(rng, 3, 64, 15, 14), "skip": normal(rng, 3, wide, 15, 14)}
    nodes = [
        conv(rng, constants, "x", "expand", 64, wide, (1, 1)),
        helper.make_node("Add", ["expand", "skip"], ["sum"]),
        helper.make_node("Relu", ["sum"], ["block"]),
        conv(rng, constants, "block", "reduce", wide, narrow, (1, 1)),
        helper.make_node("Relu", ["reduce"], ["narrow"]),
        conv(rng, constants, "narrow", "last", narrow, wide, (3, 3), pads=[1, 1, 1, 1]),
        helper.make_node("Add", ["last", "block"], ["y"]),
    ]
    check_fusion(gpu, make_model(nodes, feed, ["y"], constants), [feed], precision, "hopper_chain")


def test_a_chain_and_strips_serve_a_range_of_shapes(gpu: Ferrule, rng: np.random.Generator) -> None:
    constants: dict[str, Array] = {}
    nodes = [
        conv(rng, constants, "x", "stream", 32, 128, (1, 1)),
        conv(rng, constants, "x", "window", 32, 32, (3, 3), pads=[1, 1, 1, 1]),
        helper.make_node("Relu", ["stream"], ["skip"]),
        conv(rng, constants, "window", "expand", 32, 128, (1, 1)),
        helper.make_node("Add", ["expand", "skip"], ["sum"]),
        conv(rng, constants, "sum", "reduce", 128, 32, (1, 1)),
        conv(rng, constants, "reduce", "y", 32, 8, (3, 3), pads=[1, 1, 1, 1]),
    ]
    feeds = [{"x": normal(rng, *shape)} for shape in [(1, 32, 1, 1), (2, 32, 3, 29), (5, 32, 21, 17)]]
    model = make_model(nodes, feeds[0], ["y"], constants, shapes={"x": ["n", 32, "h", "w"]})
    ranges = ["--min-shape", "x=1x32x1x1", "--opt-shape", "x=4x32x20x20", "--max-shape", "x=5x32x21x29"]
    kernels = check(gpu, model, feeds, "fp16", "hopper_gemm", *ranges)
    assert gpu.device == "cuda" or any("strips" in kernel["configuration"] for kernel in kernels)
    assert gpu.device == "cuda" or any("shared evenly" in kernel["configuration"] for kernel in kernels)


@pytest.mark.slow
def test_a_chain_does_not_store_what_only_it_reads(gpu: Ferrule, rng: np.random.Generator) -> None:
    feed = {"x": normal(rng, 3, 100, 48)}
    constants = {"up": normal(rng, 48, 192, scale=48**-0.5), "down": normal(rng, 192, 48, scale=192**-0.5)}
    nodes = [
        helper.make_node("MatMul", ["x", "up"], ["wide"]),
        helper.make_node("Gelu", ["wide"], ["active"]),
        helper.make_node("MatMul", ["active", "down"], ["y"]),
    ]
    model = make_model(nodes, feed, ["y"], constants)
    # On the stand-in, the cover with the fewest kernels is always timed fastest.
    kernels = check_fusion(gpu, model, [feed], "fp16", "hopper_chain", "--level", "1")
    assert all(len(kernel["writes"]) == 1 for kernel in kernels if kernel["tactic"] == "hopper_chain")


@pytest.mark.parametrize("read_again", [False, True])
def test_a_result_overwrites_only_a_dead_residual(gpu: Ferrule, rng: np.random.Generator, read_again: bool) -> None:
    constants: dict[str, Array] = {}
    feed = {"x": normal(rng, 2, 16, 9, 9)}
    nodes = [
        conv(rng, constants, "x", "stream", 16, 64, (1, 1)),
        conv(rng, constants, "stream", "narrow", 64, 16, (3, 3), pads=[1, 1, 1, 1]),
        conv(rng, constants, "narrow", "branch", 16, 64, (1, 1)),
        helper.make_node("Add", ["branch", "stream"], ["sum"]),
        conv(rng, constants, "sum", "last", 64, 64, (3, 3), pads=[1, 1, 1, 1]),
        helper.make_node("Mul", ["last", "stream" if read_again else "sum"], ["product"]),
        conv(rng, constants, "product", "y", 64, 8, (3, 3)),
    ]
    kernels = check(gpu, make_model(nodes, feed, ["y"], constants), [feed], "fp16", "hopper_gemm")
    in_place = {kernel["nodes"][0] for kernel in kernels if set(kernel["reads"]) & set(kernel["writes"])}
    # The last layer's windows read `sum`, so it can only ever take the place of `stream`.
    assert in_place == ({"last"} if read_again else {"branch"})
