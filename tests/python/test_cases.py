"""The models in tests/cases, each of a kind that inference compilers get wrong."""

from pathlib import Path

import pytest
from harness import Ferrule

CASES = sorted(path.parent for path in (Path(__file__).parents[1] / "cases").glob("*/model.onnx"))


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_case(ferrule: Ferrule, case: Path) -> None:
    assert ferrule("test", case, *ferrule.build_flags).stdout.endswith("1 passed, 0 failed\n")
