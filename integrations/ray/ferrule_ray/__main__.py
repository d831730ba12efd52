"""Serves an engine with Ray Serve, over the HTTP protocol that Triton's clients speak, until it is interrupted."""

import argparse
import importlib.util
import re
import signal
import socket
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import ferrule

from ._application import BATCH_WAIT_MS, MAX_REQUEST_MB, application
from ._batching import check_padding
from ._cluster import open_engine, private_settings

REQUEST_TIMEOUT_SECONDS = 60


def pad_value(text: str) -> tuple[str, float]:
    name, _, value = text.rpartition("=")
    with suppress(ValueError):
        if name:
            return name, int(value) if value.lstrip("-").isdecimal() else float(value)
    raise argparse.ArgumentTypeError(f"'{text}' is not of the form NAME=NUMBER")


def port(text: str) -> int:
    if not text.isdecimal() or not 0 < int(text) < 65536:
        raise argparse.ArgumentTypeError(f"'{text}' is not a port from 1 to 65535")
    return int(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="ferrule-serve", description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("engine", type=Path)
    add("--name", help="of the model, in its routes; by default the file's")
    add("--host", default="127.0.0.1", help="default: %(default)s")
    add("--port", type=port, default=8000, help="default: %(default)s")
    add("--replicas", type=int, help="default: one for each GPU, or for each node if the engine is for the CPU")
    add("--pad", type=pad_value, action="append", default=[], metavar="INPUT=VALUE", help="lets it be lengthened")
    add("--batch-wait-ms", type=float, default=BATCH_WAIT_MS, help="for more requests; default: %(default)g")
    add("--max-request-mb", type=float, default=MAX_REQUEST_MB, help="default: %(default)g")
    cluster = parser.add_mutually_exclusive_group().add_argument
    cluster("--address", help="of a Ray cluster to join; by default one is started, on loopback")
    cluster("--metrics-port", type=port, default=8002, help="of the cluster that is started; default: %(default)s")
    return parser.parse_args()


def require_free(flag: str, host: str, number: int) -> None:
    """Ray would only try again and again."""
    try:
        socket.create_server((host, number), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
    except OSError as error:
        raise OSError(f"{flag}: cannot listen on {host}:{number}: {error.strerror}") from None


def serve_engine(args: argparse.Namespace, undo: ExitStack) -> None:
    engine, padding = open_engine(args.engine), dict(args.pad)
    name = args.name or re.sub(r"[^\w.-]", "_", args.engine.stem)
    check_padding(engine, padding)
    if not args.address:
        require_free("--port", args.host, args.port)
        require_free("--metrics-port", "127.0.0.1", args.metrics_port)
        undo.enter_context(private_settings())
    import ray
    from ray import serve

    undo.callback(ray.shutdown)
    if args.address:
        ray.init(args.address)
    else:
        ray.init("local", include_dashboard=False, _metrics_export_port=args.metrics_port)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # in place of Ray's
    limits = {"batch_wait_ms": args.batch_wait_ms, "max_request_mb": args.max_request_mb}
    app = application(engine, name=name, replicas=args.replicas, padding=padding, **limits)
    engine.close()
    http = {"host": args.host, "port": args.port, "request_timeout_s": REQUEST_TIMEOUT_SECONDS}
    was_running = bool(serve.status().proxies)
    if not was_running:
        serve.start(proxy_location="HeadOnly", http_options=http)

    @undo.callback
    def withdraw() -> None:
        """What others started on the cluster is left running."""
        if was_running or serve.status().applications.keys() - {name}:
            serve.delete(name)
        else:
            serve.shutdown()

    serve.run(app, name=name)
    route = f"/v2/models/{name}/infer"
    place = f"{route}, where Ray Serve already listens" if was_running else f"http://{args.host}:{args.port}{route}"
    print(f"serving {place}", flush=True)
    while True:
        time.sleep(1)  # signal.pause() would sleep on if another thread took the signal


def main() -> None:
    args = parse_arguments()
    if not importlib.util.find_spec("ray"):
        sys.exit("error: ferrule-serve needs Ray: install the package's `ray` extra")
    try:
        with ExitStack() as undo, suppress(KeyboardInterrupt):
            serve_engine(args, undo)
    except (ferrule.Error, OSError, RuntimeError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
