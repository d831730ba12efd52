"""Compares, checks, cleans, cuts and reduces ONNX models, and generates text with them."""

import argparse
import ctypes
import re
import shlex
import subprocess
import sys
import tempfile
import zipfile
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from onnx import ModelProto

from .._native import Tensor, decode, encode, library
from .._tensors import Array
from ..errors import Error, InvalidArgumentError
from . import _generate as generate
from . import _graphs as graphs
from . import check, compare, extract, reduce, sanitize


def pair(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"'{text}' is not NAME=VALUE")
    return name, value


def shapes(text: str) -> list[tuple[str, list[int]]]:
    parsed, count = ctypes.POINTER(Tensor)(), ctypes.c_int32()
    if library.ferrule_parse_shapes(encode(text), ctypes.byref(parsed), ctypes.byref(count)):
        raise argparse.ArgumentTypeError(library.ferrule_last_error().decode(errors="replace"))
    try:
        if not count.value or not parsed[0].name:
            raise argparse.ArgumentTypeError(f"'{text}' is not like data=1x3x224x224")
        return [(decode(shape.name), shape.dims[: shape.rank]) for shape in parsed[: count.value]]
    finally:
        library.ferrule_free(parsed)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="ferrule-tools", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    for name, text in {
        "compare": "compare Ferrule's answers with ONNX Runtime's",
        "check": "say whether Ferrule supports a model",
        "sanitize": "fold constants and drop what is unused",
        "extract": "cut out a subgraph",
        "reduce": "make a failing model small",
    }.items():
        add = commands.add_parser(name, help=text, description=text).add_argument
        add("model", type=Path)
        if name in ("sanitize", "extract", "reduce"):
            add("-o", "--output", type=Path, required=True, help="the ONNX file to write")
        if name == "extract":
            add("--inputs", nargs="+", default=[], metavar="TENSOR", help="where to start")
            add("--outputs", nargs="+", default=[], metavar="TENSOR", help="where to stop")
        else:
            add("--shape", type=shapes, action="extend", default=[], metavar="NAME=DIMS", help="an input's shape")
        if name in ("compare", "reduce"):
            add("--input", action="append", default=[], metavar="NAME=FILE.npy|FILE.npz", help="default: seeded")
            add("--device", help="cpu or cuda[:N]")
            add("--precision", default="fp32", help="default fp32")
            add("--rtol", type=float, help="default: by precision")
            add("--atol", type=float, default=1e-5, help="default 1e-5")
            add("--layers", action="store_true", help="compare every node's outputs")
            add("--option", type=pair, action="append", default=[], metavar="NAME=VALUE", help="a build option")
        if name == "reduce":
            add("--check", metavar="COMMAND", help="exits non-zero for a failing {model}, whose {inputs} are an .npz")
    text = "stream a language model's answer"
    add = commands.add_parser("generate", help=text, description=text).add_argument
    generate.add_arguments(add)
    add("--option", type=pair, action="append", default=[], metavar="NAME=VALUE", help="a build option")
    arguments = parser.parse_args()
    for name, extents in getattr(arguments, "shape", ()):
        if extents != dict(arguments.shape)[name]:
            parser.error(f"--shape gives input '{name}' two shapes")
    return arguments


def read_inputs(flags: list[str]) -> dict[str, Array] | None:
    inputs: dict[str, Array] = {}
    for flag in flags:
        name, _, path = flag.rpartition("=")
        try:
            loaded = np.load(path)
            if isinstance(loaded, np.ndarray) and not name:
                raise ValueError("an .npy file needs its input's name, as in NAME=FILE")
            inputs |= {name: loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
        except (ValueError, EOFError, zipfile.BadZipFile) as error:
            raise InvalidArgumentError(f"--input {flag}: {error}") from error
    return inputs if flags else None


def save_inputs(inputs: dict[str, Array], path: Path) -> None:
    with zipfile.ZipFile(path, "w") as archive:  # np.savez cannot take every name
        for name, array in inputs.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array)


def command_fails(command: str, model: ModelProto, inputs: dict[str, Array]) -> bool:
    with tempfile.TemporaryDirectory() as scratch:
        graphs.save(model, Path(scratch, "model.onnx"))
        save_inputs(inputs, Path(scratch, "inputs.npz"))
        words = [
            word.replace("{model}", f"{scratch}/model.onnx").replace("{inputs}", f"{scratch}/inputs.npz")
            for word in shlex.split(command)
        ]
        return subprocess.run(words, capture_output=True, check=False).returncode != 0


def build_options(arguments: argparse.Namespace) -> dict[str, Any]:
    options: dict[str, Any] = {"device": arguments.device, "precision": arguments.precision}
    for name, value in arguments.option:
        options[name] = value if name in ("precision", "device") else [*options.get(name, []), value]
    return options


def comparing_options(arguments: argparse.Namespace) -> dict[str, Any]:
    limits = {name: getattr(arguments, name) for name in ("rtol", "atol", "layers")}
    return {**build_options(arguments), **limits, "shapes": dict(arguments.shape)}


def one_line(text: str) -> str:
    """A name from a stranger's model cannot start a line, or steer the terminal."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e]", lambda found: ascii(found[0])[1:-1], text)


def refuse_overwriting(arguments: argparse.Namespace) -> None:
    read = [
        *graphs.files_of(arguments.model),
        *(Path(flag.rpartition("=")[2]) for flag in getattr(arguments, "input", ())),
    ]
    for written in (
        Path(f"{arguments.output}{end}") for end in ("", ".data", ".npz")[: 3 if arguments.command == "reduce" else 2]
    ):
        for path in read:
            if written.exists() and path.exists() and written.samefile(path):
                raise InvalidArgumentError(f"--output: writing {written} would overwrite what is being read: {path}")


def print_comparison(arguments: argparse.Namespace) -> int:
    found = compare(arguments.model, read_inputs(arguments.input), **comparing_options(arguments))
    print(f"{'':5} {'relative':>9} {'worst':>9}  tensor")
    for c in found:
        print(
            f"{'WRONG' if c.problem else 'ok':5} {c.relative_error:9.2e} {c.worst_error:9.2e} ",
            one_line(f"{c.name}  {c.node}"),
        )
    wrong = [c for c in found if c.problem]
    if wrong:
        print(one_line(f"The first to depart is '{wrong[0].name}', from {wrong[0].node}: it {wrong[0].problem}"))
    print(f"{len(found) - len(wrong)} match, {len(wrong)} differ")
    return bool(wrong)


def run(arguments: argparse.Namespace) -> int:
    if arguments.command == "generate":
        return generate.print_answer(arguments, build_options(arguments))
    if arguments.command == "compare":
        return print_comparison(arguments)
    if arguments.command == "check":
        problem = check(arguments.model, shapes=dict(arguments.shape))
        print(problem or f"{arguments.model} is supported")
        return bool(problem)
    if not arguments.output.parent.is_dir():
        raise InvalidArgumentError(f"--output: there is no folder {arguments.output.parent}")
    model = graphs.load(arguments.model)
    refuse_overwriting(arguments)
    if arguments.command == "sanitize":
        result = sanitize(model, dict(arguments.shape))
    elif arguments.command == "extract":
        result = extract(model, arguments.inputs, arguments.outputs)
    else:
        fails = partial(command_fails, arguments.check) if arguments.check else None
        result, inputs = reduce(model, read_inputs(arguments.input), fails=fails, **comparing_options(arguments))
        save_inputs(inputs, Path(f"{arguments.output}.npz"))
    graphs.save(result, arguments.output)
    print(f"{arguments.output}: {len(result.graph.node)} nodes, from {len(model.graph.node)}")
    return 0


def main() -> int:
    try:
        return run(parse_arguments())
    except (Error, OSError, ImportError) as error:
        print(*(f"ferrule-tools: {one_line(line)}" for line in str(error).split("\n")), sep="\n", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    sys.exit(main())
