"""Queues good and bad runs of a GPU engine from its CUDA graph, and prints what each call said as JSON.

python fault_replay.py ENGINE GOOD.npz BAD.npz...
"""

import ctypes
import json
import sys

import numpy as np

import ferrule
from ferrule._native import library

cuda = ctypes.CDLL("libcuda.so.1")
LOG = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int, ctypes.c_char_p)


def driver(name, *arguments):
    assert getattr(cuda, name)(*arguments) == 0, name


def said(status):
    return [status, library.ferrule_last_error().decode() if status else ""]


def main(path, good_file, *bad_files):
    primary, stream, log = ctypes.c_void_p(), ctypes.c_void_p(), []
    driver("cuInit", 0)
    driver("cuDevicePrimaryCtxRetain", ctypes.byref(primary), 0)
    driver("cuCtxSetCurrent", primary)
    driver("cuStreamCreate", ctypes.byref(stream), 1)
    context = ferrule.load(path).create_context()
    on_log = LOG(lambda _, level, message: log.append(message.decode()))
    library.ferrule_context_set_log(context.handle, on_log, None)
    hosts = {info.name: np.empty(info.shape, info.dtype) for info in (*context.inputs, *context.outputs)}
    addresses = {name: ctypes.c_uint64() for name in hosts}
    for name, address in addresses.items():
        driver("cuMemAlloc_v2", ctypes.byref(address), ctypes.c_size_t(hosts[name].nbytes))
        context.set_address(name, address.value)

    def run(file):
        for name, value in np.load(file).items():
            hosts[name][...] = value
            data, size = ctypes.c_void_p(hosts[name].ctypes.data), ctypes.c_size_t(value.nbytes)
            driver("cuMemcpyHtoDAsync_v2", addresses[name], data, size, stream)
        answer = said(library.ferrule_context_enqueue(context.handle, stream))
        for info in context.outputs:
            data, size = ctypes.c_void_p(hosts[info.name].ctypes.data), ctypes.c_size_t(hosts[info.name].nbytes)
            driver("cuMemcpyDtoHAsync_v2", data, addresses[info.name], size, stream)
        driver("cuStreamSynchronize", stream)
        return answer, [hosts[info.name].copy() for info in context.outputs]

    def status():
        return said(library.ferrule_context_status(context.handle))

    def recovers():
        answer, outputs = run(good_file)
        return not answer[0] and not status()[0] and all(map(np.array_equal, outputs, first))

    (_, first), _, _ = (run(good_file) for _ in range(3))  # the third run replays a graph
    reports = []
    for file in bad_files:
        queued, outputs = run(file)
        report = {"queued": queued, "status": status(), "again": status(), "recovers": recovers()}
        report["nan"] = all(np.isnan(y).all() for y in outputs if y.dtype.kind == "f")
        run(file)
        report |= {"next": run(good_file)[0], "recovers_again": recovers()}
        reports.append(report)
    run(bad_files[0])
    context.close()
    print(json.dumps({"first": [y.tolist() for y in first], "reports": reports, "log": log}))


if __name__ == "__main__":
    main(*sys.argv[1:])
