"""What the tests of decoders share."""

import os
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import pytest
from harness import Feed, make_model
from onnx import helper
from seeded_decoders import Decoder, write_decoder


def check_on_the_gpu(gpu, script, check, on_the_stand_in):
    """Runs one of a module's checks in a process of its own, since one process has one driver."""
    if gpu.device == "standin" and not on_the_stand_in:
        pytest.skip("the stand-in takes too long over these kernels: run with --device cuda")
    environment = gpu.environment | {"PYTHONPATH": os.pathsep.join(sys.path), "STANDIN_STRICT": "0"}
    command = [sys.executable, script.__file__, check]
    done = subprocess.run(command, capture_output=True, text=True, env=environment, check=False)
    assert (done.returncode, done.stdout) == (0, "ok\n"), done.stderr


def decoder_model(decoder: Decoder, folder: Path) -> onnx.ModelProto:
    return onnx.load(write_decoder(decoder, folder / "decoder"))


def step_feed(rng: np.random.Generator, decoder: Decoder, batch: int, new: int, past: int) -> Feed:
    """Where the model allows it, the last row starts with padding."""
    mask = np.ones((batch, past + new), np.int64)
    feed = {"input_ids": rng.integers(0, decoder.vocabulary, (batch, new)), "attention_mask": mask}
    if not decoder.fused:
        mask[-1, : past // 3] = 0
        feed["position_ids"] = np.tile(np.arange(past, past + new), (batch, 1))
    shape = batch, decoder.key_heads, past, decoder.depth
    return feed | {f"past_key_values.{x}": rng.standard_normal(shape).astype(decoder.dtype) for x in decoder.caches}


def merged_decoder(rng: np.random.Generator, layers: int = 1) -> onnx.ModelProto:
    """Attends to itself and to an encoder's output. As in Optimum's, an If tells the first step from the later ones."""
    each = ["self.key", "self.value", "cross.key", "cross.value"]
    kinds = [f"{kind}{layer or ''}" for layer in range(layers) for kind in each]
    constants = {name: rng.standard_normal((32, 32), np.float32) / 6 for name in ["q", *kinds]}
    constants |= {
        "heads": np.array([0, 0, 2, 16]),
        "whole": np.array([0, 0, 32]),
        "none": np.zeros((0, 2, 1, 16), np.float32),
    }

    def branch(tag: str) -> onnx.GraphProto:
        nodes = []

        def op(kind: str, *inputs: str, **attributes: Any) -> str:
            nodes.append(helper.make_node(kind, inputs, [f"{tag}{len(nodes)}"], **attributes))
            return nodes[-1].output[0]

        def project(x: str, weights: str) -> str:
            return op("Transpose", op("Reshape", op("MatMul", x, weights), "heads"), perm=[0, 2, 1, 3])

        def attend(x: str, keys: str, values: str) -> str:
            weights = op("Softmax", op("MatMul", project(x, "q"), op("Transpose", keys, perm=[0, 1, 3, 2])))
            return op("Reshape", op("Transpose", op("MatMul", weights, values), perm=[0, 2, 1, 3]), "whole")

        x, presents = "x", []
        for layer in (kinds[start : start + 4] for start in range(0, len(kinds), 4)):
            own = [project(x, kind) for kind in layer[:2]]
            if tag == "later":
                own = [op("Concat", f"past.{kind}", new, axis=2) for kind, new in zip(layer, own, strict=False)]
                cross, given = [f"past.{kind}" for kind in layer[2:]], [op("Identity", "none") for _ in range(2)]
            else:
                cross = given = [project("encoded", kind) for kind in layer[2:]]
            x = attend(attend(x, *own), *cross)
            presents += [*own, *given]
        outputs = [x, *presents]
        return helper.make_graph(
            nodes, tag, [], [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in outputs]
        )

    shapes = {"x": ["b", "new", 32], "encoded": ["b", "length", 32]}
    shapes |= {f"past.{kind}": ["b", 2, kind.split(".")[0], 16] for kind in kinds}
    inputs = {name: np.zeros([1] * len(shape), np.float32) for name, shape in shapes.items()} | {
        "has_past": np.array([True])
    }
    outputs = ["y", *(f"present.{kind}" for kind in kinds)]
    node = helper.make_node("If", ["has_past"], outputs, then_branch=branch("later"), else_branch=branch("first"))
    return make_model([node], inputs, outputs, constants, 17, shapes)
