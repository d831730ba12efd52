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
import torch
import torchvision

import ferrule

LIMIT = 1e-2


def export_resnet(path: Path, seed: int) -> Path:
    """With random weights, and statistics that suit them."""
    torch.manual_seed(seed)
    model = torchvision.models.resnet50()
    for name, layer in model.named_modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = None
            layer.weight.data.uniform_(0.5, 1.5).mul_(0.2 if name.endswith("bn3") else 1)
            layer.bias.data.normal_(0, 0.1)
    with torch.no_grad():
        model(pixels := torch.randn(2, 3, 224, 224))
    names = {"input_names": ["x"], "output_names": ["logits"], "dynamic_axes": {"x": {0: "batch"}}}
    torch.onnx.export(model.eval(), (pixels,), path, do_constant_folding=False, dynamo=False, **names)
    return path


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--level", type=int, default=3)
    arguments, passed = parser.parse_args(), True
    x = np.random.default_rng(0).standard_normal((2, 3, 224, 224), np.float32)
    with tempfile.TemporaryDirectory() as folder:
        old, new = (export_resnet(Path(folder, f"{seed}.onnx"), seed) for seed in (0, 1))
        (expected,) = onnxruntime.InferenceSession(new).run(None, {"x": x})
        engine = ferrule.build(old, shapes={"x": x.shape}, precision="fp16", portable=True, **vars(arguments))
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
