"""Uses of the package that must not end in a signal. Each has its own process: python host_scripts.py NAME DEVICE"""

import contextlib
import copy
import itertools
import os
import pickle
import signal
import sys
import threading
import time
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper, parser

import ferrule
from ferrule import errors

OPTIONS = {"device": sys.argv[2], "cache": "cache", "guard": "off", "level": 0, "precision": "fp32"}


def parse(text):
    return parser.parse_model(f'<ir_version: 10, opset_import: ["" : 18]> graph {text}')


def doubling(width):
    model = parse(f"(float[n, {width}] x) => (float[n, {width}] y) {{ y = MatMul(x, w) }}")
    model.graph.initializer.append(numpy_helper.from_array(2 * np.eye(width, dtype="f"), "w"))
    return model


# It never ends if x is so large that subtracting 1 changes nothing.
COUNTDOWN = parse("""(float x) => (float y) <bool yes = {1}> {
  y = Loop<body = body(int64 i, bool c, float v) => (bool more, float w) {
    one = Constant<value_float = 1.0>()  w = Sub(v, one)  more = Greater(w, one)
  }>("", yes, x)
}""")


def in_threads(*works):
    failures = []
    threading.excepthook = failures.append
    threads = [threading.Thread(target=work) for work in works]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert not failures, failures


def forever(work):
    threading.Thread(target=lambda: [work() for _ in itertools.count()], daemon=True).start()


def exit_while_threads_run_and_build():
    endless, engine = ferrule.build(COUNTDOWN, **OPTIONS), ferrule.build(doubling(16), **OPTIONS)
    forever(lambda: endless(np.float32(1e9)))
    forever(lambda: engine(np.ones((4, 16), "f")))
    forever(lambda: ferrule.build(doubling(16), **OPTIONS))
    time.sleep(0.2)


def close_and_share():
    engine = ferrule.build(doubling(64), shapes={"x": [(1, 64), (8, 64), (32, 64)]}, **OPTIONS)
    context = engine.create_context()

    def run(rows, call):
        for _ in range(100):
            assert (call({"x": np.full((rows, 64), rows, "f")})["y"] == np.full((rows, 64), 2 * rows)).all()

    in_threads(*(lambda rows=rows: run(rows, context.run) for rows in (3, 17, 32)))

    def until_closed(work):
        def repeat():
            with pytest.raises(errors.InvalidArgumentError):
                while True:
                    work()

        return repeat

    works = (
        engine.serialize,
        engine.describe,
        engine.create_context,
        lambda: run(5, engine),
        lambda: run(9, context.run),
    )
    in_threads(*map(until_closed, works), lambda: (time.sleep(0.05), engine.close(), context.close()))


def copies_and_misuse():
    model = copy.deepcopy(copy.copy(ferrule.Model(doubling(4))))
    engine = ferrule.build(model, **OPTIONS)
    twin, context, options = copy.copy(engine), engine.create_context(), ferrule.Options()
    engine.close()
    for each in twin, copy.deepcopy(twin), pickle.loads(pickle.dumps(twin)):
        assert each(np.ones((1, 4), "f"))[0].tolist() == [[2] * 4]
    for misuse in (copy.copy, context), (copy.copy, options), (pickle.dumps, model), (ferrule.build, model, twin):
        with pytest.raises(TypeError):
            misuse[0](*misuse[1:])
    options = ferrule.Options(progress=lambda *_: options.set("level", 1), **OPTIONS)
    with pytest.raises(errors.InvalidArgumentError, match="while a build"):
        ferrule.build(model, options)

    found = ferrule.build(parse("(float[4] x) => (int64[1, ?] y) { y = NonZero(x) }"), **OPTIONS).create_context()
    x = np.ones(4, "f")
    found.set_address("x", x.ctypes.data)
    found.set_allocator(lambda *_: (found.close(), found.run({"x": x})))
    with pytest.raises(errors.InvalidArgumentError, match="within its own run"):
        found.enqueue()


def files_rewritten_while_open():
    """Small files are copied, and large ones mapped."""
    for width, external, while_building in (8, False, False), (1500, False, True), (1500, True, False):
        onnx.save(doubling(width), "m.onnx", save_as_external_data=external, location="m.data")
        model, paths = ferrule.Model("m.onnx"), ["m.onnx", "m.data"]

        def rewrite(*_, paths=paths):
            while paths:
                Path(paths.pop()).write_bytes(b"gone")

        if not while_building:
            rewrite()
        engine = ferrule.build(model, progress=rewrite, **OPTIONS)
        assert (engine(np.ones((1, width), "f"))[0] == 2).all()
        os.remove("m.data")


@contextlib.contextmanager
def signalled(number, error, delay):
    threading.Timer(delay, os.kill, (os.getpid(), number)).start()
    with pytest.raises(error):
        yield


def signals_stop_a_loop():
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    engine = ferrule.build(COUNTDOWN, **OPTIONS)
    for number, error in (signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit):
        with signalled(number, error, 0.1):
            engine(np.float32(1e9))
        assert engine(np.float32(4.5))[0] == 0.5
    with signalled(signal.SIGINT, KeyboardInterrupt, 0.1):
        engine.create_context().time({"x": np.float32(3)}, duration_ms=1e9)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def ctrl_c_stops_a_build():
    signal.signal(signal.SIGINT, signal.default_int_handler)
    model = doubling(1024)
    del model.graph.node[:]
    names = ["x", *map(str, range(2000)), "y"]
    model.graph.node.extend(helper.make_node("MatMul", [a, "w"], [b]) for a, b in itertools.pairwise(names))
    built = []
    with signalled(signal.SIGINT, KeyboardInterrupt, 0.3):
        built.append(ferrule.build(model, shapes={"x": (256, 1024)}, **OPTIONS | {"guard": "full"}))
    assert not built


if __name__ == "__main__":
    globals()[sys.argv[1]]()
    print("done")
