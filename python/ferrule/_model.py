"""ONNX models, and the options that build them."""

import logging
import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Protocol

import numpy as np

from ._libraries import to_host
from ._lifetime import Handle, call
from ._native import (
    DEFAULTED_INPUT,
    INPUT,
    OPEN_EXTENT,
    OUTPUT,
    LogFunction,
    ProgressFunction,
    check,
    dims_of,
    encode,
    library,
)
from ._tensors import DTYPE_CODES, HostTensors, TensorInfo, read_infos
from .errors import CancelledError, InvalidArgumentError

Path = str | os.PathLike[str]
Buffer = bytes | bytearray | memoryview
Log = Callable[[int, str], object]  # takes a level of the logging module, and a message
Progress = Callable[[str, int, int], object]  # takes a phase, the work done and its total; a true result cancels
LOG_LEVELS = {1: logging.WARNING, 2: logging.INFO, 3: logging.DEBUG}


class Serializable(Protocol):
    def SerializeToString(self) -> bytes: ...


class Model:
    """An ONNX model: a path, its bytes, or an `onnx.ModelProto`. `folder` holds the external data of the last two."""

    def __init__(self, source: Path | Buffer | Serializable, folder: Path | None = None) -> None:
        self.handle = Handle(library.ferrule_model_destroy)
        if isinstance(source, str | os.PathLike):
            check(library.ferrule_model_open(encode(source), self.handle.out))
        else:
            data = np.frombuffer(source.SerializeToString() if hasattr(source, "SerializeToString") else source, "u1")
            place = None if folder is None else encode(folder)
            check(library.ferrule_model_parse(data.ctypes.data, data.size, place, self.handle.out))
        # The last are inputs of an engine only if its build gives them shapes.
        self.inputs, self.outputs, self.defaulted_inputs = (
            read_infos(library.ferrule_model_tensor_count, library.ferrule_model_tensor_info, self.handle, side)
            for side in (INPUT, OUTPUT, DEFAULTED_INPUT)
        )


def load_plugin(path: Path) -> None:
    """Adds a plugin library's operators, for the whole process."""
    check(library.ferrule_plugin_load(encode(path)))


class Callbacks:
    """Carries an exception in a callback back to the caller, and cancels the work."""

    def __init__(self, log: Log | None, progress: Progress | None) -> None:
        self.raised: list[BaseException] = []
        raised, write = self.raised, log or (lambda level, text: logging.getLogger("ferrule").log(level, "%s", text))

        def on_log(_: object, level: int, message: bytes) -> None:
            try:
                write(LOG_LEVELS.get(level, logging.DEBUG), message.decode(errors="replace"))
            except BaseException as error:
                raised.append(error)

        def on_progress(_: object, phase: bytes, done: int, total: int) -> int:
            try:
                return bool(raised or (progress and progress(phase.decode(), done, total)))
            except BaseException as error:
                raised.append(error)
                return True

        self.log, self.progress = LogFunction(on_log), ProgressFunction(on_progress)

    def check(self, status: int) -> None:
        raised = self.raised[:1]
        self.raised.clear()
        try:
            check(status)
        except CancelledError:
            if not raised:
                raise
        if raised:
            raise raised[0]


class Options:
    """How to build or load an engine. The keywords are the C API's options; the log goes to `logging` by default."""

    def __init__(self, *, log: Log | None = None, progress: Progress | None = None, **values: object) -> None:
        self.callbacks = Callbacks(log, progress)
        self.handle = Handle(library.ferrule_options_destroy, self.callbacks)
        check(library.ferrule_options_create(self.handle.out))
        self._lock, self._users = threading.RLock(), 0
        self._input_types: dict[str, int] = {}
        library.ferrule_options_set_log(self.handle, self.callbacks.log, None)
        library.ferrule_options_set_progress(self.handle, self.callbacks.progress, None)
        for name, value in values.items():
            self.set(name, value)

    def __reduce__(self) -> Any:
        raise TypeError("Options cannot be copied or pickled: make them again")

    @contextmanager
    def _in_use(self) -> Iterator[None]:
        with self._lock:
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1

    def call(self, function: Any, *arguments: Any, out: Any) -> int:
        """Calls a function of the library whose last parameters are options and a result. Returns its status."""
        with self._in_use():
            return call(function, *arguments, self.handle, out)

    def _change(self, function: Any, *arguments: Any) -> None:
        with self._lock:
            if self._users:
                raise InvalidArgumentError("the options cannot be changed while a build is using them")
            check(function(self.handle, *arguments))

    def set(self, name: str, value: object) -> None:
        """None changes nothing. A list sets each item, and a mapping each KEY=VALUE; a pair there is LOW:HIGH."""
        if isinstance(value, Mapping):
            value = [f"{k}={':'.join(map(str, v)) if isinstance(v, tuple | list) else v}" for k, v in value.items()]
        for item in value if isinstance(value, list | tuple) else [] if value is None else [value]:
            text = str(item).lower() if isinstance(item, bool) else str(item)
            self._change(library.ferrule_options_set, encode(name), encode(text))
            if name == "input_type":
                tensor, _, dtype = text.rpartition("=")
                self._input_types[tensor] = DTYPE_CODES[dtype]

    def set_shape_range(
        self, name: str, least: Sequence[int], tuned: Sequence[int], most: Sequence[int | str], profile: int = 0
    ) -> None:
        if not len(least) == len(tuned) == len(most):
            raise InvalidArgumentError(f"the three shapes of input '{name}' differ in rank")
        if "*" in (*least, *tuned):
            raise InvalidArgumentError(f"input '{name}' may have a * only in its largest shape")
        shapes = map(dims_of, (least, tuned, [OPEN_EXTENT if extent == "*" else int(extent) for extent in most]))
        self._change(library.ferrule_options_set_shape_range, profile, encode(name), len(least), *shapes)

    def add_sample(self, inputs: Mapping[str, Any], infos: Sequence[TensorInfo] = ()) -> None:
        """One set of real inputs. They are converted to the types of `infos`, a model's inputs."""
        infos = [replace(info, onnx_type=self._input_types.get(info.name, info.onnx_type)) for info in infos]
        tensors = HostTensors({name: to_host(value) for name, value in inputs.items()}, infos)
        self._change(library.ferrule_options_add_sample, tensors.items, tensors.count)
