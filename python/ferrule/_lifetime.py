"""What keeps the interpreter alive round the library: who owns its objects, and how its calls are interrupted.

A call holds a reference to each `Handle` that it uses, so nothing is destroyed under it, whatever other threads close.
"""

import _signal  # type: ignore[import-not-found]  # without the signal module's slow conversions to enums
import atexit
import ctypes
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from ._native import InterruptFunction, library

# Those whose handlers commonly raise an exception.
SIGNALS = [int(getattr(signal, f"SIG{name}")) for name in ("INT", "TERM", "ALRM", "HUP", "QUIT", "USR1", "USR2")]
LONGEST_EXIT_WAIT_S = 30

_libc = ctypes.CDLL(None)
_calls: set[object] = set()  # a token for each one that is under way
_local = threading.local()
# Other threads than the main one stop only for the exit. They ask with atoi(_exiting), which needs no GIL.
_exiting = ctypes.create_string_buffer(2)
_read_flag = ctypes.cast(_libc.atoi, InterruptFunction)


class Handle:
    """Owns one of the library's objects, once a function has been given `out` to fill. It passes for the pointer."""

    def __init__(self, destroy: Any, *needs: object) -> None:
        self._as_parameter_ = self.pointer = ctypes.c_void_p()
        self.out, self.destroy = ctypes.byref(self.pointer), destroy
        self.needs = list(needs)  # such as callbacks, which the object may call until it is destroyed

    def __del__(self, exiting: Any = _exiting) -> None:
        if not exiting.value:  # by then, the CUDA context or Python's own objects may be gone
            self.destroy(self.pointer)

    def __copy__(self) -> "Handle":
        return self

    def __deepcopy__(self, _: object) -> "Handle":
        return self

    def __reduce__(self) -> Any:
        raise TypeError("this object of Ferrule's lives in one process, and cannot be pickled")


def _set_handler(number: int, handler: Any) -> None:
    """Changes what Python calls for a signal, and not what the kernel does, which other code may have set."""
    action = ctypes.create_string_buffer(256)
    _libc.sigaction(number, None, action)
    _signal.signal(number, handler)
    _libc.sigaction(number, action, None)


@contextmanager
def _signals_held(caught: list[BaseException]) -> Iterator[None]:
    """Signal handlers still run, but what they raise goes into `caught`.

    Python runs them as it enters a callback, before any `try` there. ctypes would print such an exception, lose it and
    hand the library an undefined result. A second exception is let through, in case a callback hangs.
    """
    handlers = {number: handler for number in SIGNALS if callable(handler := _signal.getsignal(number))}
    holding = True

    def hold(number: int, frame: Any) -> None:
        try:
            handlers[number](number, frame)
        except BaseException as error:
            if not holding or (
                caught and frame and not frame.f_globals.get("__name__", "").startswith(f"{__package__}.")
            ):
                raise
            caught.append(error)

    try:
        for number in handlers:
            _set_handler(number, hold)
        yield
    finally:
        holding = False
        for number, handler in handlers.items():
            if _signal.getsignal(number) is hold:
                _set_handler(number, handler)


@contextmanager
def _interrupted_by(function: Any, user: Any) -> Iterator[None]:
    outer = getattr(_local, "interrupt", (InterruptFunction(), None))  # a callback may call the library in turn
    try:
        _local.interrupt = function, user
        library.ferrule_set_interrupt(function, user)
        yield
    finally:
        library.ferrule_set_interrupt(*outer)
        _local.interrupt = outer


_caught: list[BaseException] = []  # on the main thread
_any_caught = InterruptFunction(lambda _: bool(_caught))


def call(function: Callable[..., int], *arguments: Any, is_brief: bool = False) -> int:
    """Calls a function of the library that may take long or call back, and returns its status.

    On the main thread, an exception from a signal handler, such as KeyboardInterrupt, cancels the call and is raised.
    On any other, the interpreter's exit cancels it and ends the thread. A call that `is_brief` only waits for work of a
    fixed length, and is spared the microseconds that watching for signals costs.
    """
    if threading.current_thread() is threading.main_thread():
        if is_brief:
            return function(*arguments)
        try:
            with _signals_held(_caught), _interrupted_by(_any_caught, None):
                return function(*arguments)
        finally:
            if _caught:
                error = _caught[0]
                _caught.clear()
                raise error
    token = object()
    _calls.add(token)
    try:
        if not _exiting.value:
            with _interrupted_by(_read_flag, _exiting):
                status = function(*arguments)
    finally:
        _calls.discard(token)
    if _exiting.value:
        raise SystemExit
    return status


@atexit.register
def _stop_other_threads() -> None:
    """The driver and NVRTC tear themselves down at the exit, so no daemon thread may still be inside them."""
    _exiting.value = b"1"
    deadline = time.monotonic() + LONGEST_EXIT_WAIT_S
    while _calls and time.monotonic() < deadline:
        time.sleep(0.005)


os.register_at_fork(after_in_child=_calls.clear)
