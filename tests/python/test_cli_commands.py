"""The commands, their flags and their exit statuses."""

import json
import signal
import subprocess
from pathlib import Path
from typing import Any

import numpy as np
import pytest
from cli_models import colour_classifier, identity, weighted_sum
from harness import Ferrule, make_model
from onnx import helper
from onnx_cases import write_case

ROOT = Path(__file__).parents[2]
COMMANDS = ["build", "run", "bench", "inspect", "verify", "test", "trtexec"]
ONES = np.ones((2, 3), np.float32)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("", "no command"),
        ("biuld m.onnx", "did you mean build?"),
        ("build", "usage: ferrule build"),
        ("build m.onnx", "-o ENGINE"),
        ("build m.onnx -o", "--output needs a value"),
        ("build m.onnx -o --strict", "--output needs a value"),
        ("build m.onnx -output e", "did you mean --output?"),
        ("build m.onnx -o e --prec fp16", "did you mean --precision?"),
        ("build m.onnx -o e -x", "unknown flag -x"),
        ("build -o=e -- m.onnx --strict", 'unexpected "--strict"'),
        ("build m.onnx extra -o e", '"extra"'),
        ("build m.onnx -o e --precison fp16", "did you mean --precision?"),
        ("build m.onnx -o e --fp16", "did you mean --precision?"),
        ("build m.onnx -o e --precision fp17", "--precision"),
        ("build m.onnx -o e --labels l", "another command"),
        ("bench m.onnx --iterations 0", "--iterations"),
        ("bench m.onnx --shape x=1x-3", "not a shape"),
        ("bench m.onnx --shape x=1x3x", "not a shape"),
        ("bench m.onnx --shape x=99999999999999999999", "too large"),
        ("run m.onnx --std 1,0,1", "--std"),
        ("test cases --device gpu0", "--device"),
    ],
)
def test_bad_usage(ferrule: Ferrule, arguments: str, words: str) -> None:
    done = ferrule(*arguments.split(), status=2)
    assert words in done.stderr and not done.stdout


def flags_in_help(ferrule: Ferrule, command: str) -> set[str]:
    lines = ferrule("help", command).stdout.splitlines()
    return {line.split()[0].split("=")[0] for line in lines if line.startswith("  --")}


def test_help_and_the_manual_cover_every_flag_and_option(ferrule: Ferrule) -> None:
    assert ferrule("--version").stdout.startswith("ferrule 0.")
    assert all(command in ferrule("--help").stdout for command in COMMANDS)
    manual = (ROOT / "docs" / "cli.md").read_text() + (ROOT / "docs" / "trtexec.md").read_text()
    flags = set().union(*(flags_in_help(ferrule, command) for command in COMMANDS))
    assert [flag for flag in flags if f"`{flag}" not in manual] == []

    table = (ROOT / "docs" / "c-api.md").read_text().split("| Name |")[1].split("\n\n")[0]
    options = [row.split("`")[1] for row in table.splitlines()[2:]]
    assert "precision" in options
    assert {"--" + option.replace("_", "-") for option in options} <= flags


def test_types_at_the_edges(ferrule: Ferrule) -> None:
    model = make_model([helper.make_node("Neg", ["x"], ["y"])], {"x": np.zeros(3, np.float32)}, ["y"])
    report = ferrule.report("inspect", model, "--input-type", "x=float16", "--output-type", "y=bfloat16")
    assert [report[side][0]["dtype"] for side in ("inputs", "outputs")] == ["float16", "bfloat16"]


def ranges(ferrule: Ferrule, subject: Any, *flags: str) -> list[Any]:
    profiles = ferrule.report("inspect", subject, *flags)["profiles"]
    return [[profile[0][role] for role in ("min", "opt", "max")] for profile in profiles]


@pytest.mark.parametrize("text", ["x=2X3", "x:2x3", " x = 2 x 3 ", "2×3", "'x':2 3", "x=[2, 3]", "*=2x3"])
def test_ways_to_type_a_shape(ferrule: Ferrule, text: str) -> None:
    assert ranges(ferrule, identity(["n", "m"]), "--shape", text) == [[[2, 3]] * 3]


def test_shapes_must_name_an_input_and_fit_it(ferrule: Ferrule) -> None:
    assert "the inputs are 'a', 'b:0'" in ferrule.refusal(weighted_sum(), "--shape", "c=1x3")
    assert "--max-shape gives input 'a' the shape 4" in ferrule.refusal(weighted_sum(), "--max-shape", "a=4")


def test_an_engine_picks_the_profile_that_fits(ferrule: Ferrule) -> None:
    second = ["--shape-profile", "1", "--min-shape", "*=5x3", "--max-shape", "*=9x3"]
    engine = ferrule.build(weighted_sum(), "--min-shape", "*=1x3", "--max-shape", "*=2x3", *second)
    assert ranges(ferrule, engine) == [[[1, 3], [2, 3], [2, 3]], [[5, 3], [9, 3], [9, 3]]]
    seven = np.ones((7, 3), np.float32)
    np.testing.assert_array_equal(ferrule.run(engine, {"a": seven, "b:0": seven})[0], 3 * seven)
    ferrule("run", engine, *ferrule.input_flags({"a": seven, "b:0": seven}), "--use-profile", 0, status=1)
    assert ferrule.report("bench", engine, "--shape", "*=6x3", "--iterations", 2)["inputs"][0]["shape"] == [6, 3]


def test_run_names_wrong_and_missing_inputs(ferrule: Ferrule) -> None:
    model = ferrule.save(weighted_sum())
    assert "no input 'c'; its inputs are 'a', 'b:0'" in ferrule("run", model, "-i", "c=x.npy", status=1).stderr
    assert "input 'b:0'" in ferrule("run", model, *ferrule.input_flags({"a": ONES}), status=1).stderr
    assert "cannot read absent.npy" in ferrule("run", model, "-i", "a=absent.npy", status=1).stderr


def test_run_takes_files_of_several_shapes(ferrule: Ferrule, tmp_path: Path) -> None:
    for rows in 3, 1, 40:
        np.save(tmp_path / f"{rows}.npy", np.full((rows, 2), rows, np.float32))
    done = ferrule(
        "run", ferrule.save(identity(["n", 2])), "-i", "x=3.npy", "1.npy", "40.npy", "-o", "a/b", *ferrule.build_flags
    )
    assert "1.npy\n  y: float32 1x2: 1 1\n" in done.stdout
    assert np.load(tmp_path / "a" / "b" / "40.npy" / "output_0.npy").sum() == 3200


def test_a_failed_build_loses_nothing(ferrule: Ferrule, tmp_path: Path) -> None:
    engine, model = ferrule.build(weighted_sum()), ferrule.save(weighted_sum())
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    ferrule("build", model, "-o", engine, "--shape", "a=2x4", *ferrule.build_flags, status=1)
    assert "overwrite" in ferrule("build", model, "-o", model, status=2).stderr
    assert "cannot write absent/e" in ferrule("build", model, "-o", "absent/e", status=1).stderr
    assert "is an engine" in ferrule("build", engine, "-o", "e", status=1).stderr
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_ctrl_c_cancels_a_build(ferrule: Ferrule, tmp_path: Path) -> None:
    # The guard's reference run of this chain takes far longer than a signal does to arrive.
    nodes = [helper.make_node("MatMul", [f"t{i}", "t0"], [f"t{i + 1}"]) for i in range(400)]
    model = ferrule.save(make_model(nodes, {"t0": np.zeros((1500, 1500), np.float32)}, ["t400"]))
    engine = tmp_path / "old.engine"
    engine.write_text("old")
    command: list[Any] = [ferrule.binary, "build", model, "-o", engine, "--device", "cpu", "--guard", "full"]
    # A test runner in the background ignores SIGINT, and its children would too.
    restore = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731
    with subprocess.Popen(
        command, stderr=subprocess.PIPE, text=True, env=ferrule.environment, preexec_fn=restore
    ) as build:
        assert build.stderr and build.stderr.readline()
        build.send_signal(signal.SIGINT)
        assert "interrupted" in build.stderr.read()
    assert build.returncode == -signal.SIGINT
    assert engine.read_text() == "old" and sorted(tmp_path.iterdir()) == sorted([model, engine])


def test_control_characters_never_reach_the_terminal(ferrule: Ferrule, tmp_path: Path) -> None:
    name = "é<b>\x1b[2J\r\x07\x9b\u202e"
    model = ferrule.save(make_model([helper.make_node("Relu", [name], [name + "y"], name)], {name: ONES}, [name + "y"]))
    unknown = ferrule.save(make_model([helper.make_node(name, [name], ["y"], name)], {name: ONES}, ["y"]))
    np.save(tmp_path / "x.npy", ONES)
    runs: list[Any] = [("inspect", model, "--html", "page.html"), ("run", model, "x.npy"), ("verify", model)]
    runs += [("bench", model, "--profile", "--iterations", 1), ("inspect", model, "--json"), ("inspect", unknown)]
    for arguments in runs:
        done = ferrule(*arguments, "--verbose", *ferrule.build_flags, status=None)
        assert "[2J" in done.stdout
        assert (done.stdout + done.stderr).replace("\n", "").isprintable()
    page = (tmp_path / "page.html").read_text()
    assert "[2J" in page and "<b>" not in page and "\x1b" not in page


def test_bench(ferrule: Ferrule) -> None:
    report = ferrule.report("bench", colour_classifier(), "--shape", "x=4x3x8x8", "--profile")
    assert report["iterations"] >= (10 if ferrule.device == "cpu" else 200)
    assert 0 <= report["min_ms"] <= report["median_ms"] <= report["p99_ms"] <= report["max_ms"]
    assert report["build_s"] > 0 and (report["device_bytes"] > 0) == (ferrule.device != "cpu")
    assert report["inputs"] == [{"name": "x", "dtype": "float32", "shape": [4, 3, 8, 8]}]
    assert any("pool" in kernel["nodes"] for kernel in report["kernels"])


def test_bench_gives_each_kernels_rates(gpu: Ferrule) -> None:
    report = gpu.report("bench", colour_classifier(4), "--profile", "--iterations", 3, "--warm-up", 0)
    pool = next(kernel for kernel in report["kernels"] if "pool" in kernel["nodes"])
    assert pool["bytes"] >= 4 * 3 * 8 * 8 * 4
    assert pool["bytes_per_s"] == pytest.approx(1000 * pool["bytes"] / pool["median_ms"])
    assert pool["bound"] == "memory"
    assert pool["share_of_limit"] == pytest.approx(pool["bytes_per_s"] / report["peak_bytes_per_s"])


def test_inspect_lists_kernels_with_their_nodes(ferrule: Ferrule) -> None:
    engine = ferrule.build(weighted_sum(), "--min-shape", "*=1x3", "--max-shape", "*=8x3")
    text = ferrule("inspect", engine).stdout
    assert "a: 1x3 to 8x3, tuned for 8x3" in text and "y: float32" in text
    assert any(line.split()[0] == "nodes" and "double" in line for line in text.splitlines())


def test_verify_tells_the_right_model_from_another(ferrule: Ferrule) -> None:
    model, other = weighted_sum(), weighted_sum()
    other.graph.node[1].op_type = "Sub"
    assert ferrule.report("verify", model)["status"] == "passed"
    engine = ferrule.build(model)
    ferrule("verify", engine, "--model", ferrule.save(model), *ferrule.device_flags)
    assert (
        "FAIL  y" in ferrule("verify", engine, "--model", ferrule.save(other), *ferrule.device_flags, status=1).stdout
    )


def test_test_tells_kinds_of_failure_apart(ferrule: Ferrule, tmp_path: Path) -> None:
    special = np.array([[np.nan, np.inf, 0]], np.float32)
    model, large = identity(["n", 3]), np.array([2**60], np.int64)
    cases: dict[str, tuple[str, Any, list[Any]]] = {
        "right": ("passed", model, [([ONES], [ONES * 1.0005]), ([special], [special])]),
        "second_set": ("wrong", model, [([ONES], [ONES]), ([ONES], [ONES * 1.002])]),
        "nan": ("wrong", model, [([special], [np.nan_to_num(special, posinf=np.inf)])]),
        "type": ("wrong", model, [([ONES], [ONES.astype(np.float64)])]),
        "shape": ("wrong", model, [([ONES], [ONES.reshape(3, 2)])]),
        "integer": ("wrong", identity([1], np.int64), [([large], [large + 1])]),
        "unknown": (
            "unsupported",
            make_model([helper.make_node("Nope", ["x"], ["y"])], {"x": ONES}, ["y"]),
            [([ONES], [ONES])],
        ),
        "no_data": ("error", model, []),
    }
    for name, (_, case_model, data_sets) in cases.items():
        write_case(tmp_path / "cases" / name, case_model, data_sets)
    results = ferrule.test("cases", "--jobs", 3)
    assert {name: result["status"] for name, result in results.items()} == {
        name: case[0] for name, case in cases.items()
    }
    text = ferrule("test", "cases", *ferrule.build_flags, status=1).stdout
    assert "UNSUPPORTED cases/unknown" in text and text.endswith("\n1 passed, 7 failed\n")

    (tmp_path / "cases" / "second_set" / "data.json").write_text(json.dumps({"rtol": 0.01}))
    ferrule("test", "cases/second_set", *ferrule.build_flags)
    assert (
        "test_data_set_1" in ferrule("test", "cases/second_set", "--rtol", 1e-3, *ferrule.build_flags, status=1).stdout
    )


def test_the_c_example(ferrule: Ferrule, tmp_path: Path) -> None:
    example = ferrule.binary.parent / "classify"
    if not example.exists():
        pytest.skip("the examples are not built")
    np.repeat(np.array([0.25, 2, 1], np.float32), 64).tofile(tmp_path / "pixels")
    command = [example, ferrule.save(colour_classifier()), tmp_path / "pixels"]
    assert subprocess.check_output(command, text=True, env=ferrule.environment) == "class 1, score 2\n"
