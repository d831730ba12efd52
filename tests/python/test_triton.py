"""The Triton back end, inside NVIDIA's own server: the one that `make test` fetches, or TRITONSERVER."""

import os
import socket
import subprocess
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import pytest
from harness import Array, Feed, Ferrule, onnxruntime_outputs, require, unavailable
from serving_models import RUNNING_SUM, SOFTMAX, parse

http = require("tritonclient.http")
grpc = require("tritonclient.grpc")

from tritonclient.utils import InferenceServerException, np_to_triton_dtype  # noqa: E402

pytestmark = pytest.mark.slow  # The server cannot load a library that was built with sanitizers.

FETCHED = Path(__file__).resolve().parents[2] / ".venv/triton/pytriton/tritonserver/bin/tritonserver"
LINEAR = parse("""(float[n, 2] x) => (float[n, 3] y, int64[n] best) <float[2, 3] w = {1, -2, 3, 4, 5, -6}> {
  p = MatMul(x, w)  y = LeakyRelu<alpha = 0.25>(p)  best = ArgMax<axis = 1, keepdims = 0>(y)
}""")
LOOKUP = parse("(int64[n, m] ids) => (float[n, m] y) <float[4] table = {5, 6, 7, 8}> { y = Gather(table, ids) }")
POSITIVE = parse("""(float[n] x, float floor) => (int64[1, ?] places, float total) {
  above = Greater(x, floor)  places = NonZero(above)  total = ReduceSum<keepdims = 0>(x)
}""")
QUEUE = "dynamic_batching { max_queue_delay_microseconds: 20000 }"
ENSEMBLE = """
platform: "ensemble" max_batch_size: 8
input { name: "x" data_type: TYPE_FP32 dims: 2 } output { name: "p" data_type: TYPE_FP32 dims: 3 }
ensemble_scheduling {
  step { model_name: "linear" model_version: -1 input_map { key: "x" value: "x" } output_map { key: "y" value: "y" } }
  step { model_name: "softmax" model_version: -1 input_map { key: "x" value: "y" } output_map { key: "y" value: "p" } }
}"""


def parameter(name: str, value: str) -> str:
    return f' parameters {{ key: "{name}" value {{ string_value: "{value}" }} }} '


def ranges(least: str, most: str) -> str:
    return parameter("min_shapes", least) + parameter("opt_shapes", most) + parameter("max_shapes", most)


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class Server:
    def __init__(self, ferrule: Ferrule) -> None:
        self.ferrule, self.models = ferrule, ferrule.folder / "models"
        self.ports = {http: free_port(), grpc: free_port()}
        self.kind = "KIND_GPU" if ferrule.device == "cuda" else "KIND_CPU"
        self.models.mkdir()

    def client(self, protocol: Any = http) -> Any:
        return protocol.InferenceServerClient(f"127.0.0.1:{self.ports[protocol]}")

    def load(self, name: str, model: onnx.ModelProto | bytes | None, config: str = "") -> dict[str, Any]:
        """Loads an ONNX model, an engine's bytes or an ensemble, and returns the completed configuration."""
        version = self.models / name / "1"
        version.mkdir(parents=True, exist_ok=True)
        if isinstance(model, bytes):
            (version / "model.engine").write_bytes(model)
        elif model:
            onnx.save(model, version / "model.onnx")
            config += parameter("precision", "fp32")
        if config:
            (version.parent / "config.pbtxt").write_text(f'backend: "ferrule" {config}' if model else config)
        with self.client() as client:
            client.load_model(name)
            return client.get_model_config(name)

    def infer(self, name: str, feed: Feed, outputs: list[str], protocol: Any = http) -> list[Array]:
        inputs = [
            protocol.InferInput(key, x.shape, np_to_triton_dtype(x.dtype)).set_data_from_numpy(x)
            for key, x in feed.items()
        ]
        with self.client(protocol) as client:
            result = client.infer(name, inputs, outputs=list(map(protocol.InferRequestedOutput, outputs)))
        return [result.as_numpy(output) for output in outputs]

    def assert_agrees(self, name: str, model: onnx.ModelProto, feed: Feed, protocol: Any = http) -> None:
        answers = self.infer(name, feed, [output.name for output in model.graph.output], protocol)
        for actual, expected in zip(answers, onnxruntime_outputs(model, feed), strict=True):
            column = expected[:, None] if expected.ndim == 1 else expected  # Triton's rows have at least one axis
            np.testing.assert_allclose(actual, column, rtol=1e-5, atol=1e-6, strict=True)

    def runs_and_requests(self, name: str) -> tuple[int, int]:
        with self.client() as client:
            (counts,) = client.get_inference_statistics(name)["model_stats"]
        return counts["execution_count"], counts["inference_stats"]["success"]["count"]


@pytest.fixture(scope="module")
def server(module_ferrule: Ferrule) -> Iterator[Server]:
    binary, backends = Path(os.environ.get("TRITONSERVER", FETCHED)), module_ferrule.binary.parent / "triton"
    if not binary.is_file() or not backends.is_dir():
        unavailable("needs tritonserver and the back end: see docs/serving.md")
    # The server's own CUDA runtime cannot use the stand-in driver.
    server = Server(module_ferrule.on("cuda" if module_ferrule.device == "cuda" else "cpu"))
    flags = [f"--model-repository={server.models}", f"--backend-directory={backends}", "--model-control-mode=explicit"]
    flags += ["--http-address=127.0.0.1", f"--http-port={server.ports[http]}", "--allow-metrics=false"]
    flags += ["--grpc-address=127.0.0.1", f"--grpc-port={server.ports[grpc]}"]
    log = module_ferrule.folder / "log"
    with log.open("w") as output:
        process = subprocess.Popen([binary, *flags], stdout=output, stderr=output, env=server.ferrule.environment)
    try:
        for _ in range(600):
            assert process.poll() is None, log.read_text()
            with suppress(OSError), server.client() as client:
                if client.is_server_ready():
                    break
            time.sleep(0.1)
        group = f"instance_group {{ count: 2 kind: {server.kind} }} "
        server.load("linear", LINEAR, f"max_batch_size: 8 {group} {QUEUE}")
        yield server
        process.terminate()
        assert process.wait(60) == 0, log.read_text()
    finally:
        process.kill()


def rows(count: int, seed: int = 0) -> dict[str, Array]:
    return {"x": np.random.default_rng(seed).standard_normal((count, 2)).astype(np.float32)}


def test_sixteen_clients_get_their_own_answers_from_shared_runs(server: Server) -> None:
    def client(number: int) -> None:
        for turn in range(10):
            server.assert_agrees("linear", LINEAR, rows(1 + turn % 3, 10 * number + turn), [http, grpc][number % 2])

    before = server.runs_and_requests("linear")
    with ThreadPoolExecutor(16) as pool:
        list(pool.map(client, range(16)))
    runs, requests = np.subtract(server.runs_and_requests("linear"), before)
    assert requests == 160 and runs < requests


def test_an_engine_needs_no_configuration(server: Server) -> None:
    engine = server.ferrule.build(LINEAR, "--min-shape", "x=1x2", "--max-shape", "x=6x2")
    config = server.load("plain.ferrule", engine.read_bytes())
    assert config["max_batch_size"] == 6 and "dynamic_batching" in config
    tensors = [(x["name"], x["data_type"], x["dims"]) for x in config["input"] + config["output"]]
    assert tensors == [("x", "TYPE_FP32", [2]), ("y", "TYPE_FP32", [3]), ("best", "TYPE_INT64", [1])]
    for count in 1, 6:
        server.assert_agrees("plain.ferrule", LINEAR, rows(count))


def test_rows_that_affect_each_other_are_not_batched(server: Server) -> None:
    assert "dynamic_batching" not in server.load("running_sum", RUNNING_SUM, "max_batch_size: 8")
    server.assert_agrees("running_sum", RUNNING_SUM, rows(5))


def test_a_configuration_that_lists_every_axis_has_no_batches(server: Server) -> None:
    config = server.load("whole", SOFTMAX, 'input { name: "x" dims: [-1, 3] }' + ranges("x:1x3", "x:8x3"))
    assert (config["max_batch_size"], config["output"][0]["dims"]) == (0, [-1, 3])
    server.assert_agrees("whole", SOFTMAX, {"x": np.eye(3, dtype=np.float32)})


def test_an_ensemble(server: Server) -> None:
    server.load("softmax", SOFTMAX, "max_batch_size: 8")
    server.load("both", None, ENSEMBLE)
    (expected,) = onnxruntime_outputs(SOFTMAX, {"x": onnxruntime_outputs(LINEAR, rows(3))[0]})
    np.testing.assert_allclose(server.infer("both", rows(3), ["p"])[0], expected, rtol=1e-5, atol=1e-6)


def test_scalars_and_a_shape_that_data_decides(server: Server) -> None:
    assert server.load("positive", POSITIVE, ranges("x:1", "x:64"))["max_batch_size"] == 0
    for count, floor in (3, 0), (64, 0), (5, 99):
        x = rows(count)["x"][:, 0].copy()
        places, total = server.infer("positive", {"x": x, "floor": np.array([floor], np.float32)}, ["places", "total"])
        np.testing.assert_array_equal(places, np.nonzero(x > floor))
        np.testing.assert_allclose(total, [x.sum()], rtol=1e-5, strict=True)


def test_each_request_finds_its_profile_and_only_a_bad_one_fails(server: Server) -> None:
    flags = ["--min-shape", "ids=1x1", "--max-shape", "ids=8x2", "--shape-profile", "1"]
    flags += ["--min-shape", "ids=1x3", "--max-shape", "ids=2x5", "--input-range", "ids=0:3"]
    server.load("lookup", server.ferrule.build(LOOKUP, *flags).read_bytes(), QUEUE)

    def client(number: int) -> None:
        feed = {"ids": np.random.default_rng(number).integers(0, 4, (3 if number == 7 else 1, 5 if number % 4 else 2))}
        if number != 7:
            return server.assert_agrees("lookup", LOOKUP, feed)
        with pytest.raises(InferenceServerException, match=r"\[400\].*'ids'.*3x5"):
            server.infer("lookup", feed, ["y"])

    with ThreadPoolExecutor(16) as pool:
        list(pool.map(client, range(16)))


def test_a_fault_in_a_shared_run_fails_only_its_own_request(server: Server) -> None:
    server.load("faults", LOOKUP, f"max_batch_size: 8 {ranges('ids:1x2', 'ids:8x2')} {QUEUE}")

    def client(number: int) -> None:
        feed = {"ids": np.array([[number % 4, 4 if number in (3, 10) else 0]])}
        if number not in (3, 10):
            return server.assert_agrees("faults", LOOKUP, feed)
        with pytest.raises(InferenceServerException, match=r"\[400\].*Gather.*range"):
            server.infer("faults", feed, ["y"])

    with ThreadPoolExecutor(16) as pool:
        list(pool.map(client, range(32)))
    runs, requests = server.runs_and_requests("faults")
    assert requests == 30 and runs < requests


def test_an_input_with_a_default_is_taken_if_it_is_listed(server: Server) -> None:
    model = parse("(float[2] x, float[1] k) => (float[2] y) <float[1] k = {5}> { y = Mul(x, k) }")
    server.load("defaulted", model, 'input { name: "k" }')
    feed = {"x": np.ones(2, np.float32), "k": np.array([3], np.float32)}
    assert server.infer("defaulted", feed, ["y"])[0].tolist() == [3, 3]


@pytest.mark.parametrize(
    ("feed", "cause"),
    [
        (rows(9), "batch-size must be <= 8"),
        ({"x": np.zeros((1, 3), np.float32)}, "unexpected shape for input 'x'"),
        ({"x": np.zeros((1, 2))}, "FP64"),
        ({"z": rows(1)["x"]}, "'z'"),
    ],
)
def test_a_bad_request_is_refused_by_cause(server: Server, feed: Feed, cause: str) -> None:
    with pytest.raises(InferenceServerException, match=rf"\[400\].*{cause}"):
        server.infer("linear", feed, ["y"])
    server.assert_agrees("linear", LINEAR, rows(2))


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (parameter("precission", "fp16"), "precission"),
        (parameter("min_shapes", "x:1xx2"), 'min_shapes: "x:1xx2" is not a shape'),
        (parameter("max_shapes", "x:4x2"), "'x' needs a shape of one rank in each"),
        (ranges("x:1x2,x:2x2", "x:4x2"), "gives input 'x' two shapes"),
        (ranges("z:1x2", "z:4x2"), "'z'"),
        ('input { name: "x" data_type: TYPE_FP16 dims: 2 }', "TYPE_FP16 in the configuration"),
        ('max_batch_size: 4 input { name: "x" dims: 5 }', "axis 1 of input 'x' is 5"),
        ('output { name: "z" }', "no output 'z'"),
        (f"max_batch_size: 9 {ranges('x:1x2', 'x:4x2')}", "at most 4 rows"),
        (f"max_batch_size: 4 {ranges('x:2x2', 'x:4x2')}", "max_batch_size must be 0"),
    ],
)
def test_a_bad_configuration_is_refused_by_cause(server: Server, config: str, cause: str) -> None:
    with pytest.raises(InferenceServerException, match=cause):
        server.load("bad", LINEAR, config)


def test_a_damaged_engine_is_refused(server: Server) -> None:
    with pytest.raises(InferenceServerException, match=r"model\.engine"):
        server.load("damaged.ferrule", b"not an engine")
    server.assert_agrees("linear", LINEAR, rows(2))
