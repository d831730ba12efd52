"""Transcribe a sound file with Whisper, as Optimum exports it.

    optimum-cli export onnx --model openai/whisper-tiny whisper
    python3 examples/transcribe.py whisper speech.wav

It needs Ferrule's generate extra, scipy and soundfile. A long sound is taken in windows of up to 30 s,
each cut at its quietest moment near the end.
"""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
from numpy.typing import NDArray
from scipy.signal import get_window, resample_poly

import ferrule
from ferrule.generation import Generator

Array = NDArray[Any]
RATE, WINDOW, FRAME, HOP = 16000, 30 * 16000, 400, 160


def read_sound(path: Path) -> Array:
    with path.open("rb") as file:
        channels, rate = soundfile.read(file, dtype="float32", always_2d=True)
    return np.asarray(resample_poly(channels.mean(axis=1), RATE, rate), np.float32)


def windows(sound: Array) -> Iterator[Array]:
    searched, moment = 5 * RATE, RATE // 10
    while len(sound) > WINDOW:
        energies = np.square(sound[WINDOW - searched : WINDOW]).reshape(-1, moment).sum(axis=1)
        cut = WINDOW - searched + int(energies.argmin()) * moment + moment // 2
        yield sound[:cut]
        sound = sound[cut:]
    yield sound


def mel_filters(bands: int) -> Array:
    """Triangles of equal area on Slaney's scale, which is linear up to 1 kHz, or 15 mels, and logarithmic above."""
    step = np.log(6.4) / 27
    mels = np.linspace(0, 15 + np.log(RATE / 2000) / step, bands + 2)
    edges = np.where(mels < 15, mels * 1000 / 15, 1000 * np.exp(step * (mels - 15)))
    bins, corners = np.fft.rfftfreq(FRAME, 1 / RATE), np.lib.stride_tricks.sliding_window_view(edges, 3)
    return np.stack([np.interp(bins, three, [0, 2 / (three[2] - three[0]), 0]) for three in corners])


def log_mel(sound: Array, bands: int) -> Array:
    padded = np.pad(np.pad(sound, (0, WINDOW - len(sound))), FRAME // 2, "reflect")
    frames = np.lib.stride_tricks.sliding_window_view(padded, FRAME)[:WINDOW:HOP]
    power = np.abs(np.fft.rfft(frames * get_window("hann", FRAME))) ** 2
    levels = np.log10(np.maximum(mel_filters(bands) @ power.T, 1e-10))
    return np.asarray((np.maximum(levels, levels.max() - 8) + 4) / 4, np.float32)[None]


class Transcriber:
    def __init__(self, folder: Path, **options: Any) -> None:
        self.generator = Generator(folder, **options)
        self.settings = json.loads((folder / "generation_config.json").read_bytes())
        self.bands = json.loads((folder / "config.json").read_bytes()).get("num_mel_bins")
        if not self.bands or "no_timestamps_token_id" not in self.settings:
            raise ValueError(f"{folder} does not hold a Whisper model")

    def prompt(self, heard: dict[str, Array], language: str | None) -> list[int]:
        """The start, then the language and the task unless the model knows only English, and no timestamps."""
        settings = self.settings
        start, end = settings["decoder_start_token_id"], settings["no_timestamps_token_id"]
        if not settings.get("is_multilingual"):
            return [start, end]
        languages = settings["lang_to_id"]
        if language and f"<|{language}|>" not in languages:
            raise ValueError(f"--language is '{language}', and the model has {' '.join(x[2:-2] for x in languages)}")
        if language:
            spoken = languages[f"<|{language}|>"]
        else:
            guess = self.generator.tokens(
                [start], encoder_inputs=heard, max_tokens=1, allowed_tokens=languages.values()
            )
            spoken = next(guess)
        return [start, spoken, settings["task_to_id"]["transcribe"], end]

    def transcribe(self, sound: Array, language: str | None = None) -> Iterator[str]:
        """The text of each window. Whisper would invent words for one that is all zeros."""
        for window in filter(np.any, windows(sound)):
            heard = {"input_features": log_mel(window, self.bands)}
            prompt = self.prompt(heard, language)
            most = self.generator.capacity - len(prompt)
            tokens = list(self.generator.tokens(prompt, encoder_inputs=heard, max_tokens=most))
            yield self.generator.tokenizer.decode(tokens).strip()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("sound", type=Path, help="WAV, FLAC, Ogg or MP3")
    parser.add_argument("--language", help="such as en or de; by default the model's guess")
    parser.add_argument("--device", help="cpu or cuda; by default the GPU if there is one")
    parser.add_argument("--precision", default="fp16")
    args = parser.parse_args()
    try:
        sound = read_sound(args.sound)
        transcriber = Transcriber(args.folder, device=args.device, precision=args.precision)
        for text in transcriber.transcribe(sound, args.language):
            print(text, flush=True)
    except soundfile.LibsndfileError as error:
        parser.exit(1, f"error: {args.sound}: {error.error_string}\n")
    except (OSError, ValueError, ferrule.Error) as error:
        parser.exit(1, f"error: {error}\n")


if __name__ == "__main__":
    main()
