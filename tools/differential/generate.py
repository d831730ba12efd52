"""From a seed to a case."""

from dataclasses import dataclass

import numpy as np

from . import (  # noqa: F401 (they register)
    rules_blocks,
    rules_control,
    rules_layers,
    rules_maps,
    rules_moves,
    rules_products,
    rules_reductions,
)
from .builder import Builder, Rule, attempt, choose_rule
from .case import Case, unread_values
from .oracle import Precision, is_mostly_noise

LEAST_NODES, MOST_NODES = 5, 40


@dataclass(frozen=True)
class Play:
    """A rule as it was applied: the choices that it made, and how many values it could see."""

    rule: Rule
    tape: list[float]
    horizon: int


def replay(g: Builder, play: Play) -> None:
    """Adds twins of earlier nodes, which are the same or differ in one choice."""
    script = list(play.tape)
    if script and g.chance(0.75):
        script[g.between(0, len(script) - 1)] = g.roll()
    g.script, g.horizon = script, play.horizon
    attempt(g, play.rule, MOST_NODES)
    g.script, g.horizon = [], None


def generate(seed: int, precision: Precision) -> Case:
    g = Builder(seed, precision)
    wanted = LEAST_NODES + int(g.roll() ** 1.5 * (MOST_NODES - LEAST_NODES))
    plays: list[Play] = []
    with np.errstate(all="ignore"):
        while len(g.steps) < wanted:
            if plays and g.chance(0.15):
                replay(g, g.choice(plays))
                continue
            chosen, horizon = choose_rule(g), len(g.pool)
            g.tape = []
            if attempt(g, chosen, MOST_NODES):
                plays.append(Play(chosen, list(g.tape), horizon))
    # Some ends stay dead, and some values in the middle of a pattern must be seen.
    ends = unread_values(g.steps)
    outputs = [y for y in ends if y is ends[-1] or g.chance(0.93)]
    outputs += [y for y in g.pool if y not in ends and g.chance(0.05)]
    outputs = [y for y in outputs if not is_mostly_noise(y, precision)] or g.steps[0].outputs
    return Case(g.opset, g.steps, outputs, precision.rtol, precision.atol)
