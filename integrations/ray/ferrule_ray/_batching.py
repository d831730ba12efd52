"""Joins requests into runs of an engine, and parts the results again."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

import ferrule
from ferrule.errors import InvalidArgumentError, ValueFaultError

from ._protocol import Array

Shape = tuple[int, ...]
Tensors = dict[str, Array]
USUAL_ROWS = 32  # of a run, where the engine has no limit
OPEN_EXTENT = 2**31 - 1


@dataclass(eq=False)
class Job:
    """A request that the engine takes."""

    inputs: Tensors
    output_shapes: list[Shape]  # as they would be in a run of its own; -1 where data decides

    @property
    def rows(self) -> int:
        return next((len(x) for x in self.inputs.values() if x.ndim), 1)


def most_rows(engine: ferrule.Engine) -> int:
    """1 unless all the engine's tensors start with one axis that varies."""
    account = engine.describe()
    firsts = {next(iter(tensor["shape"]), 1) for tensor in account["inputs"] + account["outputs"]}
    if not engine.inputs or len(firsts) > 1 or isinstance(firsts.pop(), int):
        return 1
    ranges = [profile[engine.inputs[0].name] for profile in engine.profiles]
    return max(max(tuned[0], USUAL_ROWS) if most[0] >= OPEN_EXTENT else most[0] for _, tuned, most in ranges)


def keeps_rows_apart(engine: ferrule.Engine) -> bool:
    """Whether, on seeded inputs, a row's results stay the same to the bit when the row beside it changes."""
    context = engine.create_context()

    def results(inputs: Tensors, order: list[int], row: int) -> list[bytes]:
        context.set_run_counter(0)
        return [y[row].tobytes() for y in context.run({name: x[order] for name, x in inputs.items()}).values()]

    for number, profile in enumerate(engine.profiles):
        with suppress(InvalidArgumentError, ValueFaultError):  # the profile does not take two rows, or these values
            context.set_profile(number)
            for name, (_, tuned, _) in profile.items():
                context.set_shape(name, (2, *tuned[1:]))
            seeded = context.seed_inputs()
            return all(results(seeded, [0, 1], row) == results(seeded, [row, row], row) for row in (0, 1))
    return False


def check_padding(engine: ferrule.Engine, padding: Mapping[str, float]) -> None:
    infos = {info.name: info for info in engine.inputs}
    for name, value in padding.items():
        if name not in infos:
            raise InvalidArgumentError(f"there is no input '{name}' to pad; there are {', '.join(infos)}")
        with np.errstate(all="ignore"):
            if "float" not in infos[name].dtype.name and np.array(value).astype(infos[name].dtype) != value:
                raise InvalidArgumentError(f"input '{name}' is {infos[name].dtype}, and cannot be padded with {value}")


class Batcher:
    """Requests share a run if their shapes differ only in rows, or also in the lengths of inputs that may be padded."""

    def __init__(self, engine: ferrule.Engine, padding: Mapping[str, float], on_run: Callable[[int], Any]) -> None:
        self.engine, self.padding, self.on_run = engine, padding, on_run
        self.most_rows = most_rows(engine)
        self.mixes_rows = self.most_rows > 1 and not keeps_rows_apart(engine)
        self.shapes = engine.create_context()  # it never runs, and so has no activations

    def padded(self, name: str, x: Array, least: Shape) -> Array:
        """At the end of each axis but the first."""
        gaps = [
            (0, max(want - have, 0) if axis else 0)
            for axis, (want, have) in enumerate(zip(least, x.shape, strict=True))
        ]
        if name not in self.padding or not any(gap for _, gap in gaps):
            return x
        return np.pad(x, gaps, constant_values=self.padding[name])

    def admit(self, inputs: Tensors) -> Job:
        """Refuses shapes that no profile takes, as the first one does."""
        refusals = []
        for number, profile in enumerate(self.engine.profiles):
            try:
                self.shapes.set_profile(number)
                for name, x in inputs.items():
                    least = profile[name][0] if name in self.padding else x.shape
                    self.shapes.set_shape(name, (*x.shape[:1], *map(max, x.shape[1:], least[1:])))
                output_shapes = [self.shapes.get_shape(info.name) for info in self.engine.outputs]
                return Job({name: self.padded(name, x, profile[name][0]) for name, x in inputs.items()}, output_shapes)
            except InvalidArgumentError as refusal:
                refusals.append(refusal)
        raise refusals[0]

    def groups(self, jobs: Sequence[Job]) -> Iterator[list[Job]]:
        buckets = defaultdict[object, list[Job]](list)
        for job in jobs:
            alone = self.most_rows == 1 or self.mixes_rows or any(-1 in shape for shape in job.output_shapes)
            widths = tuple(x.shape[1:] for name, x in job.inputs.items() if name not in self.padding)
            buckets[job if alone else widths].append(job)
        for bucket in buckets.values():
            group: list[Job] = []
            # Like lengths go together, so that little is padded.
            for job in sorted(bucket, key=lambda job: sum(math.prod(x.shape[1:]) for x in job.inputs.values())):
                if group and sum(each.rows for each in group) + job.rows > self.most_rows:
                    yield group
                    group = []
                group.append(job)
            yield group

    def run_together(self, group: Sequence[Job]) -> list[Tensors]:
        if len(group) == 1:
            return [self.engine(group[0].inputs).as_dict()]
        joined = {}
        for name in group[0].inputs:
            widest = tuple(map(max, *(job.inputs[name].shape for job in group)))
            joined[name] = np.concatenate([self.padded(name, job.inputs[name], widest) for job in group])
        outputs, results, first = self.engine(joined).as_dict(), [], 0
        for job in group:
            cuts = [(slice(first, first + job.rows), *map(slice, shape[1:])) for shape in job.output_shapes]
            results.append({name: y[cut] for (name, y), cut in zip(outputs.items(), cuts, strict=True)})
            first += job.rows
        return results

    def run_group(self, group: Sequence[Job]) -> Sequence[Tensors | ferrule.Error]:
        """A run that fails is halved, so that only the request at fault gets the error."""
        try:
            results = self.run_together(group)
        except ferrule.Error as error:
            half = len(group) // 2
            return [*self.run_group(group[:half]), *self.run_group(group[half:])] if half else [error]
        self.on_run(len(group))
        return results

    def run(self, jobs: Sequence[Job]) -> list[Tensors | ferrule.Error]:
        results: dict[Job, Tensors | ferrule.Error] = {}
        for group in self.groups(jobs):
            results.update(zip(group, self.run_group(group), strict=True))
        return [results[job] for job in jobs]
