"""The example plugin, compiled as a user would compile it."""

import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest
from harness import Array, Ferrule, make_model
from onnx import helper
from onnx.helper import make_node as node

ROOT = Path(__file__).resolve().parents[2]


@pytest.fixture(scope="module")
def plugin(tmp_path_factory: pytest.TempPathFactory) -> Path:
    library = tmp_path_factory.mktemp("plugin") / "circular_pad.so"
    source = ROOT / "examples" / "circular_pad.c"
    subprocess.run(["cc", "-shared", "-fPIC", "-I", ROOT / "include", source, "-o", library], check=True)
    return library


@pytest.fixture(params=["cpu", "gpu"])
def either(request: pytest.FixtureRequest, gpu: Ferrule) -> Ferrule:
    return gpu if request.param == "gpu" else gpu.on("cpu")


def padded(x: Array, pad: int) -> Array:
    return np.pad(x, ((pad, pad), (0, 0)), mode="wrap")


def pad_node(source: str, result: str, pad: int = 2) -> onnx.NodeProto:
    return node("CircularPad", [source], [result], "wrap", domain="example", pad=pad)


def test_a_plugin_between_fused_kernels(either: Ferrule, plugin: Path, rng: np.random.Generator) -> None:
    w = rng.standard_normal((32, 32), dtype=np.float32) / 6
    nodes = [
        node("MatMul", ["x", "w"], ["a"]),
        node("Relu", ["a"], ["b"]),
        pad_node("b", "c"),
        node("MatMul", ["c", "w"], ["y"]),
    ]
    model = make_model(nodes, {"x": w}, ["y"], {"w": w}, shapes={"x": ["n", 32]})
    shapes = ["--min-shape", "x=1x32", "--max-shape", "x=40x32"]
    engine = either.build(model, "--plugin", plugin, "--precision", "fp16", *shapes)
    for rows in (2, 37):
        x = rng.standard_normal((rows, 32), dtype=np.float32)
        (y,) = either.run(engine, {"x": x}, "--plugin", plugin)
        np.testing.assert_allclose(y, padded(np.maximum(x @ w, 0), 2) @ w, atol=1e-2)
    timed = either.report("bench", engine, "--plugin", plugin, "--profile", "--iterations", 3, "--warm-up", 0)
    assert sum(kernel["nodes"] == ["wrap"] for kernel in timed["kernels"]) >= 1

    one_row = [*either.input_flags({"x": w[:1]}), *either.device_flags]
    assert "fewer rows than 'pad'" in either("run", engine, "--plugin", plugin, *one_row, status=1).stderr
    assert "CircularPad" in either("run", engine, *one_row, status=1).stderr


def test_a_plugin_in_a_branch_on_a_size_that_data_decides(either: Ferrule, plugin: Path) -> None:
    def branch(pad: int) -> onnx.GraphProto:
        result = helper.make_tensor_value_info(f"by_{pad}", onnx.TensorProto.FLOAT, None)
        return helper.make_graph([pad_node("kept", result.name, pad)], result.name, [], [result])

    nodes = [
        node("Compress", ["x", "keep"], ["kept"], axis=0),
        node("If", ["wide"], ["y"], then_branch=branch(2), else_branch=branch(1)),
    ]
    x, keep = np.arange(24, dtype=np.float32).reshape(8, 3), np.arange(8) % 3 != 1
    feeds = [{"x": x, "keep": keep, "wide": np.array(wide)} for wide in (True, False)]
    data_sets = [(feed, [padded(x[keep], 2 if feed["wide"] else 1)]) for feed in feeds]
    either.expect(make_model(nodes, feeds[0], ["y"]), *data_sets, flags=["--plugin", plugin])


@pytest.mark.parametrize("flag", ["--plugins", "--staticPlugins", "--dynamicPlugins"])
def test_trtexec_loads_plugins(ferrule: Ferrule, plugin: Path, flag: str) -> None:
    x = np.arange(8, dtype=np.float32).reshape(4, 2)
    x.tofile(ferrule.folder / "x")
    padded(x, 2).tofile(ferrule.folder / "y")
    model = ferrule.save(make_model([pad_node("x", "y")], {"x": x}, ["y"]))
    flags = [f"--onnx={model}", "--loadInputs=x:x", "--loadRefOutputs=y:y", "--duration=0", *ferrule.build_flags]
    assert "matches its reference" in ferrule(*flags, f"{flag}={plugin}").stdout
    foreign = ferrule.binary.parent / "libferrule.so"
    assert "not a Ferrule plugin library" in ferrule(*flags, f"{flag}={plugin},{foreign}", status=1).stderr


@pytest.mark.slow
def test_python_loads_plugins(ferrule: Ferrule, plugin: Path) -> None:
    import ferrule as package
    from ferrule import tensorrt

    x = np.arange(8, dtype=np.float32).reshape(4, 2)
    with pytest.raises(package.Error, match="cannot load the plugin library"):
        package.load_plugin(ferrule.folder / "missing.so")
    assert tensorrt.get_plugin_registry().load_library(ferrule.folder / "missing.so") is None
    assert tensorrt.get_plugin_registry().load_library(plugin)
    engine = package.build(make_model([pad_node("x", "y")], {"x": x}, ["y"]), device="cpu")
    np.testing.assert_array_equal(engine(x)[0], padded(x, 2))


def test_refusals(ferrule: Ferrule, plugin: Path) -> None:
    model = make_model([pad_node("x", "y")], {"x": np.zeros((4, 2), np.int32)}, ["y"])
    assert "CircularPad" in ferrule.refusal(model)
    assert "must be float32" in ferrule.refusal(model, "--plugin", plugin)
    assert "not a Ferrule plugin library" in ferrule.refusal(model, "--plugin", ferrule.binary.parent / "libferrule.so")
    assert "cannot load the plugin library" in ferrule.refusal(model, "--plugin", ferrule.save(model))


def test_a_plugin_is_not_blamed_for_a_later_nan(gpu: Ferrule, plugin: Path) -> None:
    x = np.ones((4, 2), np.float32)
    model = make_model([pad_node("x", "c"), node("Sqrt", ["c"], ["y"], "root")], {"x": x}, ["y"])
    engine = gpu.build(model, "--plugin", plugin, "--check-nans")
    np.testing.assert_array_equal(gpu.run(engine, {"x": x}, "--plugin", plugin)[0], padded(x, 2))
    assert "'root'" in gpu("run", engine, "--plugin", plugin, *gpu.input_flags({"x": -x}), status=1).stderr
