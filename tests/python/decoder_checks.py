"""What the tests of decoders share."""

from pathlib import Path

import numpy as np
import onnx
from harness import Feed
from seeded_decoders import Decoder, write_decoder


def decoder_model(decoder: Decoder, folder: Path) -> onnx.ModelProto:
    return onnx.load(write_decoder(decoder, folder / "decoder"))


def step_feed(rng: np.random.Generator, decoder: Decoder, batch: int, new: int, past: int) -> Feed:
    """Where the model allows it, the last row starts with padding."""
    mask = np.ones((batch, past + new), np.int64)
    feed = {"input_ids": rng.integers(0, decoder.vocabulary, (batch, new)), "attention_mask": mask}
    if not decoder.fused:
        mask[-1, : past // 3] = 0
        feed["position_ids"] = np.tile(np.arange(past, past + new), (batch, 1))
    shape = batch, decoder.key_heads, past, decoder.depth
    return feed | {f"past_key_values.{x}": rng.standard_normal(shape).astype(decoder.dtype) for x in decoder.caches}
