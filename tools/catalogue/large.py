"""Language, diffusion, speech and vision models at their published sizes, with seeded weights and one input size."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .network import Network, Variant, timed

MAKERS: dict[str, Callable[[Variant], Network]] = {}


def listed(make: Callable[[Any], Network]) -> Callable[[Any], Network]:
    """A maker is given the transformers package, which is slow to import."""

    def with_library(variant: Variant) -> Network:
        import transformers

        network = make(transformers)
        if variant.batch > 1:
            raise ValueError(f"{make.__name__} has one size, and takes no batch")
        return network

    MAKERS[make.__name__] = with_library
    return make


def taking(module: Any, field: str, *inputs: Tensor, half: bool = False) -> Network:
    """A model whose result is one field of what it returns."""
    return timed(module, *inputs, call=lambda *given: getattr(module(*given), field), half=half)


# ---- Text ----


def text_encoder(module: Any, batch: int, length: int) -> Network:
    """The last row is padded."""
    mask = torch.ones(batch, length, dtype=torch.long)
    mask[-1, length * 3 // 4 :] = 0
    ids = torch.randint(5, 30000, (batch, length))
    return timed(module, ids, mask, call=lambda x, m: module(input_ids=x, attention_mask=m).last_hidden_state)


def llama_1b_step(hf: Any, new: int, past: int) -> Network:
    """One call, with past keys and values in and present ones out, as Optimum exports it."""
    config = hf.LlamaConfig(
        vocab_size=128256,
        hidden_size=2048,
        intermediate_size=8192,
        num_hidden_layers=16,
        num_attention_heads=32,
        num_key_value_heads=8,
        max_position_embeddings=8192,
    )
    module = hf.LlamaForCausalLM(config)

    def call(ids: Tensor, mask: Tensor, positions: Tensor, *earlier: Tensor) -> tuple[Tensor, ...]:
        cache = hf.DynamicCache(config=config)
        for layer, keys, values in zip(cache.layers, earlier[::2], earlier[1::2], strict=False):
            layer.lazy_initialization(keys, values)
            layer.keys, layer.values = keys, values
        out = module(
            input_ids=ids, attention_mask=mask, position_ids=positions, past_key_values=cache, logits_to_keep=1
        )
        return out.logits, *(x for layer in out.past_key_values.layers for x in (layer.keys, layer.values))

    inputs = {
        "ids": torch.randint(5, 30000, (1, new)),
        "mask": torch.ones(1, past + new, dtype=torch.long),
        "positions": torch.arange(past, past + new)[None],
    }
    shape = 1, config.num_key_value_heads, past, config.head_dim
    inputs |= {f"past.{i}": torch.randn(shape) for i in range(2 * config.num_hidden_layers if past else 0)}
    return Network(module, call, [inputs], half=True)


@listed
def llama_1b_decode(hf: Any) -> Network:
    return llama_1b_step(hf, new=1, past=1023)


@listed
def llama_1b_prefill(hf: Any) -> Network:
    return llama_1b_step(hf, new=1024, past=0)


@listed
def llama_1b(hf: Any) -> Network:
    """For any number of new and past tokens."""
    network = llama_1b_step(hf, new=3, past=5)
    network.dynamic = {name: {2: "past"} for name in network.samples[0]}
    network.dynamic |= {"ids": {1: "new"}, "mask": {1: "all"}, "positions": {1: "new"}}
    return network


@listed
def modernbert(hf: Any) -> Network:
    return text_encoder(hf.ModernBertModel(hf.ModernBertConfig()), 4, 2048)


@listed
def deberta_v3(hf: Any) -> Network:
    config = hf.DebertaV2Config(
        hidden_size=768,
        num_hidden_layers=12,
        num_attention_heads=12,
        intermediate_size=3072,
        relative_attention=True,
        position_buckets=256,
        pos_att_type=["p2c", "c2p"],
        share_att_key=True,
        norm_rel_ebd="layer_norm",
        position_biased_input=False,
    )
    return text_encoder(hf.DebertaV2Model(config), 8, 384)


# ---- Diffusion ----


@listed
def sd15_unet(_: Any) -> Network:
    import diffusers

    module = diffusers.UNet2DConditionModel(sample_size=64, cross_attention_dim=768, attention_head_dim=8)
    return taking(
        module, "sample", torch.randn(2, 4, 64, 64), torch.full((2,), 500), torch.randn(2, 77, 768), half=True
    )


@listed
def sd_vae_decoder(_: Any) -> Network:
    import diffusers

    module = diffusers.AutoencoderKL(
        down_block_types=["DownEncoderBlock2D"] * 4,
        up_block_types=["UpDecoderBlock2D"] * 4,
        block_out_channels=[128, 256, 512, 512],
        layers_per_block=2,
    )
    return timed(module, torch.randn(1, 4, 64, 64), call=lambda x: module.decode(x).sample)


@listed
def flux_4_blocks(_: Any) -> Network:
    import diffusers

    module = diffusers.FluxTransformer2DModel(num_layers=1, num_single_layers=3)

    def call(x: Tensor, text: Tensor, pooled: Tensor, step: Tensor, places: Tensor) -> Any:
        return module(x, text, pooled, step / 1000, places[512:], places[:512]).sample

    places = torch.cat([torch.zeros(512, 3), torch.cartesian_prod(*(torch.arange(n) for n in (1, 64, 64)))]).long()
    inputs = torch.randn(1, 4096, 64), torch.randn(1, 512, 4096), torch.randn(1, 768), torch.full((1,), 500), places
    return timed(module, *inputs, call=call, half=True)


# ---- Speech ----


@listed
def whisper_small_encoder(hf: Any) -> Network:
    config = hf.WhisperConfig(
        d_model=768,
        encoder_layers=12,
        encoder_attention_heads=12,
        encoder_ffn_dim=3072,
        decoder_layers=1,
        decoder_attention_heads=12,
    )
    return taking(hf.WhisperModel(config).encoder, "last_hidden_state", torch.randn(4, 80, 3000))


@listed
def wav2vec2(hf: Any) -> Network:
    return taking(hf.Wav2Vec2ForCTC(hf.Wav2Vec2Config()), "logits", torch.randn(4, 160000))


@listed
def hifigan(hf: Any) -> Network:
    return timed(hf.SpeechT5HifiGan(hf.SpeechT5HifiGanConfig(initializer_range=0.03)), torch.randn(1, 500, 80))


# ---- Pictures ----


@listed
def rt_detr(hf: Any) -> Network:
    """The decoder's outputs are averaged over its queries, since their order in a random TopK is unstable."""
    module = hf.RTDetrForObjectDetection(hf.RTDetrConfig(num_labels=80))

    def call(x: Tensor) -> tuple[Tensor, ...]:
        out = module(x)
        return out.enc_outputs_class, out.pred_boxes.mean(1), out.logits.mean(1)

    return timed(module, torch.randn(1, 3, 640, 640), call=call)


@listed
def depth_anything(hf: Any) -> Network:
    module = hf.DepthAnythingForDepthEstimation(hf.DepthAnythingConfig(depth_estimation_type="metric"))
    for conv in [*module.neck.modules(), *module.head.modules()]:
        if isinstance(conv, nn.Conv2d):  # with the stock values, every pixel gets the same depth
            nn.init.normal_(conv.weight, std=conv.weight[0].numel() ** -0.5)
    return taking(module, "predicted_depth", torch.randn(1, 3, 518, 518))


@listed
def sam_encoder(hf: Any) -> Network:
    module = hf.SamVisionModel(hf.SamVisionConfig(initializer_range=0.02))
    return taking(module, "last_hidden_state", torch.randn(1, 3, 1024, 1024))


@listed
def segformer(hf: Any) -> Network:
    config = hf.SegformerConfig(
        depths=[3, 4, 6, 3], hidden_sizes=[64, 128, 320, 512], decoder_hidden_size=768, num_labels=150
    )
    return taking(hf.SegformerForSemanticSegmentation(config), "logits", torch.randn(4, 3, 512, 512))
