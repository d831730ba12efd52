"""The checks of test_ray.py that start Ray: python ray_checks.py CHECK, in a network namespace of its own.

The working folder has text.engine and pictures.engine.
"""

import fcntl
import http.client
import json
import os
import signal
import socket
import struct
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from ferrule_ray import PictureScorer, score_pictures
from ferrule_ray._cluster import private_settings
from PIL import Image
from serving_models import sentence, sentence_answers

INFER = "/v2/models/text/infer"
PATIENCE = 120  # seconds, after which something has hung


def raise_loopback() -> None:
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "Ray is started only where it can reach nothing"
    set_flags, up = 0x8914, 1
    with socket.socket() as control:
        fcntl.ioctl(control, set_flags, struct.pack("16sH22x", b"lo", up))


def wait_until(condition: Callable[[], Any]) -> Any:
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, "it did not happen"
        time.sleep(0.5)
    return result


def fetch(method: str, path: str, body: Any = None, port: int = 8000) -> tuple[int, bytes]:
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=PATIENCE)
    connection.request(method, path, body)
    response = connection.getresponse()
    return response.status, response.read()


def request_for(feed: dict[str, Any]) -> str:
    inputs = [{"name": name, "datatype": "INT64", "shape": x.shape, "data": x.tolist()} for name, x in feed.items()]
    return json.dumps({"inputs": inputs})


def ask(seed: int) -> int:
    """Returns the status. An answer must be right."""
    feed = sentence(seed)
    status, body = fetch("POST", INFER, request_for(feed))
    if status == 200:
        for output, expected in zip(json.loads(body)["outputs"], sentence_answers(feed), strict=True):
            np.testing.assert_array_equal(np.reshape(output["data"], output["shape"]), expected)
    return status


@contextmanager
def serving(*flags: str) -> Iterator[None]:
    command = [sys.executable, "-m", "ferrule_ray", "text.engine", "--pad", "ids=1", "--pad", "mask=0", *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout and any(line.startswith("serving http") for line in process.stdout)
            threading.Thread(target=process.stdout.read, daemon=True).start()
            yield
            process.terminate()
            assert process.wait(PATIENCE) == 0
        finally:
            process.kill()


def listening_addresses() -> set[str]:
    rows = [line.split() for kind in ("tcp", "tcp6") for line in Path("/proc/net", kind).read_text().splitlines()[1:]]
    return {row[1] for row in rows if row[3] == "0A"}


def packets_with_no_route() -> int:
    names, values = (line.split() for line in Path("/proc/net/snmp").read_text().splitlines()[:2])
    return int(values[names.index("OutNoRoutes")])


def requests_and_runs() -> list[float] | None:
    with suppress(OSError):
        lines = fetch("GET", "/metrics", port=8002)[1].decode().splitlines()
        found = [x for name in ("answers", "runs") for x in lines if x.startswith(f"ray_ferrule_{name}_total")]
        return [float(line.split()[-1]) for line in found]
    return None


def check_one_command() -> None:
    import tritonclient.http as triton

    with serving("--max-request-mb", "0.01", "--batch-wait-ms", "20"):
        with ThreadPoolExecutor(16) as pool:
            assert set(pool.map(ask, range(64))) == {200}
        too_long = {name: np.ones((1, 17), np.int64) for name in ("ids", "mask")}
        for expected, cause, *request in (
            (400, b"not JSON", "POST", INFER, "{"),
            (400, b"1x17", "POST", INFER, request_for(too_long)),
            (413, b"10000 bytes", "POST", INFER, " " * 10001),
            (413, b"10000 bytes", "POST", INFER, iter([b" " * 9000] * 100)),
            (404, INFER.encode(), "POST", "/v2/models/other/infer", "{}"),
            (405, b"takes POST", "GET", INFER, None),
        ):
            status, body = fetch(*request)
            assert status == expected and cause in body, (request, status, body)

        with triton.InferenceServerClient("127.0.0.1:8000") as client:
            assert client.is_server_live() and client.is_server_ready() and client.is_model_ready("text")
            assert client.get_model_metadata("text")["inputs"][0] == {
                "name": "ids",
                "datatype": "INT64",
                "shape": [-1, -1],
            }
            feed = sentence(0)
            inputs = [triton.InferInput(name, x.shape, "INT64").set_data_from_numpy(x) for name, x in feed.items()]
            np.testing.assert_array_equal(client.infer("text", inputs).as_numpy("total"), sentence_answers(feed)[1])

        requests, runs = wait_until(
            lambda: (counts := requests_and_runs()) and len(counts) == 2 and counts[0] >= 65 and counts
        )
        assert requests == 65 and runs < requests
        loopback = "0100007F", "0000000000000000FFFF00000100007F", "00000000000000000000000001000000"
        assert not [address for address in listening_addresses() if address.split(":")[0] not in loopback]
    assert packets_with_no_route() == 0


def replicas() -> dict[int, str]:
    """From the process of each running one to its node."""
    from ray import serve

    details = serve.context._get_global_client().get_serve_details()["applications"]["text"]["deployments"]["text"]
    return {each["pid"]: each["node_id"] for each in details["replicas"] if each["state"] == "RUNNING"}


def kill_a_replica_under_load(node: str) -> None:
    before, statuses, stop = replicas(), list[int](), threading.Event()
    assert len(set(before.values())) == 2

    def client(number: int) -> None:
        while not stop.is_set():
            statuses.append(ask(number + 8 * len(statuses)))

    with ThreadPoolExecutor(8) as pool:
        clients = [pool.submit(client, number) for number in range(8)]
        try:
            wait_until(lambda: len(statuses) > 50)
            victim, killed = next(pid for pid in before if before[pid] == node), time.monotonic()
            os.kill(victim, signal.SIGKILL)
            wait_until(lambda: len(now := replicas()) == 2 and victim not in now)
            recovered, seconds = len(statuses), time.monotonic() - killed
            wait_until(lambda: len(statuses) > recovered + 100)
        finally:
            stop.set()
            for each in clients:
                each.result()
    failed = [status for status in statuses if status != 200]
    print(f"{len(statuses)} requests, of which these failed: {failed}. Two replicas again after {seconds:.1f} s")
    # Only a request that the replica held may be lost, and each client had at most one.
    assert len(failed) <= 8 and set(failed) <= {500, 503} and set(statuses[recovered:]) == {200}


def score_a_folder() -> None:
    rng, folder = np.random.default_rng(0), Path("pictures").resolve()
    (folder / "inner").mkdir(parents=True)
    paths = [folder / ["", "inner"][i % 2] / f"{i}.{['png', 'jpg', 'JPEG'][i % 3]}" for i in range(300)]
    for path in paths:
        Image.fromarray(rng.integers(0, 256, (*rng.integers(8, 30, 2), 3), np.uint8)).save(path)
    paths[7].write_bytes(paths[7].read_bytes()[:40])
    (folder / "notes.txt").write_text("not a picture")
    rows = score_pictures("pictures.engine", folder, resize="stretch").take_all()
    assert sorted(row["path"] for row in rows) == sorted(map(str, paths))
    assert [row["path"] for row in rows if row["error"]] == [str(paths[7])]
    scorer = PictureScorer("pictures.engine", resize="stretch")
    for row in rows:
        np.testing.assert_array_equal(row["y"], scorer({"bytes": [Path(row["path"]).read_bytes()]})["y"][0])


def check_scoring() -> None:
    with private_settings():
        import ray

        ray.init("local", include_dashboard=False, num_cpus=1)
        score_a_folder()
        ray.shutdown()


def check_two_nodes() -> None:
    with private_settings():
        import ray
        from ray.cluster_utils import Cluster

        node = {"num_cpus": 1, "object_store_memory": 100_000_000}
        cluster = Cluster(initialize_head=True, head_node_args={**node, "include_dashboard": False})
        cluster.add_node(**node)
        ray.init(cluster.address)
        with serving("--address", cluster.address):
            Path("text.engine").unlink()  # a new replica needs no file
            kill_a_replica_under_load(cluster.head_node.node_id)  # the proxy prefers its own node's, so it is busy
        score_a_folder()
        ray.shutdown()
        cluster.shutdown()


if __name__ == "__main__":
    raise_loopback()
    globals()[f"check_{sys.argv[1]}"]()
