"""Folders of seeded language models, and what generation must give for them. As a script, it checks on the GPU."""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
import pytest
from decoder_checks import merged_decoder, step_feed
from harness import make_model, onnxruntime_outputs
from onnx import TensorProto, helper, numpy_helper
from seeded_decoders import Decoder, write_decoder
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from ferrule.errors import ValueFaultError
from ferrule.generation import Generator

CONTROLS = ["<turn>", "<end>"]
TURN, END, VOCABULARY = 256, 257, 258
TEMPLATE = """{% for message in messages %}
{% if message.role == 'tool' %}{{ raise_exception('no tools') }}{% endif %}
<turn>{{ message.role }}:{{ message.content + eos_token }}{% endfor %}
{% if add_generation_prompt %}<turn>{% endif %}"""


def write_json(path, **content):
    path.write_text(json.dumps(content))


def write_tokenizer(folder):
    """A token for each byte, and two control tokens."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({symbol: number for number, symbol in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(CONTROLS)
    tokenizer.save(str(folder / "tokenizer.json"))


class DecoderOnly:
    """As Optimum lays it out or, if it is fused, as onnxruntime-genai does."""

    def __init__(self, folder, **traits):
        self.folder, self.decoder = folder, Decoder(VOCABULARY, layers=1, **traits)
        path = write_decoder(self.decoder, folder)
        self.model = onnx.load(path)
        write_tokenizer(folder)
        if self.decoder.fused:
            path.rename(folder / "own.onnx")
            model = {"decoder": {"filename": "own.onnx"}, "context_length": 600, "eos_token_id": [END]}
            write_json(folder / "genai_config.json", model=model)
            write_json(folder / "tokenizer_config.json", eos_token="<end>")
            (folder / "chat_template.jinja").write_text(TEMPLATE)
        else:
            write_json(folder / "config.json", max_position_embeddings=600, eos_token_id=END)
            write_json(folder / "tokenizer_config.json", chat_template=TEMPLATE, eos_token={"content": "<end>"})

    def logits(self, tokens):
        """ONNX Runtime's after each token, with no cache."""
        feed = step_feed(np.random.default_rng(0), self.decoder, 1, len(tokens), 0) | {"input_ids": np.array([tokens])}
        return onnxruntime_outputs(self.model, feed)[0][0]

    def assert_greedy(self, prompt, answer, slack=0):
        logits = self.logits([*prompt, *answer])[len(prompt) - 1 : -1]
        assert answer and (logits[np.arange(len(answer)), answer] >= logits.max(axis=1) - slack).all()


class EncoderDecoder:
    def __init__(self, folder):
        rng = np.random.default_rng(0)
        tables = {name: rng.standard_normal((VOCABULARY, 32), np.float32) for name in ("table", "head")}
        ids, shapes = np.zeros((1, 1), np.int64), {"input_ids": ["b", "length"]}
        look_up = helper.make_node("Gather", ["table", "input_ids"], ["hidden"])
        self.encoder = make_model([look_up], {"input_ids": ids}, ["hidden"], {"table": tables["table"]}, 17, shapes)
        self.folder, self.model = folder, merged_decoder(rng)
        graph = self.model.graph
        graph.input[0].CopyFrom(helper.make_tensor_value_info("input_ids", TensorProto.INT64, ["b", "new"]))
        graph.input[1].name = "encoder_hidden_states"
        graph.output[0].CopyFrom(helper.make_tensor_value_info("logits", TensorProto.FLOAT, None))
        graph.initializer.extend(numpy_helper.from_array(table, name) for name, table in tables.items())
        graph.node.insert(0, helper.make_node("Gather", ["table", "input_ids"], ["x"]))
        graph.node.insert(0, helper.make_node("Identity", ["encoder_hidden_states"], ["encoded"]))
        graph.node.append(helper.make_node("Einsum", ["y", "head"], ["logits"], equation="bnd,vd->bnv"))
        onnx.save(self.encoder, folder / "encoder_model.onnx")
        onnx.save(self.model, folder / "decoder_model_merged.onnx")
        write_tokenizer(folder)
        write_json(folder / "config.json", is_encoder_decoder=True, decoder_start_token_id=TURN, n_positions=8)

    def greedy(self, heard, count):
        """The first branch sees all of the tokens so far, so its last logits are those of a step with a cache."""
        (hidden,) = onnxruntime_outputs(self.encoder, {"input_ids": np.array([heard])})
        feed = {value.name: np.zeros((1, 2, 1, 16), np.float32) for value in self.model.graph.input[2:-1]}
        feed |= {"encoder_hidden_states": hidden, "has_past": np.array([False])}
        tokens = [TURN]
        for _ in range(count):
            logits = onnxruntime_outputs(self.model, feed | {"input_ids": np.array([tokens])})[0]
            tokens.append(int(logits[0, -1].argmax()))
        return tokens[1:]


def check_greedy(folder, options):
    """The second prompt goes back into the first one's cache."""
    made = DecoderOnly(folder, fused=True, bits=4)
    generator = Generator(folder, capacity=16, **options)
    for prompt in [5, 6, 7], [5, 6, 9, 9]:
        answer = list(generator.tokens(prompt, max_tokens=7, stop_tokens=[]))
        assert len(answer) == 7
        made.assert_greedy(prompt, answer, slack=0.02)


def check_sampled(folder, options):
    DecoderOnly(folder)
    generators = [Generator(folder, **options | {"precision": "fp32"}), Generator(folder, device="cpu")]
    for sampling in {}, {"top_k": 20, "top_p": 0.9}, {"top_p": 0.5}:
        settings = {"max_tokens": 10, "stop_tokens": [], "temperature": 0.8, "seed": 3, **sampling}
        got, wanted = (list(generator.tokens(range(20), **settings)) for generator in generators)
        assert got == wanted


def check_encoded(folder, options):
    made, generator = EncoderDecoder(folder), Generator(folder, **options | {"precision": "fp32", "guard": "off"})
    for text in "abcde", "xyz":
        heard = generator.encode(text)
        wanted = made.greedy(heard, 6)
        assert list(generator.tokens([TURN], encoder_inputs={"input_ids": [heard]}, max_tokens=6)) == wanted
        assert generator(text, max_tokens=6) == generator.tokenizer.decode(wanted)
    running = generator.tokens([TURN], encoder_inputs={"input_ids": [heard]}, max_tokens=6)
    first = next(running)
    with pytest.raises(ValueFaultError, match="an index in 'input_ids' is out of range"):
        next(generator.tokens([TURN], encoder_inputs={"input_ids": [[1, VOCABULARY, 2, 3]]}))
    assert [first, *running] == wanted


if __name__ == "__main__":
    for check in sys.argv[1:]:
        with tempfile.TemporaryDirectory() as scratch:
            globals()[f"check_{check}"](Path(scratch), {"device": "cuda", "precision": "fp16", "level": 0})
    print("ok")
