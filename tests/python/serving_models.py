"""Small models for the tests of servers."""

from typing import Any

import numpy as np
import onnx.parser


def parse(text: str) -> onnx.ModelProto:
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 18]> graph {text}')


SOFTMAX = parse("(float[n, 3] x) => (float[n, 3] y) { y = Softmax(x) }")
RUNNING_SUM = parse("(float[n, 2] x) => (float[n, 2] y) <int64 axis = {0}> { y = CumSum(x, axis) }")
# Like a text encoder, it has an output for each token, and one for the sentence that heeds the mask.
TEXT = parse("""(int64[n, m] ids, int64[n, m] mask) => (int64[n, m] squares, int64[n] total) <int64[1] axis = {1}> {
  squares = Mul(ids, ids)  kept = Mul(squares, mask)  total = ReduceSum<keepdims = 0>(kept, axis)
}""")
TEXT_RANGES = ["--min-shape", "ids=1x2,mask=1x2", "--max-shape", "ids=8x16,mask=8x16"]


def sentence(seed: int) -> dict[str, Any]:
    rng = np.random.default_rng(seed)
    shape = rng.integers(1, 3), rng.integers(2, 17)
    return {"ids": rng.integers(0, 30000, shape), "mask": rng.integers(0, 2, shape)}


def sentence_answers(feed: dict[str, Any]) -> list[Any]:
    return [feed["ids"] ** 2, (feed["ids"] ** 2 * feed["mask"]).sum(1)]


def pixels_of(shape: str, dtype: str = "float") -> onnx.ModelProto:
    """A model that returns what a picture became."""
    return parse(f"({dtype}[{shape}] x) => ({dtype}[{shape}] y) {{ y = Identity(x) }}")
