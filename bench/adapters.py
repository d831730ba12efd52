"""Time a model through ONNX Runtime and through torch.compile beside `ferrule bench`, and weigh their device memory.

    python3 bench/adapters.py [--build DIR] [--export DIR] [--paths onnxruntime,torch] [MODEL:BATCH]

A MODEL is one of the catalogue's. Each path gets it in FP32 and builds in FP16, with inputs and outputs on the device.
Prints one JSON line per path, and fails if one misses a target:
  ms           per call, back to back. An ONNX Runtime call waits for the GPU, and a PyTorch call with integers does
  waiting_ms   the median when each call is waited for
  of_bench     ms over that of `ferrule bench`; the target is 1.1
  device_mb    how far the card's free memory fell from before the build; nothing else may be using the card
  copies       that, less the engine's weights, inputs and outputs, over its activations; the target is below 1.5
  error        the outputs' relative distance from eager PyTorch's; the target is 0.02
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from catalogue import Variant, export, make_network

CALLS = 200
ON_GPU = {"device_type": "gpu", "device_id": 0, "vendor_id": 0x10DE}
# One inference, and a function that fetches its first output.
Runner = tuple[Callable[[], Any], Callable[[], Any]]


def through_onnxruntime(build: Path, model: Path, inputs: list[Any]) -> Runner:
    import onnxruntime as ort

    ort.register_execution_provider_library("ferrule", str(build.resolve() / "libferrule_onnxruntime.so"))
    options = ort.SessionOptions()
    devices = [device for device in ort.get_ep_devices() if device.ep_name == "FerruleCudaExecutionProvider"]
    options.add_provider_for_devices(devices, {"precision": "fp16", "strict": "true"})
    session = ort.InferenceSession(model, options, enable_fallback=False)
    feed = {info.name: x.cpu().numpy() for info, x in zip(session.get_inputs(), inputs, strict=True)}
    binding = session.io_binding()
    for name, x in feed.items():
        binding.bind_ortvalue_input(name, ort.OrtValue.ortvalue_from_numpy(x, **ON_GPU))
    for info in session.get_outputs():
        result = ort.OrtValue.ortvalue_from_shape_and_type(info.shape, np.float32, **ON_GPU)
        binding.bind_ortvalue_output(info.name, result)
    return lambda: session.run_with_iobinding(binding), lambda: binding.copy_outputs_to_cpu()[0]


def through_torch(run: Callable[..., Any], inputs: list[Any]) -> Runner:
    from ferrule_torch import backend

    compiled = torch.compile(run, backend=backend, options={"precision": "fp16", "strict": True})
    return lambda: compiled(*inputs), lambda: compiled(*inputs).cpu().numpy()


def timed_ms(call: Callable[[], Any], count: int) -> float:
    start = time.perf_counter()
    for _ in range(count):
        call()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) * 1e3 / count


def measure(prepare: Callable[[], Runner], expected: Any, bench: dict[str, Any]) -> dict[str, float]:
    torch.cuda.empty_cache()
    free, start = torch.cuda.mem_get_info()[0], time.perf_counter()
    call, fetch = prepare()
    call()
    setup = time.perf_counter() - start
    timed_ms(call, CALLS // 4)
    ms = timed_ms(call, CALLS)
    waiting = statistics.median(timed_ms(call, 1) for _ in range(CALLS))
    taken = free - torch.cuda.mem_get_info()[0]
    return {
        "ms": ms,
        "waiting_ms": waiting,
        "of_bench": ms / bench["median_ms"],
        "device_mb": taken / 1e6,
        "copies": (taken - bench["weight_bytes"] - bench["io_bytes"]) / bench["activation_bytes"],
        "error": float(np.linalg.norm(fetch() - expected) / np.linalg.norm(expected)),
        "setup_s": setup,
    }


def show(path: str, figures: dict[str, float]) -> None:
    print(json.dumps({"path": path, **{name: round(value, 4) for name, value in figures.items()}}), flush=True)


def compare_paths(args: argparse.Namespace, folder: Path) -> bool:
    name, batch = args.case.split(":")
    model = folder / f"{name}_{batch}.onnx"
    with torch.device("cuda"):
        network = make_network(name, Variant(batch=int(batch)))
    if not model.exists():
        export(network, model)
    command = [args.build / "ferrule", "bench", model, "--device", "cuda", "--precision", "fp16", "--strict", "--json"]
    bench = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    sizes = {f"{part}_mb": bench[f"{part}_bytes"] / 1e6 for part in ("device", "activation", "weight", "io")}
    show("ferrule bench", {"ms": bench["median_ms"], **sizes})

    run, inputs = network.call, list(network.samples[0].values())
    expected = run(*inputs).cpu().numpy()
    paths = {
        "onnxruntime": lambda: through_onnxruntime(args.build, model, inputs),
        "torch": lambda: through_torch(run, inputs),
    }
    met = True
    for path in args.paths:
        figures = measure(paths[path], expected, bench)
        show(path, figures)
        met &= figures["of_bench"] <= 1.1 and figures["copies"] < 1.5 and figures["error"] <= 0.02
    return met


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--build", type=Path, default=Path("build"), help="holds ferrule and the provider")
    parser.add_argument("--export", metavar="DIR", help="keep the ONNX file in this existing folder, and reuse it")
    parser.add_argument("--paths", default="onnxruntime,torch", type=lambda text: text.split(","))
    parser.add_argument("case", nargs="?", default="resnet50:32")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
        sys.exit(0 if compare_paths(args, Path(args.export or scratch)) else "a target was missed")


if __name__ == "__main__":
    main()
