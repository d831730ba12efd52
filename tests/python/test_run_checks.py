"""Faults that engines find while they run: FP16 overflow, indices out of range, division by zero, narrowed types."""

import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from harness import Feed, Ferrule, make_model, onnxruntime_outputs
from onnx import TensorProto, helper

node = helper.make_node
HALF = ("--precision", "fp16")
VALUE_FAULT = 12
ROOT = Path(__file__).resolve().parents[2]


@pytest.fixture(params=["cpu", "gpu"])
def either(request, ferrule: Ferrule, gpu: Ferrule) -> Ferrule:
    return gpu if request.param == "gpu" else ferrule.on("cpu")


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype("f")


def fault(ferrule: Ferrule, engine: Path, feed: Feed) -> str:
    return ferrule("run", engine, *ferrule.device_flags, *ferrule.input_flags(feed), status=1).stderr


def three_kinds() -> tuple[onnx.ModelProto, Feed]:
    """An overflow of `h` would be hidden by the ReLU and the ArgMax."""
    nodes = [
        node("Gather", ["table", "ids"], ["e"], "embed"),
        node("Add", ["e", "x"], ["sum"]),
        node("MatMul", ["sum", "a"], ["h"], "widen"),
        node("MatMul", ["h", "b"], ["g"]),
        node("Relu", ["g"], ["y"]),
        node("ArgMax", ["y"], ["best"], axis=1),
        node("Div", ["ids", "n"], ["q"], "divide"),
    ]
    feed = {"x": normal(4, 32), "ids": np.array([0, 9, -10, 3]), "n": np.array([1, 2, 3, -1])}
    weights = {"table": normal(10, 32, seed=1), "a": normal(32, 40, seed=2) * 50, "b": normal(40, 16, seed=3) / 300}
    return make_model(nodes, feed, ["y", "best", "q"], weights), feed


@pytest.mark.slow
@pytest.mark.kernels
@pytest.mark.parametrize("tier", ["hopper", "portable"])
def test_faults_are_reported_from_a_replayed_graph(gpu: Ferrule, tier: str) -> None:
    model, good = three_kinds()
    kinds = [
        ({"x": good["x"] * 300}, "node 'widen' (MatMul): a value of tensor 'h' overflows FP16"),
        ({"ids": np.array([0, 10, 1, 2])}, "node 'embed' (Gather): an index in 'ids' is out of range for 'table'"),
        ({"n": np.array([1, 1, 0, 1])}, "node 'divide' (Div): an integer is divided by zero, which 'n' holds"),
    ]
    files = [gpu.new_path(".npz") for _ in range(len(kinds) + 1)]
    for file, change in zip(files, [{}, *(change for change, _ in kinds)], strict=True):
        np.savez(file, **good | change)
    engine = gpu.build(model, *HALF, "--tier", tier, "--samples", files[0])
    environment = gpu.environment | {"PYTHONPATH": str(ROOT / "python"), "STANDIN_STRICT": "0"}
    command = [sys.executable, Path(__file__).with_name("fault_replay.py"), engine, *files]
    done = subprocess.run(command, capture_output=True, text=True, env=environment, check=False)
    assert done.returncode == 0 and "stand-in:" not in done.stderr, done.stderr
    result = json.loads(done.stdout)
    for got, wanted in zip(result["first"], onnxruntime_outputs(model, good), strict=True):
        np.testing.assert_allclose(got, wanted, atol=0.03)
    for report, (_, message) in zip(result["reports"], kinds, strict=True):
        assert report["queued"][0] == 0 and report["nan"]
        assert report["status"][0] == VALUE_FAULT and report["status"][1].startswith(message)
        assert report["again"][0] == 0 and report["recovers"]
        assert report["next"][0] == VALUE_FAULT and "an earlier run" in report["next"][1]
        assert message in report["next"][1] and report["recovers_again"]
    assert len(result["log"]) == 2 * len(kinds) + 1 and kinds[0][1] in result["log"][-1]


def test_only_finite_values_overflow(gpu: Ferrule) -> None:
    model, good = three_kinds()
    engine = gpu.build(model, *HALF)
    assert "tensor 'sum' overflows FP16" in fault(gpu, engine, good | {"x": np.full((4, 32), 65530, "f")})
    assert "--pin 'widen=tf32'" in fault(gpu, engine, good | {"x": good["x"] * -300})
    x = good["x"].copy()
    x[1, 0], x[2, 5] = np.inf, np.nan
    y = gpu.run(engine, good | {"x": x})[0]
    np.testing.assert_array_equal(y[[0, 3]], gpu.run(engine, good)[0][[0, 3]])
    assert np.isnan(y[2]).all() and not np.isfinite(y[1]).all()
    # An infinity in one row does not hide an overflow in another.
    x[3] *= 300
    assert "overflows FP16" in fault(gpu, engine, good | {"x": x})


@pytest.mark.parametrize(("op", "sides"), [("MatMul", 1), ("MatMul", 2), ("Conv", 2)])
def test_the_pins_that_a_fault_names_cure_it(gpu: Ferrule, op: str, sides: int) -> None:
    """Two layers of one tensor run as one, and only the first overflows."""
    shape = (16, 16, 1, 1) if op == "Conv" else (16, 16)
    feed = {"x": normal(1, 16, 4, 16)}
    nodes, weights = [], {}
    for i, gain in enumerate([100, 1][:sides]):
        nodes += [node(op, ["x", f"w{i}"], [f"h{i}"], f"side{i}"), node(op, [f"h{i}", f"v{i}"], [f"y{i}"], f"end{i}")]
        weights |= {f"w{i}": normal(*shape, seed=i) * gain, f"v{i}": normal(*shape, seed=i + 2) / 100}
    model, large = make_model(nodes, feed, [f"y{i}" for i in range(sides)], weights), {"x": feed["x"] * 500}
    message = fault(gpu, gpu.build(model, *HALF), large)
    assert all(f"node 'side{i}'" in message and f"tensor 'h{i}'" in message for i in range(sides))
    cured = gpu.build(model, *HALF, *(f"--pin={pin}" for pin in re.findall("--pin '(.*?)'", message)))
    for actual, expected in zip(gpu.run(cured, large), onnxruntime_outputs(model, large), strict=True):
        np.testing.assert_allclose(actual, expected, atol=3e-3 * np.abs(expected).max())


def test_a_picture_that_overflows_is_a_fault(gpu: Ferrule) -> None:
    feed = {"x": normal(1, 3, 16, 16)}
    conv = node("Conv", ["x", "w"], ["y"], "stem", pads=[1] * 4, strides=[2, 2])
    engine = gpu.build(make_model([conv], feed, ["y"], {"w": normal(16, 3, 3, 3)}), *HALF)
    feed["x"][0, 0, 7, 9], feed["x"][0, 2, 7, 9] = np.inf, np.nan
    gpu("run", engine, *gpu.device_flags, *gpu.input_flags(feed))
    feed["x"][0, 1, 7, 9] = -65520
    assert "tensor 'x' overflows FP16" in fault(gpu, engine, feed)


@pytest.mark.parametrize(
    ("gain", "norm", "checked"),
    [(1, {}, False), (100, {}, True), (1, {"epsilon": 0.0}, True), (1, {"axis": 0}, True)],
    ids=["bounded", "large_weights", "no_epsilon", "other_axes"],
)
def test_a_normalised_row_is_checked_unless_the_weights_bound_it(gpu: Ferrule, gain, norm, checked) -> None:
    feed, signs = {"x": normal(4, 1024)}, np.sign(normal(1024, 16, seed=1))
    nodes = [
        node("LayerNormalization", ["x", "ones"], ["n"], **norm),
        node("MatMul", ["n", "a"], ["h"]),
        node("Relu", ["h"], ["r"]),
        node("MatMul", ["r", "b"], ["y"]),
    ]
    weights = {"ones": np.ones(1024, "f"), "a": gain * signs, "b": normal(16, 8, seed=2)}
    if "axis" in norm:  # One row of many may then hold all the energy.
        feed = {"x": normal(512, 1024)}
    engine = gpu.build(make_model(nodes, feed, ["y"], weights), *HALF, "--level", 0, "--guard", "off")
    assert (b"tensor 'r' overflows FP16" in engine.read_bytes()) == checked
    if gain > 1:
        feed["x"][2] = signs[:, 5]
        assert "tensor 'r' overflows FP16" in fault(gpu, engine, feed)


def test_every_operator_that_takes_indices_checks_them(either: Ferrule) -> None:
    good = {
        "elements": np.array([[0, 4, -5]] * 3),
        "tuples": np.array([[2, 4], [-3, 0]]),
        "places": np.array([[0, 1, 2, -1, -3]]),
        "rows": np.array([[2]]),
        "labels": np.array([0, -100, 4]),
        "starts": np.array([0, 3, 1]),
        "divisor": np.array([3, -2], np.int32),
    }
    nodes = [
        node("GatherElements", ["x", "elements"], ["a"], axis=1),
        node("GatherND", ["x", "tuples"], ["b"]),
        node("ScatterElements", ["x", "places", "row"], ["c"], reduction="add"),
        node("ScatterND", ["x", "rows", "row"], ["d"]),
        node("NegativeLogLikelihoodLoss", ["x", "labels"], ["e"], ignore_index=-100),
        node("TensorScatter", ["x", "update", "starts"], ["f"], axis=1),
        node("Mod", ["seven", "divisor"], ["g"]),
    ]
    constants = {"x": normal(3, 5), "row": normal(1, 5), "update": normal(3, 2), "seven": np.int32(7)}
    model = make_model(nodes, good, list("abcdefg"), constants, opset=24)
    engine = either.build(model, "--guard", "off")
    for got, wanted in zip(either.run(engine, good), onnxruntime_outputs(model, good), strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-6)
    # The tuple (0, 7) has a place in the flattened data, and a label or a start cannot count from the end.
    bad = [("elements", -6), ("tuples", 7), ("places", 3), ("rows", 2**32), ("labels", -1), ("starts", 4)]
    for name, value in [*bad, ("starts", -1), ("divisor", 0)]:
        changed = good[name].copy()
        changed.flat[min(1, changed.size - 1)] = value
        assert f"'{name}'" in fault(either, engine, good | {name: changed})


def test_a_value_must_fit_the_type_that_it_is_exchanged_in(either: Ferrule) -> None:
    good = {"i": np.array([0, 255], np.int32), "x": np.array([65504, -np.inf], "f")}
    model = make_model([node("Identity", ["i"], ["j"]), node("Neg", ["x"], ["y"])], good, ["j", "y"])
    types = "--input-type", "i=int64", "--output-type", "j=uint8", "--output-type", "y=float16"
    engine = either.build(model, *types)
    good["i"] = good["i"].astype(np.int64)
    assert [y.tolist() for y in either.run(engine, good)] == [[0, 255], [-65504, np.inf]]
    assert "input 'i' holds a value that does not fit in int32" in fault(either, engine, good | {"i": good["i"] << 32})
    for i in [0, 256], [-1, 0]:
        assert "output 'j' holds a value that does not fit in uint8" in fault(either, engine, good | {"i": np.array(i)})
    assert "output 'y' holds" in fault(either, engine, good | {"x": np.array([1, 1e5], "f")})


def test_a_constant_fault_counts_only_in_the_branch_that_runs(either: Ferrule) -> None:
    def branch(name, divisor):
        result = helper.make_tensor_value_info(name, TensorProto.INT64, [])
        return helper.make_graph([node("Div", ["six", divisor], [name], name)], name, [], [result])

    choice = node("If", ["c"], ["y"], then_branch=branch("fine", "two"), else_branch=branch("broken", "zero"))
    constants = {"six": np.array(6), "two": np.array(2), "zero": np.array(0)}
    engine = either.build(make_model([choice], {"c": np.array(True)}, ["y"], constants), "--guard", "off")
    assert either.run(engine, {"c": np.array(True)})[0] == 3
    assert "node 'broken' (Div)" in fault(either, engine, {"c": np.array(False)})


def test_a_fault_ends_a_loop_that_it_derails(gpu: Ferrule) -> None:
    """Without the check, the index reads a step of 0 for ever."""
    scalar = helper.make_tensor_value_info
    nodes = [
        node("Gather", ["steps", "i"], ["step"], "look_up"),
        node("Sub", ["left", "step"], ["less"]),
        node("Greater", ["less", "zero"], ["more"]),
    ]
    inputs = [scalar("n", TensorProto.INT64, []), scalar("go", TensorProto.BOOL, []), scalar("left", 1, [])]
    body = helper.make_graph(nodes, "body", inputs, [scalar("more", TensorProto.BOOL, []), scalar("less", 1, [])])
    constants = {"steps": np.ones(2, "f"), "zero": np.float32(0), "yes": np.array(True), "start": np.float32(3)}
    model = make_model([node("Loop", ["", "yes", "start"], ["y"], body=body)], {"i": np.array(0)}, ["y"], constants)
    assert "node 'look_up'" in fault(gpu, gpu.build(model), {"i": np.array(2)})


def test_the_checks_can_be_turned_off(either: Ferrule) -> None:
    feed = {"i": np.array([1, 5])}
    model = make_model([node("Gather", ["table", "i"], ["y"])], feed, ["y"], {"table": np.array([3, 4], "f")})
    assert either.run(either.build(model, "--run-checks=false"), feed)[0].tolist() == [4, 0]


def test_timing_refuses_given_inputs_that_fault_and_warns_of_seeded_ones(either: Ferrule) -> None:
    feed = {"n": np.array([0, 1])}
    model = make_model([node("Sub", ["n", "n"], ["z"]), node("Div", ["n", "z"], ["y"], "divide")], feed, ["y"])
    engine = either.build(model, "--guard", "off")
    assert "node 'divide'" in either("bench", engine, *either.input_flags(feed), status=1).stderr
    assert "node 'divide'" in either("bench", engine, "--iterations", 2).stderr
