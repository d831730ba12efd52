"""Runs the ferrule binary as a user would, and holds its answers against ONNX Runtime's."""

import importlib
import itertools
import json
import os
import shlex
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import onnx
import onnxruntime
import pytest
from numpy.typing import NDArray
from onnx import helper, numpy_helper
from onnx_cases import graph_inputs, write_case

Array = NDArray[Any]
Feed = Mapping[str, Array]
Argument = str | Path | int | float


def unavailable(reason: str) -> NoReturn:
    """Skips the tests of an integration that is not set up. In CI, they fail."""
    if os.environ.get("FERRULE_CI"):
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason, allow_module_level=True)


def require(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        unavailable(f"{module} cannot be imported: {error}")


def make_model(
    nodes: Sequence[onnx.NodeProto],
    inputs: Feed,
    outputs: Sequence[str],
    constants: Feed | None = None,
    opset: int = 21,
    shapes: Mapping[str, Sequence[int | str]] | None = None,
) -> onnx.ModelProto:
    """A model whose inputs have the types and shapes of `inputs`. `shapes` overrides some, as in ["batch", 3]."""
    declared = [
        helper.make_tensor_value_info(
            name, helper.np_dtype_to_tensor_dtype(value.dtype), (shapes or {}).get(name, value.shape)
        )
        for name, value in inputs.items()
    ]
    initializers = [numpy_helper.from_array(np.asarray(value), name) for name, value in (constants or {}).items()]
    results = [helper.make_empty_tensor_value_info(name) for name in outputs]
    graph = helper.make_graph(nodes, "test", declared, results, initializers)
    domains = sorted({node.domain for node in nodes} - {""})
    opsets = [helper.make_opsetid("", opset), *(helper.make_opsetid(domain, 1) for domain in domains)]
    return onnx.shape_inference.infer_shapes(helper.make_model(graph, opset_imports=opsets, ir_version=10))


def onnxruntime_outputs(model: onnx.ModelProto, feed: Feed) -> list[Any]:
    """What ONNX Runtime computes with its optimisations off."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    runner = onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
    return list(runner.run(None, {name: np.asarray(value) for name, value in feed.items()}))


class Ferrule:
    """The binary under test on one device: "cpu", "standin" or "cuda". Its files go into `folder`."""

    def __init__(self, binary: Path, device: str, folder: Path, cache: Path) -> None:
        self.binary, self.device, self.folder, self.cache = binary, device, folder, cache
        self.environment = {"FERRULE_CACHE": str(cache), **os.environ}
        self.device_flags = ["--device", "cpu" if device == "cpu" else "cuda"]
        self.build_flags = [*self.device_flags, "--strict"]
        if device == "standin":
            self.environment |= {"LD_LIBRARY_PATH": str(binary.parent / "standin"), "STANDIN_STRICT": "1"}
            self.build_flags += ["--level", "0"]  # Its timings mean nothing, and take long.
        self._numbers = itertools.count()

    def on(self, device: str) -> "Ferrule":
        """The same binary on another device."""
        other = Ferrule(self.binary, device, self.folder, self.cache)
        other._numbers = self._numbers
        return other

    def __call__(
        self, *arguments: Argument, status: int | None = 0, env: Mapping[str, str] | None = None, timeout: float = 600
    ) -> subprocess.CompletedProcess[str]:
        """Runs exactly these arguments, and asserts the exit status unless `status` is None."""
        command = [*shlex.split(os.environ.get("FERRULE_TEST_WRAPPER", "")), str(self.binary), *map(str, arguments)]
        environment = {**self.environment, **(env or {})}
        done = subprocess.run(
            command, capture_output=True, text=True, cwd=self.folder, env=environment, timeout=timeout, check=False
        )
        expected = (0, 1, 2) if status is None else (status,)
        assert done.returncode in expected, (
            f"{' '.join(command)[:1000]} exited with {done.returncode}\n{done.stdout[-3000:]}{done.stderr[-3000:]}"
        )
        return done

    def new_path(self, suffix: str = "") -> Path:
        return self.folder / f"file_{next(self._numbers)}{suffix}"

    def save(self, model: onnx.ModelProto | Path) -> Path:
        if isinstance(model, Path):
            return model
        path = self.new_path(".onnx")
        path.write_bytes(model.SerializeToString())
        return path

    def flags_for(self, path: Path) -> list[str]:
        return self.device_flags if path.suffix == ".engine" else self.build_flags

    def build(self, model: onnx.ModelProto | Path, *flags: Argument) -> Path:
        """Builds an engine, by default in exact FP32, and returns its path."""
        engine = self.new_path(".engine")
        self("build", self.save(model), "-o", engine, *self.build_flags, "--precision", "fp32", *flags)
        return engine

    def report(self, command: str, subject: onnx.ModelProto | Path, *flags: Argument, status: int = 0) -> Any:
        """The JSON that inspect, bench, verify or run prints for a model or an engine."""
        path = self.save(subject)
        return json.loads(self(command, path, "--json", *self.flags_for(path), *flags, status=status).stdout)

    def input_flags(self, feed: Feed) -> list[str]:
        flags = []
        for name, value in feed.items():
            path = self.new_path(".npy")
            np.save(path, value)
            flags += ["--input", f"{name}={path}"]
        return flags

    def run(self, subject: onnx.ModelProto | Path, feed: Feed, *flags: Argument) -> list[Array]:
        """The outputs of a model, by default in exact FP32, or of an engine."""
        path = self.save(subject)
        exact = [] if path.suffix == ".engine" else ["--precision", "fp32"]
        report = self.report("run", path, *exact, *self.input_flags(feed), "--output-dir", self.new_path(), *flags)
        return [np.load(output["file"]) for output in report["results"][0]["outputs"]]

    def refusal(self, model: onnx.ModelProto | Path, *flags: Argument) -> str:
        """The message with which a build is refused."""
        return self("build", self.save(model), "-o", self.new_path(), *self.build_flags, *flags, status=1).stderr

    def test(self, *arguments: Argument, timeout: float = 3600) -> dict[str, Any]:
        """Runs `ferrule test`, and returns each case's {status, message} by name."""
        done = self("test", "--json", *self.build_flags, *arguments, status=None, timeout=timeout)
        assert done.stdout, done.stderr
        return {case["name"]: case for case in json.loads(done.stdout)["cases"]}

    def expect(
        self,
        model: onnx.ModelProto,
        *data_sets: tuple[Feed, Sequence[Any]],
        flags: Sequence[Argument] = (),
        rtol: float = 1e-3,
        atol: float = 1e-4,
    ) -> None:
        """Asserts that one engine gives these outputs for each of these feeds."""
        names = [value.name for value in graph_inputs(model)]
        ordered = [([feed[name] for name in names], outputs) for feed, outputs in data_sets]
        case = write_case(self.new_path(), model, ordered, rtol=rtol, atol=atol)
        self("test", case, *self.build_flags, *flags)

    def compare(
        self,
        model: onnx.ModelProto,
        *feeds: Feed,
        flags: Sequence[Argument] = (),
        rtol: float = 1e-3,
        atol: float = 1e-4,
    ) -> None:
        """Asserts that one engine agrees with ONNX Runtime on each feed: types, shapes and values."""
        data_sets = [(feed, onnxruntime_outputs(model, feed)) for feed in feeds or [{}]]
        self.expect(model, *data_sets, flags=flags, rtol=rtol, atol=atol)
