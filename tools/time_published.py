"""Time two published models whose sizes vary, in FP16 with the guard on and with empty caches. It needs a GPU.

    python3 tools/time_published.py [--ferrule BINARY]

The targets are for an H100: Piper speaks 10 s in 10 ms, Mask R-CNN built for any picture takes at most 1.3 times as
long as built for one size, and each builds in 30 s.
"""

import argparse
import json
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
from check_published import BUILD, ferrule
from published import speech, vision
from published.case import Feed, reference


def build_and_time(name: str, model: Path, feed: Feed, args: argparse.Namespace, *flags: str) -> tuple[float, float]:
    """Seconds to build, and milliseconds to run."""
    with tempfile.TemporaryDirectory() as scratch:
        engine, inputs, start = Path(scratch, "model.engine"), Path(scratch, "inputs.npz"), time.monotonic()
        options = ["--device", args.device, "--precision", "fp16", "--cache", scratch, *flags, *args.flags]
        ferrule(args, "build", model, "-o", engine, *options)
        seconds = time.monotonic() - start
        arrays: dict[str, Any] = feed
        np.savez(inputs, **arrays)
        timing = ["--device", args.device, "-i", str(inputs), "--iterations", args.iterations, "--json"]
        milliseconds = json.loads(ferrule(args, "bench", engine, *timing))["median_ms"]
    print(f"{name}: built in {seconds:.1f} s, runs in {milliseconds:.2f} ms", flush=True)
    return seconds, milliseconds


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ferrule", default=BUILD / "ferrule", metavar="BINARY")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--iterations", default="50")
    parser.add_argument("--flags", default="", type=str.split, help="more build options, as in --flags='--level 0'")
    parser.add_argument("--keep", default=BUILD / "models", type=Path, metavar="DIR", help="for downloads and exports")
    args = parser.parse_args()
    args.keep.mkdir(parents=True, exist_ok=True)

    voice, (short, long) = speech.piper(args.keep).model, speech.SENTENCES
    text = speech.piper_feed(" ".join([long, short, short, short]))
    sound = reference(voice, [text])[0][0].size / speech.PIPER_RATE
    piper = build_and_time(f"Piper, {sound:.1f} s of sound", voice, text, args)

    detector = vision.mask_rcnn(args.keep)
    picture = detector.feeds[0]
    shape = "x".join(map(str, picture["image"].shape))
    varying = build_and_time("Mask R-CNN, any size", detector.model, picture, args)
    fixed = build_and_time(f"Mask R-CNN, {shape}", detector.model, picture, args, "--shape", f"image={shape}")

    targets = {
        "Piper within 10 ms": piper[1] <= 10,
        f"any size within 1.3 times of one size ({varying[1] / fixed[1]:.2f})": varying[1] <= 1.3 * fixed[1],
        "builds within 30 s": max(piper[0], varying[0]) <= 30,
    }
    for target, met in targets.items():
        print(f"{'MET' if met else 'MISSED'}: {target}")
    return 0 if all(targets.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
