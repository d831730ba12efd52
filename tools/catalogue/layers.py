"""Single layers in FP16, whose names give their sizes."""

import re
from functools import partial

import torch
from torch import nn

from .network import Network, timed


def make_layer(name: str) -> Network | None:
    """attention_BxHxNxD, causal_BxHxNxD, linear_MxNxK or batched_BxMxNxK. None for any other name."""
    found = re.fullmatch(r"(attention|causal|linear|batched)_(\d+(?:x\d+)+)", name)
    if not found:
        return None
    kind, sizes = found[1], [int(size) for size in found[2].split("x")]
    if kind == "linear":
        m, n, k = sizes
        return timed(nn.Linear(k, n), torch.randn(m, k), half=True, operations=2 * m * n * k)
    if kind == "batched":
        b, m, n, k = sizes
        inputs = torch.randn(b, m, k), torch.randn(b, n, k)
        return timed(
            nn.Identity(), *inputs, call=lambda x, y: x @ y.transpose(1, 2), half=True, operations=2 * b * m * n * k
        )
    b, heads, n, d = sizes
    attend = partial(nn.functional.scaled_dot_product_attention, is_causal=kind == "causal")
    operations = (2 if kind == "causal" else 4) * b * heads * n * n * d
    return timed(nn.Identity(), *(torch.randn(sizes) for _ in "qkv"), call=attend, half=True, operations=operations)
