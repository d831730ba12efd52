"""ferrule-tools: compare, check, sanitize, extract and reduce."""

import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx
import pytest
from harness import make_model, onnxruntime_outputs
from onnx import helper, numpy_helper

from ferrule import tools
from ferrule.tools.__main__ import main

pytestmark = pytest.mark.slow  # a library built with sanitizers cannot be loaded into Python

X = np.linspace(-1, 1, 12, dtype=np.float32).reshape(2, 6)
Command = Callable[..., tuple[int, str]]


@pytest.fixture
def command(tmp_path: Path, monkeypatch: pytest.MonkeyPatch, capsys: pytest.CaptureFixture[str]) -> Command:
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FERRULE_CACHE", "off")

    def run(name: str, model: onnx.ModelProto, *flags: str) -> tuple[int, str]:
        onnx.save(model, "model.onnx")
        monkeypatch.setattr(sys, "argv", ["ferrule-tools", name, "model.onnx", *flags])
        return main(), "".join(capsys.readouterr())

    return run


def test_an_output_spares_the_inputs_and_keeps_its_mode(command: Command, tmp_path: Path) -> None:
    np.savez("small.onnx.npz", t0=X)
    for flags in ["sanitize", "-o", "./model.onnx"], ["reduce", "-o", "small.onnx", "--input", "small.onnx.npz"]:
        status, text = command(flags[0], chain(3), *flags[1:])
        assert status == 1 and "would overwrite" in text
    (tmp_path / "clean.onnx").touch(0o600)
    assert command("sanitize", chain(3), "-o", "clean.onnx")[0] == 0
    assert (tmp_path / "clean.onnx").stat().st_mode & 0o777 == 0o600


def chain(length: int, odd: onnx.NodeProto | None = None) -> onnx.ModelProto:
    """t0 to t`length`, through `odd` in place of the node that makes its output."""
    nodes = [
        helper.make_node(("Sin", "Neg", "Add")[i % 3], [f"t{i}", "t0"][: 1 + i % 3 // 2], [f"t{i + 1}"])
        for i in range(length)
    ]
    nodes = [odd if odd and odd.output == node.output else node for node in nodes]
    return make_model(nodes, {"t0": X}, [f"t{length}"])


# Each runtime has its own generator, so they are sure to disagree here.
NOISE = helper.make_node("RandomUniformLike", ["t129"], ["t130"], "noise", seed=1.0)


def test_compare_names_the_first_layer_that_departs(command: Command) -> None:
    assert command("compare", chain(9), "--layers", "--device", "cpu")[1].endswith("9 match, 0 differ\n")
    np.save("x.npy", X)
    status, text = command("compare", chain(132, NOISE), "--layers", "--input", "t0=x.npy", "--device", "cpu")
    assert status == 1
    assert "The first to depart is 't130', from noise (RandomUniformLike)" in text
    assert text.endswith("129 match, 3 differ\n")


def test_check_lists_what_is_unsupported(command: Command) -> None:
    assert command("check", chain(3)) == (0, "model.onnx is supported\n")
    status, text = command("check", chain(3, helper.make_node("Mystery", ["t1"], ["t2"], "odd", domain="example")))
    assert status == 1 and "'odd'" in text and "Mystery" in text


def test_sanitize_folds_constants_and_known_extents(command: Command) -> None:
    nodes = [
        helper.make_node("Constant", [], ["last"], value=numpy_helper.from_array(np.array([1]))),
        helper.make_node("Shape", ["x"], ["shape"]),
        helper.make_node("Gather", ["shape", "last"], ["width"]),
        helper.make_node("Range", ["zero", "six", "one"], ["ramp"]),
        helper.make_node("Reshape", ["ramp", "width"], ["row"]),
        helper.make_node("Exp", ["x"], ["unused"]),
        helper.make_node("Add", ["x", "row"], ["sum"]),
        helper.make_node("Reshape", ["sum", "shape"], ["y"]),
    ]
    constants = {name: np.array(value, np.float32) for name, value in {"zero": 0, "six": 6, "one": 1}.items()}
    model = make_model(nodes, {"x": X}, ["y"], constants, shapes={"x": ["n", 6]})
    for flags, kept in ([], ["Shape", "Add", "Reshape"]), (["--shape", "x=2x6"], ["Add", "Reshape"]):
        assert command("sanitize", model, "-o", "clean.onnx", *flags)[0] == 0
        clean = onnx.load("clean.onnx")
        onnx.checker.check_model(clean, full_check=True)
        assert [node.op_type for node in clean.graph.node] == kept
        np.testing.assert_array_equal(onnxruntime_outputs(clean, {"x": X})[0], X + np.arange(6, dtype=np.float32))


def test_extract_cuts_between_tensors(command: Command) -> None:
    assert command("extract", chain(9), "--inputs", "t4", "--outputs", "t6", "-o", "part.onnx")[0] == 0
    part = onnx.load("part.onnx")
    onnx.checker.check_model(part, full_check=True)
    np.testing.assert_array_equal(onnxruntime_outputs(part, {"t4": 3 * X, "t0": X})[0], X - 3 * X)
    assert command("extract", chain(9), "--outputs", "t99", "-o", "part.onnx") == (
        1,
        "ferrule-tools: the model has no tensor 't99'\n",
    )
    assert onnx.load("part.onnx") == part


def test_reduce_finds_the_node_that_disagrees(command: Command) -> None:
    assert command("reduce", chain(200, NOISE), "-o", "small.onnx", "--device", "cpu") == (
        0,
        "small.onnx: 1 nodes, from 200\n",
    )
    small = onnx.load("small.onnx")
    assert small.graph.node[0] == NOISE
    assert tools.compare(small, np.load("small.onnx.npz"), device="cpu")[0].problem
    assert "does not fail" in command("reduce", chain(5), "-o", "small.onnx", "--device", "cpu")[1]


def test_reduce_follows_a_command(command: Command) -> None:
    model = chain(200, helper.make_node("Atan", ["t76"], ["t77"]))
    assert command("reduce", model, "-o", "small.onnx", "--check", "sh -c '! grep -q Atan {model}'")[0] == 0
    assert [node.op_type for node in onnx.load("small.onnx").graph.node] == ["Atan"]
