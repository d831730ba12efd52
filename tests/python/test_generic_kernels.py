"""Generic kernels: what fuses, where values are placed, and the shapes that take each kernel's rarer paths."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
import pytest
from harness import Array, Feed, Ferrule, make_model
from onnx import TensorProto, helper, numpy_helper
from onnx.helper import make_node as node

pytestmark = pytest.mark.kernels

Rng = np.random.Generator


def normal(rng: Rng, *shape: int) -> Array:
    return rng.standard_normal(shape, dtype=np.float32)


def ints(*values: int) -> Array:
    return np.array(values, dtype=np.int64)


def checked_kernels(gpu: Ferrule, model: onnx.ModelProto, feed: Feed, precision: str = "fp32") -> list[dict[str, Any]]:
    """The engine's kernels, once it has been seen to agree with ONNX Runtime."""
    flags = ["--precision", precision]
    tolerance = 1e-4 if precision == "fp32" else 2e-2
    gpu.compare(model, feed, flags=flags, rtol=max(tolerance, 1e-3), atol=tolerance)
    return list(gpu.report("inspect", gpu.build(model, *flags, "--guard", "off"))["kernels"])


def generic(kernels: Sequence[dict[str, Any]]) -> list[str]:
    return [kernel["tactic"].removeprefix("generic_") for kernel in kernels if kernel["tactic"].startswith("generic_")]


def filters(rng: Rng, count: int, channels: int) -> Array:
    return normal(rng, count, channels, 1, 1) / np.float32(channels**0.5)


def test_maps_views_and_gathers_are_one_kernel(gpu: Ferrule, rng: Rng) -> None:
    feed = {"x": normal(rng, 9, 20), "rows": ints(3, -1, 0, 3, 8), "more": normal(rng, 5, 7)}
    nodes = [
        node("Gather", ["x", "rows"], ["a"]),
        node("Pad", ["a", "pads"], ["b"]),
        node("Slice", ["b", "start", "end", "axis", "step"], ["c"]),
        node("Concat", ["c", "more"], ["d"], axis=1),
        node("Tanh", ["d"], ["y"]),
        node("Mul", ["y", "d"], ["z"]),
    ]
    constants = {"pads": ints(0, 2, 0, 3), "start": ints(-1), "end": ints(-99), "axis": ints(1), "step": ints(-2)}
    assert generic(checked_kernels(gpu, make_model(nodes, feed, ["y", "z"], constants), feed)) == ["map"]


@pytest.mark.parametrize(("width", "held"), [(768, True), (37, True), (40000, False)])
def test_residual_and_layer_norm_are_one_kernel(gpu: Ferrule, rng: Rng, width: int, held: bool) -> None:
    feed = {"x": normal(rng, 3, width), "skip": normal(rng, 3, width)}
    nodes = [node("Add", ["x", "skip"], ["sum"]), node("LayerNormalization", ["sum", "scale", "bias"], ["y"])]
    model = make_model(nodes, feed, ["y", "sum"], {"scale": normal(rng, width), "bias": normal(rng, width)})
    [kernel] = checked_kernels(gpu, model, feed)
    assert ("in registers" in kernel["configuration"]) == held


@pytest.mark.parametrize(("axis", "walk"), [(2, "rows"), (1, "columns"), (0, "columns")])
def test_softmax_is_one_kernel_along_any_axis(gpu: Ferrule, rng: Rng, axis: int, walk: str) -> None:
    feed = {"x": normal(rng, 5, 21, 36)}
    [kernel] = checked_kernels(gpu, make_model([node("Softmax", ["x"], ["y"], axis=axis)], feed, ["y"]), feed)
    assert kernel["configuration"].startswith(walk)


def test_a_reduction_is_not_fused_with_a_reader_of_other_rows(gpu: Ferrule, rng: Rng) -> None:
    feed = {"x": normal(rng, 16, 16)}
    nodes = [node("ReduceMax", ["x", "axis"], ["most"], keepdims=0), node("Sub", ["x", "most"], ["y"])]
    assert generic(checked_kernels(gpu, make_model(nodes, feed, ["y"], {"axis": ints(1)}), feed)) == ["reduce", "map"]


@pytest.mark.parametrize(("shape", "axis"), [((2, 300000), 1), ((70001, 12), 0)])
@pytest.mark.parametrize("operator", ["ReduceSum", "ArgMax"])
def test_few_long_rows_are_split(gpu: Ferrule, rng: Rng, shape: tuple[int, int], axis: int, operator: str) -> None:
    feed = {"x": rng.integers(-9, 9, shape).astype(np.float32)}
    if operator == "ArgMax":
        model = make_model([node("ArgMax", ["x"], ["y"], axis=axis, select_last_index=1)], feed, ["y"])
    else:
        model = make_model([node("ReduceSum", ["x", "axis"], ["y"])], feed, ["y"], {"axis": ints(axis)})
    assert generic(checked_kernels(gpu, model, feed)) == ["reduce_parts", "reduce"]


@pytest.mark.parametrize(
    ("shape", "order", "dtype"),
    [
        ((192, 256), (1, 0), np.float32),
        ((2, 3, 37, 41), (0, 2, 3, 1), np.uint8),
        ((2, 20, 18, 72), (0, 3, 1, 2), np.float16),
        ((67, 5, 70), (2, 1, 0), np.int64),
    ],
)
def test_transposes_are_tiled(gpu: Ferrule, rng: Rng, shape: Sequence[int], order: Sequence[int], dtype: type) -> None:
    feed: Feed = {"x": rng.integers(0, 200, shape).astype(dtype)}
    model = make_model([node("Transpose", ["x"], ["y"], perm=order)], feed, ["y"])
    assert generic(checked_kernels(gpu, model, feed)) == ["transpose"]


def test_channels_last_flows_between_convolutions(gpu: Ferrule, rng: Rng) -> None:
    feed = {"x": normal(rng, 2, 16, 12, 12)}
    nodes = [
        node("Conv", ["x", "w1"], ["a"]),
        node("GroupNormalization", ["a", "scale", "bias"], ["b"], num_groups=4),
        node("MaxPool", ["b"], ["c"], kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1]),
        node("Pad", ["c", "pads"], ["d"], mode="reflect"),
        node("Conv", ["d", "w2"], ["e"]),
        node("GlobalAveragePool", ["e"], ["y"]),
    ]
    constants = {"w1": filters(rng, 32, 16), "w2": filters(rng, 16, 32), "pads": ints(0, 0, 1, 1, 0, 0, 1, 1)}
    constants |= {"scale": normal(rng, 32), "bias": normal(rng, 32)}
    kernels = checked_kernels(gpu, make_model(nodes, feed, ["y"], constants), feed, "fp16")
    assert generic(kernels)[0] == "transpose"
    assert "transpose" not in generic(kernels)[1:]
    assert all(output.endswith("NHWC") for kernel in kernels[:-1] for output in kernel["outputs"])


def test_growing_concatenations_copy_nothing(gpu: Ferrule, rng: Rng) -> None:
    feed = {"x": normal(rng, 1, 16, 8, 8)}
    nodes = [
        node("Conv", ["x", "w0"], ["a"]),
        node("Conv", ["a", "w1"], ["b"]),
        node("Concat", ["a", "b"], ["ab"], axis=1),
        node("Conv", ["ab", "w2"], ["c"]),
        node("Concat", ["a", "b", "c"], ["abc"], axis=1),
        node("Conv", ["abc", "w3"], ["y"]),
    ]
    constants = {f"w{i}": filters(rng, 16, channels) for i, channels in enumerate([16, 16, 32, 48])}
    assert generic(checked_kernels(gpu, make_model(nodes, feed, ["y"], constants), feed, "fp16")) == ["transpose"]


def test_heads_are_split_and_joined_without_copies(gpu: Ferrule, rng: Rng) -> None:
    feed = {"x": normal(rng, 2, 16, 64)}
    nodes = [node("MatMul", ["x", "w1"], ["all"]), node("Split", ["all"], ["q", "k", "v"], axis=2, num_outputs=3)]
    for name, order in (("q", [0, 2, 1, 3]), ("k", [0, 2, 3, 1]), ("v", [0, 2, 1, 3])):
        nodes += [
            node("Reshape", [name, "heads"], [name + "1"]),
            node("Transpose", [name + "1"], [name + "2"], perm=order),
        ]
    nodes += [
        node("MatMul", ["q2", "k2"], ["scores"]),
        node("Softmax", ["scores"], ["weights"]),
        node("MatMul", ["weights", "v2"], ["mixed"]),
        node("Transpose", ["mixed"], ["turned"], perm=[0, 2, 1, 3]),
        node("Reshape", ["turned", "flat"], ["joined"]),
        node("MatMul", ["joined", "w2"], ["y"]),
    ]
    constants = {"w1": normal(rng, 64, 384) / 24, "w2": normal(rng, 128, 16) / 12}
    constants |= {"heads": ints(2, 16, 2, 64), "flat": ints(2, 16, 128)}
    kernels = checked_kernels(gpu, make_model(nodes, feed, ["y"], constants), feed, "fp16")
    assert not any(kernel["tactic"] in ("generic_map", "generic_transpose") for kernel in kernels[1:])


def test_one_engine_serves_every_length(gpu: Ferrule, rng: Rng) -> None:
    """Lengths that leave a tail, that are empty, and that need one, two and three passes of sorting."""
    feeds = [{"x": rng.integers(-50, 50, (2, n)).astype(np.float32)} for n in (1, 7, 2048, 2049, 17001)]
    nodes = [
        node("Shape", ["x"], ["count"], start=1),
        node("TopK", ["x", "count"], ["sorted", "order"]),
        node("CumSum", ["x", "axis"], ["running"], reverse=1),
        node("Greater", ["x", "limit"], ["large"]),
        node("NonZero", ["large"], ["places"]),
    ]
    constants = {"axis": np.array(1), "limit": np.array(40, np.float32)}
    model = make_model(nodes, feeds[0], ["sorted", "order", "running", "places"], constants, shapes={"x": [2, "n"]})
    gpu.compare(model, *feeds, flags=["--min-shape", "x=2x1", "--opt-shape", "x=2x17001", "--max-shape", "x=2x17001"])


def test_indices_are_wide_when_the_range_needs_it(gpu: Ferrule, rng: Rng) -> None:
    feeds = [{"x": normal(rng, n, 130)} for n in (0, 3, 65)]
    nodes = [node("Softmax", ["x"], ["a"]), node("Transpose", ["x"], ["b"]), node("Exp", ["x"], ["c"])]
    model = make_model(nodes, feeds[0], ["a", "b", "c"], shapes={"x": ["n", 130]})
    shapes = ["--min-shape", "x=0x130", "--opt-shape", "x=65x130", "--max-shape", "x=40000000x130"]
    gpu.compare(model, *feeds, flags=[*shapes, "--guard", "off"])


@pytest.mark.parametrize(("count", "method"), [(40, "searched"), (3000, "sorted")])
def test_scatter_adds_duplicates_in_index_order(gpu: Ferrule, rng: Rng, count: int, method: str) -> None:
    # The magnitudes differ so much that any other order would round differently.
    updates = normal(rng, count, 6) * np.float32(10) ** rng.integers(0, 8, (count, 6)).astype(np.float32)
    feed = {"x": normal(rng, 11, 6), "rows": rng.integers(-11, 11, (count, 1)), "updates": updates}
    model = make_model([node("ScatterND", ["x", "rows", "updates"], ["y"], reduction="add")], feed, ["y"])
    expected = feed["x"].copy()
    for row, update in zip(feed["rows"][:, 0], updates, strict=True):
        expected[row] += update
    engine = gpu.build(model, "--guard", "off")
    np.testing.assert_array_equal(gpu.run(engine, feed)[0], expected)
    assert gpu.report("inspect", engine)["kernels"][-1]["configuration"] == method


def test_topk_of_keys_that_take_long_to_compute(gpu: Ferrule, rng: Rng) -> None:
    """As in a detector, the keys are gathered from several transposed tensors. Their reading is then not unrolled."""
    feed = {f"x{i}": normal(rng, 3, 5 + i, 200) for i in range(8)}
    nodes = [node("Add", [name, name], [f"{name}d"]) for name in feed]
    nodes += [node("Transpose", [f"{name}d"], [f"{name}t"], perm=[1, 2, 0]) for name in feed]
    nodes += [node("Reshape", [f"{name}t", "flat"], [f"{name}f"]) for name in feed]
    nodes += [node("Concat", [f"{name}f" for name in feed], ["all"], axis=0), node("TopK", ["all", "k"], ["v", "i"])]
    gpu.compare(make_model(nodes, feed, ["v", "i"], {"flat": ints(-1), "k": ints(300)}), feed)


def test_suppression_follows_a_chain_of_boxes(gpu: Ferrule) -> None:
    """Each box overlaps only the next, so its fate depends on all before it. No box of the last block is eligible."""
    starts = np.arange(800, dtype=np.float32)
    boxes = np.stack([0 * starts, starts, 0 * starts + 1, starts + 2], axis=1)[None]
    feed = {"boxes": boxes, "scores": (700 - starts).reshape(1, 1, -1)}
    constants = {"limit": ints(800), "overlap": np.array([0.3], np.float32), "least": np.array([0], np.float32)}
    model = make_model([node("NonMaxSuppression", [*feed, *constants], ["y"])], feed, ["y"], constants)
    np.testing.assert_array_equal(gpu.run(model, feed)[0][:, 2], np.arange(0, 700, 2))


def test_suppression_spans_many_blocks_of_boxes(gpu: Ferrule, rng: Rng) -> None:
    corners = rng.uniform(0, 60, (1, 900, 2)).astype(np.float32)
    boxes = np.concatenate([corners, corners + rng.uniform(2, 12, corners.shape).astype(np.float32)], axis=2)
    feed = {"boxes": boxes, "scores": rng.permutation(1800).reshape(1, 2, 900).astype(np.float32)}
    constants = {"limit": ints(290), "overlap": np.array([0.3], np.float32), "least": np.array([200], np.float32)}
    gpu.compare(make_model([node("NonMaxSuppression", [*feed, *constants], ["y"])], feed, ["y"], constants), feed)


@pytest.mark.parametrize("axis", [0, 1])
def test_a_loop_appends_in_place_and_waits_once(gpu: Ferrule, rng: Rng, axis: int, tmp_path) -> None:
    """Each piece is a window that data chooses, and depends on all that came before. Along axis 1 it is interleaved."""
    declare = helper.make_tensor_value_info
    nodes = [
        node("Identity", ["go"], ["again"]),
        node("Gather", ["windows", "i"], ["window"]),
        node("ReduceMin", ["window"], ["low"]),
        node("ReduceMax", ["window"], ["high"]),
        node("Slice", ["x", "low", "high", "axis"], ["part"]),
        node("Shape", ["part"], ["extents"]),
        node("Concat", ["low", "extents"], ["shape"], axis=0),
        node("ConstantOfShape", ["shape"], ["ones"], value=numpy_helper.from_array(np.ones(1, np.float32))),
        node("ReduceSum", ["ones"], ["count"], keepdims=0),
        node("ReduceMean", ["all"], ["mean"]),
        node("Sum", ["part", "count", "mean"], ["piece"]),
        node("Concat", ["all", "piece"], ["more"], axis=axis),
    ]
    go, again = declare("go", TensorProto.BOOL, ()), declare("again", TensorProto.BOOL, ())
    inputs = [declare("i", TensorProto.INT64, ()), go, declare("all", TensorProto.FLOAT, None)]
    body = helper.make_graph(nodes, "body", inputs, [again, declare("more", TensorProto.FLOAT, None)])
    feed = {"x": normal(rng, 40, 40), "windows": np.array([[1, 4], [9, 9], [39, 2], [0, 40], [7, 6]])}
    feeds = [feed | {"trips": np.array(trips)} for trips in (5, 0, 3)]
    model = make_model([node("Loop", ["trips", "", "x"], ["y"], body=body)], feeds[0], ["y"], {"axis": ints(axis)})
    gpu.compare(model, *feeds)
    tactics = [
        kernel["tactic"] for kernel in gpu.report("inspect", gpu.build(model, "--dump", tmp_path / "ir"))["kernels"]
    ]
    assert ("copy" in tactics) == (axis == 1)
    assert max((tmp_path / "ir").iterdir()).read_text().split("body(")[1].count("  read %") == 1


def test_a_loop_may_swap_what_it_carries(gpu: Ferrule, rng: Rng) -> None:
    def declare(name: str, kind: int = TensorProto.FLOAT, shape: Sequence[int] = (4, 4)) -> onnx.ValueInfoProto:
        return helper.make_tensor_value_info(name, kind, shape)

    body = helper.make_graph(
        [node("Identity", ["go"], ["again"]), node("Transpose", ["a"], ["turned"]), node("Identity", ["b"], ["same"])],
        "body",
        [declare("i", TensorProto.INT64, ()), declare("go", TensorProto.BOOL, ()), declare("a"), declare("b")],
        [declare("again", TensorProto.BOOL, ()), declare("same"), declare("turned")],
    )
    feeds = [{"trips": np.array(trips), "x": normal(rng, 4, 4), "y": normal(rng, 4, 4)} for trips in (0, 1, 3)]
    gpu.compare(
        make_model([node("Loop", ["trips", "", "x", "y"], ["p", "q"], body=body)], feeds[0], ["p", "q"]), *feeds
    )


def test_one_kernel_writes_an_output_and_the_copy_that_a_tactic_reads(gpu: Ferrule, rng: Rng) -> None:
    feed = {"past": normal(rng, 24, 32), "new": normal(rng, 8, 32)}
    nodes = [node("Concat", ["past", "new"], ["present"], axis=0), node("MatMul", ["present", "w"], ["y"])]
    model = make_model(nodes, feed, ["present", "y"], {"w": normal(rng, 32, 16) / 6})
    kernels = checked_kernels(gpu, model, feed, "fp16")
    assert generic(kernels) == ["map"]
    assert kernels[0]["outputs"] == ["float16 [32, 32]", "float32 [32, 32]"]


def test_sampling_and_its_weighted_sum_are_one_kernel(gpu: Ferrule, rng: Rng) -> None:
    """The small tensors of coordinates and weights are computed again, where memory would take several launches."""
    feed = {"x": normal(rng, 2, 8, 7, 9), "grid": normal(rng, 2, 10, 4, 2), "weights": normal(rng, 2, 1, 10, 4)}
    nodes = [
        node("GridSample", ["x", "grid"], ["samples"]),
        node("Mul", ["samples", "weights"], ["weighted"]),
        node("ReduceSum", ["weighted", "axis"], ["y"]),
    ]
    assert generic(checked_kernels(gpu, make_model(nodes, feed, ["y"], {"axis": ints(3)}), feed)) == ["reduce"]


def test_a_table_lies_as_its_larger_reader_walks(gpu: Ferrule, rng: Rng) -> None:
    """The table is made from a transposed input, and is read again after a product."""
    feed = {"x": normal(rng, 6, 40, 16), "angles": normal(rng, 16, 40)}
    nodes = [
        node("Transpose", ["angles"], ["turned"]),
        node("Cos", ["turned"], ["table"]),
        node("Mul", ["x", "table"], ["a"]),
        node("MatMul", ["a", "w"], ["b"]),
        node("Mul", ["b", "table"], ["y"]),
        node("Cast", ["a"], ["kept"], to=TensorProto.FLOAT16),
    ]
    model = make_model(nodes, feed, ["y", "kept"], {"w": normal(rng, 16, 16) / 4})
    kernels = checked_kernels(gpu, model, feed, "fp16")
    assert kernels[0]["outputs"] == ["float32 [40, 16]"]
    assert len(generic(kernels)) == 2
