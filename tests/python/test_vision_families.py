"""The pieces of detectors, segmenters and mobile networks, and the kernels that they should come to."""

from typing import Any

import numpy as np
import pytest
from harness import Array, Ferrule, make_model
from kernel_checks import check_engine, conv, normal, tactics_of
from onnx import TensorProto
from onnx.helper import make_node as node

pytestmark = pytest.mark.kernels


def tactics_in_order(report: Any) -> list[str]:
    return [kernel["tactic"] for kernel in report["kernels"]]


@pytest.mark.parametrize(
    ("channels", "filters", "groups", "stride", "precision"),
    [(168, 168, 3, 2, "fp16"), (96, 48, 12, 1, "fp16"), (16, 160, 2, 1, "tf32")],
)
def test_grouped_convolution(
    gpu: Ferrule, rng: np.random.Generator, channels: int, filters: int, groups: int, stride: int, precision: str
) -> None:
    constants: dict[str, Array] = {}
    feed = {"x": normal(rng, 2, channels, 9, 7), "skip": normal(rng, 2, filters, 8 // stride + 1, 6 // stride + 1)}
    nodes = [
        conv(rng, constants, "x", "a", channels, filters, [3, 3], group=groups, pads=[1] * 4, strides=[stride] * 2),
        node("Add", ["a", "skip"], ["b"]),
        node("Relu", ["b"], ["y"]),
    ]
    report = check_engine(gpu, make_model(nodes, feed, ["y"], constants), [feed], precision)
    assert "hopper_gemm" in tactics_of(report)


@pytest.mark.parametrize("swap", ["gather", "split"])
def test_the_stem_prepares_a_video_frame(gpu: Ferrule, rng: np.random.Generator, swap: str) -> None:
    feed = {"frame": rng.integers(0, 256, (2, 21, 30, 3), dtype=np.uint8)}
    constants: dict[str, Array] = {
        "order": np.array([2, 1, 0]),
        "full": np.array(255, np.float32),
        "mean": np.array([0.485, 0.456, 0.406], np.float32),
        "deviation": np.array([0.229, 0.224, 0.225], np.float32).reshape(3, 1, 1),
    }
    nodes = [node("Cast", ["frame"], ["bgr"], to=TensorProto.FLOAT)]
    if swap == "gather":
        nodes += [node("Gather", ["bgr", "order"], ["rgb"], axis=3)]
    else:
        nodes += [node("Split", ["bgr"], ["b", "g", "r"], axis=3, num_outputs=3)]
        nodes += [node("Concat", ["r", "g", "b"], ["rgb"], axis=3)]
    nodes += [
        node("Div", ["rgb", "full"], ["unit"]),
        node("Sub", ["unit", "mean"], ["centred"]),
        node("Transpose", ["centred"], ["planes"], perm=[0, 3, 1, 2]),
        node("Div", ["planes", "deviation"], ["x"]),
        conv(rng, constants, "x", "y", 3, 16, [3, 3], pads=[1] * 4, strides=[2, 2]),
    ]
    report = check_engine(gpu, make_model(nodes, feed, ["y"], constants), [feed], "fp16")
    assert tactics_in_order(report) == ["hopper_stem"]


def test_split_resize_and_concat_take_one_copy(gpu: Ferrule, rng: np.random.Generator) -> None:
    feed = {"x": normal(rng, 1, 3, 12, 12)}
    constants = {"scales": np.array([1, 1, 2, 2], np.float32)}
    nodes = [
        conv(rng, constants, "x", "a", 3, 32, [3, 3], pads=[1] * 4),
        node("Split", ["a"], ["left", "right"], axis=1, num_outputs=2),
        conv(rng, constants, "right", "small", 16, 16, [3, 3], pads=[1] * 4, strides=[2, 2]),
        node("Resize", ["small", "", "scales"], ["large"], mode="nearest"),
        node("Concat", ["left", "right", "large"], ["all"], axis=1),
        conv(rng, constants, "all", "y", 48, 8, [1, 1]),
    ]
    report = check_engine(gpu, make_model(nodes, feed, ["y"], constants), [feed], "fp16")
    assert tactics_in_order(report) == ["hopper_stem", "hopper_gemm", "generic_map", "hopper_gemm"]


@pytest.mark.parametrize("order", ["abc", "acb", "bba", "ac", "cab"])
def test_slices_are_rejoined_in_the_order_given(ferrule: Ferrule, rng: np.random.Generator, order: str) -> None:
    feed = {"x": normal(rng, 2, 4, 5)}
    nodes = [node("Split", ["x", "sizes"], ["a", "b", "c"], axis=1), node("Concat", list(order), ["y"], axis=1)]
    ferrule.compare(make_model(nodes, feed, ["y"], {"sizes": np.array([1, 1, 2])}), feed)


@pytest.mark.parametrize(("dilation", "pad", "stride"), [(12, 12, 1), (5, 30, 2)])
def test_windows_that_lie_mostly_in_the_padding(
    gpu: Ferrule, rng: np.random.Generator, dilation: int, pad: int, stride: int
) -> None:
    constants: dict[str, Array] = {}
    feed = {"x": normal(rng, 2, 16, 20, 40)}
    window = {"dilations": [dilation, 1], "pads": [pad, 1, pad, 1], "strides": [stride, 1]}
    nodes = [conv(rng, constants, "x", "y", 16, 64, [3, 3], transposed=False, **window)]
    model = make_model(nodes, feed, ["y"], constants)
    check_engine(gpu, model, [feed], "fp16")
    assert "hopper_gemm" in tactics_of(check_engine(gpu, model, [feed], "fp16", "--disable-tactics", "hopper_patch"))


def test_a_mask_is_transposed_before_it_is_enlarged(gpu: Ferrule, rng: np.random.Generator) -> None:
    feed = {"x": normal(rng, 1, 3, 16, 16)}
    constants = {"scales": np.array([1, 1, 8, 8], np.float32)}
    nodes = [conv(rng, constants, "x", "a", 3, 21, [3, 3]), node("Resize", ["a", "", "scales"], ["y"], mode="linear")]
    report = check_engine(gpu, make_model(nodes, feed, ["y"], constants), [feed], "fp16")
    assert tactics_in_order(report) == ["hopper_stem", "generic_transpose", "generic_map"]
