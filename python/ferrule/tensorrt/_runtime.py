"""Loading engines, and asking about them."""

import json
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

from .._engine import Engine, load
from .._native import check, create, encode, library, take_json
from .._tensors import Shape, TensorInfo
from ..errors import InvalidArgumentError, UnsupportedError
from . import _declarations as c
from . import _enums as e
from ._basics import IS_BEFORE_10, Dims, Flagged, IHostMemory, Reporting, Sealed, log_to
from ._context import IExecutionContext
from ._enums import DataType, ExecutionContextAllocationStrategy, TensorFormat, TensorIOMode, TensorLocation
from ._interfaces import IGpuAllocator, ILogger, IStreamReader, IStreamReaderV2
from ._plugins import get_plugin_registry

BLOCK_BYTES = 1 << 20


@dataclass
class Port:
    """An input or an output, as its network declared it."""

    name: str
    is_input: bool
    info: TensorInfo  # of the engine's own tensor
    view: dict[str, Any]  # empty if it is linear and holds no shape
    shape: Shape = ()
    type_was_asked: bool = False

    @property
    def holds_shape(self) -> bool:
        return "offsets" in self.view


class IRuntimeConfig(Sealed):
    _strategy = ExecutionContextAllocationStrategy.STATIC

    def set_execution_context_allocation_strategy(self, strategy: ExecutionContextAllocationStrategy) -> None:
        self._strategy = strategy

    def get_execution_context_allocation_strategy(self) -> ExecutionContextAllocationStrategy:
        return self._strategy


class ISerializationConfig(Flagged):
    """An engine is always saved with its weights."""


def by_binding(method: Callable[..., Any]) -> Callable[..., Any]:
    """TensorRT 8's form of a method that takes a tensor's name."""

    def call(engine: "ICudaEngine", index: int | str | None = None, *, name: str = "", binding: Any = None) -> Any:
        return method(engine, engine._bound(next(key for key in (index, binding, name) if key is not None)))

    return call


class ICudaEngine(Reporting):
    """`native` is the `ferrule.Engine`. None has weights that could be streamed."""

    _settings: ClassVar = {"weight_streaming_budget": 0, "weight_streaming_budget_v2": 0}
    native: Engine
    description: dict[str, Any]
    num_io_tensors: int
    num_bindings: int
    num_aux_streams = tactic_sources = streamable_weights_size = 0
    minimum_weight_streaming_budget = weight_streaming_scratch_memory_size = 0
    profiling_verbosity, engine_capability = e.ProfilingVerbosity.DETAILED, e.EngineCapability.STANDARD
    hardware_compatibility_level = e.HardwareCompatibilityLevel.NONE

    def __init__(self, native: Engine, maker: Reporting, allocator: IGpuAllocator | None) -> None:
        self._inherit(maker)
        description = native.describe()
        network = description.get("network") or {"name": "Unnamed Network 0", "max_batch": 0, "ports": {}}
        self._fix(native=native, description=description, name=network["name"], refittable=description["portable"])
        self._allocator, self._max_batch = allocator, network["max_batch"]
        self._contexts: weakref.WeakSet[IExecutionContext] = weakref.WeakSet()
        self._ports: dict[str, Port] = {}
        for info in (*native.inputs, *native.outputs):
            port = Port(info.name, info in native.inputs, info, network["ports"].get(info.name, {}))
            shape = self._converted(port, c.TO_NETWORK, info.shape or ())
            port.shape = (len(shape),)[: len(port.view["shape"])] if port.holds_shape else shape
            self._ports.setdefault(info.name, port)
        self._names, profiles = list(self._ports), len(native.profiles)
        self._fix(num_io_tensors=len(self._names), num_optimization_profiles=profiles)
        self._fix(num_bindings=len(self._names) * profiles, max_batch_size=self._max_batch or 1)
        self._fix(has_implicit_batch_dimension=bool(self._max_batch))

    def _port(self, name: str) -> Port:
        if name not in self._ports:
            raise InvalidArgumentError(f"the engine has no tensor '{name}'; it has {', '.join(self._names)}")
        return self._ports[name]

    def _converted(self, port: Port, conversion: int, extents: Shape, batch: int = 1) -> Shape:
        if not port.view and not self._max_batch and conversion != c.TO_STRIDES:
            return extents
        if len(extents) > c.MOST_AXES or any(abs(extent) >= 2**63 for extent in extents):
            raise InvalidArgumentError(f"{extents} is no valid shape for '{port.name}'")
        shape = c.Shape(len(extents), extents)
        check(library.ferrule_engine_convert_shape(self.native.handle, encode(port.name), conversion, batch, shape))
        return tuple(shape.dims[: shape.rank])

    def _become(self, native: Engine) -> None:
        """A refit makes a new engine here, where TensorRT changes the old one under its contexts."""
        self._fix(native=native)
        for context in list(self._contexts):
            context._open()

    # ---- Tensors by name ----

    def __len__(self) -> int:
        return self.num_bindings if IS_BEFORE_10 else self.num_io_tensors

    def __iter__(self) -> Iterator[Any]:
        return map(self.get_binding_name, range(len(self)))

    def __getitem__(self, key: int | str) -> Any:
        return self.get_binding_index(key) if isinstance(key, str) else self.get_binding_name(range(len(self))[key])

    def get_tensor_name(self, index: int) -> str:
        return self._names[index]

    def get_tensor_mode(self, name: str) -> TensorIOMode:
        if name not in self._ports:
            return TensorIOMode.NONE
        return TensorIOMode.INPUT if self._ports[name].is_input else TensorIOMode.OUTPUT

    def get_tensor_shape(self, name: str) -> Dims:
        return Dims(self._port(name).shape)

    def get_tensor_dtype(self, name: str) -> DataType:
        self._port(name).type_was_asked = True
        return e.data_type_of(self._port(name).info.onnx_type)

    def is_shape_inference_io(self, name: str) -> bool:
        return self._port(name).holds_shape

    def get_tensor_location(self, name: str) -> TensorLocation:
        return TensorLocation.HOST if self._port(name).holds_shape else TensorLocation.DEVICE

    def get_tensor_format(self, name: str, profile_index: int = 0) -> TensorFormat:
        return TensorFormat(self._port(name).view.get("format", 0))

    def get_tensor_format_desc(self, name: str, profile_index: int = 0) -> str:
        format, dtype = self.get_tensor_format(name), e.data_type_of(self._port(name).info.onnx_type)
        kind = "Row major linear" if format == TensorFormat.LINEAR else "Channel packed"
        return f"{kind} {dtype.name} format (k{format.name})"

    def get_tensor_vectorized_dim(self, name: str, profile_index: int = 0) -> int:
        return int(self._port(name).view.get("vector_axis", -1))

    def get_tensor_components_per_element(self, name: str, profile_index: int = 0) -> int:
        return int(self._port(name).view.get("components", 1))

    def get_tensor_bytes_per_component(self, name: str, profile_index: int = 0) -> int:
        return self.get_tensor_dtype(name).itemsize

    def _points(self, name: str, profile: int) -> list[Shape]:
        port = self._port(name)
        return [self._converted(port, c.TO_NETWORK, shape) for shape in self.native.profiles[profile].get(name, ())]

    def get_tensor_profile_shape(self, name: str, profile_index: int) -> list[Dims]:
        port = self._port(name)
        return [Dims(port.shape if port.holds_shape else shape) for shape in self._points(name, profile_index)]

    def get_tensor_profile_values(self, name: Any, profile_index: Any) -> list[list[int]]:
        if isinstance(profile_index, str):  # TensorRT takes them in this order when they are not named
            name, profile_index = profile_index, name
        if not self._port(name).holds_shape:
            raise InvalidArgumentError(f"'{name}' is not a shape tensor")
        return [list(values) for values in self._points(name, profile_index)]

    def get_aliased_input_tensor(self, name: str) -> None:
        return None

    def is_debug_tensor(self, name: str) -> bool:
        return False

    # ---- TensorRT 8's bindings. Each profile has one for each tensor; those of later ones are "NAME [profile K]". ----

    def get_binding_name(self, index: int) -> str | None:
        if not 0 <= index < self.num_bindings:
            return None
        profile, place = divmod(index, self.num_io_tensors)
        return f"{self._names[place]} [profile {profile}]" if profile else self._names[place]

    def get_binding_index(self, name: str) -> int:
        return next((index for index in range(self.num_bindings) if self.get_binding_name(index) == name), -1)

    def _bound(self, binding: int | str) -> str:
        index = self.get_binding_index(binding) if isinstance(binding, str) else binding
        if not 0 <= index < self.num_bindings:
            raise InvalidArgumentError(f"the engine has no binding {binding!r}; it has {', '.join(self._names)}")
        return self._names[index % self.num_io_tensors]

    binding_is_input = by_binding(lambda self, name: self._port(name).is_input)
    is_shape_binding, get_location = by_binding(is_shape_inference_io), by_binding(get_tensor_location)
    is_execution_binding = by_binding(lambda self, name: not self._port(name).holds_shape)
    get_binding_shape, get_binding_dtype = by_binding(get_tensor_shape), by_binding(get_tensor_dtype)
    get_binding_format, get_binding_format_desc = by_binding(get_tensor_format), by_binding(get_tensor_format_desc)
    get_binding_vectorized_dim = by_binding(get_tensor_vectorized_dim)
    get_binding_components_per_element = by_binding(get_tensor_components_per_element)
    get_binding_bytes_per_component = by_binding(get_tensor_bytes_per_component)

    def get_profile_shape(self, profile_index: int, binding: int | str) -> list[Dims]:
        return self.get_tensor_profile_shape(self._bound(binding), profile_index)

    def get_profile_shape_input(self, profile_index: int, binding: int | str) -> list[list[int]]:
        return self.get_tensor_profile_values(self._bound(binding), profile_index)

    # ---- Sizes ----

    num_layers = property(lambda self: len(EngineInspector(self)._report_of_layers["Layers"]))
    device_memory_size = device_memory_size_v2 = property(lambda self: self.description["max_activation_bytes"])

    def get_device_memory_size_for_profile(self, profile_index: int) -> int:
        return int(self.device_memory_size)

    get_device_memory_size_for_profile_v2 = get_device_memory_size_for_profile

    def get_engine_stat(self, stat: e.EngineStat) -> int:
        return int(self.description["weight_bytes"]) if stat == e.EngineStat.TOTAL_WEIGHTS_SIZE else 0

    def get_weight_streaming_automatic_budget(self) -> int:
        return 0

    # ---- What it makes ----

    def serialize(self) -> IHostMemory:
        return IHostMemory(self.native.serialize())

    def create_serialization_config(self) -> ISerializationConfig:
        return ISerializationConfig()

    def serialize_with_config(self, config: ISerializationConfig) -> IHostMemory:
        if config.get_flag(e.SerializationFlag.EXCLUDE_WEIGHTS):
            self._warn("SerializationFlag.EXCLUDE_WEIGHTS has no effect: the engine keeps its weights")
        return self.serialize()

    def create_runtime_config(self) -> IRuntimeConfig:
        return IRuntimeConfig()

    def create_execution_context(
        self, strategy: Any = ExecutionContextAllocationStrategy.STATIC
    ) -> IExecutionContext | None:
        """Under any strategy, a context allocates what its shapes need unless it is given memory."""
        config = strategy if isinstance(strategy, IRuntimeConfig) else IRuntimeConfig()
        if config is not strategy:
            config.set_execution_context_allocation_strategy(strategy)
        context: IExecutionContext | None = self._guarded(None, IExecutionContext, self, config)
        return context

    def create_execution_context_without_device_memory(self) -> IExecutionContext | None:
        return self.create_execution_context(ExecutionContextAllocationStrategy.USER_MANAGED)

    def create_engine_inspector(self) -> "EngineInspector":
        return EngineInspector(self)


class EngineInspector(Reporting):
    """Each kernel is a layer."""

    _settings: ClassVar = {"execution_context": None}

    def __init__(self, engine: ICudaEngine) -> None:
        self._inherit(engine)
        self._report_of_layers: Any = take_json(create(library.ferrule_engine_describe_layers, engine.native.handle))

    def get_layer_information(self, layer_index: int, format: e.LayerInformationFormat) -> str:
        layer = self._report_of_layers["Layers"][layer_index]
        if format == e.LayerInformationFormat.JSON:
            return json.dumps(layer)
        return ", ".join(f"{key}: {value}" for key, value in layer.items()) + "\n"

    def get_engine_information(self, format: e.LayerInformationFormat) -> str:
        report = self._report_of_layers
        if format == e.LayerInformationFormat.JSON:
            return json.dumps(report)
        layers = "".join(self.get_layer_information(index, format) for index in range(len(report["Layers"])))
        return f"Layers:\n{layers}\nBindings:\n" + "".join(f"{name}\n" for name in report["Bindings"])


class Runtime(Reporting):
    """Its allocator supplies the activations of the engines that are loaded afterwards."""

    _settings: ClassVar = {
        **{"gpu_allocator": None, "DLA_core": -1, "engine_host_code_allowed": False, "max_threads": 1},
        **{"temporary_directory": None, "tempfile_control_flags": 3},
    }
    num_DLA_cores = 0
    get_plugin_registry = staticmethod(get_plugin_registry)

    def __init__(self, logger: ILogger) -> None:
        self.logger = logger

    def _load(self, source: Any) -> ICudaEngine:
        if self.DLA_core > 0:
            raise UnsupportedError("the DLA is not supported")
        if isinstance(source, IStreamReader | IStreamReaderV2):
            read: Any = source.read
            arguments = (BLOCK_BYTES, 0) if isinstance(source, IStreamReaderV2) else (BLOCK_BYTES,)
            source = b"".join(iter(lambda: bytes(read(*arguments) or b""), b""))
        return ICudaEngine(load(memoryview(source), device="cuda", log=log_to(self.logger)), self, self.gpu_allocator)

    def deserialize_cuda_engine(self, serialized_engine: Any) -> ICudaEngine | None:
        engine: ICudaEngine | None = self._guarded(None, self._load, serialized_engine)
        return engine

    def load_runtime(self, path: str) -> None:
        self._refuse("load_runtime")
