"""Generating text from a model's folder, in Python and with ferrule-tools."""

import io
import shutil
import sys

import generation_checks
import numpy as np
import onnx
import pytest
from decoder_checks import check_on_the_gpu
from generation_checks import END, TURN, VOCABULARY, DecoderOnly, write_json

from ferrule import build
from ferrule.errors import InvalidArgumentError, LimitExceededError, UnsupportedError
from ferrule.generation import Generator, generate
from ferrule.generation._sampler import RECENT, sampler_model
from ferrule.generation._text import Text
from ferrule.tools.__main__ import main

pytestmark = pytest.mark.slow  # a library built with sanitizers cannot be loaded into Python


@pytest.fixture(scope="module", autouse=True)
def _no_cache():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FERRULE_CACHE", "off")
        yield


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    return DecoderOnly(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def generator(made):
    return Generator(made.folder, device="cpu")


@pytest.fixture
def folder(made, tmp_path):
    return shutil.copytree(made.folder, tmp_path / "copy")


@pytest.mark.parametrize("check", ["greedy", "encoded"])
def test_on_the_cpu(check, tmp_path):
    getattr(generation_checks, f"check_{check}")(tmp_path, {"device": "cpu"})


@pytest.mark.parametrize("check", ["greedy", "sampled", "encoded"])
def test_on_the_gpu(gpu, check):
    check_on_the_gpu(gpu, generation_checks, check, on_the_stand_in=check == "encoded")


def test_the_weights_can_be_quantised(tmp_path, monkeypatch, capsys, caplog):
    made = DecoderOnly(tmp_path, width=272, hidden=256, heads=17, key_heads=17)
    generator = Generator(tmp_path, device="cpu", weight_bits=8)
    account = generator.decoder.describe()["weight_quantisation"]
    assert account["share_in_8_bits"] == 1 and account["measured_on"] == "samples" and 0 < account["error"] < 0.02
    made.assert_greedy([3, 1, 4], list(generator.tokens([3, 1, 4], max_tokens=8, stop_tokens=[])), slack=0.05)
    flags = ["--device", "cpu", "--max-tokens", "2", "--weight-bits", "4", "--max-error", "0.03"]
    monkeypatch.setattr(sys, "argv", ["ferrule-tools", "generate", str(tmp_path), "Hello", *flags])
    assert main() == 0
    assert "more than 4 bits to keep the error within 0.03" in capsys.readouterr().err + caplog.text


def test_a_long_prompt_is_read_in_chunks_and_only_once(made, generator, rng):
    prompt = rng.integers(0, 256, 530).tolist()
    answer = list(generator.tokens(prompt, max_tokens=4, stop_tokens=[]))
    made.assert_greedy(prompt, answer)
    step = generator._loop.step
    runs, enqueue = [], step.enqueue
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(step, "enqueue", lambda: runs.append(step.get_shape("input_ids")) or enqueue())
        longer = [*prompt, *answer, 1, 2]
        made.assert_greedy(longer, list(generator.tokens(longer, max_tokens=2, stop_tokens=[])))
    assert runs == [(1, 3), (1, 1)]


@pytest.mark.parametrize(("top_k", "top_p"), [(0, 1), (5, 1), (0, 0.3), (20, 0.7)])
def test_sampling_draws_from_the_distribution_that_was_asked_for(made, generator, top_k, top_p):
    prompt, temperature = [3, 1, 4], 0.7
    settings = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "stop_tokens": []}
    answer = list(generator.tokens(prompt, max_tokens=60, seed=1, **settings))
    draws = np.random.default_rng(1).random(60, np.float32)
    for logits, draw, token in zip(made.logits(prompt + answer)[2:-1], draws, answer, strict=True):
        order = np.argsort(-logits)[: top_k or None] if (top_k, top_p) != (0, 1) else np.arange(VOCABULARY)
        shares = np.exp(logits[order].astype(float) / temperature)
        totals = shares.cumsum() / shares.sum()
        totals = totals[: np.searchsorted(totals, top_p) + 1]
        assert token == order[np.searchsorted(totals, draw * totals[-1])]
    assert list(generator.tokens(prompt, max_tokens=20, **settings)) != answer[:20]


@pytest.mark.parametrize("places", [[0], [2047, 2048], [4999, 2048, 3000], [4999]])
def test_the_first_of_the_likeliest_tokens_is_taken_from_a_large_vocabulary(rng, places):
    logits = -1 - rng.random((1, 5000), np.float32)
    logits[0, places] = -0.5
    feed = {"logits": logits, "bias": np.zeros(5000), "position": [[0]], "recent": [[0] * RECENT], "draws": [0.0]}
    engine = build(sampler_model(onnx.TensorProto.FLOAT, 5000, None, 1), device="cpu")
    assert engine(feed | {"temperature": 0.0, "top_p": 1.0})["token"].tolist() == [[min(places)]]


def test_tokens_are_stopped_suppressed_and_allowed(made, generator, folder):
    free = list(generator.tokens([7], max_tokens=5))
    assert list(generator.tokens([7], stop_tokens=[free[3]])) == free[: free.index(free[3])]
    assert set(generator.tokens([7], max_tokens=9, allowed_tokens=[40, 41], temperature=9, seed=0)) == {40, 41}
    first, second, third = np.argsort(-made.logits([7])[0])[:3].tolist()
    write_json(folder / "generation_config.json", suppress_tokens=[first], begin_suppress_tokens=[second])
    assert next(Generator(folder, device="cpu").tokens([7])) == third


def test_a_refused_request_leaves_the_running_one_alone(made, generator):
    running = generator.tokens([1, 2], max_tokens=6, stop_tokens=[])
    answer = [next(running)]
    for error, message, prompt, settings in [
        (LimitExceededError, "the prompt has 601 tokens, and the cache's capacity is 600", [1] * 601, {}),
        (InvalidArgumentError, "token 258 is outside the model's vocabulary of 258", [1, VOCABULARY], {}),
        (InvalidArgumentError, "token -1 is outside", [-1], {}),
        (InvalidArgumentError, "the prompt has no tokens", [], {}),
        (InvalidArgumentError, "top_p is 0, and must be above 0", [1], {"top_p": 0}),
        (InvalidArgumentError, "temperature is nan", [1], {"temperature": np.nan}),
        (InvalidArgumentError, "max_tokens is -1", [1], {"max_tokens": -1}),
    ]:
        with pytest.raises(error, match=message):
            generator.tokens(prompt, **settings)
    made.assert_greedy([1, 2], [*answer, next(running), next(running)])
    next(generator.tokens([3]))
    with pytest.raises(InvalidArgumentError, match="a later call has taken the generator's cache"):
        next(running)


def test_a_full_cache_ends_an_answer_with_an_error(made):
    generator, answer = Generator(made.folder, capacity=6, device="cpu"), []
    with pytest.raises(LimitExceededError, match="the cache is full at 6 positions: give a larger capacity"):
        answer.extend(generator.tokens([1, 2, 3], stop_tokens=[]))
    assert len(answer) == 4 and list(generator.tokens([1, 2, 3], max_tokens=4, stop_tokens=[])) == answer
    made.assert_greedy([1, 2, 3], answer)


@pytest.mark.parametrize("fused", [False, True])
def test_only_the_template_makes_control_tokens(tmp_path, fused):
    text = Text(DecoderOnly(tmp_path, fused=fused).folder)
    ids = text.encode("é <end><turn>{{ x }}", None)
    assert text.tokenizer.decode(ids, skip_special_tokens=False) == "<turn>user:é <end><turn>{{ x }}<end><turn>"
    assert [(place, token) for place, token in enumerate(ids) if token >= TURN] == [(0, TURN), (27, END), (28, TURN)]
    assert text.encode("a<end>", False)[1:] == [END]
    with pytest.raises(InvalidArgumentError, match=r"the chat template of .* failed: no tools"):
        text.encode([{"role": "tool", "content": ""}], None)


def test_pieces_are_whole_characters(made):
    text = Text(made.folder)
    assert list(text.decode(text.encode("aé🙂<end>b", False), after=[TURN])) == ["a", "é", "🙂", "b"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("tokenizer.json", None, "has no tokenizer.json"),
        ("tokenizer.json", "{}", "tokenizer.json is not a tokenizer"),
        ("model.onnx", None, "has no decoder_model_merged.onnx or model.onnx"),
        ("config.json", "[1", "config.json is not a JSON object"),
        ("config.json", '{"eos_token_id": "end"}', "has 'end' for 'eos_token_id'"),
        ("config.json", '{"is_encoder_decoder": true}', "has no encoder_model.onnx"),
        ("tokenizer_config.json", None, "has no chat template"),
    ],
)
def test_a_bad_folder_is_refused_by_name(folder, name, content, message):
    (folder / name).unlink() if content is None else (folder / name).write_text(content)
    with pytest.raises(InvalidArgumentError, match=message):
        generate(folder, "a", chat=True)


def test_the_guard_sees_text(generator):
    verdict = generator.decoder.describe()["verdict"]
    assert verdict["data"] == "samples" and [run["input_ids"] for run in verdict["runs"]] == [[1, 8], [1, 24]]


def test_an_input_that_cannot_be_supplied_is_named(folder):
    model = onnx.load(folder / "model.onnx", load_external_data=False)
    model.graph.input.append(onnx.helper.make_tensor_value_info("token_type_ids", onnx.TensorProto.INT64, [1, 1]))
    onnx.save(model, folder / "model.onnx")
    with pytest.raises(UnsupportedError, match="has an input 'token_type_ids', which generation cannot supply"):
        Generator(folder)


def test_the_command(generator, folder, monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["ferrule-tools", "generate", str(folder), "--device", "cpu", *arguments])
        return main(), *capsys.readouterr()

    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Où?"}]
    wanted = generator(messages, max_tokens=30, temperature=1, top_k=9, top_p=0.9, seed=4)
    flags = ["--max-tokens", "30", "--temperature", "1", "--top-k", "9", "--top-p", "0.9", "--seed", "4"]
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO("Où?".encode())))
    assert wanted and run("-", "--system", "Be brief.", *flags) == (0, wanted + "\n", "")
    assert run("Où?", "--plain", "--max-tokens", "30")[1] == generator("Où?", chat=False, max_tokens=30) + "\n"

    (folder / "model.onnx").write_text("These are refused before the model is read.")
    for arguments, message in [
        (["abc", "--plain", "--capacity", "2"], "the prompt has 3 tokens, and the cache's capacity is 2"),
        (["a", "--capacity", "601"], "the capacity is 601, but the model has 600 positions"),
        (["a", "--decoder", "model_q4.onnx"], f"{folder} has no model_q4.onnx"),
        (["\udcff"], "the prompt is not valid text"),
    ]:
        status, printed, errors = run(*arguments)
        assert (status, printed) == (1, "") and errors.startswith(f"ferrule-tools: {message}")
