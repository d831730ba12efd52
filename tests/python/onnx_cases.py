"""Writes models and data in the ONNX backend-test layout.

As a program, it writes every node test of the installed onnx package:

    python onnx_cases.py FOLDER
"""

import json
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

DataSet = tuple[Sequence[Any], Sequence[Any]]


def encode(value: Any, declared: onnx.ValueInfoProto) -> bytes:
    """The contents of the .pb file for one input or output."""
    message: Any
    if declared.type.HasField("sequence_type"):
        message = numpy_helper.from_list(value, declared.name)
    elif declared.type.HasField("optional_type"):
        message = numpy_helper.from_optional(value, declared.name)
    elif declared.type.HasField("map_type"):
        message = numpy_helper.from_dict(value, declared.name)
    elif isinstance(value, onnx.TensorProto):
        message = value
    else:
        message = numpy_helper.from_array(np.asarray(value), declared.name)
    return bytes(message.SerializeToString())


def graph_inputs(model: onnx.ModelProto) -> list[onnx.ValueInfoProto]:
    """The inputs that a caller supplies: older models list their initializers among them."""
    constants = {tensor.name for tensor in model.graph.initializer}
    return [value for value in model.graph.input if value.name not in constants]


def write_case(folder: Path, model: onnx.ModelProto, data_sets: Sequence[DataSet], **tolerances: float) -> Path:
    """Writes one case. `tolerances` are its own rtol and atol."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    if tolerances:
        (folder / "data.json").write_text(json.dumps(tolerances))
    for number, (inputs, outputs) in enumerate(data_sets):
        data_set = folder / f"test_data_set_{number}"
        data_set.mkdir(exist_ok=True)
        for side, values, declared in ("input", inputs, graph_inputs(model)), ("output", outputs, model.graph.output):
            for index, value in enumerate(values):
                (data_set / f"{side}_{index}.pb").write_bytes(encode(value, declared[index]))
    return folder


def write_node_cases(folder: Path) -> None:
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The generators overflow and divide by zero on purpose.
        cases = collect_testcases()
    for case in cases:
        assert case.model is not None and case.data_sets is not None
        write_case(folder / case.name, case.model, case.data_sets, rtol=case.rtol, atol=case.atol)


if __name__ == "__main__":
    write_node_cases(Path(sys.argv[1]))
