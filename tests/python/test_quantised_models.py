"""Models that come quantised: they match ONNX Runtime, and run on 8-bit tensor cores wherever their scales allow."""

from pathlib import Path
from typing import Any

import numpy as np
import onnx
import pytest
from harness import Array, Feed, Ferrule, make_model, onnxruntime_outputs
from kernel_checks import normal, tactics_of
from onnx import TensorProto, helper
from onnxruntime import quantization
from quantised_models import (
    encoder_layer,
    narrow_kernels,
    node,
    pictures,
    reasons,
    residual_network,
    save_samples,
    spread_error,
)

Random = np.random.Generator


def check(gpu: Ferrule, model: onnx.ModelProto, feed: Feed, limit: float) -> Any:
    """Returns the report of the GPU's engine. `limit` leaves room for codes that fall the other way."""
    expected = onnxruntime_outputs(model, feed)[0]
    assert spread_error(gpu.on("cpu").run(model, feed)[0], expected) <= limit
    engine = gpu.build(model, "--precision", "tf32")
    assert spread_error(gpu.run(engine, feed)[0], expected) <= limit
    return gpu.report("inspect", engine)


def quantise_with_onnxruntime(model: onnx.ModelProto, x: Array, folder: Path, **options: Any) -> onnx.ModelProto:
    class Reader(quantization.CalibrationDataReader):
        feeds = iter([{"x": x}])

        def get_next(self) -> Any:
            return next(self.feeds, None)

    onnx.save(model, folder / "float.onnx")
    quantization.quantize_static(folder / "float.onnx", folder / "quantised.onnx", Reader(), **options)
    return onnx.load(folder / "quantised.onnx")


@pytest.mark.kernels
@pytest.mark.parametrize("form", ["QDQ", "QOperator"])
@pytest.mark.parametrize("codes", ["QInt8", "QUInt8"])
def test_onnxruntime_static(gpu: Ferrule, rng: Random, tmp_path: Path, form: str, codes: str) -> None:
    x, kind = pictures(rng, 2), quantization.QuantType[codes]
    options = {"quant_format": quantization.QuantFormat[form], "activation_type": kind, "weight_type": kind}
    model = quantise_with_onnxruntime(residual_network(rng, 2), x, tmp_path, per_channel=codes == "QInt8", **options)
    report = check(gpu, model, {"x": x}, 0.02)
    assert not reasons(report)
    assert len(narrow_kernels(report)) >= 5


def test_onnxruntime_dynamic(gpu: Ferrule, rng: Random, tmp_path: Path) -> None:
    onnx.save(encoder_layer(rng), tmp_path / "float.onnx")
    quantization.quantize_dynamic(tmp_path / "float.onnx", tmp_path / "quantised.onnx")
    report = check(gpu, onnx.load(tmp_path / "quantised.onnx"), {"x": normal(rng, 2, 16, 64)}, 0.01)
    assert list(reasons(report).values()) == ["its queries and keys are not both in FP8"]


class Builder:
    """Writes Q/DQ graphs whose input is "x" and whose output is the last node's."""

    def __init__(self, rng: Random) -> None:
        self.rng = rng
        self.nodes: list[onnx.NodeProto] = []
        self.constants: dict[str, Array] = {}

    def add(self, op_type: str, *inputs: str | Array, **attributes: Any) -> str:
        names = []
        for value in inputs:
            names.append(value if isinstance(value, str) else f"constant{len(self.constants)}")
            if not isinstance(value, str):
                self.constants[names[-1]] = value
        self.nodes.append(node(op_type, names, [f"{op_type}{len(self.nodes)}"], **attributes))
        return str(self.nodes[-1].output[0])

    def round_trip(
        self, x: str | Array, scale: Any, zero_point: Any = 0, dtype: Any = np.int8, **attributes: Any
    ) -> str:
        parameters = np.asarray(scale, np.float32), np.broadcast_to(zero_point, np.shape(scale)).astype(dtype)
        codes = self.add("QuantizeLinear", x, *parameters, **attributes)
        return self.add("DequantizeLinear", codes, *parameters, **attributes)

    def conv(self, x: str, channels: int, **attributes: Any) -> str:
        w = normal(self.rng, 16, channels, 3, 3, scale=(9 * channels) ** -0.5)
        weights = self.round_trip(w, np.abs(w).max(axis=(1, 2, 3)) / 127, axis=0)
        return self.add("Conv", x, weights, normal(self.rng, 16, scale=0.1), **attributes)

    def model(self, x: Array) -> onnx.ModelProto:
        return make_model(self.nodes, {"x": x}, self.nodes[-1].output, self.constants)


@pytest.mark.kernels
@pytest.mark.parametrize(("dtype", "zero_point"), [(np.uint8, 77), (np.int8, -31), (np.uint8, 128), (np.int8, -128)])
def test_padding_under_a_zero_point(gpu: Ferrule, rng: Random, dtype: Any, zero_point: int) -> None:
    b, x = Builder(rng), normal(rng, 1, 16, 6, 7)
    b.conv(b.round_trip("x", 2**-5, zero_point, dtype), 16, pads=[1, 2, 2, 0], strides=[2, 1], dilations=[1, 2])
    assert len(narrow_kernels(check(gpu, b.model(x), {"x": x}, 1e-5))) == 1


@pytest.mark.parametrize(("axis", "extent"), [(1, 16), (3, 8)])
def test_per_axis_scales_round_a_pool(gpu: Ferrule, rng: Random, axis: int, extent: int) -> None:
    """The shape of a SmoothQuant export: a multiplier for each channel comes before each layer's quantising."""
    b, x = Builder(rng), normal(rng, 1, 16, 8, 8)
    y = b.add("Relu", b.conv(b.round_trip("x", 0.03), 16, pads=[1] * 4))
    y = b.round_trip(y, rng.uniform(0.02, 0.05, extent), axis=axis)
    y = b.add("MaxPool", y, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    y = b.round_trip(y, rng.uniform(0.02, 0.05, 16 if axis == 1 else 4), axis=axis)
    smoothed = b.round_trip(b.add("Mul", y, rng.uniform(0.5, 2, (16, 1, 1)).astype(np.float32)), 0.05)
    b.add("Add", b.conv(smoothed, 16, pads=[1] * 4), b.conv(y, 16, pads=[1] * 4, name="direct"))
    report = check(gpu, b.model(x), {"x": x}, 0.01)
    assert reasons(report) == {"direct": "its input has several scales or zero points"}
    assert len(narrow_kernels(report)) == 2


@pytest.mark.kernels
@pytest.mark.parametrize(("dtype", "zero_point"), [(np.int8, 0), (np.uint8, 90)])
def test_a_pictures_codes_are_multiplied_exactly(gpu: Ferrule, rng: Random, dtype: Any, zero_point: int) -> None:
    b, x = Builder(rng), normal(rng, 2, 3, 18, 22)
    y = b.conv(b.round_trip("x", 0.031, zero_point, dtype), 3, pads=[1] * 4)
    y = b.add("Relu", b.add("Mul", y, normal(rng, 16, 1, 1)))
    b.add("MaxPool", y, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    last = check(gpu, b.model(x), {"x": x}, 1e-5)["kernels"][-1]
    assert last["tactic"] == "hopper_stem"
    assert any(name.startswith("MaxPool") for name in last["nodes"])


@pytest.mark.kernels
@pytest.mark.parametrize(("tier", "taps", "pooled"), [("hopper", 7, True), ("portable", 7, True), ("hopper", 6, False)])
def test_a_strided_picture_is_multiplied_in_integers(
    gpu: Ferrule, rng: Random, tier: str, taps: int, pooled: bool
) -> None:
    b, x = Builder(rng), normal(rng, 2, 3, 37, 229, scale=2)
    weights = b.round_trip(rng.uniform(-0.99, 0.99, (40, 3, taps, taps)).astype(np.float32), 2**-7)
    y = b.add("Conv", b.round_trip("x", 2**-5), weights, normal(rng, 40), strides=[2, 2], pads=[3, 2, 2, 3])
    y = b.add("Relu", b.add("Mul", y, normal(rng, 40, 1, 1)))
    if pooled:
        b.add("MaxPool", y, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    model = b.model(x)
    engine = gpu.build(model, "--precision", "tf32", "--tier", tier)
    assert spread_error(gpu.run(engine, {"x": x})[0], onnxruntime_outputs(model, {"x": x})[0]) < 1e-5
    (kernel,) = gpu.report("inspect", engine)["kernels"]
    assert kernel["tactic"].endswith("stem") and kernel["configuration"].startswith("i8")


def test_pool_between_layers_stays_narrow(gpu: Ferrule, rng: Random) -> None:
    b, x = Builder(rng), normal(rng, 1, 16, 8, 8)
    y = b.add("Clip", b.conv(b.round_trip("x", 0.03), 16), np.array(0, np.float32), np.array(1.5, np.float32))
    b.conv(b.round_trip(b.add("MaxPool", y, kernel_shape=[2, 2], strides=[2, 2]), 0.02), 16)
    first, second = narrow_kernels(check(gpu, b.model(x), {"x": x}, 0.01))
    assert first["outputs"][0].startswith("int8") and second["inputs"][0].startswith("int8")


def test_guard_follows_codes_that_drift(gpu: Ferrule, rng: Random) -> None:
    """FP16 flips a few coarse codes, each of which flips more, until the output is far from the reference's."""
    b, x = Builder(rng), normal(rng, 64, 64)
    y = b.add("MatMul", "x", normal(rng, 64, 64, scale=0.125))
    for _ in range(8):
        y = b.add("MatMul", b.round_trip(y, 0.4), b.round_trip(normal(rng, 64, 64, scale=0.125), 0.005))
    model = b.model(x)
    engine = gpu.build(model, "--precision", "fp16", "--samples", save_samples(gpu.new_path(), x))
    verdict = gpu.report("inspect", engine)["verdict"]
    drift = spread_error(gpu.run(engine, {"x": x})[0], onnxruntime_outputs(model, {"x": x})[0])
    assert drift > verdict["limits"]["relative_error"]
    assert verdict["status"] == "passed" and verdict["relative_error"] == pytest.approx(drift, rel=0.2)
    assert "the output is right for those" in verdict["outputs"][0]["excuse"]


def test_depthwise_layer(gpu: Ferrule, rng: Random) -> None:
    b, x = Builder(rng), normal(rng, 1, 16, 5, 5)
    b.conv(b.round_trip("x", 2**-5, 100, np.uint8), 1, group=16, pads=[1] * 4)
    assert not reasons(check(gpu, b.model(x), {"x": x}, 1e-5))


@pytest.mark.kernels
@pytest.mark.parametrize(
    ("dtype", "taps", "strides"), [(np.int8, (3, 5), (1, 1)), (np.uint8, (2, 6), (2, 1)), (np.int8, (1, 7), (1, 2))]
)
def test_depthwise_codes_are_multiplied_exactly(gpu: Ferrule, rng: Random, dtype: Any, taps: Any, strides: Any) -> None:
    """The kernel takes taps in fours, so these leave one, two and three over."""
    b, x = Builder(rng), normal(rng, 2, 22, 7, 11)
    weights = b.round_trip(rng.uniform(-1, 1, (22, 1, *taps)).astype(np.float32), 2**-7)
    b.add("Conv", b.round_trip("x", 2**-6, 0, dtype), weights, group=22, strides=strides, pads=[1, 2, 0, 3])
    assert "depthwise" in tactics_of(check(gpu, b.model(x), {"x": x}, 1e-5))


@pytest.mark.kernels
@pytest.mark.parametrize("depthwise", [True, False])
def test_codes_are_pooled_and_gated_in_fused_kernels(gpu: Ferrule, rng: Random, depthwise: bool) -> None:
    # The first layers are exact in FP16. They are the peak of memory, which leaves room for the sums.
    b, x = Builder(rng), np.round(normal(rng, 3, 8, 9, 7))
    y = b.add("Relu", b.add("Conv", "x", np.round(normal(rng, 48, 8, 3, 3)) / 8))
    y = b.add("Conv", y, np.round(normal(rng, 48, 48, 1, 1)) / 4)
    if depthwise:
        y = b.add("Conv", b.round_trip(y, 2**-5), b.round_trip(normal(rng, 48, 1, 3, 3, scale=0.3), 2**-7), group=48)
    y = b.round_trip(y, 2**-5, 100, np.uint8)
    gate = b.add("Relu", b.add("Conv", b.add("GlobalAveragePool", y), normal(rng, 10, 48, 1, 1)))
    gated = b.add("Mul", y, b.add("Sigmoid", b.add("Conv", gate, normal(rng, 48, 10, 1, 1))))
    b.add("Conv", b.round_trip(gated, 2**-5), b.round_trip(normal(rng, 24, 48, 1, 1, scale=0.2), 2**-7))
    model = b.model(x)
    engine = gpu.build(model, "--precision", "fp16", "--level", "1")
    assert spread_error(gpu.run(engine, {"x": x})[0], onnxruntime_outputs(model, {"x": x})[0]) < 0.01
    assert gpu.device == "cuda" or {"excite", "hopper_prologue"} <= tactics_of(gpu.report("inspect", engine))


@pytest.mark.kernels
@pytest.mark.slow
def test_quantised_layers_are_chained(gpu: Ferrule, rng: Random) -> None:
    """Blocks take several units of rows, and the second round of columns is not full."""
    b, x = Builder(rng), normal(rng, 3, 176, 20, 19)

    def layer(source: str, channels: int, filters: int) -> str:
        weights = normal(rng, filters, channels, 1, 1, scale=channels**-0.5)
        scales = 2.0 ** rng.integers(-9, -6, filters)
        return b.add("Conv", source, b.round_trip(weights, scales, axis=0), np.round(normal(rng, filters) * 8) / 8)

    def codes(value: str) -> str:
        return b.round_trip(b.add("Relu", value), 2**-5, 0, np.uint8)

    entry = codes("x")
    block = codes(b.add("Add", layer(codes(layer(entry, 176, 32)), 32, 176), entry))
    b.add("Add", layer(codes(layer(block, 176, 48)), 48, 176), block)
    model = b.model(x)
    engine = gpu.build(model, "--precision", "tf32", "--level", "1")
    assert spread_error(gpu.run(engine, {"x": x})[0], onnxruntime_outputs(model, {"x": x})[0]) < 1e-5
    assert gpu.device == "cuda" or "hopper_chain" in tactics_of(gpu.report("inspect", engine))


def test_weights_in_blocks_run_in_floats(gpu: Ferrule, rng: Random) -> None:
    b, x = Builder(rng), normal(rng, 4, 64)
    codes = rng.integers(-8, 8, (64, 32)).astype(helper.tensor_dtype_to_np_dtype(TensorProto.INT4))
    weights = b.add("DequantizeLinear", codes, normal(rng, 4, 32), axis=0, block_size=16)
    b.add("MatMul", b.round_trip("x", 2**-5), weights, name="blocks")
    assert reasons(check(gpu, b.model(x), {"x": x}, 2e-3)) == {
        "blocks": "its weights have several scales within one sum"
    }


@pytest.mark.parametrize("scale", [0, -0.5, np.nan, [0.1, 0.0]])
def test_bad_scale_is_named(ferrule: Ferrule, rng: Random, scale: Any) -> None:
    b = Builder(rng)
    b.round_trip("x", scale)
    assert "the scale 'constant0' holds" in ferrule.refusal(b.model(normal(rng, 1, 2)))


def coded(name: str, scale: float = 0.05, zero_point: int = 120) -> dict[str, Array]:
    return {f"{name}_scale": np.array(scale, np.float32), f"{name}_zero": np.array(zero_point, np.uint8)}


A, B, Y = ["a", "a_scale", "a_zero"], ["b", "b_scale", "b_zero"], ["y_scale", "y_zero"]


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes"),
    [
        ("QLinearAdd", A + B + Y, {}),
        ("QLinearMul", A + B + Y, {}),
        ("QLinearSigmoid", A + Y, {}),
        ("QLinearLeakyRelu", A + Y, {"alpha": 0.2}),
        ("QLinearSoftmax", [*A, "p_scale", "p_zero"], {"axis": 1, "opset": 13}),
        ("QLinearSoftmax", [*A, "p_scale", "p_zero"], {"axis": 2, "opset": 11}),
        ("QLinearGlobalAveragePool", A + Y, {"channels_last": 1}),
        ("QLinearAveragePool", A + Y, {"kernel_shape": [3, 2], "pads": [1, 0, 1, 1]}),
        ("QLinearConcat", Y + A + B, {"axis": -2}),
        ("QLinearWhere", ["mask", *A, *B, *Y], {}),
    ],
)
def test_qlinear_operators(ferrule: Ferrule, rng: Random, op_type: str, inputs: list[str], attributes: Any) -> None:
    feed = {name: rng.integers(0, 256, (2, 3, 4, 5), np.uint8) for name in "ab" if name in inputs}
    constants = coded("a") | coded("b", 0.013, 90) | coded("y", 0.071, 100) | coded("p", 1 / 256, 0)
    constants["mask"] = rng.random((2, 3, 4, 5)) < 0.5
    model = make_model([node(op_type, inputs, ["y"], domain="com.microsoft", **attributes)], feed, ["y"], constants)
    actual, expected = ferrule.run(model, feed)[0], onnxruntime_outputs(model, feed)[0]
    assert actual.dtype == expected.dtype and actual.shape == expected.shape
    assert np.abs(actual.astype(int) - expected).max() <= 1 and (actual != expected).mean() < 0.1
