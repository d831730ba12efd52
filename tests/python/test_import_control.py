"""If, Loop, Scan, functions, sequences and optionals, against ONNX Runtime."""

import numpy as np
import onnx
import onnx.parser
import pytest
from harness import Array, Ferrule


def parse(text: str, opset: int = 18) -> onnx.ModelProto:
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : {opset}, "local" : 1]> graph {text}')


def counting(*shape: int) -> Array:
    return np.arange(np.prod(shape), dtype=np.float32).reshape(shape)


def test_branches_that_differ_in_size(ferrule: Ferrule) -> None:
    model = parse("""(float[n] x, bool flag) => (float[?] y, float[?] joined) {
      y, list = If(flag) <
        then_branch = yes () => (float[?] twice, seq(float[?]) two) {
          twice = Concat<axis = 0>(x, x)  two = SequenceConstruct(twice, x) },
        else_branch = no () => (float[?] same, seq(float[?]) one) { same = Neg(x)  one = SequenceConstruct(same) }>
      joined = ConcatFromSequence<axis = 0>(list)
    }""")
    ferrule.compare(model, *({"x": counting(n), "flag": np.array(flag)} for n in (2, 5) for flag in (True, False)))


def test_a_branch_on_a_shape_that_decides_a_rank(ferrule: Ferrule) -> None:
    model = parse("""(float[2, n] x) => (float[] y) <int64[1] one = {1}> {
      width = Shape<start = 1>(x)  thin = Equal(width, one)
      y = If(thin) <then_branch = yes () => (float[2] a) { a = Squeeze(x, one) },
                    else_branch = no () => (float[2, n] b) { b = Neg(x) }>
    }""")
    ferrule.expect(model, ({"x": counting(2, 1)}, [counting(2)]))
    engine = ferrule.build(
        model, "--min-shape", "x=2x1", "--opt-shape", "x=2x4", "--max-shape", "x=2x8", "--guard", "off"
    )
    np.testing.assert_array_equal(ferrule.run(engine, {"x": counting(2, 3)})[0], -counting(2, 3))
    flags = ferrule.input_flags({"x": counting(2, 1)})
    assert "other branch" in ferrule("run", engine, *ferrule.device_flags, *flags, status=1).stderr


SQUEEZE_DIM = """extent = Shape<start = {axis}, end = {end}>({x})  thin = Equal(extent, one)
    {y} = If(thin) <then_branch = yes () => (float[] a) <int64[1] axis = {{{axis}}}> {{ a = Squeeze({x}, axis) }},
                    else_branch = no () => (float[] b) {{ b = Identity({x}) }}>"""


def test_squeeze_without_axes_where_the_ranks_meet_again(ferrule: Ferrule) -> None:
    model = parse("""(float[n, m, 1, 3] x, float[n, m, 3] z) => (float[n, m, 3] y, float[?] flat)
        <int64[1] any = {-1}> {
      loose = local.squeezed(x)  apart = Neg(z)  shape = Shape(loose)  again = Reshape(loose, shape)
      flat = Reshape(again, any)  back = Shape(z)  same = Reshape(again, back)  y = Add(apart, same)
    }
    <domain: "local", opset_import: ["" : 18]> squeezed (a) => (b) { c = Squeeze(a)  b = Relu(c) }""")
    sizes = [(1, 1), (1, 4), (3, 1), (2, 5)]
    ferrule.compare(model, *({"x": counting(n, m, 1, 3), "z": counting(n, m, 3) * 2} for n, m in sizes))


def test_squeeze_without_axes_that_reaches_an_output(ferrule: Ferrule) -> None:
    engine = ferrule.build(parse("(float[n, 1] x) => (float[n] y) { y = Squeeze(x) }"))
    assert ferrule.run(engine, {"x": counting(3, 1)})[0].shape == (3,)
    flags = ferrule.input_flags({"x": counting(1, 1)})
    assert "rank of an output" in ferrule("run", engine, *ferrule.device_flags, *flags, status=1).stderr


def test_a_squeeze_of_rows_that_data_selects(ferrule: Ferrule) -> None:
    model = parse(f"""(float[4, 2] x, bool[4] keep) => (float[?] y) <int64[1] one = {{1}}, int64[1] any = {{-1}}> {{
      rows = Compress<axis = 0>(x, keep)  {SQUEEZE_DIM.format(x="rows", y="loose", axis=0, end=1)}
      turned = Transpose(loose)  y = Reshape(turned, any)
    }}""")
    masks = [[1, 0, 1, 1], [0, 1, 0, 0], [1, 1, 1, 1]]
    ferrule.compare(model, *({"x": counting(4, 2), "keep": np.array(mask, bool)} for mask in masks))


def test_branches_that_need_different_shapes(ferrule: Ferrule) -> None:
    def branch(name: str, span: int) -> str:
        return f"""{name} () => (float[] out) <float[2, 2] w = {{1, 2, 3, 4}}> {{
          frames = AveragePool<kernel_shape = [{span}], strides = [{span}]>(x)
          {SQUEEZE_DIM.format(x="frames", y="loose", axis=2, end=3)}  out = Gemm(loose, w) }}"""

    model = parse(f"""(float[n, 2, m] x, bool wide) => (float[n, 2] y) <int64[1] one = {{1}}> {{
      y = If(wide) <then_branch = {branch("long", 8)}, else_branch = {branch("short", 4)}>
    }}""")
    engine = ferrule.build(model, "--guard", "off")
    for length, wide in [(8, True), (4, False)]:
        x = counting(3, 2, length)
        got = ferrule.run(engine, {"x": x, "wide": np.array(wide)})[0]
        np.testing.assert_allclose(got, x.mean(2) @ counting(5)[1:].reshape(2, 2))
    flags = ferrule.input_flags({"x": counting(3, 2, 8), "wide": np.array(False)})
    assert "(Gemm)" in ferrule("run", engine, *ferrule.device_flags, *flags, status=1).stderr


def test_an_invalid_branch_fails_only_when_it_runs(ferrule: Ferrule) -> None:
    model = parse("""(float[2, 3] x, bool flag) => (float[?, ?] y) {
      y = If(flag) <then_branch = yes () => (float[] a) { [square] a = MatMul(x, x) },
                    else_branch = no () => (float[] b) { b = Neg(x) }>
    }""")
    engine = ferrule.build(model, "--guard", "off")
    np.testing.assert_array_equal(
        ferrule.run(engine, {"x": counting(2, 3), "flag": np.array(False)})[0], -counting(2, 3)
    )
    flags = ferrule.input_flags({"x": counting(2, 3), "flag": np.array(True)})
    assert "'square'" in ferrule("run", engine, *ferrule.device_flags, *flags, status=1).stderr


def test_a_loop_that_grows_its_state_and_stops_early(ferrule: Ferrule) -> None:
    model = parse("""(float[1, 2] x, int64 trips, float bound)
        => (float[?, 2] grown, float[?, 2] lagging, float[?] sums)
        <bool go = {1}> {
      grown, lagging, sums = Loop(trips, go, x, x) <body = step (int64 i, bool c, float[?, 2] state, float[?, 2] old)
          => (bool more, float[?, 2] next, float[?, 2] previous, float sum) {
        count = Cast<to = 1>(i)  row = Add(x, count)  next = Concat<axis = 0>(state, row)  previous = Identity(state)
        sum = ReduceSum<keepdims = 0>(next)  more = Less(sum, bound)
      }>
    }""")
    cases = [(4, 1e9), (100, 30), (1, 0), (0, 5), (np.iinfo(np.int64).max, 12)]
    feeds = [{"x": counting(1, 2), "trips": np.array(n), "bound": np.array(b, np.float32)} for n, b in cases]
    ferrule.compare(model, *feeds)


def test_nested_loops_and_a_scan_output_sized_by_data(ferrule: Ferrule) -> None:
    model = parse("""(float[n, 4] x, int64[1] width) => (float[4] total, float[?, ?] heads)
        <float[4] zeros = {0, 0, 0, 0}, int64[1] zero = {0}, int64 one = {1}> {
      shape = Shape<end = 1>(x)  rows = Squeeze(shape)
      total, heads = Loop(rows, "", zeros) <body = outer (int64 i, bool c, float[4] sum)
          => (bool d, float[4] s, float[?] head) {
        d = Identity(c)  row = Gather(x, i)  times = Add(i, one)  head = Slice(row, zero, width)
        s = Loop(times, "", sum) <body = inner (int64 j, bool e, float[4] part) => (bool f, float[4] more) {
          f = Identity(e)  more = Add(part, row)
        }>
      }>
    }""")
    ferrule.compare(model, *({"x": counting(n, 4), "width": np.array([w])} for n, w in [(3, 2), (1, 4), (5, 1)]))


def test_scan_axes_and_directions(ferrule: Ferrule) -> None:
    model = parse("""(float[2] start, float[2, n] a, float[n, 2] b)
        => (float[2] last, float[2, n] up, float[n, 2] down) {
      last, up, down = Scan(start, a, b) <num_scan_inputs = 2, scan_input_axes = [-1, 0],
          scan_input_directions = [0, 1],
          scan_output_axes = [1, 0], scan_output_directions = [0, 1],
          body = step (float[2] state, float[2] p, float[2] q) => (float[2] next, float[2] r, float[2] s) {
        s = Mul(p, q)  next = Add(state, s)  r = Neg(next)
      }>
    }""")
    ferrule.compare(model, *({"start": counting(2), "a": counting(2, n), "b": counting(n, 2)} for n in (1, 4)))


def test_scan_of_opset_8_with_lengths(ferrule: Ferrule) -> None:
    text = """(int64[2] lengths, float[2, 2] start, float[2, 3, 2] x) => (float[2, 2] last, float[2, 3, 2] all) {
      last, all = Scan(lengths, start, x) <num_scan_inputs = 1, directions = [1],
          body = step (float[2] state, float[2] p)
              => (float[2] next, float[2] r) { next = Add(state, p)  r = Neg(next) }>
    }"""
    feeds = [{"lengths": np.array(n), "start": counting(2, 2), "x": counting(2, 3, 2)} for n in ([3, 3], [1, 2])]
    ferrule.compare(parse(text, opset=8), *feeds)


def test_a_scan_that_takes_no_step(ferrule: Ferrule) -> None:
    text = """(float[2, 2] start, float[2, 0, 2] x) => (float[2, 2] last) {
      last = Scan("", start, x) <num_scan_inputs = 1,
          body = step (float[2] state, float[2] p) => (float[2] next) { next = Add(state, p) }>
    }"""
    ferrule.expect(parse(text, opset=8), ({"start": counting(2, 2), "x": counting(2, 0, 2)}, [counting(2, 2)]))


def test_a_sequence_filled_by_a_loop(ferrule: Ferrule) -> None:
    model = parse("""(float[2, 5, 3] x, int64 trips, int64 place)
        => (float[2, ?, 3] joined, float[2, ?, 3] picked, seq(float[2, ?, 3]) edited, float[2, ?, 3] stacked,
            int64 length)
        <int64[1] zero = {0}, int64[1] one = {1}, int64 first = {0}> {
      empty = SequenceEmpty()
      prefixes, columns = Loop(trips, "", empty, empty) <body = step (int64 i, bool c, seq(float[]) a, seq(float[]) b)
          => (bool d, seq(float[]) longer, seq(float[]) wider) {
        d = Identity(c)  end = Add(i, one)  prefix = Slice(x, zero, end, one)  longer = SequenceInsert(a, prefix)
        column = Gather<axis = 1>(x, i)  wider = SequenceInsert(b, column, first)
      }>
      joined = ConcatFromSequence<axis = 1>(prefixes)
      stacked = ConcatFromSequence<axis = -2, new_axis = 1>(columns)
      picked = SequenceAt(prefixes, place)
      shorter = SequenceErase(prefixes, place)
      edited = SequenceInsert(shorter, x, first)
      length = SequenceLength(shorter)
    }""")
    cases = [(4, 2), (3, -1), (1, 0), (5, -4)]
    ferrule.compare(model, *({"x": counting(2, 5, 3), "trips": np.array(n), "place": np.array(p)} for n, p in cases))


def test_splitting_an_extent_that_varies(ferrule: Ferrule) -> None:
    model = parse("""(float[2, n] x, int64 each)
        => (seq(float[2]) columns, seq(float[2, ?]) pieces, seq(float[?, 2]) mapped) {
      columns = SplitToSequence<axis = 1, keepdims = 0>(x)
      pieces = SplitToSequence<axis = 1>(x, each)
      mapped = SequenceMap(pieces) <body = flip (float[2, ?] piece)
          => (float[?, 2] flipped) { flipped = Transpose(piece) }>
    }""")
    ferrule.compare(model, *({"x": counting(2, n), "each": np.array(each)} for n, each in [(7, 3), (4, 2), (1, 5)]))


@pytest.mark.parametrize("place", [2, -3])
def test_a_position_outside_the_sequence_stops_the_run(ferrule: Ferrule, place: int) -> None:
    model = parse("(float[2] x, int64 i) => (float[2] y) { s = SequenceConstruct(x, x)  y = SequenceAt(s, i) }")
    flags = ferrule.input_flags({"x": counting(2), "i": np.array(place)})
    assert "outside the sequence" in ferrule("run", ferrule.save(model), *ferrule.build_flags, *flags, status=1).stderr


def test_an_optional_that_data_fills(ferrule: Ferrule) -> None:
    model = parse("""(float[2] x, bool flag) => (float[2] y) {
      maybe = If(flag) <then_branch = yes () => (optional(float[2]) some) { some = Optional(x) },
                        else_branch = no () => (optional(float[2]) none) { none = Optional<type = float[2]>() }>
      has = OptionalHasElement(maybe)
      y = If(has) <then_branch = yes () => (float[2] a) { a = OptionalGetElement(maybe) },
                   else_branch = no () => (float[2] b) { b = Neg(x) }>
    }""")
    ferrule.compare(model, *({"x": counting(2) + 1, "flag": np.array(flag)} for flag in (True, False)))


def test_functions_with_attributes_defaults_and_absent_inputs(ferrule: Ferrule) -> None:
    model = parse("""(float[4] x) => (float[4] given, float[4] usual) <float top = {1}> {
      given = local.Outer<slope = 0.5>(x, top)
      usual = local.Outer(x)
    }
    <domain: "local", opset_import: ["" : 18, "local" : 1]>
    Outer <slope> (x, top) => (y) { t = local.Inner<leak: float = @slope>(x)  y = Clip(t, "", top) }
    <domain: "local", opset_import: ["" : 18]>
    Inner <leak: float = 0.25> (x) => (t) { t = LeakyRelu<alpha: float = @leak>(x) }""")
    x = np.array([-4, -1, 0.5, 3], np.float32)
    expected = [np.array(row, np.float32) for row in ([-2, -0.5, 0.5, 1], [-1, -0.25, 0.5, 3])]
    ferrule.expect(model, ({"x": x}, expected))


def test_dropout_draws_afresh_in_each_iteration(ferrule: Ferrule) -> None:
    model = parse("""(float[4000] x) => (float[2, 4000] y) <int64 trips = {2}, float ratio = {0.25}, bool on = {1}> {
      y = Loop(trips, "") <body = step (int64 i, bool c) => (bool d, float[4000] kept) {
        d = Identity(c)  kept = Dropout<seed = 3>(x, ratio, on)
      }>
    }""")
    kept = ferrule.run(model, {"x": np.ones(4000, np.float32)})[0] != 0
    assert abs(kept.mean() - 0.75) < 0.025
    assert abs((kept[0] & kept[1]).mean() - 0.75**2) < 0.04
