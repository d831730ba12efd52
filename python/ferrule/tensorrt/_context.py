"""Running an engine on the caller's device memory."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from ..errors import Error, InvalidArgumentError, OutOfMemoryError
from ._basics import Dims, Sealed, logged, volume
from ._cuda import wait_for_default_stream

if TYPE_CHECKING:
    from ._runtime import ICudaEngine

ALIGNMENT = 256


class IOutputAllocator:
    def reallocate_output(self, tensor_name: str, memory: int, size: int, alignment: int) -> int | None:
        raise NotImplementedError

    def reallocate_output_async(
        self, tensor_name: str, memory: int, size: int, alignment: int, stream: int
    ) -> int | None:
        return self.reallocate_output(tensor_name, memory, size, alignment)

    def notify_shape(self, tensor_name: str, shape: Dims) -> None:
        pass


class Allocations:
    """The outputs that have allocators. Apart from the context, so that its callback makes no cycle."""

    def __init__(self) -> None:
        self.allocators: dict[str, IOutputAllocator] = {}
        self.addresses: dict[str, int] = {}
        self.stream = 0

    def allocate(self, name: str, size: int) -> int:
        if name not in self.allocators:
            raise InvalidArgumentError(f"output '{name}' has neither an address nor an allocator")
        current, size = self.addresses.get(name, 0), max(size, 1)
        address = self.allocators[name].reallocate_output_async(name, current, size, ALIGNMENT, self.stream)
        if not address:
            raise OutOfMemoryError(f"the allocator of output '{name}' gave no memory")
        self.addresses[name] = int(address)
        return int(address)


class IExecutionContext(Sealed):
    _settable = ("name", "debug_sync")
    name, debug_sync, all_shape_inputs_specified = "", False, True

    def __init__(self, engine: "ICudaEngine") -> None:
        self.engine, self._native, self._logger = engine, engine.native.create_context(), engine.logger
        self._profile, self._outputs = 0, Allocations()
        self._addresses: dict[str, int] = {}
        self._decided_by_data: set[str] = set()
        self._unshaped = self._varying_inputs()
        self._shapes: dict[str, tuple[int, ...]] = {}
        self._memory: tuple[int | None, int] = (None, 0)
        self._native.set_allocator(self._outputs.allocate)
        engine.contexts.add(self)

    def follow_engine(self) -> None:
        """Moves to the engine's new weights, as it was set up."""
        self._native = native = self.engine.native.create_context()
        native.set_allocator(self._outputs.allocate)
        native.set_profile(self._profile)
        native.set_memory(*self._memory)
        for name, shape in self._shapes.items():
            native.set_shape(name, shape)
        for name, address in self._addresses.items():
            native.set_address(name, address)

    def _varying_inputs(self) -> set[str]:
        return {name for name, (least, _, most) in self.engine.native.profiles[self._profile].items() if least != most}

    @property
    def active_optimization_profile(self) -> int:
        return self._profile

    def set_optimization_profile_async(self, profile_index: int, stream_handle: int) -> bool:
        if profile_index == self._profile:
            return True
        if not logged(self._logger, False, self._native.set_profile, profile_index):
            return False
        self._profile, self._shapes = profile_index, {}
        self._unshaped = self._varying_inputs()
        return True

    # ---- Shapes ----

    def set_input_shape(self, name: str, shape: Sequence[int]) -> bool:
        accepted = bool(logged(self._logger, False, self._native.set_shape, name, tuple(Dims(shape))))
        if accepted:
            self._unshaped.discard(name)
            self._shapes[name] = tuple(Dims(shape))
        return accepted

    def get_tensor_shape(self, name: str) -> Dims:
        try:
            return self.engine.get_tensor_shape(name) if name in self._unshaped else Dims(self._native.get_shape(name))
        except Error:
            return self.engine.get_tensor_shape(name)

    def get_tensor_strides(self, name: str) -> Dims:
        shape = self.get_tensor_shape(name)
        return Dims(volume(shape[axis + 1 :]) for axis in range(len(shape)))

    def infer_shapes(self) -> list[str]:
        """The inputs that still need a shape."""
        return sorted(self._unshaped)

    @property
    def all_binding_shapes_specified(self) -> bool:
        return not self._unshaped

    def get_max_output_size(self, name: str) -> int:
        """-1 where the shapes, or the data, have yet to decide it."""
        shape = self.get_tensor_shape(name)
        unknown = -1 in shape or name in self._decided_by_data
        return -1 if unknown else volume(shape) * self.engine.get_tensor_dtype(name).itemsize

    # ---- Memory ----

    def set_tensor_address(self, name: str, memory: Any) -> bool:
        address = int(memory or 0)
        accepted = bool(logged(self._logger, False, self._native.set_address, name, address))
        if accepted:
            self._addresses[name] = self._outputs.addresses[name] = address
        return accepted

    def get_tensor_address(self, name: str) -> int:
        return self._addresses.get(name, 0)

    def set_output_allocator(self, name: str, output_allocator: IOutputAllocator | None) -> bool:
        if all(info.name != name for info in self._native.outputs):
            return False
        if output_allocator is not None:
            self._outputs.allocators[name] = output_allocator
        elif self._outputs.allocators.pop(name, None) is not None:
            self._native.set_address(name, self.get_tensor_address(name))
        return True

    def get_output_allocator(self, name: str) -> IOutputAllocator | None:
        return self._outputs.allocators.get(name)

    def update_device_memory_size_for_shapes(self) -> int:
        return int(logged(self._logger, 0, self._native.memory_size))

    def set_device_memory(self, memory: Any, size: int) -> None:
        given = (int(memory or 0) or None, size)
        if logged(self._logger, False, self._native.set_memory, *given):
            self._memory = given

    device_memory = property(fset=lambda self, memory: self.set_device_memory(memory, self.engine.device_memory_size))

    # ---- Running ----

    def _enqueue(self, stream: int) -> None:
        outputs = self._outputs
        outputs.stream = stream
        for name in outputs.allocators:
            shape = self._native.get_shape(name)
            if -1 in shape:
                self._decided_by_data.add(name)
            size = volume(shape) * self.engine.get_tensor_dtype(name).itemsize
            self._native.set_address(name, 0 if name in self._decided_by_data else outputs.allocate(name, size))
        self._native.enqueue(stream)
        for name, allocator in outputs.allocators.items():
            allocator.notify_shape(name, Dims(self._native.get_shape(name)))

    def execute_async_v3(self, stream_handle: Any) -> bool:
        return bool(logged(self._logger, False, self._enqueue, int(stream_handle or 0)))

    def _execute(self, bindings: Sequence[Any]) -> bool:
        if len(bindings) != len(self.engine):
            raise InvalidArgumentError(f"there are {len(bindings)} bindings for {len(self.engine)} tensors")
        if not all(map(self.set_tensor_address, self.engine, bindings)):
            return False
        self._enqueue(0)
        wait_for_default_stream()
        return True

    def execute_v2(self, bindings: Sequence[Any]) -> bool:
        return bool(logged(self._logger, False, self._execute, bindings))
