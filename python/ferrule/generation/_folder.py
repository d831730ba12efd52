"""What a model's folder holds."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..errors import InvalidArgumentError

MERGED, ENCODER = "decoder_model_merged", "encoder_model"
DECODERS = (f"{MERGED}.onnx", "model.onnx")
LIMITS = ("context_length", "max_target_positions", "max_position_embeddings", "n_positions")
USUAL_CAPACITY = 4096


def read_json(path: Path) -> dict[str, Any]:
    """Empty if there is no such file."""
    try:
        return dict(json.loads(path.read_bytes())) if path.exists() else {}
    except (ValueError, TypeError) as error:
        raise InvalidArgumentError(f"{path} is not a JSON object: {error}") from error


@dataclass(frozen=True)
class Folder:
    decoder: Path
    encoder: Path | None
    positions: int | None  # the most that the model was made for
    start: tuple[int, ...]  # of an encoder-decoder's output
    ends: tuple[int, ...]
    suppressed: tuple[int, ...]
    suppressed_first: tuple[int, ...]

    def capacity(self, asked: int | None) -> int:
        if asked is None:
            return min(self.positions or USUAL_CAPACITY, USUAL_CAPACITY)
        if asked < 1:
            raise InvalidArgumentError(f"the capacity is {asked}, and must be 1 or more")
        if self.positions and asked > self.positions:
            raise InvalidArgumentError(f"the capacity is {asked}, but the model has {self.positions} positions")
        return asked


def find_decoder(folder: Path, named: str | None) -> Path:
    names = [named] if named else DECODERS
    for path in (place / name for name in names for place in (folder, folder / "onnx")):
        if path.is_file():
            return path
    advice = "" if named else ": export the model with its past keys and values"
    raise InvalidArgumentError(f"{folder} has no {' or '.join(names)}{advice}")


def read_folder(folder: Path, decoder_name: str | None) -> Folder:
    if not folder.is_dir():
        raise InvalidArgumentError(f"{folder} is not a folder")
    genai = read_json(folder / "genai_config.json").get("model", {})
    settings = read_json(folder / "config.json") | read_json(folder / "generation_config.json") | genai

    def numbers(*names: str) -> tuple[int, ...]:
        found: list[int] = []
        for name, value in ((name, settings[name]) for name in names if settings.get(name) is not None):
            found += value if isinstance(value, list) else [value]
            if not all(isinstance(number, int) for number in found):
                raise InvalidArgumentError(f"the configuration in {folder} has {value!r} for '{name}': not integers")
        return tuple(found)

    decoder, encoder = find_decoder(folder, decoder_name or genai.get("decoder", {}).get("filename")), None
    if settings.get("is_encoder_decoder"):
        # Variants such as decoder_model_merged_fp16.onnx have an encoder of the same ending.
        ending = decoder.name.removeprefix(MERGED) if decoder.name.startswith(MERGED) else ".onnx"
        encoder = decoder.with_name(ENCODER + ending)
        if not encoder.is_file():
            raise InvalidArgumentError(f"{decoder.parent} has no {encoder.name}, which this decoder needs")
    return Folder(
        decoder,
        encoder,
        positions=next(filter(None, numbers(*LIMITS)), None),
        start=numbers("decoder_start_token_id", "forced_bos_token_id"),
        ends=numbers("eos_token_id"),
        suppressed=numbers("suppress_tokens"),
        suppressed_first=numbers("begin_suppress_tokens"),
    )
