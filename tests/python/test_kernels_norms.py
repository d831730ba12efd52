"""The kernels for normalisations, on awkward shapes. On a card the tuner also checks each candidate that it times."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
import pytest
from harness import Array, Ferrule, make_model
from kernel_checks import check_engine, conv, normal, tactics_of
from onnx.helper import make_node as node

pytestmark = pytest.mark.kernels

Rng = np.random.Generator


def group_norm(
    rng: Rng, constants: dict[str, Array], x: str, y: str, channels: int, groups: int, rank: int, spelling: str
) -> list[onnx.NodeProto]:
    """GroupNorm with a scale and a shift: as the operator, as PyTorch exports it, or as an InstanceNorm."""
    shape = (channels,) + (1,) * (rank - 2) if spelling == "reshape" else (channels,)
    constants |= {f"{y}_scale": normal(rng, *shape), f"{y}_shift": normal(rng, *shape)}
    affine = [f"{y}_scale", f"{y}_shift"]
    if spelling == "operator":
        return [node("GroupNormalization", [x, *affine], [y], num_groups=groups)]
    if spelling == "instance":
        return [node("InstanceNormalization", [x, *affine], [y])]
    constants |= {
        f"{y}_grouped": np.array([0, groups, -1]),
        f"{y}_a": normal(rng, groups),
        f"{y}_b": normal(rng, groups),
    }
    return [
        node("Reshape", [x, f"{y}_grouped"], [f"{y}_1"]),
        node("InstanceNormalization", [f"{y}_1", f"{y}_a", f"{y}_b"], [f"{y}_2"]),
        node("Shape", [x], [f"{y}_shape"]),
        node("Reshape", [f"{y}_2", f"{y}_shape"], [f"{y}_3"]),
        node("Mul", [f"{y}_3", affine[0]], [f"{y}_4"]),
        node("Add", [f"{y}_4", affine[1]], [y]),
    ]


def normed_block(rng: Rng, rank: int, channels: int, groups: int, spelling: str, taps: int = 1) -> Any:
    """The nodes and constants of a convolution of 8 channels, a norm, SiLU and another convolution."""
    constants: dict[str, Array] = {}
    nodes = [
        conv(rng, constants, "x", "a", 8, channels, (taps,) * (rank - 2), pads=[taps // 2] * (2 * rank - 4)),
        *group_norm(rng, constants, "a", "b", channels, groups, rank, spelling),
        node("Sigmoid", ["b"], ["gate"]),
        node("Mul", ["b", "gate"], ["c"]),
        conv(rng, constants, "c", "y", channels, 8, (1,) * (rank - 2)),
    ]
    return nodes, constants


def configurations(report: Any, tactic: str) -> list[str]:
    return [kernel["configuration"] for kernel in report["kernels"] if kernel["tactic"] == tactic]


# Precision, images and their extents, channels, groups, spelling.
GROUP_NORMS: dict[str, tuple[str, Sequence[int], int, int, str]] = {
    "groups_across_vectors": ("fp16", (2, 9, 7), 120, 12, "reshape"),
    "ragged_vector": ("bf16", (3, 45), 21, 7, "operator"),
    "one_group": ("tf32", (2, 13, 11), 36, 1, "reshape"),
    "volumes": ("fp16", (2, 3, 5, 4), 20, 20, "instance"),
}


@pytest.mark.parametrize("case", GROUP_NORMS)
def test_group_norm_stays_channels_last(gpu: Ferrule, rng: Rng, case: str) -> None:
    precision, (images, *extents), channels, groups, spelling = GROUP_NORMS[case]
    feed = {"x": normal(rng, images, 8, *extents)}
    nodes, constants = normed_block(rng, 2 + len(extents), channels, groups, spelling)
    report = check_engine(gpu, make_model(nodes, feed, ["y"], constants), [feed], precision)
    assert any(tactic.endswith("_norm") for tactic in tactics_of(report))
    assert not any(kernel["tactic"].startswith("generic") for kernel in report["kernels"][1:])


def test_group_norm_serves_a_range_of_shapes(gpu: Ferrule, rng: Rng) -> None:
    """On the portable tier, where a long image takes a kernel for its moments and one that applies them."""
    nodes, constants = normed_block(rng, 4, 16, 2, "reshape")
    feeds = [{"x": normal(rng, *shape)} for shape in [(1, 8, 1, 2), (3, 8, 5, 29), (1, 8, 90, 101)]]
    model = make_model(nodes, feeds[0], ["y"], constants, shapes={"x": ["n", 8, "h", "w"]})
    ranges = ["--min-shape", "x=1x8x1x2", "--opt-shape", "x=1x8x600x600", "--max-shape", "x=3x8x600x600"]
    gpu.environment["STANDIN_PROCESSORS"] = "132"
    flags = [*ranges, "--tier", "portable", "--guard", "off"]
    report = check_engine(gpu, model, feeds, "fp16", *flags)
    assert any(words.startswith("moments") for words in configurations(report, "group_norm"))


def test_statistics_survive_a_large_mean_and_an_outlier(gpu: Ferrule, rng: Rng) -> None:
    """A sum of squares, or one about the first pixel, would lose the variance of one image each."""
    x = normal(rng, 2, 8, 64, 64)
    x[0] += 3000
    x[1, :, 0, 0] = 1e4
    constants = {"w": np.eye(8, dtype=np.float32).reshape(8, 8, 1, 1), "one": np.ones(8, np.float32)}
    nodes = [node("Conv", ["x", "w"], ["a"]), node("InstanceNormalization", ["a", "one", "one"], ["y"])]
    engine = gpu.build(make_model(nodes, {"x": x}, ["y"], constants), "--guard", "off")
    assert "group_norm" in tactics_of(gpu.report("inspect", engine))
    exact = x.astype(np.float64)
    expected = (exact - exact.mean((2, 3), keepdims=True)) / np.sqrt(exact.var((2, 3), keepdims=True) + 1e-5) + 1
    np.testing.assert_allclose(gpu.run(engine, {"x": x})[0], expected, rtol=2e-5, atol=1e-3)


@pytest.mark.parametrize("width", [328, 768])
def test_a_constant_row_normalises_to_zeros(gpu: Ferrule, width: int) -> None:
    feed = {"x": np.arange(992, 1008, 0.5, dtype="f")[:, None].repeat(width, 1)}
    norm = node("LayerNormalization", ["x", "ones"], ["y"], epsilon=1e-12)
    engine = gpu.build(make_model([norm], feed, ["y"], {"ones": np.ones(width, "f")}), "--precision", "fp16")
    assert not gpu.run(engine, feed)[0].any()
