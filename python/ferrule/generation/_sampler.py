"""Choosing the next token on the decoder's own device, with a small engine that also counts the steps."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper

from ..errors import InvalidArgumentError

RECENT = 4  # tokens that the sampler remembers, so that the host need not read each as it comes
STRETCH = 2048  # of the scores, for one block of threads
CARRIED = {"position": "next_position", "recent": "next_recent"}  # from one step to the next, in place


@dataclass(frozen=True)
class Sampling:
    """A temperature of 0 takes the likeliest token. Otherwise the `top_k` likeliest compete, or all for 0, and of those
    the fewest whose probabilities add up to `top_p`. A seed repeats the draws, on any device."""

    temperature: float = 0
    top_k: int = 0
    top_p: float = 1
    seed: int | None = None

    def __post_init__(self) -> None:
        for name, is_valid, expected in (
            ("temperature", 0 <= self.temperature < math.inf, "0 or more"),
            ("top_k", isinstance(self.top_k, int) and self.top_k >= 0, "a whole number, 0 or more"),
            ("top_p", 0 < self.top_p <= 1, "above 0 and at most 1"),
            ("seed", self.seed is None or (isinstance(self.seed, int) and self.seed >= 0), "a whole number, 0 or more"),
        ):
            if not is_valid:
                raise InvalidArgumentError(f"{name} is {getattr(self, name)}, and must be {expected}")

    def candidates(self, vocabulary: int) -> int | None:
        """How many tokens must be put in order; None to take the likeliest."""
        if not np.float32(self.temperature):
            return None
        return min(self.top_k, vocabulary) or (vocabulary if self.top_p < 1 else 0)


def sampler_model(logits_type: int, vocabulary: int, candidates: int | None, positions: int) -> ModelProto:
    """`bias` is added to the logits. A draw from [0, 1) is taken from `draws` at `position`, that of the last token."""
    nodes: list[NodeProto] = []
    constants: list[TensorProto] = []

    def op(kind: str, *inputs: Any, outputs: tuple[str, ...] = (), **attributes: Any) -> str:
        names = [x if isinstance(x, str) else f"constant {len(nodes)}.{i}" for i, x in enumerate(inputs)]
        constants.extend(
            numpy_helper.from_array(np.asarray(x), name) for x, name in zip(inputs, names, strict=True) if x is not name
        )
        nodes.append(helper.make_node(kind, names, outputs or [f"value {len(nodes)}"], **attributes))
        return str(nodes[-1].output[0])

    def first_largest(row: str, length: int) -> str:
        """One ArgMax of a long row would run on one of a GPU's processors, so each stretch has its own first."""
        if length <= STRETCH:
            return op("ArgMax", row, axis=1)
        stretches = op("Reshape", op("Pad", row, [0, 0, 0, -length % STRETCH], np.float32(-np.inf)), [-1, STRETCH])
        best = op("ArgMax", op("ReduceMax", stretches, [1]), axis=0)
        return op("Add", op("Mul", best, STRETCH), op("GatherElements", op("ArgMax", stretches, axis=1), best, axis=0))

    scores = op("Add", op("Cast", "logits", to=TensorProto.FLOAT), "bias")
    if candidates:
        scores = op("TopK", scores, [candidates], outputs=("sorted", "order"))
    if candidates is not None:
        zero = np.float32(0)
        shares = op("Softmax", op("Div", op("Sub", scores, op("ReduceMax", scores)), "temperature"))
        totals = op("CumSum", shares, 1)
        competes = op("Greater", shares, zero)
        if candidates:
            competes = op("And", competes, op("Less", op("Sub", totals, shares), "top_p"))
        totals = op("Where", competes, totals, zero)
        threshold = op("Mul", op("ReduceMax", totals), op("Gather", "draws", "position"))
        scores = op("Cast", op("Greater", totals, threshold), to=TensorProto.FLOAT)
    chosen = first_largest(scores, candidates or vocabulary)
    op("Identity", op("GatherElements", "order", chosen, axis=1) if candidates else chosen, outputs=("token",))
    op("Add", "position", 1, outputs=("next_position",))
    op("Concat", "token", op("Slice", "recent", [0], [RECENT - 1], [1]), axis=1, outputs=("next_recent",))

    declare, real, whole = helper.make_tensor_value_info, TensorProto.FLOAT, TensorProto.INT64
    inputs = [declare("logits", logits_type, [1, vocabulary]), declare("bias", real, [vocabulary])]
    inputs += [declare("position", whole, [1, 1]), declare("recent", whole, [1, RECENT])]
    inputs += [declare("temperature", real, []), declare("top_p", real, []), declare("draws", real, [positions])]
    outputs = [helper.make_empty_tensor_value_info(name) for name in ("token", *CARRIED.values())]
    graph = helper.make_graph(nodes, "sampler", inputs, outputs, constants)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=8)
