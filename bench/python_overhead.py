"""How much a Python call adds to an enqueue: python bench/python_overhead.py [--device cuda]."""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from onnx import TensorProto, helper

import ferrule


def microseconds(call: Callable[[], object], wait: Callable[[], object], calls: int = 100) -> float:
    """Host time. The bursts are short, so that the queue never fills."""
    bursts = []
    for _ in range(30):
        start = time.perf_counter()
        for _ in range(calls):
            call()
        bursts.append((time.perf_counter() - start) / calls * 1e6)
        wait()
    return statistics.median(bursts)


def time_calls(device: str, wait: Callable[[], object]) -> None:
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [1, 1000]) for name in "xy")
    graph = helper.make_graph([helper.make_node("Relu", ["x"], ["y"])], "relu", [x], [y])
    engine = ferrule.build(helper.make_model(graph), device=device)
    tensors, context = torch.zeros(2, 1, 1000, device=device), engine.create_context()
    for name, tensor in zip("xy", tensors, strict=True):
        context.set_address(name, tensor.data_ptr())
    bare = microseconds(context.enqueue, wait)
    print(f"Context.enqueue  {bare:6.1f} µs")
    arrays: dict[str, Any] = {"torch": tensors[0], "numpy": np.zeros((1, 1000), np.float32)}
    if device == "cuda":
        import cupy

        arrays = {"torch": tensors[0], "cupy": cupy.zeros((1, 1000), np.float32)}
    for name, array in arrays.items():
        print(f"engine({name:5})    {microseconds(partial(engine, array), wait) - bare:+6.1f} µs")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda")
    arguments = parser.parse_args()
    wait = torch.cuda.synchronize if arguments.device == "cuda" else lambda: None
    time_calls(arguments.device, wait)


if __name__ == "__main__":
    main()
