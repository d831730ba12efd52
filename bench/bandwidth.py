"""Time generic kernels on 512 MB tensors, as a share of the card's copy bandwidth.

    python3 bench/bandwidth.py [--ferrule BINARY] [CASE ...]

The copy is PyTorch's, device to device. Prints one JSON line per case. The target is a share of 0.8 for each.
"""

import argparse
import json
import statistics
import subprocess
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.helper import make_node as node

TENSOR_BYTES = 512 << 20


@dataclass
class Case:
    nodes: list[onnx.NodeProto]
    shape: list[int]
    tensors_moved: int
    constants: dict[str, Any] = field(default_factory=dict)
    dtype: type = np.float32


def per_column(count: int, dtype: type = np.float32) -> Any:
    return np.linspace(0.5, 1.5, count).astype(dtype)


CASES = {
    "map": Case(
        [node("Mul", ["x", "scale"], ["a"]), node("Tanh", ["a"], ["b"]), node("Add", ["b", "x"], ["y"])],
        [32768, 4096],
        2,
        {"scale": per_column(4096)},
    ),
    "transpose": Case([node("Transpose", ["x"], ["y"])], [8192, 16384], 2),
    "to_nhwc": Case([node("Transpose", ["x"], ["y"], perm=[0, 2, 3, 1])], [64, 256, 128, 128], 2, dtype=np.float16),
    "row_sum": Case([node("ReduceSum", ["x", "axes"], ["y"])], [32768, 4096], 1, {"axes": np.array([1])}),
    "column_sum": Case([node("ReduceSum", ["x", "axes"], ["y"])], [32768, 4096], 1, {"axes": np.array([0])}),
    "total": Case([node("ReduceSum", ["x"], ["y"])], [32768, 4096], 1),
    "softmax": Case([node("Softmax", ["x"], ["y"])], [131072, 1024], 2),
    "layer_norm": Case(
        [node("LayerNormalization", ["x", "scale", "scale"], ["y"])],
        [262144, 1024],
        2,
        {"scale": per_column(1024, np.float16)},
        np.float16,
    ),
}


def copy_milliseconds() -> float:
    import torch

    source = torch.zeros(TENSOR_BYTES, dtype=torch.uint8, device="cuda")
    target = torch.empty_like(source)
    events = [torch.cuda.Event(enable_timing=True) for _ in range(51)]
    for event in events:
        target.copy_(source)
        event.record()
    torch.cuda.synchronize()
    return float(statistics.median(events[i].elapsed_time(events[i + 1]) for i in range(50)))


def milliseconds(ferrule: str, case: Case, path: Path) -> float:
    x = helper.make_tensor_value_info("x", helper.np_dtype_to_tensor_dtype(np.dtype(case.dtype)), case.shape)
    constants = [numpy_helper.from_array(value, name) for name, value in case.constants.items()]
    graph = helper.make_graph(case.nodes, "bandwidth", [x], [helper.make_empty_tensor_value_info("y")], constants)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)
    onnx.save(onnx.shape_inference.infer_shapes(model), path)
    precision = "fp16" if case.dtype is np.float16 else "fp32"
    command = [ferrule, "bench", str(path), "--json", "--device", "cuda", "--guard", "off", "--precision", precision]
    return float(json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)["median_ms"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ferrule", default="build/ferrule")
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.cases if name not in CASES]:
        parser.error(f"no such case: {', '.join(unknown)}")
    copy_rate = 2 * TENSOR_BYTES / copy_milliseconds() / 1e6
    print(json.dumps({"case": "copy", "gb_per_s": round(copy_rate)}), flush=True)
    with tempfile.TemporaryDirectory() as folder:
        for name in arguments.cases or CASES:
            time = milliseconds(arguments.ferrule, CASES[name], Path(folder) / "model.onnx")
            rate = CASES[name].tensors_moved * TENSOR_BYTES / time / 1e6
            result = {"case": name, "median_ms": time, "gb_per_s": round(rate), "share": round(rate / copy_rate, 3)}
            print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main()
