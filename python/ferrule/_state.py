"""State that stays in place between calls, such as a language model's keys and values."""

import ctypes
import threading
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ._call import Caller, Outputs, name_inputs
from ._context import Context
from ._lifetime import Handle
from ._native import check, library
from .errors import InvalidArgumentError

if TYPE_CHECKING:
    from ._engine import Engine


class State:
    """The caches of some sequences, from `Engine.create_state`. Threads that share it take turns.

    Call it as you would its engine, without the inputs and outputs that it holds. A call that fails changes nothing.
    """

    def __init__(self, engine: "Engine", rows: int, capacity: int) -> None:
        if not (0 <= rows < 2**31 and 0 <= capacity < 2**63):
            raise InvalidArgumentError(f"a state cannot have {rows} rows and a capacity of {capacity}")
        handle = Handle(library.ferrule_state_destroy, engine.callbacks)
        check(library.ferrule_state_create(engine.handle, rows, capacity, handle.out))
        self.handle: Handle | None = handle
        self.rows, self.capacity = rows, capacity
        self.may_wait, self.uses_gpu = engine.may_wait, engine.uses_gpu
        self.inputs, self.outputs = (
            tuple(info for info in side if info.role != "state") for side in (engine.inputs, engine.outputs)
        )
        self.profiles = tuple({info.name: ranges[info.name] for info in self.inputs} for ranges in engine.profiles)
        self._engine, self._first_row = engine.__copy__(), 0
        self._lock, self._caller = threading.RLock(), Caller(self)

    def __reduce__(self) -> Any:
        raise TypeError("a State cannot be copied or pickled: ask the engine for another")

    def create_context(self) -> Context:
        context = Context(self._engine)
        context.set_state(self, self._first_row)
        return context

    def __call__(
        self, /, *inputs: Any, first_row: int = 0, stream: Any = None, out: Any = None, **named: Any
    ) -> Outputs:
        """Runs one step on as many rows as the inputs have, from `first_row` on. A mask covers only new positions."""
        if named or len(inputs) != len(self.inputs) or (inputs and isinstance(inputs[0], Mapping)):
            inputs = name_inputs(self.inputs, inputs, named)
        with self._lock:
            if first_row != self._first_row:
                for lane in self._caller.lanes.values():
                    lane.context.set_state(self, first_row)
                self._first_row = first_row
            return self._caller.call(self, inputs, stream, out)

    def synchronize(self, stream: Any = None) -> None:
        """Waits for the calls on `stream`, by default the current one, and raises a fault that they met."""
        with self._lock:
            self._caller.synchronize(stream)

    def _change(self, function: Any, *arguments: Any) -> None:
        with self._lock:
            check(function(self.handle, *arguments, self._caller.latest_stream))

    def _by_row(self, kind: Any, values: Sequence[int]) -> Any:
        array = (kind * len(values))(*values)
        if len(values) != self.rows or list(array) != list(values):
            raise InvalidArgumentError(f"the state has {self.rows} rows, and {list(values)} is no number for each")
        return array

    @property
    def lengths(self) -> list[int]:
        """The positions that each row holds. This waits for the latest call."""
        lengths = (ctypes.c_int64 * self.rows)()
        self._change(library.ferrule_state_get_lengths, lengths)
        return list(lengths)

    def reset(self) -> None:
        self._change(library.ferrule_state_reset)

    def truncate(self, lengths: int | Sequence[int]) -> None:
        """Forgets what follows these lengths: one for all rows, or one for each."""
        each: Any = lengths if hasattr(lengths, "__len__") else [lengths] * self.rows
        self._change(library.ferrule_state_truncate, self._by_row(ctypes.c_int64, each))

    def reorder(self, sources: Sequence[int]) -> None:
        """Gives row i what row `sources[i]` held, as a beam search does."""
        self._change(library.ferrule_state_reorder, self._by_row(ctypes.c_int32, sources))

    def close(self) -> None:
        """Frees its memory, once no context has it."""
        with self._lock:
            self.handle, self._caller = None, Caller(self)

    def __enter__(self) -> "State":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
