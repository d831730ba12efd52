"""The ranges that inputs get from their model: from the names of their axes, and from what the graph can take."""

import numpy as np
import onnx
import onnx.parser
import pytest
from harness import Array, Ferrule, make_model, onnxruntime_outputs
from onnx import helper
from single_node import normal

OPEN = 2**31 - 1


def parse(text: str, **names: str) -> onnx.ModelProto:
    """`names` renames dimensions, since the text format takes only identifiers."""
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 18]> graph {text}')
    for value in model.graph.input:
        for dim in value.type.tensor_type.shape.dim:
            if dim.dim_param in names:
                dim.dim_param = names[dim.dim_param]
    return model


def ones(*shape: int) -> Array:
    return np.ones(shape, np.float32)


def ranges(ferrule, subject, *flags):
    return {
        entry["name"]: (entry["min"], entry["opt"], entry["max"])
        for entry in ferrule.report("inspect", subject, *flags)["profiles"][0]
    }


def refusal(ferrule, engine, feed):
    return ferrule("run", engine, *ferrule.device_flags, *ferrule.input_flags(feed), status=1).stderr


def test_an_axis_with_no_known_limit_takes_any_size(ferrule: Ferrule) -> None:
    engine = ferrule.new_path(".engine")
    model = ferrule.save(parse("(float[batch, n] x) => (float[?, ?] y) { y = Neg(x) }"))
    done = ferrule("build", model, "-o", engine, *ferrule.build_flags)
    assert "input 'x' has no shape range; using 1x1 to *x*, tuned for 1x128" in done.stderr
    for shape in [(300, 2), (1, 70000)]:
        np.testing.assert_array_equal(ferrule.run(engine, {"x": ones(*shape)})[0], -ones(*shape))


def test_roles_of_axes(ferrule: Ferrule) -> None:
    model = parse("""(float[b, 3, h, w] picture, float[b, 1, q, k] attention_mask, float[b, t] audio,
                      float[b, 2, old, 4] keys, float[b, 2, 1, 4] key, float[2, c, 8] conv_cache, float[3, i, j] lone)
        => (float[?, ?, ?, ?] joined) { joined = Concat<axis = -2>(keys, key) }""")
    found = ranges(ferrule, model, "--guard", "off")
    assert found["picture"] == ([1, 3, 1, 1], [1, 3, 224, 224], [OPEN, 3, OPEN, OPEN])
    assert found["attention_mask"][:2] == ([1, 1, 1, 1], [1, 1, 128, 128])
    assert (found["audio"][1], found["lone"][1]) == ([1, 16000], [3, 224, 224])
    assert (found["keys"][0], found["conv_cache"][0]) == ([1, 2, 0, 4], [2, 0, 8])


DECODER = """(float[1, past] x, float[1, new] y, float[1, total] mask) => (float[?, ?] z, float[?, ?] all) {
  all = Concat<axis = 1>(x, y)  z = %s
}"""


@pytest.mark.parametrize(("name", "use"), [("past + new", "Mul(all, mask)"), ("total", "Concat<axis = 0>(all, mask)")])
def test_an_axis_is_a_sum_by_its_name_or_by_its_use(ferrule: Ferrule, name: str, use: str) -> None:
    model = parse(DECODER % use, total=name)
    engine = ferrule.build(model)
    assert ferrule.report("inspect", engine)["inputs"][2]["shape"] in ([1, "past + new"], [1, "new + past"])
    feed = {"x": ones(1, 0), "y": ones(1, 600), "mask": ones(1, 600) * 2}
    np.testing.assert_array_equal(ferrule.run(engine, feed)[0], onnxruntime_outputs(model, feed)[0])
    assert "input 'mask' is 4, but must be" in refusal(
        ferrule, engine, {"x": ones(1, 2), "y": ones(1, 3), "mask": ones(1, 4)}
    )


def test_an_exporters_past_plus_one_is_only_a_hint(ferrule: Ferrule) -> None:
    names = {"past": "past_sequence_length", "new": "sequence_length", "total": "past_sequence_length + 1"}
    engine = ferrule.build(parse(DECODER % "Mul(all, mask)", **names))
    assert [opt for _, opt, _ in ranges(ferrule, engine).values()] == [[1, 128], [1, 1], [1, 129]]
    assert ferrule.run(engine, {"x": ones(1, 2), "y": ones(1, 3), "mask": ones(1, 5)})[0].shape == (1, 5)


@pytest.mark.parametrize("name", ["None", "?"])
def test_placeholder_names_tie_nothing(ferrule: Ferrule, name: str) -> None:
    engine = ferrule.build(parse("(float[n, n] x) => (float[?, ?] y) { y = Transpose(x) }", n=name))
    assert ferrule.run(engine, {"x": ones(2, 5)})[0].shape == (5, 2)


def test_a_position_table_ends_a_length(ferrule: Ferrule, gpu: Ferrule) -> None:
    table = "<int64[1] zero = {0}, float[6] table = {1, 2, 3, 4, 5, 6}, int64 from = {2}, int64 step = {1}>"
    sliced = parse(
        f"(float[n] x) => (float[?] y) {table} {{ s = Shape(x)  t = Slice(table, zero, s)  [sum] y = Add(x, t) }}"
    )
    gathered = parse(f"""(float[n] x) => (float[?] y) {table} {{
      s = Shape(x)  n = Squeeze(s)  end = Add(n, from)  at = Range(from, end, step)  [look] y = Gather(table, at) }}""")
    for device, model, most, node in [(ferrule, sliced, 6, "sum"), (gpu, gathered, 4, "look")]:
        engine = device.build(model)
        assert ranges(device, engine)["x"] == ([1], [most], [most])
        assert f"the model itself sets that limit: node '{node}'" in refusal(device, engine, {"x": ones(most + 1)})


def test_convolutions_start_a_length_and_lengthen_the_tuned_one(ferrule: Ferrule, rng: np.random.Generator) -> None:
    nodes = [helper.make_node("Conv", [x, "w"], [y], strides=[5]) for x, y in ("xh", "hy")]
    model = make_model(nodes, {"x": ones(1, 1, 1)}, ["y"], {"w": normal(rng, 1, 1, 10)}, shapes={"x": [1, "c", "n"]})
    assert ranges(ferrule, model)["x"] == ([1, 1, 55], [1, 1, 1024], [1, 1, OPEN])
    flags = "--min-shape", "x=1x1x1", "--max-shape", "x=1x1x100"
    done = ferrule("build", ferrule.save(model), "-o", "e.engine", *ferrule.build_flags, *flags)
    assert "warning: the range of axis 2 of input 'x' starts at 55" in done.stderr
    assert "--max-shape x=1x1x101" in refusal(ferrule, "e.engine", {"x": ones(1, 1, 101)})


def test_the_tuned_shapes_pass_the_models_checks(ferrule: Ferrule) -> None:
    model = parse("""(float[?, ?] x, float[2, ?, 7] state) => (float[?, ?, ?] y)
        <int64[3] split = {0, -1, 7}, int64[1] one = {1}> {
      rows = Reshape(x, split)  mean = ReduceMean<keepdims = 0>(rows, one)  y = Add(state, mean)
    }""")
    found = ranges(ferrule, model)
    assert found["x"][1][1] % 7 == 0
    assert found["state"][1] == [2, 1, 7]


def test_the_flag_that_a_refusal_names_may_hold_an_open_end(ferrule: Ferrule) -> None:
    feed = {"x": np.ones((70, 9), np.float32)}
    model = make_model([helper.make_node("Neg", ["x"], ["y"])], feed, ["y"], shapes={"x": ["m", "n"]})
    engine = ferrule.build(model, "--min-shape", "x=1x1", "--max-shape", "x=*x8")
    assert "--max-shape x=*x9" in ferrule("run", engine, *ferrule.input_flags(feed), status=1).stderr
    np.testing.assert_array_equal(ferrule.run(ferrule.build(model, "--max-shape", "x=*x9"), feed)[0], -feed["x"])
    assert "only in its largest shape" in ferrule.refusal(model, "--opt-shape", "x=*x9")
