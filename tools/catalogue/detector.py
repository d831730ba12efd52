"""A one-stage detector for 640x640 pictures, with the layers and widths of YOLOv8s and its box decoding."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn import functional

SIDE, CLASSES, BINS = 640, 80, 16


def detector() -> tuple[Any, Callable[[Any], Any]]:
    """Return the layers, and a function that gives [batch, 4 + classes, 8400] for [batch, 3, 640, 640]."""

    def conv(channels: int, filters: int, taps: int = 1, stride: int = 1) -> Any:
        layer = nn.Conv2d(channels, filters, taps, stride, taps // 2)
        nn.init.normal_(layer.weight, std=1.3 / (channels * taps * taps) ** 0.5)
        return nn.Sequential(layer, nn.SiLU())

    def stage(channels: int, filters: int, depth: int = 1) -> Any:
        half = filters // 2
        pairs = [nn.Sequential(conv(half, half, 3), conv(half, half, 3)) for _ in range(depth)]
        return nn.ModuleList([conv(channels, filters), *pairs, conv((2 + depth) * half, filters)])

    def head(channels: int, width: int, results: int) -> Any:
        return nn.Sequential(conv(channels, width, 3), conv(width, width, 3), nn.Conv2d(width, results, 1))

    net = nn.Module()
    net.stem = conv(3, 32, 3, 2)
    net.shrink = nn.ModuleList(conv(width, 2 * width, 3, 2) for width in (32, 64, 128, 256))
    net.backbone = nn.ModuleList([stage(64, 64), stage(128, 128, 2), stage(256, 256, 2), stage(512, 512)])
    net.pyramid = nn.ModuleList([conv(512, 256), conv(1024, 512)])
    net.up = nn.ModuleList([stage(768, 256), stage(384, 128)])
    net.step = nn.ModuleList([conv(128, 128, 3, 2), conv(256, 256, 3, 2)])
    net.down = nn.ModuleList([stage(384, 256), stage(768, 512)])
    net.boxes = nn.ModuleList(head(channels, 64, 4 * BINS) for channels in (128, 256, 512))
    net.classes = nn.ModuleList(head(channels, 128, CLASSES) for channels in (128, 256, 512))
    net.expectation = nn.Conv2d(BINS, 1, 1, bias=False)
    net.expectation.weight.data = torch.arange(float(BINS)).view(1, BINS, 1, 1)
    sides = [SIDE // stride for stride in (8, 16, 32)]
    grids = [torch.stack(torch.meshgrid(*[torch.arange(n) + 0.5] * 2, indexing="xy")).flatten(1) for n in sides]
    net.register_buffer("centres", torch.cat(grids, 1)[None])
    net.register_buffer("strides", torch.cat([torch.full((1, n * n), SIDE / n) for n in sides], 1))

    def run_stage(layers: Any, x: Any, residual: bool = False) -> Any:
        parts = list(layers[0](x).chunk(2, 1))
        for pair in layers[1:-1]:
            parts.append(parts[-1] + pair(parts[-1]) if residual else pair(parts[-1]))
        return layers[-1](torch.cat(parts, 1))

    def features(x: Any) -> list[Any]:
        levels = [net.stem(x)]
        for shrink, layers in zip(net.shrink, net.backbone, strict=True):
            levels.append(run_stage(layers, shrink(levels[-1]), residual=True))
        pooled = [net.pyramid[0](levels[-1])]
        for _ in range(3):
            pooled.append(functional.max_pool2d(pooled[-1], 5, 1, 2))
        levels = [*levels[2:4], net.pyramid[1](torch.cat(pooled, 1))]
        for i, layers in zip((1, 0), net.up, strict=True):
            enlarged = functional.interpolate(levels[i + 1], scale_factor=2)
            levels[i] = run_stage(layers, torch.cat([enlarged, levels[i]], 1))
        for i, step, layers in zip((1, 2), net.step, net.down, strict=True):
            levels[i] = run_stage(layers, torch.cat([step(levels[i - 1]), levels[i]], 1))
        return levels

    def run(pixels: Any) -> Any:
        heads = zip(net.boxes, net.classes, features(pixels), strict=True)
        raw = torch.cat([torch.cat([box(x), kind(x)], 1).flatten(2) for box, kind, x in heads], 2)
        bins, scores = raw.split([4 * BINS, CLASSES], 1)
        distances = net.expectation(bins.reshape(len(pixels), 4, BINS, -1).transpose(1, 2).softmax(1))[:, 0]
        low, high = net.centres - distances[:, :2], net.centres + distances[:, 2:]
        return torch.cat([torch.cat([(low + high) / 2, high - low], 1) * net.strides, scores.sigmoid()], 1)

    return net, run
