"""A NaN or an infinity that comes in spoils the outputs that read it, and no others.

Fast kernels multiply some neighbouring pixels and channels by zeros, which must not let one through.
"""

from typing import Any

import numpy as np
import pytest
from harness import Array, Ferrule, make_model, onnxruntime_outputs
from kernel_checks import TOLERANCES, conv, normal
from onnx import helper

pytestmark = pytest.mark.kernels

# The input's shape, the filters, the taps, whether it is transposed, and the attributes.
CONVOLUTIONS: dict[str, Any] = {
    "stem": ((1, 3, 17, 22), 20, (7, 7), False, {"pads": [3] * 4, "strides": [2, 2]}),
    "dilated_stem": ((1, 2, 12, 25), 70, (2, 3), False, {"strides": [1, 3], "dilations": [2, 2]}),
    "odd_pairs": ((1, 2, 3, 4, 24), 16, (1, 2, 5), False, {"pads": [0, 0, 1, 0, 0, 2], "strides": [1, 1, 2]}),
    "groups_of_12": ((1, 48, 6, 7), 24, (3, 3), False, {"group": 4, "pads": [1] * 4, "strides": [1, 2]}),
    "groups_of_40": ((1, 120, 5, 5), 120, (1, 1), False, {"group": 3}),
    "transposed_groups": ((1, 32, 4, 5), 16, (3, 3), True, {"group": 4, "strides": [2, 2]}),
    "uneven_phases": ((1, 24, 5, 6), 16, (3, 5), True, {"strides": [2, 3]}),
}


def assert_contained(gpu: Ferrule, model: Any, feed: dict[str, Array], precision: str, *flags: str) -> None:
    actual = gpu.run(gpu.build(model, "--precision", precision, "--guard", "off", *flags), feed)
    for output, ours, theirs in zip(model.graph.output, actual, onnxruntime_outputs(model, feed), strict=True):
        finite = np.isfinite(theirs)
        assert 0 < finite.mean() < 1, output.name
        tolerance = TOLERANCES[precision] * np.abs(theirs[finite]).max()
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance, err_msg=output.name)


def spoilt(rng: np.random.Generator, shape: tuple[int, ...]) -> Array:
    x = normal(rng, *shape)
    x.flat[rng.choice(x.size, 3, replace=False)] = [np.nan, np.inf, -np.inf]
    return x


@pytest.mark.parametrize(("precision", "tier"), [("fp16", "hopper"), ("fp16", "portable"), ("fp32", "portable")])
def test_convolutions(gpu: Ferrule, rng: np.random.Generator, precision: str, tier: str) -> None:
    names = ["groups_of_12"] if precision == "fp32" else list(CONVOLUTIONS)
    constants: dict[str, Array] = {}
    feed, nodes = {}, []
    for name in names:
        shape, filters, taps, transposed, attributes = CONVOLUTIONS[name]
        feed[f"{name}_x"] = spoilt(rng, shape)
        nodes.append(conv(rng, constants, f"{name}_x", name, shape[1], filters, taps, transposed, **attributes))
    assert_contained(gpu, make_model(nodes, feed, names, constants), feed, precision, "--tier", tier)


@pytest.mark.parametrize("tier", ["hopper", "portable"])
def test_a_clamp_between_chained_layers_ends_an_infinity(gpu: Ferrule, rng: np.random.Generator, tier: str) -> None:
    feed = {"x": normal(rng, 1, 24, 9, 9)}
    feed["x"][0, 3, 2, 2], feed["x"][0, 5, 7, 1] = np.inf, np.nan
    constants: dict[str, Array] = {}
    nodes = [
        conv(rng, constants, "x", "wide", 24, 72, (1, 1)),
        helper.make_node("Tanh", ["wide"], ["clamped"]),
        conv(rng, constants, "clamped", "y", 72, 16, (1, 1)),
    ]
    assert_contained(gpu, make_model(nodes, feed, ["y"], constants), feed, "fp16", "--tier", tier)
