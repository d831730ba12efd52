"""The tuner spends its compiles and its timings where they can change a run's time."""

from pathlib import Path

import numpy as np
import pytest
from harness import Ferrule, make_model
from onnx import helper

pytestmark = pytest.mark.slow

LARGE, SMALL = (4096, 512), (8, 64)


@pytest.fixture
def standin(ferrule: Ferrule) -> Ferrule:
    standin = ferrule.on("standin")
    standin.environment |= {"STANDIN_SKIP_KERNELS": "1"}
    return standin


def products(*shapes):
    names = [str(i) for i in range(len(shapes))]
    nodes = [helper.make_node("MatMul", [f"x{i}", f"w{i}"], [f"y{i}"]) for i in names]
    feed = {f"x{i}": np.zeros(shape, "f") for i, shape in enumerate(shapes)}
    weights = {f"w{i}": np.ones((shape[1], shape[1]), "f") for i, shape in enumerate(shapes)}
    return make_model(nodes, feed, [f"y{i}" for i in names], weights)


def test_a_minor_layer_gets_few_trials_until_a_model_depends_on_it(standin: Ferrule, tmp_path: Path) -> None:
    def compiled_for_small(*shapes):
        folder = standin.new_path()
        folder.mkdir()
        standin.environment |= {"FERRULE_DUMP_KERNELS": str(folder)}
        flags = ["--precision", "fp32", "--level", "2", "--guard", "off", "--timing-cache", tmp_path / "timings"]
        standin.build(products(*shapes), *flags)
        return sum(f"columns = {SMALL[1]};" in path.read_text() for path in folder.glob("simt_*"))

    assert 2 <= compiled_for_small(LARGE, SMALL) <= 3
    assert compiled_for_small(SMALL) >= 6
    assert compiled_for_small(SMALL, LARGE) == 1  # the winner alone


def test_sizes_past_one_that_fills_the_card_are_not_timed(standin: Ferrule, tmp_path: Path) -> None:
    """The stand-in gives every kernel the same time, so one that grows with the size was worked out."""
    model = products(LARGE)
    for value in *model.graph.input, *model.graph.output:
        value.type.tensor_type.ClearField("shape")
    model.graph.input[0].CopyFrom(helper.make_tensor_value_info("x0", 1, ["rows", LARGE[1]]))
    ranges = ["--min-shape", "x0=4096x512", "--opt-shape", "x0=4096x512", "--max-shape", "x0=16384x512"]
    flags = ["--precision", "fp32", "--level", "1", "--guard", "off", "--timing-cache", tmp_path / "timings"]
    standin.build(model, *flags, *ranges)
    rows = [line.split()[2:] for line in (tmp_path / "timings").read_text().splitlines()[1:]]
    times = sorted(int(row[0]) for row in rows)
    np.testing.assert_allclose(np.array(times) / times[0], [1, 2, 4], rtol=0.1)
    assert len({tuple(row[1:]) for row in rows}) == 1
