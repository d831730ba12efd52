"""Execution contexts: shapes, addresses and streams, as the C API has them."""

import atexit
import ctypes
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from . import _native
from ._lifetime import Handle, call
from ._native import AllocateFunction, check, decode, dims_of, encode, library, take_json
from ._tensors import Array, HostTensors, Shape, copy_tensors
from .errors import InvalidArgumentError

if TYPE_CHECKING:
    from ._engine import Engine
    from ._state import State

_on_gpus: "weakref.WeakSet[Context]" = weakref.WeakSet()


@atexit.register
def _log_last_faults() -> None:
    """Destroying a context logs a fault that nothing has reported, but at the exit none is destroyed."""
    for context in list(_on_gpus):
        if context._lock.acquire(blocking=False):
            library.ferrule_context_status(context.handle)
            context._lock.release()


class Context:
    """The shapes, addresses and activations of one inference at a time. Threads that share it take turns."""

    def __init__(self, engine: "Engine") -> None:
        self._may_wait = engine.may_wait
        handle = Handle(library.ferrule_context_destroy, engine.callbacks)
        check(call(library.ferrule_context_create, engine.handle, handle.out))
        library.ferrule_context_set_log(handle, engine.callbacks.log, None)
        self.handle: Handle | None = handle
        self.inputs, self.outputs = engine.inputs, engine.outputs
        self._ranks = {info.name: len(info.shape or ()) for info in (*self.inputs, *self.outputs)}
        self._lock, self._is_running = threading.RLock(), False
        self._raised: list[BaseException] = []
        self._in_state: set[str] = set()
        if engine.uses_gpu:
            _on_gpus.add(self)

    def __reduce__(self) -> Any:
        raise TypeError("a Context cannot be copied or pickled: ask the engine for another")

    def close(self) -> None:
        """Frees its memory, as soon as any call under way has returned. Any later use is an error."""
        self.handle = None

    def _refuse_reentry(self) -> None:
        if self._is_running:
            raise InvalidArgumentError("a context cannot be changed or run from within its own run")

    def _change(self, function: Any, *arguments: Any) -> None:
        with self._lock:
            self._refuse_reentry()
            check(function(self.handle, *arguments))

    @contextmanager
    def _running(self) -> Iterator[Handle | None]:
        """The handle, and so what the library points into, lasts to the end of the block."""
        with self._lock:
            self._refuse_reentry()
            handle = self.handle
            try:
                self._is_running = True
                yield handle
            finally:
                self._is_running = False

    def set_profile(self, profile: int) -> None:
        self._change(library.ferrule_context_set_profile, profile)

    def set_shape(self, name: str, shape: Shape) -> None:
        self._change(library.ferrule_context_set_shape, encode(name), len(shape), dims_of(shape))

    def get_shape(self, name: str) -> Shape:
        """An extent that depends on data is -1 until a run has decided it."""
        if name not in self._ranks:
            raise InvalidArgumentError(f"the engine has no tensor '{name}'; it has {', '.join(self._ranks)}")
        dims = dims_of([0] * self._ranks[name])
        with self._lock:
            check(library.ferrule_context_get_shape(self.handle, encode(name), dims))
        return tuple(dims[: self._ranks[name]])

    def set_address(self, name: str, address: int) -> None:
        """Dense memory, on the device for a GPU engine. The caller keeps it alive."""
        self._change(library.ferrule_context_set_address, encode(name), address)

    def set_value(self, name: str, value: Any) -> None:
        """Gives a small input from host memory, with its shape. A branch or shape that it decides needs no wait."""
        array = HostTensors({name: value}, self.inputs).arrays[name]
        self.set_shape(name, array.shape)
        self._change(library.ferrule_context_set_value, encode(name), array.ctypes.data)

    def set_state(self, state: "State | None", first_row: int = 0) -> None:
        """Runs then take the tensors whose role is "state" from there, and leave them there."""
        if state and not state.handle:
            raise InvalidArgumentError("the state has been closed")
        if state and not 0 <= first_row < state.rows:
            raise InvalidArgumentError(f"the state has {state.rows} rows, so there is no row {first_row}")
        self._change(library.ferrule_context_set_state, state and state.handle, first_row)
        self._in_state = {info.name for info in self.outputs if state and info.role == "state"}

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
        with self._running() as handle:
            library.ferrule_context_set_allocator(handle, function, None)
            if handle:
                handle.needs[1:] = [function]

    def memory_size(self) -> int:
        """The bytes of activation memory that the current shapes need."""
        size = ctypes.c_size_t()
        self._change(library.ferrule_context_memory_size, ctypes.byref(size))
        return size.value

    def set_memory(self, address: int | None, size: int) -> None:
        self._change(library.ferrule_context_set_memory, address, size)

    def set_run_counter(self, counter: int) -> None:
        self._change(library.ferrule_context_set_run_counter, counter)

    def enqueue(self, stream: int = 0) -> None:
        """Queues one inference on a CUDA stream. A CPU engine returns when it is done."""
        if not self._may_wait:
            return self._change(library.ferrule_context_enqueue, stream)
        with self._running() as handle:
            self._raised.clear()
            status = call(library.ferrule_context_enqueue, handle, stream)
            if status and self._raised:
                raise self._raised.pop()
            check(status)

    def check(self) -> None:
        """Raises ValueFaultError if a queued run that has ended met a fault. Wait for the run's stream first."""
        self._change(library.ferrule_context_status)

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Array]:
        """Runs one inference from host memory, on either device, and waits for it."""
        tensors, outputs = HostTensors(inputs, self.inputs), ctypes.POINTER(_native.Tensor)()
        with self._running() as handle:
            arguments = handle, tensors.items, tensors.count, ctypes.byref(outputs)
            check(call(library.ferrule_context_run, *arguments, is_brief=not self._may_wait))
            return copy_tensors(outputs, len(self.outputs), self._in_state)

    def seed_inputs(self) -> dict[str, Array]:
        """Seeded inputs that are valid for the model, at the current shapes or else the tuned ones."""
        inputs = ctypes.POINTER(_native.Tensor)()
        with self._running() as handle:
            check(library.ferrule_context_seed_inputs(handle, ctypes.byref(inputs)))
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
        text = ctypes.c_void_p()
        with self._running() as handle:
            check(call(library.ferrule_context_time, handle, tensors.items, tensors.count, options, ctypes.byref(text)))
        return dict(take_json(text))
