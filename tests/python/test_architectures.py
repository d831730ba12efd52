"""Compiles every family of kernels for every architecture with NVIDIA's own compiler. Nothing here is run."""

import re
from pathlib import Path

import numpy as np
import onnx
import pytest
from decoder_checks import decoder_model
from harness import Array, Ferrule, make_model
from kernel_checks import conv, normal
from onnx import helper
from seeded_decoders import Decoder
from test_kernels_8_bit_blocks import expand_and_filter, squeeze
from test_quantised_models import Builder

pytestmark = pytest.mark.slow

ARCHITECTURES = [75, 80, 86, 87, 89, 90, 100, 120]


def compile_for(ferrule: Ferrule, model: onnx.ModelProto, arch: int, precision: str, *more: str) -> str:
    """Returns the log of a build in which no kernel spills."""
    host = ferrule.on("cpu")  # which leaves the stand-in compiler off the path
    flags = ["--arch", f"sm_{arch}", "--precision", precision, "--level", "0", "--guard", "off", "--verbose"]
    log = host("build", host.save(model), "-o", host.new_path(".engine"), *flags, *more).stderr
    assert not re.findall(r"kernel \w+ spills", log)
    return log


@pytest.fixture(scope="module")
def model() -> onnx.ModelProto:
    """One of each kind of layer, large enough for the cost model to choose wide tiles."""
    rng = np.random.default_rng(0)
    constants: dict[str, Array] = {
        "heads": np.array([0, 2, 64, -1]),
        "gain": normal(rng, 64),
        "order": rng.permutation(128),
        "one": np.array(1),
        "k": np.array([5]),
    }
    node = helper.make_node
    nodes = [
        conv(rng, constants, "x", "stem", 3, 64, (7, 7), pads=[3] * 4, strides=[2, 2]),
        node("Relu", ["stem"], ["r"]),
        node("MaxPool", ["r"], ["p"], kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4),
        conv(rng, constants, "p", "dense", 64, 128, (3, 3), pads=[1] * 4),
        conv(rng, constants, "dense", "depthwise", 128, 128, (3, 3), pads=[1] * 4, group=128),
        node("Add", ["dense", "depthwise"], ["sum"]),
        node("Reshape", ["sum", "heads"], ["columns"]),
        node("Transpose", ["columns"], ["q"], perm=[0, 1, 3, 2]),
        node("MatMul", ["q", "columns"], ["scores"]),
        node("Softmax", ["scores"], ["shares"]),
        node("MatMul", ["shares", "q"], ["attended"]),
        node("LayerNormalization", ["attended", "gain"], ["normal"]),
        node("MatMul", ["columns", "normal"], ["gram"]),
        conv(rng, constants, "sum", "up", 128, 128, (4, 4), transposed=True, strides=[2, 2], group=2),
        node("GlobalAveragePool", ["up"], ["mean"]),
        node("Gather", ["mean", "order"], ["picked"], axis=1),
        node("CumSum", ["picked", "one"], ["running"]),
        node("TopK", ["running", "k"], ["best", "places"], axis=1),
    ]
    return make_model(nodes, {"x": normal(rng, 32, 3, 96, 96)}, ["gram", "best", "places"], constants)


@pytest.mark.parametrize(
    ("arch", "precision"),
    [
        *((arch, "fp16") for arch in ARCHITECTURES),
        (90, "bf16"),
        (90, "tf32"),
        (80, "bf16"),
        (89, "tf32"),
        (75, "fp32"),
        (120, "fp32"),
    ],
)
def test_kernels_compile_without_spills(ferrule: Ferrule, model: onnx.ModelProto, arch: int, precision: str) -> None:
    log = compile_for(ferrule, model, arch, precision)
    expected = {"depthwise", "simt_gemm" if precision == "fp32" else "mma_gemm"}
    if arch == 90:
        expected = {"depthwise", "hopper_stem", "hopper_gemm"}
    elif precision != "fp32":
        expected.add("mma_stem")
    if precision != "fp32":
        expected.add("hopper_attention" if arch == 90 and precision != "tf32" else "mma_attention")
    assert expected <= set(re.findall(r"tactic (\w+)", log))


@pytest.mark.parametrize(
    ("arch", "precision"), [(75, "int8"), (86, "int8"), (90, "int8"), (89, "fp8"), (90, "fp8"), (120, "fp8")]
)
def test_8_bit_kernels_compile_without_spills(ferrule: Ferrule, arch: int, precision: str) -> None:
    rng = np.random.default_rng(0)
    constants: dict[str, Array] = {}
    nodes = [conv(rng, constants, "x", "y", 128, 128, (3, 3), pads=[1] * 4)]
    layer = make_model(nodes, {"x": normal(rng, 32, 128, 28, 28)}, ["y"], constants)
    log = compile_for(ferrule, layer, arch, precision, "--timing-only")
    assert re.search(r"tactic (hopper|mma)_gemm " + ("[iu]8" if precision == "int8" else "e4m3fn"), log)


@pytest.mark.parametrize("depth", [1, 2])
def test_a_stride_that_equals_the_outputs_height_compiles(ferrule: Ferrule, depth: int) -> None:
    """See `hidden` in generic/contraction.c."""
    rng = np.random.default_rng(0)
    feed = {"x": normal(rng, 2, 32 * depth, 7, 3), "w": normal(rng, 96, depth, 5, 3)}
    layer = helper.make_node("Conv", ["x", "w"], ["y"], group=32, pads=[2, 0, 2, 0], strides=[3, 2])
    assert "generic_conv" in compile_for(ferrule, make_model([layer], feed, ["y"]), 90, "fp16")


def test_copies_with_a_cache_policy_get_an_encoding_that_hopper_runs(ferrule: Ferrule, tmp_path: Path) -> None:
    """See async_copy_once. The patterns are LDGSTS with one address register, and with a uniform one and no policy."""
    decoder = Decoder(layers=1, width=256, hidden=8192, fused=True, bits=4, dtype=np.float16)
    compile_for(ferrule, decoder_model(decoder, tmp_path), 90, "fp16", "--shape", "input_ids=1x1")
    (engine,) = (path.read_bytes() for path in tmp_path.glob("*.engine"))
    assert re.search(rb"\xae\x7f.{7}\x1d\x90\x0b", engine, re.DOTALL)
    assert not re.search(rb"\xae\x7d.{6}\x40\x1d\x90\x0b", engine, re.DOTALL)


@pytest.mark.parametrize("arch", [80, 120])
def test_8_bit_blocks_compile_without_spills(ferrule: Ferrule, arch: int) -> None:
    b = Builder(np.random.default_rng(0))
    y = b.round_trip(expand_and_filter(b, 24, 144, (5, 5), (np.int8, np.int8), pads=[2] * 4), 1 / 8)
    y = b.add("Conv", b.add("Mul", y, squeeze(b, y, 144)), normal(b.rng, 40, 144, 1, 1))
    b.add("Conv", y, normal(b.rng, 8, 40, 3, 3))  # so that y is stored in FP16, and watched for overflow
    log = compile_for(ferrule, b.model(np.zeros((128, 24, 28, 28), np.float32)), arch, "fp16")
    assert {"expanded_int8", "gated_codes"} <= set(re.findall(r"tactic (\w+)", log))


@pytest.mark.parametrize(("arch", "precision"), [(75, "fp16"), (90, "fp16")])
def test_merged_kernels_compile_without_spills(ferrule: Ferrule, arch: int, precision: str) -> None:
    rng = np.random.default_rng(0)
    constants: dict[str, Array] = {"gain": normal(rng, 32)}
    node = helper.make_node
    nodes = [
        conv(rng, constants, "x", "wide", 16, 96, (1, 1)),
        conv(rng, constants, "wide", "convolved", 96, 96, (3, 3), pads=[1] * 4, group=96),
        conv(rng, constants, "convolved", "narrow", 96, 32, (1, 1)),
        node("GroupNormalization", ["narrow", "gain", "gain"], ["normal"], num_groups=8),
        node("GlobalAveragePool", ["normal"], ["mean"]),
        conv(rng, constants, "mean", "hidden", 32, 8, (1, 1)),
        conv(rng, constants, "hidden", "gate", 8, 32, (1, 1)),
        node("Mul", ["normal", "gate"], ["gated"]),
        conv(rng, constants, "gated", "y", 32, 32, (1, 1)),
    ]
    log = compile_for(ferrule, make_model(nodes, {"x": normal(rng, 16, 16, 28, 28)}, ["y"], constants), arch, precision)
    expected = {"separable", "group_norm", "excite"} | ({"hopper_prologue"} if arch == 90 else set())
    assert expected <= set(re.findall(r"tactic (\w+)", log))


@pytest.mark.parametrize("arch", [75, 86, 90])
def test_mobile_blocks_compile_without_spills(ferrule: Ferrule, arch: int) -> None:
    rng = np.random.default_rng(0)
    constants: dict[str, Array] = {}
    nodes = [
        conv(rng, constants, "x", "spread", 24, 96, (3, 3), pads=[1] * 4),
        helper.make_node("Relu", ["spread"], ["positive"]),
        conv(rng, constants, "positive", "narrow", 96, 16, (1, 1)),
        helper.make_node("Tanh", ["narrow"], ["bounded"]),
        conv(rng, constants, "bounded", "wide", 16, 96, (1, 1)),
        conv(rng, constants, "wide", "convolved", 96, 96, (3, 3), pads=[1] * 4, group=96),
        conv(rng, constants, "convolved", "y", 96, 8, (3, 3), strides=[4, 4]),
    ]
    model = make_model(nodes, {"x": normal(rng, 16, 24, 56, 56)}, ["y"], constants)
    log = compile_for(ferrule, model, arch, "fp16", "--disable-tactics", "mma_chain")
    expected = {"expanded_depthwise"} | ({"hopper_patch"} if arch == 90 else set())
    assert expected <= set(re.findall(r"tactic (\w+)", log))


def test_no_loop_counter_hides_a_type(ferrule: Ferrule) -> None:
    """This kernel's second loop gets the number 8, and its body declares values of the type i8."""
    transpose = helper.make_node("Transpose", ["x"], ["y"], perm=[0, 3, 1, 2])
    model = make_model([transpose], {"x": np.zeros((128, 112, 112, 16), np.int8)}, ["y"])
    assert "tactic generic_transpose" in compile_for(ferrule, model, 90, "fp32")
