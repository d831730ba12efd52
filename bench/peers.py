"""PyTorch's fastest ways to run a network, and how they are timed."""

import itertools
import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
import torch._inductor.config as inductor
from catalogue import Network
from catalogue.network import timed
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils.fusion import fuse_conv_bn_eval

WARM_UPS, REPLAYS = 20, 200
CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
HAS_GPU = torch.cuda.is_available()


def cudnn_attention() -> Any:
    return sdpa_kernel(SDPBackend.CUDNN_ATTENTION) if HAS_GPU else nullcontext()


def lean_encoder(vision: bool) -> Any:
    """BERT-base on token ids, or ViT-B/16 on images."""

    class Block(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.qkv, self.merge = nn.Linear(768, 2304), nn.Linear(768, 768)
            self.mlp = nn.Sequential(nn.Linear(768, 3072), nn.GELU(), nn.Linear(3072, 768))
            self.norm1, self.norm2 = nn.LayerNorm(768), nn.LayerNorm(768)

        def attend(self, x: Any) -> Any:
            q, k, v = self.qkv(x).unflatten(-1, (3, 12, 64)).permute(2, 0, 3, 1, 4)
            with cudnn_attention():
                heads = nn.functional.scaled_dot_product_attention(q, k, v)
            return self.merge(heads.transpose(1, 2).flatten(2))

        def forward(self, x: Any) -> Any:
            if vision:
                x = x + self.attend(self.norm1(x))
                return x + self.mlp(self.norm2(x))
            x = self.norm1(x + self.attend(x))
            return self.norm2(x + self.mlp(x))

    class Encoder(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.embed = nn.Linear(768, 768) if vision else nn.Embedding(30522, 768)
            self.positions = nn.Parameter(torch.randn(197 if vision else 128, 768))
            self.blocks = nn.Sequential(*(Block() for _ in range(12)))
            self.norm, self.head = nn.LayerNorm(768), nn.Linear(768, 1000)

        def forward(self, x: Any) -> Any:
            if not vision:
                return self.blocks(self.norm(self.embed(x) + self.positions))
            patches = x.reshape(-1, 3, 14, 16, 14, 16).permute(0, 2, 4, 3, 5, 1).reshape(-1, 196, 768)
            x = nn.functional.pad(self.embed(patches), (0, 0, 1, 0)) + self.positions
            return self.head(self.norm(self.blocks(x)[:, 0]))

    return Encoder()


def lean_network(name: str, batch: int) -> Network:
    """bert_lean or vit_lean: that model written for speed, with one product for Q, K and V, and no mask."""
    vision = name == "vit_lean"
    x = torch.randn(batch, 3, 224, 224) if vision else torch.randint(0, 30000, (batch, 128))
    return timed(lean_encoder(vision).eval(), x)


def fused_resnet(model: Any) -> Callable[..., Any]:
    """A bottleneck ResNet as one cuDNN call per convolution."""

    def fold(conv: Any, norm: Any) -> Any:
        return fuse_conv_bn_eval(conv, norm).to(memory_format=torch.channels_last)

    def conv_relu(c: Any, x: Any, skip: Any = None) -> Any:
        geometry = (c.stride, c.padding, c.dilation, c.groups)
        if skip is None:
            return torch.cudnn_convolution_relu(x, c.weight, c.bias, *geometry)
        return torch.cudnn_convolution_add_relu(x, c.weight, skip, 1.0, c.bias, *geometry)

    stem, blocks = fold(model.conv1, model.bn1), []
    for b in [*model.layer1, *model.layer2, *model.layer3, *model.layer4]:
        last, down = fold(b.conv3, b.bn3), fold(*b.downsample) if b.downsample else None
        if down:
            last.bias += down.bias
            down.bias = None
        blocks.append((fold(b.conv1, b.bn1), fold(b.conv2, b.bn2), last, down))

    def run(x: Any) -> Any:
        x = model.maxpool(conv_relu(stem, x))
        for first, middle, last, down in blocks:
            x = conv_relu(last, conv_relu(middle, conv_relu(first, x)), down(x) if down else x)
        return model.fc(x.mean((2, 3)))

    return run


def prepare(name: str, network: Network, peer: str) -> tuple[Callable[..., Any], list[Any]]:
    """The peer's function and its inputs. Weights and pictures are made channels-last."""
    inputs = list(network.samples[0].values())
    for weight in network.model.parameters():
        weight.data = weight.data.contiguous(memory_format=CHANNELS_LAST.get(weight.dim(), torch.contiguous_format))
    if inputs[0].is_floating_point() and inputs[0].dim() in CHANNELS_LAST and not network.operations:
        inputs[0] = inputs[0].contiguous(memory_format=CHANNELS_LAST[inputs[0].dim()])
    torch.backends.cudnn.benchmark = inductor.freezing = True
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = True

    def layer(*given: Any) -> Any:
        with cudnn_attention():
            return network.call(*given)

    run = layer if network.operations else network.call
    if peer != "graph":
        return torch.compile(run, mode="max-autotune-no-cudagraphs" if peer == "autotune" else None), inputs
    return fused_resnet(network.model) if HAS_GPU and name in ("resnet50", "resnet101", "resnet152") else run, inputs


def median_ms(run: Callable[..., Any], inputs: Sequence[Any], warm_up_ms: float = 0) -> float:
    """Of replays of a CUDA graph. Without a GPU it is of a few plain calls, which only shows that a case works."""
    with torch.no_grad():
        if not HAS_GPU:
            moments = [time.perf_counter(), *((run(*inputs), time.perf_counter())[1] for _ in range(3))]
            return 1e3 * statistics.median(b - a for a, b in itertools.pairwise(moments))
        with torch.cuda.stream(torch.cuda.Stream()):
            for _ in range(3):
                run(*inputs)
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                run(*inputs)
            end = time.perf_counter() + warm_up_ms / 1e3
            while time.perf_counter() < end:
                for _ in range(2):
                    graph.replay()
                torch.cuda.synchronize()
            marks = [torch.cuda.Event(enable_timing=True) for _ in range(WARM_UPS + REPLAYS + 1)]
            for mark in marks:
                graph.replay()
                mark.record()
            torch.cuda.synchronize()
    return statistics.median(a.elapsed_time(b) for a, b in itertools.pairwise(marks[WARM_UPS:]))
