"""Transformers that are checked at several sizes, most of them also with their published weights."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .network import BATCH, TEXT, Inputs, Network, Variant, condition, image_network, pictures, timed

SMALL_ENCODER = {"hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 256}


def transformer(variant: Variant, kind: str, hub: str, full: dict[str, Any], small: dict[str, Any]) -> Any:
    import transformers

    model_class = getattr(transformers, kind)
    attention = "eager" if variant.attention == "eager" else None  # the default is SDPA wherever a part has it
    if variant.pretrained:
        return model_class.from_pretrained(hub, attn_implementation=attention, dtype=torch.float32).eval()
    model = model_class(model_class.config_class(**(small if variant.small else full), attn_implementation=attention))
    if not variant.batch:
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
    if variant.batch:
        return timed(
            model, torch.randint(0, 30000, (variant.batch, 128)), call=lambda ids: model(ids).last_hidden_state
        )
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


def vit(variant: Variant) -> Network:
    hub = "google/vit-base-patch16-224"
    model = transformer(variant, "ViTForImageClassification", hub, {"num_labels": 1000}, SMALL_ENCODER)
    return image_network(variant, model, lambda pixels: model(pixels).logits)


def dinov2(variant: Variant) -> Network:
    full = {"hidden_size": 384, "num_attention_heads": 6, "image_size": 518, "patch_size": 14}
    model = transformer(variant, "Dinov2Model", "facebook/dinov2-small", full, full | SMALL_ENCODER)
    return image_network(variant, model, lambda pixels: model(pixels).last_hidden_state)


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

    if variant.batch:
        inputs = torch.randn(variant.batch, 3, 800, 800), torch.ones(variant.batch, 800, 800, dtype=torch.long)
        return Network(
            model, lambda *both: call(*both)[1], [dict(zip(("pixel_values", "pixel_mask"), inputs, strict=True))]
        )

    def sample(height: int, width: int, shown: int) -> Inputs:
        mask = (torch.arange(width) < shown).long().expand(1, height, width).contiguous()
        return {"pixel_values": pictures(1, height, width) * mask, "pixel_mask": mask}

    dynamic = {"pixel_values": {2: "height", 3: "width"}, "pixel_mask": {1: "height", 2: "width"}}
    return Network(model, call, [sample(480, 640, 500), sample(800, 800, 800)], dynamic)
