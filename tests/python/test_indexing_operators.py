"""Operators that select or place elements."""

from typing import Any

import numpy as np
import onnx.parser
import pytest
from harness import Ferrule
from numpy.random import Generator
from single_node import floats, ints, node_model, normal, with_reference

MATRIX: dict[str, list[int | str]] = {"x": ["m", "n"]}


@pytest.mark.parametrize("largest", [0, 1])
def test_top_k_prefers_the_first_of_equals(ferrule: Ferrule, rng: Generator, largest: int) -> None:
    feeds = [{"x": floats(rng.integers(0, 4, (3, n))), "k": ints([k])} for n, k in [(9, 4), (5000, 4000), (2, 1)]]
    ferrule.compare(node_model("TopK", "x,k", feeds[0], outputs="v,i", shapes=MATRIX, largest=largest), *feeds)
    ferrule.compare(node_model("TopK", "x", {"x": feeds[0]["x"]}, outputs="v,i", opset=9, k=1), {"x": feeds[0]["x"]})


def test_top_k_refuses_a_k_past_the_axis(ferrule: Ferrule, rng: Generator) -> None:
    assert "k" in ferrule.refusal(node_model("TopK", "x,k", {"x": normal(rng, 3)}, {"k": ints([4])}, outputs="v,i"))


def test_non_zero_and_compress(ferrule: Ferrule, rng: Generator) -> None:
    feeds = [{"x": floats(rng.random(shape) < share)} for shape, share in [((4, 5), 0.5), ((2, 3), 0), ((1, 7), 1)]]
    ferrule.compare(node_model("NonZero", "x", feeds[0], shapes=MATRIX), *feeds)
    feeds = [{**feed, "c": rng.random(3) < 0.6} for feed in feeds]
    ferrule.compare(node_model("Compress", "x,c", feeds[0], shapes=MATRIX, axis=1), *feeds)


@pytest.mark.parametrize("ordered", [0, 1])
@pytest.mark.parametrize("axis", [None, 0, -1])
def test_unique(ferrule: Ferrule, rng: Generator, ordered: int, axis: int | None) -> None:
    feeds = [{"x": floats(rng.integers(-1, 2, shape))} for shape in [(20, 2), (2, 20), (1, 1)]]
    model = node_model("Unique", "x", feeds[0], outputs="y,i,v,c", shapes=MATRIX, sorted=ordered, axis=axis)
    ferrule.compare(model, *feeds)


@pytest.mark.parametrize("reduction", ["none", "add", "mul", "max", "min"])
def test_scatter_elements_into_a_corner(ferrule: Ferrule, rng: Generator, reduction: str) -> None:
    feeds = [{"x": normal(rng, m, 5), "i": rng.integers(-m, m, (6, 3)), "u": normal(rng, 6, 3)} for m in (4, 2)]
    ferrule.compare(
        node_model("ScatterElements", "x,i,u", feeds[0], shapes={"x": ["m", 5]}, reduction=reduction), *feeds
    )


def test_tuples_out_of_range_touch_nothing_in_an_unchecked_run(ferrule: Ferrule) -> None:
    x, tuples = floats([[1, 2, 3], [4, 5, 6]]), ints([[0, 3], [1, -4], [-1, -1], [2**62, 2**62]])
    feed, flags = {"x": x, "i": tuples}, ["--run-checks=false", "--guard", "off"]
    ferrule.expect(node_model("GatherND", "x,i", feed), (feed, [floats([0, 0, 6, 0])]), flags=flags)
    feed["u"] = floats([7, 8, 9, 10])
    ferrule.expect(node_model("ScatterND", "x,i,u", feed), (feed, [floats([[1, 2, 3], [4, 5, 9]])]), flags=flags)


def test_scatter_mean_of_integers_rounds_down_without_overflow(ferrule: Ferrule) -> None:
    feed = {"x": ints([2**63 - 1, -1, 5]), "i": ints([0, 1, 0]), "u": ints([2**63 - 1, -2, 2**63 - 4])}
    ferrule.expect(
        node_model("ScatterElements", "x,i,u", feed, opset=29, reduction="mean"), (feed, [ints([2**63 - 2, -2, 5])])
    )


def test_gather_nd_with_a_batch(ferrule: Ferrule, rng: Generator) -> None:
    feeds = [{"x": normal(rng, n, 4, 5, 2), "i": rng.integers(-4, 4, (n, 3, 2))} for n in (2, 5)]
    shapes: dict[str, list[int | str]] = {"x": ["n", 4, 5, 2], "i": ["n", 3, 2]}
    ferrule.compare(node_model("GatherND", "x,i", feeds[0], shapes=shapes, batch_dims=1), *feeds)


def test_center_crop_pad_crops_or_pads_by_the_run(ferrule: Ferrule, rng: Generator) -> None:
    feeds = [{"x": normal(rng, *shape)} for shape in [(7, 2), (1, 8), (4, 5), (6, 3)]]
    ferrule.compare(node_model("CenterCropPad", "x,s", feeds[0], {"s": ints([4, 5])}, shapes=MATRIX), *feeds)


@pytest.mark.parametrize("mode", ["IDF", "TFIDF"])
def test_weighted_n_grams(ferrule: Ferrule, rng: Generator, mode: str) -> None:
    feeds = [{"x": rng.integers(0, 3, shape)} for shape in [(2, 12), (3, 2)]]
    attributes: dict[str, Any] = {
        "pool_int64s": [0, 2, 1, 1, 2, 0, 0, 1, 2],
        "ngram_counts": [0, 2, 6],
        "max_skip_count": 2,
    }
    attributes |= {"ngram_indexes": [4, 0, 1, 3, 2], "weights": [0.5, 2.0, 3.0, 4.0, 5.0], "mode": mode}
    model = node_model(
        "TfIdfVectorizer", "x", feeds[0], shapes=MATRIX, min_gram_length=1, max_gram_length=3, **attributes
    )
    ferrule.expect(model, *(with_reference(model, feed) for feed in feeds))


def test_one_hot_ignores_indices_out_of_range(ferrule: Ferrule) -> None:
    feed = {"x": ints([[0, -1], [3, -4]])}
    model = node_model("OneHot", "x,d,v", feed, {"d": ints(3), "v": floats([2, 7])}, axis=1)
    ferrule.compare(model, feed)
    assert np.count_nonzero(ferrule.run(model, feed)[0] == 7) == 2


@pytest.mark.parametrize(("k", "largest", "dtype"), [(5, 1, np.float32), (1500, 0, np.int64)])
def test_top_k_selects_from_long_rows(ferrule: Ferrule, gpu: Ferrule, rng: Generator, k, largest, dtype) -> None:
    feeds = [
        {"x": rng.integers(-most, most, (2, n)).astype(dtype)} for n, most in [(1500, 9), (8193, 2), (41000, 9000)]
    ]
    model = node_model("TopK", "x,k", feeds[0], {"k": ints([k])}, outputs="v,i", shapes=MATRIX, largest=largest)
    for device in (ferrule, gpu):
        device.compare(model, *feeds, flags=["--guard", "off"])
    kernels = gpu.report("inspect", model, "--shape", "x=2x41000", "--guard", "off")["kernels"]
    assert {kernel["tactic"] for kernel in kernels} & {"generic_select", "generic_sort"} == {"generic_select"}


def test_assignments_to_slices_and_masks_sort_nothing(ferrule: Ferrule, gpu: Ferrule, rng: Generator) -> None:
    """As PyTorch exports x[:, 1:-1:2] = u, x[2:, -1] = u and x[x > 0] = u; the last has constant indices."""
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["" : 18]>
    graph (float[m, n, 2] x) => (float[m, n, 2] strided, float[m, n, 2] edge, float[m, n, 2] masked, float[m, n, 2] few)
        <int64 zero = {0}, int64 one = {1}, int64 two = {2}, int64[3] column = {-1, 1, 1}, int64[3] row = {1, -1, 1},
         int64[1, 1, 1] last = {-1}, float nothing = {0}, int64[2, 2] places = {1, -2, 2, -2}> {
      shape = Shape(x)  m = Gather(shape, zero)  n = Gather(shape, one)  short = Sub(n, one)
      a = Range(zero, m, one)  b = Range(one, short, two)  c = Range(two, m, one)
      a3 = Reshape(a, column)  b3 = Reshape(b, row)  c3 = Reshape(c, column)
      both = Add(a3, b3)  full = Shape(both)  rows = Expand(a3, full)  columns = Expand(b3, full)
      i = Concat<axis = -1>(rows, columns)  old = GatherND(x, i)  u = Neg(old)  strided = ScatterND(x, i, u)
      tall = Shape(c3)  ends = Expand(last, tall)  j = Concat<axis = -1>(c3, ends)
      before = GatherND(x, j)  v = Exp(before)  edge = ScatterND(x, j, v)
      positive = Greater(x, nothing)  found = NonZero(positive)  k = Transpose(found)  again = NonZero(positive)
      l = Transpose(again)  chosen = GatherND(x, k)  w = CumSum(chosen, zero)  masked = ScatterND(x, l, w)
      pair = GatherND(x, places)  z = Abs(pair)  few = ScatterND(x, places, z)
    }""")
    feeds = [{"x": normal(rng, 3, 2, 2)}, {"x": normal(rng, 70, 9, 2)}, {"x": -np.ones((4, 4, 2), np.float32)}]
    for device in (ferrule, gpu):
        device.compare(model, *feeds)
    tactics = [kernel["tactic"] for kernel in gpu.report("inspect", model, "--guard", "off")["kernels"]]
    assert not {"generic_sort", "generic_scatter"} & {*tactics}


def test_assignments_to_every_third_row(ferrule: Ferrule, gpu: Ferrule, rng: Generator) -> None:
    """x[1::3] = u alone and then with the other rows, and x[3::3] = u, which leaves out the first."""
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["" : 18]>
    graph (float[6, n] x, float[2, n] u, float[1, n] v) => (float[6, n] some, float[6, n] all, float[6, n] late)
        <int64[2, 1] first = {0, 3}, int64[2, 1] second = {1, 4}, int64[2, 1] third = {-4, -1}, int64[1, 1] end = {3}> {
      a = Neg(u)  b = Exp(u)  some = ScatterND(x, second, u)  most = ScatterND(some, third, a)
      all = ScatterND(most, first, b)  late = ScatterND(x, end, v)
    }""")
    feeds = [{"x": normal(rng, 6, n), "u": normal(rng, 2, n), "v": normal(rng, 1, n)} for n in (1, 9)]
    for device in (ferrule, gpu):
        device.compare(model, *feeds)
