"""Nothing that the command line is given is dropped or changed: values, shapes, levels, pictures and the GPU."""

import json
import shlex

import numpy as np
import onnx
import pytest
from cli_models import colour_classifier, deep_png, identity, weighted_sum
from harness import make_model
from onnx import helper
from PIL import Image

X, THREE = np.ones(2, np.float32), np.float32(3)


def test_an_input_with_a_default_takes_the_value_that_it_is_given(ferrule, tmp_path):
    model = make_model([helper.make_node("Mul", ["x", "k"], ["y"])], {"x": X, "k": THREE}, ["y"], {"k": THREE / 6})
    np.savez(tmp_path / "both.npz", x=X, k=THREE)
    assert ferrule.run(model, {"x": X})[0].tolist() == [0.5, 0.5]
    assert ferrule.run(model, {"x": X, "k": THREE})[0].tolist() == [3, 3]
    assert ferrule.run(model, {}, "both.npz")[0].tolist() == [3, 3]
    for flags in ["--shape", "k=scalar"], ["--samples", "both.npz"]:
        assert ferrule.run(ferrule.build(model, *flags), {"x": X, "k": THREE + 1})[0].tolist() == [4, 4]
    closed = ferrule.build(model)
    assert "default value built in" in ferrule("run", closed, "both.npz", status=1).stderr
    (tmp_path / "set").mkdir()
    for i, value in enumerate([X, THREE]):
        np.save(tmp_path / f"set/input_{i}.npy", value)
    assert "input_1.npy has no input to go to" in ferrule("run", closed, "set", status=1).stderr


def test_what_is_left_unused_is_a_warning(ferrule, tmp_path):
    cpu = ferrule.on("cpu")
    (tmp_path / "d/deeper").mkdir(parents=True)
    for name in "a.jpg", "b.webp", "c.bmp", "d.jfif", "deeper/e.jpg":
        Image.new("RGB", (8, 8)).save(tmp_path / "d" / name)
    done = cpu("run", cpu.build(colour_classifier()), "d", "--quiet", "--json", "--input-type", "x=float16")
    report = json.loads(done.stdout)
    assert [result["input"] for result in report["results"]] == ["d/a.jpg", "d/d.jfif"]
    assert report["skipped"] == ["d/b.webp", "d/c.bmp", "d/deeper"]
    assert "b.webp, c.bmp, deeper/" in done.stderr and "--input-type has no effect" in done.stderr
    np.savez(tmp_path / "i.npz", x=X, extra=X)
    assert "'extra' is not used" in cpu("run", cpu.build(identity([2])), "i.npz", "--quiet").stderr


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("bench --shape a=2x3 --shape a=4x3", "both the shape 2x3 and 4x3"),
        ("bench --max-shape *=8x3,*=9x3", "both the shape 8x3 and 9x3"),
        ("bench --min-shape *=1x3 --max-shape *=8x3 --shape a=2x3,b:0=4x3", "'a'"),
        ("bench --shape *=4x3 -i a=two.npy", "two.npy has the shape 2x3, but --shape"),
        ("inspect --min-shape *=1x3 --max-shape *=8x3 --shape a=9x3", "'a' 9x3) is outside"),
    ],
)
def test_conflicting_shapes_are_refused(ferrule, tmp_path, command, words):
    np.save(tmp_path / "two.npy", np.ones((2, 3), np.float32))
    name, *flags = shlex.split(command)
    done = ferrule(name, ferrule.save(weighted_sum()), *flags, "--device", "cpu", status=None)
    assert done.returncode and words in done.stderr


def test_a_shape_that_another_inputs_file_contradicts_is_refused(ferrule):
    engine = ferrule.build(weighted_sum(), "--min-shape", "*=1x3", "--max-shape", "*=8x3")
    flags = ferrule.input_flags({"a": np.ones((2, 3), np.float32)})
    assert "contradicts" in ferrule("bench", engine, "--shape", "b:0=4x3", *flags, status=1).stderr


def test_no_sample_array_or_label_is_passed_over(ferrule, tmp_path):
    cpu = ferrule.on("cpu")
    model = cpu.save(identity([2]))
    assert "a and b" in cpu("verify", model, "--samples", "a", "--samples", "b", status=2).stderr
    with open(tmp_path / "two.npy", "wb") as file:
        np.save(file, X), np.save(file, X)
    assert "several arrays" in cpu("run", model, "two.npy", status=1).stderr

    (tmp_path / "d").mkdir()
    np.save(tmp_path / "d/green_0.npy", np.array([[1, 0, 0]], np.float32))
    np.save(tmp_path / "b.npy", np.array([[0, 5, 0]], np.float32))
    command = ["eval", cpu.build(weighted_sum()), "--samples", "d", "-i", "b:0=b.npy", "--labels", "l.txt", "--json"]
    (tmp_path / "l.txt").write_text("red\ngreen\nblue\n")
    assert json.loads(cpu(*command).stdout)["top1"] == 1
    (tmp_path / "l.txt").write_text("\ngreen\nblue\n")
    assert "l.txt has 2 labels" in cpu(*command, status=1).stderr


@pytest.mark.parametrize("channels", [1, 2, 3, 4])
def test_a_16_bit_png_keeps_its_levels(ferrule, tmp_path, rng, channels):
    cpu, levels = ferrule.on("cpu"), rng.integers(0, 65536, (6, 5, channels))
    (tmp_path / "deep.png").write_bytes(deep_png(levels))
    colours, opacity = (levels[..., :-1], levels[..., -1:] / 65535) if channels % 2 == 0 else (levels, 1)
    wanted = np.broadcast_to(colours * opacity + 65535 * (1 - opacity), (6, 5, 3))
    (got,) = cpu.run(identity([6, 5, 3]), {}, "deep.png", "--mean", "0", "--std", "1")
    np.testing.assert_allclose(got * 65535, wanted, atol=0.51)
    refused = cpu("run", cpu.save(identity([6, 5, 3], np.uint8)), "deep.png", *cpu.build_flags, status=1)
    assert "deep.png has 16-bit levels" in refused.stderr


def test_an_engine_built_without_a_gpu_moves_to_one(gpu, tmp_path):
    onnx.save(identity([2]), tmp_path / "m.onnx")
    hidden = {"LD_LIBRARY_PATH": "", "CUDA_VISIBLE_DEVICES": ""}

    def device(*arguments, env=None):
        return json.loads(gpu("inspect", *arguments, "--json", env=env).stdout)["device"]

    gpu("build", "m.onnx", "-o", "open", "--level", "0", env=hidden)
    gpu("refit", "open", "-o", "open", "--model", "m.onnx", env=hidden)
    gpu("build", "m.onnx", "-o", "chosen", "--device", "cpu", env=hidden)
    assert device("open") == "cuda"
    assert device("open", env=hidden) == device("open", "--device", "cpu") == device("chosen") == "cpu"
