"""Recurrent layers in one kernel, against ONNX Runtime."""

import numpy as np
import onnx
import pytest
from harness import Ferrule, make_model, onnxruntime_outputs
from onnx import helper

pytestmark = pytest.mark.kernels

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
FEATURES = 8


def layer(rng, op: str, hidden: int, extras: str = "", **attributes) -> tuple[onnx.ModelProto, object]:
    """A model with open numbers of steps and rows, and a function that makes its inputs."""
    directions, width = 2 if attributes.get("direction") == "bidirectional" else 1, GATES[op] * hidden

    def normal(*shape, scale=1.0):
        return (rng.standard_normal(shape) * scale).astype("f")

    def feed(steps, batch):
        made = {"x": normal(steps, batch, FEATURES), "h": normal(directions, batch, hidden, scale=0.5)}
        if op == "LSTM":
            made["c"] = normal(directions, batch, hidden)
        if "lengths" in extras:
            made["lengths"] = rng.integers(1, steps + 1, batch).astype(np.int32)
        return made

    constants = {
        "w": normal(directions, width, FEATURES, scale=0.3),
        "r": normal(directions, width, hidden, scale=0.8 * hidden**-0.5),
        "b": normal(directions, 2 * width, scale=0.2),
    }
    inputs = ["x", "w", "r", "b", "lengths" if "lengths" in extras else "", "h", *["c"] * (op == "LSTM")]
    if "peepholes" in extras:
        constants["p"] = normal(directions, 3 * hidden, scale=0.3)
        inputs.append("p")
    outputs = ["y", "last", *["cell"] * (op == "LSTM")]
    shapes = {"x": ["steps", "batch", FEATURES], "lengths": ["batch"]}
    shapes |= dict.fromkeys("hc", (directions, "batch", hidden))
    nodes = [helper.make_node(op, inputs, outputs, hidden_size=hidden, **attributes)]
    return make_model(nodes, feed(2, 2), outputs, constants, opset=14, shapes=shapes), feed


def check(gpu: Ferrule, engine, model: onnx.ModelProto, feed, limit: float = 4e-3) -> None:
    for got, wanted in zip(gpu.run(engine, feed), onnxruntime_outputs(model, feed), strict=True):
        np.testing.assert_allclose(got, wanted, atol=limit * max(np.abs(wanted).max(), 1))


def configurations(gpu: Ferrule, engine) -> list[str]:
    kernels = gpu.report("inspect", engine)["kernels"]
    return [kernel["configuration"] for kernel in kernels if kernel["tactic"] == "recurrent"]


BOTH = {"direction": "bidirectional"}
SLOW = pytest.mark.slow


@pytest.mark.parametrize(
    ("op", "hidden", "precision", "extras", "attributes"),
    [
        ("LSTM", 21, "fp16", "lengths peepholes", BOTH | {"clip": 2.0}),
        ("GRU", 136, "fp16", "", {}),
        pytest.param("GRU", 40, "tf32", "lengths", BOTH | {"linear_before_reset": 1}, marks=SLOW),
        pytest.param("LSTM", 200, "tf32", "", {"direction": "reverse", "input_forget": 1}, marks=SLOW),
        pytest.param("RNN", 150, "bf16", "", BOTH | {"activations": ["Relu", "Relu"]}, marks=SLOW),
    ],
)
def test_a_layer_is_one_kernel(gpu: Ferrule, rng, op, hidden, precision, extras, attributes) -> None:
    model, feed = layer(rng, op, hidden, extras, **attributes)
    shapes = ("--min-shape", "x=1x1x8", "--opt-shape", "x=5x3x8", "--max-shape", "x=64x64x8")
    engine = gpu.build(model, "--precision", precision, "--guard", "off", *shapes)
    assert len(configurations(gpu, engine)) == 1
    for steps, batch in (1, 1), (6, 19):
        check(gpu, engine, model, feed(steps, batch), 4e-2 if precision == "bf16" else 4e-3)


@SLOW
def test_a_card_with_too_few_multiprocessors_runs_the_loop(ferrule: Ferrule, rng) -> None:
    """Blocks that wait for one another must all be on the card, which a partition of it may not allow."""
    gpu = ferrule.on("standin")
    model, feed = layer(rng, "GRU", 136)
    engine = gpu.build(model, "--precision", "fp16", "--guard", "off", "--opt-shape", "x=3x2x8")
    assert not configurations(gpu, engine)[0].startswith("f16, 1 blocks")
    gpu.environment["STANDIN_PROCESSORS"] = "1"
    check(gpu, engine, model, feed(3, 2))
