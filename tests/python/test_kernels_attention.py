"""The attention kernels of every tier, on awkward shapes and each kind of mask."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pytest
from attention_models import attention_feed, attention_model
from harness import Argument, Ferrule, make_model
from kernel_checks import check_engine, normal, tactics_of
from onnx import helper

pytestmark = pytest.mark.kernels

# The tactic, the stand-in's architecture, and the precision.
Kind = tuple[str, int, str]
HOPPER: Kind = ("hopper_attention", 90, "fp16")
AMPERE: Kind = ("mma_attention", 86, "fp16")
TF32: Kind = ("mma_attention", 86, "tf32")
EXACT: Kind = ("simt_attention", 75, "fp32")
TIERS = {"hopper_attention": "hopper", "mma_attention": "portable", "simt_attention": "generic"}


def attention_kernels(gpu: Ferrule, kind: Kind, model: Any, feeds: Sequence[Any], *flags: Argument) -> Any:
    """Checks an engine whose attention must be the tactic's, and returns what `inspect` says of it."""
    tactic, arch, precision = kind
    gpu.environment["STANDIN_ARCH"] = str(arch)
    report = check_engine(gpu, model, feeds, precision, "--tier", TIERS[tactic], *flags)
    if tactic == "hopper_attention" and report["arch"] != "sm_90":
        pytest.skip("not a Hopper card")
    assert {name for name in tactics_of(report) if "attention" in name} == {tactic}
    return report


def stored_shapes(report: Any) -> str:
    return " ".join(output for kernel in report["kernels"] for output in kernel["outputs"])


# The kind, the heads, the queries, the keys, their depth, the values' width, and the masks.
Case = tuple[Kind, int, int, int, int, int, list[str]]

QUICK: dict[str, Case] = {
    "short": (HOPPER, 2, 70, 90, 20, 12, ["mild_fill", "gathered", "rows_and_columns"]),
    "long": (HOPPER, 1, 530, 530, 40, 40, ["window", "documents"]),
    "wide": (HOPPER, 1, 70, 101, 512, 512, ["causal"]),
    "portable_wide": (TF32, 1, 33, 70, 300, 268, ["padding"]),
    "exact": (EXACT, 2, 37, 75, 13, 21, ["relative"]),
}
THOROUGH: dict[str, Case] = {
    "short_masks": (HOPPER, 2, 330, 101, 64, 64, ["none", "replaced", "relative", "capped", "given"]),
    "long_masks": (HOPPER, 2, 200, 1024, 72, 80, ["mild_documents", "gathered", "rows_and_columns"]),
    "long_causal": (("hopper_attention", 90, "bf16"), 3, 600, 600, 160, 8, ["causal", "capped"]),
    "portable_long": (AMPERE, 1, 530, 530, 8, 8, ["window", "documents", "mild_documents"]),
    "tf32_long": (TF32, 1, 530, 530, 12, 20, ["documents"]),
    "turing_wide": (("mma_attention", 75, "fp16"), 1, 20, 50, 515, 300, ["replaced"]),
    "exact_wide": (EXACT, 1, 20, 50, 1000, 520, ["causal"]),
}


def check_case(gpu: Ferrule, rng: np.random.Generator, case: Case, *flags: Argument) -> None:
    kind, heads, queries, keys, depth, width, masks = case
    feed = attention_feed(rng, masks, heads, queries, keys, depth, width)
    report = attention_kernels(gpu, kind, attention_model(rng, feed), [feed], *flags)
    assert sum(kernel["tactic"] == kind[0] for kernel in report["kernels"]) == len(masks)
    assert f"{queries}, {keys}]" not in stored_shapes(report), "neither scores nor masks reach memory"


@pytest.mark.parametrize("case", [*QUICK, *(pytest.param(name, marks=pytest.mark.slow) for name in THOROUGH)])
def test_masks_are_computed_in_the_kernel(gpu: Ferrule, rng: np.random.Generator, case: str) -> None:
    check_case(gpu, rng, (QUICK | THOROUGH)[case])


def test_only_padding_gets_a_table_of_blocks_at_a_few_hundred_keys(gpu: Ferrule, rng: np.random.Generator) -> None:
    feed = attention_feed(rng, ["padding", "documents"], 1, 70, 300, 16, 16)
    report = attention_kernels(gpu, HOPPER, attention_model(rng, feed), [feed])
    reads = [" ".join(kernel["inputs"]) for kernel in report["kernels"] if kernel["tactic"] == "hopper_attention"]
    assert ["uint8" in inputs for inputs in reads] == [True, False]


@pytest.mark.parametrize("kind", [TF32, pytest.param(AMPERE, marks=pytest.mark.slow)], ids=lambda kind: kind[2])
def test_teams_share_the_keys_of_few_queries(gpu: Ferrule, rng: np.random.Generator, kind: Kind) -> None:
    feed = attention_feed(rng, ["padding", "causal"], 1, 20, 200, 12, 20)
    report = attention_kernels(gpu, kind, attention_model(rng, feed), [feed], "--level", 0)
    assert all("teams" in kernel["configuration"] for kernel in report["kernels"] if kernel["tactic"] == kind[0])


@pytest.mark.parametrize(
    "kind", [HOPPER, *(pytest.param(kind, marks=pytest.mark.slow) for kind in (TF32, EXACT))], ids=lambda kind: kind[0]
)
def test_a_replaced_score_hides_nan_and_infinity(gpu: Ferrule, rng: np.random.Generator, kind: Kind) -> None:
    feed = attention_feed(rng, ["replaced"], 2, 20, 40, 8, 8)
    model = attention_model(rng, feed)
    feed["k"][1, -1], feed["k"][1, -2] = np.nan, np.inf  # padding
    feed["k"][0, 3, 1] = np.nan  # one head of real keys
    feed["q_replaced"][1, 0, 5] = np.nan
    attention_kernels(gpu, kind, model, [feed])


@pytest.mark.slow
@pytest.mark.parametrize("kind", [HOPPER, AMPERE], ids=lambda kind: kind[0])
def test_one_engine_serves_a_range_of_lengths(gpu: Ferrule, rng: np.random.Generator, kind: Kind) -> None:
    """The scores are whole numbers that rise by thousands from block to block, or are all far below zero."""

    def feed(queries: int, keys: int, sign: int) -> dict[str, Any]:
        q, k = (rng.integers(-2, 3, (2, heads, n, 16)).astype(np.float32) for heads, n in ((4, queries), (2, keys)))
        q[..., 0], k[..., 0] = 16, sign * (np.arange(keys) // 50 + 1) * 64
        mask = np.arange(keys) < np.reshape([keys, keys // 2 + 1], (2, 1, 1, 1))
        return {"q": q, "k": k, "v": normal(rng, 2, 2, keys, 16), "mask": mask}

    feeds = [feed(150, 700, 1), feed(1, 1, 1), feed(65, 129, -1)]
    nodes = [
        helper.make_node("Transpose", ["q"], ["rows"], perm=[2, 0, 1, 3]),
        helper.make_node("Shape", ["rows"], ["length"], end=1),
        helper.make_node("Concat", ["length", "one"], ["column"], axis=0),
        helper.make_node("Expand", ["mask", "column"], ["m"]),
        helper.make_node("Attention", ["q", "k", "v", "m"], ["y"], scale=0.25),
    ]
    shapes: Any = {"q": [2, 4, "l", 16], "k": [2, 2, "s", 16], "v": [2, 2, "s", 16], "mask": [2, 1, 1, "s"]}
    model = make_model(nodes, feeds[0], ["y"], {"one": np.array([1])}, opset=23, shapes=shapes)
    points = {"min": (1, 1), "opt": (512, 2048), "max": (4096, 1 << 20)}
    flags = [f"--{point}-shape=q=2x4x{n}x16,k=2x2x{s}x16" for point, (n, s) in points.items()]
    attention_kernels(gpu, kind, model, feeds, *flags)


@pytest.mark.parametrize(
    ("depth", "precision"), [(24, "fp16"), pytest.param(136, "bf16", marks=pytest.mark.slow)], ids=["narrow", "wide"]
)
def test_blocks_share_the_keys_of_a_last_wave(
    gpu: Ferrule, rng: np.random.Generator, depth: int, precision: str
) -> None:
    """Some scores leap above those before them: a little, past float16's range as weights, or past float32's."""

    def feed(queries: int, keys: int) -> dict[str, Any]:
        q, k = (rng.integers(-1, 2, (1, 1, n, depth)).astype(np.float32) for n in (queries, keys))
        q[..., 0] = np.arange(queries) // 20 % 3 - 1
        k[0, 0, np.array([2, 3, 5, 6, 9]) * keys // 10, 0] = 24, -64, 72, 1024, -8192
        return {"q": q, "k": k, "v": normal(rng, 1, 1, keys, depth)}

    feeds = [feed(270, 9001), feed(1, 1), feed(1100, 700)]
    shapes: Any = {"q": [1, 1, "l", depth], "k": [1, 1, "s", depth], "v": [1, 1, "s", depth]}
    nodes = [helper.make_node("Attention", ["q", "k", "v"], ["y"], scale=0.25)]
    model = make_model(nodes, feeds[0], ["y"], opset=23, shapes=shapes)
    points = {"min": (1, 1), "opt": (270, 90001), "max": (4096, 1 << 20)}
    flags = [f"--{point}-shape=q=1x1x{n}x{depth},k=1x1x{s}x{depth}" for point, (n, s) in points.items()]
    report = attention_kernels(
        gpu, ("hopper_attention", 90, precision), model, feeds, "--level=0", "--guard=off", *flags
    )
    assert any("last wave split" in kernel["configuration"] for kernel in report["kernels"])


def test_projections_do_not_outlive_the_values_that_are_outputs(gpu: Ferrule, rng: np.random.Generator) -> None:
    layers, most_rows, feed = 6, 1 << 17, {"x0": normal(rng, 5, 32)}
    nodes = []
    for i in range(layers):
        nodes.append(helper.make_node("MatMul", [f"x{i}", "w"], [f"p{i}"]))
        nodes.append(helper.make_node("Split", [f"p{i}"], [f"x{i + 1}", f"k{i}", f"v{i}"], axis=1, num_outputs=3))
    constants = {"w": normal(rng, 32, 96, scale=32**-0.5)}
    model = make_model(nodes, feed, [f"v{i}" for i in range(layers)], constants, shapes={"x0": ["rows", 32]})
    flags = ["--min-shape=x0=1x32", "--opt-shape=x0=8x32", f"--max-shape=x0={most_rows}x32"]
    assert check_engine(gpu, model, [feed], "fp16", *flags)["activation_bytes"] < 4 * most_rows * 96 * 2
