"""Time a Python loop that feeds each step's keys and values back into a 1B Llama, as a user of an Optimum export does.

    python3 bench/decode.py [--level N]

The prompt has 896 tokens, and 256 follow. Prints one JSON line.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path

import torch
from catalogue import Variant, export, make_network
from catalogue.network import convert

import ferrule

PROMPT, STEPS, LONGEST = 896, 256, 4096


def build(level: int) -> ferrule.Engine:
    with torch.device("cuda"):
        network = convert(make_network("llama_1b", Variant()), torch.half)
    shapes: dict[str, list[tuple[int, ...]]] = {
        "ids": [(1, 1), (1, 1), (1, 1024)],
        "positions": [(1, 1), (1, 1), (1, 1024)],
        "mask": [(1, 1), (1, 1024), (1, LONGEST)],
        "past.*": [(1, 8, length, 64) for length in (0, 1023, LONGEST - 1)],
    }
    with tempfile.TemporaryDirectory() as folder:
        return ferrule.build(export(network, Path(folder, "llama.onnx")), precision="fp16", shapes=shapes, level=level)


def ms_per_token(engine: ferrule.Engine) -> float:
    """The prompt's own call is not counted."""
    with torch.device("cuda"):
        cache = [torch.zeros(1, 8, 0, 64).half() for _ in engine.inputs[3:]]
        ids, seen, start = torch.randint(5, 30000, (1, PROMPT)), 0, 0.0
        for step in range(1 + STEPS):
            total = seen + ids.shape[1]
            mask, positions = torch.ones(1, total, dtype=torch.long), torch.arange(seen, total)[None]
            logits, *cache = engine(ids, mask, positions, *cache)
            ids, seen = logits[:, -1].argmax(-1, keepdim=True), total
            ids.item()  # a user reads each token
            start = start if step else time.perf_counter()
    return (time.perf_counter() - start) / STEPS * 1e3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--level", type=int, default=3)
    engine = build(parser.parse_args().level)
    ms_per_token(engine)
    print(json.dumps({"case": "decode", "peer": "ferrule", "ms": round(ms_per_token(engine), 4)}))


if __name__ == "__main__":
    main()
