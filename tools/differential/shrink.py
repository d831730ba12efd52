"""Makes a failing case small. Every value is known, so any node can give way to inputs that hold its results."""

from collections.abc import Callable
from dataclasses import replace

from .case import Case, unread_values


def without_steps(case: Case, first: int, count: int) -> Case:
    steps = case.steps[:first] + case.steps[first + count :]
    made = {value for step in steps for value in step.outputs}
    outputs = dict.fromkeys([*(y for y in case.outputs if y in made), *unread_values(steps)])
    return replace(case, steps=steps, outputs=list(outputs))


def drop_steps(case: Case, still_fails: Callable[[Case], bool], count: int) -> Case:
    for first in reversed(range(0, len(case.steps), count)):
        smaller = without_steps(case, first, count)
        if smaller.steps and still_fails(smaller):
            case = smaller
    return case


def shrink(case: Case, still_fails: Callable[[Case], bool]) -> Case:
    for count in 16, 8, 4, 2:
        case = drop_steps(case, still_fails, count)
    while (smaller := drop_steps(case, still_fails, 1)) is not case:
        case = smaller
    for output in case.outputs:
        smaller = replace(case, outputs=[y for y in case.outputs if y is not output])
        if smaller.outputs and still_fails(smaller):
            case = smaller
    return case
