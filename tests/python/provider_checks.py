"""The checks of test_onnxruntime_provider.py: python provider_checks.py LIBRARY PROVIDER cpu|cuda"""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.parser
import onnxruntime
import pytest
from harness import Array, Feed, onnxruntime_outputs

LIBRARY, PROVIDER, DEVICE = sys.argv[1:]
ON_DEVICE = "Cuda" in PROVIDER


def parse(text: str) -> onnx.ModelProto:
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 18, "ai.onnx.ml" : 3]> graph {text}')


def load(model: onnx.ModelProto, profiled: bool = False, **settings: str) -> Any:
    options = onnxruntime.SessionOptions()
    options.enable_profiling, options.log_severity_level = profiled, 4
    devices = [device for device in onnxruntime.get_ep_devices() if device.ep_name == PROVIDER]
    chosen = {} if ON_DEVICE else {"device": DEVICE}
    options.add_provider_for_devices(devices, {"precision": "fp32", "level": "0", **chosen, **settings})
    return onnxruntime.InferenceSession(model.SerializeToString(), options, enable_fallback=False)


def rows(count: int) -> dict[str, Array]:
    return {"x": np.random.default_rng(count).standard_normal((count, 2)).astype(np.float32)}


def assert_agrees(runner: Any, model: onnx.ModelProto, feed: Feed) -> None:
    for actual, expected in zip(runner.run(None, feed), onnxruntime_outputs(model, feed), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-6, strict=True)


def placement(runner: Any) -> list[str]:
    """What ran, in order: "Ferrule" for a group, and else the operator."""
    events = [event["args"] for event in json.loads(Path(runner.end_profiling()).read_text()) if event["cat"] == "Node"]
    nodes = [event for event in events if "Memcpy" not in event["op_name"]]
    return ["Ferrule" if node["provider"] == PROVIDER else node["op_name"] for node in nodes]


LINEAR = parse("""(float[n, 2] x) => (float[n, 3] y) <float[2, 3] w = {1, 2, 3, 4, 5, 6}> {
  p = MatMul(x, w)  y = LeakyRelu<alpha = 0.25>(p)
}""")


def check_a_foreign_node_in_the_middle() -> None:
    model = parse("""(float[n, 2] x) => (float[n, 2] y, int64[2, ?] places) {
      a = Tanh(x)  b = ai.onnx.ml.Binarizer<threshold = 0.1>(a)  y = Add(a, b)  places = NonZero(b)
    }""")
    runner = load(model, profiled=True)
    assert_agrees(runner, model, rows(5))
    assert placement(runner) == ["Ferrule", "Binarizer", "Ferrule"]
    assert_agrees(runner, model, {"x": np.full((5, 2), -1, np.float32)})


def check_two_bit_weights_are_left_to_the_runtime() -> None:
    model = parse("(float[n, 2] x, float s) => (float[n, 2] y) { w = DequantizeLinear(codes, s)  y = Add(x, w) }")
    model.opset_import[0].version, model.ir_version = 25, 13
    model.graph.initializer.add(name="codes", data_type=onnx.TensorProto.UINT2, dims=[2], raw_data=bytes([0b1101]))
    assert_agrees(load(model), model, {**rows(3), "s": np.array(0.5, np.float32)})


def check_exclusion() -> None:
    runner = load(LINEAR, profiled=True, exclude="Conv, LeakyRelu")
    assert_agrees(runner, LINEAR, rows(4))
    assert placement(runner) == ["Ferrule", "LeakyRelu"]


def check_ranges_grow_and_the_cache_is_used() -> None:
    def stamps() -> dict[Path, int]:
        return {path: path.stat().st_ino for path in Path("engines").iterdir()}

    seen = []
    for _ in range(2):
        runner = load(LINEAR, engine_cache="engines")
        for count in 4, 6, 5, 12:
            assert_agrees(runner, LINEAR, rows(count))
        seen.append(stamps())
    assert len(seen[0]) == 2 and seen[0] == seen[1]  # a build would have replaced its file
    for path in seen[0]:
        path.write_bytes(b"damaged")
    assert_agrees(load(LINEAR, engine_cache="engines"), LINEAR, rows(4))


def check_a_given_range_and_threads() -> None:
    runner = load(LINEAR, min_shapes="x:1x2", opt_shapes="x:4x2", max_shapes="x:8x2")
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda count: assert_agrees(runner, LINEAR, rows(count)), [1, 8, 3, 5] * 4))
    with pytest.raises(Exception, match="1x2 to 8x2"):
        runner.run(None, rows(9))
    assert_agrees(runner, LINEAR, rows(2))
    if not ON_DEVICE:
        return
    memory = {"device_type": "gpu", "device_id": 0, "vendor_id": 0x10DE}
    x = onnxruntime.OrtValue.ortvalue_from_numpy(rows(4)["x"], **memory)
    y = onnxruntime.OrtValue.ortvalue_from_shape_and_type([4, 3], np.float32, **memory)
    binding = runner.io_binding()
    binding.bind_ortvalue_input("x", x)
    binding.bind_ortvalue_output("y", y)
    runner.run_with_iobinding(binding)
    np.testing.assert_allclose(binding.copy_outputs_to_cpu()[0], onnxruntime_outputs(LINEAR, rows(4))[0], rtol=1e-5)


def check_a_fault_fails_its_own_run() -> None:
    model = parse("(int64[2] i) => (float[2] y) <float[3] table = {5, 6, 7}> { y = Gather(table, i) }")
    runner = load(model)
    for _ in range(3):  # the later runs replay a graph
        with pytest.raises(Exception, match=r"Gather.*range"):
            runner.run(None, {"i": np.array([0, 3])})
        assert_agrees(runner, model, {"i": np.array([2, 0])})


def check_the_cache_follows_what_is_built_in() -> None:
    summed = parse("(float[2, 2] x, int64[1] axes) => (float[?] y) { y = ReduceSum<keepdims = 0>(x, axes) }")
    for axis in 0, 1:
        assert_agrees(load(summed, engine_cache="engines"), summed, {**rows(2), "axes": np.array([axis])})
    if ON_DEVICE:
        return
    product = parse("(float[4, 32] x) => (float[4, 32] y) { y = MatMul(x, w) }")
    product.graph.initializer.append(onnx.numpy_helper.from_array(np.eye(32, dtype=np.float32), "w"))
    for largest in 0.25, 4:
        Path("scales").write_text(f"TRT-8601-EntropyCalibration2\nx: {np.float32(largest / 127).view('u4'):08x}\n")
        x = np.linspace(-largest, largest, 128, dtype=np.float32).reshape(4, 32)
        runner = load(product, precision="int8", calibration_cache="scales", engine_cache="engines")
        np.testing.assert_allclose(runner.run(None, {"x": x})[0], x, atol=largest / 100)


def check_bad_options() -> None:
    with pytest.raises(Exception, match="'z', which the model lacks"):
        load(LINEAR, min_shapes="z:1x2", opt_shapes="z:1x2", max_shapes="z:1x2")
    for name, value in ("precission", "fp16"), ("precision", "fp15"), ("min_shapes", "x:1xx2"), ("max_shapes", "x:4x2"):
        with pytest.raises(Exception, match=name):
            load(LINEAR, False, **{name: value})


if __name__ == "__main__":
    onnxruntime.register_execution_provider_library("ferrule", LIBRARY)
    for name, check in list(globals().items()):
        if name.startswith("check_"):
            print(name, flush=True)
            check()
    onnxruntime.unregister_execution_provider_library("ferrule")
