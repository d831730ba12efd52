"""The reference and calibration on the GPU. Engines of generic kernels, which share no code with them, must agree."""

from pathlib import Path

import numpy as np
import pytest
from harness import Ferrule, make_model
from kernel_checks import normal
from onnx import TensorProto, helper
from quantised_models import pictures, residual_network, save_samples

Random = np.random.Generator
ON_GPU, ON_CPU = {"FERRULE_REFERENCE": "gpu"}, {"FERRULE_REFERENCE": "cpu"}
node = helper.make_node
pytestmark = pytest.mark.kernels


def test_each_kind_of_node_agrees_with_the_engine(gpu: Ferrule, rng: Random) -> None:
    """Most kinds come twice, since the host computes the first of a kind too."""
    branch = helper.make_graph([node("Erf", ["soft"], ["e"])], "b", [], [helper.make_empty_tensor_value_info("e")])
    nodes = [
        node("Conv", ["x", "dense"], ["c1"], pads=[1, 2, 0, 1], strides=[2, 1]),
        node("Conv", ["x", "grouped"], ["c2"], group=2, dilations=[2, 1]),
        node("Conv", ["x", "depthwise"], ["c3"], group=6, pads=[1, 1, 1, 1]),
        node("ConvTranspose", ["x", "up"], ["c4"], strides=[2, 3], pads=[1, 0, 0, 1]),
        node("ConvTranspose", ["x", "few_up"], ["c5"], strides=[2, 2], group=3),
        node("Reshape", ["x", "cube"], ["volume"]),
        node("Conv", ["volume", "deep"], ["c6"], pads=[1] * 6),
        node("MaxPool", ["x"], ["p1"], kernel_shape=[3, 2], strides=[2, 2], pads=[1, 0, 1, 0]),
        node("AveragePool", ["x"], ["p2"], kernel_shape=[2, 3], pads=[0, 1, 0, 1]),
        node("Transpose", ["x"], ["t"], perm=[0, 1, 3, 2]),
        node("MatMul", ["t", "x"], ["m1"]),
        node("Cast", ["half"], ["wide"], to=TensorProto.FLOAT),
        node("Gemm", ["rows", "wide"], ["m2"], transB=1),
        node("Softmax", ["m1"], ["soft"], axis=2),
        node("ReduceSum", ["x", "axes"], ["r1"]),
        node("ReduceMin", ["rows"], ["r2"]),
        node("Pad", ["x", "margins"], ["padded"]),
        node("Concat", ["x", "c3"], ["joined"], axis=2),
        node("Gather", ["joined", "picks"], ["picked"], axis=3),
        node("Less", ["x", "c3"], ["less"]),
        node("Where", ["less", "x", "c3"], ["least"]),
        node("Attention", ["x", "keys", "keys", "mask"], ["attended"], is_causal=1),
        node("QuantizeLinear", ["x", "scale", "zero"], ["codes"]),
        node("DequantizeLinear", ["codes", "scale", "zero"], ["decoded"]),
        node("CumSum", ["least", "one"], ["sums"]),
        node("Mul", ["sums", "sums"], ["squares"]),
        node("Less", ["r2", "scale"], ["negative"]),
        node("Squeeze", ["negative"], ["condition"]),
        node("If", ["condition"], ["chosen"], then_branch=branch, else_branch=branch),
    ]
    constants = {
        "dense": normal(rng, 70, 6, 3, 3),
        "grouped": normal(rng, 16, 3, 2, 3),
        "depthwise": normal(rng, 6, 1, 3, 3),
        "up": normal(rng, 6, 9, 3, 3),
        "few_up": normal(rng, 6, 2, 2, 3),
        "cube": np.array([2, 2, 3, 7, 9]),
        "deep": normal(rng, 8, 2, 3, 3, 3),
        "half": normal(rng, 67, 150).astype(np.float16),
        "axes": np.array([0, 2]),
        "margins": np.array([0, 0, 2, -1, 0, 1, -3, 1]),
        "picks": np.array([8, -1, 0, 3]),
        "mask": normal(rng, 7, 11),
        "scale": np.float32(0.02),
        "zero": np.uint8(100),
        "one": np.array(1),
    }
    feed = {"x": normal(rng, 2, 6, 7, 9), "rows": normal(rng, 66, 150), "keys": normal(rng, 2, 3, 11, 9)}
    read = {name for each in nodes for name in each.input}
    outputs = [each.output[0] for each in nodes if each.output[0] not in read]
    path = gpu.save(make_model(nodes, feed, outputs, constants, opset=23))
    np.savez(gpu.folder / "feed.npz", **feed)
    flags = ["--precision", "fp32", "--tier", "generic", "--input", "feed.npz", "-v"]
    log = gpu("build", path, "-o", "e", *gpu.build_flags, *flags, env=ON_GPU).stderr
    assert "reference runs on the GPU" in log and "on the CPU instead" not in log
    assert "guard: agrees with the model on the samples" in log and "in output" not in log


def test_calibration_gives_the_same_scales_as_on_the_cpu(gpu: Ferrule, rng: Random, tmp_path: Path) -> None:
    """The GPU takes the rows in packs, of which the last is not full."""
    path, samples = gpu.save(residual_network(rng, 2)), save_samples(tmp_path / "s", pictures(rng, 13))
    scales = []
    for name, env in (("gpu", ON_GPU), ("cpu", ON_CPU)):
        flags = ["--precision", "int8", "--samples", samples, "--calibration", "min-max", "--calibration-cache", name]
        log = gpu(
            "build", path, "-o", "e", *gpu.build_flags, "--guard", "off", "--tier", "generic", "-v", *flags, env=env
        ).stderr
        assert ("reference runs on the GPU" in log) == (name == "gpu") and "on the CPU instead" not in log
        lines = [line.split(": ") for line in (tmp_path / name).read_text().splitlines()[1:]]
        scales.append({tensor: np.uint32(int(bits, 16)).view(np.float32) for tensor, bits in lines})
    assert scales[0] == pytest.approx(scales[1], rel=1e-4)
