"""Check Ferrule against ONNX Runtime on models as people download them, built with no flags for their shapes.

    python3 tools/check_published.py [--device cuda] [--arch sm_90,sm_86] [MODEL ...]

Each model is fetched from its publisher, or exported from its published weights. One FP32 engine then runs real inputs
of at least two sizes. A row gives the largest relative L2 error, the time of that build, and the convolutions and
matmuls that a build for each architecture leaves on generic kernels. A row fails if there is one.
"""

import argparse
import json
import logging
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path
from typing import Any

import numpy as np
from published import CASES, Case
from published.case import reference

BUILD = Path(__file__).parent.parent / "build"


def ferrule(args: argparse.Namespace, *arguments: str | Path) -> str:
    done = subprocess.run([args.ferrule, *arguments, "--quiet"], capture_output=True, text=True, check=False)
    if done.returncode:
        raise RuntimeError(f"{arguments[0]} exited with {done.returncode}: {done.stderr.strip()[-500:]}")
    return done.stdout


def measure(case: Case, scratch: Path, args: argparse.Namespace) -> tuple[float, float]:
    """The largest error, and the seconds that the build took."""
    engine, inputs, start = scratch / "model.engine", scratch / "inputs.npz", time.monotonic()
    ferrule(args, "build", case.model, "-o", engine, "--device", args.device, "--precision", "fp32", "--cache", "off")
    seconds, errors = time.monotonic() - start, []
    for feed, wanted in zip(case.feeds, reference(case.model, case.feeds), strict=True):
        arrays: dict[str, Any] = feed
        np.savez(inputs, **arrays)
        report = json.loads(
            ferrule(args, "run", engine, "--device", args.device, "-i", inputs, "-o", scratch, "--json")
        )
        errors.append(case.error([np.load(output["file"]) for output in report["results"][0]["outputs"]], wanted))
    return max(errors), seconds


def generic_products(case: Case, arch: str, args: argparse.Namespace) -> list[str]:
    """The first node of each. The guard is off, since without the GPU it could only simulate the engine."""
    flags = ["--arch", arch, "--precision", "fp16", "--guard", "off", "--level", "0", "--json"]
    kernels = json.loads(ferrule(args, "inspect", case.model, *flags))["kernels"]
    return [f"{arch}: {k['nodes'][0]}" for k in kernels if k["tactic"] in ("generic_conv", "generic_matmul")]


def check(name: str, args: argparse.Namespace) -> tuple[bool, str]:
    case = CASES[name](args.keep)
    with tempfile.TemporaryDirectory() as scratch:
        error, seconds = measure(case, Path(scratch), args)
    slow = [node for arch in args.arch for node in generic_products(case, arch, args)]
    products = ", ".join(slow) or ("none" if args.arch else "not looked for")
    note = f" ({case.note})" if case.note else ""
    row = f"`{name}`{note} | {error:.1e} | {case.limit:.1e} | {seconds:.1f} s | {products}"
    return error <= case.limit and not slow, row


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"of {', '.join(CASES)} (all)")
    parser.add_argument("--ferrule", default=BUILD / "ferrule", metavar="BINARY")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--arch", default="sm_90,sm_86", type=lambda text: [arch for arch in text.split(",") if arch])
    parser.add_argument("--keep", default=BUILD / "models", type=Path, metavar="DIR", help="for downloads and exports")
    args = parser.parse_args()
    for word in {*args.models} - {*CASES}:
        parser.error(f"'{word}' is not a model that this checks")
    return args


def main() -> int:
    args = parse_arguments()
    warnings.filterwarnings("ignore")
    logging.disable(logging.WARNING)
    args.keep.mkdir(parents=True, exist_ok=True)
    print("| Model | Error | Limit | Build | Products on generic kernels | Verdict |\n|---|---|---|---|---|---|")
    failures = 0
    for name in args.models or CASES:
        try:
            passed, row = check(name, args)
        except (OSError, RuntimeError, subprocess.CalledProcessError) as error:
            passed, row = False, f"`{name}` | {error} | | |"
        failures += not passed
        print(f"| {row} | {'pass' if passed else 'FAIL'} |", flush=True)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
