"""Layers so small that a launch is most of their time: what shares their kernels, and what must not."""

import numpy as np
import pytest
from harness import Ferrule, make_model
from kernel_checks import normal
from test_kernels_fusions import Network

pytestmark = pytest.mark.kernels

Rng = np.random.Generator

UNFUSED = ["--disable-tactics", "hopper_chain,mma_chain,hopper_prologue"]


def maps(kernels: list[str]) -> int:
    return sum(kernel.startswith("generic_map") for kernel in kernels)


@pytest.mark.parametrize("tier", ["hopper", "portable"])
def test_refining_boxes_takes_no_kernel_but_the_products(gpu: Ferrule, rng: Rng, tier: str) -> None:
    """An epilogue takes the boxes' logits, writes the next boxes in two types, and adds the queries to their places."""
    n = Network(rng)
    one = np.array(1, np.float32)
    queries = n.linear("x", 16, 40)
    boxes = n.add("Sigmoid", n.linear(n.add("Relu", n.linear(queries, 40, 24)), 24, 4))
    places = n.linear(n.add("Relu", n.linear(boxes, 4, 24)), 24, 40)
    hidden = n.add("Relu", n.linear(n.add("Add", queries, places), 40, 40))
    clipped = n.add("Clip", boxes, np.array(0.01, np.float32), np.array(0.99, np.float32))
    logits = n.add("Log", n.add("Div", clipped, n.add("Sub", one, clipped)))
    refined = n.add("Sigmoid", n.add("Add", n.linear(hidden, 40, 4), logits))
    outputs = [boxes, refined, n.linear(refined, 4, 8), n.linear(places, 40, 8)]
    kernels = n.check(gpu, [{"x": normal(rng, 2, 35, 16)}], outputs, "fp16", "--tier", tier, *UNFUSED)
    assert maps(kernels) == 1, kernels  # which rounds the input


def test_maps_that_others_read_stay_out_of_an_epilogue(gpu: Ferrule, rng: Rng) -> None:
    n = Network(rng)
    shared = n.add("Tanh", "y")
    operand = n.add("Mul", n.add("Abs", shared), n.add("Neg", shared))
    outputs = [n.add("Cos", shared), n.add("Add", n.linear("x", 16, 12), operand), n.add("Softmax", "y")]
    feeds = [{"x": normal(rng, rows, 16), "y": normal(rng, rows, 12)} for rows in (67, 1)]
    ranges = ["--min-shape", "x=1x16,y=1x12", "--opt-shape", "x=67x16,y=67x12", "--max-shape", "x=99x16,y=99x12"]
    n.check(gpu, feeds, outputs, "fp16", *ranges, x=["n", 16], y=["n", 12])


def test_a_csp_block_of_repvgg_layers_has_one_kernel_for_each_depth(gpu: Ferrule, rng: Rng) -> None:
    n = Network(rng)
    x = n.silu(n.conv("x", 8, 24))
    y = n.silu(n.conv(x, 24, 104))
    for _ in range(2):
        y = n.silu(n.add("Add", n.conv(y, 104, 104, (3, 3)), n.conv(y, 104, 104)))
    y = n.conv(n.add("Add", y, n.silu(n.conv(x, 24, 104))), 104, 8)
    kernels = n.check(gpu, [{"x": normal(rng, 1, 8, 7, 5)}], [y], "fp16", *UNFUSED)
    assert sum("gemm" in kernel for kernel in kernels) == 5 and maps(kernels) == 1, kernels


def test_a_sibling_without_a_relu_keeps_its_sign_and_reports_overflow(gpu: Ferrule, rng: Rng) -> None:
    n = Network(rng)
    identity = np.eye(8, dtype=np.float32)
    a = n.add("MatMul", "x", identity)
    branches = [n.add("Relu", n.add("MatMul", a, identity)), n.add("MatMul", a, -100 * identity)]
    outputs = [n.add("MatMul", branch, 2 * identity) for branch in branches]
    x = np.arange(-20, 20, dtype=np.float32).reshape(5, 8)
    model = make_model(n.nodes, {"x": x}, outputs, n.constants)
    engine = gpu.build(model, "--precision", "fp16", "--guard", "off", *UNFUSED)
    assert sum("gemm" in kernel["tactic"] for kernel in gpu.report("inspect", engine)["kernels"]) == 4
    np.testing.assert_array_equal(gpu.run(engine, {"x": x}), [2 * np.maximum(x, 0), -200 * x])
    x[4, 7] = 1000
    assert "overflows FP16" in gpu("run", engine, *gpu.input_flags({"x": x}), status=1).stderr


@pytest.mark.parametrize(("length", "wanted", "rounds"), [(2049, 2, 1), (8400, 300, 1), (16384, 64, 1), (16385, 65, 2)])
def test_selection_breaks_ties_by_position(gpu: Ferrule, rng: Rng, length: int, wanted: int, rounds: int) -> None:
    """The rows have no ties, more of them than there is room for, and a few round the last place."""
    n = Network(rng)
    x = np.stack([normal(rng, length), np.full(length, -3), rng.integers(0, length // 9, length)]).astype(np.float32)
    n.add("TopK", "x", np.array([wanted]))
    n.nodes[0].output.append("places")
    engine = gpu.build(make_model(n.nodes, {"x": x}, ["places"], n.constants), "--guard", "off")
    assert [kernel["tactic"] for kernel in gpu.report("inspect", engine)["kernels"]] == ["generic_select"] * rounds
    np.testing.assert_array_equal(gpu.run(engine, {"x": x})[0], np.argsort(-x, kind="stable")[:, :wanted])


def test_idle_blocks_change_no_result(gpu: Ferrule, rng: Rng) -> None:
    """The layers' tiles cover most of the card, alone or in clusters, so every other one gets idle blocks."""
    n = Network(rng)
    y = n.conv("x", 8, 32)
    for taps in (3, 1, 3, 3):
        y = n.conv(n.add("Relu", y), 32, 32, (taps, taps))
    gpu.environment |= {"STANDIN_PROCESSORS": "9", "STANDIN_SLOWDOWN": "100"}
    feed = {"x": normal(rng, 1 if gpu.device == "standin" else 22, 8, 17, 15)}
    n.check(gpu, [feed], [y], "fp16", "--level", "1", *UNFUSED)
