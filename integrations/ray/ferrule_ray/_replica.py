"""One replica of the Ray Serve deployment: its routes, its batches and its health."""

import logging
import sys
from collections.abc import Mapping
from typing import Any

import ray
from ray import serve
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

import ferrule
from ferrule.errors import DeviceError, InternalError, OutOfMemoryError

from ._batching import Batcher, Job, Tensors
from ._cluster import SharedEngine
from ._protocol import HEADER_LENGTH, decode, describe_tensors, encode

# Any other error is the request's fault.
STATUSES: dict[type, int] = {DeviceError: 500, InternalError: 500, OutOfMemoryError: 503}


def refusal(status: int, cause: object) -> Response:
    return JSONResponse({"error": str(cause).encode(errors="replace").decode()}, status)


def keep_on_loopback() -> None:
    """Ray opens one port of each replica on every interface, even if its node is on loopback, and has no setting."""
    internals: Any = sys.modules.get("ray.serve._private.replica")
    add_port, host = getattr(internals, "add_port_to_grpc_server", None), ray.util.get_node_ip_address()
    if add_port and host == "127.0.0.1":
        internals.add_port_to_grpc_server = lambda server, address: add_port(server, address.replace("[::]", host))


class Replica:
    def __init__(
        self, shared: SharedEngine, name: str, padding: Mapping[str, float], wait_ms: float, most_bytes: int
    ) -> None:
        keep_on_loopback()
        self.engine, self.name, self.most_bytes = shared.load(), name, most_bytes
        self.device_error: DeviceError | None = None
        self.runs = serve.metrics.Counter("ferrule_runs", "Runs of the engine.")
        self.answers = serve.metrics.Counter("ferrule_answers", "Requests that those runs served.")
        self.batcher = Batcher(self.engine, padding, self.count_run)
        if self.batcher.mixes_rows:
            logging.getLogger("ray.serve").warning("requests run alone: the rows of a batch may affect each other")
        self.run.set_max_batch_size(1 if self.batcher.mixes_rows else self.batcher.most_rows)
        self.run.set_batch_wait_timeout_s(wait_ms / 1e3)
        model = {"name": name, "platform": "ferrule"}
        model_tensors = {
            "inputs": describe_tensors(self.engine.inputs),
            "outputs": describe_tensors(self.engine.outputs),
        }
        self.pages: dict[str, Any] = {
            "/v2": {"name": "ferrule", "version": ferrule.__version__, "extensions": ["binary_tensor_data"]},
            "/v2/health/live": {"live": True},
            "/v2/health/ready": {"ready": True},
            f"/v2/models/{name}": {**model, **model_tensors},
            f"/v2/models/{name}/ready": {"name": name, "ready": True},
        }

    def count_run(self, requests: int) -> None:
        self.runs.inc()
        self.answers.inc(requests)

    # This holds the event loop on purpose. Requests gather meanwhile, and make the next batch; and if the GPU hangs,
    # so does the health check, and Ray replaces the replica.
    @serve.batch(max_batch_size=1)
    async def run(self, jobs: list[Job]) -> list[Tensors | ferrule.Error]:
        return self.batcher.run(jobs)

    async def check_health(self) -> None:
        """A CUDA context does not recover from a fault, so Ray has to start another process."""
        if self.device_error:
            raise self.device_error

    async def infer(self, http: Request) -> Response:
        pieces, size = [], 0
        async for piece in http.stream():
            pieces.append(piece)
            if (size := size + len(piece)) > self.most_bytes:
                return refusal(413, f"the request is larger than the limit of {self.most_bytes} bytes")
        if (coding := http.headers.get("Content-Encoding", "identity")) != "identity":
            return refusal(415, f"this server does not take the Content-Encoding {coding}")
        try:
            request = decode(b"".join(pieces), http.headers.get(HEADER_LENGTH), self.engine)
            result = await self.run(self.batcher.admit(request.inputs))
            if isinstance(result, ferrule.Error):
                raise result
        except ferrule.Error as error:
            if isinstance(error, DeviceError):
                self.device_error = error
            return refusal(STATUSES.get(type(error), 400), error)
        body, headers = encode(self.name, request, result)
        return Response(body, headers=headers)

    async def __call__(self, http: Request) -> Response:
        path, inference = http.scope["path"].removeprefix(http.scope["root_path"]), f"/v2/models/{self.name}/infer"
        if path != inference and path not in self.pages:
            return refusal(404, f"there is no route {path[:200]}; inference is at {inference}")
        if http.method != (method := "POST" if path == inference else "GET"):
            return refusal(405, f"{path} takes {method}, not {http.method}")
        if self.device_error:
            return refusal(503, f"this replica is being replaced: {self.device_error}")
        return await self.infer(http) if path == inference else JSONResponse(self.pages[path])
