"""Shapes that vary, shapes that data decides, and inputs that are fixed when the engine is built."""

import random
import re
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import pytest
from harness import Array, Ferrule, onnxruntime_outputs


def parse(text: str) -> onnx.ModelProto:
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 18]> graph {text}')


def counting(*shape: int) -> Array:
    return np.arange(np.prod(shape), dtype=np.float32).reshape(shape)


def test_shape_arithmetic(ferrule: Ferrule) -> None:
    model = parse("""(float[n, m] x) => (int64[2] half, int64[2] third, int64[2] up, int64[2] rough, int64[2] rest,
                                         int32[2] chosen, int64[?] down, float[?, ?] flat)
        <float scale = {0.5}, float three = {3}, float odd = {0.7}, int64 four = {4}, int64 back = {-2},
            int64 zero = {0},
         int64[1] any = {-1}, int64[1] first = {0}> {
      shape = Shape(x)
      real = Cast<to = 1>(shape)
      a = Mul(real, scale)  b = Floor(a)  half = Cast<to = 7>(b)
      c = Div(real, three)  third = Cast<to = 7>(c)
      d = Ceil(c)  up = Cast<to = 7>(d)
      e = Mul(real, odd)  rough = Cast<to = 7>(e)
      f = Sub(four, shape)  g = Div(f, back)  rest = Mod(g, four)
      h = Less(shape, four)  i = Where(h, f, g)  chosen = Cast<to = 6>(i)
      count = ReduceProd<keepdims = 0>(shape)  down = Range(count, zero, back)
      rows = Gather(half, first)  j = Max(rows, any)  k = Abs(any)  l = Max(j, k)  target = Concat<axis = 0>(k, any)
      flat = Reshape(x, target)
    }""")
    ferrule.compare(model, *({"x": counting(n, m)} for n, m in [(1, 3), (4, 10), (7, 9), (30, 2)]))


def test_inputs_that_hold_shapes_stay_dynamic(ferrule: Ferrule) -> None:
    model = parse("""(float[n, 6] x, int64[3] shape, int64[1] start, int64[1] end, int64[1] step, int64[4] pads,
                      int64[2] times, float limit)
        => (float[?, ?, ?] reshaped, float[?, ?] sliced, float[?, ?] padded, float[?, ?] edged, float[?, ?] tiled,
            float[?, ?] filled, float[?, ?] spread, float[?] range)
        <int64[1] axis = {1}, float from = {0.5}, float by = {0.25}> {
      reshaped = Reshape(x, shape)
      sliced = Slice(x, start, end, axis, step)
      padded = Pad(x, pads)
      edged = Pad<mode = "edge">(x, pads)
      tiled = Tile(x, times)
      filled = ConstantOfShape<value = float[1] {2}>(times)
      spread = Expand(limit, times)
      range = Range(from, limit, by)
    }""")
    most = np.iinfo(np.int64).max
    rows = [
        (2, [0, -1, 2], [1], [most], [2], [0, 1, 2, 0], [1, 2], 2.0),
        (4, [2, 3, 4], [-1], [-most], [-1], [1, -2, 0, 3], [3, 1], 0.0),
        (1, [-1, 0, 1], [5], [2], [1], [0, 0, 0, 0], [0, 2], 0.6),
    ]
    names = ["shape", "start", "end", "step", "pads", "times"]
    feeds = [
        {
            "x": counting(n, 6),
            "limit": np.array(limit, np.float32),
            **dict(zip(names, map(np.array, rest), strict=True)),
        }
        for n, *rest, limit in rows
    ]
    ferrule.compare(model, *feeds)


def test_a_wrong_shape_in_the_data_stops_the_run(ferrule: Ferrule) -> None:
    model = parse("(float[2, 3] x, int64[2] shape) => (float[?, ?] y) { [fold] y = Reshape(x, shape) }")
    flags = ferrule.input_flags({"x": counting(2, 3), "shape": np.array([4, 2])})
    assert "fold" in ferrule("run", ferrule.save(model), *ferrule.build_flags, *flags, status=1).stderr


def test_an_input_that_decides_an_axis_is_fixed_and_checked(ferrule: Ferrule) -> None:
    model = parse("""(float[2, 3] x, int32[1] axis) => (float[?] y) {
      wide = Cast<to = 7>(axis)
      y = ReduceSum<keepdims = 0>(x, wide)
    }""")
    assert "input 'axis' must be known" in ferrule.refusal(model)
    feed = {"x": counting(2, 3), "axis": np.array([1], np.int32)}
    samples = ferrule.new_path()
    samples.mkdir()
    np.savez(samples / "one.npz", x=feed["x"], axis=feed["axis"])
    engine = ferrule.build(model, "--samples", samples)
    np.testing.assert_array_equal(ferrule.run(engine, feed)[0], [3, 12])
    other = ferrule.input_flags({**feed, "axis": np.array([0], np.int32)})
    assert "input 'axis'" in ferrule("run", engine, *ferrule.device_flags, *other, status=1).stderr


PAIR = "(float[batch, 3] a, float[batch, 3] b) => (float[batch, 3] y) { y = Add(a, b) }"


def test_axes_of_one_name_share_a_range(ferrule: Ferrule) -> None:
    engine = ferrule.build(parse(PAIR), "--min-shape", "a=1x3", "--opt-shape", "a=2x3", "--max-shape", "a=100x3")
    feed = {"a": counting(100, 3), "b": counting(100, 3)}
    np.testing.assert_array_equal(ferrule.run(engine, feed)[0], 2 * feed["a"])
    unequal = ferrule.input_flags({"a": counting(2, 3), "b": counting(3, 3)})
    assert "batch" in ferrule("run", engine, *ferrule.device_flags, *unequal, status=1).stderr


@pytest.mark.parametrize(("shape", "words"), [("a=2x4", "?x3"), ("a=2", "?x3"), ("c=2x3", "'a', 'b'")])
def test_ranges_that_contradict_the_model(ferrule: Ferrule, shape: str, words: str) -> None:
    assert words in ferrule.refusal(parse(PAIR), "--min-shape", shape, "--opt-shape", shape, "--max-shape", shape)


def test_exported_shape_arithmetic_costs_nothing_at_run_time(ferrule: Ferrule, tmp_path: Path) -> None:
    model = parse("""(float[batch, length, 8] x) => (float[?, ?, ?, ?] heads, float[?, ?] places, float[?, ?, ?] half)
        <int64[1] zero = {0}, int64[1] one = {1}, int64[1] any = {-1}, int64[1] four = {4}, float scale = {0.5},
         int64 start = {0}, int64 step = {1}> {
      shape = Shape(x)  batch = Gather(shape, zero)  length = Slice(shape, one, any)
      target = Concat<axis = 0>(batch, length, any, four)  heads = Reshape(x, target)
      count = Squeeze(length)  range = Range(start, count, step)  real = Cast<to = 1>(range)
      wanted = Concat<axis = 0>(batch, any)  open = Equal(wanted, any)  full = Where(open, one, wanted)
      places = Expand(real, full)
      a = Cast<to = 1>(length)  b = Mul(a, scale)  c = Floor(b)  end = Cast<to = 7>(c)  half = Slice(x, zero, end, one)
    }""")
    feeds = [{"x": counting(n, m, 8)} for n, m in [(1, 2), (3, 7)]]
    ferrule.compare(model, *feeds, flags=["--dump", tmp_path / "dump"])
    imported = min((tmp_path / "dump").iterdir()).read_text()
    assert "[batch, length, 2, 4]" in imported and "[batch, div(length, 2), 8]" in imported
    assert not re.search(r"\b(read|check)\b", imported)


def test_float_arithmetic_on_shapes_is_exact_bounded_and_needs_no_read(ferrule: Ferrule, tmp_path: Path) -> None:
    model = parse("""(float[1, 1, h, w] x) => (float[1, 1, ?, ?] y, int64[2] near, int64[2] side, int32[1] area)
        <float short = {24}, float long = {41.3}, float[2] ones = {1, 1}, float odd = {0.7}> {
      sides = Shape<start = 2>(x)  real = Cast<to = 1>(sides)  least = ReduceMin(real)  most = ReduceMax(real)
      inverse = Reciprocal(least)  a = Mul(inverse, short)  b = Div(long, most)  scale = Min(a, b)
      scales = Concat<axis = 0>(ones, scale, scale)  y = Resize(x, , scales)
      c = Mul(real, odd)  d = Round(c)  near = Cast<to = 7>(d)
      e = Sqrt(real)  f = Ceil(e)  side = Cast<to = 7>(f)
      narrow = Cast<to = 6>(sides)  area = ReduceProd(narrow)
    }""")
    feeds = [{"x": np.ones((1, 1, h, w), np.float32)} for h, w in [(5, 15), (49, 47), (35, 36), (41, 90), (3, 3)]]
    engine = ferrule.build(model, "--dump", tmp_path / "dump")
    for feed in feeds:
        for got, wanted in zip(ferrule.run(engine, feed), onnxruntime_outputs(model, feed), strict=True):
            np.testing.assert_array_equal(got, wanted)
    assert not re.search(r"\bread\b", min((tmp_path / "dump").iterdir()).read_text())


def test_a_float_that_cannot_hold_an_open_extent_stops_the_run(ferrule: Ferrule) -> None:
    model = parse("""(bool[n] x) => (int64[1] y) <float k = {4097}> {
      n = Shape(x)  real = Cast<to = 1>(n)  scaled = Mul(real, k)  y = Cast<to = 7>(scaled)
    }""")
    exact, rounded = ({"x": np.zeros(n, bool)} for n in (8192, 4099))
    engine = ferrule.build(model)
    assert ferrule.run(engine, exact)[0] == 8192 * 4097
    assert (
        "--max-shape" in ferrule("run", engine, *ferrule.device_flags, *ferrule.input_flags(rounded), status=1).stderr
    )
    ferrule.compare(model, exact, rounded, rtol=0, atol=0)


@pytest.mark.parametrize("seed", range(20))
def test_random_shape_arithmetic(ferrule: Ferrule, seed: int) -> None:
    choose = random.Random(seed).choice
    numbers: dict[str, list[float]] = {"int": [-7, -2, -1, 1, 2, 3, 8], "float": [-3, -0.5, 0.25, 0.3, 1, 2, 3]}
    lines = ["int0 = Shape(x)", "float0 = Cast<to = 1>(int0)"]
    names = {"int": ["int0"], "float": ["float0"]}
    for step in range(1, 40):
        kind, name = choose(["int", "float"]), f"v{step}"
        a, b, number = choose(names[kind][-6:]), choose(names[kind]), choose(numbers[kind])
        lines.append(f"k{step} = Constant<value_{kind} = {number if kind == 'int' else float(number)}>()")
        forms = [f"{op}({a}, k{step})" for op in ("Add", "Sub", "Mul", "Div", "Max", "Mod<fmod = 1>")]
        forms += [f"{op}({a}, {b})" for op in ("Add", "Sub", "Min")] + [f"Neg({a})", f"Abs({a})", f"Sign({a})"]
        forms += [f"Gather({a}, swap)", f"Where(t{step}, {a}, k{step})", f"Mul({a}, {kind}0)", f"Div({a}, {kind}0)"]
        if kind == "int":
            forms += [f"Mod({a}, k{step})", f"Cast<to = 7>(t{step})", *[f"Cast<to = 7>({names['float'][-1]})"] * 6]
        else:
            forms += [f"Floor({a})", f"Ceil({a})", f"Cast<to = 1>({choose(names['int'])})"] * 2
        lines.append(f"t{step} = {choose(['Less', 'Equal', 'GreaterOrEqual'])}({a}, {b})")
        lines.append(f"{name} = {choose(forms)}")
        names[kind].append(name)
    outputs = ", ".join(f"int64[2] {name}" for name in names["int"])
    model = parse(f"(float[n, m] x) => ({outputs}) <int64[2] swap = {{1, 0}}> {{ {'  '.join(lines)} }}")
    ferrule.compare(
        model, *({"x": counting(n, m)} for n, m in [(1, 1), (2, 9), (7, 3), (12, 12), (25, 6)]), rtol=0, atol=0
    )
