"""What the guard knows when it chooses FP16, and what its verdicts claim."""

import os
import resource
import subprocess
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import pytest
from harness import Array, Ferrule, make_model, onnxruntime_outputs
from kernel_checks import normal
from onnx import TensorProto, helper
from PIL import Image
from quantised_models import save_samples, spread_error

Random = np.random.Generator
HALF = ("--precision", "fp16")
# Builds for a GPU without one, and so runs no kernel.
SIMULATED = ("--arch", "sm_90", "--level", "0", "--tier", "generic", *HALF)


def node(op_type: str, inputs: list[str], outputs: list[str], **attributes: Any) -> onnx.NodeProto:
    return helper.make_node(op_type, inputs, outputs, name=outputs[0], **attributes)


def two_layers(rng: Random, first: float = 400, second: float = 1e-3, rows: int = 4) -> onnx.ModelProto:
    """With the default gains, inputs of 0 to 255 overflow FP16 between the layers."""
    nodes = [node("MatMul", ["x", "a"], ["h"]), node("Relu", ["h"], ["r"]), node("MatMul", ["r", "b"], ["y"])]
    weights = {"a": normal(rng, 32, 32, scale=first / 32**0.5), "b": normal(rng, 32, 32, scale=second / 32**0.5)}
    return make_model(nodes, {"x": normal(rng, rows, 32)}, ["y"], weights)


def pixels(rng: Random) -> Array:
    return rng.uniform(0, 255, (4, 32)).astype(np.float32)


def assert_right(gpu: Ferrule, engine: Path, model: onnx.ModelProto, feed: dict[str, Array]) -> None:
    assert spread_error(gpu.run(engine, feed)[0], onnxruntime_outputs(model, feed)[0]) < 0.02


def simulate(ferrule: Ferrule, model: onnx.ModelProto, *flags: Any, status: int = 0) -> str:
    """The log of a strict build."""
    path = ferrule.save(model)
    return ferrule("build", path, "-o", ferrule.new_path(), *SIMULATED, "--strict", "-v", *flags, status=status).stderr


def body(nodes: list[onnx.NodeProto], inputs: Any = (), outputs: Any = None) -> onnx.GraphProto:
    results = outputs or [helper.make_tensor_value_info(nodes[-1].output[0], TensorProto.FLOAT, None)]
    return helper.make_graph(nodes, "body", list(inputs), results)


# ---- Magnitudes ----


def test_every_sample_and_every_row_counts(ferrule: Ferrule, rng: Random, tmp_path: Path) -> None:
    """The large values are in one row of a late file, and the files' batches are not the model's."""
    quiet = [normal(rng, 3, 32) for _ in range(20)]
    quiet[17][2] = pixels(rng)[0]
    log = simulate(ferrule, two_layers(rng), "--samples", save_samples(tmp_path / "s", *quiet))
    assert "its operand 'r' reaches" in log


def test_a_late_sample_that_fp16_would_lose_is_checked(ferrule: Ferrule, rng: Random, tmp_path: Path) -> None:
    samples = [normal(rng, 4, 32) for _ in range(11)] + [normal(rng, 4, 32, scale=1e-8)]
    log = simulate(ferrule, two_layers(rng, 1, 1), "--samples", save_samples(tmp_path / "s", *samples), status=1)
    assert "At fault: precision" in log


def test_samples_are_streamed(ferrule: Ferrule, tmp_path: Path) -> None:
    model = make_model([node("GlobalAveragePool", ["x"], ["y"])], {"x": np.zeros((1, 3, 512, 512), np.float32)}, ["y"])
    (tmp_path / "s").mkdir()
    Image.new("RGB", (8, 8), "red").save(tmp_path / "p.png")
    for index in range(40):
        os.link(tmp_path / "p.png", tmp_path / "s" / f"{index}.png")
    command = [ferrule.binary, "build", ferrule.save(model), "-o", "e", "--device", "cpu", *HALF, "--samples", "s"]
    child = subprocess.Popen(command, cwd=tmp_path, env=ferrule.environment | {"ASAN_OPTIONS": "quarantine_size_mb=1"})
    _, status, usage = os.wait4(child.pid, 0)
    child.returncode = 0
    # The child's peak starts from that of the process that forked it.
    own = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    assert status == 0 and usage.ru_maxrss <= max(own, 100_000), "forty samples take 126 MB"


def test_ranges_outlive_a_refit_and_a_move(gpu: Ferrule, rng: Random, tmp_path: Path) -> None:
    """The first weights are harmless, so only the recorded range of the input can protect the second."""
    harmless, model, feed = two_layers(rng, 1, 1), two_layers(rng), {"x": pixels(rng)}
    samples = save_samples(tmp_path / "s", feed["x"])
    refitted = tmp_path / "refitted.engine"
    gpu("refit", gpu.build(harmless, *HALF, "--samples", samples), "-o", refitted, "--model", gpu.save(model))
    assert_right(gpu, refitted, model, feed)
    gpu("refit", gpu.build(harmless, *HALF), "-o", refitted, "--model", gpu.save(model), "--samples", samples)
    assert_right(gpu, refitted, model, feed)
    gpu("refit", refitted, "-o", refitted, "--model", gpu.save(model), "--guard", "off")
    assert_right(gpu, refitted, model, feed)
    assert_right(gpu, gpu.on("cpu").build(model, *HALF, "--samples", samples, "--level", "0"), model, feed)


@pytest.mark.parametrize("channels_last", [False, True])
def test_a_picture_may_come_unscaled(ferrule: Ferrule, rng: Random, channels_last: bool) -> None:
    nodes = [
        node("Transpose", ["x"], ["p"], perm=[0, 3, 1, 2] if channels_last else [0, 1, 2, 3]),
        node("Conv", ["p", "a"], ["h"]),
        node("Conv", ["h", "b"], ["y"]),
    ]
    x = normal(rng, 1, 16, 16, 3) if channels_last else normal(rng, 1, 3, 16, 16)
    model = make_model(nodes, {"x": x}, ["y"], {"a": normal(rng, 8, 3, 1, 1, scale=300), "b": normal(rng, 8, 8, 1, 1)})
    assert "its operand 'h' reaches" in simulate(ferrule, model)
    assert "reaches" not in simulate(ferrule, model, "--input-range", "x=0:1")


@pytest.mark.parametrize("longest", [64, 4096, 2**30])
def test_sums_are_sized_for_the_far_end_of_the_range(ferrule: Ferrule, rng: Random, longest: int) -> None:
    """The longest is too long to run, so the growth of shorter ones has to show it."""
    nodes = [
        node("Abs", ["x"], ["a"]),
        node("Transpose", ["a"], ["t"]),
        node("MatMul", ["t", "a"], ["gram"]),
        node("MatMul", ["gram", "w"], ["y"]),
    ]
    model = make_model(nodes, {"x": normal(rng, 8, 8)}, ["y"], {"w": normal(rng, 8, 8)}, shapes={"x": ["n", 8]})
    flags = ["--min-shape", "1x8", "--opt-shape", "16x8", "--max-shape", f"{longest}x8", "--input-range", "x=0:8"]
    assert ("its operand 'gram' reaches" in simulate(ferrule, model, *flags)) == (longest > 64)


def test_magnitudes_come_from_inside_loops(gpu: Ferrule, rng: Random) -> None:
    """The body reads a large outer value, and makes another of its own."""
    inner = [
        node("Identity", ["go"], ["again"]),
        node("MatMul", ["big", "w"], ["t"]),
        node("MatMul", ["t", "small"], ["u"]),
        node("Add", ["state", "u"], ["next"]),
    ]
    ports = [("i", TensorProto.INT64, []), ("go", TensorProto.BOOL, []), ("state", TensorProto.FLOAT, [4, 32])]
    results = [("again", TensorProto.BOOL, []), ("next", TensorProto.FLOAT, [4, 32])]
    graph = body(inner, *([helper.make_tensor_value_info(*port) for port in each] for each in (ports, results)))
    nodes = [node("Mul", ["x", "gain"], ["big"]), node("Loop", ["two", "", "x"], ["y"], body=graph)]
    constants = {"gain": np.float32(1e5), "two": np.array(2), "w": normal(rng, 32, 32)}
    feed = {"x": normal(rng, 4, 32)}
    model = make_model(nodes, feed, ["y"], constants | {"small": normal(rng, 32, 32, scale=1e-3)})
    assert_right(gpu, gpu.build(model, *HALF), model, feed)


def test_an_overflow_in_a_tensor_without_a_name_is_repaired(gpu: Ferrule, rng: Random) -> None:
    """Within the Einsum, the first product overflows and the second cancels that."""
    constants = {"a": normal(rng, 32, 32, scale=3000), "b": normal(rng, 32, 32, scale=3e-4)}
    feed = {"x": normal(rng, 4, 32, scale=8)}
    model = make_model([node("Einsum", ["x", "a", "b"], ["y"], equation="ij,jk,kl->il")], feed, ["y"], constants)
    engine = gpu.new_path(".engine")
    log = gpu("build", gpu.save(model), "-o", engine, *gpu.device_flags, "--level", 0, *HALF, *gpu.input_flags(feed))
    assert "fp16 overflows in y" in log.stderr
    assert_right(gpu, engine, model, feed)


# ---- Branches and seeds ----


@pytest.mark.parametrize(
    ("test", "switch", "constant"),
    [
        ("Equal", np.array(1), np.array(16000)),
        ("Equal", np.array(True), np.array(False)),
        ("Less", np.array(0, np.float32), np.array(-50, np.float32)),
    ],
)
def test_seeds_take_each_branch(ferrule: Ferrule, rng: Random, test: str, switch: Array, constant: Array) -> None:
    rare = body([node("MatMul", ["x", "big"], ["t"]), node("MatMul", ["t", "w"], ["u"])])
    choice = node("If", ["rarely"], ["y"], then_branch=rare, else_branch=body([node("Neg", ["x"], ["v"])]))
    constants = {"c": constant, "big": normal(rng, 32, 32, scale=3000), "w": normal(rng, 32, 32)}
    feed = {"x": normal(rng, 4, 32), "switch": switch}
    log = simulate(ferrule, make_model([node(test, ["switch", "c"], ["rarely"]), choice], feed, ["y"], constants))
    assert "its operand 't' reaches" in log and "branch" not in log


def test_a_branch_that_nothing_takes_is_named(ferrule: Ferrule, rng: Random) -> None:
    nodes = [
        node("Sin", ["s"], ["wave"]),
        node("Greater", ["wave", "two"], ["never"]),
        node(
            "If",
            ["never"],
            ["y"],
            then_branch=body([node("Exp", ["x"], ["u"])]),
            else_branch=body([node("Neg", ["x"], ["v"])]),
        ),
    ]
    model = make_model(nodes, {"x": normal(rng, 8), "s": np.array(0, np.float32)}, ["y"], {"two": np.float32(2)})
    verdict = ferrule.on("cpu").report("inspect", model)["verdict"]
    assert verdict["unchecked"] == ["the then branch of node 'y': no input that was tried takes it"]
    assert "not checked: the then branch of node 'y'" in verdict["summary"]


def test_seeds_that_fault_give_way_to_others(ferrule: Ferrule, rng: Random) -> None:
    """No analysis bounds an index that is squared; and seeds of 1 to 9 divide by zero."""
    nodes = [
        node("Mul", ["i", "i"], ["square"]),
        node("Gather", ["table", "square"], ["y"]),
        node("Sub", ["i", "five"], ["divisor"]),
        node("Div", ["five", "divisor"], ["z"]),
    ]
    model = make_model(nodes, {"i": np.zeros(64, np.int64)}, ["y", "z"], {"table": normal(rng, 3), "five": np.array(5)})
    assert ferrule.on("cpu").report("inspect", model)["verdict"]["status"] == "passed"


# ---- Verdicts ----


def test_all_nan_is_no_agreement(ferrule: Ferrule, rng: Random, tmp_path: Path) -> None:
    cpu, feed = ferrule.on("cpu"), {"x": normal(rng, 8)}
    nodes = [node("Exp", ["x"], ["e"]), node("Neg", ["e"], ["n"]), node("Sqrt", ["n"], ["y"])]
    assert "unchecked: the values of output 'y': the model makes it all NaN" in cpu.refusal(
        make_model(nodes, feed, ["y"])
    )
    summary = cpu.report("inspect", make_model(nodes, feed, ["n", "y"]))["verdict"]["summary"]
    assert summary.startswith("agrees") and "not checked: the values of output 'y'" in summary
    samples = save_samples(tmp_path / "s", -np.abs(feed["x"]))
    verdict = cpu.report("inspect", make_model([node("Sqrt", ["x"], ["y"])], feed, ["y"]), "--samples", samples)[
        "verdict"
    ]
    assert (verdict["status"], verdict["data"]) == ("passed", "seeded")


def test_a_small_output_is_judged_at_its_own_scale(gpu: Ferrule, rng: Random) -> None:
    model = two_layers(rng, 1, 1)
    flags = ["--model", gpu.save(model), *gpu.input_flags({"x": normal(rng, 4, 32, scale=1e-8)})]
    assert gpu.report("verify", gpu.build(model, *HALF), *flags, status=1)["relative_error"] > 0.5


def test_an_excused_output_shows_its_error(ferrule: Ferrule, rng: Random) -> None:
    nodes = [node("MatMul", ["x", "w"], ["h"]), node("ArgMax", ["h"], ["y"], axis=1)]
    model = make_model(nodes, {"x": normal(rng, 4096, 64)}, ["y"], {"w": normal(rng, 64, 64)})
    log = simulate(ferrule, model)
    assert "in output 'y', rounding within the limits changes decisions" in log and "(relative error 0," not in log


@pytest.mark.parametrize("between", ["LeakyRelu", "wrap"])
def test_a_decision_does_not_excuse_what_flows_past_it(ferrule: Ferrule, rng: Random, between: str) -> None:
    """The product is within FP16's limit, but the sine magnifies its error, whatever is decided of it."""
    middle = [node("LeakyRelu", ["h"], ["m"])]
    if between == "wrap":
        middle = [node("Floor", ["h"], ["whole"]), node("Sub", ["h", "whole"], ["m"])]
    nodes = [node("MatMul", ["x", "a"], ["g"]), node("MatMul", ["g", "a"], ["h"]), *middle]
    nodes += [node("Mul", ["m", "gain"], ["angle"]), node("Sin", ["angle"], ["y"])]
    constants = {"a": normal(rng, 32, 32, scale=0.2), "gain": np.float32(500)}
    log = simulate(ferrule, make_model(nodes, {"x": normal(rng, 8, 32)}, ["y"], constants), status=1)
    assert "At fault: precision" in log


@pytest.mark.slow
def test_a_costly_repair_takes_few_runs(ferrule: Ferrule, rng: Random) -> None:
    """The long input makes a run costly. A short piece of it shows the miss, and the search goes on there."""
    nodes = [
        node("MatMul", ["x", "a"], ["g"]),
        node("MatMul", ["g", "a"], ["h"]),
        node("Mul", ["h", "gain"], ["angle"]),
    ]
    nodes += [node("Sin", ["angle"], ["wave"]), node("MatMul", ["wave", "a"], ["y"])]
    constants = {"a": normal(rng, 512, 512, scale=512**-0.5), "gain": np.float32(300)}
    model = ferrule.save(
        make_model(nodes, {"x": normal(rng, 1, 8, 512)}, ["y"], constants, shapes={"x": [1, "n", 512]})
    )
    shapes = ["--min-shape", "1x1x512", "--opt-shape", "1x7000x512", "--max-shape", "1x7000x512"]
    log = ferrule("build", model, "-o", "e", *SIMULATED, *shapes, "-v").stderr
    assert "the miss shows at x=1x8x512 too" in log and "after a repair" in log and "to y" not in log


def test_equal_attentions_may_be_subtracted(ferrule: Ferrule, rng: Random) -> None:
    """One is fused and the other cannot be, so they round differently. A real difference as small is a miss."""

    def difference(nudge: float) -> onnx.ModelProto:
        nodes = [
            node("Transpose", ["k"], ["kt"], perm=[0, 1, 3, 2]),
            node("MatMul", ["q", "kt"], ["s1"]),
            node("Softmax", ["s1"], ["p1"]),
            node("MatMul", ["p1", "v"], ["a1"]),
            node("Mul", ["q", "three"], ["q3"]),
            node("MatMul", ["q3", "kt"], ["s3"]),
            node("Div", ["s3", "nearly_three"], ["s2"]),
            node("Softmax", ["s2"], ["p2"]),
            node("MatMul", ["p2", "v"], ["a2"]),
            node("Sub", ["a1", "a2"], ["y"]),
        ]
        constants = {"three": np.float32(3), "nearly_three": np.float32(3 + nudge)}
        return make_model(nodes, {name: normal(rng, 1, 2, 32, 16) for name in "qkv"}, ["y", "p2"], constants)

    assert "in output 'y', terms cancel to zero" in simulate(ferrule, difference(0))
    assert "At fault: precision" in simulate(ferrule, difference(1e-3), status=1)


@pytest.mark.parametrize("offsets", ["one", "each", "some"])
def test_an_offset_that_rounds_is_not_merged_away(gpu: Ferrule, rng: Random, offsets: str) -> None:
    big = {"one": np.float32(1), "each": np.ones(16, np.float32), "some": np.float32(np.arange(16) == 3)}[offsets]
    nodes = [node("MatMul", ["x", "w"], ["h"]), node("Add", ["h", "up"], ["g"]), node("Add", ["g", "down"], ["y"])]
    feed = {"x": (rng.integers(-40, 40, (8, 16)) / 16).astype(np.float32)}
    constants = {
        "w": rng.integers(-2, 3, (16, 16)).astype(np.float32),
        "up": big * 1.5 * 2**23,
        "down": big * -1.5 * 2**23,
    }
    for ferrule in (gpu.on("cpu"), gpu):
        ferrule.compare(make_model(nodes, feed, ["y"], constants), feed, rtol=0, atol=0)
