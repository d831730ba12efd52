"""Check generation against ONNX Runtime, for a folder that Optimum or onnxruntime-genai wrote.

    PYTHONPATH=python:examples python3 tools/check_generation.py FOLDER [--sound FILE] [--precision fp16]
                                                                 [--weight-bits 4|8 [--max-error X]]

Both choose greedy tokens, past any end token for a prompt and up to it for a sound. Ferrule is then fed ONNX Runtime's
tokens, and the error is the largest relative L2 error of one step's logits. In FP32 the tokens must be equal, and in
another precision that error must be at most 0.01. With quantised weights, `budget_error` measures all the steps' logits
as the accuracy budget does, on tokens that the build did not see, and must be within the budget. `same_top` counts the
steps at which both have the same likeliest token.
"""

import argparse
import itertools
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from numpy.typing import NDArray

from ferrule.generation import Generator
from ferrule.generation._folder import Folder, read_folder

Array = NDArray[Any]
Feed = dict[str, Array]
PROMPT = "Explain in a few paragraphs why the sky is blue by day and red at sunset."
TYPES = {"tensor(float)": np.float32, "tensor(float16)": np.float16}


def open_session(path: Path, as_written: bool) -> Any:
    """A MatMulNBits with an accuracy_level lets a runtime round its activations to 8 bits, which Ferrule does not."""
    model, options = onnx.load(path, load_external_data=False), onnxruntime.SessionOptions()
    for attribute in (attribute for node in model.graph.node for attribute in node.attribute):
        if attribute.name == "accuracy_level" and not as_written:
            attribute.i = 0
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(path.parent))
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.log_severity_level = 3
    return onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])


def step_inputs(new: list[int], seen: int, encoded: Feed) -> Feed:
    positions = np.arange(seen, seen + len(new))
    tokens = {"input_ids": np.array([new]), "attention_mask": np.ones((1, seen + len(new)), np.int64)}
    return tokens | {"position_ids": positions[None], "cache_position": positions} | encoded


def for_decoder(hidden: Array, heard: Feed) -> Feed:
    return {"encoder_hidden_states": hidden, "encoder_attention_mask": heard.get("attention_mask", np.zeros(0))}


def reference_steps(
    files: Folder, shapes: dict[str, Any], prompt: list[int], heard: Feed, as_written: bool
) -> Iterator[tuple[int, Array]]:
    """Each token with its logits, from a loop that passes the caches in and out."""
    encoded = for_decoder(open_session(files.encoder, as_written).run(None, heard)[0], heard) if files.encoder else {}
    session, past, new, seen = open_session(files.decoder, as_written), {}, prompt, 0
    for x in (x for x in session.get_inputs() if x.name.startswith("past")):
        past[x.name] = np.zeros((1, shapes[x.name][1], 0, shapes[x.name][3]), TYPES[x.type])
    while True:
        feed = step_inputs(new, seen, encoded) | past | {"use_cache_branch": np.array([seen > 0])}
        logits, *present = session.run(None, {x.name: feed[x.name] for x in session.get_inputs()})
        past |= {name: array for name, array in zip(past, present, strict=True) if not (seen and ".encoder." in name)}
        scores = logits[0, -1].copy()
        scores[list(files.suppressed + (() if seen else files.suppressed_first))] = -np.inf
        new, seen = [int(scores.argmax())], seen + len(new)
        yield new[0], logits[0, -1].astype(np.float32)


def logits_when_fed(generator: Generator, prompt: list[int], heard: Feed, tokens: list[int]) -> Array:
    encoded = for_decoder(generator.encoder(heard)[0], heard) if generator.encoder else {}
    state, new, seen, steps = generator.decoder.create_state(1, generator.capacity), prompt, 0, []
    for token in tokens:
        feed = step_inputs(new, seen, encoded) | {"attention_mask": np.ones((1, len(new)), np.int64)}
        steps.append(state({x.name: feed[x.name] for x in state.inputs})[0][0, -1].astype(np.float32))
        new, seen = [token], seen + len(new)
    return np.stack(steps)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--prompt", default=PROMPT)
    parser.add_argument("--sound", type=Path, help="for Whisper")
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--precision", default="fp32")
    parser.add_argument("--level", type=int, help="of the tuner")
    parser.add_argument("--weight-bits", type=int)
    parser.add_argument("--max-error", type=float)
    parser.add_argument("--as-written", action="store_true", help="let ONNX Runtime round activations to 8 bits")
    return parser.parse_args()


def main() -> int:
    args = parse_arguments()
    files, options = read_folder(args.folder, None), {"device": args.device, "precision": args.precision}
    options |= {"level": args.level, "weight_bits": args.weight_bits, "max_error": args.max_error}
    if args.sound:
        from transcribe import WINDOW, Transcriber, log_mel, read_sound

        transcriber = Transcriber(args.folder, **options)
        heard = {"input_features": log_mel(read_sound(args.sound)[:WINDOW], transcriber.bands)}
        generator, prompt, stops = transcriber.generator, transcriber.prompt(heard, None), files.ends
    else:
        generator = Generator(args.folder, **options)
        prompt, heard, stops = generator.encode(args.prompt), {}, ()
        if files.encoder:
            heard = {"input_ids": np.array([prompt]), "attention_mask": np.ones((1, len(prompt)), np.int64)}
            prompt = list(files.start)
    got = list(generator.tokens(prompt, encoder_inputs=heard, max_tokens=args.tokens, stop_tokens=stops))
    shapes = {x.name: x.shape for x in generator.decoder.inputs}  # a file may only name the size of its heads
    steps = list(itertools.islice(reference_steps(files, shapes, prompt, heard, args.as_written), args.tokens))
    steps = list(itertools.takewhile(lambda step: step[0] not in stops, steps))
    wanted, expected = [token for token, _ in steps], np.stack([logits for _, logits in steps])
    actual = logits_when_fed(generator, prompt, heard, wanted)
    error = float(np.max(np.linalg.norm(actual - expected, axis=1) / np.linalg.norm(expected, axis=1)))
    equal = sum(itertools.takewhile(bool, (a == b for a, b in zip(got, wanted, strict=False))))
    passed = got == wanted if args.precision == "fp32" else error <= 1e-2
    result: dict[str, Any] = {"passed": passed, "tokens": len(wanted), "equal": equal, "error": float(f"{error:.2g}")}
    if account := generator.decoder.describe()["weight_quantisation"]:
        measured = float(np.sqrt(np.mean(np.square(actual - expected))) / expected.std())
        passed, same_top = measured <= account["max_error"], int(np.sum(actual.argmax(1) == expected.argmax(1)))
        result |= {"passed": passed, "budget_error": float(f"{measured:.2g}"), "same_top": same_top}
        result["build"] = {name: account[name] for name in account if name == "error" or name.startswith("share")}
    print(json.dumps(result | {"text": generator.tokenizer.decode(got)}))
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
