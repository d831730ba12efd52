"""The command that streams a language model's answer."""

import argparse
import re
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from ..errors import InvalidArgumentError

SETTINGS = ("max_tokens", "temperature", "top_k", "top_p", "seed")
OPTIONS = ("capacity", "decoder", "weight_bits", "max_error")


def add_arguments(add: Callable[..., object]) -> None:
    add("folder", type=Path, help="as Optimum or onnxruntime-genai writes it")
    add("prompt", help="the text, or - to read it from the standard input")
    add("--system", metavar="TEXT", help="a system message")
    add("--plain", action="store_true", help="continue the prompt, without the chat template")
    add("--max-tokens", type=int, metavar="N", help="default 256")
    add("--temperature", type=float, metavar="T", help="default 0, which takes the likeliest token")
    add("--top-k", type=int, metavar="K", help="sample among the K likeliest tokens")
    add("--top-p", type=float, metavar="P", help="sample among the likeliest tokens that add up to P")
    add("--seed", type=int, metavar="N", help="makes sampling repeat itself")
    add("--capacity", type=int, metavar="N", help="the cache's positions; default: the model's, up to 4096")
    add("--decoder", metavar="FILE", help="one of the folder's files, such as model_q4.onnx")
    add("--device", help="cpu or cuda[:N]")
    add("--precision", help="such as fp16; default tf32")
    add("--weight-bits", metavar="4|8", help="round the weights to so many bits, as far as --max-error allows")
    add("--max-error", metavar="X", help="the budget for the logits' error; default 0.1")


def for_terminal(text: str) -> str:
    """A model's words cannot steer it."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda found: ascii(found[0])[1:-1], text)


def print_answer(arguments: argparse.Namespace, options: Mapping[str, Any]) -> int:
    try:
        from ..generation import generate
    except ModuleNotFoundError as error:
        raise ImportError(f"{error}: pip install 'tokenizers<1' jinja2") from error

    prompt: Any = arguments.prompt
    if prompt == "-":
        prompt = sys.stdin.buffer.read().decode(errors="surrogateescape")  # as an argument is, and refused alike
    if arguments.system is not None:
        if arguments.plain:
            raise InvalidArgumentError("--system needs the chat template, which --plain leaves out")
        prompt = [{"role": "system", "content": arguments.system}, {"role": "user", "content": prompt}]
    settings = {name: getattr(arguments, name) for name in SETTINGS if getattr(arguments, name) is not None}
    options = {
        **options,
        **{name: getattr(arguments, name) for name in OPTIONS if getattr(arguments, name) is not None},
    }
    pieces = generate(arguments.folder, prompt, chat=False if arguments.plain else None, options=options, **settings)
    try:
        for piece in pieces:
            print(for_terminal(piece) if sys.stdout.isatty() else piece, end="", flush=True)
    finally:
        print()
    return 0
