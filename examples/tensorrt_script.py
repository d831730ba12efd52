"""A script in TensorRT's usual style, in which only the import has changed. It checks itself against ONNX Runtime.

    python3 examples/tensorrt_script.py MODEL.onnx [--fp16] [--batch N]

It needs a GPU, cuda-bindings 13 and onnxruntime. Inputs are random floats; only their first extent may be dynamic.
"""

import argparse
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from cuda.bindings import driver as cuda

import ferrule.tensorrt as trt  # was: import tensorrt as trt

LOGGER = trt.Logger(trt.Logger.WARNING)


def call(result: tuple[Any, ...]) -> Any:
    status, *values = result
    if status != cuda.CUresult.CUDA_SUCCESS:
        raise RuntimeError(status)
    return values[0] if values else None


def make_context() -> None:
    """As `import pycuda.autoinit` does: a context of the script's own, which is not the primary one."""
    call(cuda.cuInit(0))
    call(cuda.cuCtxCreate(None, 0, call(cuda.cuDeviceGet(0))))


def build(model: str, path: Path, fp16: bool, batch: int) -> None:
    trt.init_libnvinfer_plugins(LOGGER, "")
    builder = trt.Builder(LOGGER)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.EXPLICIT_BATCH))
    parser = trt.OnnxParser(network, LOGGER)
    if not parser.parse_from_file(model):
        sys.exit("\n".join(str(parser.get_error(index)) for index in range(parser.num_errors)))
    config, profile = builder.create_builder_config(), builder.create_optimization_profile()
    config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, 1 << 30)
    if fp16:
        config.set_flag(trt.BuilderFlag.FP16)
    for index in range(network.num_inputs):
        tensor = network.get_input(index)
        if tensor and -1 in tensor.shape:
            profile.set_shape(tensor.name, *((extent, *tensor.shape[1:]) for extent in (1, batch, batch)))
    config.add_optimization_profile(profile)
    plan = builder.build_serialized_network(network, config)
    if plan is None:
        sys.exit("the build failed")
    path.write_bytes(plan)


def infer(path: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the inputs and the outputs."""
    engine = trt.Runtime(LOGGER).deserialize_cuda_engine(path.read_bytes())
    context = engine.create_execution_context() if engine else None
    if engine is None or context is None:
        sys.exit("the engine did not load")
    stream, rng = call(cuda.cuStreamCreate(0)), np.random.default_rng(0)
    inputs, outputs, addresses = {}, {}, {}
    for name in engine:
        dtype = trt.nptype(engine.get_tensor_dtype(name))
        if engine.get_tensor_mode(name) == trt.TensorIOMode.INPUT:
            shape = engine.get_tensor_profile_shape(name, 0)[1]
            context.set_input_shape(name, shape)
            inputs[name] = rng.standard_normal(tuple(shape)).astype(dtype)
        else:
            outputs[name] = np.empty(tuple(context.get_tensor_shape(name)), dtype)
        size = trt.volume(context.get_tensor_shape(name)) * np.dtype(dtype).itemsize
        addresses[name] = call(cuda.cuMemAlloc(size))
        context.set_tensor_address(name, int(addresses[name]))
    for name, array in inputs.items():
        call(cuda.cuMemcpyHtoDAsync(addresses[name], array.ctypes.data, array.nbytes, stream))
    if not context.execute_async_v3(stream_handle=int(stream)):
        sys.exit("the engine did not run")
    for name, array in outputs.items():
        call(cuda.cuMemcpyDtoHAsync(array.ctypes.data, addresses[name], array.nbytes, stream))
    call(cuda.cuStreamSynchronize(stream))
    return inputs, outputs


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--fp16", action="store_true")
    parser.add_argument("--batch", type=int, default=1)
    arguments = parser.parse_args()
    make_context()
    with tempfile.TemporaryDirectory() as folder:
        build(arguments.model, Path(folder, "model.engine"), arguments.fp16, arguments.batch)
        inputs, outputs = infer(Path(folder, "model.engine"))
    expected = onnxruntime.InferenceSession(arguments.model).run(list(outputs), inputs)
    passed = True
    for (name, got), wanted in zip(outputs.items(), expected, strict=True):
        error = np.linalg.norm(got.astype(float) - wanted) / np.linalg.norm(wanted)
        print(f"{name}: shape {got.shape}, relative error {error:.1e} against ONNX Runtime")
        passed &= got.shape == wanted.shape and bool(error < 1e-2)
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
