"""State that stays in place, and merged decoders."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import state_checks
from decoder_checks import decoder_model, merged_decoder
from harness import make_model, onnxruntime_outputs
from onnx import helper
from seeded_decoders import Decoder

import ferrule
from ferrule.errors import InvalidArgumentError


@pytest.mark.parametrize("check", ["plain", "fused", "merged", "recurrent"])
def test_on_the_cpu(check):
    getattr(state_checks, f"check_{check}")({"device": "cpu", "strict": True})


@pytest.mark.slow
@pytest.mark.parametrize("checks", ["plain", "merged capture", "recurrent"])
def test_on_the_gpu(gpu, checks):
    environment = gpu.environment | {"PYTHONPATH": os.pathsep.join(sys.path), "STANDIN_STRICT": "0"}
    command = [sys.executable, Path(state_checks.__file__), *checks.split()]
    done = subprocess.run(command, capture_output=True, text=True, env=environment, check=False)
    assert (done.returncode, done.stdout) == (0, "ok\n"), done.stderr


@pytest.mark.slow
def test_a_merged_decoder_writes_its_outputs_once_and_takes_its_flag_from_the_host(gpu, rng):
    model = merged_decoder(rng)
    engine = gpu.build(model, "--precision", "fp16", "--guard", "off")
    for flag in False, True:
        feed = {
            "x": rng.standard_normal((1, 1, 32), np.float32),
            "encoded": rng.standard_normal((1, 3, 32), np.float32),
        }
        feed |= {value.name: rng.standard_normal((1, 2, 3, 16), np.float32) for value in model.graph.input[2:-1]}
        feed["has_past"] = np.array([flag])
        for actual, expected in zip(gpu.run(engine, feed), onnxruntime_outputs(model, feed), strict=True):
            np.testing.assert_allclose(actual, expected, atol=1e-2, strict=True)
    operands = [text for kernel in gpu.report("inspect", engine)["kernels"] for text in kernel["inputs"]]
    assert not [text for text in operands if "extent" in text or "bool" in text]


def test_an_engine_with_state_is_verified_and_timed(tmp_path):
    model = decoder_model(Decoder(layers=1, fused=True), tmp_path)
    engine = ferrule.build(model, state="auto", device="cpu")
    assert engine.verify(model)["status"] == "passed"
    assert engine.create_context().time(iterations=2, warm_up_ms=0)["median_ms"] > 0
    with pytest.raises(InvalidArgumentError, match="a capacity of 0 was asked for"):
        engine.create_state()
    with pytest.raises(InvalidArgumentError, match="the engine has no state"):
        ferrule.build(model, device="cpu", guard="off").create_state(1, 8)


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ("auto", "declare the state's pairs as INPUT=OUTPUT"),
        ("x=z", "the state names output 'z', which the model lacks"),
        ("x=y", "output 'y' cannot stay in place as the next value of input 'x': its shape is"),
    ],
)
def test_pairs_that_make_no_state_are_refused(ferrule, state, message):
    model = make_model([helper.make_node("Transpose", ["x"], ["y"])], {"x": np.zeros((2, 3), np.float32)}, ["y"])
    assert message in ferrule.refusal(model, "--state", state)
