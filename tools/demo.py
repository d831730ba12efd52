"""Fetches a pretrained ResNet, builds an engine from it, and names what is in a photograph.

    python tools/demo.py [--model NAME] [PICTURE ...]

The weights come from the Hugging Face hub. The ONNX file is written from them here, so PyTorch is not needed.
"""

import argparse
import json
import os
import shlex
import subprocess
import sys
from importlib import metadata
from pathlib import Path
from typing import Any

import onnx
from huggingface_hub import hf_hub_download
from onnx import TensorProto, helper, numpy_helper
from safetensors.numpy import load_file

BUILD = Path(__file__).resolve().parents[1] / os.environ.get("FERRULE_BUILD", "build")
MODELS = ["timm/resnet50.a1_in1k", "timm/resnet18.a1_in1k"]
LABELS = "microsoft/resnet-50"  # Its config names ImageNet's classes.
PHOTOGRAPH = "skimage/data/chelsea.png"
CREDIT = "Chelsea the cat, by Stefan van der Walt (CC0), from scikit-image's sample data"


class ResNet:
    """The graph of a ResNet whose weights have torchvision's names, as timm's do."""

    def __init__(self, weights: dict[str, Any]) -> None:
        self.weights = weights
        self.nodes: list[onnx.NodeProto] = []

    def node(self, op_type: str, name: str, inputs: list[str], **attributes: Any) -> str:
        self.nodes.append(helper.make_node(op_type, inputs, [name], name, **attributes))
        return name

    def normalised_conv(self, x: str, conv: str, norm: str, stride: int) -> str:
        side = self.weights[f"{conv}.weight"].shape[-1]
        x = self.node("Conv", conv, [x, f"{conv}.weight"], strides=[stride] * 2, pads=[side // 2] * 4)
        statistics = [f"{norm}.{part}" for part in ("weight", "bias", "running_mean", "running_var")]
        return self.node("BatchNormalization", norm, [x, *statistics])

    def block(self, x: str, name: str, stride: int) -> str:
        depth = 3 if f"{name}.conv3.weight" in self.weights else 2
        y = x
        for i in range(1, depth + 1):
            y = self.normalised_conv(y, f"{name}.conv{i}", f"{name}.bn{i}", stride if i == depth - 1 else 1)
            if i < depth:
                y = self.node("Relu", f"{name}.relu{i}", [y])
        if f"{name}.downsample.0.weight" in self.weights:
            x = self.normalised_conv(x, f"{name}.downsample.0", f"{name}.downsample.1", stride)
        return self.node("Relu", name, [self.node("Add", f"{name}.add", [y, x])])

    def model(self) -> onnx.ModelProto:
        x = self.node("Relu", "relu", [self.normalised_conv("data", "conv1", "bn1", 2)])
        x = self.node("MaxPool", "maxpool", [x], kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
        for stage in range(1, 5):
            index = 0
            while f"layer{stage}.{index}.conv1.weight" in self.weights:
                x = self.block(x, f"layer{stage}.{index}", 2 if stage > 1 and index == 0 else 1)
                index += 1
        x = self.node("Flatten", "flatten", [self.node("GlobalAveragePool", "pool", [x])])
        self.node("Gemm", "logits", [x, "fc.weight", "fc.bias"], transB=1)

        used = {name for node in self.nodes for name in node.input}
        graph = helper.make_graph(
            self.nodes,
            "resnet",
            [helper.make_tensor_value_info("data", TensorProto.FLOAT, ["batch", 3, 224, 224])],
            [helper.make_tensor_value_info("logits", TensorProto.FLOAT, ["batch", len(self.weights["fc.bias"])])],
            [numpy_helper.from_array(value, name) for name, value in self.weights.items() if name in used],
        )
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def fetch(repository: str, file: str) -> Path:
    try:
        return Path(hf_hub_download(repository, file))
    except Exception as error:  # The client raises its own errors, its HTTP library's and the system's.
        sys.exit(f"cannot fetch {file} of {repository} from the Hugging Face hub: {error}")


def write_whole(path: Path, contents: bytes) -> None:
    partial = path.with_suffix(".partial")
    partial.write_bytes(contents)
    partial.replace(path)


def ferrule(binary: Path, *arguments: str | Path) -> None:
    words = [os.path.relpath(word) if isinstance(word, Path) else word for word in [binary, *arguments]]
    print(f"\n$ {shlex.join(words)}", flush=True)
    if status := subprocess.run([binary, *words[1:]], check=False).returncode:
        sys.exit(status)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("pictures", nargs="*", type=Path, help="JPEG or PNG files, or folders of them")
    parser.add_argument("--model", choices=MODELS, default=MODELS[0])
    parser.add_argument("--ferrule", type=Path, default=BUILD / "ferrule", help="the binary")
    parser.add_argument("--folder", type=Path, default=BUILD / "demo", help="receives the model and the engine")
    args = parser.parse_args()
    if not args.ferrule.is_file():
        sys.exit(f"{args.ferrule} does not exist: run make first")

    args.folder.mkdir(parents=True, exist_ok=True)
    model, labels = args.folder / f"{Path(args.model).stem}.onnx", args.folder / "labels.txt"
    if not model.exists():
        print(f"Fetching {args.model}", flush=True)
        write_whole(model, ResNet(load_file(fetch(args.model, "model.safetensors"))).model().SerializeToString())
    if not labels.exists():
        names = json.loads(fetch(LABELS, "config.json").read_text())["id2label"]
        write_whole(labels, "".join(f"{names[str(index)]}\n" for index in range(len(names))).encode())
    pictures = args.pictures
    if not pictures:
        pictures = [args.folder / Path(PHOTOGRAPH).name]
        write_whole(pictures[0], Path(str(metadata.distribution("scikit-image").locate_file(PHOTOGRAPH))).read_bytes())
        print(f"Photograph: {CREDIT}")

    binary, engine = args.ferrule.resolve(), model.with_suffix(".engine")
    ferrule(
        binary,
        "build",
        model,
        "-o",
        engine,
        "--precision",
        "fp16",
        "--shape",
        "data=1x3x224x224",
        "--samples",
        pictures[0],
    )
    ferrule(binary, "run", engine, "--labels", labels, *pictures)
    ferrule(binary, "bench", engine)


if __name__ == "__main__":
    main()
