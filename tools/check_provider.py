"""Check published networks through the ONNX Runtime provider against ONNX Runtime's CPU provider.

    python3 tools/check_provider.py [--library FILE] [--device cuda] [NETWORK ...]

Each network is loaded twice with one engine cache, and runs inputs of two sizes in FP32. A line gives where its nodes
ran and the largest relative L2 error, whose limit is 1e-4. The second load must leave the cache as it was.
"""

import argparse
import json
import sys
import tempfile
import time
import warnings
from collections import Counter
from pathlib import Path

import onnxruntime as ort
from catalogue import PUBLISHED, Variant, export, make_network
from check_models import LIMITS, relative_error

PROVIDER = "FerruleExecutionProvider"


def check(name: str, device: str, folder: Path) -> bool:
    model, cache = folder / "model.onnx", folder / "engines"
    network = make_network(name, Variant(pretrained=True))
    export(network, model, "torchscript", 17)
    feeds = [{key: x.numpy() for key, x in sample.items()} for sample in network.samples]
    reference = ort.InferenceSession(model, providers=["CPUExecutionProvider"])
    wanted = [y for feed in feeds for y in reference.run(None, feed)]
    passed, earlier = True, None
    for _ in range(2):
        options = ort.SessionOptions()
        options.enable_profiling, options.profile_file_prefix = True, str(folder / "profile")
        devices = [each for each in ort.get_ep_devices() if each.ep_name == PROVIDER]
        options.add_provider_for_devices(devices, {"device": device, "precision": "fp32", "engine_cache": str(cache)})
        start = time.perf_counter()
        session = ort.InferenceSession(model, options, enable_fallback=False)
        error = max(map(relative_error, [y for feed in feeds for y in session.run(None, feed)], wanted))
        seconds = time.perf_counter() - start
        events = json.loads(Path(session.end_profiling()).read_text())
        nodes = {event["name"]: event["args"]["provider"] for event in events if event["cat"] == "Node"}
        files = {path: path.stat().st_ino for path in cache.iterdir()}  # a build replaces its file
        built = len(files.items() - (earlier or {}).items())
        print(f"{name}: error {error:.1e}, {built} built, {seconds:.1f} s, {dict(Counter(nodes.values()))}", flush=True)
        passed &= error <= LIMITS["fp32"] and PROVIDER in nodes.values() and (earlier is None or not built)
        earlier = files
    return passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--library", type=Path, default=Path("build/libferrule_onnxruntime.so"))
    parser.add_argument("--device", default="cpu")
    parser.add_argument("networks", nargs="*", default=["minilm", "detr"], help=", ".join(sorted(PUBLISHED)))
    args = parser.parse_args()
    warnings.filterwarnings("ignore")
    ort.register_execution_provider_library("ferrule", str(args.library.resolve()))
    failed = []
    for name in args.networks:
        with tempfile.TemporaryDirectory() as folder:
            failed += [] if check(name, args.device, Path(folder)) else [name]
    sys.exit(f"failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
