"""The layers that TensorRT and mmdeploy have as plugins, against ONNX Runtime on their plainer twins."""

import numpy as np
import pytest
from harness import Ferrule, onnxruntime_outputs
from numpy.random import Generator
from single_node import floats, ints, node_model, normal


def twin(op_type, feed, opset=21, **attributes):
    return onnxruntime_outputs(node_model(op_type, ",".join(feed), feed, opset=opset, **attributes), feed)[0]


def check(ferrule, op_type, feed, expected, domain="TRT", **fields):
    model = node_model(op_type, ",".join(feed), feed, domain=domain, plugin_version="1", **fields)
    ferrule.expect(model, (feed, [floats(expected)]))


def test_norms(ferrule: Ferrule, rng: Generator) -> None:
    feed = {"x": normal(rng, 2, 6, 3, 4), "scales": normal(rng, 6), "bias": normal(rng, 6)}
    grouped = twin("GroupNormalization", feed, num_groups=2, epsilon=0.1)
    check(ferrule, "GroupNormalizationPlugin", feed, grouped, num_groups=2, eps=0.1)
    y = twin("InstanceNormalization", feed, epsilon=0.1)
    check(ferrule, "TRTInstanceNormalization", feed, y, "mmdeploy", epsilon=0.1)
    fields = {"scales": feed["scales"].tolist(), "bias": feed["bias"].tolist(), "epsilon": 0.1, "alpha": 0.3}
    check(ferrule, "InstanceNormalization_TRT", {"x": feed["x"]}, y, relu=0, **fields)
    check(ferrule, "InstanceNormalization_TRT", {"x": feed["x"]}, np.maximum(y, 0.3 * y), relu=1, **fields)


@pytest.mark.parametrize(("mode", "padding", "corners"), [(0, 0, 0), (1, 1, 1), (0, 2, 1), (2, 0, 0)])
def test_grid_sampler(ferrule: Ferrule, rng: Generator, mode: int, padding: int, corners: int) -> None:
    feed = {"x": normal(rng, 2, 3, 5, 7), "grid": normal(rng, 2, 4, 6, 2)}
    names = {"mode": ["linear", "nearest", "cubic"][mode], "padding_mode": ["zeros", "border", "reflection"][padding]}
    y = twin("GridSample", feed, align_corners=corners, **names)
    check(
        ferrule,
        "grid_sampler",
        feed,
        y,
        "mmdeploy",
        interpolation_mode=mode,
        padding_mode=padding,
        align_corners=corners,
    )


def test_deformable_attention(ferrule: Ferrule, gpu: Ferrule, rng: Generator) -> None:
    sides, starts = np.array([[4, 6], [2, 3]], np.int32), np.array([0, 24], np.int32)
    values, weights = normal(rng, 2, 30, 2, 4), normal(rng, 2, 5, 2, 2, 3)
    locations = floats(rng.uniform(-0.2, 1.2, (2, 5, 2, 2, 3, 2)))
    y = np.zeros((2, 5, 2, 4))
    for level, head in np.ndindex(2, 2):
        picture = values[:, starts[level] :][:, : sides[level].prod(), head].transpose(0, 2, 1)
        met = twin("GridSample", {"x": picture.reshape(2, 4, *sides[level]), "g": 2 * locations[:, :, head, level] - 1})
        y[:, :, head] += np.einsum("bdqp,bqp->bqd", met, weights[:, :, head, level])
    feed = {"values": values, "sides": sides, "starts": starts, "locations": locations, "weights": weights}
    check(gpu, "MultiscaleDeformableAttnPlugin_TRT", feed, y)
    check(ferrule, "MMCVMultiScaleDeformableAttention", feed, y.reshape(2, 5, 8), "mmdeploy", im2col_step=64)


def test_modulated_deformable_convolution(ferrule: Ferrule, rng: Generator) -> None:
    x, w, bias = normal(rng, 2, 4, 7, 6), normal(rng, 6, 2, 3, 2), normal(rng, 6)
    offsets, mask = normal(rng, 2, 24, 4, 4), normal(rng, 2, 12, 4, 4)
    standard = {"x": x, "w": w, "offsets": offsets, "bias": bias, "mask": mask}
    y = twin("DeformConv", standard, strides=[2, 1], pads=[1, 0, 1, 0], dilations=[1, 2], group=2, offset_group=2)
    feed = {"x": x, "offsets": offsets, "mask": mask, "w": w, "bias": bias}
    pairs = {"stride": [2, 1], "padding": [1, 0], "dilation": [1, 2]}
    check(ferrule, "MMCVModulatedDeformConv2d", feed, y, "mmdeploy", groups=2, deform_groups=2, **pairs)
    turned = {name: pair[::-1] for name, pair in pairs.items()}
    check(ferrule, "ModulatedDeformConv2d", feed, y, group=2, deformable_group=2, **turned)


def regions(rng: Generator, count: int, side: float):
    low = rng.uniform(-0.1, 0.6, (count, 2))
    return floats(side * np.concatenate([low, low + 2 ** rng.uniform(-4, 0, (count, 1)) * [0.7, 0.5]], 1))


@pytest.mark.parametrize(("mode", "aligned", "ratio"), [(1, 1, 0), (0, 0, 2)])
def test_roi_align(ferrule: Ferrule, rng: Generator, mode: int, aligned: int, ratio: int) -> None:
    feed = {"x": normal(rng, 2, 3, 9, 8), "regions": regions(rng, 6, 18), "images": ints([0, 1, 1, 0, 1, 0])}
    common = {"output_height": 2, "output_width": 3, "sampling_ratio": ratio, "spatial_scale": 0.5}
    mapping = "half_pixel" if aligned else "output_half_pixel"
    y = twin("RoiAlign", feed, mode=["max", "avg"][mode], coordinate_transformation_mode=mapping, **common)
    feed["images"] = feed["images"].astype(np.int32)
    check(ferrule, "ROIAlign_TRT", feed, y, mode=mode, coordinate_transformation_mode=aligned, **common)


@pytest.mark.parametrize(("mean", "aligned", "factor"), [(1, 1, -1.0), (0, 0, 1.5)])
def test_multi_level_roi_align(ferrule: Ferrule, rng: Generator, mean: int, aligned: int, factor: float) -> None:
    maps = {f"level{stride}": normal(rng, 2, 3, 64 // stride, 48 // stride) for stride in (2, 4, 8)}
    corners, images = regions(rng, 12, 64), rng.integers(0, 2, 12)
    sides, centres = corners[:, 2:] - corners[:, :2], (corners[:, 2:] + corners[:, :2]) / 2
    levels = np.floor(np.log2(np.sqrt(sides.prod(1)) / 6 + 1e-6)).clip(0, 2).astype(int)
    assert {*levels} == {0, 1, 2}
    half = ((sides + 1) * factor - 1) / 2 if factor > 0 else sides / 2
    moved = {"regions": floats(np.concatenate([centres - half, centres + half], 1)), "images": images}
    # One sample in each of twice as many bins gives the samples themselves.
    fine = {"output_height": 4, "output_width": 6, "sampling_ratio": 1}
    fine["coordinate_transformation_mode"] = "half_pixel" if aligned else "output_half_pixel"
    each = [twin("RoiAlign", {"x": x} | moved, spatial_scale=x.shape[2] / 64, **fine) for x in maps.values()]
    samples = np.stack(each)[levels, np.arange(12)].reshape(12, 3, 2, 2, 3, 2)
    feed = {"regions": floats(np.concatenate([images[:, None], corners], 1))} | maps
    fields = {"output_height": 2, "output_width": 3, "sampling_ratio": 2, "featmap_strides": [2.0, 4.0, 8.0]}
    fields |= {"pool_mode": mean, "aligned": aligned, "roi_scale_factor": factor, "finest_scale": 6}
    y = samples.mean((3, 5)) if mean else samples.max((3, 5))
    check(ferrule, "MMCVMultiLevelRoiAlign", feed, y, "mmdeploy", **fields)


def test_gather_topk(ferrule: Ferrule, rng: Generator) -> None:
    feed = {"x": normal(rng, 2, 6, 4), "i": rng.integers(0, 6, (2, 3), np.int32)}
    check(ferrule, "GatherTopk", feed, np.take_along_axis(feed["x"], feed["i"][..., None], 1), "mmdeploy")
