"""Score a folder of pictures with Ray Data, on a cluster of this machine, and watch the cluster's memory.

    python3 bench/scoring.py ENGINE FOLDER

Prints the memory of all Ray's processes (proportional set size) after each tenth of the pictures. Fails unless each
picture is scored exactly once, and the later tenths take at most 10% more memory than the second.
"""

import argparse
import sys
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil
from ferrule_ray import score_pictures
from ferrule_ray._cluster import private_settings
from ferrule_ray._scoring import EXTENSIONS


def megabytes() -> float:
    total = 0
    for process in [psutil.Process(), *psutil.Process().children(recursive=True)]:
        with suppress(psutil.Error):
            total += process.memory_full_info().pss
    return total / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("engine")
    parser.add_argument("folder", type=lambda text: Path(text).resolve())
    args = parser.parse_args()
    files = [str(path) for path in args.folder.rglob("*") if path.suffix[1:].lower() in EXTENSIONS]
    seen, memory, unreadable = Counter[str](), list[float](), 0
    with private_settings():
        import ray

        ray.init("local", include_dashboard=False)
        start = time.perf_counter()
        for batch in score_pictures(args.engine, args.folder).iter_batches(batch_size=max(len(files) // 10, 1)):
            seen.update(batch["path"])
            unreadable += sum(map(bool, batch["error"]))
            memory.append(megabytes())
            print(f"{seen.total()} pictures, {time.perf_counter() - start:.0f} s, {memory[-1]:.0f} MB", flush=True)
        ray.shutdown()
    print(f"{len(files)} files, {len(seen)} scored, {seen.total() - len(seen)} repeats, {unreadable} unreadable")
    if seen != Counter(files):
        sys.exit("not every picture was scored exactly once")
    if len(memory) > 2 and max(memory[2:]) > 1.1 * memory[1]:
        sys.exit("the memory grew")


if __name__ == "__main__":
    main()
