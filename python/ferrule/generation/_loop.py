"""A model's engines, and the steps that they take. Tokens stay on the device, and the host reads a few at a time."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from .._context import Context
from .._engine import build
from .._tensors import Array
from ..errors import InvalidArgumentError, ValueFaultError
from ._engines import HIDDEN, HIDDEN_MASK, PER_TOKEN, build_engines
from ._folder import Folder
from ._memory import Buffer, Device
from ._sampler import CARRIED, RECENT, Sampling, sampler_model

CHUNK = 512  # of a prompt; a model may give logits for each token
SHARED_OPTIONS = ("device", "cache", "log", "level")  # that the samplers' builds take too
Encoded = dict[str, tuple[tuple[int, ...], int]]  # the shape and address of each decoder input from the encoder


@dataclass(frozen=True)
class Request:
    prompt: list[int]
    encoder_inputs: Mapping[str, Array]
    allowed: list[int] | None
    sampling: Sampling


def shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    differing = (index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differing, min(len(first), len(second)))


class Loop:
    """One sequence's cache. `encode`, `begin` and `advance` are for one thread at a time, within `device.entered()`."""

    def __init__(self, folder: Folder, capacity: int, sample: list[int], options: Mapping[str, Any]) -> None:
        self.folder, self.capacity = folder, capacity
        self.chunk = capacity if folder.encoder else min(CHUNK, capacity)
        self.encoder, self.decoder = build_engines(folder, self.chunk, sample, options)
        self.inputs = [info for info in self.decoder.inputs if info.role != "state"]
        self.logits = next((info for info in self.decoder.outputs if info.name == "logits"), self.decoder.outputs[0])
        self.vocabulary = (self.logits.shape or (-1,))[-1]

        gpu = int(str(options.get("device")).partition(":")[2] or -1)
        self.device = Device(gpu if self.decoder.uses_gpu else None)
        self.buffers: dict[str, Buffer] = defaultdict(partial(Buffer, self.device))
        self.sampler_options = {name: value for name, value in options.items() if name in SHARED_OPTIONS}
        self.samplers: dict[int | None, Context] = {}
        self.held: list[int] = []  # the tokens that the cache is sure to start with
        self.side = False  # of the two sets of buffers for the encoder's results, the one that is free
        with self.device.entered():
            self.state = self.decoder.create_state(1, capacity)
            self.step = self.state.create_context()
            self.encoding = self.encoder.create_context() if self.encoder else None
            self.buffers["ones"].write(np.ones(self.chunk, np.int64))

    def begin(self, request: Request, encoded: Encoded) -> list[int]:
        """Reads what the cache lacks of the prompt, and returns the first token."""
        buffers, prompt = self.buffers, request.prompt
        self.sampler = self.prepare_sampler(request.sampling, len(prompt))
        kept = self.rewind(0 if self.encoder else shared_length(self.held, prompt[:-1]))
        for name, (shape, address) in encoded.items():
            self.step.set_shape(name, shape)
            self.step.set_address(name, address)
        self.side = not self.side
        for start in range(kept, len(prompt), self.chunk):
            chunk = np.array(prompt[start : start + self.chunk], np.int64)
            buffers["token"].write(chunk)
            buffers["position"].write(np.arange(start, start + len(chunk), dtype=np.int64))
            self.aim(len(chunk))
            self.step.enqueue()
        buffers["position"].write(np.array(len(prompt) - 1, np.int64))
        buffers["recent"].write(np.zeros(RECENT, np.int64))
        for name in "token", *CARRIED, *CARRIED.values():
            self.sampler.set_address(name, buffers[name.removeprefix("next_")].address)
        self.restrict(request.allowed, self.folder.suppressed + self.folder.suppressed_first)
        self.sampler.enqueue()
        tokens = self.read(1)
        self.restrict(request.allowed, self.folder.suppressed)
        self.aim(1)
        self.held = list(prompt)
        return tokens

    def advance(self, last: int, most: int) -> list[int]:
        """At least one token that follows the last. A GPU takes several steps for each wait."""
        steps = min(RECENT if self.decoder.uses_gpu else 1, most, self.capacity - len(self.held))
        for _ in range(steps):
            self.step.enqueue()
            self.sampler.enqueue()
        tokens = self.read(steps)
        self.held += [last, *tokens[:-1]]
        return tokens

    def rewind(self, length: int) -> int:
        """Returns the length that the cache then has."""
        self.held = []
        try:
            self.state.truncate(length)
        except InvalidArgumentError:  # a recurrent part cannot go back
            self.state.reset()
            length = 0
        for context in self.step, self.sampler:
            with suppress(ValueFaultError):  # of a sequence that has already failed, or was given up
                context.check()
        return length

    def prepare_sampler(self, sampling: Sampling, known: int) -> Context:
        candidates = sampling.candidates(self.vocabulary)
        if candidates not in self.samplers:
            model = sampler_model(self.logits.onnx_type, self.vocabulary, candidates, self.capacity)
            engine = build(model, state=CARRIED, precision="fp32", guard="off", **self.sampler_options)
            self.samplers[candidates] = engine.create_context()
        sampler, draws = self.samplers[candidates], np.zeros(self.capacity, np.float32)
        draws[known - 1 :] = np.random.default_rng(sampling.seed).random(self.capacity - known + 1, np.float32)
        for name, value in ("draws", draws), ("temperature", sampling.temperature), ("top_p", sampling.top_p):
            sampler.set_address(name, self.buffers[name].write(np.array(value, np.float32)))
        return sampler

    def restrict(self, allowed: list[int] | None, suppressed: Sequence[int]) -> None:
        competes = np.isin(np.arange(self.vocabulary), allowed or suppressed, invert=not allowed)
        self.sampler.set_address("bias", self.buffers["bias"].write(np.where(competes, 0, -np.inf).astype(np.float32)))

    def place_outputs(self, context: Context, prefix: str) -> None:
        for info in (info for info in context.outputs if info.role != "state"):
            size = math.prod(context.get_shape(info.name)) * info.dtype.itemsize
            context.set_address(info.name, self.buffers[prefix + info.name].reserve(size))

    def encode(self, inputs: Mapping[str, Array]) -> Encoded:
        """Runs the encoder, in buffers that the present sequence does not read and a failure cannot spoil."""
        encoding, prefix = self.encoding, f"encoder {self.side} "
        if not encoding:
            return {}
        for name, array in inputs.items():
            encoding.set_shape(name, array.shape)
            encoding.set_address(name, self.buffers[f"encoder input {name}"].write(array))
        self.place_outputs(encoding, prefix)
        encoding.enqueue()
        self.device.wait()
        encoding.check()
        hidden = encoding.outputs[0].name
        shape = encoding.get_shape(hidden)
        encoded: Encoded = {HIDDEN: (shape, self.buffers[prefix + hidden].address)}
        for info in (info for info in self.inputs if info.name == HIDDEN_MASK):
            mask = inputs.get("attention_mask", np.ones(shape[:2])).astype(info.dtype)
            encoded[info.name] = mask.shape, self.buffers[prefix + info.name].write(mask)
        return encoded

    def aim(self, count: int) -> None:
        """Points the decoder at that many tokens, and the sampler at the logits of the last."""
        for info in (info for info in self.inputs if info.name in PER_TOKEN):
            self.step.set_shape(info.name, (1, count)[-len(info.shape or ()) :])
            self.step.set_address(info.name, self.buffers[PER_TOKEN[info.name]].address)
        self.place_outputs(self.step, "output ")
        before = (math.prod(self.step.get_shape(self.logits.name)) - self.vocabulary) * self.logits.dtype.itemsize
        self.sampler.set_address("logits", self.buffers[f"output {self.logits.name}"].address + before)

    def read(self, count: int) -> list[int]:
        tokens = self.buffers["recent"].read(count)[::-1]
        for context in self.step, self.sampler:
            context.check()
        return tokens
