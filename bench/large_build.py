"""Measures the time and the memory that a large FP16 model takes to build, with the guard on and empty caches.

    python3 bench/large_build.py --gigabytes 1 --arch sm_90     # needs no GPU
    python3 bench/large_build.py --gigabytes 14                 # on the GPU

The model is a Llama-shaped decoder over 128 tokens, whose weights are seeded and all differ. The folder needs room for
them twice. Prints one JSON line with the figures and their targets, and exits with 1 if one is missed.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

TOKENS, VOCABULARY, HEAD = 128, 32000, 128
POOL = 1 << 24  # elements
# A model that is built on a GPU is held to these; any other, to the looser memory target alone.
GPU_SECONDS, GPU_MEMORY, MEMORY = 120, 2.3, 2.5


class Decoder:
    """The graph, and the place of each large weight in weights.bin."""

    def __init__(self, width: int) -> None:
        self.width, self.size = width, 0
        self.nodes: list[onnx.NodeProto] = []
        self.weights: list[TensorProto] = []
        self.places: list[tuple[int, int]] = []

    def add(self, op_type: str, *inputs: str | np.ndarray[Any, Any], **attributes: Any) -> str:
        name = f"{op_type.lower()}{len(self.nodes)}"
        names = [value if isinstance(value, str) else f"{name}_{index}" for index, value in enumerate(inputs)]
        for value, own in zip(inputs, names, strict=True):
            if not isinstance(value, str):
                self.weights.append(numpy_helper.from_array(value, own))
        self.nodes.append(helper.make_node(op_type, names, [name], name, **attributes))
        return name

    def weight(self, rows: int, columns: int) -> str:
        tensor = TensorProto(name=f"w{len(self.places)}", data_type=TensorProto.FLOAT16, dims=[rows, columns])
        tensor.data_location = TensorProto.EXTERNAL
        for key, value in ("location", "weights.bin"), ("offset", self.size), ("length", 2 * rows * columns):
            tensor.external_data.add(key=key, value=str(value))
        self.weights.append(tensor)
        self.places.append((self.size, rows * columns))
        self.size += 2 * rows * columns
        return tensor.name

    def norm(self, x: str) -> str:
        return self.add("RMSNormalization", x, np.ones(self.width, np.float16))

    def layer(self, x: str) -> str:
        width, hidden, heads = self.width, self.width * 11 // 4, self.width // HEAD
        normal = self.norm(x)
        q, k, v = (self.add("MatMul", normal, self.weight(width, width)) for _ in range(3))
        attended = self.add("Attention", q, k, v, q_num_heads=heads, kv_num_heads=heads, is_causal=1)
        x = self.add("Add", x, self.add("MatMul", attended, self.weight(width, width)))
        normal = self.norm(x)
        gate, up = (self.add("MatMul", normal, self.weight(width, hidden)) for _ in range(2))
        gated = self.add("Mul", self.add("Mul", gate, self.add("Sigmoid", gate)), up)
        return self.add("Add", x, self.add("MatMul", gated, self.weight(hidden, width)))


def write_weights(path: Path, decoder: Decoder) -> None:
    """Each run of elements is the same pool of normal numbers, read from another start."""
    pool = (np.random.default_rng(0).standard_normal(2 * POOL, np.float32) * 0.5 / decoder.width**0.5).astype("f2")
    runs = [(at + 2 * done, min(POOL, count - done)) for at, count in decoder.places for done in range(0, count, POOL)]
    with path.open("wb") as file, ThreadPoolExecutor() as threads:
        file.truncate(decoder.size)

        def write(index: int) -> None:
            (offset, count), start = runs[index], index * 7919 % POOL
            assert os.pwrite(file.fileno(), pool[start : start + count].data, offset) == 2 * count

        list(threads.map(write, range(len(runs))))


def write_model(folder: Path, gigabytes: float) -> int:
    """Returns the bytes of its weights."""
    decoder = Decoder(4096 if gigabytes >= 4 else 2048 if gigabytes >= 0.8 else 512)
    x = decoder.add("Gather", decoder.weight(VOCABULARY, decoder.width), "tokens")
    head = decoder.weight(decoder.width, VOCABULARY)
    while decoder.size < gigabytes * 1e9:
        x = decoder.layer(x)
    logits = decoder.add("MatMul", decoder.norm(x), head)
    inputs = [helper.make_tensor_value_info("tokens", TensorProto.INT64, [1, TOKENS])]
    outputs = [helper.make_tensor_value_info(logits, TensorProto.FLOAT16, [1, TOKENS, VOCABULARY])]
    graph = helper.make_graph(decoder.nodes, "decoder", inputs, outputs, decoder.weights)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 23)])
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    write_weights(folder / "weights.bin", decoder)
    return decoder.size


def build(command: list[str], folder: Path) -> tuple[Any, float, int]:
    """The engine's description, the seconds until it is saved, and the most resident bytes."""
    start = time.monotonic()
    with (folder / "report.json").open("w") as report:
        child = subprocess.Popen(command, stdout=report, env=os.environ | {"FERRULE_CACHE": str(folder / "cache")})
        _, status, usage = os.wait4(child.pid, 0)
    child.returncode = os.waitstatus_to_exitcode(status)
    if child.returncode:
        sys.exit(f"the build exited with {child.returncode}")
    return json.loads((folder / "report.json").read_text()), time.monotonic() - start, usage.ru_maxrss * 1024


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ferrule", default="build/ferrule")
    parser.add_argument("--gigabytes", type=float, default=1, help="of weights, at least")
    parser.add_argument("--arch", help="builds for this architecture without a GPU")
    parser.add_argument("--folder", help="in which the temporary files go")
    options, more_flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory(dir=options.folder) as temporary:
        folder, start = Path(temporary), time.monotonic()
        size = write_model(folder, options.gigabytes)
        written = time.monotonic() - start
        place = ["--arch", options.arch] if options.arch else ["--device", "cuda"]
        command = [options.ferrule, "build", f"{folder}/model.onnx", "-o", f"{folder}/model.engine", "--json", *place]
        report, seconds, peak = build([*command, "--precision", "fp16", *more_flags], folder)
    most_memory, most_seconds = (MEMORY, None) if options.arch else (GPU_MEMORY, GPU_SECONDS)
    figures = {
        "weights_gb": round(size / 1e9, 2),
        "written_s": round(written, 1),
        "build_s": round(seconds, 1),
        "target_s": most_seconds,
        "peak_over_weights": round(peak / size, 2),
        "target_peak": most_memory,
        "verdict": report["verdict"]["summary"],
    }
    print(json.dumps(figures))
    in_time = most_seconds is None or seconds <= most_seconds
    return 0 if in_time and peak <= most_memory * size and report["verdict"]["status"] == "passed" else 1


if __name__ == "__main__":
    sys.exit(main())
