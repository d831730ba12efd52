"""--check-nans names where the first NaN comes from, and changes nothing else."""

import numpy as np
import pytest
from harness import Ferrule, make_model
from onnx.helper import make_node as node


@pytest.mark.parametrize("on_gpu", [False, True])
def test_the_first_nan_is_named(ferrule: Ferrule, gpu: Ferrule, on_gpu: bool) -> None:
    runner = gpu if on_gpu else ferrule.on("cpu")
    x = np.full((4, 8), 2, np.float32)
    nodes = [
        node("CumSum", ["x", "axis"], ["a"], name="running"),
        node("Sqrt", ["a"], ["b"], name="root"),
        node("MatMul", ["b", "w"], ["y"], name="mix"),
    ]
    model = make_model(nodes, {"x": x}, ["y"], {"axis": np.array(1), "w": np.eye(8, dtype=np.float32)})
    # The guard's own inputs make NaNs here, which must not stop the build.
    engine = runner.build(model, "--check-nans")
    np.testing.assert_allclose(runner.run(engine, {"x": x})[0], np.sqrt(np.cumsum(x, 1)), rtol=1e-6)

    def complaint(last: float) -> str:
        x[-1, -1] = last
        return runner("run", engine, *runner.device_flags, *runner.input_flags({"x": x}), status=1).stderr

    message = complaint(-99)
    assert "'root'" in message
    assert "'mix'" not in message
    assert "'running'" not in message
    assert "input 'x' holds a NaN" in complaint(np.nan)


def test_an_overflow_that_only_fp16_has_is_found(gpu: Ferrule, rng: np.random.Generator) -> None:
    feed = {"x": np.full((4, 16), 1e6, np.float32)}
    nodes = [node("MatMul", ["x", "w"], ["a"], name="mix"), node("Softmax", ["a"], ["y"], name="shares")]
    model = gpu.save(make_model(nodes, feed, ["y"], {"w": rng.standard_normal((16, 16), np.float32)}))
    engine = gpu.build(model, "--precision", "fp16", "--check-nans")
    assert "'mix'" in gpu("run", engine, *gpu.device_flags, *gpu.input_flags(feed), status=1).stderr
    assert np.isfinite(gpu.run(gpu.build(model, "--check-nans"), feed)[0]).all()
