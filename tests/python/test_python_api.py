"""The Python package, in this process: on the CPU, or on the GPU under --device cuda."""

import pickle
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import onnx
import pytest
from harness import Ferrule, make_model, require
from onnx import TensorProto, helper

import ferrule
from ferrule import backend, errors

pytestmark = pytest.mark.slow  # a library built with sanitizers cannot be loaded into Python

ROOT = Path(__file__).resolve().parents[2]
X, COUNTS = np.arange(6, dtype=np.float32).reshape(2, 3), np.array([1, 0, 2], np.int32)
SHAPES = {"x": ((0, 3), (2, 3), (8, 3))}


def example() -> onnx.ModelProto:
    """Its outputs have a varying shape, rank 0, and a shape that data decides."""
    nodes = [
        helper.make_node("Cast", ["counts"], ["scale"], to=TensorProto.FLOAT),
        helper.make_node("Mul", ["x", "scale"], ["y"]),
        helper.make_node("ReduceSum", ["y"], ["total"], keepdims=0),
        helper.make_node("NonZero", ["counts"], ["found"]),
    ]
    return make_model(nodes, {"x": X, "counts": COUNTS}, ["y", "total", "found"], shapes={"x": ["n", 3]})


@pytest.fixture(scope="module")
def device(pytestconfig: pytest.Config) -> str:
    return "cuda" if pytestconfig.getoption("--device") == "cuda" else "cpu"


@pytest.fixture(scope="module")
def engine(device: str) -> ferrule.Engine:
    return ferrule.build(example(), shapes=SHAPES, device=device, strict=True, cache="off")


def assert_answer(outputs: Any, x: Any = X, counts: Any = COUNTS) -> None:
    y, total, found = (np.asarray(output.tolist()) for output in outputs)
    np.testing.assert_array_equal(y.reshape(x.shape), x * counts)
    assert total.shape == () and total == (x * counts).sum()
    assert found.tolist() == [np.flatnonzero(counts).tolist()]


def test_inputs_go_in_order_by_name_or_as_a_mapping(engine: ferrule.Engine) -> None:
    for outputs in engine(X, COUNTS), engine(X, counts=COUNTS), engine({"counts": COUNTS, "x": X}):
        assert_answer(outputs)
        assert outputs["total"] is outputs[1]


def test_shapes_change_from_call_to_call(engine: ferrule.Engine) -> None:
    calls = [
        (X[:rows], np.array(counts, np.int32)) for rows in (2, 0, 1) for counts in ([0, 0, 1], [1, 1, 1], [0, 0, 0])
    ]
    for outputs, call in [(engine(*call), call) for call in calls]:
        assert_answer(outputs, *call)


def test_lossless_conversions_are_made(engine: ferrule.Engine) -> None:
    assert_answer(engine(np.asfortranarray(X, np.float64), COUNTS.astype(">i8")))
    assert_answer(engine(X.astype(ml_dtypes.bfloat16), [1, 0, 2]))
    assert engine([[0.1, 0, 0]], COUNTS)["total"] == np.float32(0.1)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"x": X + np.float64(0.1), "counts": COUNTS}, "input 'x' is float64, and converting it to float32"),
        ({"x": X, "counts": np.array([2**40, 0, 0])}, "input 'counts' is int64"),
        ({"x": X, "counts": np.array([2**32 - 1, 0, 0], np.uint32)}, "input 'counts' is uint32"),
        ({"x": X, "counts": [0.5, 0, 0]}, "input 'counts' is float64"),
        ({"x": "text", "counts": COUNTS}, "input 'x' holds <U4"),
        (
            {"x": np.zeros((9, 3), np.float32), "counts": COUNTS},
            "input 'x' has shape 9x3, but the engine takes 0x3 to 8x3",
        ),
        ({"x": X, "count": COUNTS}, "there is no input 'count'; input 'counts' is missing"),
    ],
)
def test_wrong_inputs_are_named(engine: ferrule.Engine, inputs: dict[str, Any], message: str) -> None:
    with pytest.raises(errors.InvalidArgumentError, match=re.escape(message)):
        engine(inputs)
    assert_answer(engine(X, COUNTS))


def test_outputs_go_into_given_arrays(engine: ferrule.Engine) -> None:
    y = np.zeros_like(X)
    outputs = engine(X, COUNTS, out={"y": y})
    assert outputs[0] is y
    assert_answer(outputs)
    for wrong in y[:1], y.astype(np.float64), np.asfortranarray(y), *([] if engine.uses_gpu else [X]):
        with pytest.raises(errors.InvalidArgumentError, match="`out` for 'y'"):
            engine(X, COUNTS, out={"y": wrong})


def test_engines_are_saved_described_and_verified(engine: ferrule.Engine, tmp_path: Path) -> None:
    engine.save(tmp_path / "e.engine")
    for again in ferrule.load(tmp_path / "e.engine"), pickle.loads(pickle.dumps(engine)):
        assert_answer(again(X, COUNTS))
        assert again.profiles[0]["x"] == SHAPES["x"]
    assert engine.describe()["verdict"]["status"] == engine.verify(example())["status"] == "passed"
    other = example()
    other.graph.node[1].op_type = "Add"
    assert engine.verify(other)["status"] == "failed"
    assert engine.create_context().time(iterations=3, warm_up_ms=0)["iterations"] >= 3
    with pytest.raises(errors.InvalidEngineError):
        ferrule.load(engine.serialize()[:-9])
    with again:
        pass
    with pytest.raises(errors.InvalidArgumentError):
        again(X, COUNTS)


def test_the_profile_follows_the_shape(device: str) -> None:
    engine = ferrule.build(example(), shapes=[{"x": (1, 3)}, {"x": (2, 3)}], device=device, cache="off")
    for x in X, X[:1], X:
        assert_answer(engine(x, COUNTS), x)


def test_inputs_and_outputs_take_other_types(device: str) -> None:
    x = np.array([1.5, -2], np.float32)
    model = make_model([helper.make_node("Neg", ["x"], ["y"])], {"x": x}, ["y"])
    types: dict[str, Any] = {"input_type": {"x": "float16"}, "output_type": {"y": "bfloat16"}}
    engine = ferrule.build(model, device=device, samples=[{"x": x}], **types)
    (y,) = engine(x)
    assert (engine.inputs[0].dtype, y.dtype, y.tolist()) == (np.float16, ml_dtypes.bfloat16, [-1.5, 2])
    with pytest.raises(errors.InvalidArgumentError, match="'y', but the model has no such input"):
        ferrule.build(model, device=device, input_type={"y": "float16"})


def test_callbacks_log_cancel_and_raise() -> None:
    lines: list[str] = []
    ferrule.build(example(), device="cpu", cache="off", log=lambda _, text: lines.append(text))
    assert any("guard" in line for line in lines)
    with pytest.raises(errors.CancelledError):
        ferrule.build(example(), device="cpu", cache="off", progress=lambda *_: True)
    with pytest.raises(ZeroDivisionError):
        ferrule.build(example(), device="cpu", cache="off", progress=lambda *_: 1 / 0)
    with pytest.raises(errors.InvalidArgumentError, match="precison"):
        ferrule.build(example(), precison="fp16")


def test_threads_share_an_engine(engine: ferrule.Engine) -> None:
    def call(number: int) -> None:
        x = np.full((number % 8 + 1, 3), number, np.float32)
        assert_answer(engine(x, COUNTS), x)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(call, range(200)))


def test_a_default_device_neither_moves_the_outputs_nor_is_lost(engine: ferrule.Engine) -> None:
    torch = require("torch")
    x, counts = torch.tensor(X), torch.tensor(COUNTS)
    expected = engine(x, counts)
    with torch.device("meta"):
        outputs = engine(x, counts)
        with pytest.raises(ferrule.errors.InvalidArgumentError):
            engine(x[None], counts)
        assert torch.empty(1).device.type == "meta"
    assert all(map(torch.equal, outputs, expected))


def test_pytorch_tensors(engine: ferrule.Engine, device: str) -> None:
    torch = require("torch")
    for place in {"cpu", device}:
        x, counts = torch.tensor(X, device=place), torch.tensor(COUNTS, device=place)
        for inputs in (x, counts), (x.T.contiguous().T.bfloat16(), counts.long()), (X, counts), (x, [1, 0, 2]):
            outputs = engine(*inputs)
            assert all(y.device == x.device for y in outputs)
            assert_answer(outputs)
        with pytest.raises(errors.InvalidArgumentError, match="input 'x'"):
            engine(x.double() + 0.1, counts)
    if device == "cuda":
        x, counts, stream = x.cuda(), counts.cuda(), torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        outputs = engine(x, counts, stream=stream)
        stream.synchronize()
        assert_answer(outputs)
        assert_answer(ferrule.build(example(), device="cpu", cache="off")(x, counts))


def test_cupy_arrays(engine: ferrule.Engine) -> None:
    cupy = pytest.importorskip("cupy") if engine.uses_gpu else pytest.skip("needs a GPU")
    with cupy.cuda.Stream():
        for inputs in (cupy.asarray(X), cupy.asarray(COUNTS)), (cupy.asarray(X, order="F"), COUNTS.astype(np.int64)):
            outputs = engine(*inputs)
            assert all(isinstance(y, cupy.ndarray) for y in outputs)
            assert_answer(outputs)


def test_any_dlpack_array_on_the_gpu(gpu: Ferrule) -> None:
    model = gpu.save(make_model([helper.make_node("Neg", ["x"], ["y"])], {"x": X}, ["y"]))
    environment = {**gpu.environment, "PYTHONPATH": str(ROOT / "python")}
    script = Path(__file__).with_name("dlpack_client.py")
    done = subprocess.run([sys.executable, script, model], env=environment, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stdout) == (0, "ok\n"), done.stderr


def test_a_fault_fails_its_own_call(device: str) -> None:
    model = make_model([helper.make_node("Gather", ["x", "i"], ["y"])], {"i": COUNTS}, ["y"], {"x": X[1]})
    engine = ferrule.build(model, device=device, cache="off")
    with pytest.raises(errors.ValueFaultError, match="Gather"):
        engine(COUNTS + 1)
    assert engine(COUNTS)[0].tolist() == [4, 3, 5]


def test_shapes_may_name_patterns_and_inputs_with_defaults() -> None:
    inputs = {"past.0": X, "past.1": X, "k": X[0]}
    shapes = {"past.0": ["a", 3], "past.1": ["b", 3]}
    nodes = [
        helper.make_node("Concat", ["past.0", "past.1"], ["h"], axis=0),
        helper.make_node("Mul", ["h", "k"], ["y"]),
    ]
    model = make_model(nodes, inputs, ["y"], {"k": X[1]}, shapes=shapes)
    engine = ferrule.build(model, shapes={"past.1": (1, 3), "past.*": (2, 3), "k": (3,)}, device="cpu", cache="off")
    assert engine(X, X[:1], X[0])[0].tolist() == (np.concatenate([X, X[:1]]) * X[0]).tolist()
    with pytest.raises(errors.InvalidArgumentError, match="no input matches"):
        ferrule.build(model, shapes={"future.*": (2, 3)})
    ranged = ferrule.build(model, shapes={"past.*": [(1, 3), (2, 3), ("*", 3)], "k": (3,)}, device="cpu", cache="off")
    assert ranged.profiles[0]["past.1"][2] == (2**31 - 1, 3)


def test_a_build_does_not_overwrite_its_model(tmp_path: Path) -> None:
    onnx.save(example(), path := tmp_path / "m.onnx")
    with pytest.raises(errors.InvalidArgumentError, match="a file of the model"):
        ferrule.build(path, precision="int8", export_quantised=path)


def test_the_onnx_backend(device: str) -> None:
    prepared = backend.prepare(example(), device.upper(), cache="off")
    for x in X, np.ones((5000, 3), np.float32):
        assert_answer(prepared.run([x, COUNTS]), x)
    assert (
        backend.run_node(helper.make_node("Neg", ["a"], ["b"]), [X], device, cache="off")["b"].tolist() == (-X).tolist()
    )
    assert backend.supports_device("CPU") and not backend.supports_device("TPU")

    sequences = [helper.make_tensor_sequence_value_info(name, TensorProto.FLOAT, [None]) for name in ("s", "longer")]
    item = helper.make_tensor_value_info("t", TensorProto.FLOAT, [3])
    node = helper.make_node("SequenceInsert", ["s", "t"], ["longer"])
    model = helper.make_model(helper.make_graph([node], "g", [sequences[0], item], sequences[1:]))
    (longer,) = backend.run_model(model, [[X[0, :1], X[1]], X[0]], device, cache="off")
    assert [x.tolist() for x in longer] == [[0], [3, 4, 5], [0, 1, 2]]
