"""Time a Python loop that decodes with its state in place, and reads each token on the host.

    python3 bench/generate.py [--size 1b|7b] [--batch N ...] [--bits 4|8 | --weight-bits 4|8] [--fused] [--kernels]
                              [--model FILE]

Each row's prompt has 896 tokens, and 256 follow. The decoder is seeded and in FP16, unless a file is given whose inputs
are the tokens, a mask, perhaps the positions, and the caches. One engine is built, with empty caches, and one JSON line
is printed for each batch. Its `step_error` compares the last step's logits with those of the same tokens as a prompt.
"""

import argparse
import json
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from seeded_decoders import SIZES, Decoder, write_decoder

import ferrule

PROMPT, STEPS, CAPACITY, TUNED_PAST = 896, 256, 4096, 1023
DEVICE = "cuda"


def profiles(model: ferrule.Model, batches: list[int]) -> list[dict[str, Any]]:
    """One for a single row's prompt and steps, and one for the steps of each larger batch."""
    ids, past = model.inputs[0], next(info for info in model.inputs if len(info.shape or ()) == 4)
    _, heads, _, depth = past.shape or ()
    return [
        {
            ids.name: [(rows, 1), (rows, 1), (rows, PROMPT if rows == 1 else 1)],
            past.name: [(rows, heads, length, depth) for length in (0, TUNED_PAST, CAPACITY - 1)],
        }
        for rows in sorted({1, *batches})
    ]


def read_prompt(state: ferrule.State, ids: torch.Tensor, row: int) -> torch.Tensor:
    """The logits after one row's tokens."""
    for chunk, positions in zip(ids.split(PROMPT), torch.arange(len(ids), device=DEVICE).split(PROMPT), strict=True):
        feed = chunk[None], torch.ones_like(chunk)[None], positions[None]
        logits = state(*feed[: len(state.inputs)], first_row=row)[0]
    return logits[0, -1].float()


def decode(state: ferrule.State) -> dict[str, float]:
    """The prompts' own calls are not timed."""
    state.reset()
    prompts, count = torch.randint(5, 500, (state.rows, PROMPT), device=DEVICE), len(state.inputs)
    ids = torch.stack([read_prompt(state, prompt, row).argmax() for row, prompt in enumerate(prompts)])[:, None]
    mask, positions = torch.ones_like(ids), torch.full_like(ids, PROMPT)
    chosen = [ids.tolist()]
    start = time.perf_counter()
    for _ in range(STEPS):
        logits = state(*(ids, mask, positions)[:count])[0]
        ids = logits.argmax(-1)
        positions += 1
        chosen.append(ids.tolist())
    elapsed = time.perf_counter() - start
    state.reset()
    fed = prompts.new_tensor([step[-1][0] for step in chosen[:-1]])
    whole = read_prompt(state, torch.cat([prompts[-1], fed]), 0)
    error = float((logits[-1, -1] - whole).norm() / whole.norm())
    state.synchronize()
    return {"ms": round(elapsed / STEPS * 1e3, 4), "step_error": float(f"{error:.2g}")}


def copy_bytes_per_second() -> float:
    """Read and written together."""
    source, target = torch.empty(2, 1 << 30, dtype=torch.uint8, device=DEVICE)
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    target.copy_(source)
    start.record()
    for _ in range(10):
        target.copy_(source)
    end.record()
    end.synchronize()
    return float(20 * source.numel() / start.elapsed_time(end) * 1e3)


def measure(engine: ferrule.Engine, rows: int) -> dict[str, float]:
    with engine.create_state(rows, CAPACITY) as state:
        decode(state)
        free = torch.cuda.mem_get_info()[0]
        return decode(state) | {"memory_growth": free - torch.cuda.mem_get_info()[0]}


def print_kernels(engine: ferrule.Engine, profile: int) -> None:
    """One step at the tuned shapes, without Python."""
    context, kinds = engine.create_context(), defaultdict(list)
    context.set_profile(profile)
    timing = context.time(iterations=20, warm_up_ms=0, per_kernel=True)
    for kernel in timing["kernels"]:
        kinds[kernel["tactic"], kernel["configuration"], *kernel["outputs"][:1]].append(kernel["median_ms"] * 1e3)
    print(f"  {timing['median_ms']:.4f} ms on the device, in {len(timing['kernels'])} kernels")
    for kind, times in sorted(kinds.items(), key=lambda item: -sum(item[1])):
        print(f"  {len(times):3} x {np.mean(times):6.1f} us ", *kind, flush=True)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--size", choices=SIZES, default="1b")
    parser.add_argument("--batch", type=int, nargs="+", default=[1])
    parser.add_argument("--bits", type=int, choices=[4, 8], default=0, help="quantise all products, in blocks of 32")
    parser.add_argument("--weight-bits", type=int, choices=[4, 8], help="have Ferrule quantise the FP16 weights")
    parser.add_argument("--max-error", type=float, default=1, help="the budget for that; the default widens nothing")
    parser.add_argument("--fused", action="store_true", help="spell it as onnxruntime-genai does")
    parser.add_argument("--kernels", action="store_true", help="also list where a step's time goes")
    parser.add_argument("--model", type=Path)
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    sizes: dict[str, Any] = SIZES[arguments.size]
    decoder = Decoder(**sizes, dtype=np.float16, fused=arguments.fused, bits=arguments.bits)
    with tempfile.TemporaryDirectory() as folder:
        path = arguments.model or write_decoder(decoder, Path(folder))
        start, model = time.perf_counter(), ferrule.Model(path)
        shapes = profiles(model, arguments.batch)
        options: dict[str, Any] = {"precision": "fp16", "state": "auto", "cache": Path(folder, "cache")}
        if arguments.weight_bits:
            options |= {"weight_bits": arguments.weight_bits, "max_error": arguments.max_error}
        engine = ferrule.build(model, shapes=shapes, **options)
        built = time.perf_counter() - start
    about = engine.describe()
    print(f"built in {built:.1f} s: {about['verdict']['summary']}", flush=True)
    for rows in arguments.batch:
        result: dict[str, Any] = {"case": "generate", "batch": rows, "build_s": round(built, 1)}
        result |= measure(engine, rows) | {"guard": about["verdict"]["status"], "weight_bytes": about["weight_bytes"]}
        if not arguments.model:
            products = about["weight_bytes"] - 2 * decoder.vocabulary * decoder.width
            share = products / result["ms"] * 1e3 / copy_bytes_per_second()
            result |= {"product_bytes": products, "share_of_copy_bandwidth": round(share, 3)}
        print(json.dumps(result), flush=True)
        if arguments.kernels:
            print_kernels(engine, sorted({1, *arguments.batch}).index(rows))


if __name__ == "__main__":
    main()
