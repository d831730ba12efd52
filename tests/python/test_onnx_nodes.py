"""Every node test of the installed onnx package, each at its own tolerance."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import pytest
from harness import Ferrule
from onnx import TensorProto, numpy_helper
from onnx_cases import write_node_cases

OUT_OF_SCOPE_DOMAINS = {"ai.onnx.ml", "ai.onnx.preview.training"}
OUT_OF_SCOPE_OPERATORS = {"ImageDecoder", "RegexFullMatch", "StringConcat", "StringNormalizer", "StringSplit"}
OUT_OF_SCOPE_TYPES: dict[int, str] = {
    TensorProto.STRING: "string",
    TensorProto.INT2: "2-bit",
    TensorProto.UINT2: "2-bit",
}
OLDEST_OPSET = 7

# Valid cases that are in scope and still refused, with words that the refusal must hold.
OTHER_REFUSALS: dict[str, str] = {}

# Their expected outputs are one generator's draws, so they are checked by distribution.
RANDOM_CASES = re.compile(r"test_bernoulli.*|test_training_dropout(_default)?(_mask)?")

# Their expected outputs hold float32 rounding errors above their own atol, where the true value is 0. They are held
# to the same tolerance against the same transform in float64.
INEXACT_CASES = {"test_dft_inverse", "test_dft_inverse_opset19"}

# They cast floats that are out of range. ONNX leaves those results undefined, and the expected ones change with the
# release of ml_dtypes. So they are checked apart.
UNDEFINED_CASES = re.compile(r"test_cast(like)?_FLOAT(16)?_to_U?INT4(_expanded)?")


@pytest.fixture(scope="module")
def cases(tmp_path_factory: pytest.TempPathFactory) -> Path:
    shipped = Path(onnx.__file__).parent / "backend" / "test" / "data" / "node"
    if shipped.is_dir():
        return shipped
    folder = tmp_path_factory.mktemp("node")
    write_node_cases(folder)
    return folder


@pytest.fixture(scope="module")
def results(module_ferrule: Ferrule, cases: Path) -> dict[str, Any]:
    return module_ferrule.test(cases, "--jobs", min(len(os.sched_getaffinity(0)), 16))


def element_types(model: onnx.ModelProto) -> Iterator[int]:
    for value in [*model.graph.input, *model.graph.output]:
        yield value.type.tensor_type.elem_type
        yield value.type.sequence_type.elem_type.tensor_type.elem_type


def out_of_scope_names(case: Path) -> set[str]:
    """What puts a case out of scope, as words of which its refusal must hold one."""
    model = onnx.load(case / "model.onnx")
    names = {OUT_OF_SCOPE_TYPES[number] for number in element_types(model) if number in OUT_OF_SCOPE_TYPES}
    for node in model.graph.node:
        if node.domain in OUT_OF_SCOPE_DOMAINS or node.op_type in OUT_OF_SCOPE_OPERATORS:
            names.add(node.op_type)
    for opset in model.opset_import:
        if opset.domain in ("", "ai.onnx") and opset.version < OLDEST_OPSET:
            names.add(f"opset {opset.version}")
    return {name.lower() for name in names}


def with_status(results: dict[str, Any], status: str) -> dict[str, str]:
    return {name: result["message"] for name, result in results.items() if result["status"] == status}


def listing(messages: dict[str, str]) -> str:
    return "\n".join(f"{name}: {message}" for name, message in messages.items())


def test_every_case_ran(results: dict[str, Any], cases: Path) -> None:
    assert set(results) == {path.parent.name for path in cases.glob("*/model.onnx")}
    assert len(results) > 1000


def test_no_wrong_answers(results: dict[str, Any]) -> None:
    wrong = {
        name: message
        for name, message in with_status(results, "wrong").items()
        if not RANDOM_CASES.fullmatch(name) and name not in INEXACT_CASES and not UNDEFINED_CASES.fullmatch(name)
    }
    assert not wrong, listing(wrong)


def test_no_errors(results: dict[str, Any]) -> None:
    errors = with_status(results, "error")
    assert not errors, listing(errors)


def test_refusals_are_out_of_scope_by_name_or_listed(results: dict[str, Any], cases: Path) -> None:
    others = {
        name: message
        for name, message in with_status(results, "unsupported").items()
        if not any(word in message.lower() for word in out_of_scope_names(cases / name))
    }
    unlisted = {name: text for name, text in others.items() if OTHER_REFUSALS.get(name, "\0") not in text}
    assert not unlisted, listing(unlisted)
    assert set(OTHER_REFUSALS) & set(results) == set(others), "a listed case is no longer refused"
    assert len(others) <= 10


def read_tensors(case: Path, side: str) -> list[Any]:
    paths = sorted((case / "test_data_set_0").glob(f"{side}_*.pb"))
    return [numpy_helper.to_array(onnx.load_tensor(str(path))) for path in paths]


@pytest.mark.parametrize("name", sorted(INEXACT_CASES))
def test_inexact_cases_against_float64(ferrule: Ferrule, cases: Path, name: str) -> None:
    model, inputs = onnx.load(cases / name / "model.onnx"), read_tensors(cases / name, "input")
    exact = np.fft.ifft(inputs[0].astype(np.float64) @ [1, 1j], axis=1)
    expected = np.stack([exact.real, exact.imag], axis=-1).astype(np.float32)
    np.testing.assert_allclose(read_tensors(cases / name, "output")[0], expected, rtol=1e-6, atol=1e-6)
    feed = {value.name: array for value, array in zip(model.graph.input, inputs, strict=True)}
    ferrule.expect(model, (feed, [expected]), rtol=1e-3, atol=1e-7)


def test_casts_to_4_bits_agree_in_range_and_give_0_outside(ferrule: Ferrule, cases: Path) -> None:
    chosen = [case for case in sorted(cases.iterdir()) if UNDEFINED_CASES.fullmatch(case.name)]
    assert chosen
    for case in chosen:
        x, expected = read_tensors(case, "input")[0], read_tensors(case, "output")[0].astype(np.int8)
        low, high = (0, 15) if "UINT4" in case.name else (-8, 7)
        report = ferrule.report(
            "run", case / "model.onnx", case / "test_data_set_0", "--output-dir", ferrule.new_path()
        )
        actual = np.load(report["results"][0]["outputs"][0]["file"])
        np.testing.assert_array_equal(actual, np.where((x >= low) & (x <= high), expected, 0), err_msg=case.name)


def test_random_cases_have_the_right_type_shape_and_distribution(ferrule: Ferrule, cases: Path) -> None:
    draws = 400
    chosen = [case for case in sorted(cases.iterdir()) if RANDOM_CASES.fullmatch(case.name)]
    assert chosen
    for case in chosen:
        inputs, expected = read_tensors(case, "input"), read_tensors(case, "output")
        # Each run of one context draws afresh, so one data set under many names is a sample.
        repeats = ferrule.new_path()
        repeats.mkdir()
        for number in range(draws):
            (repeats / str(number)).symlink_to(case / "test_data_set_0")
        report = ferrule.report("run", case / "model.onnx", repeats, "--output-dir", ferrule.new_path())
        runs = [[np.load(output["file"]) for output in result["outputs"]] for result in report["results"]]
        assert [(x.dtype, x.shape) for x in runs[0]] == [(x.dtype, x.shape) for x in expected], case.name

        values = np.stack([run[0] for run in runs])
        kept = values != 0
        if "bernoulli" in case.name:
            # ONNX's function body for Bernoulli gives 1 where a uniform number is *above* the probability.
            chance, when_kept = 1 - inputs[0] if case.name.endswith("_expanded") else inputs[0], 1
        else:
            chance, when_kept = 1 - inputs[1], inputs[0] / (1 - inputs[1])
        np.testing.assert_allclose(values, kept * when_kept, rtol=1e-5, err_msg=case.name)
        if len(expected) > 1:
            np.testing.assert_array_equal(np.stack([run[1] for run in runs]), kept, err_msg=case.name)
        five_deviations = 5 * np.sqrt(chance * (1 - chance) / draws) + 1 / draws
        assert np.all(np.abs(kept.mean(axis=0) - chance) <= five_deviations), case.name
