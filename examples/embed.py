"""Rank sentences by how near they are in meaning to the first, with Xenova/all-MiniLM-L6-v2 as published.

    python3 examples/embed.py "A man is eating." "Someone has lunch." "The stock market fell."

It needs the packages huggingface_hub and tokenizers.
"""

import argparse
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from tokenizers import Tokenizer

import ferrule

HUB_NAME = "Xenova/all-MiniLM-L6-v2"
MOST_SENTENCES, MOST_TOKENS = 64, 256
INPUTS = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}


class Embedder:
    def __init__(self, device: str | None) -> None:
        self.tokenizer = Tokenizer.from_file(hf_hub_download(HUB_NAME, "tokenizer.json"))
        self.tokenizer.enable_padding()
        self.tokenizer.enable_truncation(MOST_TOKENS)
        shapes = {name: [(1, 2), (8, 32), (MOST_SENTENCES, MOST_TOKENS)] for name in INPUTS}
        model = hf_hub_download(HUB_NAME, "onnx/model.onnx")
        self.engine = ferrule.build(model, precision="fp16", device=device, shapes=shapes)

    def embed_batch(self, sentences: list[str]) -> NDArray[Any]:
        """The mean of each sentence's token vectors, at unit length."""
        encodings = self.tokenizer.encode_batch(sentences)
        feed = {
            name: np.array([getattr(each, field) for each in encodings], np.int64) for name, field in INPUTS.items()
        }
        sums = (self.engine(feed)[0] * feed["attention_mask"][:, :, None]).sum(axis=1)
        return np.asarray(sums / np.linalg.norm(sums, axis=1, keepdims=True), np.float32)

    def embed(self, sentences: list[str]) -> NDArray[Any]:
        starts = range(0, len(sentences), MOST_SENTENCES)
        return np.vstack([self.embed_batch(sentences[start : start + MOST_SENTENCES]) for start in starts])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sentences", nargs="+")
    parser.add_argument("--device", help="cpu or cuda; by default the GPU if there is one")
    parser.add_argument("-o", "--output", metavar="FILE.npy", help="also save the vectors, a row for each sentence")
    args = parser.parse_args()
    try:
        vectors = Embedder(args.device).embed(args.sentences)
        if args.output:
            np.save(args.output, vectors)
    except (OSError, ferrule.Error) as error:
        parser.exit(1, f"error: {error}\n")
    for cosine, sentence in sorted(zip(vectors @ vectors[0], args.sentences, strict=True), reverse=True):
        print(f"{cosine:6.3f}  {sentence}")


if __name__ == "__main__":
    main()
