"""A cluster of this machine alone, and one engine shared among a cluster's workers."""

import os
import site
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import ferrule
from ferrule.errors import DeviceError, InvalidArgumentError

EngineSource = ferrule.Engine | str | os.PathLike[str]


@contextmanager
def private_settings() -> Iterator[None]:
    """Makes a Ray that is imported and started inside listen on loopback alone, and contact nothing else."""
    if "ray" in sys.modules:
        raise RuntimeError("Ray has already read its settings")
    before = dict(os.environ)
    with tempfile.TemporaryDirectory(prefix="ferrule-ray-") as home:
        # Even with reports off, Ray asks the clouds' metadata services where it is, unless ~ has this file.
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        os.environ.setdefault("PYTHONUSERBASE", site.getuserbase())
        os.environ.setdefault("XDG_CACHE_HOME", os.path.expanduser("~/.cache"))
        os.environ.update(
            HOME=home,
            RAY_USAGE_STATS_ENABLED="0",
            RAY_USAGE_STATS_REPORT_URL="",  # or it may report that reports are off
            RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # on any system, the node's address is then 127.0.0.1
        )
        try:
            yield
        finally:
            os.environ.clear()
            os.environ.update(before)


@dataclass(frozen=True)
class SharedEngine:
    """An engine in Ray's object store, so that a node needs no copy of its file. It lasts as long as its driver."""

    reference: Any
    uses_gpu: bool

    @staticmethod
    def of(engine: ferrule.Engine) -> "SharedEngine":
        import ray

        # An engine that is on the CPU only because this node has no GPU moves to those of the other nodes.
        moves = not engine.uses_gpu and engine.describe()["awaits_gpu"] and "GPU" in ray.cluster_resources()
        return SharedEngine(ray.put(np.frombuffer(engine.serialize(), np.uint8)), engine.uses_gpu or moves)

    def load(self) -> ferrule.Engine:
        import ray

        return ferrule.load(ray.get(self.reference), device="cuda" if self.uses_gpu else "cpu")

    def resources(self) -> dict[str, int]:
        """What one worker reserves."""
        return {"num_gpus": 1, "num_cpus": 0} if self.uses_gpu else {"num_cpus": 1}

    def workers(self, wanted: int | None) -> int:
        """By default, one for each GPU; or for each node, since a CPU engine uses all of a machine's cores."""
        import ray

        kind = "GPU" if self.uses_gpu else "CPU"
        counts = [int(node["Resources"].get(kind, 0)) for node in ray.nodes() if node["Alive"]]
        if not sum(counts):
            raise DeviceError(f"the engine needs a {kind}, and the Ray cluster has none")
        if wanted is not None and not 1 <= wanted <= sum(counts):
            raise InvalidArgumentError(f"cannot start {wanted} workers: each takes one of {sum(counts)} {kind}s")
        return wanted or (sum(counts) if self.uses_gpu else sum(map(bool, counts)))


def open_engine(source: EngineSource) -> ferrule.Engine:
    if isinstance(source, ferrule.Engine):
        return source
    if os.fspath(source).endswith(".onnx"):
        raise InvalidArgumentError(f"{source} is a model: make an engine of it first, with `ferrule build`")
    return ferrule.load(source)
