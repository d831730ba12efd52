"""Measure a running Triton or Ray server: requests a second, and latency, against the number of clients.

    python3 bench/serving.py MODEL [--url 127.0.0.1:8000] [--clients 1,4,16,64] [--seconds 10] [--length 128]

Each client is a process that sends one row over HTTP as binary tensors, waits for the answer and sends again. Floats
are seeded, integers are 1, and other extents that vary are --length. Prints a Markdown table, and fails on any error.
"""

import argparse
import http.client
import json
import multiprocessing
import os
import time

import numpy as np

WARM_UP_SECONDS = 1


def request_for(url: str, model: str, length: int) -> tuple[bytes, dict[str, str]]:
    connection = http.client.HTTPConnection(url, timeout=60)
    connection.request("GET", f"/v2/models/{model}")
    metadata = json.load(connection.getresponse())
    if "inputs" not in metadata:
        raise SystemExit(metadata)
    inputs, data = [], b""
    for tensor in metadata["inputs"]:
        shape = [extent if extent >= 0 else length if axis else 1 for axis, extent in enumerate(tensor["shape"])]
        dtype = np.dtype(tensor["datatype"].lower().replace("fp", "float"))
        values = np.random.default_rng(0).standard_normal(shape) if dtype.kind == "f" else np.ones(shape)
        data += values.astype(dtype).tobytes()
        inputs.append({**tensor, "shape": shape, "parameters": {"binary_data_size": values.size * dtype.itemsize}})
    header = json.dumps({"inputs": inputs, "parameters": {"binary_data_output": True}}).encode()
    return header + data, {"Inference-Header-Content-Length": str(len(header))}


def client(url: str, model: str, body: bytes, headers: dict[str, str], start: float, end: float) -> list[float]:
    """The latencies of the requests that were answered between `start` and `end`."""
    connection, latencies = http.client.HTTPConnection(url, timeout=120), []
    while (sent := time.monotonic()) < end:
        connection.request("POST", f"/v2/models/{model}/infer", body, headers)
        response = connection.getresponse()
        answer, answered = response.read(), time.monotonic()
        if response.status != 200:
            raise RuntimeError(f"status {response.status}: {answer[:300]!r}")
        if start <= answered < end:
            latencies.append(answered - sent)
    return latencies


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--url", default="127.0.0.1:8000")
    parser.add_argument("--clients", default="1,4,16,64", type=lambda text: [int(word) for word in text.split(",")])
    parser.add_argument("--seconds", type=float, default=10)
    parser.add_argument("--length", type=int, default=128)
    args = parser.parse_args()
    body, headers = request_for(args.url, args.model, args.length)
    print("| Clients | Requests/s | Median, ms | p99, ms | Requests | Load |\n|---|---|---|---|---|---|")
    for count in args.clients:
        with multiprocessing.get_context("fork").Pool(count) as pool:
            start = time.monotonic() + WARM_UP_SECONDS
            work = [(args.url, args.model, body, headers, start, start + args.seconds)] * count
            latencies = 1e3 * np.concatenate(pool.starmap(client, work, chunksize=1))
        median, p99 = np.percentile(latencies, [50, 99])
        rate, load = len(latencies) / args.seconds, os.getloadavg()[0]
        print(f"| {count} | {rate:.0f} | {median:.1f} | {p99:.1f} | {len(latencies)} | {load:.1f} |", flush=True)


if __name__ == "__main__":
    main()
