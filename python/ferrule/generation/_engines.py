"""Building a model's engines.

They are built with real text as the guard's samples. Language models have a few huge activations that seeded tokens do
not bring out, and seeded caches put them in states that no text leads to, so FP16 would be chosen badly without it.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from .._engine import Engine, build
from .._model import Model
from .._tensors import Array
from ..errors import UnsupportedError
from ._folder import Folder

# The inputs that have an element for each new token, and the buffer that holds it.
PER_TOKEN = {"input_ids": "token", "attention_mask": "ones", "position_ids": "position", "cache_position": "position"}
HIDDEN, HIDDEN_MASK = "encoder_hidden_states", "encoder_attention_mask"
SAMPLE_LENGTHS = (8, 24)  # for the kernels that take steps, and those that read prompts
DECODER_OPTIONS = ("shapes", "samples", "state", "weight_bits", "weight_block")


def token_inputs(model: Model, tokens: list[int]) -> dict[str, Array]:
    rows = {"token": np.array(tokens), "ones": np.ones(len(tokens), np.int64), "position": np.arange(len(tokens))}
    infos = [info for info in model.inputs if info.name in PER_TOKEN]
    return {x.name: np.array(rows[PER_TOKEN[x.name]], ndmin=len(x.shape or (1, 1))) for x in infos}


def require_known(folder: Folder, names: list[str]) -> None:
    known = (*PER_TOKEN, *((HIDDEN, HIDDEN_MASK) if folder.encoder else ()))
    for name in (name for name in names if name not in known):
        raise UnsupportedError(f"{folder.decoder} has an input '{name}', which generation cannot supply")


def build_encoder(model: Model, text: list[int], given: Mapping[str, Any]) -> tuple[Engine, dict[str, Array]]:
    """Also returns what it gives the decoder: for the text if it takes text, and otherwise for seeded inputs."""
    options = {name: value for name, value in given.items() if name not in DECODER_OPTIONS}
    if given.get("weight_bits"):  # the budget is then that option's
        options.pop("max_error", None)
    inputs = token_inputs(model, text)
    takes_text = len(inputs) == len(model.inputs)
    encoder = build(model, samples=[inputs] if takes_text else [], **options)
    context = encoder.create_context()
    hidden = next(iter(context.run(inputs if takes_text else context.seed_inputs()).values()))
    return encoder, {HIDDEN: hidden, HIDDEN_MASK: np.ones(hidden.shape[:2], np.int64)}


def build_engines(
    folder: Folder, chunk: int, text: list[int], options: Mapping[str, Any]
) -> tuple[Engine | None, Engine]:
    """The encoder, if there is one, and a decoder that takes up to `chunk` tokens at once."""
    model = Model(folder.decoder)
    names = [info.name for info in model.inputs]
    if "input_ids" not in names:
        raise UnsupportedError(f"{folder.decoder} has no input 'input_ids', which generation needs")
    require_known(folder, [x.name for x in model.inputs if x.dtype in (np.int32, np.int64)])  # these are no caches
    encoder, encoded = build_encoder(Model(folder.encoder), text[:chunk], options) if folder.encoder else (None, {})
    encoded = {name: array for name, array in encoded.items() if name in names}
    tokens = [*folder.start, *text] if encoder else text
    wanted = (SAMPLE_LENGTHS[0], len(tokens)) if options.get("weight_bits") else SAMPLE_LENGTHS
    lengths = sorted({min(length, chunk) for length in wanted})
    defaults: dict[str, Any] = {
        "state": "auto",
        "shapes": {"input_ids": [(1, 1), (1, 1), (1, chunk)]},
        "samples": [token_inputs(model, tokens[:length]) | encoded for length in lengths],
        "input_type": {x.name: "int64" for x in model.inputs if x.name in PER_TOKEN and x.dtype == np.int32},
    }
    decoder = build(model, **defaults | dict(options))
    require_known(folder, [x.name for x in decoder.inputs if x.role != "state"])
    return encoder, decoder
