"""The networks that check_models.py exports: how to make each one, and inputs of two sizes for it.

A network has its published weights, or seeded random ones that are conditioned so that every block moves the output.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

Inputs = dict[str, Tensor]


@dataclass(frozen=True)
class Variant:
    pretrained: bool = False  # where published weights exist
    small: bool = False  # two narrow layers, for transformers with random weights
    attention: str = "sdpa"


@dataclass
class Network:
    model: nn.Module
    call: Callable[..., Any]  # from the inputs, in order, to a tensor or a tuple of them
    samples: list[Inputs]  # the first is traced
    dynamic: dict[str, dict[int, str]] = field(default_factory=dict)


class Wrapper(nn.Module):
    def __init__(self, network: Network) -> None:
        super().__init__()
        self.model, self.call = network.model, network.call

    def forward(self, *inputs: Tensor) -> Any:
        return self.call(*inputs)


def export(network: Network, path: Path, exporter: str, opset: int) -> None:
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
        )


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


# ---- Transformers ----

SMALL_ENCODER = {"hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 256}
BATCH, TEXT = {0: "batch"}, {0: "batch", 1: "length"}


def transformer(variant: Variant, kind: str, hub: str, full: dict[str, Any], small: dict[str, Any]) -> Any:
    import transformers

    model_class = getattr(transformers, kind)
    attention = "eager" if variant.attention == "eager" else None  # the default is SDPA wherever a part has it
    if variant.pretrained:
        return model_class.from_pretrained(hub, attn_implementation=attention, dtype=torch.float32).eval()
    model = model_class(model_class.config_class(**(small if variant.small else full), attn_implementation=attention))
    condition(model)
    return model.eval()


def sentences(batch: int, length: int) -> Inputs:
    """Token ids, with the later rows padded more and more."""
    kept = length - torch.arange(batch)[:, None] * length // (batch + 1)
    mask = (torch.arange(length) < kept).long()
    return {"input_ids": torch.randint(1000, 2000, (batch, length)), "attention_mask": mask}


def text_network(model: Any, call: Callable[..., Any]) -> Network:
    return Network(model, call, [sentences(2, 24), sentences(3, 77)], {"input_ids": TEXT, "attention_mask": TEXT})


def bert(variant: Variant, hub: str = "google-bert/bert-base-uncased", **full: Any) -> Network:
    model = transformer(variant, "BertModel", hub, full, {**SMALL_ENCODER, "vocab_size": 2000})
    model.pooler = None
    return text_network(model, lambda ids, mask: model(ids, attention_mask=mask).last_hidden_state)


def minilm(variant: Variant) -> Network:
    hub = "sentence-transformers/all-MiniLM-L6-v2"
    return bert(variant, hub, hidden_size=384, num_hidden_layers=6, intermediate_size=1536)


def gpt2(variant: Variant) -> Network:
    small = {"n_embd": 128, "n_layer": 2, "n_head": 2, "vocab_size": 2000}
    model = transformer(variant, "GPT2LMHeadModel", "openai-community/gpt2", {}, small)
    return text_network(model, lambda ids, mask: model(ids, attention_mask=mask, use_cache=False).logits)


def llama(variant: Variant) -> Network:
    """Rotary positions, RMSNorm, a SiLU gate and grouped queries, with past keys and values as inputs and outputs."""
    import transformers

    small = {**SMALL_ENCODER, "num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": 2000}
    full = {**small, "hidden_size": 576, "num_hidden_layers": 4, "num_attention_heads": 9, "num_key_value_heads": 3}
    model = transformer(Variant(False, variant.small, variant.attention), "LlamaForCausalLM", "", full, small)
    config = model.config
    names = [f"past_{kind}_{layer}" for layer in range(config.num_hidden_layers) for kind in ("keys", "values")]

    def call(ids: Tensor, mask: Tensor, *past: Tensor) -> tuple[Tensor, ...]:
        cache = transformers.DynamicCache(list(zip(past[::2], past[1::2], strict=True)))
        logits = model(ids, attention_mask=mask, past_key_values=cache, use_cache=True).logits
        return logits, *(tensor for layer in cache.layers for tensor in (layer.keys, layer.values))

    def sample(batch: int, past: int, length: int) -> Inputs:
        inputs = sentences(batch, past + length)
        inputs["input_ids"] = inputs["input_ids"][:, past:].contiguous()
        return inputs | {name: torch.randn(batch, config.num_key_value_heads, past, config.head_dim) for name in names}

    dynamic = {"input_ids": TEXT, "attention_mask": {0: "batch", 1: "total"}}
    dynamic |= {name: {0: "batch", 2: "past"} for name in names}
    return Network(model, call, [sample(2, 5, 3), sample(3, 0, 20), sample(1, 40, 1)], dynamic)


def t5_model(variant: Variant, kind: str) -> Any:
    small = {"d_model": 128, "d_ff": 256, "num_layers": 2, "num_heads": 2, "vocab_size": 2000}
    model = transformer(variant, kind, "google-t5/t5-small", {}, small)
    for name, parameter in model.named_parameters():
        if name.endswith(".q.weight") and not variant.pretrained:  # T5 keeps the attention's scale in these weights
            parameter.data *= model.config.d_kv**-0.5
    return model


def t5_encoder(variant: Variant) -> Network:
    model = t5_model(variant, "T5EncoderModel")
    return text_network(model, lambda ids, mask: model(ids, attention_mask=mask).last_hidden_state)


def t5(variant: Variant) -> Network:
    model = t5_model(variant, "T5ForConditionalGeneration")
    network = text_network(
        model, lambda ids, mask, so_far: model(ids, mask, decoder_input_ids=so_far, use_cache=False).logits
    )
    for sample, length in zip(network.samples, (5, 19), strict=True):
        sample["decoder_input_ids"] = torch.randint(1000, 2000, (len(sample["input_ids"]), length))
    network.dynamic["decoder_input_ids"] = {0: "batch", 1: "decoded"}
    return network


def image_network(model: nn.Module, call: Callable[..., Any], side: int = 224) -> Network:
    return Network(model, call, [{"pixels": pictures(batch, side, side)} for batch in (2, 1)], {"pixels": BATCH})


def vit(variant: Variant) -> Network:
    hub = "google/vit-base-patch16-224"
    model = transformer(variant, "ViTForImageClassification", hub, {"num_labels": 1000}, SMALL_ENCODER)
    return image_network(model, lambda pixels: model(pixels).logits)


def dinov2(variant: Variant) -> Network:
    full = {"hidden_size": 384, "num_attention_heads": 6, "image_size": 518, "patch_size": 14}
    model = transformer(variant, "Dinov2Model", "facebook/dinov2-small", full, full | SMALL_ENCODER)
    return image_network(model, lambda pixels: model(pixels).last_hidden_state)


def whisper_encoder(variant: Variant) -> Network:
    small = {"d_model": 128, "encoder_layers": 2, "encoder_attention_heads": 2, "decoder_attention_heads": 2}
    model = transformer(variant, "WhisperModel", "openai/whisper-tiny", {}, small).encoder
    samples = [{"features": torch.randn(batch, 80, 3000) / 2} for batch in (2, 1)]
    return Network(model, lambda features: model(features).last_hidden_state, samples, {"features": BATCH})


def detr(variant: Variant) -> Network:
    import transformers

    narrow = {"depths": [1] * 4, "hidden_sizes": [32, 64, 64, 128], "embedding_size": 16} if variant.small else {}
    full = {"backbone_config": transformers.ResNetConfig(out_features=["stage4"], **narrow), "num_labels": 91}
    small = {**full, "encoder_layers": 2, "decoder_layers": 2, "encoder_ffn_dim": 256, "decoder_ffn_dim": 256}
    model = transformer(variant, "DetrForObjectDetection", "facebook/detr-resnet-50", full, small)

    def call(pixels: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        outputs = model(pixels, mask)
        return outputs.logits, outputs.pred_boxes

    def sample(height: int, width: int, shown: int) -> Inputs:
        mask = (torch.arange(width) < shown).long().expand(1, height, width).contiguous()
        return {"pixel_values": pictures(1, height, width) * mask, "pixel_mask": mask}

    dynamic = {"pixel_values": {2: "height", 3: "width"}, "pixel_mask": {1: "height", 2: "width"}}
    return Network(model, call, [sample(480, 640, 500), sample(800, 800, 800)], dynamic)


# ---- Convolutional and recurrent networks, all with random weights ----


def conditioned(model: nn.Module, call: Callable[..., Any], side: int = 224) -> Network:
    condition(model)
    settle_batch_norms(model, lambda: call(pictures(4, side, side)))
    return image_network(model, call, side)


def classifier(name: str) -> Callable[[Variant], Network]:
    def make(_: Variant) -> Network:
        import torchvision

        model = torchvision.models.get_model(name)
        return conditioned(model, model)

    return make


def deeplabv3(_: Variant) -> Network:
    import torchvision

    model = torchvision.models.get_model("deeplabv3_resnet50", weights_backbone=None)
    return conditioned(model, lambda pixels: model(pixels)["out"], 520)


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


def unet(_: Variant) -> Network:
    model = nn.Sequential(UNetLevel(3, 64, 4), nn.Conv2d(64, 2, 1))
    return conditioned(model, model, 256)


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


def lstm(_: Variant) -> Network:
    model = nn.LSTM(128, 256, num_layers=2, bidirectional=True)
    samples = [{"steps": torch.randn(length, 4, 128)} for length in (20, 57)]
    return Network(model, lambda steps: model(steps)[0], samples, {"steps": {0: "length"}})


TRANSFORMERS: dict[str, Callable[[Variant], Network]] = {
    make.__name__: make for make in (bert, minilm, vit, dinov2, gpt2, llama, t5, t5_encoder, whisper_encoder, detr)
}
PUBLISHED = set(TRANSFORMERS) - {"llama"}
CATALOGUE: dict[str, Callable[[Variant], Network]] = {
    **TRANSFORMERS,
    **{name: classifier(name) for name in ("efficientnet_b0", "convnext_tiny", "densenet121", "shufflenet_v2_x1_0")},
    **{make.__name__: make for make in (deeplabv3, unet, ssdlite, lstm)},
}


def make_network(name: str, variant: Variant) -> Network:
    torch.manual_seed(0)
    network = CATALOGUE[name](variant)
    network.model.eval()
    return network
