"""State that stays in place, and merged decoders."""

import numpy as np
import pytest
import state_checks
from decoder_checks import check_on_the_gpu, decoder_model, merged_decoder, step_feed
from harness import make_model, onnxruntime_outputs
from onnx import helper
from seeded_decoders import Decoder

from ferrule import build, load
from ferrule.errors import InvalidArgumentError

pytestmark = pytest.mark.slow  # a library built with sanitizers cannot be loaded into Python


@pytest.mark.parametrize("check", ["plain", "fused", "merged", "recurrent"])
def test_on_the_cpu(check):
    getattr(state_checks, f"check_{check}")({"device": "cpu", "strict": True})


@pytest.mark.parametrize("check", ["steps", "capture", "plain", "fused", "merged", "recurrent"])
def test_on_the_gpu(gpu, check):
    check_on_the_gpu(gpu, state_checks, check, on_the_stand_in=check == "steps")


def test_a_merged_decoder_writes_its_outputs_once_and_takes_its_flag_from_the_host(gpu, rng):
    flags = "--arch", "sm_90", "--precision", "fp16", "--guard", "off", "--level", "0", "--max-shape", "x=1x1x32"
    kernels = gpu.report("inspect", gpu.save(merged_decoder(rng)), *flags)["kernels"]
    operands = [text for kernel in kernels for text in kernel["inputs"]]
    assert operands and not [text for text in operands if "extent" in text or "bool" in text]


@pytest.mark.parametrize("state", [[], ["--state", "auto"]])
def test_a_merged_decoders_activations_do_not_grow_with_its_layers(gpu, state):
    flags = "--arch", "sm_90", "--precision", "fp16", "--guard", "off", "--level", "0", *state
    models = [merged_decoder(np.random.default_rng(0), layers) for layers in (2, 5)]
    few, many = (gpu.report("inspect", gpu.save(model), *flags)["max_activation_bytes"] for model in models)
    assert many <= few


def test_a_merged_decoder_without_state(ferrule, rng):
    model = merged_decoder(rng)
    engine = ferrule.build(model, "--precision", "fp16")
    for flag in False, True:
        feed = {
            "x": rng.standard_normal((1, 1, 32), np.float32),
            "encoded": rng.standard_normal((1, 3, 32), np.float32),
        }
        feed |= {value.name: rng.standard_normal((1, 2, 3, 16), np.float32) for value in model.graph.input[2:-1]}
        feed["has_past"] = np.array([flag])
        for actual, expected in zip(ferrule.run(engine, feed), onnxruntime_outputs(model, feed), strict=True):
            np.testing.assert_allclose(actual, expected, atol=1e-2, strict=True)


def test_a_sliding_window_cache_keeps_every_row(ferrule, tmp_path, rng):
    decoder = Decoder(fused=True)
    model = decoder_model(decoder, tmp_path)
    first = next(node for node in model.graph.node if node.op_type == "GroupQueryAttention")
    first.attribute.extend(
        helper.make_attribute(*pair) for pair in [("local_window_size", 4), ("sliding_window_cache", 1)]
    )
    for value in model.graph.input[2:4]:
        value.type.tensor_type.shape.dim[2].dim_param = "past_sliding_length"
    assert "sliding_window_cache needs the option state=auto" in ferrule.refusal(model)

    state = load(build(model, state="auto", device="cpu", strict=True).serialize()).create_state(1, 16)
    past = {
        f"past_key_values.{name}": np.zeros((1, 2, 4 * (name[0] == "0"), 32), np.float32) for name in decoder.caches
    }
    for total in range(3, 10):
        ids = rng.integers(0, decoder.vocabulary, (1, 3 if total == 3 else 1))
        feed = {"input_ids": ids, "attention_mask": np.ones((1, total), np.int64), **past}
        logits, *present = onnxruntime_outputs(model, feed)
        past = dict(zip(past, present, strict=True))
        state_checks.assert_close(state(ids, np.ones_like(ids))[0], logits, {})
    assert past["past_key_values.0.key"].shape[2] == 4


@pytest.mark.parametrize("kind", ["plain", "fused", "merged"])
def test_a_sample_may_have_an_empty_past_or_leave_the_state_out(kind, tmp_path, rng):
    if kind == "merged":
        model = merged_decoder(rng)
        samples = [{name: rng.standard_normal((1, n, 32), np.float32) for name, n in [("x", 2), ("encoded", 5)]}]
    else:
        decoder = Decoder(layers=1, fused=kind == "fused")
        model, whole = decoder_model(decoder, tmp_path), step_feed(rng, decoder, 2, 5, 0)
        samples = [{name: array for name, array in whole.items() if "past" not in name}, whole]
    verdict = build(model, state="auto", device="cpu", strict=True, samples=samples).describe()["verdict"]
    assert (verdict["status"], verdict["data"]) == ("passed", "samples") and len(verdict["runs"]) >= len(samples)


def test_an_engine_with_state_is_verified_and_timed(tmp_path):
    model = decoder_model(Decoder(layers=1, fused=True), tmp_path)
    engine = build(model, state="auto", device="cpu")
    assert engine.verify(model)["status"] == "passed"
    assert engine.create_context().time(iterations=2, warm_up_ms=0)["median_ms"] > 0
    with pytest.raises(InvalidArgumentError, match="a capacity of 0 was asked for"):
        engine.create_state()
    with pytest.raises(InvalidArgumentError, match="the engine has no state"):
        build(model, device="cpu", guard="off").create_state(1, 8)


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
