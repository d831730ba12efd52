"""Calling an engine with arrays. A call that repeats the last one's shapes does as little as it can."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ._dlpack import Borrowed
from ._libraries import NUMPY, Library, library_of, to_host
from ._lifetime import call
from ._native import check, dims_of, encode, library
from ._tensors import Shape, TensorInfo
from .errors import InvalidArgumentError

if TYPE_CHECKING:
    from ._engine import Engine
    from ._state import State

    Callee = Engine | State

MOST_LANES = 16  # for each thread; each holds a context's activations
MOST_VALUE_BYTES = 256  # of ferrule_context_set_value


class Outputs(tuple[Any, ...]):
    """An engine's outputs, in order. A name also serves as an index."""

    names: tuple[str, ...]

    def __getitem__(self, key: Any) -> Any:
        if not isinstance(key, str):
            return super().__getitem__(key)
        if key not in self.names:
            raise KeyError(f"there is no output '{key}'; there are {', '.join(self.names)}")
        return super().__getitem__(self.names.index(key))

    def as_dict(self) -> dict[str, Any]:
        return dict(zip(self.names, self, strict=True))


def name_inputs(infos: Sequence[TensorInfo], given: Sequence[Any], named: Mapping[str, Any]) -> tuple[Any, ...]:
    """Puts a call's arguments into the engine's order."""
    names = [info.name for info in infos]
    if len(given) > max(len(names), 1) or (given and not names and not isinstance(given[0], Mapping)):
        raise InvalidArgumentError(f"the engine takes {len(names)} inputs, not {len(given)}")
    whole = len(given) == 1 and isinstance(given[0], Mapping)
    values = dict(given[0]) if whole else dict(zip(names, given, strict=False))
    problems = [f"input '{name}' is given twice" for name in named if name in values]
    values |= named
    problems += [f"there is no input '{name}'" for name in values if name not in names]
    problems += [f"input '{name}' is missing" for name in names if name not in values]
    if problems:
        raise InvalidArgumentError(f"{'; '.join(problems)}. The engine takes: {', '.join(names)}")
    return tuple(values[name] for name in names)


class Lane:
    """A context for the calls that one thread makes with one library, device and stream."""

    def __init__(self, engine: "Callee", arrays: Library, stream: int) -> None:
        self.arrays, self.stream, self.profiles = arrays, stream, engine.profiles
        self.in_place = engine.uses_gpu == (arrays.gpu is not None)
        with arrays.on_device():
            self.context = engine.create_context()
        assert self.context.handle
        self.pointer = self.context.handle.pointer  # only this lane's thread has the context, and never closes it
        self.may_wait, self.infos = engine.may_wait, engine.inputs
        self.steering = [i for i, info in enumerate(engine.inputs) if info.role == "steers" and arrays.gpu is not None]
        self.dims = dims_of([0] * max((len(info.shape or ()) for info in engine.outputs), default=0))
        self.ranks = [len(info.shape or ()) for info in engine.outputs]
        self.inputs = [(info.name, encode(info.name), arrays.dtype(info)) for info in engine.inputs]
        self.outputs = [(info.name, encode(info.name), arrays.dtype(info)) for info in engine.outputs]
        self.shapes: list[Shape] | None = None
        self.output_shapes: list[Shape | None] = []  # None where data decides
        self.reserved: dict[str, Any] = {}
        reserved = self.reserved

        def allocate(name: str, size: int) -> int:
            reserved[name] = arrays.reserve(max(size, 1))
            return arrays.address(reserved[name])

        self.context.set_allocator(allocate)

    def reshape(self, shapes: list[Shape]) -> None:
        """Selects the first profile that allows the shapes; if none does, the library says what is wrong."""
        self.shapes = None

        def allows(profile: Mapping[str, tuple[Shape, Shape, Shape]]) -> bool:
            return all(
                len(shape) == len(least) and all(a <= b <= c for a, b, c in zip(least, shape, most, strict=True))
                for shape, (least, _, most) in zip(shapes, profile.values(), strict=True)
            )

        if len(self.profiles) > 1:
            self.context.set_profile(next((i for i, profile in enumerate(self.profiles) if allows(profile)), 0))
        given = {shape: dims_of(shape) for shape in set(shapes)}  # a decoder's caches have one shape
        for (_, key, _), shape in zip(self.inputs, shapes, strict=True):
            check(library.ferrule_context_set_shape(self.pointer, key, len(shape), given[shape]))
        found = []
        for (_, key, _), rank in zip(self.outputs, self.ranks, strict=True):
            check(library.ferrule_context_get_shape(self.pointer, key, self.dims))
            found.append(tuple(self.dims[:rank]))
        # After a run the context reports what the data decided, so only its first answer shows which shapes those are.
        earlier = self.output_shapes or found
        self.output_shapes = [
            None if was is None or -1 in now else now for was, now in zip(earlier, found, strict=True)
        ]
        self.shapes = shapes

    def target(self, index: int, given: Any, shape: Shape | None) -> Any:
        name, _, dtype = self.outputs[index]
        if shape is None:
            raise InvalidArgumentError(f"the shape of output '{name}' depends on data, so `out` cannot hold it")
        array = self.arrays.writable(given, dtype)
        if array is None or tuple(array.shape) != shape:
            raise InvalidArgumentError(
                f"`out` for '{name}' must be a dense, writable {dtype} array of shape {shape}, of the inputs' kind"
            )
        return array

    def values_on_host(self, inputs: Sequence[Any]) -> dict[str, Any]:
        """The small inputs that decide a shape or a branch, where they are not on the GPU."""
        given = [(self.infos[i], inputs[i]) for i in self.steering if library_of(inputs[i]).gpu is None]
        arrays = {info.name: NUMPY.accept(info.name, value, info.dtype) for info, value in given}
        return {name: array for name, array in arrays.items() if array.nbytes <= MOST_VALUE_BYTES}

    def run_in_place(self, inputs: Sequence[Any], out: Sequence[Any] | None) -> list[Any]:
        arrays, handle, set_address = self.arrays, self.pointer, library.ferrule_context_set_address
        on_host = self.values_on_host(inputs) if self.steering else {}
        accepted = [
            on_host[name] if name in on_host else arrays.accept(name, x, dtype)
            for (name, _, dtype), x in zip(self.inputs, inputs, strict=False)
        ]
        shapes = [x.shape for x in accepted]
        if shapes != self.shapes:
            self.reshape(shapes)
        for (name, key, _), x in zip(self.inputs, accepted, strict=False):
            if name in on_host:
                check(library.ferrule_context_set_value(handle, key, x.ctypes.data))
            else:
                check(set_address(handle, key, arrays.address(x)))
        results = []
        for index, shape in enumerate(self.output_shapes):
            _, key, dtype = self.outputs[index]
            if out and out[index] is not None:
                y = self.target(index, out[index], shape)
            else:
                y = None if shape is None else arrays.empty(shape, dtype)
            check(set_address(handle, key, None if y is None else arrays.address(y)))
            results.append(y)
        if out:
            self.refuse_overlaps([None if isinstance(x, np.ndarray) and on_host else x for x in accepted], results)
        if self.may_wait:
            self.context.enqueue(self.stream)
        else:
            check(library.ferrule_context_enqueue(handle, self.stream))
        if out or None in self.output_shapes:
            return [self.finish(index, y) for index, y in enumerate(results)]
        return results

    def synchronize(self) -> None:
        if self.in_place and self.arrays.gpu is not None:
            with self.arrays.on_device():
                check(call(library.ferrule_stream_wait, self.stream, is_brief=True))
            self.context.check()

    def refuse_overlaps(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        spans: list[tuple[int, int, str]] = []
        for index, ((name, _, dtype), x) in enumerate(
            zip(self.inputs + self.outputs, [*inputs, *outputs], strict=True)
        ):
            start, size = (0, 0) if x is None else (self.arrays.address(x), dtype.itemsize)
            for extent in x.shape if size else ():
                size *= extent
            for other_start, other_end, other in spans if index >= len(inputs) else ():
                if max(start, other_start) < min(start + size, other_end):
                    raise InvalidArgumentError(f"`out` for '{name}' overlaps '{other}'")
            spans.append((start, start + size, name))

    def finish(self, index: int, y: Any) -> Any:
        if y is not None:
            return y.array if isinstance(y, Borrowed) else y
        name, _, dtype = self.outputs[index]
        shape, reserved = self.context.get_shape(name), self.reserved.pop(name, None)
        return self.arrays.empty(shape, dtype) if 0 in shape else self.arrays.settle(reserved, shape, dtype)

    def run_through_host(self, inputs: Sequence[Any], out: Sequence[Any] | None) -> list[Any]:
        accepted = {
            info.name: NUMPY.accept(info.name, to_host(x), info.dtype)
            for info, x in zip(self.infos, inputs, strict=True)
        }
        self.reshape([x.shape for x in accepted.values()])
        results = []
        for index, y in enumerate(self.context.run(accepted).values()):
            if out and out[index] is not None:
                self.arrays.assign(self.target(index, out[index], y.shape), y)
            results.append(out[index] if out and out[index] is not None else self.arrays.from_host(y))
        return results


class Caller:
    """One thread's lanes into one engine."""

    def __init__(self, engine: "Callee") -> None:
        self.names = tuple(info.name for info in engine.outputs)
        self.is_busy = False  # a signal handler may run in the middle of a call
        self.latest_stream = 0
        self.libraries: dict[object, Library] = {}
        self.lanes: dict[tuple[Library, int], Lane] = {}

    def library_for(self, values: Sequence[Any]) -> Library:
        """That of the first value on a GPU, or else of the first that is not NumPy's."""
        chosen = NUMPY
        for value in values:
            device = getattr(value, "device", None)
            key = type(value), getattr(device, "id", device)
            found = self.libraries.get(key) if device is not None else None
            if not found:
                found = library_of(value)
                found = self.libraries[key] = self.libraries.setdefault((type(found), found.gpu), found)
            if found.gpu is not None:
                return found
            if chosen is NUMPY:
                chosen = found
        return chosen

    def order_out(self, out: Any) -> list[Any]:
        if isinstance(out, Mapping):
            for name in out.keys() - self.names:
                raise InvalidArgumentError(f"there is no output '{name}'; there are {', '.join(self.names)}")
            return [out.get(name) for name in self.names]
        ordered = list(out) if isinstance(out, list | tuple) else [out]
        if len(ordered) != len(self.names):
            raise InvalidArgumentError(f"`out` has {len(ordered)} arrays, but the engine has {len(self.names)} outputs")
        return ordered

    def call(self, engine: "Callee", inputs: Sequence[Any], stream: Any, out: Any) -> Outputs:
        targets = None if out is None else self.order_out(out)
        arrays = self.library_for([*inputs, *targets] if targets else inputs)
        if stream is None or arrays.gpu is None:
            return self.run(engine, arrays, inputs, targets)
        with arrays.on_stream(stream_handle(stream)):
            return self.run(engine, arrays, inputs, targets)

    def synchronize(self, stream: Any) -> None:
        """Streams that are neither named nor current may have been destroyed, so they are left alone."""
        for (arrays, used), lane in list(self.lanes.items()):
            if used == (arrays.stream() if stream is None else stream_handle(stream)):
                lane.synchronize()

    def run(self, engine: "Callee", arrays: Library, inputs: Sequence[Any], out: Sequence[Any] | None) -> Outputs:
        key = arrays, arrays.stream()
        lane = self.lanes.get(key)
        if not lane:
            if len(self.lanes) == MOST_LANES:
                del self.lanes[next(iter(self.lanes))]
            lane = self.lanes[key] = Lane(engine, *key)
        if self.is_busy:
            raise InvalidArgumentError("the engine is called from within one of its own calls")
        try:
            self.is_busy, self.latest_stream = True, key[1]
            with arrays.without_default_device():
                outputs = Outputs((lane.run_in_place if lane.in_place else lane.run_through_host)(inputs, out))
        finally:
            self.is_busy = False
        outputs.names = self.names
        return outputs


def stream_handle(stream: Any) -> int:
    """Of an integer, or of a stream of PyTorch, CuPy, PyCUDA or cuda.core."""
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    for attribute in "cuda_stream", "ptr", "handle":
        if hasattr(stream, attribute):
            return int(getattr(stream, attribute))
    return int(stream)
