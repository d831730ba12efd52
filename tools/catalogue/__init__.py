"""The networks that the benchmarks time and the tools check: how to make each one, its inputs and its export.

A network has its published weights, or seeded random ones. Makers name no device, so they follow PyTorch's default.
"""

from collections.abc import Callable

import torch

from . import attending, convolutional, large, layers
from .network import Network, Variant, export

__all__ = ["CHECKED", "PUBLISHED", "Network", "Variant", "export", "make_network"]

Makers = dict[str, Callable[[Variant], Network]]


def named(module: object, names: str) -> Makers:
    return {name: getattr(module, name) for name in names.split()}


TRANSFORMERS = named(attending, "bert minilm vit dinov2 gpt2 llama t5 t5_encoder whisper_encoder detr")
PUBLISHED = set(TRANSFORMERS) - {"llama"}
# These have open axes, inputs of two sizes, and weights that are conditioned so that every block moves the output.
CHECKED: Makers = {
    **TRANSFORMERS,
    **{
        name: convolutional.classifier(name)
        for name in ("efficientnet_b0", "convnext_tiny", "densenet121", "shufflenet_v2_x1_0")
    },
    **named(convolutional, "deeplabv3 unet ssdlite lstm"),
}
CATALOGUE: Makers = {
    **CHECKED,
    **named(convolutional, "yolo esrgan unet3d"),
    **large.MAKERS,
    "deeplabv3_resnet50": convolutional.deeplabv3,
    "efficientnet_v2_s": convolutional.classifier("efficientnet_v2_s", 384),
}


def make_network(name: str, variant: Variant) -> Network:
    """A name is one of the catalogue's, a single layer's such as linear_4096x768x3072, or one of torchvision's."""
    torch.manual_seed(variant.seed)
    network = layers.make_layer(name) or (CATALOGUE.get(name) or convolutional.classifier(name))(variant)
    network.model.eval()
    return network
