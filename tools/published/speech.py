"""Voices, and models that listen. The sound that those hear is Piper's."""

import json
from functools import cache
from pathlib import Path

import numpy as np
import onnx

from .case import Array, Case, Feed, cut, from_hub, from_wheel, made_once, reference

SENTENCES = [
    "ðə fˈɛɹi lˈiːvz æt nˈuːn.",
    "ɐ kˈoʊld wˈɪnd kˈeɪm dˈaʊn ðə vˈæli, ænd ðə ʃˈɛpɚdz bɹˈɔːt ðɛɹ flˈɑːks hˈoʊm bᵻfˌoːɹ dˈɑːɹk.",
]
PIPER, PIPER_RATE = ("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"), 22050
KOKORO = "onnx-community/Kokoro-82M-v1.0-ONNX"

# ---- Piper ----


def piper_feed(phonemes: str) -> Feed:
    """With both noise scales at 0, so that the sound is always the same."""
    ids = json.loads(from_hub(PIPER[0], PIPER[1] + ".json").read_text("utf-8"))["phoneme_id_map"]
    tokens = [token for symbol in "^" + phonemes for token in ids[symbol] + ids["_"]] + ids["$"]
    return {"input": np.array([tokens]), "input_lengths": np.array([len(tokens)]), "scales": np.array([0, 1, 0], "f")}


def piper(_: Path) -> Case:
    return Case(from_hub(*PIPER), [piper_feed(sentence) for sentence in SENTENCES])


@cache
def sounds(rate: int) -> list[Array]:
    from scipy.signal import resample_poly

    spoken = reference(from_hub(*PIPER), [piper_feed(sentence) for sentence in SENTENCES])
    return [resample_poly(outputs[0].ravel(), rate, PIPER_RATE).astype("f") for outputs in spoken]


# ---- Kokoro ----


def kokoro_feeds() -> tuple[list[Feed], list[str]]:
    from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError

    vocabulary = json.loads(from_hub(KOKORO, "tokenizer.json").read_text("utf-8"))["model"]["vocab"]
    try:
        styles, notes = np.fromfile(from_hub(KOKORO, "voices/af_heart.bin"), "f").reshape(-1, 1, 256), []
    except (HfHubHTTPError, LocalEntryNotFoundError):
        styles, notes = np.random.default_rng(0).normal(0, 0.1, (510, 1, 256)).astype("f"), ["seeded voice"]
    texts = [[vocabulary[symbol] for symbol in sentence] for sentence in SENTENCES]
    feeds = [{"input_ids": np.array([[0, *t, 0]]), "style": styles[len(t)], "speed": np.ones(1, "f")} for t in texts]
    return feeds, notes


def length_error(got: list[Array], wanted: list[Array]) -> float:
    return abs(got[0].size / wanted[0].size - 1) if np.isfinite(got[0]).all() else np.inf


# Kokoro's vocoder reads the phase of a spectrum that is nearly 0 in most bins, where any rounding turns it. In the
# quantised file, one code that rounds the other way also grows, layer by layer, to the size of the quantisation's
# noise. So each file is checked twice: whole, for the length of its sound, and cut at those places, for its values.


def kokoro_whole(name: str, limit: float) -> Case:
    feeds, notes = kokoro_feeds()
    return Case(from_hub(KOKORO, name), feeds, length_error, limit, ", ".join(["length alone", *notes]))


def kokoro(_: Path) -> Case:
    return kokoro_whole("onnx/model.onnx", 0)


def kokoro_quantised(_: Path) -> Case:
    return kokoro_whole("onnx/model_quantized.onnx", 0.1)


def kokoro_in_parts(name: str, path: Path, limit: float) -> Case:
    """ONNX Runtime supplies the pitch's sine wave, its phases, and whatever is quantised."""
    model, (feeds, notes) = onnx.load(from_hub(KOKORO, name)), kokoro_feeds()
    nodes = {node.name.removeprefix("/decoder/decoder/generator/"): node for node in model.graph.node}
    pitch, wave, magnitudes, phases = (nodes[name].output[0] for name in ("Transpose", "Squeeze", "Sqrt", "Where_1"))
    quantised = [node.input[0] for node in model.graph.node if node.op_type.startswith("DynamicQuantize")]
    quantised += [node.output[0] for node in model.graph.node if node.op_type == "DynamicQuantizeLSTM"]
    computed = {output for node in model.graph.node for output in node.output}
    compared = [tensor for tensor in dict.fromkeys([pitch, magnitudes, *quantised]) if tensor in computed]
    return Case(path, cut(model, feeds, compared, [wave, phases], path), limit=limit, note=", ".join(notes))


def kokoro_cut(folder: Path) -> Case:
    return kokoro_in_parts("onnx/model.onnx", folder / "kokoro_cut.onnx", 1e-4)


def kokoro_quantised_cut(folder: Path) -> Case:
    """An LSTM quantises its state at each step, where no cut can reach, so the limit is a code's worth: 1 in 255."""
    return kokoro_in_parts("onnx/model_quantized.onnx", folder / "kokoro_quantised_cut.onnx", 1 / 255)


# ---- Listening ----


def silero(model: Path) -> Case:
    """At each rate: the first window of one stream, and a later window of three, with the state that led there."""
    feeds = []
    for rate, window in (16000, 576), (8000, 288):
        for starts in [rate // 4], [rate // 2, rate, 2 * rate]:
            state = np.zeros((2, len(starts), 128), "f")
            for step in range(len(starts)):
                heard = np.stack([sounds(rate)[1][start + step * window * 8 // 9 :][:window] for start in starts])
                feed = {"input": heard, "state": state, "sr": np.array(rate)}
                state = reference(model, [feed])[0][1]
            feeds.append(feed)
    return Case(model, feeds)


def silero_repository(folder: Path) -> Case:
    """The file in snakers4/silero-vad, which that release of the package holds byte for byte."""
    return silero(from_wheel(folder, "silero-vad==6.2.1", "silero_vad/data/silero_vad.onnx"))


def silero_package(folder: Path) -> Case:
    return silero(from_wheel(folder, "silero-vad==6.3", "silero_vad/data/silero_vad.onnx"))


def wav2vec2(folder: Path) -> Case:
    feeds = [{"input_values": ((sound - sound.mean()) / sound.std())[None]} for sound in sounds(16000)]

    def write(path: Path) -> None:
        import torch
        from catalogue import Network, export
        from transformers import Wav2Vec2ForCTC

        model = Wav2Vec2ForCTC.from_pretrained("facebook/wav2vec2-base-960h")
        sample = {"input_values": torch.from_numpy(feeds[0]["input_values"])}
        axes = {"input_values": {0: "batch_size", 1: "sequence_length"}}  # as Optimum names them
        export(Network(model, lambda sound: model(sound).logits, [sample], axes), path)

    return Case(made_once(folder / "wav2vec2.onnx", write), feeds)
