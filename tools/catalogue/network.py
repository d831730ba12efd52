"""What a network is, how it is exported, and how random weights are made to behave like trained ones."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

Inputs = dict[str, Tensor]
BATCH, TEXT = {0: "batch"}, {0: "batch", 1: "length"}


@dataclass(frozen=True)
class Variant:
    pretrained: bool = False  # where published weights exist
    small: bool = False  # two narrow layers, for transformers with random weights
    attention: str = "sdpa"
    batch: int = 0  # of the fixed size that a benchmark times; 0 gives open axes, and inputs of two sizes
    seed: int = 0


@dataclass
class Network:
    model: nn.Module
    call: Callable[..., Any]  # from the inputs, in order, to a tensor or a tuple of them
    samples: list[Inputs]  # the first is traced
    dynamic: dict[str, dict[int, str]] = field(default_factory=dict)
    half: bool = False  # it is published, and so exported, in FP16
    operations: int = 0  # the floating-point ones of a single layer


class Wrapper(nn.Module):
    def __init__(self, network: Network) -> None:
        super().__init__()
        self.model, self.call = network.model, network.call

    def forward(self, *inputs: Tensor) -> Any:
        return self.call(*inputs)


def export(network: Network, path: Path, exporter: str = "torchscript", opset: int = 17, **more: Any) -> Path:
    """Write the network with PyTorch's "torchscript" or "dynamo" exporter."""
    names = list(network.samples[0])
    options: dict[str, Any] = {"dynamic_axes": network.dynamic}
    if exporter == "dynamo":
        options = {"dynamic_shapes": (tuple(network.dynamic.get(name) for name in names),), "verbose": False}
    with torch.no_grad():
        torch.onnx.export(
            Wrapper(network).eval(),
            tuple(network.samples[0].values()),
            path,
            input_names=names,
            opset_version=opset,
            dynamo=exporter == "dynamo",
            **options,
            **more,
        )
    return path


# ---- Conditioning ----


def condition(model: nn.Module) -> None:
    """Give random weights a trained network's numerics: each layer keeps the scale, and no bias or gain is trivial."""
    for module in model.modules():
        kind = type(module).__name__
        own = dict(module.named_parameters(recurse=False))
        if isinstance(module, nn.BatchNorm2d):
            own["weight"].data.uniform_(0.4, 0.6)
            own["bias"].data.uniform_(0.15, 0.35)
            continue
        for name, parameter in own.items():
            if name in ("layer_scale", "lambda1"):
                parameter.data.uniform_(0.4, 0.6)
            elif name == "bias":
                parameter.data.normal_(0, 0.1)
            elif name == "weight" and "Norm" in kind:
                parameter.data.uniform_(0.8, 1.2)
            elif name == "weight" and isinstance(module, nn.Linear | nn.Conv1d | nn.Conv2d):
                parameter.data.normal_(0, parameter[0].numel() ** -0.5)
            elif name == "weight" and kind == "Conv1D":  # a transposed linear layer
                parameter.data.normal_(0, len(parameter) ** -0.5)
            elif isinstance(module, nn.Embedding):
                parameter.data.normal_(0, 0.5)


def settle_batch_norms(model: nn.Module, run: Callable[[], object]) -> None:
    """Set each BatchNorm's statistics to those of one run."""
    model.eval()
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.reset_running_stats()
            module.momentum = None
            module.train()
    with torch.no_grad():
        run()
    model.eval()


def pictures(batch: int, height: int, width: int) -> Tensor:
    """Noise with structure at several scales, so that pooled features differ from one picture to the next."""
    layers = (torch.randn(batch, 3, max(height // cell, 1), max(width // cell, 1)) for cell in (1, 8, 32, height))
    return torch.stack([nn.functional.interpolate(layer, (height, width)) for layer in layers]).sum(0) / 2


def image_network(variant: Variant, model: nn.Module, call: Callable[..., Any], side: int = 224) -> Network:
    if variant.batch:
        network = timed(model, torch.randn(8, 3, side, side), call=call)  # batch norms need several pictures
        return replace(network, samples=[{"x0": torch.randn(variant.batch, 3, side, side)}])
    return Network(model, call, [{"pixels": pictures(batch, side, side)} for batch in (2, 1)], {"pixels": BATCH})


def timed(model: nn.Module, *inputs: Tensor, call: Callable[..., Any] | None = None, **more: Any) -> Network:
    """A network of one fixed size, with the weights that its library gives it, as the benchmarks time it."""
    network = Network(model, call or model, [{f"x{i}": x for i, x in enumerate(inputs)}], **more)
    norms = [module for module in model.modules() if isinstance(module, nn.BatchNorm2d)]
    for norm in norms:  # so that activations stay bounded, and errors do not snowball
        nn.init.constant_(norm.weight, 0.5)
        nn.init.constant_(norm.bias, 0.25)
    if norms:
        settle_batch_norms(model, lambda: network.call(*inputs))
    return network


def convert(network: Network, dtype: Any) -> Network:
    """Gives the weights and the inputs that are floats this type."""
    network.model.to(dtype)
    for sample in network.samples:
        sample.update({name: x.to(dtype) for name, x in sample.items() if x.is_floating_point()})
    return network
