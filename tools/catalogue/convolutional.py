"""Convolutional and recurrent networks, all with random weights."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .detector import SIDE, detector
from .network import Network, Variant, condition, image_network, pictures, settle_batch_norms, timed


def conditioned(variant: Variant, model: nn.Module, call: Callable[..., Any], side: int = 224) -> Network:
    if not variant.batch:
        condition(model)
        settle_batch_norms(model, lambda: call(pictures(4, side, side)))
    return image_network(variant, model, call, side)


def classifier(name: str, side: int = 224) -> Callable[[Variant], Network]:
    def make(variant: Variant) -> Network:
        import torchvision

        model = torchvision.models.get_model(name)
        return conditioned(variant, model, model, side)

    return make


def deeplabv3(variant: Variant) -> Network:
    import torchvision

    model = torchvision.models.get_model("deeplabv3_resnet50", weights_backbone=None)
    return conditioned(variant, model, lambda pixels: model(pixels)["out"], 520)


class UNetLevel(nn.Module):
    def __init__(self, inputs: int, width: int, levels_below: int) -> None:
        super().__init__()
        self.down = self.convolutions(inputs, width)
        self.below: nn.Module | None = None
        if levels_below:
            inner = UNetLevel(width, 2 * width, levels_below - 1)
            self.below = nn.Sequential(nn.MaxPool2d(2), inner, nn.ConvTranspose2d(2 * width, width, 2, 2))
            self.up = self.convolutions(2 * width, width)

    @staticmethod
    def convolutions(inputs: int, width: int) -> nn.Module:
        pairs = ((nn.Conv2d(each, width, 3, padding=1), nn.BatchNorm2d(width), nn.ReLU()) for each in (inputs, width))
        return nn.Sequential(*(layer for pair in pairs for layer in pair))

    def forward(self, x: Tensor) -> Any:
        x = self.down(x)
        return x if self.below is None else self.up(torch.cat([x, self.below(x)], 1))


def unet(variant: Variant) -> Network:
    model = nn.Sequential(UNetLevel(3, 64, 4), nn.Conv2d(64, 2, 1))
    return conditioned(variant, model, model, 256)


def ssdlite(_: Variant) -> Network:
    import torchvision

    model = torchvision.models.get_model("ssdlite320_mobilenet_v3_large", weights_backbone=None, detections_per_img=20)
    condition(model)
    # The last feature map has one pixel, so a few pictures leave some variances near 0, which magnifies any rounding.
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.eps = 0.05
    settle_batch_norms(model, lambda: model(list(pictures(4, 320, 320).sigmoid())))

    # The best detections come from a few of the feature maps, so each map's predictions are outputs too.
    predictions: list[Tensor] = []
    for head in [*model.head.regression_head.module_list, *model.head.classification_head.module_list]:
        head.register_forward_hook(lambda _head, _inputs, output: predictions.append(output))

    def call(pixels: Tensor) -> tuple[Tensor, ...]:
        predictions.clear()
        found = model(pixels)[0]
        return found["boxes"], found["scores"], found["labels"], *predictions

    return Network(model, call, [{"pixels": pictures(1, 320, 320).sigmoid()}])


def lstm(variant: Variant) -> Network:
    if variant.batch:
        wide = nn.LSTM(256, 512, num_layers=2, bidirectional=True)
        return timed(wide, torch.randn(200, variant.batch, 256), call=lambda steps: wide(steps)[0])
    model = nn.LSTM(128, 256, num_layers=2, bidirectional=True)
    samples = [{"steps": torch.randn(length, 4, 128)} for length in (20, 57)]
    return Network(model, lambda steps: model(steps)[0], samples, {"steps": {0: "length"}})


def yolo(variant: Variant) -> Network:
    return image_network(variant, *detector(), SIDE)


def esrgan(_: Variant) -> Network:
    """Real-ESRGAN's generator with 6 of its residual-in-residual blocks, as its anime model has."""

    class Dense(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.convs = nn.ModuleList(nn.Conv2d(64 + 32 * i, 32 if i < 4 else 64, 3, padding=1) for i in range(5))

        def forward(self, x: Tensor) -> Tensor:
            seen = [x]
            for conv in self.convs[:4]:
                seen.append(nn.functional.leaky_relu(conv(torch.cat(seen, 1)), 0.2))
            return x + 0.2 * self.convs[4](torch.cat(seen, 1))

    class Skip(nn.Sequential):
        def forward(self, x: Tensor) -> Tensor:
            return x + 0.2 * super().forward(x)

    def conv(c: int = 64, k: int = 64) -> nn.Module:
        return nn.Conv2d(c, k, 3, padding=1)

    trunk = Skip(*(Skip(Dense(), Dense(), Dense()) for _ in range(6)), conv())
    up = [layer for _ in range(2) for layer in (nn.Upsample(scale_factor=2), conv(), nn.LeakyReLU(0.2))]
    return timed(nn.Sequential(conv(3), trunk, *up, conv(), nn.LeakyReLU(0.2), conv(k=3)), torch.randn(1, 3, 256, 256))


def unet3d(_: Variant) -> Network:
    """nnU-Net's shape: 3-D convolutions, instance norms and transposed convolutions."""

    def block(c: int, k: int, stride: int = 1) -> nn.Module:
        convs = nn.Conv3d(c, k, 3, stride, 1), nn.Conv3d(k, k, 3, 1, 1)
        return nn.Sequential(*(m for conv in convs for m in (conv, nn.InstanceNorm3d(k, affine=True), nn.LeakyReLU())))

    class Level(nn.Module):
        def __init__(self, c: int, k: int, *deeper: int) -> None:
            super().__init__()
            self.down = block(c, k, 1 if c == 1 else 2)
            self.inner = nn.Sequential(Level(k, *deeper), nn.ConvTranspose3d(deeper[0], k, 2, 2)) if deeper else None
            self.up = block(2 * k, k) if deeper else nn.Identity()

        def forward(self, x: Tensor) -> Tensor:
            x = self.down(x)
            return self.up(torch.cat([x, self.inner(x)], 1)) if self.inner else x

    return timed(nn.Sequential(Level(1, 32, 64, 128, 256, 320), nn.Conv3d(32, 3, 1)), torch.randn(1, 1, 128, 128, 128))
