"""Weights keep the type that the file gave them, so a build needs little more memory than they take."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from harness import Array, Ferrule
from kernel_checks import normal
from onnx import TensorProto, helper

# A child's peak counts the process that forked it, so a small one does.
PEAK = (
    "import os, resource, sys; assert not os.spawnv(os.P_WAIT, sys.argv[1], sys.argv[1:]);"
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024)"
)


def layers(rng: np.random.Generator, kind: str, x: Array, count: int) -> tuple[onnx.ModelProto, list[Array]]:
    """A row of square matmuls, and their stored weights."""
    width = x.shape[1]
    nodes, tensors, stored = [], [], []
    for i in range(count):
        if kind == "float16":
            stored.append((rng.integers(0, 1 << 16, (width, width), np.uint16) & 0x83FF | 0x2000).view(np.float16))
            tensors.append(onnx.numpy_helper.from_array(stored[-1], f"w{i}"))
        else:
            stored.append(rng.integers(0, 256, (width, width // 2), np.uint8) | 0x11)  # odd, so their mean is 0
            tensors.append(
                helper.make_tensor(f"q{i}", TensorProto.INT4, [width, width], stored[-1].tobytes(), raw=True)
            )
            nodes.append(helper.make_node("DequantizeLinear", [f"q{i}", "scale"], [f"w{i}"], axis=0, block_size=128))
        nodes.append(helper.make_node("MatMul", [f"x{i}", f"w{i}"], [f"x{i + 1}"]))
    tensors.append(onnx.numpy_helper.from_array(np.full((width // 128, width), 2.0**-8, x.dtype), "scale"))
    ports = [[helper.make_tensor_value_info(f"x{i}", TensorProto.FLOAT16, x.shape)] for i in (0, count)]
    graph = helper.make_graph(nodes, "layers", ports[0], ports[1], tensors)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10), stored


def peak_bytes(ferrule: Ferrule, model: Path, *more: str) -> int:
    flags = ["--arch", "sm_90", "--precision", "fp16", "--level", "0", *more]
    command = [sys.executable, "-S", "-c", PEAK, ferrule.binary, "build", model, "-o", ferrule.new_path(), *flags]
    done = subprocess.run(command, env=ferrule.on("cpu").environment, capture_output=True, text=True, check=True)
    return int(done.stdout.split()[-1])


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "rows"), [("float16", 32), ("int4", 1)])
def test_each_byte_of_weights_takes_little_more_than_two_to_build(
    ferrule: Ferrule, rng: np.random.Generator, kind: str, rows: int
) -> None:
    x = normal(rng, rows, 2048).astype(np.float16)
    (small, few), (large, many) = (layers(rng, kind, x, count) for count in (3, 11))
    paths = ferrule.save(small), ferrule.save(large)
    for path in paths:  # NVRTC's own memory would count, so the kernels go into the cache first
        peak_bytes(ferrule, path, "--guard", "off")
    growth = peak_bytes(ferrule, paths[1]) - peak_bytes(ferrule, paths[0])
    assert growth < 2.3 * (len(many) - len(few)) * many[0].nbytes


def test_large_4_bit_weights_are_read_two_to_a_byte(ferrule: Ferrule, rng: np.random.Generator) -> None:
    x = normal(rng, 3, 512).astype(np.float16)
    model, (stored,) = layers(rng, "int4", x, 1)
    codes = np.stack([stored << 4, stored], axis=-1).view(np.int8).reshape(512, 512) >> 4
    np.testing.assert_allclose(ferrule.run(model, {"x0": x})[0], x.astype(np.float32) @ codes / 256, atol=2e-3)
