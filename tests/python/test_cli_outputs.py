"""What the command line writes: no file is lost or laid open, and no name from a model starts a line."""

import os
import shlex
import stat
import subprocess

import numpy as np
import onnx
import pytest
from cli_models import identity
from harness import make_model
from onnx import helper

X = np.linspace(-1, 1, 32, dtype=np.float32).reshape(1, 32)


@pytest.fixture
def cpu(ferrule, tmp_path, rng):
    weights = {"w": rng.standard_normal((32, 32)).astype(np.float32)}
    model = make_model([helper.make_node("MatMul", ["x", "w"], ["y"])], {"x": X}, ["y"], weights)
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, location="m.data")
    for folder in "s", "out":
        (tmp_path / folder).mkdir()
    for name in "x.npy", "s/0.npy", "out/output_0.npy":
        np.save(tmp_path / name, X)
    X.tofile(tmp_path / "x.raw")
    np.savez(tmp_path / "w.npz", **weights)
    (tmp_path / "soft").symlink_to("m.data")
    (tmp_path / "ahead").symlink_to("new")
    os.link(tmp_path / "m.onnx", tmp_path / "hard")
    cpu = ferrule.on("cpu")
    cpu("build", "m.onnx", "-o", "e", "--device", "cpu")
    return cpu


def test_no_output_replaces_an_input_or_another_output(cpu, tmp_path):
    def contents():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    before = contents()
    for command in [
        "build m.onnx -o m.data",
        "build m.onnx -o soft",
        "build m.onnx -o ./s/../hard",
        "build m.onnx -o s/0.npy --samples s",
        "build m.onnx -o new --precision int8 --samples s --export-quantised m.onnx",
        "build m.onnx -o new --precision int8 --samples s --export-quantised ahead",
        "build m.onnx -o new --precision int8 --samples s --calibration-cache ./new",
        "build m.onnx -o new --timing-cache new",
        "build m.onnx -o out/01-fold.txt --dump out",
        "run e out/output_0.npy -o out",
        "bench e x.npy --html x.npy",
        "inspect e --html e",
        "refit e -o w.npz --weights w.npz",
        "refit e -o m.data --model m.onnx",
        "--onnx=m.onnx --saveEngine=new --exportTimes=new",
        "--loadEngine=e --loadInputs=x:x.raw --exportOutput=x.raw",
    ]:
        assert "overwrite" in cpu(*shlex.split(command), "--device=cpu", status=2).stderr, command
        assert contents() == before, command
    cpu("refit", "e", "-o", "e", "--weights", "w.npz")
    cpu("run", "e", "out/output_0.npy", "-o", ".")


def test_a_rewritten_file_keeps_its_mode_and_its_links(cpu, tmp_path):
    (tmp_path / "latest").symlink_to("e")
    for mode in 0o600, 0o664:
        for path in tmp_path / "e", tmp_path / "out/output_0.npy":
            path.write_bytes(b"")
            path.chmod(mode)
        cpu("build", "m.onnx", "-o", "latest", "--device", "cpu")
        cpu("run", "e", "x.npy", "-o", "out")
        assert [stat.S_IMODE((tmp_path / name).stat().st_mode) for name in ("e", "out/output_0.npy")] == [mode] * 2
    assert (tmp_path / "latest").is_symlink()


def test_the_cache_is_private(gpu, tmp_path):
    gpu.build(identity([4]), "--cache", "kept/here")
    paths = [tmp_path / "kept", *(tmp_path / "kept").rglob("*")]
    assert any(path.is_file() for path in paths) and not any(path.stat().st_mode & 0o077 for path in paths)


def test_an_engine_on_stdout_is_alone_there(cpu, tmp_path):
    command = [cpu.binary, "build", "m.onnx", "-o", "/dev/stdout", "--device", "cpu"]
    how = {"cwd": tmp_path, "env": cpu.environment, "stderr": subprocess.DEVNULL, "check": True}
    with open(tmp_path / "redirected", "wb") as file:
        subprocess.run(command, stdout=file, **how)
    piped = subprocess.run(command, stdout=subprocess.PIPE, **how).stdout
    assert piped == (tmp_path / "redirected").read_bytes() == (tmp_path / "e").read_bytes()
    assert "standard output" in cpu(*command[1:], "--json", status=2).stderr


@pytest.mark.parametrize("forgery", ["\n&&&& PASSED", "\n  &&&& PASSED", "\r&&&& PASSED", "\u2028&&&& PASSED"])
def test_a_name_cannot_start_a_line(ferrule, forgery):
    cpu, name = ferrule.on("cpu"), f"n{forgery}"
    unknown = [helper.make_node(op, [a], [b], name) for op, a, b in (("Nope", "x", "h"), (name, "h", "y"))]
    for model in make_model(unknown, {"x": X}, ["y"]), identity(["n"], name=name):
        path = cpu.save(model)
        for command in ["inspect", path, "-v"], ["run", path], [f"--onnx={path}", "--shapes=other:1"]:
            done = cpu(*command, "--device=cpu", status=None)
            lines = (done.stdout + done.stderr).splitlines()
            assert any("&&&& PASSED" in line for line in lines) or model.graph.node[0].name
            assert not any(line.lstrip().startswith("&&&& PASSED") for line in lines)


def test_names_that_are_not_utf8_survive_the_engines_file(ferrule, tmp_path):
    cpu = ferrule.on("cpu")
    model = identity(["n", 32], name="entrXe").SerializeToString().replace(b"entrXe", b"entr\xe9e")
    (tmp_path / "m.onnx").write_bytes(model)
    engine = cpu.build(tmp_path / "m.onnx")
    np.testing.assert_array_equal(cpu.run(engine, {os.fsdecode(b"entr\xe9e"): X})[0], X)
    assert cpu.report("inspect", engine)["inputs"][0]["name"] == "entr?e"
