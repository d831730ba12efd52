"""Refit ResNet-50 with all the weights of another, by name and from its file, and compare with ONNX Runtime.

    python3 bench/refit_resnet.py [--device NAME] [--level N]

The normalisations are left in the ONNX files, so that it is Ferrule that folds them. Prints one JSON line per case.
"""

import argparse
import json
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from catalogue import Variant, export, make_network

import ferrule

LIMIT = 1e-2


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--level", type=int, default=3)
    arguments, passed = parser.parse_args(), True
    x = np.random.default_rng(0).standard_normal((2, 3, 224, 224), np.float32)
    with tempfile.TemporaryDirectory() as folder:
        old, new = (
            export(
                make_network("resnet50", Variant(seed=seed)), Path(folder, f"{seed}.onnx"), do_constant_folding=False
            )
            for seed in (0, 1)
        )
        (expected,) = onnxruntime.InferenceSession(new).run(None, {"pixels": x})
        engine = ferrule.build(old, shapes={"pixels": x.shape}, precision="fp16", portable=True, **vars(arguments))
        weights = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in onnx.load(new).graph.initializer}
        cases = {"before": lambda: engine, "by name": lambda: engine.refit(weights)}
        cases["by model"] = lambda: engine.refit({}, model=new)
        for case, make in cases.items():
            start = time.perf_counter()
            refitted = make()
            seconds = time.perf_counter() - start
            error = float(np.linalg.norm(refitted(x)[0] - expected) / np.linalg.norm(expected))
            print(json.dumps({"case": case, "weights": len(weights), "seconds": round(seconds, 3), "error": error}))
            passed &= (error > LIMIT) == (case == "before")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
