"""A graph whose every value is known, and its form as an ONNX backend test."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

Array = NDArray[Any]
DType = np.dtype[Any]
# An extent in each of the two data sets.
Extent = tuple[int, int]
IR_VERSION = 10


@dataclass(eq=False)
class Value:
    name: str
    arrays: list[Array]  # one for each data set
    shaken: list[Array]  # the same, had every rounding on the way been several times worse
    exact: bool = True  # no right implementation can give other bits
    constant: bool = False
    steady: bool = False  # never shaken, since it decides a shape or a domain

    @property
    def dtype(self) -> DType:
        return self.arrays[0].dtype

    @property
    def rank(self) -> int:
        return self.arrays[0].ndim

    @property
    def extents(self) -> list[Extent]:
        return list(zip(self.arrays[0].shape, self.arrays[1].shape, strict=True))

    @property
    def empty(self) -> bool:
        return any(array.size == 0 for array in self.arrays)

    def least(self, axis: int) -> int:
        return min(self.extents[axis])

    def is_fixed(self, axis: int) -> bool:
        return len(set(self.extents[axis])) == 1

    def declare(self, shape: Sequence[int | str | None] | None) -> onnx.ValueInfoProto:
        return helper.make_tensor_value_info(self.name, helper.np_dtype_to_tensor_dtype(self.dtype), shape)


@dataclass(eq=False)
class Step:
    node: onnx.NodeProto
    inputs: list[Value]  # with those that its subgraphs read
    outputs: list[Value]


def free_values(steps: Iterable[Step], results: Iterable[Value] = ()) -> list[Value]:
    """What the steps and the results read, and no step makes."""
    steps = list(steps)
    made = {value for step in steps for value in step.outputs}
    read = [*(value for step in steps for value in step.inputs), *results]
    return [value for value in dict.fromkeys(read) if value not in made]


def unread_values(steps: Sequence[Step]) -> list[Value]:
    read = {value for step in steps for value in step.inputs}
    return [value for step in steps for value in step.outputs if value not in read]


def make_model(graph: onnx.GraphProto, opset: int) -> onnx.ModelProto:
    return onnx.ModelProto(ir_version=IR_VERSION, graph=graph, opset_import=[helper.make_opsetid("", opset)])


@dataclass(frozen=True)
class Case:
    opset: int
    steps: list[Step]
    outputs: list[Value]
    rtol: float
    atol: float

    def model(self) -> onnx.ModelProto:
        free = free_values(self.steps, self.outputs)
        graph = helper.make_graph(
            [step.node for step in self.steps],
            "random",
            [x.declare([a if a == b else f"d{a}_{b}" for a, b in x.extents]) for x in free if not x.constant],
            [y.declare([None] * y.rank) for y in self.outputs],
            [numpy_helper.from_array(x.arrays[0], x.name) for x in free if x.constant],
        )
        return make_model(graph, self.opset)

    def write(self, folder: Path) -> Path:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "model.onnx").write_bytes(self.model().SerializeToString())
        (folder / "data.json").write_text(json.dumps({"rtol": self.rtol, "atol": self.atol}))
        inputs = [value for value in free_values(self.steps, self.outputs) if not value.constant]
        for number in range(2):
            data_set = folder / f"test_data_set_{number}"
            data_set.mkdir(exist_ok=True)
            for side, values in ("input", inputs), ("output", self.outputs):
                for index, value in enumerate(values):
                    tensor = numpy_helper.from_array(value.arrays[number], value.name)
                    (data_set / f"{side}_{index}.pb").write_bytes(tensor.SerializeToString())
        return folder
