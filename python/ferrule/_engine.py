"""Building, loading and calling engines."""

import ctypes
import os
import threading
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from ._call import Caller, Outputs, name_inputs
from ._context import Context
from ._lifetime import Handle
from ._model import Buffer, Model, Options, Path, Serializable
from ._native import INPUT, OUTPUT, check, create, dims_of, encode, library, take_json
from ._state import State
from ._tensors import HostTensors, Shape, read_infos
from .errors import InvalidArgumentError

Source = Model | Path | Buffer | Serializable
# From an input's name to its one shape, or to its smallest, tuned and largest.
Profile = Mapping[str, Sequence[int] | Sequence[Sequence[int]]]


class Engine:
    """A compiled model, from `build` or `load`. Many threads may call it at once."""

    def __init__(self, handle: Handle, options: Options) -> None:
        self.handle: Handle | None = handle
        self.callbacks = options.callbacks
        self.may_wait = bool(library.ferrule_engine_may_wait(handle))
        self.uses_gpu = bool(library.ferrule_engine_uses_gpu(handle))
        self.inputs, self.outputs = (
            read_infos(library.ferrule_engine_tensor_count, library.ferrule_engine_tensor_info, handle, side)
            for side in (INPUT, OUTPUT)
        )
        # For each profile, from an input's name to its smallest, tuned and largest shape.
        self.profiles = tuple(
            {info.name: self._shape_range(profile, info.name, len(info.shape or ())) for info in self.inputs}
            for profile in range(library.ferrule_engine_profile_count(handle))
        )
        self._local = threading.local()

    def _shape_range(self, profile: int, name: str, rank: int) -> tuple[Shape, Shape, Shape]:
        least, tuned, most = (dims_of([0] * rank) for _ in range(3))
        check(library.ferrule_engine_shape_range(self.handle, profile, encode(name), least, tuned, most))
        return tuple(least[:rank]), tuple(tuned[:rank]), tuple(most[:rank])

    def __call__(self, /, *inputs: Any, stream: Any = None, out: Any = None, **named: Any) -> Outputs:
        """Runs on arrays given in order, by name or as one mapping. The outputs are of the inputs' library and device.

        With arrays on a GPU, the work is queued on `stream`, by default their library's current one, and the call does
        not wait for it. `out` has arrays to write into, in order or by name.
        """
        try:
            caller: Caller = self._local.caller
        except AttributeError:
            caller = self._local.caller = Caller(self)
        if named or len(inputs) != len(self.inputs) or (inputs and isinstance(inputs[0], Mapping)):
            inputs = name_inputs(self.inputs, inputs, named)
        return caller.call(self, inputs, stream, out)

    def synchronize(self, stream: Any = None) -> None:
        """Waits for this thread's calls on `stream`, by default the current one, and raises a fault that they met."""
        caller: Caller | None = getattr(self._local, "caller", None)
        if caller:
            caller.synchronize(stream)

    def create_context(self) -> Context:
        return Context(self)

    def create_state(self, rows: int = 1, capacity: int = 0) -> State:
        """Memory for `rows` sequences of up to `capacity` positions, for an engine that was built with `state`."""
        return State(self, rows, capacity)

    def save(self, path: Path) -> None:
        """Replaces the file in one step, or leaves it as it was."""
        check(library.ferrule_engine_save(self.handle, encode(path)))

    def serialize(self) -> bytes:
        data, size = ctypes.c_void_p(), ctypes.c_size_t()
        check(library.ferrule_engine_serialize(self.handle, ctypes.byref(data), ctypes.byref(size)))
        try:
            return (ctypes.c_char * size.value).from_address(data.value or 0).raw
        finally:
            library.ferrule_free(data)

    def describe(self) -> dict[str, Any]:
        """Tensors, kernels, memory and the guard's verdict. The fields are those of ferrule_engine_describe."""
        return dict(take_json(create(library.ferrule_engine_describe, self.handle)))

    def verify(
        self, model: Source | None = None, *, samples: Iterable[Mapping[str, Any]] = (), **options: Any
    ) -> dict[str, Any]:
        """Compares the engine with a model, or with its own, and returns the verdict. A miss is not an exception."""
        opened, settings, text = None if model is None else as_model(model), Options(**options), ctypes.c_void_p()
        for sample in samples:
            settings.add_sample(sample, self.inputs)
        status = settings.call(
            library.ferrule_engine_verify, self.handle, opened and opened.handle, out=ctypes.byref(text)
        )
        verdict = dict(take_json(text)) if text else {}
        settings.callbacks.check(0 if verdict else status)
        return verdict

    def refit(self, weights: Mapping[str, Any], model: Source | None = None, **options: Any) -> "Engine":
        """A new engine with these initializers replaced. `model` is needed unless the engine holds its own."""
        opened, tensors = None if model is None else as_model(model), HostTensors(weights)
        arguments = (self.handle, opened and opened.handle, tensors.items, tensors.count)
        return make_engine(Options(**options), library.ferrule_engine_refit, *arguments)

    def close(self) -> None:
        """Frees the engine as soon as its contexts and its copies have gone, and the calls under way have returned."""
        self.handle, self._local = None, threading.local()

    def __enter__(self) -> "Engine":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __copy__(self) -> "Engine":
        """An engine never changes, so a copy shares its memory."""
        copy = object.__new__(type(self))
        copy.__dict__.update(self.__dict__, _local=threading.local())
        return copy

    def __deepcopy__(self, _: object) -> "Engine":
        return self.__copy__()

    def __reduce__(self) -> tuple[Any, ...]:
        return load, (self.serialize(),)

    def __repr__(self) -> str:
        sides = [
            ", ".join(f"{x.name}: {x.dtype}{list(x.shape or ())}" for x in side) for side in (self.inputs, self.outputs)
        ]
        return f"<ferrule.Engine ({sides[0]}) -> ({sides[1]}) on the {'GPU' if self.uses_gpu else 'CPU'}>"


def as_model(source: Source) -> Model:
    return source if isinstance(source, Model) else Model(source)


def make_engine(options: Options, function: Any, *arguments: Any) -> Engine:
    handle = Handle(library.ferrule_engine_destroy, options.callbacks)
    options.callbacks.check(options.call(function, *arguments, out=handle.out))
    return Engine(handle, options)


def settings_of(options: Options | None, values: Mapping[str, Any], more: bool = False) -> Options:
    if options is not None and not isinstance(options, Options):
        raise TypeError(f"options must be ferrule.Options, not {type(options).__name__}")
    if options and (values or more):
        raise InvalidArgumentError("give either an Options object or keywords, not both")
    return options or Options(**values)


def expand_patterns(profile: Profile, names: Sequence[str]) -> Profile:
    """A name may hold one *. An exact name outranks a pattern, and a later pattern an earlier one."""
    expanded: dict[str, Any] = {}
    for pattern in (key for key in profile if "*" in key and key not in names):
        start, _, end = pattern.partition("*")
        matches = [name for name in names if name.startswith(start) and name[len(start) :].endswith(end)]
        if not matches:
            raise InvalidArgumentError(f"no input matches '{pattern}'; there are {', '.join(names)}")
        expanded |= dict.fromkeys(matches, profile[pattern])
    return expanded | {key: given for key, given in profile.items() if "*" not in key or key in names}


def build(
    model: Source,
    options: Options | None = None,
    *,
    shapes: Profile | Sequence[Profile] = (),
    samples: Iterable[Mapping[str, Any]] = (),
    **values: Any,
) -> Engine:
    """Compiles, tunes and checks a model. The other keywords are those of `Options`, such as `precision="fp16"`."""
    opened, settings = as_model(model), settings_of(options, values, bool(shapes or samples))
    for number, profile in enumerate([shapes] if isinstance(shapes, Mapping) else shapes):
        for name, given in expand_patterns(profile, [info.name for info in opened.inputs]).items():
            three: Sequence[Any] = given if len(given) and hasattr(given[0], "__len__") else [given] * 3
            if len(three) != 3:
                raise InvalidArgumentError(f"give input '{name}' one shape, or its smallest, tuned and largest")
            settings.set_shape_range(name, three[0], three[1], three[2], number)
    for sample in samples:
        settings.add_sample(sample, (*opened.inputs, *opened.defaulted_inputs))
    return make_engine(settings, library.ferrule_build, opened.handle)


def load(engine: Path | Buffer, options: Options | None = None, **values: Any) -> Engine:
    """Loads an engine from a path or from its bytes. An engine holds GPU code: trust it as you would a program."""
    settings = settings_of(options, values)
    if isinstance(engine, str | os.PathLike):
        return make_engine(settings, library.ferrule_engine_load, encode(engine))
    data = np.frombuffer(engine, "u1")
    return make_engine(settings, library.ferrule_engine_deserialize, data.ctypes.data, data.size)
