"""Decoders of the Llama family with seeded weights, written straight to ONNX at the speed of the disk.

They come in the two spellings that people publish. The plain one is what PyTorch's exporter gives Optimum: caches that
are concatenated, a mask and positions. The fused one is onnxruntime-genai's, round GroupQueryAttention.
"""

import itertools
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

POOL = 1 << 22  # seeded values, of which each weight takes stretches at offsets of its own


@dataclass(frozen=True)
class Decoder:
    vocabulary: int = 504
    width: int = 128
    hidden: int = 256
    layers: int = 2
    heads: int = 4
    key_heads: int = 2
    positions: int = 8192
    fused: bool = False
    dtype: type[np.floating[Any]] = np.float32
    bits: int = 0  # 4 or 8 for MatMulNBits
    block: int = 32

    @property
    def depth(self) -> int:
        return self.width // self.heads

    @property
    def caches(self) -> list[str]:
        return [f"{layer}.{kind}" for layer in range(self.layers) for kind in ("key", "value")]


SIZES: dict[str, dict[str, int]] = {
    "1b": {"vocabulary": 128256, "width": 2048, "hidden": 8192, "layers": 16, "heads": 32, "key_heads": 8},
    "7b": {"vocabulary": 32000, "width": 4096, "hidden": 14336, "layers": 32, "heads": 32, "key_heads": 8},
}


class Writer:
    def __init__(self, decoder: Decoder, data: BinaryIO) -> None:
        self.d, self.data, self.rng = decoder, data, np.random.default_rng(0)
        self.type = helper.np_dtype_to_tensor_dtype(np.dtype(decoder.dtype))
        self.nodes: list[onnx.NodeProto] = []
        self.initializers: list[onnx.TensorProto] = []
        self.numbers = itertools.count()
        count = min(POOL, decoder.width * decoder.hidden)
        self.normal = self.rng.standard_normal(2 * count, np.float32)
        self.pools: dict[float, np.ndarray[Any, Any]] = {0: self.rng.integers(0, 256, 2 * count, np.uint8)}

    def op(self, kind: str, *inputs: Any, outputs: list[str] | None = None, **attributes: Any) -> str:
        """Inputs are names, or constants: a float takes the model's type."""
        names = [x if isinstance(x, str) else self.constant(x) for x in inputs]
        outputs = outputs or [f"{kind}_{next(self.numbers)}"]
        self.nodes.append(helper.make_node(kind, names, outputs, name=outputs[0], **attributes))
        return outputs[0]

    def constant(self, value: Any) -> str:
        array = np.asarray(value, self.d.dtype if isinstance(value, float) else None)
        self.initializers.append(numpy_helper.from_array(array, f"constant_{next(self.numbers)}"))
        return self.initializers[-1].name

    def weight(self, deviation: float, *shape: int) -> str:
        """Normal values, or bytes if the deviation is 0."""
        if deviation not in self.pools:
            self.pools[deviation] = (self.normal * deviation).astype(self.d.dtype)
        pool, count = self.pools[deviation], int(np.prod(shape))
        start = self.data.seek(-self.data.tell() % 64, 1)
        for done in range(0, count, pool.size // 2):
            offset = self.rng.integers(pool.size // 2)
            self.data.write(pool[offset : offset + min(count - done, pool.size // 2)].data)
        tensor = TensorProto(
            name=f"weight_{next(self.numbers)}",
            data_type=helper.np_dtype_to_tensor_dtype(pool.dtype),
            dims=shape,
            data_location=TensorProto.EXTERNAL,
        )
        place = {"location": Path(self.data.name).name, "offset": start, "length": count * pool.itemsize}
        for key, value in place.items():
            tensor.external_data.add(key=key, value=str(value))
        self.initializers.append(tensor)
        return tensor.name

    def linear(self, x: str, depth: int, columns: int, gain: float = 1) -> str:
        d, deviation = self.d, gain * depth**-0.5
        if not d.bits:
            return self.op("MatMul", x, self.weight(deviation, depth, columns))
        codes = self.weight(0, columns, depth // d.block, d.block * d.bits // 8)
        scales = self.weight(deviation * 12**0.5 / 2**d.bits, columns, depth // d.block)
        sizes = {"K": depth, "N": columns, "bits": d.bits, "block_size": d.block}
        return self.op("MatMulNBits", x, codes, scales, domain="com.microsoft", outputs=None, **sizes)

    def norm(self, x: str) -> str:
        gains = self.rng.uniform(0.8, 1.2, self.d.width).astype(self.d.dtype)
        if self.d.fused:
            return self.op("SimplifiedLayerNormalization", x, gains, axis=-1, epsilon=1e-5)
        wide = self.op("Cast", x, to=TensorProto.FLOAT)
        mean = self.op("ReduceMean", self.op("Pow", wide, np.float32(2)), axes=[-1])
        scaled = self.op("Div", wide, self.op("Sqrt", self.op("Add", mean, np.float32(1e-5))))
        return self.op("Mul", gains, self.op("Cast", scaled, to=self.type))

    def extent(self, x: str, axis: int) -> str:
        return self.op("Gather", self.op("Shape", x), axis)

    def prepare_attention(self) -> list[str]:
        """What every layer's attention takes, besides its own operands."""
        d = self.d
        rates = (1e4 ** -np.linspace(0, 1, d.depth // 2, endpoint=False)).astype(np.float32)
        total = self.extent("attention_mask", 1)
        if d.fused:
            last = self.op("Sub", self.op("ReduceSum", "attention_mask", [1], keepdims=0), 1)
            table = np.outer(np.arange(d.positions), rates)
            lengths = [self.op("Cast", x, to=TensorProto.INT32) for x in (last, total)]
            return [*lengths, *(self.constant(f(table).astype(d.dtype)) for f in (np.cos, np.sin))]
        positions = self.op("Cast", self.op("Unsqueeze", "position_ids", [1, 3]), to=TensorProto.FLOAT)
        angles = self.op("Mul", positions, np.tile(rates, 2))
        turns = [self.op("Cast", self.op(kind, angles), to=self.type) for kind in ("Cos", "Sin")]
        past = self.extent("past_key_values.0.key", 2)
        end = self.op("Add", past, self.extent("input_ids", 1))
        causal = self.op(
            "LessOrEqual", self.op("Range", 0, end, 1), self.op("Unsqueeze", self.op("Range", past, end, 1), [1])
        )
        given = self.op("Unsqueeze", self.op("Cast", "attention_mask", to=TensorProto.BOOL), [1, 2])
        return [*turns, self.op("Where", self.op("And", causal, given), 0.0, float(np.finfo(d.dtype).min))]

    def attend(self, layer: int, q: str, k: str, v: str, shared: list[str]) -> str:
        d = self.d
        pasts, presents = ([f"{side}.{layer}.{x}" for x in ("key", "value")] for side in ("past_key_values", "present"))
        if d.fused:
            heads = {"num_heads": d.heads, "kv_num_heads": d.key_heads, "do_rotary": 1}
            outputs = [f"attended_{layer}", *presents]
            return self.op(
                "GroupQueryAttention", q, k, v, *pasts, *shared, outputs=outputs, domain="com.microsoft", **heads
            )
        cos, sin, mask = shared

        def split(x: str, heads: int) -> str:
            return self.op("Transpose", self.op("Reshape", x, [0, 0, heads, d.depth]), perm=[0, 2, 1, 3])

        def rotate(x: str) -> str:
            low, high = (self.op("Slice", x, [i], [i + d.depth // 2], [3]) for i in (0, d.depth // 2))
            turned = self.op("Concat", self.op("Neg", high), low, axis=3)
            return self.op("Add", self.op("Mul", x, cos), self.op("Mul", turned, sin))

        def remember(which: int, x: str) -> str:
            whole = self.op("Concat", pasts[which], x, outputs=[presents[which]], axis=2)
            repeated = self.op("Expand", self.op("Unsqueeze", whole, [2]), [1, 1, d.heads // d.key_heads, 1, 1])
            return self.op("Reshape", repeated, [0, d.heads, -1, d.depth])

        keys, values = remember(0, rotate(split(k, d.key_heads))), remember(1, split(v, d.key_heads))
        scores = self.op("MatMul", rotate(split(q, d.heads)), self.op("Transpose", keys, perm=[0, 1, 3, 2]))
        weights = self.op("Softmax", self.op("Add", self.op("Mul", scores, d.depth**-0.5), mask), axis=-1)
        mixed = self.op("Transpose", self.op("MatMul", weights, values), perm=[0, 2, 1, 3])
        return self.op("Reshape", mixed, [0, 0, d.width])

    def model(self) -> onnx.ModelProto:
        d = self.d
        shared, x = self.prepare_attention(), self.op("Gather", self.weight(1, d.vocabulary, d.width), "input_ids")
        for layer in range(d.layers):
            y = self.norm(x)
            q, k, v = (self.linear(y, d.width, heads * d.depth) for heads in (d.heads, d.key_heads, d.key_heads))
            x = self.op("Add", x, self.linear(self.attend(layer, q, k, v, shared), d.width, d.width, 0.5))
            y = self.norm(x)
            gate, linear = (self.linear(y, d.width, d.hidden) for _ in range(2))
            gated = self.op("Mul", self.op("Mul", gate, self.op("Sigmoid", gate)), linear)
            x = self.op("Add", x, self.linear(gated, d.hidden, d.width, 0.5))
        self.op("Identity", self.linear(self.norm(x), d.width, d.vocabulary), outputs=["logits"])

        declare = helper.make_tensor_value_info
        total = "total" if d.fused else "past + new"
        extents = {"input_ids": "new", "attention_mask": total} | ({} if d.fused else {"position_ids": "new"})
        inputs = [declare(name, TensorProto.INT64, ["batch", extent]) for name, extent in extents.items()]
        inputs += [
            declare(f"past_key_values.{x}", self.type, ["batch", d.key_heads, "past", d.depth]) for x in d.caches
        ]
        outputs = [declare("logits", self.type, ["batch", "new", d.vocabulary])]
        outputs += [declare(f"present.{x}", self.type, ["batch", d.key_heads, total, d.depth]) for x in d.caches]
        graph = helper.make_graph(self.nodes, "decoder", inputs, outputs, self.initializers)
        opsets = [helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def write_decoder(decoder: Decoder, folder: Path) -> Path:
    """Writes model.onnx and its weights into the folder, and returns the former's path."""
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "model.onnx.data").open("wb") as data:
        (folder / "model.onnx").write_bytes(Writer(decoder, data).model().SerializeToString())
    return folder / "model.onnx"
