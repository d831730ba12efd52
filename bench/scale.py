"""Measures how a build for the CPU grows with a model's nodes and with its weights.

    python3 bench/scale.py [--ferrule build/ferrule] [--gigabytes 3]

It needs GNU time, and no GPU. Prints one JSON line per case, with its target, and exits with 1 if one is missed.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

NARROW, WIDE = 16, 4096


def save(path: Path, nodes: list[onnx.NodeProto], weights: list[TensorProto], width: int) -> Path:
    """The model takes "v0", and gives its last node's result."""
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [1, width]) for name in ("v0", nodes[-1].output[0]))
    graph = helper.make_graph(nodes, "scale", [x], [y], weights)
    path.write_bytes(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)]).SerializeToString())
    return path


def deep_model(folder: Path, node_count: int) -> Path:
    """Residual layers of four nodes, each with its own weights."""
    rng = np.random.default_rng(0)
    nodes, weights = [], []
    for i in range(node_count // 4):
        weights.append(numpy_helper.from_array(rng.normal(0, 0.01, (NARROW, NARROW)).astype(np.float32), f"w{i}"))
        nodes += [
            helper.make_node("MatMul", [f"v{i}", f"w{i}"], [f"p{i}"]),
            helper.make_node("Relu", [f"p{i}"], [f"r{i}"]),
            helper.make_node("Add", [f"r{i}", f"v{i}"], [f"s{i}"]),
            helper.make_node("Tanh", [f"s{i}"], [f"v{i + 1}"]),
        ]
    return save(folder / "deep.onnx", nodes, weights, NARROW)


def heavy_model(folder: Path, gigabytes: float) -> Path:
    """Wide products, whose weights all differ, in weights.bin."""
    matrix = np.random.default_rng(0).standard_normal((WIDE, WIDE), np.float32) / np.float32(WIDE**0.5)
    nodes, weights = [], []
    with (folder / "weights.bin").open("wb") as file:
        for i in range(int(np.ceil(gigabytes * 1e9 / matrix.nbytes))):
            weight = TensorProto(name=f"w{i}", data_type=TensorProto.FLOAT, dims=matrix.shape)
            weight.data_location = TensorProto.EXTERNAL
            for key, value in ("location", "weights.bin"), ("offset", file.tell()), ("length", matrix.nbytes):
                weight.external_data.add(key=key, value=str(value))
            np.roll(matrix, i, axis=0).tofile(file)
            weights.append(weight)
            nodes.append(helper.make_node("MatMul", [f"v{i}", f"w{i}"], [f"v{i + 1}"]))
    return save(folder / "heavy.onnx", nodes, weights, WIDE)


def build(ferrule: Path, model: Path) -> tuple[float, int]:
    """The processor's seconds, which other work on the machine does not change, and the most resident bytes."""
    usage = model.with_suffix(".usage")
    command = [ferrule, "build", model, "-o", model.with_suffix(".engine"), "--device", "cpu", "--quiet"]
    # A child's peak starts at its parent's, so a small parent has to measure it.
    measure = ["time", "--format", "%U %S %M", "--output", usage]
    subprocess.run([*map(str, measure), *map(str, command)], env=os.environ | {"FERRULE_CACHE": "off"}, check=True)
    user, system, kibibytes = usage.read_text().split()
    return float(user) + float(system), int(kibibytes) * 1024


def report(case: str, measured: float, base: float, target: float) -> bool:
    ratio = measured / base
    figures = {"measured": round(measured, 2), "base": round(base, 2), "ratio": round(ratio, 2), "target": target}
    print(json.dumps({"case": case, **figures}), flush=True)
    return ratio <= target


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ferrule", type=Path, default=Path("build/ferrule"))
    parser.add_argument("--gigabytes", type=float, default=3, help="of external weights")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        small, large = (build(options.ferrule, deep_model(folder, nodes)) for nodes in (10_000, 100_000))
        met = report("seconds for 100,000 nodes, and for 10,000", large[0], small[0], 15)
        met &= report("bytes for 100,000 nodes, and for 10,000", large[1], small[1], 15)
        peak = build(options.ferrule, heavy_model(folder, options.gigabytes))[1]
        met &= report("bytes for a build, and of its weights", peak, (folder / "weights.bin").stat().st_size, 2.5)
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
