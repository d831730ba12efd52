"""Hopper's matmul kernel on the rarer kinds of product: 3-D, transposed, batched, gated, and ones whose K is split."""

from typing import Any

import numpy as np
import onnx
import pytest
from harness import Array, Feed, Ferrule, make_model
from kernel_checks import check_engine, conv, normal
from onnx import helper

pytestmark = pytest.mark.kernels


def hopper_kernels(gpu: Ferrule, model: onnx.ModelProto, feeds: list[Feed], precision: str, *flags: str) -> list[Any]:
    """Checks an engine, and returns the kernels of its products."""
    report = check_engine(gpu, model, feeds, precision, *flags)
    if report["arch"] != "sm_90":
        pytest.skip("not a Hopper card")
    return [kernel for kernel in report["kernels"] if kernel["tactic"].endswith(("gemm", "gated", "chain"))]


# The input's shape, the filters, the taps, whether it is transposed, and the attributes.
WINDOWS: dict[str, Any] = {
    "volume": ((2, 24, 5, 6, 19), 48, (3, 3, 3), False, {"pads": [1] * 6}),
    "strided_volume": ((1, 48, 7, 6, 5), 20, (2, 3, 1), False, {"strides": [2, 1, 2], "dilations": [3, 1, 1]}),
    "doubling": ((2, 32, 9, 21), 40, (4, 4), True, {"strides": [2, 2], "pads": [1] * 4}),
    "uneven_phases": (
        (2, 16, 7, 5),
        24,
        (3, 5),
        True,
        {"strides": [2, 3], "pads": [1, 0, 0, 2], "output_padding": [1, 0]},
    ),
    "doubling_volume": ((1, 40, 3, 4, 5), 32, (2, 2, 2), True, {"strides": [2, 2, 2]}),
    "vocoder": ((2, 64, 37), 32, (16,), True, {"strides": [8], "pads": [4, 4]}),
    "grouped": ((1, 32, 6, 7), 32, (3, 3), True, {"group": 2, "pads": [1] * 4}),
}


def test_volumes_and_transposed_convolutions(gpu: Ferrule, rng: np.random.Generator) -> None:
    constants: dict[str, Array] = {}
    feed, nodes = {}, []
    for name, (shape, filters, taps, transposed, attributes) in WINDOWS.items():
        feed[f"{name}_x"] = normal(rng, *shape)
        nodes.append(conv(rng, constants, f"{name}_x", name, shape[1], filters, taps, transposed, **attributes))
    kernels = hopper_kernels(gpu, make_model(nodes, feed, list(WINDOWS), constants), [feed], "fp16")
    assert [kernel["tactic"] for kernel in kernels] == ["hopper_gemm"] * len(WINDOWS)


# The operands' shapes, and whether the second is transposed before the product.
BATCHES: dict[str, Any] = {
    "scores": ((3, 70, 40), (3, 90, 40), True),
    "values": ((2, 3, 65, 90), (2, 3, 90, 72), False),
    "shared_by_heads": ((2, 2, 2, 64, 24), (2, 2, 1, 33, 24), True),
    "dealt": ((2, 70, 40), (2, 104, 40), True),
    "one_left": ((1, 130, 200), (2, 200, 136), False),
}


@pytest.mark.parametrize("stored", [np.float16, np.float32])
def test_products_of_two_activations(gpu: Ferrule, rng: np.random.Generator, stored: type) -> None:
    feed, nodes = {}, []
    for name, (left, right, transposed) in BATCHES.items():
        feed |= {f"{name}_a": normal(rng, *left).astype(stored), f"{name}_b": normal(rng, *right).astype(stored)}
        order = [*range(len(right) - 2), len(right) - 1, len(right) - 2] if transposed else range(len(right))
        nodes.append(helper.make_node("Transpose", [f"{name}_b"], [f"{name}_t"], perm=list(order)))
        nodes.append(helper.make_node("MatMul", [f"{name}_a", f"{name}_t"], [name]))
    kernels = hopper_kernels(gpu, make_model(nodes, feed, list(BATCHES)), [feed], "fp16")
    assert [kernel["tactic"] for kernel in kernels] == ["hopper_gemm"] * len(BATCHES)


def test_warpgroups_end_each_of_several_tiles_one_after_another(gpu: Ferrule, rng: np.random.Generator) -> None:
    feed = {"x": normal(rng, 760, 1030)}
    weights = {name: normal(rng, 1030, 384, scale=1030**-0.5) for name in ("gate_w", "up_w")}
    nodes = [helper.make_node("MatMul", ["x", f"{name}_w"], [name]) for name in ("gate", "up")]
    nodes += [helper.make_node("Sigmoid", ["gate"], ["share"]), helper.make_node("Mul", ["share", "up"], ["y"])]
    kernels = hopper_kernels(gpu, make_model(nodes, feed, ["y"], weights), [feed], "fp16", "--guard", "off")
    assert gpu.device == "cuda" or "staggered" in kernels[0]["configuration"]


# Each makes `y` of the biased product `p`.
LONG_EPILOGUES = {
    "gelu_and_residual": "g = Gelu(p)  y = Add(g, skip)",
    "tanh_gelu": 'y = Gelu<approximate = "tanh">(p)',
    "gated": """a = Mul(p, slope)  s = Sigmoid(a)  g = Mul(s, p)
                q = MatMul(x, other_w)  u = Add(q, other_b)  y = Mul(g, u)""",
}


@pytest.mark.parametrize("epilogue", LONG_EPILOGUES)
def test_large_tiles_with_a_bias_and_a_long_epilogue(gpu: Ferrule, rng: np.random.Generator, epilogue: str) -> None:
    """A block takes full tiles, and ones that hang over the last row or column. The bias reaches the flat tails."""
    rows, depth, columns = 755, 1030, 376
    feed = {"x": normal(rng, rows, depth), "half_skip": normal(rng, rows, columns).astype(np.float16)}
    constants = {name: normal(rng, depth, columns, scale=depth**-0.5) for name in ("w", "other_w")}
    constants |= {"b": normal(rng, columns, scale=3), "other_b": normal(rng, columns), "slope": np.array(1.702, "f")}
    constants["down"] = normal(rng, columns, 40, scale=columns**-0.5)
    body = "skip = Cast<to = 1>(half_skip)  m = MatMul(x, w)  p = Add(m, b)"
    body += f"  {LONG_EPILOGUES[epilogue]}  z = MatMul(y, down)"
    model = make_model(list(onnx.parser.parse_graph(f"g () => () {{ {body} }}").node), feed, ["z"], constants, opset=20)
    kernels = hopper_kernels(gpu, model, [feed], "fp16", "--guard", "off", "--disable-tactics", "hopper_chain")
    assert gpu.device == "cuda" or (len(kernels) == 2 and "staggered" in kernels[0]["configuration"])


@pytest.mark.parametrize("tokens", [128, pytest.param(96, marks=pytest.mark.slow)])
def test_each_sequence_has_its_own_gate(gpu: Ferrule, rng: np.random.Generator, tokens: int) -> None:
    """As in a diffusion transformer. With 96 tokens, a warpgroup's rows lie in two sequences."""
    depth, columns = 264, 328
    feed = {"x": normal(rng, 5, tokens, depth), "gate": normal(rng, 5, 1, columns)}
    feed["skip"] = normal(rng, 5, tokens, columns)
    constants = {"w": normal(rng, depth, columns, scale=depth**-0.5), "gain": normal(rng, columns)}
    body = "m = MatMul(x, w)  a = Mul(m, gate)  b = Mul(skip, gain)  y = Add(a, b)"
    model = make_model(list(onnx.parser.parse_graph(f"g () => () {{ {body} }}").node), feed, ["y"], constants)
    assert len(hopper_kernels(gpu, model, [feed], "fp16", "--guard", "off")) == 1


def test_half_precision_inputs_are_read_where_they_lie(gpu: Ferrule, rng: np.random.Generator) -> None:
    feed = {name: normal(rng, 2, 72, 72).astype(np.float16) for name in "ab"}
    model = make_model([helper.make_node("MatMul", ["a", "b"], ["y"])], feed, ["y"])
    report = check_engine(gpu, model, [feed], "fp16")
    assert report["arch"] != "sm_90" or len(report["kernels"]) == 1


def test_a_batch_and_a_transposed_convolution_serve_a_range_of_shapes(gpu: Ferrule, rng: np.random.Generator) -> None:
    constants: dict[str, Array] = {}
    nodes = [
        helper.make_node("MatMul", ["a", "b"], ["p"]),
        helper.make_node("Add", ["p", "skip"], ["y"]),
        conv(rng, constants, "x", "z", 16, 16, (4, 4), True, strides=[2, 2], pads=[1] * 4),
    ]
    feeds: list[Feed] = [
        {
            "a": normal(rng, n, m, k),
            "b": normal(rng, n, k, m),
            "skip": normal(rng, n, m, m),
            "x": normal(rng, n, 16, 3, k),
        }
        for n, m, k in [(1, 1, 1), (2, 64, 64), (3, 131, 70)]
    ]
    shapes = {"a": ["n", "m", "k"], "b": ["n", "k", "m"], "skip": ["n", "m", "m"], "x": ["n", 16, 3, "k"]}
    flags = [
        argument
        for flag, feed in zip(["--min-shape", "--opt-shape", "--max-shape"], feeds, strict=True)
        for name, value in feed.items()
        for argument in (flag, f"{name}={'x'.join(map(str, value.shape))}")
    ]
    kernels = hopper_kernels(
        gpu, make_model(nodes, feeds[0], ["y", "z"], constants, shapes=shapes), feeds, "fp16", *flags
    )
    assert {kernel["tactic"] for kernel in kernels} == {"hopper_gemm"}


def test_an_upsampled_picture_is_never_stored(gpu: Ferrule, rng: np.random.Generator) -> None:
    constants: dict[str, Array] = {"scales": np.float32([1, 1, 2, 3])}
    feed = {"x": normal(rng, 2, 24, 7, 9)}
    nodes = [
        helper.make_node("Resize", ["x", "", "scales"], ["large"], mode="nearest"),
        conv(rng, constants, "large", "y", 24, 40, (3, 3), pads=[1] * 4),
    ]
    (kernel,) = hopper_kernels(gpu, make_model(nodes, feed, ["y"], constants), [feed], "fp16")
    assert "[2, 24, 7, 9]" in kernel["inputs"][0]


def test_a_gated_mlp_stores_neither_product(gpu: Ferrule, rng: np.random.Generator) -> None:
    feed = {"x": normal(rng, 2, 150, 72)}
    constants = {name: normal(rng, 72, 200, scale=72**-0.5) for name in ("gate", "up")}
    constants |= {"bias": normal(rng, 200), "down": normal(rng, 200, 264, scale=200**-0.5)}
    nodes = [
        helper.make_node("MatMul", ["x", "gate"], ["g"]),
        helper.make_node("Add", ["g", "bias"], ["biased"]),
        helper.make_node("Sigmoid", ["biased"], ["s"]),
        helper.make_node("Mul", ["biased", "s"], ["active"]),
        helper.make_node("MatMul", ["x", "up"], ["u"]),
        helper.make_node("Mul", ["active", "u"], ["h"]),
        helper.make_node("MatMul", ["h", "down"], ["y"]),
    ]
    model = make_model(nodes, feed, ["y"], constants)
    kernels = hopper_kernels(gpu, model, [feed], "fp16", "--disable-tactics", "hopper_chain")
    gated = [kernel for kernel in kernels if kernel["tactic"] == "hopper_gated"]
    assert gpu.device == "cuda" or [len(kernel["outputs"]) for kernel in gated] == [1]


@pytest.mark.slow
def test_large_weights_go_in_bands_and_the_last_wave_is_split(gpu: Ferrule, rng: np.random.Generator) -> None:
    """The stand-in has 4 multiprocessors and 1 MB of L2."""
    shapes = {"split": (630, 4096, 250), "banded": (380, 1024, 760)}
    feed = {f"{name}_x": normal(rng, rows, depth) for name, (rows, depth, _) in shapes.items()}
    constants = {f"{name}_w": normal(rng, k, n, scale=k**-0.5) for name, (_, k, n) in shapes.items()}
    constants |= {f"{name}_b": normal(rng, n) for name, (_, _, n) in shapes.items()}
    nodes = [helper.make_node("Gemm", [f"{name}_{part}" for part in "xwb"], [name]) for name in shapes]
    kernels = hopper_kernels(gpu, make_model(nodes, feed, list(shapes), constants), [feed], "fp16", "--guard", "off")
    configurations = " ".join(kernel["configuration"] for kernel in kernels)
    assert gpu.device == "cuda" or ("last wave split" in configurations and "in bands of 2" in configurations)


@pytest.mark.parametrize("tier", ["hopper", "portable"])
def test_a_long_sum_in_fp8_keeps_its_small_terms(gpu: Ferrule, rng: np.random.Generator, tier: str) -> None:
    """Tensor cores drop the low bits of what they add to a large sum, and positive terms all lose in one direction."""
    depth = 16384
    codes = rng.integers(0x20, 0x48, (2, 16, depth), np.uint8)
    x, w = (8 + (codes & 7)) * 2.0 ** ((codes >> 3) - 10.0)
    nodes = [
        helper.make_node("QuantizeLinear", ["x", "one", "zero"], ["q"]),
        helper.make_node("DequantizeLinear", ["q", "one", "zero"], ["a"]),
        helper.make_node("DequantizeLinear", ["w", "one", "zero"], ["b"]),
        helper.make_node("MatMul", ["a", "b"], ["y"]),
    ]
    fp8, feed = helper.tensor_dtype_to_np_dtype(onnx.TensorProto.FLOAT8E4M3FN), {"x": np.tile(x, (4, 1)).astype("f")}
    constants = {"one": np.array(1, "f"), "zero": np.zeros((), fp8), "w": codes[1].T.copy().view(fp8)}
    engine = gpu.build(make_model(nodes, feed, ["y"], constants), "--precision", "fp16", "--tier", tier)
    np.testing.assert_allclose(gpu.run(engine, feed)[0], feed["x"] @ w.T, rtol=2e-3)
    assert any("e4m3fn" in kernel["configuration"] for kernel in gpu.report("inspect", engine)["kernels"])
