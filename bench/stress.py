"""Runs ResNet-18 and MiniLM from 8 threads at changing shapes, through build/ferrule_stress.

    python3 bench/stress.py [--build build] [--runs 100000]

It needs a GPU, PyTorch, torchvision and transformers. The weights are seeded, so it needs no network.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

from catalogue import Variant, export, make_network

# Each input's smallest, tuned and largest shape.
RANGES = {"resnet18": ("1x3x224x224", "2x3x224x224", "4x3x224x224"), "minilm": ("1x4", "2x32", "8x128")}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--build", type=Path, default=Path("build"), help="the folder of the two programs")
    parser.add_argument("--runs", default="100000", help="inferences in all")
    parser.add_argument("--device", default="cuda")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        for name, (least, tuned, most) in RANGES.items():
            flags = ["--min-shape", f"*={least}", "--opt-shape", f"*={tuned}", "--max-shape", f"*={most}"]
            flags += ["--device", options.device, "--precision", "fp16", "--level", "1", "--strict"]
            model = export(make_network(name, Variant()), folder / f"{name}.onnx")
            subprocess.run(
                [options.build / "ferrule", "build", model, "-o", model.with_suffix(".engine"), *flags], check=True
            )
        engines = [folder / f"{name}.engine" for name in RANGES]
        command = [
            options.build / "ferrule_stress",
            "--runs",
            options.runs,
            "--build",
            folder / "resnet18.onnx",
            *engines,
        ]
        return subprocess.run(command, check=False).returncode


if __name__ == "__main__":
    sys.exit(main())
