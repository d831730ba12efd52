"""Loading engines, and asking about them."""

import json
import weakref
from collections.abc import Iterator
from functools import cached_property
from typing import Any

from .._engine import Engine, load
from .._model import Buffer
from .._tensors import TensorInfo
from ..errors import InvalidArgumentError
from ._basics import Dims, IHostMemory, ILogger, Sealed, log_to, logged
from ._context import IExecutionContext
from ._enums import (
    DataType,
    EngineCapability,
    ExecutionContextAllocationStrategy,
    LayerInformationFormat,
    ProfilingVerbosity,
    TensorFormat,
    TensorIOMode,
    TensorLocation,
    data_type_of,
)


class ICudaEngine(Sealed):
    """`native` is the `ferrule.Engine`."""

    name, has_implicit_batch_dimension, num_aux_streams, streamable_weights_size = "Unnamed Network 0", False, 0, 0
    profiling_verbosity, engine_capability = ProfilingVerbosity.DETAILED, EngineCapability.STANDARD

    def __init__(self, native: Engine, logger: ILogger) -> None:
        self.native, self.logger = native, logger
        self._infos = {info.name: info for info in (*native.inputs, *native.outputs)}
        self._names = list(self._infos)
        self.contexts: weakref.WeakSet[IExecutionContext] = weakref.WeakSet()
        self.num_io_tensors, self.num_optimization_profiles = len(self._names), len(native.profiles)

    def _info(self, name: str) -> TensorInfo:
        if name not in self._infos:
            raise InvalidArgumentError(f"the engine has no tensor '{name}'; it has {', '.join(self._names)}")
        return self._infos[name]

    @cached_property
    def description(self) -> dict[str, Any]:
        return self.native.describe()

    @property
    def refittable(self) -> bool:
        return bool(self.description["portable"])

    def become(self, native: Engine) -> None:
        """A refit makes a new engine here, where TensorRT changes the old one under its contexts."""
        vars(self)["native"] = native
        for context in self.contexts:
            context.follow_engine()

    def __len__(self) -> int:
        return self.num_io_tensors

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __getitem__(self, key: int | str) -> Any:
        return self._names.index(key) if isinstance(key, str) else self._names[key]

    def get_tensor_name(self, index: int) -> str:
        return self._names[index]

    def get_tensor_mode(self, name: str) -> TensorIOMode:
        if name not in self._infos:
            return TensorIOMode.NONE
        return TensorIOMode.INPUT if name in self.native.profiles[0] else TensorIOMode.OUTPUT

    def get_tensor_shape(self, name: str) -> Dims:
        return Dims(self._info(name).shape or ())

    def get_tensor_dtype(self, name: str) -> DataType:
        return data_type_of(self._info(name).onnx_type)

    def get_tensor_profile_shape(self, name: str, profile_index: int) -> list[Dims]:
        return [Dims(shape) for shape in self.native.profiles[profile_index].get(self._info(name).name, ())]

    def get_tensor_location(self, name: str) -> TensorLocation:
        return TensorLocation.DEVICE

    def is_shape_inference_io(self, name: str) -> bool:
        """Tensors that hold shapes are in device memory, like any other."""
        return False

    def get_tensor_format(self, name: str, profile_index: int = 0) -> TensorFormat:
        return TensorFormat.LINEAR

    def get_tensor_format_desc(self, name: str, profile_index: int = 0) -> str:
        return f"Row major linear {self.get_tensor_dtype(name).name} format (kLINEAR)"

    def get_tensor_vectorized_dim(self, name: str, profile_index: int = 0) -> int:
        return -1

    def get_tensor_components_per_element(self, name: str, profile_index: int = 0) -> int:
        return 1

    def get_tensor_bytes_per_component(self, name: str, profile_index: int = 0) -> int:
        return self.get_tensor_dtype(name).itemsize

    @property
    def num_layers(self) -> int:
        return len(self.description["kernels"])

    @property
    def device_memory_size(self) -> int:
        return int(self.description["max_activation_bytes"])

    device_memory_size_v2 = device_memory_size

    def get_device_memory_size_for_profile(self, profile_index: int) -> int:
        return self.device_memory_size

    get_device_memory_size_for_profile_v2 = get_device_memory_size_for_profile

    def serialize(self) -> IHostMemory:
        return IHostMemory(self.native.serialize())

    def create_execution_context(
        self, strategy: ExecutionContextAllocationStrategy = ExecutionContextAllocationStrategy.STATIC
    ) -> IExecutionContext | None:
        """Under any strategy, a context allocates what its shapes need unless it is given memory."""
        context: IExecutionContext | None = logged(self.logger, None, IExecutionContext, self)
        return context

    create_execution_context_without_device_memory = create_execution_context

    def create_engine_inspector(self) -> "EngineInspector":
        return EngineInspector(self)


class EngineInspector(Sealed):
    """Each kernel is a layer."""

    _settable = ("execution_context",)
    execution_context: IExecutionContext | None = None

    def __init__(self, engine: ICudaEngine) -> None:
        self._engine = engine

    def _layer(self, index: int) -> dict[str, Any]:
        kernel = self._engine.description["kernels"][index]
        return {
            "Name": " + ".join(kernel["nodes"]) or f"{kernel['name']} {index}",
            "LayerType": kernel["name"],
            "Inputs": [describe_tensor(f"{index}:in{i}", text) for i, text in enumerate(kernel["inputs"])],
            "Outputs": [describe_tensor(f"{index}:out{i}", text) for i, text in enumerate(kernel["outputs"])],
            "TacticName": f"{kernel['tactic']} {kernel['configuration']}".strip(),
            "Metadata": "\x1f".join(f"[ONNX Layer: {node}]" for node in kernel["nodes"]),
        }

    def get_layer_information(self, layer_index: int, format: LayerInformationFormat) -> str:
        layer = self._layer(layer_index)
        if format == LayerInformationFormat.JSON:
            return json.dumps(layer)
        return ", ".join(f"{key}: {value}" for key, value in layer.items()) + "\n"

    def get_engine_information(self, format: LayerInformationFormat) -> str:
        indices, names = range(self._engine.num_layers), list(self._engine)
        if format == LayerInformationFormat.JSON:
            return json.dumps({"Layers": [self._layer(index) for index in indices], "Bindings": names})
        layers = "".join(self.get_layer_information(index, format) for index in indices)
        return f"Layers:\n{layers}\nBindings:\n" + "".join(f"{name}\n" for name in names)


def describe_tensor(name: str, text: str) -> dict[str, Any]:
    """From text such as "float16 [batch, 64, 56, 56] NHWC"."""
    dtype, _, rest = text.partition(" [")
    extents, _, layout = rest.rpartition("]")
    dims, depth = [""], 0
    for character in extents:
        depth += (character == "(") - (character == ")")
        dims[-1:] = [dims[-1], ""] if character == "," and not depth else [dims[-1] + character]
    shape = [int(extent) if extent.strip().isdigit() else -1 for extent in dims if extent]
    return {"Name": name, "Location": "Device", "Dimensions": shape, "Format/Datatype": f"{dtype}{layout}"}


class Runtime(Sealed):
    _settable = ("logger", "engine_host_code_allowed")
    num_DLA_cores, DLA_core, engine_host_code_allowed = 0, -1, False

    def __init__(self, logger: ILogger) -> None:
        self.logger = logger

    def deserialize_cuda_engine(self, serialized_engine: Buffer) -> ICudaEngine | None:
        native = logged(self.logger, None, lambda: load(serialized_engine, device="cuda", log=log_to(self.logger)))
        return None if native is None else ICudaEngine(native, self.logger)
