"""Scripts in TensorRT's usual style, in a CUDA context of their own as pycuda.autoinit makes one.

test_tensorrt.py runs them in a process that has a driver. An argument is one script's name.
"""

import copy
import ctypes
import gc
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


def start() -> None:
    assert not cuda.cuInit(0) and not cuda.cuCtxCreate_v2(ctypes.byref(ctypes.c_void_p()), 0, 0)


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
    plan = builder.build_serialized_network(network, config)
    assert plan, logger.errors
    with plan, trt.Runtime(logger) as runtime:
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


class Allocator(trt.IOutputAllocator):
    def __init__(self) -> None:
        self.addresses: dict[str, int] = {}
        self.shapes: dict[str, Any] = {}

    def reallocate_output(self, tensor_name: str, memory: int, size: int, alignment: int) -> int:
        self.addresses[tensor_name] = allocate(size)
        return self.addresses[tensor_name]

    def notify_shape(self, tensor_name: str, shape: Any) -> None:
        self.shapes[tensor_name] = shape


def infer_by_name(engine: Any, inputs: dict[str, Array]) -> dict[str, Array]:
    context, allocator = engine.create_execution_context(), Allocator()
    assert context.set_all_tensors_debug_state(True) and context.set_debug_listener(object())  # as Polygraphy does
    for name in engine:
        if name not in inputs:
            assert context.set_output_allocator(name, allocator)
        elif engine.is_shape_inference_io(name):
            assert context.set_tensor_address(name, inputs[name].ctypes.data)
        else:
            assert context.set_tensor_address(name, upload(inputs[name]))
    assert context.execute_async_v3(0) and not cuda.cuCtxSynchronize(), logger.errors
    shapes = allocator.shapes.items()
    return {name: download(allocator.addresses[name], shape, engine.get_tensor_dtype(name)) for name, shape in shapes}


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
    model = model_of("net (float[5] x) => (float[5] y, int64[1, k] at) { y = Relu(x)  at = NonZero(y) }")
    engine, allocator = built(*parsed(model)), Allocator()
    context = engine.create_execution_context()
    for x in np.array([[1, -1, 0, 0, 0], [1, 2, 3, -4, 5]], np.float32):
        assert context.set_output_allocator("y", allocator) and context.set_output_allocator("at", allocator)
        assert context.set_tensor_address("x", upload(x)) and context.execute_async_v3(0), logger.errors
        got = [download(allocator.addresses[n], allocator.shapes[n], engine.get_tensor_dtype(n)) for n in ("y", "at")]
        assert_near(got, onnxruntime_outputs(model, {"x": x}), 0)
        assert context.get_tensor_shape("at") == (1, -1) and context.get_max_output_size("at") == 40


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
            self.cache = cache.tobytes()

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


def layers_of_network(builder: Any, flags: int, shape: Any) -> Any:
    """NETWORK's first output, layer by layer."""
    network = builder.create_network(flags)
    weights = numpy_helper.to_array(model_of().graph.initializer[0])
    conv = network.add_convolution(network.add_input("x", trt.float32, shape), 8, (3, 3), weights, trt.Weights())
    conv.name, conv.padding = "conv", (1, 1)
    relu = network.add_activation(conv.get_output(0), trt.ActivationType.RELU)
    relu.get_output(0).name = "y"
    network.mark_output(relu.get_output(0))
    return network


def exact_config(builder: Any) -> Any:
    config = builder.create_builder_config()
    config.flags, config.builder_optimization_level, config.max_workspace_size = 0, 0, 1 << 20
    return config


def bindings_of_version_8() -> None:
    builder, network, config = parsed(model := model_of())
    config.flags = 1 << int(trt.BuilderFlag.STRICT_TYPES)
    add_profile(builder, config, 1, 2)
    add_profile(builder, config, 3, 4)
    engine, x = builder.build_engine(network, config), pictures(3)
    context, first = engine.create_execution_context(), engine.get_binding_index("x [profile 1]")
    assert (engine.num_bindings, first, engine.get_profile_shape(1, first)[2]) == (6, 3, (4, 8, 6, 6))
    assert engine.binding_is_input(first) and engine.get_binding_dtype("y") == trt.float32
    context.active_optimization_profile = 1
    assert not context.all_binding_shapes_specified and context.set_binding_shape(first, x.shape)
    addresses = [0, 0, 0, upload(x), allocate(x.nbytes), allocate(4)]
    assert context.execute_async_v2(bindings=addresses, stream_handle=0) and not cuda.cuCtxSynchronize()
    y = download(addresses[4], context.get_binding_shape(4), trt.float32)
    assert_near([y], onnxruntime_outputs(model, {"x": x})[:1], 1e-5)


def implicit_batches() -> None:
    builder, x = trt.Builder(logger), pictures(2)
    network = layers_of_network(builder, 0, (8, 6, 6))
    builder.max_batch_size = 3
    engine = built(builder, network, exact_config(builder))
    assert engine.has_implicit_batch_dimension and engine.max_batch_size == 3
    assert engine.get_binding_shape(1) == (8, 6, 6)
    context, addresses = engine.create_execution_context(), [upload(x), allocate(x.nbytes)]
    assert context.execute(2, addresses), logger.errors
    assert_near([download(addresses[1], x.shape, trt.float32)], onnxruntime_outputs(model_of(), {"x": x})[:1], 1e-5)
    assert not context.execute(4, addresses) and "1 to 3" in logger.errors[-1]


def formats() -> None:
    builder, x = trt.Builder(logger), np.round(pictures(2) * 16) / 16
    network = layers_of_network(builder, 1, x.shape)
    first, last = network.get_input(0), network.get_output(0)
    first.dtype, first.dynamic_range = trt.int8, (-127 / 16, 127 / 16)
    first.allowed_formats, last.allowed_formats = 1 << int(trt.TensorFormat.CHW4), 1 << int(trt.TensorFormat.HWC)
    engine = built(builder, network, exact_config(builder))
    context = engine.create_execution_context()
    assert engine.get_tensor_shape("x") == x.shape and engine.get_tensor_components_per_element("x") == 4
    assert engine.get_tensor_format("y") == trt.TensorFormat.HWC and context.get_tensor_strides("y") == (288, 1, 48, 8)
    codes = np.ascontiguousarray((x * 16).astype(np.int8).reshape(2, 2, 4, 6, 6).transpose(0, 1, 3, 4, 2))
    addresses = [upload(codes), allocate(x.nbytes)]
    assert context.execute_v2(addresses)
    y = download(addresses[1], (2, 6, 6, 8), trt.float32).transpose(0, 3, 1, 2)
    assert_near([y], onnxruntime_outputs(model_of(), {"x": x})[:1], 1e-5)


def shape_tensors() -> None:
    model = model_of("net (float[12] x, int64[2] s) => (float[a, b] y) { r = Reshape(x, s) y = Transpose(r) }")
    builder, network, config = parsed(model)
    profile = builder.create_optimization_profile()
    profile.set_shape_input("s", (2, 2), (3, 4), (6, 6))
    config.add_optimization_profile(profile)
    engine = built(builder, network, config)
    assert engine.get_tensor_location("s") == trt.TensorLocation.HOST and engine.get_tensor_shape("s") == (2,)
    assert engine.get_tensor_profile_values(0, "s") == [[2, 2], [3, 4], [6, 6]]
    feed = {"x": np.arange(12, dtype=np.float32), "s": np.array([2, 6])}
    assert_near([infer_by_name(engine, feed)["y"]], onnxruntime_outputs(model, feed), 0)
    context = engine.create_execution_context()
    assert context.set_tensor_address("s", feed["s"].ctypes.data) and context.get_tensor_shape("y") == (6, 2)
    assert context.set_tensor_address("s", 256) and not context.execute_async_v3(0)
    assert "host memory" in logger.errors[-1]


def layers_after_a_model() -> None:
    """The usual way to add NMS to a detector."""
    builder, network, config = parsed(model_of("net (float[1, 3, 6] x) => (float[1, 3, 6] y) { y = Relu(x) }"))
    relu = network.get_layer(0)
    relu.__class__ = trt.IActivationLayer
    assert relu.type == trt.ActivationType.RELU and "type" in dir(relu) and "alpha" not in dir(relu)
    network.unmark_output(y := network.get_output(0))
    parts = [network.add_slice(y, (0, 0, at), (1, 3, size), (1, 1, 1)).get_output(0) for at, size in ((0, 4), (4, 2))]
    creator = trt.get_plugin_registry().get_plugin_creator("EfficientNMS_TRT", "1", "")
    fields = [
        trt.PluginField("max_output_boxes", np.array([3], np.int32), trt.PluginFieldType.INT32),
        trt.PluginField("score_threshold", np.array([0.3], np.float32), trt.PluginFieldType.FLOAT32),
    ]
    layer = network.add_plugin_v2(parts, creator.create_plugin("nms", trt.PluginFieldCollection(fields)))
    for index, name in enumerate(("count", "boxes", "scores", "classes")):
        layer.get_output(index).name = name
        network.mark_output(layer.get_output(index))
    x = np.array([[[0, 0, 2, 2, 0.75, 0], [0, 0, 2, 2.1, 0.5, 0], [5, 5, 6, 6, 0.1, 0.5]]], np.float32)
    found = infer_by_name(built(builder, network, config), {"x": x})
    assert found["count"].tolist() == [[2]] and found["scores"].tolist() == [[0.75, 0.5, 0]]
    assert found["classes"][0, :2].tolist() == [0, 1]


def device_weights_profilers_and_allocators() -> None:
    class Times(trt.IProfiler, dict[str, float]):
        report_layer_time = dict.__setitem__

    class Memory(trt.IGpuAllocator, list[int]):
        def allocate(self, size: int, alignment: int, flags: int) -> int:
            self.append(allocate(size))
            return self[-1]

        def deallocate(self, memory: int) -> bool:
            self.remove(memory)
            return True

    builder, x, model = trt.Builder(logger), pictures(2), model_of(scale=0.3)
    network, config = layers_of_network(builder, 1, x.shape), exact_config(builder)
    network.mark_output(network.add_softmax(network.add_shuffle(network.get_output(0)).get_output(0)).get_output(0))
    config.set_flag(trt.BuilderFlag.REFIT)
    builder.gpu_allocator = memory = Memory()
    engine = builder.build_engine_with_config(network, config)
    refitter, weights = trt.Refitter(engine, logger), numpy_helper.to_array(model.graph.initializer[0])
    assert refitter.get_all() == (["conv"], [trt.WeightsRole.KERNEL])
    prototype = refitter.get_weights_prototype("conv.kernel")
    on_device = trt.Weights(prototype.dtype, upload(weights), prototype.size)
    assert refitter.set_named_weights("conv.kernel", on_device, trt.TensorLocation.DEVICE)
    assert refitter.refit_cuda_engine(), logger.errors
    context = engine.create_execution_context()
    context.profiler = times = Times()
    addresses = [upload(x), allocate(x.nbytes), allocate(x.nbytes)]
    assert context.execute_v2(addresses), logger.errors
    assert_near([download(addresses[1], x.shape, trt.float32)], onnxruntime_outputs(model, {"x": x})[:1], 1e-5)
    assert any("conv" in name for name in times) and len(memory) == bool(engine.device_memory_size)
    del context
    assert not memory


def faults_of_a_run() -> None:
    model = model_of("net (float[4] x, int64[1] i) => (float[1] y) { [lookup] y = Gather(x, i) }")
    context = built(*parsed(model)).create_execution_context()
    addresses = [upload(np.ones(4, np.float32)), upload(np.array([9])), allocate(4)]
    assert not context.execute_async_v2(addresses, 0) and "int64" in logger.errors[-1]
    assert not context.execute_v2(addresses) and "lookup" in logger.errors.pop()
    assert context.execute_async_v3(0) and not cuda.cuCtxSynchronize()
    assert not context.execute_async_v3(0) and "lookup" in logger.errors.pop()
    assert context.execute_v2([addresses[0], upload(np.array([3])), addresses[2]])


def misuse_is_an_error() -> None:
    builder, other = trt.Builder(logger), trt.Builder(logger).create_network()
    network, config = layers_of_network(builder, 1, (2, 8, 6, 6)), exact_config(builder)
    x, layer = network.get_input(0), layers_of_network(builder, 1, (2, 8, 6, 6)).get_layer(0)
    gc.collect()
    assert layer.get_output(0).shape == (2, 8, 6, 6) and layer.get_output(2**32) is None  # it keeps its network
    for error, misuse in (
        (TypeError, lambda: network.add_softmax(None)),
        (TypeError, lambda: network.add_activation(x, trt.PoolingType.MAX)),
        (TypeError, lambda: network.add_constant((1,), np.ones(1))),
        (TypeError, lambda: copy.copy(network)),
        (ValueError, lambda: other.add_softmax(x)),
    ):
        with pytest.raises(error):
            misuse()
    assert other.add_constant((4,), trt.Weights(trt.float32, 256, 4)) is None and "host memory" in logger.errors[-1]
    assert builder.build_serialized_network(other, config) is None and "earlier call" in logger.errors[-1]

    class Meddler(trt.IProgressMonitor):
        def phase_start(self, *_: Any) -> None:
            assert network.add_softmax(x) is None

    engine = builder.build_engine(network, config)
    context, config.progress_monitor = engine.create_execution_context(), Meddler()
    builder.build_engine(network, config)
    assert "being built" in logger.errors[-1]
    engine.native.close()
    engine.__del__()
    assert engine.create_execution_context() is None and not context.set_input_shape("x", [2**70] * 20)
    assert not context.execute_v2([0, 0]) and not context.set_optimization_profile_async(2**32, 0)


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
    bindings_of_version_8,
    implicit_batches,
    formats,
    shape_tensors,
    layers_after_a_model,
    device_weights_profilers_and_allocators,
    faults_of_a_run,
    misuse_is_an_error,
)

if __name__ == "__main__":
    start()
    for argument in sys.argv[1:] or [script.__name__ for script in SCRIPTS]:
        globals()[argument]()
        print("passed", argument, flush=True)
