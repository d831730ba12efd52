"""The CPU device gives the same bits on any number of threads."""

import numpy as np
from harness import Ferrule, make_model
from onnx import helper


def test_results_do_not_depend_on_the_thread_count(ferrule: Ferrule, rng: np.random.Generator) -> None:
    def normal(*shape: int) -> np.typing.NDArray[np.float32]:
        return rng.standard_normal(shape, np.float32)

    nodes = [
        helper.make_node("Conv", ["x", "w"], ["dense"], pads=[1, 1, 1, 1]),
        helper.make_node("Conv", ["dense", "d"], ["depthwise"], group=100),
        helper.make_node("MatMul", ["depthwise", "m"], ["product"]),
        helper.make_node("Softmax", ["product"], ["shares"], axis=1),
        helper.make_node("ReduceMean", ["product"], ["mean"]),
    ]
    feed = {"x": normal(1, 40, 19, 23)}
    constants = {"w": normal(100, 40, 3, 3), "d": normal(100, 1, 3, 3), "m": normal(21, 70)}
    model = ferrule.save(make_model(nodes, feed, ["product", "shares", "mean"], constants))
    results = []
    for threads in "1", "3", "16":
        cpu = ferrule.on("cpu")
        cpu.environment["FERRULE_THREADS"] = threads
        results.append([output.tobytes() for output in cpu.run(model, feed)])
    assert results[0] == results[1] == results[2]
