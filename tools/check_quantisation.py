"""Checks the accuracy and the speed of INT8 and FP8 engines on a GPU. It needs no network.

    tools/check_quantisation.py CHECK... [--classifier MODEL --calibration DIR --evaluation DIR]

Each line of the result starts with PASS or FAIL. The limits on time are those for an H100.
"""

import argparse
import itertools
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnxruntime import quantization
from seeded_networks import Array, bert, resnet, resnet18

Finding = tuple[bool, str]


class Bench:
    """The binary under test, and a folder for its files."""

    def __init__(self, arguments: argparse.Namespace, folder: Path) -> None:
        self.arguments, self.folder = arguments, folder

    def ferrule(self, *words: Any) -> tuple[Any, str]:
        command = [self.arguments.ferrule, *map(str, words), "--device", self.arguments.device, "--json"]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        if done.returncode:
            raise RuntimeError(f"{' '.join(command)}: {done.stderr[-1000:]}")
        return json.loads(done.stdout), done.stderr

    def path(self, suffix: str = "") -> Path:
        return Path(tempfile.mkdtemp(dir=self.folder)) / f"file{suffix}"

    def save(self, value: onnx.ModelProto | Array) -> Path:
        if isinstance(value, onnx.ModelProto):
            onnx.save(value, path := self.path(".onnx"))
        else:
            np.save(path := self.path(".npy"), value)
        return path

    def build(self, model: Path, precision: str, *flags: Any) -> Any:
        """The build's report, with its "engine" and its "log"."""
        engine = self.path(".engine")
        more = self.arguments.flags.split()
        report, log = self.ferrule("build", model, "-o", engine, "--precision", precision, "--strict", *flags, *more)
        return report | {"engine": engine, "log": log}

    def milliseconds(self, built: Any) -> float:
        return float(self.ferrule("bench", built["engine"])[0]["median_ms"])

    def run(self, built: Any, inputs: Path) -> list[Array]:
        """The first output for each file."""
        results = self.ferrule("run", built["engine"], "--input", inputs, "-o", self.path())[0]["results"]
        return [np.load(result["outputs"][0]["file"]) for result in results]

    def size(self, full: int, small: int) -> int:
        return small if self.arguments.small else full


def reference(model: Path, feeds: list[dict[str, Array]], as_written: bool = False) -> list[Array]:
    options = onnxruntime.SessionOptions()
    if as_written:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1 if len(feeds) > 1 else 0
    runner = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    with ThreadPoolExecutor() as pool:
        return list(pool.map(lambda feed: runner.run(None, feed)[0], feeds))


def noise(count: int, side: int, seed: int) -> Array:
    return np.random.default_rng(seed).standard_normal((count, 3, side, side), np.float32)


def check_classifiers(bench: Bench) -> Iterator[Finding]:
    """`best` keeps each classifier's top class. The first is also timed against FP16."""
    given = bench.arguments
    if not (given.classifier and given.calibration and given.evaluation):
        raise RuntimeError("it needs --classifier, --calibration and --evaluation")
    shape = ["--shape", f"{bench.size(32, 1)}x3x224x224"]
    for model in given.classifier:
        best = bench.build(model, "best", "--samples", given.calibration, *shape)
        account = best["quantisation"]
        yield best["build_s"] <= 90, f"{model.name}: calibrated, searched and built in {best['build_s']:.0f} s"
        score = bench.ferrule("eval", best["engine"], "--samples", given.evaluation, "--model", model)[0]
        yield (
            score["agreeing"] >= 0.94 * score["classified"] and account["share_in_8_bits"] >= 0.8,
            f"{model.name}: FP32's top class on {score['agreeing']} of {score['classified']}, with "
            f"{account['share_in_8_bits']:.1%} in 8 bits; top-1 {score['top1']} against {score['source_top1']}",
        )
        if model == given.classifier[0]:
            wide = bench.build(model, "fp16", "--samples", given.calibration, *shape)
            ours, half = bench.milliseconds(best), bench.milliseconds(wide)
            yield half >= 1.4 * ours, f"{model.name}: {ours:.3f} ms, {half / ours:.2f} times as fast as FP16"


def check_ranged(bench: Bench) -> Iterator[Finding]:
    """`best` for batches 32 to 400 builds quickly, keeps the top class, and gains on a mobile network too."""
    given = bench.arguments
    if not (given.classifier and given.calibration and given.evaluation):
        raise RuntimeError("it needs --classifier, --calibration and --evaluation")
    batches = {"min": bench.size(32, 1), "opt": bench.size(128, 2), "max": bench.size(400, 4)}
    shapes = [f"--{end}-shape={batch}x3x224x224" for end, batch in batches.items()]
    samples = "--samples", given.calibration  # without them, FP16 is slowed by making room for pixels up to 255
    for model in given.classifier:
        best = bench.build(model, "best", *samples, *shapes)
        yield best["build_s"] <= 40, f"{model.name}: calibrated, searched and built in {best['build_s']:.0f} s"
        score = bench.ferrule("eval", best["engine"], "--samples", given.evaluation, "--model", model)[0]
        agreeing, count = score["agreeing"], score["classified"]
        yield agreeing >= 0.97 * count, f"{model.name}: FP32's top class on {agreeing} of {count}"
        ours, half = bench.milliseconds(best), bench.milliseconds(bench.build(model, "fp16", *samples, *shapes))
        yield half >= 1.15 * ours, f"{model.name}: {ours:.3f} ms, {half / ours:.2f} times as fast as FP16"


def check_int8(bench: Bench, batch: int, limit_ms: float) -> Iterator[Finding]:
    side = bench.size(224, 32)
    model = bench.save(resnet([3, 4, 6, 3], bench.size(batch, 2), side=side))
    narrow = bench.build(model, "int8", "--samples", bench.save(noise(16, side, 1)))
    ours = bench.milliseconds(narrow)
    text = f"{narrow['quantisation']['share_in_8_bits']:.1%} in 8 bits; {narrow['verdict']['summary']}"
    yield ours <= limit_ms, f"ResNet-50 at batch {batch} in INT8: {ours:.3f} ms, {text}"
    half = bench.build(model, "fp16", "--level", 0, "--guard", "off")
    share = narrow["activation_bytes"] / max(half["activation_bytes"], 1)
    yield share <= 0.6, f"ResNet-50 at batch {batch} in INT8: {share:.0%} of FP16's activation memory"


def check_outliers(bench: Bench) -> Iterator[Finding]:
    batch, side = bench.size(50, 2), bench.size(224, 32)
    model, x = bench.save(resnet([3, 8, 36, 3], batch, 0.01, side)), noise(batch, side, 2)
    expected = reference(model, [{"x": x}])[0]
    for samples in ([], ["--samples", str(bench.save(noise(20, side, 1)))]):
        built = bench.build(model, "best", "--level", 0, *samples)
        error = float(np.linalg.norm(bench.run(built, bench.save(x))[0] - expected) / np.linalg.norm(expected))
        if account := built["quantisation"]:
            text = f"{account['share_in_8_bits']:.1%} in 8 bits, budget {account['max_error']}"
            yield error <= account["max_error"], f"ResNet-152 with outliers, calibrated: error {error:.2g}, {text}"
        else:
            good = bool(error <= 1e-2) and not samples and "chose FP16" in built["log"]
            yield good, f"ResNet-152 with outliers, no data: {built['precision']}, error {error:.2g}"


def check_bert(bench: Bench) -> Iterator[Finding]:
    model = bench.save(bert(bench.size(32, 2), bench.size(12, 1)))
    tokens = bench.save(np.random.default_rng(1).integers(0, 1000, (16, 128)))
    ours = bench.milliseconds(bench.build(model, "fp8", "--samples", tokens))
    half = bench.milliseconds(bench.build(model, "fp16"))
    yield half >= 1.3 * ours, f"BERT-base at batch 32 in FP8: {ours:.3f} ms, {half / ours:.2f} times as fast as FP16"


def check_embeddings(bench: Bench) -> Iterator[Finding]:
    """Each sentence's mean over its tokens. Half of the files calibrate, and the other half are compared."""
    given = bench.arguments
    if not (given.embedder and given.sentences):
        raise RuntimeError("it needs --embedder and --sentences")
    files = sorted(given.sentences.glob("*.npz"))
    halves = [bench.path(), bench.path()]
    for index, file in enumerate(files):
        halves[index % 2].mkdir(exist_ok=True)
        (halves[index % 2] / f"{index}.npz").write_bytes(file.read_bytes())
    feeds = [dict(np.load(file)) for file in files[1::2]]
    shapes = [f"--shape={name}={'x'.join(map(str, value.shape))}" for name, value in feeds[0].items()]
    built, cosines = bench.build(given.embedder, "fp8", "--samples", halves[0], *shapes), []
    for feed, ours, theirs in zip(feeds, bench.run(built, halves[1]), reference(given.embedder, feeds), strict=True):
        a, b = ((states * feed["attention_mask"][..., None]).sum(axis=1) for states in (ours, theirs))
        cosines += list((a * b).sum(axis=1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1))
    yield min(cosines) >= 0.99, f"{given.embedder.name} in FP8: least cosine {min(cosines):.4f} of {len(cosines)}"


def quantised_by_onnxruntime(bench: Bench, form: str, codes: str) -> Path:
    class Reader(quantization.CalibrationDataReader):
        feeds = ({"x": noise(1, 32, seed)} for seed in range(10, 26))

        def get_next(self) -> Any:
            return next(self.feeds, None)

    kind, path = quantization.QuantType[codes], bench.path(".onnx")
    options = {"quant_format": quantization.QuantFormat[form], "activation_type": kind, "weight_type": kind}
    quantization.quantize_static(bench.save(resnet18()), path, Reader(), per_channel=codes == "QInt8", **options)
    return path


def check_given(bench: Bench) -> Iterator[Finding]:
    """ResNet-18s that come quantised match ONNX Runtime, and multiply in 8 bits.

    One code that falls the other way changes many in later layers, so the limit is a few percent.
    """
    models = {f"scales along axis {axis}": bench.save(resnet18(axis)) for axis in (1, 3)}
    for form, codes in itertools.product(("QDQ", "QOperator"), ("QInt8", "QUInt8")):
        models[f"ONNX Runtime's {form} with {codes}"] = quantised_by_onnxruntime(bench, form, codes)
    models |= {path.name: path for path in bench.arguments.quantised}
    pictures, folder = [noise(1, 32, seed) for seed in range(8)], bench.path()
    folder.mkdir()
    for index, picture in enumerate(pictures):
        np.save(folder / f"{index}.npy", picture)
    for name, model in models.items():
        built = bench.build(model, "tf32")
        expected = np.stack(reference(model, [{"x": picture} for picture in pictures], as_written=True))
        error = np.linalg.norm(np.stack(bench.run(built, folder)) - expected) / np.linalg.norm(expected)
        wide = [layer["reason"] for layer in built["quantisation"]["layers"] if layer["reason"]]
        narrow = sum(bool({"i8", "u8"} & set(kernel["configuration"].split())) for kernel in built["kernels"])
        yield (
            bool(error <= 0.03) and (bench.arguments.device == "cpu" or (len(wide) <= 2 and narrow >= 16)),
            f"ResNet-18, {name}: error {error:.2g}, {narrow} INT8 kernels; in floats: {'; '.join(set(wide))}",
        )


CHECKS: dict[str, Callable[[Bench], Iterator[Finding]]] = {
    "classifiers": check_classifiers,
    "ranged": check_ranged,
    "int8-32": lambda bench: check_int8(bench, 32, 0.65),
    "int8-256": lambda bench: check_int8(bench, 256, 3.6),
    "int8-512": lambda bench: check_int8(bench, 512, 512 / 102),
    "outliers": check_outliers,
    "given": check_given,
    "bert": check_bert,
    "embeddings": check_embeddings,
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checks", nargs="+", choices=list(CHECKS))
    parser.add_argument("--ferrule", default="build/ferrule", help="the binary")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--flags", default="", help="more flags for every build")
    parser.add_argument("--small", action="store_true", help="shrink the seeded networks, to try the script itself")
    parser.add_argument("--classifier", type=Path, action="append", help="an ImageNet model with a free batch")
    parser.add_argument("--calibration", type=Path, help="a folder of pictures")
    parser.add_argument("--evaluation", type=Path, help="a folder of other pictures, named CLASS_anything.jpg")
    parser.add_argument("--embedder", type=Path, help="a sentence encoder whose first output is its tokens' states")
    parser.add_argument("--sentences", type=Path, help="a folder of its inputs, as .npz files of one shape")
    parser.add_argument(
        "--quantised", type=Path, action="append", default=[], help="a ResNet-18 with Q/DQ, for a 1x3x32x32 input 'x'"
    )
    arguments, failures = parser.parse_args(), 0
    for name in arguments.checks:
        start = time.monotonic()
        with tempfile.TemporaryDirectory() as folder:
            try:
                for passed, text in CHECKS[name](Bench(arguments, Path(folder))):
                    print("PASS" if passed else "FAIL", text, f"[{time.monotonic() - start:.0f} s]", flush=True)
                    failures += not passed
            except RuntimeError as error:
                print("FAIL", f"{name}: {error}", flush=True)
                failures += 1
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
