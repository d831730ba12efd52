"""Running an engine on the caller's device memory."""

import ctypes
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from .._context import Context
from .._libraries import primary_context
from .._lifetime import call
from .._native import check, decode, encode, library
from .._tensors import Shape
from ..errors import Error, InvalidArgumentError, OutOfMemoryError
from ._basics import Dims, Reporting, volume
from ._declarations import TO_ENGINE, TO_NETWORK, TO_STRIDES, KernelTimeFunction
from ._enums import DataType, ExecutionContextAllocationStrategy, ProfilingVerbosity
from ._interfaces import IOutputAllocator
from ._memory import address_of, host_bytes, wait_for

if TYPE_CHECKING:
    from ._runtime import ICudaEngine, IRuntimeConfig, Port

ALIGNMENT = 256


class Allocations:
    """Addresses and output allocators. Apart from the context, so that its callback makes no cycle."""

    def __init__(self) -> None:
        self.allocators: dict[str, IOutputAllocator] = {}
        self.addresses: dict[str, int] = {}  # in host memory, for a shape tensor
        self.stream = 0

    def allocate(self, name: str, size: int) -> int:
        if name not in self.allocators:
            raise InvalidArgumentError(f"output '{name}' has neither an address nor an allocator")
        current, size = self.addresses.get(name, 0), max(size, 1)
        address = address_of(self.allocators[name].reallocate_output_async(name, current, size, ALIGNMENT, self.stream))
        if not address:
            raise OutOfMemoryError(f"the allocator of output '{name}' gave no memory")
        self.addresses[name] = address
        return address


class IExecutionContext(Reporting):
    """A run that meets a fault, such as an overflow of FP16, leaves NaN in its float outputs. A call that waits then
    returns False. After one that does not wait, the next returns False and queues nothing."""

    _settings: ClassVar = {
        **{"name": "", "profiler": None, "enqueue_emits_profile": True, "debug_sync": False},
        **{"temporary_allocator": None, "persistent_cache_limit": 0, "nvtx_verbosity": ProfilingVerbosity.NONE},
    }
    engine: "ICudaEngine"

    def __init__(self, engine: "ICudaEngine", config: "IRuntimeConfig") -> None:
        self._inherit(engine)
        self._fix(engine=engine)
        self._config, self._profile, self._batch, self._consumed = config, 0, 1, 0
        self._shape_inputs = [port for port in engine._ports.values() if port.holds_shape]
        self._places = Allocations()
        self._shapes: dict[str, Shape] = {}  # the engine's own, once they have been set
        self._late_shapes: dict[str, Shape] = {}  # of outputs with allocators, as they were before data decided them
        self._times: list[tuple[str, float]] = []
        self._memory: tuple[int | None, int] = (None, 0)
        is_managed = (
            config.get_execution_context_allocation_strategy() == ExecutionContextAllocationStrategy.USER_MANAGED
        )
        self._allocator = None if is_managed else engine._allocator
        self._release: Any = lambda: None
        self._open()
        if engine._max_batch:
            self._set_batch(1)
        engine._contexts.add(self)

    def _open(self) -> None:
        """Also moves to an engine's new weights, as it was set up."""
        native = self.engine.native.create_context()
        native.set_allocator(self._places.allocate)
        native.set_profile(self._profile)
        native.set_memory(*self._memory)
        for name, shape in self._shapes.items():
            native.set_shape(name, shape)
        for name, address in self._places.addresses.items():
            if not self.engine._port(name).holds_shape:
                native.set_address(name, address)
        self._native: Context = native

    def get_runtime_config(self) -> "IRuntimeConfig":
        return self._config

    # ---- Profiles ----

    def _select(self, profile: int) -> None:
        if profile != self._profile:
            self._native.set_profile(profile if 0 <= profile < 2**31 else -1)
            self._profile, self._shapes = profile, {}

    def set_optimization_profile_async(self, profile_index: int, stream_handle: Any = 0) -> bool:
        return self._succeeds(self._select, profile_index)

    active_optimization_profile = property(
        lambda self: self._profile, lambda self, profile: self.set_optimization_profile_async(profile)
    )

    # ---- Shapes ----

    def _set_shape(self, port: "Port", declared: Shape) -> None:
        shape = self.engine._converted(port, TO_ENGINE, declared, self._batch)
        self._native.set_shape(port.name, shape)
        self._shapes[port.name] = shape

    def _set_values(self, port: "Port", values: Sequence[int]) -> None:
        try:
            self._set_shape(port, tuple(Dims(values)))
        except InvalidArgumentError:
            raise InvalidArgumentError(f"the values of shape tensor '{port.name}' lie outside the profile") from None

    def _read_shape_inputs(self) -> None:
        for port in self._shape_inputs:
            if address := self._places.addresses.get(port.name):
                size = volume(port.shape) * port.info.dtype.itemsize
                self._set_values(
                    port, host_bytes(address, size, f"shape tensor '{port.name}'").view(port.info.dtype).tolist()
                )

    def _set_batch(self, batch: int) -> None:
        if not 1 <= batch <= self.engine._max_batch:
            raise InvalidArgumentError(f"the batch size is {batch}, and the engine takes 1 to {self.engine._max_batch}")
        self._batch = batch
        for port in self.engine._ports.values():
            if port.is_input:
                self._set_shape(port, port.shape)

    def _set_input_shape(self, name: str, shape: Dims) -> None:
        port = self.engine._port(name)
        if not port.holds_shape:
            self._set_shape(port, tuple(shape))
        elif shape != port.shape:
            raise InvalidArgumentError(f"the shape of '{name}' cannot change, as it is a shape tensor")

    def set_input_shape(self, name: str, shape: Sequence[int]) -> bool:
        return self._succeeds(self._set_input_shape, name, Dims(shape))

    def _current(self, name: str, conversion: int, late: Shape = ()) -> Shape:
        self._read_shape_inputs()
        shape = tuple(-1 if late[axis:][:1] == (-1,) else n for axis, n in enumerate(self._native.get_shape(name)))
        return self.engine._converted(self.engine._port(name), conversion, shape)

    def get_tensor_shape(self, name: str) -> Dims:
        """Extents are -1 while an input that they may depend on has no shape. Those that data decides stay -1 if the
        output has an allocator, which is told them."""
        port = self.engine._port(name)
        try:
            is_declared = port.holds_shape or (port.is_input and name in self._unshaped())
            return Dims(port.shape if is_declared else self._current(name, TO_NETWORK, self._late_shapes.get(name, ())))
        except Error:
            return Dims(port.shape)

    def get_tensor_strides(self, name: str) -> Dims:
        port = self.engine._port(name)
        return Dims([1] * len(port.shape) if port.holds_shape else self._guarded((), self._current, name, TO_STRIDES))

    def _unshaped(self) -> list[str]:
        ranges = self.engine.native.profiles[self._profile].items()
        return [name for name, (least, _, most) in ranges if least != most and name not in self._shapes]

    def infer_shapes(self) -> list[str]:
        """The inputs that still need a shape. Shapes that do not fit together raise a RuntimeError, as in TensorRT."""
        if not self._succeeds(self._read_shape_inputs) or not (
            self._unshaped() or self._succeeds(self._native.memory_size)
        ):
            raise RuntimeError("the inputs' shapes are not valid")
        return self._unshaped()

    @property
    def all_binding_shapes_specified(self) -> bool:
        return all(self.engine.is_shape_inference_io(name) for name in self._unshaped())

    @property
    def all_shape_inputs_specified(self) -> bool:
        return all(port.name in self._shapes or self._places.addresses.get(port.name) for port in self._shape_inputs)

    def _bound(self, name: str) -> int:
        size = ctypes.c_size_t()
        self._read_shape_inputs()
        self._native._change(library.ferrule_context_output_bound, encode(name), size)
        return size.value

    def get_max_output_size(self, name: str) -> int:
        return int(self._guarded(-1, self._bound, name))

    # ---- Memory ----

    def _set_address(self, name: str, address: int) -> None:
        if not self.engine._port(name).holds_shape:
            self._native.set_address(name, address)
        self._places.addresses[name] = address

    def set_tensor_address(self, name: str, memory: Any) -> bool:
        return self._succeeds(self._set_address, name, address_of(memory))

    def get_tensor_address(self, name: str) -> int:
        return self._places.addresses.get(name, 0)

    def _set_output_allocator(self, name: str, allocator: IOutputAllocator | None) -> None:
        if self.engine._port(name).is_input:
            raise InvalidArgumentError(f"'{name}' is not an output")
        if allocator is not None:
            self._places.allocators[name] = allocator
        elif self._places.allocators.pop(name, None) is not None:
            self._native.set_address(name, self.get_tensor_address(name))

    def set_output_allocator(self, name: str, output_allocator: IOutputAllocator | None) -> bool:
        return self._succeeds(self._set_output_allocator, name, output_allocator)

    def get_output_allocator(self, name: str) -> IOutputAllocator | None:
        return self._places.allocators.get(name)

    def _activation_bytes(self) -> int:
        self._read_shape_inputs()
        return self._native.memory_size()

    def update_device_memory_size_for_shapes(self) -> int:
        return int(self._guarded(0, self._activation_bytes))

    def _set_memory(self, address: int, size: int) -> None:
        self._native.set_memory(address or None, size)
        self._memory = address or None, size

    def set_device_memory(self, memory: Any, size: int) -> None:
        if self._succeeds(self._set_memory, address_of(memory), size):
            self._allocator = None

    device_memory = property(fset=lambda self, memory: self.set_device_memory(memory, self.engine.device_memory_size))

    def _allocate_activations(self, allocator: Any, stream: int) -> None:
        """The script's allocator is asked for enough for any shapes, so that the memory seldom moves."""
        needed = self._native.memory_size()
        if needed > self._memory[1]:
            size = max(needed, self.engine.device_memory_size)
            address = address_of(allocator.allocate_async(size, ALIGNMENT, 0, stream))
            if not address:
                raise OutOfMemoryError("the GPU allocator gave no memory for the activations")
            self._release()
            self._release = weakref.finalize(self, allocator.deallocate_async, address, stream)
            self._release.atexit = False
            self._set_memory(address, size)

    def _allocate_outputs(self) -> None:
        for name in self._places.allocators:
            shape = self._native.get_shape(name)
            if -1 in shape:
                self._late_shapes[name] = shape
            size = volume(shape) * self.engine._port(name).info.dtype.itemsize
            self._native.set_address(name, 0 if name in self._late_shapes else self._places.allocate(name, size))

    # ---- Running ----

    def _time_kernels(self, stream: int) -> None:
        times: list[tuple[str, float]] = []
        report = KernelTimeFunction(lambda _, nodes, ms: times.append((decode(nodes), ms)))
        with self._native._running() as handle:
            check(call(library.ferrule_context_profile, handle, stream, report, None))
        self._times = times
        if times and self.enqueue_emits_profile:
            self.report_to_profiler()

    def _enqueue(self, stream: int, consumed: int) -> None:
        self._places.stream = stream
        self._read_shape_inputs()
        self._allocate_outputs()
        if self._allocator is not None:
            self._allocate_activations(self._allocator, stream)
        if self.profiler is None:
            self._native.enqueue(stream)
        else:
            self._time_kernels(stream)
        for name, allocator in self._places.allocators.items():
            allocator.notify_shape(name, Dims(self._current(name, TO_NETWORK)))
        if consumed:
            with primary_context(-1):
                check(library.ferrule_stream_record(stream, consumed))

    def execute_async_v3(self, stream_handle: Any) -> bool:
        return self._succeeds(self._enqueue, address_of(stream_handle), self._consumed)

    def report_to_profiler(self) -> bool:
        if self.profiler is None or not self._times:
            self._report(InvalidArgumentError("no inference has been timed; one that is captured in a graph is not"))
            return False
        for name, milliseconds in self._times:
            self.profiler.report_layer_time(name, milliseconds)
        return True

    def set_input_consumed_event(self, event: Any) -> bool:
        """The event is recorded when the whole inference has been queued."""
        self._consumed = address_of(event)
        return True

    def get_input_consumed_event(self) -> int:
        return self._consumed

    # ---- Bindings ----

    def _bind(self, bindings: Sequence[Any], batch: int | None = None) -> None:
        """In TensorRT 8 each profile has its own stretch of them."""
        engine, count = self.engine, self.engine.num_io_tensors
        if len(bindings) % count or not 0 < len(bindings) <= engine.num_bindings:
            raise InvalidArgumentError(f"there are {len(bindings)} bindings for {count} tensors")
        if engine._max_batch and batch not in (None, self._batch):
            self._set_batch(int(batch or 0))
        first = self._profile * count if len(bindings) > self._profile * count else 0
        for port, memory in zip(engine._ports.values(), bindings[first:], strict=False):
            address = address_of(memory)
            has_values = port.holds_shape and port.name in self._shapes and not self.get_tensor_address(port.name)
            if address != self.get_tensor_address(port.name) and not has_values:
                self._set_address(port.name, address)

    def _execute(self, bindings: Sequence[Any], batch: int | None = None) -> None:
        self._bind(bindings, batch)
        self._enqueue(0, 0)
        wait_for(0)
        self._native.check()

    def _execute_async(self, bindings: Sequence[Any], stream: Any, consumed: Any, batch: int | None = None) -> None:
        """TensorRT 8 has no int64, so a script for it that never asked would exchange int32 with such a tensor."""
        for port in self.engine._ports.values():
            if port.info.onnx_type == DataType.INT64.onnx_type and not port.type_was_asked and not port.holds_shape:
                raise InvalidArgumentError(
                    f"'{port.name}' is int64, where TensorRT 8 had int32. Build the engine with"
                    " FERRULE_TENSORRT_VERSION=8 or with an int32 I/O format, or ask for the binding's type"
                )
        self._bind(bindings, batch)
        self._enqueue(address_of(stream), address_of(consumed))

    def execute_v2(self, bindings: Sequence[Any]) -> bool:
        return self._succeeds(self._execute, bindings)

    def execute(self, batch_size: int = 1, bindings: Sequence[Any] = ()) -> bool:
        """The batch size counts only where the batch is implicit."""
        return self._succeeds(self._execute, bindings, batch_size)

    def execute_async_v2(self, bindings: Sequence[Any], stream_handle: Any, input_consumed: Any = None) -> bool:
        return self._succeeds(self._execute_async, bindings, stream_handle, input_consumed)

    def execute_async(
        self, batch_size: int = 1, bindings: Sequence[Any] = (), stream_handle: Any = 0, input_consumed: Any = None
    ) -> bool:
        return self._succeeds(self._execute_async, bindings, stream_handle, input_consumed, batch_size)

    def set_binding_shape(self, binding: int, shape: Sequence[int]) -> bool:
        return self._succeeds(lambda: self._set_input_shape(self.engine._bound(binding), Dims(shape)))

    def get_binding_shape(self, binding: int) -> Dims:
        return self.get_tensor_shape(self.engine._bound(binding))

    def get_strides(self, binding: int) -> Dims:
        return self.get_tensor_strides(self.engine._bound(binding))

    def _shape_port(self, binding: int) -> "Port":
        port = self.engine._port(self.engine._bound(binding))
        if not port.holds_shape:
            raise InvalidArgumentError(f"'{port.name}' is not an input whose values a profile gives")
        return port

    def _set_shape_input(self, binding: int, values: Sequence[int]) -> None:
        self._set_values(port := self._shape_port(binding), values)
        self._places.addresses.pop(port.name, None)

    def set_shape_input(self, binding: int, shape: Sequence[int]) -> bool:
        return self._succeeds(self._set_shape_input, binding, shape)

    def get_shape(self, binding: int) -> list[int]:
        return list(self._guarded((), lambda: self._current(self._shape_port(binding).name, TO_NETWORK)))

    # ---- An engine here takes no streams, and has no debug tensors, so a listener is never called. ----

    _debug_listener: Any = None

    def set_aux_streams(self, aux_streams: Sequence[Any]) -> None:
        pass

    def set_debug_listener(self, listener: Any) -> bool:
        self._debug_listener = listener
        return True

    def get_debug_listener(self) -> Any:
        return self._debug_listener

    def set_tensor_debug_state(self, name: str, flag: bool) -> bool:
        return not flag or self._refuse("set_tensor_debug_state")

    def set_all_tensors_debug_state(self, flag: bool) -> bool:
        return True

    def get_debug_state(self, name: str) -> bool:
        return False

    unfused_tensors_debug_state = property(lambda _: False, lambda self, on: self.set_all_tensors_debug_state(on))

    def set_communicator(self, communicator: Any) -> bool:
        return self._refuse("set_communicator")
