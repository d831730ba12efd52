"""Runs ResNet-18 and MiniLM from 8 threads at changing shapes, through build/ferrule_stress.

    python3 bench/stress.py [--build build] [--runs 100000]

It needs a GPU, PyTorch, torchvision and transformers. The weights are seeded, so it needs no network.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import torchvision
import transformers

# Each input's smallest, tuned and largest shape.
RANGES = {"resnet18": ("1x3x224x224", "2x3x224x224", "4x3x224x224"), "minilm": ("1x4", "2x32", "8x128")}


def export(folder: Path) -> None:
    torch.manual_seed(0)
    sizes = {"hidden_size": 384, "num_hidden_layers": 6, "num_attention_heads": 12, "intermediate_size": 1536}
    encoder = transformers.BertModel(transformers.BertConfig(**sizes), add_pooling_layer=False)
    minilm = torch.nn.ModuleList([encoder])
    minilm.forward = lambda tokens: encoder(input_ids=tokens).last_hidden_state
    for name, model, example, axes in [
        ("resnet18", torchvision.models.resnet18(), torch.zeros(2, 3, 224, 224), {0: "batch"}),
        ("minilm", minilm, torch.ones(2, 32, dtype=torch.int64), {0: "batch", 1: "length"}),
    ]:
        names = {"input_names": ["x"], "dynamic_axes": {"x": axes}}
        torch.onnx.export(model.eval(), (example,), folder / f"{name}.onnx", opset_version=17, dynamo=False, **names)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--build", type=Path, default=Path("build"), help="the folder of the two programs")
    parser.add_argument("--runs", default="100000", help="inferences in all")
    parser.add_argument("--device", default="cuda")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        export(folder)
        for name, (least, tuned, most) in RANGES.items():
            flags = ["--min-shape", f"x={least}", "--opt-shape", f"x={tuned}", "--max-shape", f"x={most}"]
            flags += ["--device", options.device, "--precision", "fp16", "--level", "1", "--strict"]
            model = folder / f"{name}.onnx"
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
