"""Resizing and sampling, with one engine for several shapes."""

from typing import Any

import numpy as np
import pytest
from harness import Ferrule
from numpy.random import Generator
from single_node import floats, ints, node_model, normal, with_reference

IMAGE: dict[str, list[int | str]] = {"x": ["n", 2, "h", "w"]}
MAPPINGS = ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"]


def images(rng: Generator) -> list[dict[str, Any]]:
    return [{"x": normal(rng, *shape)} for shape in [(1, 2, 7, 10), (2, 2, 5, 3), (1, 2, 16, 21)]]


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize("mapping", MAPPINGS)
@pytest.mark.parametrize("target", ["scales", "sizes"])
def test_resize(ferrule: Ferrule, rng: Generator, mode: str, mapping: str, target: str) -> None:
    feeds = images(rng)
    constants = {"scales": floats([2.3125, 0.8125])} if target == "scales" else {"sizes": ints([13, 4])}
    inputs = "x,,scales" if target == "scales" else "x,,,sizes"
    attributes: dict[str, Any] = {"mode": mode, "coordinate_transformation_mode": mapping, "axes": [2, 3]}
    model = node_model("Resize", inputs, feeds[0], constants, shapes=IMAGE, **attributes)
    ferrule.expect(model, *(with_reference(model, feed) for feed in feeds))


@pytest.mark.parametrize("scale", [0.6, 0.7, 1 / 3, 1.1, 2, 3, 1.2345678])
@pytest.mark.parametrize("opset", [10, 13])
def test_nearest_resize_treats_inexact_scales_as_onnxruntime_does(ferrule: Ferrule, scale: float, opset: int) -> None:
    feeds = [{"x": np.arange(width, dtype=np.float32).reshape(1, 1, 1, -1)} for width in (10, 15, 18, 30, 70)]
    newer: dict[str, Any] = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    inputs, attributes = ("x,s", {}) if opset == 10 else ("x,,s", newer)
    constants = {"s": floats([1, 1, 1, scale])}
    model = node_model("Resize", inputs, feeds[0], constants, opset=opset, shapes={"x": [1, 1, 1, "w"]}, **attributes)
    ferrule.compare(model, *feeds)


@pytest.mark.parametrize("mode", ["linear", "cubic"])
@pytest.mark.parametrize("policy", ["stretch", "not_larger", "not_smaller"])
def test_antialiased_resize(ferrule: Ferrule, rng: Generator, mode: str, policy: str) -> None:
    feeds = images(rng)
    attributes: dict[str, Any] = {"mode": mode, "antialias": 1, "axes": [2, 3], "keep_aspect_ratio_policy": policy}
    model = node_model("Resize", "x,,,s", feeds[0], {"s": ints([4, 5])}, shapes=IMAGE, exclude_outside=1, **attributes)
    ferrule.expect(model, *(with_reference(model, feed) for feed in feeds))


def test_resize_with_scales_that_change_between_runs(ferrule: Ferrule, rng: Generator) -> None:
    feeds = [{"x": normal(rng, 1, 2, 6, 8), "s": floats([1, 1, *scales])} for scales in [(2, 2), (0.5, 1.5), (1, 1)]]
    ferrule.compare(node_model("Resize", "x,,s", feeds[0], mode="linear"), *feeds)


def test_resize_rounds_and_saturates_bytes(ferrule: Ferrule) -> None:
    feed = {"x": np.array([[0, 255, 0, 255, 7]], np.uint8)}
    model = node_model("Resize", "x,,s", feed, {"s": floats([1, 3])}, mode="cubic")
    ferrule.expect(model, with_reference(model, feed))


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_upsample_of_opset_7(ferrule: Ferrule, rng: Generator, mode: str) -> None:
    feeds = images(rng)
    ferrule.compare(
        node_model("Upsample", "x", feeds[0], opset=7, shapes=IMAGE, mode=mode, scales=[1.0, 1.0, 2.0, 3.0]), *feeds
    )


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("align", [0, 1])
def test_grid_sample(ferrule: Ferrule, rng: Generator, mode: str, padding: str, align: int) -> None:
    feeds = [{**feed, "grid": 1.5 * normal(rng, len(feed["x"]), 4, 5, 2)} for feed in images(rng)]
    shapes: dict[str, list[int | str]] = {**IMAGE, "grid": ["n", 4, 5, 2]}
    model = node_model(
        "GridSample", "x,grid", feeds[0], shapes=shapes, mode=mode, padding_mode=padding, align_corners=align
    )
    ferrule.compare(model, *feeds)


def regions(rng: Generator, count: int) -> Any:
    corners = rng.uniform(-4, 24, (count, 2))
    return floats(np.hstack([corners, corners + rng.uniform(0, 20, (count, 2))]))


@pytest.mark.parametrize(("opset", "ratio", "mode"), [(10, 0, "avg"), (16, 0, "avg"), (16, 2, "avg"), (16, 0, "max")])
def test_roi_align(ferrule: Ferrule, rng: Generator, opset: int, ratio: int, mode: str) -> None:
    feeds = [{"x": normal(rng, 2, 3, 12, 14), "r": regions(rng, n), "b": rng.integers(0, 2, n)} for n in (6, 0, 1)]
    attributes: dict[str, Any] = {"output_height": 3, "output_width": 2, "spatial_scale": 0.5, "sampling_ratio": ratio}
    model = node_model(
        "RoiAlign", "x,r,b", feeds[0], opset=opset, shapes={"r": ["k", 4], "b": ["k"]}, mode=mode, **attributes
    )
    ferrule.compare(model, *feeds)


def test_max_roi_pool(ferrule: Ferrule, rng: Generator) -> None:
    feed = {"x": normal(rng, 2, 3, 12, 14), "r": np.hstack([floats(rng.integers(0, 2, (20, 1))), regions(rng, 20)])}
    ferrule.compare(node_model("MaxRoiPool", "x,r", feed, pooled_shape=[3, 2], spatial_scale=0.5), feed)


def test_deformable_convolution(ferrule: Ferrule, rng: Generator) -> None:
    feed = {"x": normal(rng, 2, 4, 6, 7), "offset": normal(rng, 2, 24, 3, 6), "mask": normal(rng, 2, 12, 3, 6)}
    constants = {"w": normal(rng, 6, 2, 3, 2), "b": normal(rng, 6)}
    geometry: dict[str, Any] = {"strides": [2, 1], "dilations": [1, 2], "pads": [1, 0, 1, 1], "kernel_shape": [3, 2]}
    model = node_model("DeformConv", "x,w,offset,b,mask", feed, constants, group=2, offset_group=2, **geometry)
    ferrule.expect(model, with_reference(model, feed))


def test_col2im_adds_overlapping_blocks(ferrule: Ferrule, rng: Generator) -> None:
    feed = {"x": normal(rng, 2, 12, 24)}
    constants = {"image": ints([7, 7]), "block": ints([3, 2])}
    ferrule.compare(
        node_model("Col2Im", "x,image,block", feed, constants, strides=[2, 1], dilations=[1, 2], pads=[1, 0, 1, 1]),
        feed,
    )
