"""Runs seeded random graphs through Ferrule under --strict, and holds its answers against ONNX Runtime's."""

import argparse
import os
import shlex
import shutil
import sys
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import onnx

from .case import Case
from .generate import generate
from .oracle import PRECISIONS, Precision
from .runner import Runner, Verdict
from .shrink import shrink

BUILD = Path(__file__).resolve().parents[2] / "build"


@dataclass(frozen=True)
class Batch:
    count: int
    operators: Counter[str]
    failures: dict[int, Verdict]


def run_batch(runner: Runner, precision: Precision, seeds: range) -> Batch:
    cases = [generate(seed, precision) for seed in seeds]
    failures = {seed: v for seed, v in zip(seeds, runner.run(cases), strict=True) if v.status != "passed"}
    return Batch(len(cases), Counter(step.node.op_type for case in cases for step in case.steps), failures)


def save_shrunk(runner: Runner, precision: Precision, output: Path, failure: tuple[int, Verdict]) -> str:
    seed, verdict = failure

    def still_fails(smaller: Case) -> bool:
        nonlocal verdict
        found = runner.run([smaller])[0]
        if found.status == verdict.status:
            verdict = found
        return verdict is found

    case = generate(seed, precision)
    if verdict.status != "hung":
        case = shrink(case, still_fails)
    folder = output / f"seed_{seed}"
    shutil.rmtree(folder, ignore_errors=True)
    case.write(folder)
    (folder / "model.txt").write_text(onnx.printer.to_text(case.model()) + "\n")
    operators = " ".join(step.node.op_type for step in case.steps)
    return f"seed {seed} shrinks to {operators}: {verdict.message}\n  {shlex.join(runner.command(folder))}"


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m tools.differential", description=__doc__)
    add = parser.add_argument
    add("--device", default="cpu", help="cpu (the default), cuda, cuda:N or standin")
    add("--seed", type=int, default=0, help="of the first graph; the others count up from it (default 0)")
    add("--count", type=positive, default=1000, help="how many graphs (default 1000)")
    add("--jobs", type=positive, default=len(os.sched_getaffinity(0)), help="processes (default: one a core)")
    add("--precision", choices=PRECISIONS, default="fp32", help="of the engines (default fp32)")
    add("--shrink", type=int, default=5, metavar="N", help="shrink and save the first N failures (default 5)")
    add("--output", type=Path, default=BUILD / "differential", help="where to save them (default build/differential)")
    add("--binary", type=Path, default=BUILD / "ferrule", help="default build/ferrule")
    add("--timeout", type=positive, default=120, metavar="SECONDS", help="for one graph (default 120)")
    add("--coverage", action="store_true", help="print how many nodes of each operator were run")
    add("flags", nargs="*", help="after --: more flags for `ferrule test`")
    arguments = parser.parse_args()
    if arguments.seed < 0:
        parser.error("--seed must not be negative")
    if not os.access(arguments.binary, os.X_OK):
        parser.error(f"cannot run {arguments.binary}: build it, or name another with --binary")
    return arguments


def main() -> int:
    arguments = parse_arguments()
    precision, start = PRECISIONS[arguments.precision], time.monotonic()
    untuned = ["--level", "0"] if arguments.device != "cpu" and "--level" not in arguments.flags else []
    flags = ["--precision", arguments.precision, *untuned, *arguments.flags]
    runner = Runner(arguments.binary.resolve(), arguments.device, flags, arguments.timeout)
    seeds = range(arguments.seed, arguments.seed + arguments.count)
    size = max(1, min(50, len(seeds) // (3 * arguments.jobs)))
    operators: Counter[str] = Counter()
    failures: dict[int, Verdict] = {}
    done = 0
    with ProcessPoolExecutor(arguments.jobs) as pool:
        batches = [seeds[first : first + size] for first in range(0, len(seeds), size)]
        for batch in pool.map(partial(run_batch, runner, precision), batches):
            done += batch.count
            operators += batch.operators
            failures |= batch.failures
            for seed, verdict in batch.failures.items():
                print(f"seed {seed}: {verdict.status}: {verdict.message}", flush=True)
            if sys.stderr.isatty():
                print(f"{done} of {len(seeds)}", end="\r", file=sys.stderr)
        chosen = list(failures.items())[: max(arguments.shrink, 0)]
        for report in pool.map(partial(save_shrunk, runner, precision, arguments.output), chosen):
            print(report, flush=True)
    if arguments.coverage:
        print("\n".join(f"{count:8} {name}" for name, count in operators.most_common()))
    print(f"{operators.total()} nodes of {len(operators)} operators in {time.monotonic() - start:.1f} s")
    print(f"{done - len(failures)} passed, {len(failures)} failed")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
