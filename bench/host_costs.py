"""Time what an engine costs the host: loading it, refitting it, changing shape, and changing addresses.

    python3 bench/host_costs.py [--build FOLDER] [--model FILE] [--precision NAME] [--level N] [--batch N] [--runs N]

The model has one input, whose first extent is a named batch; by default it is torchvision's ResNet-50. The library is
called through ctypes, which adds about a microsecond to each call. Prints one JSON line per case, with its target.
"""

import argparse
import ctypes
import json
import math
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from ctypes import byref, c_char_p, c_float, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any

import onnx

ADDRESS_SETS = 64


class Library:
    """A C library whose functions return 0 for success."""

    def __init__(self, path: str, prefix: str) -> None:
        self.handle, self.prefix = ctypes.CDLL(path), prefix

    def __call__(self, name: str, *arguments: Any) -> None:
        if status := getattr(self.handle, self.prefix + name)(*arguments):
            raise RuntimeError(f"{self.prefix}{name} failed with {status}: {self.reason()}")

    def make(self, name: str, *arguments: Any, first: bool = False) -> c_void_p:
        """Calls a function that returns a handle through its last argument, or its first."""
        made = c_void_p()
        self(name, *((byref(made), *arguments) if first else (*arguments, byref(made))))
        return made

    def reason(self) -> str:
        if not hasattr(self.handle, "ferrule_last_error"):
            return "see cuda.h"
        self.handle.ferrule_last_error.restype = c_char_p
        return str(self.handle.ferrule_last_error().decode())


def default_model(path: Path) -> Path:
    from catalogue import Variant, export, make_network  # only this needs PyTorch

    return export(make_network("resnet50", Variant()), path)


def milliseconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return 1000 * (time.perf_counter() - start)


def report(case: str, **figures: float) -> None:
    print(json.dumps({"case": case, **{name: round(value, 4) for name, value in figures.items()}}), flush=True)


class Rig:
    """One context, with device memory for its largest batch."""

    def __init__(self, ferrule: Library, cuda: Library, engine: c_void_p, description: Any) -> None:
        self.ferrule, self.cuda = ferrule, cuda
        self.context = ferrule.make("context_create", engine)
        self.stream = cuda.make("StreamCreate", 1, first=True)
        self.input, self.largest = description["inputs"][0]["name"].encode(), description["profiles"][0][0]["max"]
        self.ranks = {
            port["name"].encode(): len(port["shape"]) for port in description["inputs"] + description["outputs"]
        }

    def set_batch(self, batch: int) -> None:
        dims = (c_int64 * len(self.largest))(batch, *self.largest[1:])
        self.ferrule("context_set_shape", self.context, self.input, len(dims), dims)

    def allocate(self) -> dict[bytes, c_void_p]:
        """Zeroed memory for each tensor at the present shapes, with room for any element type."""
        addresses = {}
        for name, rank in self.ranks.items():
            dims = (c_int64 * rank)()
            self.ferrule("context_get_shape", self.context, name, dims)
            size = c_size_t(8 * math.prod(dims))
            addresses[name] = self.cuda.make("MemAlloc_v2", size, first=True)
            self.cuda("MemsetD8Async", addresses[name], 0, size, self.stream)
        return addresses

    def enqueue(self, addresses: dict[bytes, c_void_p]) -> None:
        for name, address in addresses.items():
            self.ferrule("context_set_address", self.context, name, address)
        self.ferrule("context_enqueue", self.context, self.stream)

    def wait(self) -> None:
        self.cuda("StreamSynchronize", self.stream)

    def device_milliseconds(self, address_sets: list[dict[bytes, c_void_p]], runs: int) -> float:
        """The median time between back-to-back inferences that go round these addresses."""
        warm_up = len(address_sets) + 3
        events = [self.cuda.make("EventCreate", 0, first=True) for _ in range(warm_up + runs + 1)]
        for number, event in enumerate(events):
            self.enqueue(address_sets[number % len(address_sets)])
            self.cuda("EventRecord", event, self.stream)
        self.wait()
        times, elapsed = [], c_float()
        for start, end in zip(events[warm_up:], events[warm_up + 1 :], strict=False):
            self.cuda("EventElapsedTime", byref(elapsed), start, end)
            times.append(elapsed.value)
        return statistics.median(times)


def time_shape_changes(rig: Rig) -> None:
    rig.set_batch(rig.largest[0])
    addresses = rig.allocate()
    rig.enqueue(addresses)
    times = []
    for batch in range(rig.largest[0] - 1, 0, -1):
        rig.wait()
        start = time.perf_counter()
        rig.set_batch(batch)
        rig.enqueue(addresses)
        times.append(1000 * (time.perf_counter() - start))
    report("first shape change", median_ms=statistics.median(times), max_ms=max(times), target_ms=1)


def time_rotation(rig: Rig, runs: int) -> None:
    rig.set_batch(1)
    address_sets = [rig.allocate() for _ in range(ADDRESS_SETS)]
    fixed, rotating = rig.device_milliseconds(address_sets[:1], runs), rig.device_milliseconds(address_sets, runs)
    report("rotating addresses", fixed_ms=fixed, rotating_ms=rotating, ratio=rotating / fixed, target_ratio=1.05)


def time_loading(ferrule: Library, path: Path) -> None:
    def load() -> None:
        engine = ferrule.make("engine_load", bytes(path), None)
        loaded.append((engine, ferrule.make("context_create", engine)))

    loaded: list[tuple[c_void_p, c_void_p]] = []
    times = [milliseconds(load) for _ in range(3)]
    report("load and create a context", first_ms=times[0], median_ms=statistics.median(times), target_ms=200)
    for engine, context in loaded:
        ferrule.handle.ferrule_context_destroy(context)
        ferrule.handle.ferrule_engine_destroy(engine)


def time_refit(ferrule: Library, engine: c_void_p, path: Path) -> None:
    """With one new weight and no caches. A refit does the same work however many weights change."""
    model = onnx.load(path)
    weight = max(model.graph.initializer, key=lambda tensor: len(tensor.raw_data))
    weight.CopyFrom(onnx.numpy_helper.from_array(-onnx.numpy_helper.to_array(weight), weight.name))
    data = model.SerializeToString()
    changed, options = ferrule.make("model_parse", data, c_size_t(len(data)), None), ferrule.make("options_create")
    for name, value in ((b"cache", b"off"), (b"strict", b"true")):
        ferrule("options_set", options, name, value)
    times = [milliseconds(lambda: ferrule.make("engine_refit", engine, changed, None, 0, options)) for _ in range(3)]
    report("refit, with the guard", first_ms=times[0], median_ms=statistics.median(times), target_ms=1000)


def build(arguments: argparse.Namespace, model: Path, engine: Path) -> Any:
    """Returns the engine's description."""
    data = onnx.load(model, load_external_data=False).graph.input[0]
    rest = "".join(f"x{dim.dim_value}" for dim in data.type.tensor_type.shape.dim[1:])
    shapes = [f"--{end}-shape={data.name}={n}{rest}" for end, n in (("min", 1), ("opt", 1), ("max", arguments.batch))]
    flags = ["--device", "cuda", "--precision", arguments.precision, "--level", str(arguments.level), *shapes]
    binary = arguments.build / "ferrule"
    subprocess.run([binary, "build", model, "-o", engine, "--quiet", *flags], stdout=subprocess.DEVNULL, check=True)
    return json.loads(subprocess.run([binary, "inspect", engine, "--json"], stdout=subprocess.PIPE, check=True).stdout)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--build", type=Path, default=Path("build"), help="holds ferrule and libferrule.so")
    parser.add_argument("--model", type=Path)
    parser.add_argument("--precision", default="fp16")
    parser.add_argument("--level", type=int, default=3)
    parser.add_argument("--batch", type=int, default=32, help="the largest")
    parser.add_argument("--runs", type=int, default=640)
    arguments = parser.parse_args()
    ferrule, cuda = Library(str(arguments.build.resolve() / "libferrule.so"), "ferrule_"), Library("libcuda.so.1", "cu")
    cuda("Init", 0)
    cuda("CtxSetCurrent", cuda.make("DevicePrimaryCtxRetain", 0, first=True))
    with tempfile.TemporaryDirectory() as folder:
        model, path = arguments.model or default_model(Path(folder) / "model.onnx"), Path(folder) / "model.engine"
        description = build(arguments, model, path)
        time_loading(ferrule, path)
        engine = ferrule.make("engine_load", bytes(path), None)
        rig = Rig(ferrule, cuda, engine, description)
        time_shape_changes(rig)
        time_rotation(rig, arguments.runs)
        time_refit(ferrule, engine, model)


if __name__ == "__main__":
    main()
