"""Generating text and tokens: what is asked for is checked here, before it can touch the cache."""

import os
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from .._tensors import HostTensors
from ..errors import InvalidArgumentError, LimitExceededError
from ._folder import read_folder
from ._loop import Loop, Request
from ._sampler import Sampling
from ._text import Messages, Text

USUAL_MAX_TOKENS = 256


def require_fit(prompt: Sequence[int], capacity: int | None) -> None:
    if not prompt:
        raise InvalidArgumentError("the prompt has no tokens")
    if capacity and len(prompt) > capacity:
        raise LimitExceededError(f"the prompt has {len(prompt)} tokens, and the cache's capacity is {capacity}")


def require_count(max_tokens: int) -> None:
    if not isinstance(max_tokens, int) or max_tokens < 0:
        raise InvalidArgumentError(f"max_tokens is {max_tokens}, and must be a whole number, 0 or more")


class Generator:
    """A model's engines and its cache, for one sequence at a time. The other keywords are those of `ferrule.build`.

    The cache has room for `capacity` positions: by default the model's own limit, up to 4096. What a prompt shares with
    the start of the last sequence is not computed again. `decoder` chooses among the folder's files.
    """

    def __init__(
        self, folder: str | os.PathLike[str], capacity: int | None = None, decoder: str | None = None, **options: Any
    ) -> None:
        self._folder, self._text = read_folder(Path(folder), decoder), Text(Path(folder))
        self.tokenizer, self.capacity = self._text.tokenizer, self._folder.capacity(capacity)
        sample = self._text.sample(is_long=bool(options.get("weight_bits")))
        self._loop = Loop(self._folder, self.capacity, sample, options)
        self.decoder, self.encoder, self.vocabulary = self._loop.decoder, self._loop.encoder, self._loop.vocabulary
        self._lock, self._turn = threading.Lock(), 0

    def encode(self, prompt: str | Messages, chat: bool | None = None) -> list[int]:
        """Messages go through the model's chat template. So does a string, as a user's message, unless `chat` is false
        or the model has none."""
        return self._text.encode(prompt, chat)

    def stream(self, prompt: str | Messages, *, chat: bool | None = None, **settings: Any) -> Iterator[str]:
        """The answer, piece by piece. The other keywords are those of `tokens`."""
        ids = self.encode(prompt, chat)
        if not self.encoder:
            return self._text.decode(self.tokens(ids, **settings), after=ids)
        require_fit(ids, None)
        given, names = {"input_ids": [ids], "attention_mask": [[1] * len(ids)]}, [x.name for x in self.encoder.inputs]
        for name in (name for name in names if name not in given):
            raise InvalidArgumentError(f"{self._folder.encoder} takes '{name}', not text: give it as encoder_inputs")
        inputs = {name: given[name] for name in names}
        return self._text.decode(self.tokens(self._folder.start, encoder_inputs=inputs, **settings))

    def __call__(self, prompt: str | Messages, **settings: Any) -> str:
        """The whole answer."""
        return "".join(self.stream(prompt, **settings))

    def tokens(
        self,
        prompt: Sequence[int],
        *,
        encoder_inputs: Mapping[str, Any] | None = None,
        max_tokens: int = USUAL_MAX_TOKENS,
        stop_tokens: Iterable[int] | None = None,
        allowed_tokens: Iterable[int] | None = None,
        **sampling: Any,
    ) -> Iterator[int]:
        """The tokens that follow the prompt, up to one of `stop_tokens`, which by default are the model's own.

        Only `allowed_tokens` compete, or by default all that the model's configuration does not suppress. The other
        keywords are those of `Sampling`. A later call ends this one.
        """
        prompt, settings = [int(token) for token in prompt], Sampling(**sampling)
        require_fit(prompt, self.capacity)
        require_count(max_tokens)
        allowed = None if allowed_tokens is None else [int(token) for token in allowed_tokens]
        if allowed == []:
            raise InvalidArgumentError("allowed_tokens is empty")
        for token in (token for token in (*prompt, *(allowed or ())) if not 0 <= token < self.vocabulary):
            raise InvalidArgumentError(f"token {token} is outside the model's vocabulary of {self.vocabulary}")
        infos, given = self.encoder.inputs if self.encoder else (), encoder_inputs or {}
        if set(given) != {info.name for info in infos}:
            raise InvalidArgumentError(
                f"encoder_inputs has {list(given)}, but the model takes {[info.name for info in infos]}"
            )
        stops = set(self._folder.ends if stop_tokens is None else stop_tokens)
        return self._follow(Request(prompt, HostTensors(given, infos).arrays, allowed, settings), max_tokens, stops)

    def _follow(self, request: Request, count: int, stops: set[int]) -> Iterator[int]:
        if not count:
            return
        with self._lock, self._loop.device.entered():
            encoded = self._loop.encode(request.encoder_inputs)
            turn = self._turn = self._turn + 1
            tokens = self._loop.begin(request, encoded)
        while True:
            for token in tokens:
                if token in stops:
                    return
                yield token
            count -= len(tokens)
            if not count:
                return
            with self._lock, self._loop.device.entered():
                if turn != self._turn:
                    raise InvalidArgumentError("a later call has taken the generator's cache")
                if len(self._loop.held) == self.capacity:
                    more = (
                        "the model has no more" if self.capacity == self._folder.positions else "give a larger capacity"
                    )
                    raise LimitExceededError(f"the cache is full at {self.capacity} positions: {more}")
                tokens = self._loop.advance(tokens[-1], count)


def generate(
    folder: str | os.PathLike[str],
    prompt: str | Messages,
    *,
    chat: bool | None = None,
    max_tokens: int = USUAL_MAX_TOKENS,
    options: Mapping[str, Any] | None = None,
    **sampling: Any,
) -> Iterator[str]:
    """Builds a `Generator` with `options`, and streams one answer. Keep a generator to answer more.

    A bad request is refused before the build.
    """
    options = options or {}
    Sampling(**sampling)
    require_count(max_tokens)
    files = read_folder(Path(folder), options.get("decoder"))
    capacity = files.capacity(options.get("capacity"))
    require_fit(Text(Path(folder)).encode(prompt, chat), None if files.encoder else capacity)
    return Generator(folder, **options).stream(prompt, chat=chat, max_tokens=max_tokens, **sampling)
