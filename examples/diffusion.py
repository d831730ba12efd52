"""Make a picture with a Diffusers pipeline whose UNet and VAE decoder run through Ferrule.

    python3 examples/diffusion.py "A lighthouse at dusk" -o lighthouse.png

It needs torch, diffusers, transformers and onnx. --model names another pipeline with a UNet, such as Stable Diffusion
XL, on the Hugging Face hub or in a folder. The first run exports and builds both parts, and later runs load
their engines.
"""

import argparse
import hashlib
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from diffusers import DiffusionPipeline
from torch.utils import _pytree as pytree

import ferrule


class OnTensors(torch.nn.Module):
    """A method as a function of its tensors alone. Its other arguments stay as they were in one call."""

    def __init__(self, module: Any, method: Callable[..., Any], leaves: list[Any], structure: Any) -> None:
        super().__init__()
        self.module, self.method, self.leaves, self.structure = module, method, leaves, structure

    def forward(self, *tensors: Any) -> Any:
        given = iter(tensors)
        leaves = [next(given) if torch.is_tensor(leaf) else leaf for leaf in self.leaves]
        arguments, keywords = pytree.tree_unflatten(leaves, self.structure)
        return self.method(*arguments, **keywords)[0]


def fingerprint(module: Any, call: str) -> str:
    """Covers all that an engine depends on, so that other weights or another size never find this one's file."""
    machine = torch.cuda.get_device_name() if torch.cuda.is_available() else "cpu"
    digest = hashlib.sha256(f"{call} {sorted(module.config.items())} {machine}".encode())
    for weight in module.state_dict().values():
        digest.update(weight.cpu().contiguous().view(-1).view(torch.uint8).numpy())
    return digest.hexdigest()[:16]


def build(function: OnTensors, tensors: list[Any], device: str) -> ferrule.Engine:
    """The pipeline's own first inputs are the sample, from which Ferrule learns what may be FP16."""
    feed = {f"input_{i}": x for i, x in enumerate(tensors)}
    with tempfile.TemporaryDirectory() as scratch:
        path = str(Path(scratch, "model.onnx"))
        torch.onnx.export(function, tuple(tensors), path, input_names=list(feed), opset_version=17, dynamo=False)
        model = ferrule.Model(path)
        sample = {info.name: feed[info.name] for info in model.inputs}
        return ferrule.build(model, precision="fp16", device=device, samples=[sample])


def accelerate(module: Any, name: str, folder: Path) -> None:
    """Replaces a method that pipelines call with return_dict=False. Each new set of shapes gets its own engine."""
    method, engines = getattr(module, name), dict[str, ferrule.Engine]()

    def through_ferrule(*arguments: Any, **keywords: Any) -> tuple[Any]:
        keywords.pop("generator", None)  # a decoder is given one, and draws nothing
        leaves, structure = pytree.tree_flatten((arguments, keywords))
        tensors = [leaf.to(module.device) for leaf in leaves if torch.is_tensor(leaf)]
        call = f"{name} {structure} {[(x.shape, x.dtype) if torch.is_tensor(x) else x for x in leaves]}"
        if call not in engines:
            path = folder / f"{type(module).__name__}-{fingerprint(module, call)}.engine"
            if not path.exists():
                print(f"Building {path}", flush=True)
                build(OnTensors(module, method, leaves, structure).eval(), tensors, module.device.type).save(path)
            engines[call] = ferrule.load(path)
        engine = engines[call]
        (result,) = engine(*(tensors[int(info.name.removeprefix("input_"))] for info in engine.inputs))
        engine.synchronize()  # raises if a value overflowed
        return (result,)

    setattr(module, name, through_ferrule)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("prompt")
    parser.add_argument("-o", "--output", type=Path, default=Path("picture.png"))
    parser.add_argument("--model", default="stable-diffusion-v1-5/stable-diffusion-v1-5")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--folder", type=Path, default=Path("build/diffusion"), help="keeps the engines")
    parser.add_argument("--pytorch", action="store_true", help="leave the pipeline as it is, to compare")
    args = parser.parse_args()

    device, dtype = ("cuda", torch.float16) if torch.cuda.is_available() else ("cpu", torch.float32)
    pipeline = DiffusionPipeline.from_pretrained(args.model, torch_dtype=dtype).to(device)
    if not args.pytorch:
        args.folder.mkdir(parents=True, exist_ok=True)
        accelerate(pipeline.unet, "forward", args.folder)
        accelerate(pipeline.vae, "decode", args.folder)
    generator = torch.Generator().manual_seed(args.seed)
    pipeline(args.prompt, num_inference_steps=args.steps, generator=generator).images[0].save(args.output)
    print(f"Saved {args.output}")


if __name__ == "__main__":
    main()
