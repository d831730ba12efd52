"""Between text and tokens, with the folder's own tokenizer and chat template."""

import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

import tokenizers
from jinja2 import TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers import Tokenizer

from ..errors import InvalidArgumentError
from ._folder import read_json

Messages = Sequence[Mapping[str, Any]]
Token = tuple[int, tuple[int, int]]  # its number, and its place in the text
SAMPLE = "What happened in 1969? Two people, Armstrong and Aldrin, walked on the Moon.\nThey came home four days later."
# Enough tokens, of enough kinds, to judge quantised weights by.
PASSAGE = (
    "The ferry left at 6:45, before the fog had lifted, and Marta counted the buoys to keep awake. "
    '"Will we be late?" her brother asked. "Only if the tide turns," she said.\n\n'
    "Water expands by about 9% when it freezes, which is why pipes burst in winter and why ice floats. "
    "If a tank holds 240 litres and loses 15 an hour, it is empty after 240 / 15 = 16 hours.\n\n"
    "def mean(values):\n    return sum(values) / len(values)\n\n"
    "Please list three things to check before signing a lease: the rent, the deposit and who pays for repairs. "
    "Le train pour Lyon part dans dix minutes."
)
MARK = "\ud800"  # no valid text has it


def refuse(message: str) -> NoReturn:
    raise TemplateError(message)


def change_strings(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, Mapping):
        return {key: change_strings(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [change_strings(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


def valid(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InvalidArgumentError(f"the prompt is not valid text: {error}") from error
    return text


class Text:
    def __init__(self, folder: Path) -> None:
        if not tokenizers.__version__.startswith("0."):
            raise ImportError(f"tokenizers {tokenizers.__version__} has another API: pip install 'tokenizers<1'")
        self.folder, path = folder, folder / "tokenizer.json"
        if not path.exists():
            raise InvalidArgumentError(f"{folder} has no tokenizer.json: copy the model's own into it")
        try:
            self.tokenizer = Tokenizer.from_file(str(path))
        except Exception as error:  # the library raises nothing narrower
            raise InvalidArgumentError(f"{path} is not a tokenizer: {error}") from error
        self.tokenizer.no_truncation()
        self.tokenizer.no_padding()
        added = self.tokenizer.get_added_tokens_decoder()
        self.controls = {number: token.content for number, token in added.items() if token.special}
        settings, own = read_json(folder / "tokenizer_config.json"), folder / "chat_template.jinja"
        template = own.read_text(encoding="utf-8") if own.exists() else settings.get("chat_template")
        if isinstance(template, list):
            template = {entry["name"]: entry["template"] for entry in template}.get("default")
        self.template: str | None = template
        self.special = {
            name: token["content"] if isinstance(token, dict) else token
            for name, token in settings.items()
            if name.endswith("_token") and isinstance(token, str | dict)
        }

    def render(self, messages: Messages) -> str:
        """Templates come from strangers, so they run in Jinja's sandbox, with the functions that they expect."""
        if not self.template:
            raise InvalidArgumentError(f"{self.folder} has no chat template, so give the prompt as plain text")
        jinja = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        jinja.filters["tojson"] = lambda value, **settings: json.dumps(value, **{"ensure_ascii": False, **settings})
        functions = {"raise_exception": refuse, "strftime_now": datetime.now().strftime}
        try:
            return jinja.from_string(self.template, functions).render(
                self.special, messages=messages, add_generation_prompt=True
            )
        except (TemplateError, TypeError) as error:  # the latter if a message lacks the form that it expects
            raise InvalidArgumentError(f"the chat template of {self.folder} failed: {error}") from error

    def encode(self, prompt: str | Messages, chat: bool | None) -> list[int]:
        """A string is a user's message if `chat`, which by default it is where there is a template."""
        if not isinstance(prompt, str):
            return self.encode_messages(prompt)
        if self.template if chat is None else chat:
            return self.encode_messages([{"role": "user", "content": prompt}])
        return list(self.tokenizer.encode(valid(prompt)).ids)

    def sample(self, is_long: bool) -> list[int]:
        """The tokens of an ordinary prompt."""
        text = PASSAGE if is_long else SAMPLE
        try:
            return self.encode(text, None)
        except InvalidArgumentError:  # the template wants other messages
            return self.encode(text, False)

    def encode_messages(self, messages: Messages) -> list[int]:
        """Only the template makes control tokens: a message that spells one, such as the end of a turn, stays text."""
        spelt = re.compile("|".join(f"(?={re.escape(content)})" for content in self.controls.values()) or "(?!)")
        pieces = self.render(change_strings(messages, lambda text: spelt.sub(MARK, valid(text)))).split(MARK)
        text, marks = "".join(pieces), set(itertools.accumulate(map(len, pieces[:-1])))
        whole = self.tokenizer.encode(text, add_special_tokens=False)
        ids: list[int] = []

        def is_templates(token: Token) -> bool:
            return token[0] in self.controls and marks.isdisjoint(range(*token[1]))

        for is_control, group in itertools.groupby(zip(whole.ids, whole.offsets, strict=True), is_templates):
            numbers, spans = zip(*group, strict=True)
            if not is_control and not self.controls.keys().isdisjoint(numbers):
                ids += self.literal.encode(text[spans[0][0] : spans[-1][1]], add_special_tokens=False).ids
            else:
                ids += numbers
        return ids

    @cached_property
    def literal(self) -> Tokenizer:
        """It takes the spelling of a control token as any other text."""
        tokenizer = Tokenizer.from_str(self.tokenizer.to_str())
        tokenizer.encode_special_tokens = True
        return tokenizer

    def decode(self, tokens: Iterable[int], after: Sequence[int] = ()) -> Iterator[str]:
        """Gives each piece once its characters are whole. What comes before decides whether it starts with a space."""
        stream = tokenizers.decoders.DecodeStream(skip_special_tokens=True)
        for token in after:
            stream.step(self.tokenizer, token)
        for token in tokens:
            if piece := stream.step(self.tokenizer, token):
                yield piece
