"""Voices, and models that listen. The sound that those hear is Piper's."""

import json
from functools import cache
from pathlib import Path

import numpy as np
import onnx

from .case import Array, Case, Feed, from_hub, from_wheel, made_once, reference, relative_error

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


def kokoro_feeds() -> tuple[list[Feed], str]:
    from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError

    vocabulary = json.loads(from_hub(KOKORO, "tokenizer.json").read_text("utf-8"))["model"]["vocab"]
    try:
        styles, note = np.fromfile(from_hub(KOKORO, "voices/af_heart.bin"), "f").reshape(-1, 1, 256), ""
    except (HfHubHTTPError, LocalEntryNotFoundError):
        styles, note = np.random.default_rng(0).normal(0, 0.1, (510, 1, 256)).astype("f"), "seeded voice"
    texts = [[vocabulary[symbol] for symbol in sentence] for sentence in SENTENCES]
    feeds = [{"input_ids": np.array([[0, *t, 0]]), "style": styles[len(t)], "speed": np.ones(1, "f")} for t in texts]
    return feeds, note


def spectrogram_error(got: list[Array], wanted: list[Array]) -> float:
    from scipy.signal import stft

    if got[0].shape != wanted[0].shape:
        return np.inf
    return relative_error(*(np.abs(stft(sound[0], nperseg=1024)[2]) for sound in (got, wanted)))


def kokoro_file(name: str) -> Case:
    """Kokoro feeds its vocoder the phase of a spectrum that is nearly 0 in most bins, where any rounding turns it.

    ONNX Runtime's own optimisations change the sound for that reason, so the limit is twice what they do to it.
    """
    model, (feeds, note) = from_hub(KOKORO, name), kokoro_feeds()
    own = max(map(spectrogram_error, reference(model, feeds, optimised=True), reference(model, feeds)))
    return Case(model, feeds, spectrogram_error, 2 * own, ", ".join(filter(None, ["spectrogram", note])))


def kokoro(_: Path) -> Case:
    return kokoro_file("onnx/model.onnx")


def kokoro_quantised(_: Path) -> Case:
    return kokoro_file("onnx/model_quantized.onnx")


def kokoro_given_phase(folder: Path) -> Case:
    """The same model cut at the phase: the pitch curve before it is an output, and ONNX Runtime's spectrum an input."""
    model, (feeds, note) = onnx.load(from_hub(KOKORO, "onnx/model.onnx")), kokoro_feeds()
    nodes = {node.name.removeprefix("/decoder/decoder/generator/"): node for node in model.graph.node}
    pitch, spectrum = nodes["Transpose"].output[0], nodes["Concat_3"].output[0]

    def tensor(name: str, shape: list[int | str]) -> onnx.ValueInfoProto:
        return onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape)

    model.graph.output.append(tensor(spectrum, [1, 22, "windows"]))
    spectra = reference(made_once(folder / "kokoro_spectrum.onnx", lambda path: onnx.save(model, path)), feeds)
    model.graph.output[-1].CopyFrom(tensor(pitch, [1, "samples", 1]))
    model.graph.input.append(tensor(spectrum, [1, 22, "windows"]))
    model.graph.node.remove(nodes["Concat_3"])
    cut = made_once(folder / "kokoro_cut.onnx", lambda path: onnx.save(model, path))
    return Case(cut, [feed | {spectrum: outputs[-1]} for feed, outputs in zip(feeds, spectra, strict=True)], note=note)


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
