"""The portable tier on awkward shapes. On a card the tuner also checks each candidate that it times."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
import pytest
from harness import Argument, Array, Feed, Ferrule, make_model, onnxruntime_outputs
from kernel_checks import check_engine, conv, normal, tactics_of
from onnx import helper

pytestmark = pytest.mark.kernels

# The precision, the stand-in's architecture, the input's shape, the filters, their taps, and the other attributes.
Case = tuple[str, int, tuple[int, ...], int, tuple[int, ...], dict[str, Any]]

DEPTHWISE: dict[str, Case] = {
    "three": ("fp16", 90, (2, 40, 9, 11), 40, (3, 3), {"group": 40, "pads": [1] * 4}),
    "five_strided": ("bf16", 80, (1, 21, 13, 10), 21, (5, 5), {"group": 21, "pads": [1, 2, 2, 1], "strides": [2, 2]}),
    "seven": ("fp16", 75, (3, 16, 7, 15), 16, (7, 7), {"group": 16, "pads": [3] * 4}),
    "dilated": (
        "fp32",
        90,
        (1, 6, 20, 23),
        6,
        (3, 2),
        {"group": 6, "pads": [5, 0, 4, 3], "dilations": [5, 3], "strides": [1, 2]},
    ),
    "multiplier": ("tf32", 90, (2, 5, 6, 6), 15, (3, 3), {"group": 5}),
    "eightfold": ("fp16", 90, (2, 2, 11), 16, (1,), {"group": 2, "pads": [3, 0]}),
    "doubled": ("fp16", 90, (1, 7, 6, 9), 14, (1, 3), {"group": 7, "strides": [3, 4]}),
    "groups_of_four": ("fp16", 86, (2, 20, 8, 8), 20, (3, 3), {"group": 5, "pads": [1] * 4}),
    "halved": ("fp32", 90, (1, 14, 5, 8), 7, (3, 3), {"group": 7, "pads": [1] * 4}),
    "long": ("fp16", 90, (2, 12, 70), 12, (31,), {"group": 12, "pads": [30, 0]}),
}

PLAIN: dict[str, Case] = {
    "pointwise": ("fp16", 80, (2, 64, 9, 7), 96, (1, 1), {}),
    "stem": ("fp16", 75, (1, 3, 23, 21), 20, (7, 7), {"pads": [3] * 4, "strides": [2, 2]}),
    "paired_pixels": ("fp16", 80, (2, 3, 23, 22), 20, (6, 6), {"pads": [2] * 4, "strides": [2, 2]}),
    "paired_voxels": ("bf16", 86, (1, 4, 3, 5, 30), 24, (2, 1, 4), {"pads": [0, 0, 2, 0, 0, 1], "strides": [1, 1, 2]}),
    "odd_channels": ("tf32", 86, (2, 21, 11, 6), 37, (3, 2), {"pads": [0, 1, 2, 0], "strides": [2, 1]}),
    "dilated": (
        "bf16",
        89,
        (1, 40, 17, 19),
        24,
        (3, 5),
        {"pads": [6, 0, 5, 3], "dilations": [6, 2], "strides": [1, 3]},
    ),
    "unpadded": ("fp32", 75, (2, 32, 8, 9), 70, (3, 3), {}),
    "one_dimension": ("fp32", 90, (2, 10, 150), 33, (5,), {"pads": [2, 1], "strides": [2]}),
    "three_dimensions": (
        "fp16",
        90,
        (1, 9, 4, 5, 6),
        12,
        (3, 1, 2),
        {"pads": [1, 0, 0, 1, 0, 1], "strides": [1, 2, 1]},
    ),
    "wide_groups": ("fp16", 90, (2, 48, 6, 5), 54, (3, 3), {"group": 2, "pads": [1] * 4}),
    "merged_groups": ("fp16", 120, (1, 48, 7, 7), 40, (3, 3), {"group": 8, "pads": [1] * 4, "strides": [2, 2]}),
    "pointwise_groups": ("fp32", 90, (1, 60, 5, 5), 90, (1, 1), {"group": 3}),
}

TRANSPOSED: dict[str, Case] = {
    "doubling": ("fp16", 90, (2, 32, 5, 6), 16, (2, 2), {"strides": [2, 2]}),
    "overlapping": (
        "fp16",
        75,
        (1, 20, 5, 7),
        9,
        (3, 4),
        {"strides": [2, 2], "pads": [1, 1, 1, 2], "output_padding": [1, 0]},
    ),
    "with_gaps": ("tf32", 90, (1, 6, 4, 5), 5, (2, 3), {"strides": [3, 4], "dilations": [1, 6], "pads": [0, 5, 0, 1]}),
    "dilated_groups": (
        "fp32",
        90,
        (2, 16, 30),
        36,
        (5,),
        {"strides": [3], "dilations": [2], "group": 2, "pads": [4, 0]},
    ),
    "unit_stride": ("bf16", 90, (1, 8, 3, 4, 3), 8, (3, 2, 2), {"group": 8}),
}


def check(
    gpu: Ferrule, arch: int, model: onnx.ModelProto, feeds: Sequence[Feed], precision: str, *flags: Argument
) -> set[str]:
    gpu.environment["STANDIN_ARCH"] = str(arch)
    return tactics_of(check_engine(gpu, model, feeds, precision, "--tier", "portable", *flags))


def gemm_tactic(precision: str) -> str:
    return "simt_gemm" if precision == "fp32" else "mma_gemm"


def check_convolution(
    gpu: Ferrule, rng: np.random.Generator, case: Case, *flags: Argument, transposed: bool = False
) -> set[str]:
    precision, arch, shape, filters, taps, attributes = case
    feed = {"x": normal(rng, *shape), "gate": normal(rng, shape[0], filters, *[1] * len(taps))}
    constants: dict[str, Array] = {}
    nodes = [
        conv(rng, constants, "x", "c", shape[1], filters, taps, transposed, **attributes),
        helper.make_node("LeakyRelu", ["c"], ["r"], alpha=0.5),
        helper.make_node("Add", ["r", "gate"], ["y"]),
    ]
    return check(gpu, arch, make_model(nodes, feed, ["y"], constants), [feed], precision, *flags)


@pytest.mark.parametrize("case", DEPTHWISE)
def test_depthwise_convolution(gpu: Ferrule, rng: np.random.Generator, case: str) -> None:
    assert "depthwise" in check_convolution(gpu, rng, DEPTHWISE[case])


@pytest.mark.parametrize("case", PLAIN)
def test_convolution(gpu: Ferrule, rng: np.random.Generator, case: str) -> None:
    assert gemm_tactic(PLAIN[case][0]) in check_convolution(gpu, rng, PLAIN[case], "--disable-tactics", "mma_stem")


# The precision, the architecture, the input's shape, the filters, their taps, their attributes, and those of a pool.
STEMS: dict[str, Any] = {
    "seven_and_pool": ("fp16", 75, (2, 3, 45, 70), 64, (7, 7), {"pads": [3] * 4, "strides": [2, 2]}, {"pads": [1] * 4}),
    "in_tf32": ("tf32", 80, (1, 3, 30, 31), 70, (5, 5), {"pads": [2] * 4, "strides": [2, 2]}, {"ceil_mode": 1}),
    "grey": ("bf16", 120, (3, 1, 14, 170), 6, (5, 5), {}, {"kernel_shape": [2, 2]}),
    "wide_stride": ("fp16", 86, (1, 4, 40, 50), 33, (7, 6), {"strides": [4, 3], "dilations": [1, 2]}, None),
}


@pytest.mark.parametrize("case", STEMS)
def test_stem(gpu: Ferrule, rng: np.random.Generator, case: str) -> None:
    precision, arch, shape, filters, taps, attributes, pool = STEMS[case]
    feed = {"x": normal(rng, *shape)}
    constants: dict[str, Array] = {}
    nodes = [
        conv(rng, constants, "x", "c", shape[1], filters, taps, **attributes),
        helper.make_node("Relu", ["c"], ["r"]),
    ]
    if pool is not None:
        nodes.append(helper.make_node("MaxPool", ["r"], ["y"], **{"kernel_shape": [3, 3], "strides": [2, 2], **pool}))
    assert check(gpu, arch, make_model(nodes, feed, nodes[-1].output, constants), [feed], precision) == {"mma_stem"}


@pytest.mark.parametrize(
    ("precision", "arch", "channels", "middle", "last", "shortcut"),
    [("fp16", 90, 64, 72, 32, True), ("fp16", 75, 24, 104, 20, False), ("tf32", 90, 20, 72, 33, False)],
)
def test_pointwise_layers_are_chained(
    gpu: Ferrule,
    rng: np.random.Generator,
    precision: str,
    arch: int,
    channels: int,
    middle: int,
    last: int,
    shortcut: bool,
) -> None:
    feed = {
        "x": normal(rng, 3, channels, 9, 7),
        "other": normal(rng, 3, *((64, 18, 13) if shortcut else (middle, 9, 7))),
    }
    constants: dict[str, Array] = {}
    nodes = [
        conv(rng, constants, "x", "wide", channels, middle, (1, 1)),
        conv(rng, constants, "other", "skip", 64, middle, (1, 1), strides=[2, 2])
        if shortcut
        else helper.make_node("Identity", ["other"], ["skip"]),
        helper.make_node("Add", ["wide", "skip"], ["sum"]),
        helper.make_node("Relu", ["sum"], ["r"]),
        conv(rng, constants, "r", "y", middle, last, (1, 1)),
    ]
    tactics = check(gpu, arch, make_model(nodes, feed, ["y"], constants), [feed], precision)
    assert gpu.device == "cuda" or "mma_chain" in tactics  # On a card, the tuner may find the two layers faster.


@pytest.mark.parametrize("precision", ["fp16", "fp32"])
def test_a_long_k_is_split_among_blocks_while_rows_are_few(
    gpu: Ferrule, rng: np.random.Generator, precision: str
) -> None:
    constants = {"w": normal(rng, 4200, 24, scale=4200**-0.5), "b": normal(rng, 24)}
    nodes = [helper.make_node("Gemm", ["x", "w", "b"], ["y"])]
    feeds = [{"x": normal(rng, rows, 4200)} for rows in (20, 33, 20, 100)]
    model = make_model(nodes, feeds[0], ["y"], constants, shapes={"x": ["n", 4200]})
    ranges = ["--min-shape", "x=20x4200", "--opt-shape", "x=20x4200", "--max-shape", "x=100x4200"]
    report = check_engine(gpu, model, feeds, precision, "--tier", "portable", *ranges)
    assert gpu.device == "cuda" or any("K split" in kernel["configuration"] for kernel in report["kernels"])


@pytest.mark.parametrize("case", TRANSPOSED)
def test_transposed_convolution(gpu: Ferrule, rng: np.random.Generator, case: str) -> None:
    assert gemm_tactic(TRANSPOSED[case][0]) in check_convolution(gpu, rng, TRANSPOSED[case], transposed=True)


@pytest.mark.parametrize("precision", ["fp16", "fp32"])
def test_convolutions_over_a_range_of_shapes(gpu: Ferrule, rng: np.random.Generator, precision: str) -> None:
    constants: dict[str, Array] = {}
    nodes = [
        conv(rng, constants, "x", "a", 12, 16, (3, 3), auto_pad="SAME_UPPER", strides=[2, 2]),
        conv(rng, constants, "a", "b", 16, 16, (3, 3), group=16, pads=[1] * 4),
        helper.make_node("Add", ["a", "b"], ["c"]),
        conv(rng, constants, "c", "y", 16, 5, (3, 3), transposed=True, strides=[2, 2]),
    ]
    feeds = [{"x": normal(rng, *shape)} for shape in [(1, 12, 3, 4), (2, 12, 12, 13), (3, 12, 21, 16)]]
    model = make_model(nodes, feeds[0], ["y"], constants, shapes={"x": ["n", 12, "h", "w"]})
    ranges = ["--min-shape", "x=1x12x3x3", "--opt-shape", "x=2x12x12x12", "--max-shape", "x=3x12x21x21"]
    assert {"depthwise", gemm_tactic(precision)} <= check(gpu, 90, model, feeds, precision, *ranges)


@pytest.mark.parametrize(
    ("precision", "arch", "rows", "depth", "columns"),
    [
        ("fp16", 75, (3, 70), 100, 200),
        ("fp16", 80, (1,), 520, 10),
        ("tf32", 90, (130,), 7, 3),
        ("fp32", 86, (2, 33), 70, 65),
    ],
)
def test_matmul_with_weights(
    gpu: Ferrule, rng: np.random.Generator, precision: str, arch: int, rows: tuple[int, ...], depth: int, columns: int
) -> None:
    feed = {"x": normal(rng, *rows, depth), "skip": normal(rng, *rows, columns)}
    constants = {"w": normal(rng, depth, columns, scale=depth**-0.5), "b": normal(rng, columns)}
    nodes = [
        helper.make_node("MatMul", ["x", "w"], ["p"]),
        helper.make_node("Add", ["b", "p"], ["q"]),
        helper.make_node("Gelu", ["q"], ["g"]),
        helper.make_node("Add", ["g", "skip"], ["y"]),
    ]
    assert gemm_tactic(precision) in check(gpu, arch, make_model(nodes, feed, ["y", "g"], constants), [feed], precision)


@pytest.mark.parametrize("swapped", [False, True])
@pytest.mark.parametrize(("precision", "arch"), [("fp16", 75), ("bf16", 90), ("tf32", 80), ("fp32", 90)])
def test_matmul_of_two_inputs_of_any_size(
    gpu: Ferrule, rng: np.random.Generator, precision: str, arch: int, swapped: bool
) -> None:
    def shapes(m: Any, k: Any, n: Any) -> dict[str, list[Any]]:
        return {"a": [2, 3, m, k], "b": [3, n, k] if swapped else [3, k, n]}

    feeds = [
        {name: normal(rng, *shape) for name, shape in shapes(*sizes).items()}
        for sizes in [(1, 1, 1), (33, 64, 32), (70, 77, 45)]
    ]
    nodes = [
        helper.make_node("Transpose", ["b"], ["t"], perm=[0, 2, 1] if swapped else [0, 1, 2]),
        helper.make_node("MatMul", ["a", "t"], ["y"]),
    ]
    model = make_model(nodes, feeds[0], ["y"], shapes=shapes("m", "k", "n"))
    ranges = [
        word
        for flag, feed in zip(["--min-shape", "--opt-shape", "--max-shape"], feeds, strict=True)
        for name, value in feed.items()
        for word in [flag, f"{name}={'x'.join(map(str, value.shape))}"]
    ]
    assert gemm_tactic(precision) in check(gpu, arch, model, feeds, precision, *ranges)


@pytest.mark.parametrize(
    "case",
    [
        ("fp16", 90, (1, 24, 9, 10), 24, (3, 3), {"group": 24, "pads": [1] * 4, "strides": [1, 2]}),
        ("fp16", 90, (1, 20, 13, 11), 140, (2, 3), {"pads": [1] * 4}),
        ("fp16", 75, (1, 20, 13, 11), 140, (2, 3), {"pads": [1] * 4}),
        ("fp32", 90, (1, 10, 13, 11), 70, (2, 3), {"pads": [1] * 4}),
    ],
    ids=["depthwise", "mma", "mma_through_registers", "exact"],
)
@pytest.mark.slow
def test_every_configuration_agrees_with_the_generic_kernels(
    gpu: Ferrule, rng: np.random.Generator, case: Case
) -> None:
    gpu.environment["STANDIN_SKIP_REPLAYS"] = "1"
    # The stand-in compiles slowly, and the last two cases have tilings of the second.
    level = "5" if gpu.device == "cuda" or case[:2] == ("fp16", 90) else "4"
    assert check_convolution(gpu, rng, case, "--level", level, "--guard", "off") & {
        "depthwise",
        "mma_gemm",
        "simt_gemm",
    }


# The precision, the architecture, the queries, the keys, their depth, the values' width, and the mask's shape.
ATTENTIONS: dict[str, tuple[str, int, int, int, int, int, tuple[int, ...] | None]] = {
    "plain": ("fp16", 80, 70, 197, 64, 64, None),
    "padding_mask": ("fp16", 75, 100, 150, 20, 12, (2, 1, 1, 150)),
    "full_mask": ("bf16", 86, 33, 41, 80, 40, (1, 2, 33, 41)),
    "tf32": ("tf32", 90, 50, 90, 33, 70, (2, 1, 1, 90)),
    "one_query": ("fp16", 75, 1, 37, 256, 256, None),
}


def check_attention(gpu: Ferrule, rng: np.random.Generator, case: str, *flags: Argument) -> set[str]:
    precision, arch, queries, keys, depth, width, mask_shape = ATTENTIONS[case]
    feed = {
        "q": normal(rng, 2, 2, queries, depth),
        "k": normal(rng, 2, keys, 2, depth),
        "v": normal(rng, 2, 2, keys, width),
    }
    if mask_shape:
        feed["m"] = np.where(rng.random(mask_shape) < 0.3, np.finfo(np.float32).min, normal(rng, *mask_shape))
    nodes = [
        helper.make_node("Transpose", ["k"], ["t"], perm=[0, 2, 3, 1]),
        helper.make_node("MatMul", ["q", "t"], ["p"]),
        helper.make_node("Mul", ["p", "scale"], ["s"]),
        helper.make_node("Add", ["s", "m"], ["masked"])
        if mask_shape
        else helper.make_node("Identity", ["s"], ["masked"]),
        helper.make_node("Softmax", ["masked"], ["w"]),
        helper.make_node("MatMul", ["w", "v"], ["y"]),
    ]
    model = make_model(nodes, feed, ["y"], {"scale": np.array(depth**-0.5, np.float32)})
    return check(gpu, arch, model, [feed], precision, *flags)


@pytest.mark.parametrize("case", ATTENTIONS)
def test_attention(gpu: Ferrule, rng: np.random.Generator, case: str) -> None:
    assert "mma_attention" in check_attention(gpu, rng, case)


@pytest.mark.slow
def test_every_blocking_of_attention_agrees_with_the_generic_kernels(gpu: Ferrule, rng: np.random.Generator) -> None:
    gpu.environment["STANDIN_SKIP_REPLAYS"] = "1"
    assert "mma_attention" in check_attention(gpu, rng, "full_mask", "--level", "5", "--guard", "off")


@pytest.mark.parametrize("precision", ["fp16", "tf32"])
def test_causal_attention_with_shared_keys(gpu: Ferrule, rng: np.random.Generator, precision: str) -> None:
    feed = {"q": normal(rng, 1, 4, 150, 32), "k": normal(rng, 1, 2, 150, 32), "v": normal(rng, 1, 2, 150, 32)}
    model = make_model([helper.make_node("Attention", ["q", "k", "v"], ["y"], is_causal=1)], feed, ["y"], opset=23)
    assert "mma_attention" in check(gpu, 89, model, [feed], precision)


def test_a_broadcast_factor_is_not_copied_for_each_matrix(gpu: Ferrule, rng: np.random.Generator) -> None:
    feed = {"x": normal(rng, 5, 24, 16)}
    model = make_model([helper.make_node("MatMul", ["w", "x"], ["y"])], feed, ["y"], {"w": normal(rng, 20, 24)})
    assert check(gpu, 90, model, [feed], "fp32") == {"simt_gemm"}


@pytest.mark.parametrize(("precision", "arch", "taps"), [("fp16", 80, 1), ("fp16", 75, 3), ("fp32", 90, 3)])
def test_a_shortcut_joins_its_sum(gpu: Ferrule, rng: np.random.Generator, precision: str, arch: int, taps: int) -> None:
    feed = {"x": normal(rng, 2, 128, 5, 4), "earlier": normal(rng, 2, 64, 9, 8)}
    constants: dict[str, Array] = {}
    nodes = [
        conv(rng, constants, "x", "main", 128, 40, (taps, taps), pads=[taps // 2] * 4),
        conv(rng, constants, "earlier", "shortcut", 64, 40, (1, 1), strides=[2, 2]),
        helper.make_node("Add", ["main", "shortcut"], ["y"]),
    ]
    gpu.environment["STANDIN_ARCH"] = str(arch)
    report = check_engine(gpu, make_model(nodes, feed, ["y"], constants), [feed], precision, "--tier", "portable")
    assert any({"main", "shortcut"} <= set(kernel["nodes"]) for kernel in report["kernels"])


@pytest.mark.parametrize(("kind", "arch", "groups"), [(np.int8, 75, 1), (np.uint8, 86, 1)])
def test_quantised_convolution_multiplies_bytes(
    gpu: Ferrule, rng: np.random.Generator, kind: type[np.integer[Any]], arch: int, groups: int
) -> None:
    """Scales are powers of two, so that every sum is exact."""
    feed = {"x": rng.integers(np.iinfo(kind).min, np.iinfo(kind).max, (2, 38, 7, 6), kind, endpoint=True)}
    constants: dict[str, Array] = {
        "w": rng.integers(-128, 128, (38, 38 // groups, 3, 3), np.int8),
        "scale": np.array(2**-6, np.float32),
    }
    nodes = [
        helper.make_node("DequantizeLinear", ["x", "scale"], ["a"]),
        helper.make_node("DequantizeLinear", ["w", "scale"], ["b"]),
        helper.make_node("Conv", ["a", "b"], ["y"], pads=[1] * 4, group=groups),
    ]
    gpu.environment["STANDIN_ARCH"] = str(arch)
    model = make_model(nodes, feed, ["y"], constants)
    engine = gpu.build(model, "--precision", "tf32", "--tier", "portable")
    np.testing.assert_array_equal(gpu.run(engine, feed)[0], onnxruntime_outputs(model, feed)[0])
    report = gpu.report("inspect", engine)
    (product,) = (kernel for kernel in report["kernels"] if kernel["tactic"] in ("depthwise", "mma_gemm"))
    assert product["inputs"][0].startswith(np.dtype(kind).name)
