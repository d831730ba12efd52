"""Writes the models of ONNX's node tests as seeds, so that the fuzzer starts from every operator.

python operator_seeds.py FOLDER
"""

import sys
import warnings
from pathlib import Path

import onnx
from onnx import numpy_helper
from onnx.backend.test.case.node import collect_testcases
from onnx.backend.test.case.test_case import TestCase

LARGEST_SEED, LARGEST_CONSTANT = 4096, 16


def with_constants(case: TestCase) -> onnx.ModelProto:
    """The case's small inputs become constants: many give shapes or axes, and the importer computes with those."""
    assert case.model is not None and case.data_sets is not None
    model = onnx.ModelProto()
    model.CopyFrom(case.model)
    for declared, value in list(zip(case.model.graph.input, case.data_sets[0][0], strict=False))[1:]:
        if declared.type.HasField("tensor_type") and getattr(value, "size", LARGEST_CONSTANT) < LARGEST_CONSTANT:
            model.graph.input.remove(declared)
            model.graph.initializer.append(numpy_helper.from_array(value, declared.name))
    return model


def main(folder: Path) -> None:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The generators overflow and divide by zero on purpose.
        cases = collect_testcases()
    for case in cases:
        assert case.model is not None
        for name, model in (case.name, case.model), (f"{case.name}_constants", with_constants(case)):
            if model.ByteSize() <= LARGEST_SEED:
                (folder / name).write_bytes(model.SerializeToString())


if __name__ == "__main__":
    main(Path(sys.argv[1]))
