"""Check Ferrule against ONNX Runtime on full-size networks, as PyTorch exports them.

    python3 tools/check_models.py [--device cuda --precision fp32,fp16] [--pretrained] [NETWORK ...]

Each network gets one engine for each precision, built with --strict, which then runs inputs of several sizes. A line
gives the largest relative L2 error of any output on any of them. The limits are 1e-4 in FP32, 1e-2 in TF32 and FP16,
and 8e-2 in BF16. Without --pretrained nothing is downloaded. Without ONNX Runtime, PyTorch is the reference.
"""

import argparse
import importlib.util
import json
import logging
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
from catalogue import CHECKED, PUBLISHED, Network, Variant, export, make_network
from numpy.typing import NDArray

Array = NDArray[Any]
LIMITS = {"fp32": 1e-4, "tf32": 1e-2, "fp16": 1e-2, "bf16": 8e-2}
FEWEST_DETECTIONS = 10


def relative_error(got: Array, wanted: Array) -> float:
    if got.shape != wanted.shape or not np.isfinite(got).all():
        return np.inf
    return float(np.linalg.norm(got.astype(np.float64) - wanted) / max(float(np.linalg.norm(wanted)), 1e-30))


def detection_error(got: list[Array], wanted: list[Array], exact: bool) -> float:
    """Rounding reorders near-equal scores, so each detection is held against the nearest box of its class.

    It also decides which ones make the cut, so in the lower precisions only the best are looked for.
    """
    boxes, scores, labels = (array if exact else array[:FEWEST_DETECTIONS] for array in wanted)
    if len(got[0]) != len(wanted[0]) or len(boxes) < FEWEST_DETECTIONS:
        return np.inf
    distances = np.linalg.norm(boxes[:, None] - got[0], axis=2) + np.where(labels[:, None] == got[2], 0, np.inf)
    if not np.isfinite(distances.min(axis=1)).all():
        return np.inf
    nearest = distances.argmin(axis=1)
    return max(relative_error(got[0][nearest], boxes), relative_error(got[1][nearest], scores))


def worst_error(name: str, got: list[Array], wanted: list[Array], exact: bool) -> float:
    if name == "ssdlite":
        return max(detection_error(got[:3], wanted[:3], exact), *map(relative_error, got[3:], wanted[3:]))
    return max(relative_error(a, b) for a, b in zip(got, wanted, strict=True))


# ---- Preparing a folder: model.onnx, inputs_N.npz, outputs_N.npz, and last of all case.json ----


def torch_outputs(network: Network, sample: int) -> list[Array]:
    with torch.no_grad():
        outputs = network.call(*network.samples[sample].values())
    return [output.numpy() for output in (outputs if isinstance(outputs, tuple) else (outputs,))]


def reference_outputs(network: Network, model: Path) -> tuple[str, list[list[Array]]]:
    if not importlib.util.find_spec("onnxruntime"):
        return "PyTorch", [torch_outputs(network, sample) for sample in range(len(network.samples))]
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = torch.get_num_threads()
    options.log_severity_level = 3
    runner = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    feeds = ({name: tensor.numpy() for name, tensor in sample.items()} for sample in network.samples)
    return "ONNX Runtime", [runner.run(None, feed) for feed in feeds]


def shape_flags(network: Network) -> list[str]:
    flags = []
    for name in network.dynamic:
        shapes = np.array([sample[name].shape for sample in network.samples])
        for flag, shape in (("--min-shape", shapes.min(0)), ("--opt-shape", shapes[0]), ("--max-shape", shapes.max(0))):
            flags += [flag, f"{name}={'x'.join(map(str, shape))}"]
    return flags


def load(name: str, args: argparse.Namespace) -> Network:
    warnings.filterwarnings("ignore")
    logging.disable(logging.WARNING)
    torch.set_num_threads(max(len(os.sched_getaffinity(0)) // args.jobs, 1))
    return make_network(name, Variant(args.pretrained, args.small, args.attention))


def prepare(name: str, args: argparse.Namespace) -> Path:
    weights = "pretrained" if args.pretrained and name in PUBLISHED else "small" if args.small else "random"
    folder = Path(args.keep, f"{name}_{weights}_{args.attention}_{args.exporter}_{args.opset}")
    if (folder / "case.json").exists():
        return folder
    folder.mkdir(parents=True, exist_ok=True)
    network = load(name, args)
    export(network, folder / "model.onnx", args.exporter, args.opset)
    reference, outputs = reference_outputs(network, folder / "model.onnx")
    for index, sample in enumerate(network.samples):
        arrays: dict[str, Any] = {key: tensor.numpy() for key, tensor in sample.items()}
        np.savez(folder / f"inputs_{index}.npz", **arrays)
        np.savez(folder / f"outputs_{index}.npz", *outputs[index])
    case = {"weights": weights, "reference": reference, "samples": len(outputs), "flags": shape_flags(network)}
    (folder / "case.json").write_text(json.dumps(case))
    return folder


# ---- Checking ----


def ferrule(args: argparse.Namespace, *arguments: str | Path) -> str:
    command = [args.ferrule, *arguments, "--device", args.device, "--quiet"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        raise RuntimeError(f"{arguments[0]} exited with {done.returncode}: {done.stderr.strip()[-500:]}")
    return done.stdout


def check(name: str, folder: Path, precision: str, args: argparse.Namespace) -> tuple[bool, str]:
    case = json.loads((folder / "case.json").read_text())
    errors = []
    with tempfile.TemporaryDirectory() as scratch:
        engine, start = Path(scratch, "model.engine"), time.monotonic()
        flags = ["--strict", "--precision", precision, *case["flags"], *args.flags]
        ferrule(args, "build", folder / "model.onnx", "-o", engine, *flags)
        seconds = time.monotonic() - start
        for index in range(case["samples"]):
            inputs = folder / f"inputs_{index}.npz"
            report = json.loads(ferrule(args, "run", engine, "--input", inputs, "--output-dir", scratch, "--json"))
            got = [np.load(output["file"]) for output in report["results"][0]["outputs"]]
            wanted = list(np.load(folder / f"outputs_{index}.npz").values())
            errors.append(worst_error(name, got, wanted, precision == "fp32"))
    text = f"error {max(errors):.1e} against {case['reference']}, {case['weights']} weights, built in {seconds:.0f} s"
    return max(errors) <= LIMITS[precision], text


def check_network(name: str, args: argparse.Namespace) -> list[tuple[bool, str]]:
    folder = prepare(name, args)
    results = []
    for precision in args.precision:
        try:
            passed, text = check(name, folder, precision, args)
        except RuntimeError as error:
            passed, text = False, str(error)
        results.append((passed, f"{precision} on {args.device}: {text}"))
    return results


def ablate_network(name: str, args: argparse.Namespace) -> list[tuple[bool, str]]:
    """Show that the check is sensitive: zero each layer's weights in turn, and find the one that matters least."""
    network = load(name, args)
    used: dict[str, Any] = {}
    for path, module in network.model.named_modules():
        if any(parameter.ndim > 1 for parameter in module.parameters(recurse=False)):
            module.register_forward_hook(lambda layer, *_, path=path: used.update({path: layer}))
    wanted, changes = torch_outputs(network, -1), {}
    for path, layer in list(used.items()):
        saved = [(parameter, parameter.data) for parameter in layer.parameters(recurse=False)]
        for parameter, data in saved:
            parameter.data = torch.zeros_like(data)
        changes[path] = worst_error(name, torch_outputs(network, -1), wanted, True)
        for parameter, data in saved:
            parameter.data = data
    limit, weakest = max(LIMITS[precision] for precision in args.precision), min(changes, key=changes.__getitem__)
    unseen = sum(change <= limit for change in changes.values())
    return [(not unseen, f"{unseen} of {len(changes)} layers go unseen; least is {weakest}, {changes[weakest]:.1e}")]


def export_network(name: str, args: argparse.Namespace) -> list[tuple[bool, str]]:
    return [(True, str(prepare(name, args)))]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("networks", nargs="*", metavar="NETWORK", help=f"of {', '.join(CHECKED)} (all)")
    parser.add_argument("--ferrule", default=Path(__file__).parent.parent / "build" / "ferrule", metavar="BINARY")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--precision", default="fp32", type=lambda text: text.split(","), help="one, or a list")
    parser.add_argument("--flags", default="", type=str.split, help="more build options, as in --flags='--level 0'")
    parser.add_argument("--pretrained", action="store_true", help="fetch published weights where there are any")
    parser.add_argument("--small", action="store_true", help="cut transformers down to two narrow layers")
    parser.add_argument("--attention", default="sdpa", choices=("sdpa", "eager"))
    parser.add_argument("--exporter", default="torchscript", choices=("torchscript", "dynamo"))
    parser.add_argument("--opset", type=int, help="17 for torchscript, 18 for dynamo")
    parser.add_argument("--keep", metavar="DIR", help="keep the exports here, and use those that are")
    parser.add_argument("--jobs", type=int, default=max(len(os.sched_getaffinity(0)) // 2, 1))
    instead = parser.add_mutually_exclusive_group()
    instead.add_argument("--export-only", dest="work", action="store_const", const=export_network)
    instead.add_argument(
        "--ablate", dest="work", action="store_const", const=ablate_network, help=ablate_network.__doc__
    )
    args = parser.parse_args()
    for word in {*args.networks} - {*CHECKED} | {*args.precision} - {*LIMITS}:
        parser.error(f"'{word}' is not a network or a precision that this checks")
    args.opset = args.opset or (18 if args.exporter == "dynamo" else 17)
    return args


def main() -> int:
    args = parse_arguments()
    counts = {True: 0, False: 0}
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as scratch, ProcessPoolExecutor(args.jobs, context) as pool:
        args.keep = args.keep or scratch
        futures = {name: pool.submit(args.work or check_network, name, args) for name in args.networks or CHECKED}
        for name, future in futures.items():
            error = future.exception()
            for passed, text in [(False, repr(error)[:500])] if error else future.result():
                counts[passed] += 1
                print(f"{'PASS' if passed else 'FAIL'} {name} {text}", flush=True)
    print(f"{counts[True]} passed, {counts[False]} failed")
    return 1 if counts[False] else 0


if __name__ == "__main__":
    sys.exit(main())
