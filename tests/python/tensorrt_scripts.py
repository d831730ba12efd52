"""Scripts in TensorRT's usual style, in a CUDA context of their own as pycuda.autoinit makes one.

test_tensorrt.py runs them in a process that has a driver. An argument is one script's name.
"""

import ctypes
import json
import sys
from types import SimpleNamespace
from typing import Any

import numpy as np
import onnx
import onnx.parser
import pytest
from harness import Array, onnxruntime_outputs
from onnx import numpy_helper

import ferrule.tensorrt as trt

cuda, rng = ctypes.CDLL("libcuda.so.1"), np.random.default_rng(0)
HEADER = '<ir_version: 9, opset_import: ["": 17]>'
NETWORK = """net (float[n, 8, 6, 6] x) => (float[n, 8, 6, 6] y, float total) {
    [conv] c = Conv<pads = [1, 1, 1, 1]>(x, w)  [same] i = Identity(c)  [relu] y = Relu(i)
    [mean] total = ReduceMean<keepdims = 0>(y) }"""


class Lines(trt.ILogger):
    def __init__(self) -> None:
        trt.ILogger.__init__(self)
        self.errors: list[str] = []

    def log(self, severity: Any, msg: str) -> None:
        if severity <= trt.ILogger.Severity.ERROR:
            self.errors.append(msg)


logger = Lines()


def allocate(size: int) -> int:
    address = ctypes.c_uint64()
    assert not cuda.cuMemAlloc_v2(ctypes.byref(address), ctypes.c_size_t(max(size, 1)))
    return address.value


def upload(array: Array) -> int:
    address = allocate(array.nbytes)
    assert not cuda.cuMemcpyHtoD_v2(ctypes.c_uint64(address), array.ctypes, ctypes.c_size_t(array.nbytes))
    return address


def download(address: int, shape: Any, dtype: trt.DataType) -> Array:
    array = np.empty(shape, trt.nptype(dtype))
    assert not cuda.cuMemcpyDtoH_v2(array.ctypes, ctypes.c_uint64(address), ctypes.c_size_t(array.nbytes))
    return array


def model_of(text: str = NETWORK, scale: float = 0.1) -> onnx.ModelProto:
    model = onnx.parser.parse_model(HEADER + text)
    weights = np.random.default_rng(1).standard_normal((8, 8, 3, 3), np.float32) * np.float32(scale)
    model.graph.initializer.append(numpy_helper.from_array(weights, "w"))
    return model


def parsed(model: onnx.ModelProto) -> tuple[Any, Any, Any]:
    assert trt.init_libnvinfer_plugins(logger, "")
    builder = trt.Builder(logger)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.EXPLICIT_BATCH))
    assert trt.OnnxParser(network, logger).parse(model.SerializeToString()), logger.errors
    config = builder.create_builder_config()
    config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, 1 << 30)
    config.builder_optimization_level = 0
    return builder, network, config


def add_profile(builder: Any, config: Any, least: int, most: int, name: str = "x") -> None:
    profile = builder.create_optimization_profile()
    profile.set_shape(name, (least, 8, 6, 6), (most, 8, 6, 6), max=(most, 8, 6, 6))
    config.add_optimization_profile(profile)


def built(builder: Any, network: Any, config: Any) -> Any:
    with builder.build_serialized_network(network, config) as plan, trt.Runtime(logger) as runtime:
        return runtime.deserialize_cuda_engine(memoryview(plan))


def infer(engine: Any, x: Array, profile: int = 0, synchronous: bool = False) -> list[Array]:
    stream, context = ctypes.c_void_p(), engine.create_execution_context()
    assert not cuda.cuStreamCreate(ctypes.byref(stream), 0)
    assert context.set_optimization_profile_async(profile, stream.value)
    addresses, outputs = [], []
    for name in engine:
        dtype = engine.get_tensor_dtype(name)
        if engine.get_tensor_mode(name) == trt.TensorIOMode.INPUT:
            assert context.set_input_shape(name, x.shape)
            addresses.append(upload(x))
        else:
            addresses.append(allocate(trt.volume(context.get_tensor_shape(name)) * dtype.itemsize))
            outputs.append((addresses[-1], context.get_tensor_shape(name), dtype))
    if synchronous:
        assert context.execute_v2(addresses), logger.errors
    else:
        for index, address in enumerate(addresses):
            assert context.set_tensor_address(engine.get_tensor_name(index), address)
        assert context.execute_async_v3(stream_handle=stream.value), logger.errors
        assert not cuda.cuStreamSynchronize(stream)
    return [download(*output) for output in outputs]


def pictures(count: int) -> Array:
    return rng.normal(size=(count, 8, 6, 6)).astype(np.float32)


def assert_near(got: list[Array], wanted: list[Array], limit: float) -> None:
    for a, b in zip(got, wanted, strict=True):
        assert a.shape == b.shape
        error = np.linalg.norm(a - b) / (np.linalg.norm(b) or 1)
        assert error <= limit, error


def profiles_and_a_scalar_output() -> None:
    builder, network, config = parsed(model := model_of())
    assert (network.num_inputs, network.get_input(0).shape, network.get_output(1).shape) == (1, (-1, 8, 6, 6), ())
    config.clear_flag(trt.BuilderFlag.TF32)
    add_profile(builder, config, 1, 2)
    add_profile(builder, config, 3, 4)
    engine = built(builder, network, config)
    assert list(engine) == ["x", "y", "total"] and engine.get_tensor_profile_shape("x", 1)[2] == (4, 8, 6, 6)
    for profile, x in enumerate((pictures(2), pictures(3))):
        assert_near(infer(engine, x, profile, synchronous=bool(profile)), onnxruntime_outputs(model, {"x": x}), 1e-5)
    context = engine.create_execution_context()
    assert context.get_tensor_shape("x")[0] == -1 and context.infer_shapes() == ["x"]
    assert not context.set_input_shape("x", (9, 8, 6, 6)) and "'x'" in logger.errors[-1]
    assert not context.execute_async_v3(0)


def edits_and_layer_precision() -> None:
    builder, network, config = parsed(model := model_of())
    config.set_flag(trt.BuilderFlag.FP16)
    config.clear_flag(trt.BuilderFlag.TF32)
    assert network.get_layer(0).type == trt.LayerType.CONVOLUTION
    for layer in network:
        layer.precision = trt.float32
    network.get_input(0).name, network.get_input(0).shape = "images", [2, 8, 6, 6]
    network.get_output(0).dtype = trt.float16
    network.unmark_output(network.get_output(1))
    network.mark_output(network.get_layer(0).get_output(0))
    engine, x = built(builder, network, config), pictures(2)
    assert list(engine) == ["images", "y", "c"] and engine.get_tensor_shape("images") == x.shape
    (y, c), wanted = infer(engine, x), onnxruntime_outputs(model, {"x": x})[0]
    assert y.dtype == np.float16
    assert_near([y], [wanted], 1e-3)
    assert_near([np.maximum(c, 0)], [wanted], 1e-5)
    report = json.loads(engine.create_engine_inspector().get_engine_information(trt.LayerInformationFormat.JSON))
    conv = next(layer for layer in report["Layers"] if "conv" in layer["Name"])
    assert conv["Outputs"][0]["Dimensions"] == [2, 8, 6, 6] and report["Bindings"] == list(engine)


def output_allocators() -> None:
    class Allocator(trt.IOutputAllocator):
        def __init__(self) -> None:
            self.addresses: dict[str, int] = {}
            self.shapes: dict[str, Any] = {}

        def reallocate_output(self, tensor_name: str, memory: int, size: int, alignment: int) -> int:
            self.addresses[tensor_name] = allocate(size)
            return self.addresses[tensor_name]

        def notify_shape(self, tensor_name: str, shape: Any) -> None:
            self.shapes[tensor_name] = shape

    model = model_of("net (float[5] x) => (float[5] y, int64[1, k] at) { y = Relu(x)  at = NonZero(y) }")
    engine, allocator = built(*parsed(model)), Allocator()
    context = engine.create_execution_context()
    for x in np.array([[1, -1, 0, 0, 0], [1, 2, 3, -4, 5]], np.float32):
        assert context.set_output_allocator("y", allocator) and context.set_output_allocator("at", allocator)
        assert context.set_tensor_address("x", upload(x)) and context.execute_async_v3(0), logger.errors
        got = [download(allocator.addresses[n], allocator.shapes[n], engine.get_tensor_dtype(n)) for n in ("y", "at")]
        assert_near(got, onnxruntime_outputs(model, {"x": x}), 0)


def calibrators_and_caches() -> None:
    class Calibrator(trt.IInt8MinMaxCalibrator):
        def __init__(self) -> None:
            trt.IInt8MinMaxCalibrator.__init__(self)
            self.batches, self.cache = [pictures(2) for _ in range(4)], b""

        def get_batch(self, names: list[str]) -> list[int] | None:
            assert names == ["x"] and not self.cache
            return [upload(self.batches.pop())] if self.batches else None

        def read_calibration_cache(self) -> bytes | None:
            return self.cache or None

        def write_calibration_cache(self, cache: Any) -> None:
            self.cache = bytes(cache)

    builder, network, config = parsed(model := model_of())
    add_profile(builder, config, 2, 2)
    config.set_flag(trt.BuilderFlag.INT8)
    config.int8_calibrator = calibrator = Calibrator()
    config.set_timing_cache(config.create_timing_cache(b"TRT\0 cache"), ignore_mismatch=False)
    x = pictures(2)
    first = infer(built(builder, network, config), x)
    assert not calibrator.batches and b"\nx: " in calibrator.cache
    assert_near(first, onnxruntime_outputs(model, {"x": x}), 0.05)
    assert_near(infer(built(builder, network, config), x), onnxruntime_outputs(model, {"x": x}), 0.05)  # from the cache
    assert b"TRT" not in config.get_timing_cache().serialize()


def refitting() -> None:
    builder, network, config = parsed(model_of())
    add_profile(builder, config, 1, 2)
    config.set_flag(trt.BuilderFlag.REFIT)
    config.clear_flag(trt.BuilderFlag.TF32)
    engine, x = built(builder, network, config), pictures(2)
    context, refitter = engine.create_execution_context(), trt.Refitter(engine, logger)
    addresses = [upload(x), allocate(x.nbytes), allocate(4)]
    assert context.set_input_shape("x", x.shape) and context.execute_v2(addresses)
    assert refitter.get_all_weights() == ["w"] and not refitter.set_named_weights("w", np.zeros(3, np.float32))
    for scale in (0.2, -0.3):
        model = model_of(scale=scale)
        if scale > 0:
            assert refitter.set_named_weights(
                "w", trt.Weights(numpy_helper.to_array(model.graph.initializer[0]).ravel())
            )
        else:
            assert trt.OnnxParserRefitter(refitter, logger).refit_from_bytes(model.SerializeToString())
        assert not refitter.get_missing_weights() and refitter.refit_cuda_engine(), logger.errors
        assert context.execute_async_v3(0) and not cuda.cuCtxSynchronize()
        assert_near([download(addresses[1], x.shape, trt.float32)], onnxruntime_outputs(model, {"x": x})[:1], 1e-5)


def failures_reach_the_logger() -> None:
    builder = trt.Builder(logger)
    unknown = model_of("net (float[1] x) => (float[1] y) { y = Nonsense(x) }").SerializeToString()
    for data, words in ((b"not a model", "ONNX"), (unknown, "Nonsense")):
        parser = trt.OnnxParser(builder.create_network(), logger)
        assert not parser.parse(data) and parser.num_errors == 1 and words in str(parser.get_error(0))
    assert builder.build_serialized_network(builder.create_network(), builder.create_builder_config()) is None
    assert "empty" in logger.errors[-1]
    assert trt.Runtime(logger).deserialize_cuda_engine(b"ftrt" + bytes(100)) is None and "engine" in logger.errors[-1]
    builder, network, config = parsed(model_of())
    config.default_device_type = trt.DeviceType.DLA
    assert builder.build_serialized_network(network, config) is None and "DLA" in logger.errors[-1]


def nothing_is_dropped() -> None:
    builder, network, config = parsed(model_of())
    with pytest.raises(RuntimeError, match="'x'"):
        builder.create_optimization_profile().set_shape("x", (4, 8, 6, 6), (2, 8, 6, 6), (8, 8, 6, 6))
    for owner in (builder, network, config, network.get_input(0), network.get_layer(0), trt.Runtime(logger)):
        with pytest.raises(AttributeError, match="nonsense"):
            owner.nonsense = True


def ultralytics_export() -> None:
    """Its exporter, as it is. The rest of ultralytics needs PyTorch on a real GPU."""
    from ultralytics.utils.export.engine import onnx2engine

    class Batch:
        """As much of a PyTorch tensor on the GPU as its calibrator looks at."""

        device = SimpleNamespace(type="cuda")

        def __truediv__(self, _: float) -> "Batch":
            return self

        def data_ptr(self) -> int:
            return upload(pictures(2))

    class Batches(list[dict[str, Batch]]):
        batch_size = 2

    model, x = model_of(NETWORK.replace("[relu] y = Relu", '["/model.1/Sigmoid"] y = Sigmoid')), pictures(1)
    onnx.save(model, "net.onnx")
    for bits, limit in ((16, 1e-3), (8, 0.05)):
        options = {"dynamic": True, "shape": (2, 8, 6, 6), "dataset": Batches([{"img": Batch()}] * 4)}
        with open(onnx2engine("net.onnx", quantize=bits, **options), "rb") as file:
            engine = trt.Runtime(logger).deserialize_cuda_engine(file.read())
        assert engine is not None and engine.description["precision"] == {16: "fp16", 8: "int8"}[bits]
        assert_near(infer(engine, x, synchronous=True), onnxruntime_outputs(model, {"x": x}), limit)


SCRIPTS = (
    profiles_and_a_scalar_output,
    edits_and_layer_precision,
    output_allocators,
    calibrators_and_caches,
    failures_reach_the_logger,
    nothing_is_dropped,
    refitting,
)

if __name__ == "__main__":
    assert not cuda.cuInit(0) and not cuda.cuCtxCreate_v2(ctypes.byref(ctypes.c_void_p()), 0, 0)
    for argument in sys.argv[1:] or [script.__name__ for script in SCRIPTS]:
        globals()[argument]()
        print("passed", argument, flush=True)
