"""Execution contexts: shapes, addresses and streams, as the C API has them."""

import ctypes
import weakref
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from . import _native
from ._native import AllocateFunction, check, create, decode, dims_of, encode, library, take_json
from ._tensors import Array, HostTensors, Shape, copy_tensors
from .errors import InvalidArgumentError

if TYPE_CHECKING:
    from ._engine import Engine


class Context:
    """The shapes, addresses and activations of one inference at a time. It serves one thread at a time."""

    def __init__(self, engine: "Engine") -> None:
        self.handle = create(library.ferrule_context_create, engine.handle)
        self._destroy = weakref.finalize(self, library.ferrule_context_destroy, self.handle)
        self.inputs, self.outputs = engine.inputs, engine.outputs
        self._callbacks = engine.callbacks  # the library may still call them
        self._ranks = {info.name: len(info.shape or ()) for info in (*self.inputs, *self.outputs)}
        self._allocator: object = None
        self._raised: list[BaseException] = []

    def close(self) -> None:
        """Frees its memory now. Any later use is an error."""
        self._destroy()
        self.handle = ctypes.c_void_p()

    def set_profile(self, profile: int) -> None:
        check(library.ferrule_context_set_profile(self.handle, profile))

    def set_shape(self, name: str, shape: Shape) -> None:
        check(library.ferrule_context_set_shape(self.handle, encode(name), len(shape), dims_of(shape)))

    def get_shape(self, name: str) -> Shape:
        """An extent that depends on data is -1 until a run has decided it."""
        if name not in self._ranks:
            raise InvalidArgumentError(f"the engine has no tensor '{name}'; it has {', '.join(self._ranks)}")
        dims = dims_of([0] * self._ranks[name])
        check(library.ferrule_context_get_shape(self.handle, encode(name), dims))
        return tuple(dims[: self._ranks[name]])

    def set_address(self, name: str, address: int) -> None:
        """Dense memory, on the device for a GPU engine. The caller keeps it alive."""
        check(library.ferrule_context_set_address(self.handle, encode(name), address))

    def set_allocator(self, allocate: Callable[[str, int], int] | None) -> None:
        """`allocate(name, bytes)` returns the address for an output whose size depends on data."""
        raised = self._raised

        def on_allocate(_: object, name: bytes, size: int) -> int:
            try:
                return int(allocate(decode(name), size)) if allocate else 0
            except BaseException as error:
                raised.append(error)
                return 0

        function = AllocateFunction(on_allocate) if allocate else AllocateFunction()
        library.ferrule_context_set_allocator(self.handle, function, None)
        self._allocator = function

    def memory_size(self) -> int:
        """The bytes of activation memory that the current shapes need."""
        size = ctypes.c_size_t()
        check(library.ferrule_context_memory_size(self.handle, ctypes.byref(size)))
        return size.value

    def set_memory(self, address: int | None, size: int) -> None:
        check(library.ferrule_context_set_memory(self.handle, address, size))

    def set_run_counter(self, counter: int) -> None:
        library.ferrule_context_set_run_counter(self.handle, counter)

    def enqueue(self, stream: int = 0) -> None:
        """Queues one inference on a CUDA stream. A CPU engine returns when it is done."""
        status = library.ferrule_context_enqueue(self.handle, stream)
        if status and self._raised:
            raise self._raised.pop()
        check(status)

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Array]:
        """Runs one inference from host memory, on either device, and waits for it."""
        tensors, outputs = HostTensors(inputs, self.inputs), ctypes.POINTER(_native.Tensor)()
        check(library.ferrule_context_run(self.handle, tensors.items, tensors.count, ctypes.byref(outputs)))
        return copy_tensors(outputs, len(self.outputs))

    def seed_inputs(self) -> dict[str, Array]:
        """Seeded inputs that are valid for the model, at the current shapes or else the tuned ones."""
        inputs = ctypes.POINTER(_native.Tensor)()
        check(library.ferrule_context_seed_inputs(self.handle, ctypes.byref(inputs)))
        return copy_tensors(inputs, len(self.inputs))

    def time(
        self,
        inputs: Mapping[str, Any] | None = None,
        *,
        iterations: int = 200,
        duration_ms: float = 0,
        warm_up_ms: float = 50,
        transfers: bool = False,
        graph: bool = True,
        per_kernel: bool = False,
    ) -> dict[str, Any]:
        """Times inferences. The fields are those of ferrule_context_time."""
        tensors, size = HostTensors(inputs or {}, self.inputs), ctypes.sizeof(_native.TimingOptions)
        options = _native.TimingOptions(size, iterations, duration_ms, warm_up_ms, transfers, not graph, per_kernel)
        return dict(take_json(create(library.ferrule_context_time, self.handle, tensors.items, tensors.count, options)))
