"""Calibrated INT8 and FP8: the scales, the budget, the files that go in and out, and the refusals."""

import json
import struct
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import pytest
from harness import Ferrule, make_model, onnxruntime_outputs
from kernel_checks import normal
from onnx import helper
from PIL import Image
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


@pytest.fixture
def cpu(ferrule: Ferrule) -> Ferrule:
    return ferrule.on("cpu")


@pytest.fixture
def samples(tmp_path: Path) -> Path:
    return save_samples(tmp_path / "samples", *np.split(pictures(np.random.default_rng(1), 60), 4))


def error_of(ferrule: Ferrule, engine: Path, model: onnx.ModelProto, rows: int) -> float:
    feed = {"x": pictures(np.random.default_rng(2), rows)}
    return spread_error(ferrule.run(engine, feed)[0], onnxruntime_outputs(model, feed)[0])


@pytest.mark.parametrize("method", ["least-error", "min-max", "percentile", "entropy"])
def test_each_method_keeps_accuracy(cpu: Ferrule, rng: Random, samples: Path, method: str) -> None:
    model = residual_network(rng, 32)
    engine = cpu.build(model, "--precision", "int8", "--samples", samples, "--calibration", method)
    account = cpu.report("inspect", engine)["quantisation"]
    assert (account["method"], account["calibrated_on"], account["held_out"]) == (method, 48, 12)
    measured = error_of(cpu, engine, model, 32)
    assert 1e-4 < measured < 0.05
    assert measured / 3 < account["error"] < measured * 3


def test_outlier_channel_is_equalised(cpu: Ferrule, samples: Path) -> None:
    errors = []
    for outlier in (1, 300):
        model = residual_network(np.random.default_rng(0), 32, outlier)
        errors.append(error_of(cpu, cpu.build(model, "--precision", "int8", "--samples", samples), model, 32))
    assert errors[1] < 2 * errors[0]


def test_bias_correction_cancels_rounded_weights(cpu: Ferrule, rng: Random, tmp_path: Path) -> None:
    weights = np.full((64, 8), 10.4 / 127, np.float32)  # each is rounded down by 0.4 of a step
    weights[0] = 1
    x = rng.uniform(0.9, 1, (200, 64)).astype(np.float32)
    x[:, 0] = rng.uniform(0, 8, 200)
    model = make_model([node("MatMul", ["x", "w"], ["y"])], {"x": x}, ["y"], {"w": weights})
    (tmp_path / "plain.cache").write_text(f"TRT-8601-MinMaxCalibration\nx: {struct.pack('>f', 1.01 * 8 / 127).hex()}\n")
    flags = ["--precision", "int8", "--calibration-cache", "plain.cache", "--max-error", "100"]
    shifts = []
    for more in ([], ["--samples", str(save_samples(tmp_path / "rows", x))]):
        shifts.append(float((cpu.run(cpu.build(model, *flags, *more), {"x": x})[0] - x @ weights).mean()))
    assert shifts[0] - shifts[1] == pytest.approx(-63 * 0.95 * 0.4 / 127, rel=0.05)


@pytest.mark.kernels
@pytest.mark.parametrize(("precision", "codes", "limit"), [("int8", "uint8", 0.05), ("fp8", "float8", 0.15)])
def test_convolutions_stay_narrow(
    gpu: Ferrule, rng: Random, samples: Path, precision: str, codes: str, limit: float
) -> None:
    model = residual_network(rng, 2)
    engine = gpu.build(model, "--precision", precision, "--samples", samples)
    report = gpu.report("inspect", engine)
    assert report["precision"] == precision
    assert list(reasons(report)) == ["stem"]
    assert "quantised model" in report["verdict"]["summary"]
    narrow = narrow_kernels(report)
    assert (
        sum(
            len([x for x in kernel["inputs"] if x.startswith(codes)]) > 1 and "shortcut" in kernel["nodes"]
            for kernel in narrow
        )
        == 1
    )
    assert len(report["kernels"]) == len(narrow) + 2, "beside those, only the stem with its pool, and the mean"
    assert all(kernel["inputs"][0].startswith(codes) for kernel in narrow)
    assert error_of(gpu, engine, model, 2) < limit
    assert gpu.report("verify", engine, "--model", gpu.save(model), "--samples", samples)["status"] == "passed"


@pytest.mark.kernels
def test_encoder_in_fp8(gpu: Ferrule, rng: Random, tmp_path: Path) -> None:
    model = encoder_layer(rng)
    folder = save_samples(tmp_path / "rows", *normal(rng, 11, 16, 64))
    engine = gpu.build(model, "--precision", "fp8", "--samples", folder)
    report = gpu.report("inspect", engine)
    assert list(reasons(report).values()) == ["with heads this small or keys this few, FP16 attention is faster"]
    narrow = narrow_kernels(report)
    assert {"q", "k", "v"} <= set(narrow[0]["nodes"])
    apart = narrow[0]["tactic"] != "hopper_self_attention"
    assert len(report["kernels"]) == len(narrow) + 1 + apart, "beside those, only the norm and attention"
    feed = {"x": normal(rng, 2, 16, 64)}
    assert spread_error(gpu.run(engine, feed)[0], onnxruntime_outputs(model, feed)[0]) < 0.06


def test_rows_that_depend_on_each_other_are_not_split(cpu: Ferrule, rng: Random, tmp_path: Path) -> None:
    x = np.abs(normal(rng, 5, 16, 32))
    nodes = [node("CumSum", ["x", "axis"], ["sums"]), node("MatMul", ["sums", "w"], ["y"])]
    model = make_model(nodes, {"x": x[0]}, ["y"], {"axis": np.array(0), "w": normal(rng, 32, 8)})
    engine = cpu.build(model, "--precision", "int8", "--samples", save_samples(tmp_path / "rows", *x))
    assert spread_error(cpu.run(engine, {"x": x[0]})[0], onnxruntime_outputs(model, {"x": x[0]})[0]) < 0.02


def test_budget_keeps_layers_wide(cpu: Ferrule, rng: Random, samples: Path) -> None:
    model = residual_network(rng, 32)
    loose = cpu.report("inspect", model, "--precision", "best", "--samples", samples)["quantisation"]
    assert loose["error"] <= loose["max_error"]
    budget = loose["error"] / 2
    engine = cpu.build(model, "--precision", "best", "--samples", samples, "--max-error", budget)
    report = cpu.report("inspect", engine)
    tight = report["quantisation"]
    assert tight["error"] <= tight["max_error"] == budget
    assert 0 < tight["share_in_8_bits"] < loose["share_in_8_bits"]
    assert error_of(cpu, engine, model, 32) < 1.5 * budget
    widened = [layer for layer in tight["layers"] if "budget" in (layer["reason"] or "")]
    assert widened and all(layer["harm"] > 0 and layer["gain_us"] > 0 for layer in widened)
    assert f"In floats    {widened[0]['node']}: over the accuracy budget" in cpu("inspect", engine).stdout
    none = cpu.build(model, "--precision", "best", "--samples", samples, "--max-error", 1e-9)
    assert error_of(cpu, none, model, 32) < 1e-5


def test_pinned_layer_stays_wide(cpu: Ferrule, rng: Random, samples: Path) -> None:
    report = cpu.report(
        "inspect", residual_network(rng), "--precision", "int8", "--samples", samples, "--pin", "a2=fp16"
    )
    assert reasons(report)["a2"] == "its precision is pinned"


def test_scales_are_never_made_up(cpu: Ferrule, rng: Random) -> None:
    path = cpu.save(residual_network(rng))
    for precision in ("int8", "fp8"):
        assert f"precision '{precision}' needs scales" in cpu.refusal(path, "--precision", precision)
    done = cpu("inspect", path, "--device", "cpu", "--precision", "best", "--json")
    assert "chose FP16" in done.stderr and "--samples" in done.stderr
    assert json.loads(done.stdout)["quantisation"] is None
    for flag in ("--int8", "--fp8", "--best"):
        done = cpu(f"--onnx={path}", flag, "--device", "cpu", "--skipInference")
        assert "chose FP16" in done.stdout + done.stderr


def test_timing_only_engine_warns_when_loaded(cpu: Ferrule, rng: Random) -> None:
    engine = cpu.build(residual_network(rng), "--precision", "int8", "--timing-only")
    done = cpu("inspect", engine, "--quiet", "--json")
    assert "for timing only" in done.stderr
    assert json.loads(done.stdout)["quantisation"]["share_in_8_bits"] > 0.8


def test_portable_engine_keeps_its_scales(gpu: Ferrule, rng: Random, samples: Path) -> None:
    model, cpu = residual_network(rng, 2), gpu.on("cpu")
    flags: list[Any] = ["--precision", "int8", "--samples", samples]
    feed = {"x": pictures(rng, 2)}
    moved = cpu.run(gpu.build(model, *flags, "--portable"), feed)[0]
    np.testing.assert_array_equal(moved, cpu.run(cpu.build(model, *flags), feed)[0])


def test_cache_is_written_and_read(cpu: Ferrule, rng: Random, samples: Path, tmp_path: Path) -> None:
    model, cache = residual_network(rng, 32), tmp_path / "scales.cache"
    cpu.build(
        model, "--precision", "int8", "--samples", samples, "--calibration", "min-max", "--calibration-cache", cache
    )
    header, *lines = cache.read_text().splitlines()
    scales = {name: struct.unpack(">f", bytes.fromhex(bits))[0] for name, bits in (line.split(": ") for line in lines)}
    assert header == "TRT-8601-MinMaxCalibration"
    assert {"x", "stem", "pool", "a_relu", "y"} <= set(scales)
    rows = np.concatenate([np.load(samples / f"{index}.npy") for index in range(4)])
    assert scales["x"] == pytest.approx(np.abs(rows[np.arange(60) % 5 != 4]).max() / 127, rel=1e-6)

    # TensorRT 10 also lists masks, tensors of zeros, and the outputs of the layers that its parser adds.
    own = [f"/layer{index}/Constant_output_0_output: {'0' if index % 2 else '7f800000'}" for index in range(20)]
    cache.write_text("\n".join(["TRT-100300-MinMaxCalibration", *lines, *own, ""]))
    engine = tmp_path / "cached.engine"
    cpu(
        f"--onnx={cpu.save(model)}",
        "--int8",
        f"--calib={cache}",
        f"--saveEngine={engine}",
        "--device",
        "cpu",
        "--skipInference",
    )
    assert cpu.report("inspect", engine)["quantisation"]["scales_from"] == "cache"
    assert 1e-4 < error_of(cpu, engine, model, 32) < 0.05


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("x: 3c010204\n", "is not a calibration cache"),
        ("TRT-8601-EntropyCalibration2\npool: 00000000\n", "line 2: the scale of tensor 'pool' is 0"),
        ("TRT-8601-EntropyCalibration2\npool: bf800000\n", "the scale of tensor 'pool' is -1"),
        ("TRT-8601-EntropyCalibration2\nx: 3c010204\npool: 3c010", "line 3: the scale has 5 of its 8 digits"),
        ("TRT-8601-EntropyCalibration2\npool 3c010204\n", "line 2: expected a tensor's name"),
        (
            "TRT-8601-EntropyCalibration2\nimages: 3c010204\n",
            "another model: this one lacks 1 of its 1 tensors, such as 'images'",
        ),
        ("TRT-8601-EntropyCalibration2\nx: 3c010204\n", "another model: it has no scale for 4 of the 4 tensors"),
    ],
)
def test_bad_cache(cpu: Ferrule, rng: Random, tmp_path: Path, content: str, message: str) -> None:
    (tmp_path / "bad.cache").write_text(content)
    refusal = cpu.refusal(residual_network(rng), "--precision", "int8", "--calibration-cache", "bad.cache")
    assert "bad.cache" in refusal and message in refusal
    assert (tmp_path / "bad.cache").read_text() == content


def test_bad_samples(cpu: Ferrule, rng: Random, tmp_path: Path) -> None:
    path, good = cpu.save(residual_network(rng)), pictures(rng, 1)

    def refusal(name: str, *arrays: Any) -> str:
        return cpu.refusal(path, "--precision", "int8", "--samples", save_samples(tmp_path / name, *arrays))

    assert "empty holds no" in refusal("empty")
    assert "missing" in cpu.refusal(path, "--precision", "int8", "--samples", "missing")
    assert "shape/3.npy has the shape 1x3x12x11" in refusal("shape", good, good, good, good[..., 1:])
    assert "nan/3.npy: element 0 of input 'x' is NaN" in refusal("nan", good, good, good, good * np.nan)
    assert "sample 1 makes tensor 'pool' NaN or infinite" in refusal("huge", good * np.inf, good)


@pytest.mark.parametrize(("precision", "opset"), [("int8", 11), ("int8", 17), ("fp8", 17)])
@pytest.mark.parametrize("kind", ["convolutions", "encoder"])
def test_export_is_what_the_engine_computes(
    cpu: Ferrule, rng: Random, samples: Path, tmp_path: Path, precision: str, opset: int, kind: str
) -> None:
    model, feed = residual_network(rng, 2, 30, opset), {"x": pictures(rng, 2)}
    if kind == "encoder":
        model, feed = encoder_layer(rng), {"x": normal(rng, 2, 16, 64)}
        samples = save_samples(tmp_path / "rows", *normal(rng, 6, 16, 64))
    engine = cpu.build(model, "--precision", precision, "--samples", samples, "--export-quantised", "q.onnx")
    exported = onnx.load(tmp_path / "q.onnx")
    onnx.checker.check_model(exported, full_check=True)
    assert exported.ByteSize() < model.ByteSize() / 2
    ours, source = cpu.run(engine, feed)[0], onnxruntime_outputs(model, feed)[0]
    assert spread_error(onnxruntime_outputs(exported, feed)[0], ours) < spread_error(ours, source) / 4
    assert cpu.report("inspect", exported)["quantisation"]["share_in_8_bits"] > 0.8


def test_eval(ferrule: Ferrule, tmp_path: Path) -> None:
    """The model picks the strongest colour; the other one has red and green swapped."""

    def classifier(order: list[int]) -> onnx.ModelProto:
        nodes = [node("ReduceMean", ["x", "axes"], ["mean"], keepdims=0), node("MatMul", ["mean", "w"], ["y"])]
        constants = {"axes": np.array([2, 3]), "w": np.eye(8, dtype=np.float32)[order]}
        return make_model(nodes, {"x": np.zeros((3, 3, 8, 8), np.float32)}, ["y"], constants)

    (tmp_path / "pictures").mkdir()
    for name, colour in {"0_a": "red", "1_b": "lime", "2_c": "blue", "7_d": "blue", "unnamed": "blue"}.items():
        Image.new("RGB", (8, 8), colour).save(tmp_path / "pictures" / f"{name}.png")
    engine = ferrule.build(classifier([0, 1, 2]))
    report = ferrule.report("eval", engine, "--samples", "pictures", "--model", ferrule.save(classifier([1, 0, 2])))
    assert (report["classified"], report["labelled"], report["agreeing"]) == (5, 4, 3)
    assert (report["top1"], report["top5"], report["source_top1"]) == (0.75, 0.75, 0.25)
    assert "Top-1      75.0% (3 of 4)" in ferrule("eval", engine, "--samples", "pictures", *ferrule.device_flags).stdout
    assert "needs --samples" in ferrule("eval", engine, status=2).stderr


def test_layers_share_an_accumulator_through_batch_norms(gpu: Ferrule, rng: Random, tmp_path: Path) -> None:
    constants: dict[str, Any] = {}
    nodes = []
    for name in ("main", "shortcut"):
        gains = rng.uniform(0.7, 1.3, 32) * rng.choice([-1, 1], 32)
        parameters = {
            "gain": gains,
            "shift": normal(rng, 32),
            "mean": normal(rng, 32),
            "var": rng.uniform(0.8, 1.2, 32),
        }
        constants |= {f"{name}_{key}": value.astype(np.float32) for key, value in parameters.items()}
        constants[f"{name}_w"] = normal(rng, 32, 16, 1, 1) / 4
        nodes.append(helper.make_node("Conv", ["x", f"{name}_w"], [name], name=name))
        nodes.append(
            helper.make_node("BatchNormalization", [name, *(f"{name}_{key}" for key in parameters)], [f"{name}_bn"])
        )
    nodes.append(helper.make_node("Add", ["main_bn", "shortcut_bn"], ["y"]))
    x = normal(rng, 20, 16, 8, 8)
    model = make_model(nodes, {"x": x[:1]}, ["y"], constants)
    engine = gpu.build(model, "--precision", "int8", "--samples", save_samples(tmp_path / "samples", x))
    (kernel,) = narrow_kernels(gpu.report("inspect", engine))
    assert {"main", "shortcut"} <= set(kernel["nodes"])
    assert spread_error(gpu.run(engine, {"x": x[:1]})[0], onnxruntime_outputs(model, {"x": x[:1]})[0]) < 0.03


def test_layers_that_share_an_accumulator_are_widened_together(cpu: Ferrule, rng: Random, tmp_path: Path) -> None:
    """The shortcut's input has a long tail, so it does nearly all the harm."""
    constants = {"w": normal(rng, 16, 16, 1, 1) / 4, "v": normal(rng, 16, 16, 1, 1) / 400}
    nodes = [
        helper.make_node("Exp", ["x"], ["tail"]),
        helper.make_node("Conv", ["tail", "w"], ["a"], name="shortcut"),
        helper.make_node("Conv", ["x", "v"], ["b"], name="main"),
        helper.make_node("Add", ["a", "b"], ["y"]),
    ]
    x = normal(rng, 40, 16, 8, 8, scale=2)
    model = make_model(nodes, {"x": x[:1]}, ["y"], constants)
    flags: list[str | Path] = [
        "--precision",
        "best",
        "--samples",
        save_samples(tmp_path / "samples", x),
        "--max-error",
        "0.002",
    ]
    layers = cpu.report("inspect", model, *flags)["quantisation"]["layers"]
    reason = {layer["node"]: layer["reason"] for layer in layers}
    assert reason["shortcut"].startswith("over the accuracy budget")
    assert reason["main"].startswith("it shares an accumulator")


def dense_layers(rng: Random, gain: float = 1) -> onnx.ModelProto:
    nodes = [node("MatMul", ["x", "a"], ["h"]), node("Relu", ["h"], ["r"]), node("MatMul", ["r", "b"], ["y"], name="y")]
    weights = {"a": normal(rng, 32, 32, scale=gain / 32**0.5), "b": normal(rng, 32, 32, scale=32**-0.5)}
    return make_model(nodes, {"x": normal(rng, 4, 32)}, ["y"], weights)


@pytest.mark.parametrize("with_samples", [False, True])
def test_cache_for_other_weights_is_refused_or_outvoted(
    cpu: Ferrule, rng: Random, tmp_path: Path, with_samples: bool
) -> None:
    samples = save_samples(tmp_path / "s", normal(rng, 40, 32))
    flags: list[Any] = ["--precision", "int8", "--calibration-cache", "c"]
    cpu.build(dense_layers(rng), *flags, "--samples", samples)
    flags += ["--samples", samples] * with_samples
    for gain in (8, 1e-3):
        assert "c does not fit the model's ranges" in cpu.refusal(dense_layers(rng, gain), *flags)
    feed = {"x": normal(rng, 4, 32)}
    for gain, share in ((1, 1), (2.5, 0.5)):
        model = dense_layers(rng, gain)
        engine = cpu.build(model, *flags)
        account = cpu.report("inspect", engine)["quantisation"]
        assert account["measured_on"] == ("held-out samples" if with_samples else "seeded data")
        assert account["share_in_8_bits"] == share
        assert spread_error(cpu.run(engine, feed)[0], onnxruntime_outputs(model, feed)[0]) < 0.1


@pytest.mark.parametrize("precision", ["int8", "fp8"])
def test_one_format_has_a_budget_too(cpu: Ferrule, rng: Random, tmp_path: Path, precision: str) -> None:
    """The second layer takes differences of nearly equal channels, which 8 bits lose."""
    alike = normal(rng, 32, 1) + normal(rng, 32, 32, scale=0.02)
    nodes = [node("MatMul", ["x", "a"], ["h"]), node("MatMul", ["h", "b"], ["y"])]
    weights = {"a": alike, "b": np.float32(np.eye(32) - np.roll(np.eye(32), 1, 0))}
    model = cpu.save(make_model(nodes, {"x": normal(rng, 4, 32)}, ["y"], weights))
    flags = [
        "--device",
        "cpu",
        "--json",
        "--precision",
        precision,
        "--samples",
        save_samples(tmp_path / "s", normal(rng, 40, 32)),
    ]
    done = cpu("inspect", model, *flags)
    assert json.loads(done.stdout)["quantisation"]["error"] <= 0.1 and "--max-error loosens that" in done.stderr
    loose = json.loads(cpu("inspect", model, *flags, "--max-error", 100).stdout)["quantisation"]
    assert loose["share_in_8_bits"] == 1 and loose["error"] > 0.1


def test_blank_samples_are_refused(cpu: Ferrule, rng: Random, tmp_path: Path) -> None:
    path, like = cpu.save(residual_network(rng)), pictures(rng, 4)
    tints = normal(rng, 4, 3, 1, 1)
    for name, blank in (("zeros", like * 0), ("ones", like * 0 + 1), ("tinted", like * 0 + tints)):
        assert "cannot calibrate" in cpu.refusal(
            path, "--precision", "int8", "--samples", save_samples(tmp_path / name, blank)
        )
    copies = save_samples(tmp_path / "copies", *[like[:1]] * 10)
    account = cpu.report("inspect", path, "--precision", "int8", "--samples", copies)["quantisation"]
    assert (account["held_out"], account["measured_on"]) == (0, "calibration samples")


def test_dynamic_ranges_are_scales(cpu: Ferrule, rng: Random) -> None:
    model = cpu.save(dense_layers(rng))
    report = cpu.report("inspect", model, "--precision", "int8", "--dynamic-range", "x=4")
    assert report["quantisation"]["scales_from"] == "ranges"
    assert reasons(report) == {"y": "no dynamic range is given for its input 'r'"}
    assert "no tensor 'z'" in cpu.refusal(model, "--precision", "int8", "--dynamic-range", "z=4")


@pytest.mark.slow
def test_best_is_never_slower_than_fp16(gpu: Ferrule, rng: Random, tmp_path: Path) -> None:
    """Quantising the input of one small layer is a kernel more, and saves nothing."""
    model = make_model(
        [node("MatMul", ["x", "w"], ["y"])], {"x": normal(rng, 4, 32)}, ["y"], {"w": normal(rng, 32, 32)}
    )
    flags = ["--precision", "best", "--level", "1", "--samples", save_samples(tmp_path / "s", normal(rng, 20, 32))]
    done = gpu("inspect", gpu.save(model), "--json", *gpu.device_flags, *flags)
    account = json.loads(done.stdout)["quantisation"]
    assert account["time_us"] <= account["fp16_time_us"]
    assert ("chose FP16, since 8 bits gain nothing" in done.stderr) == (account["share_in_8_bits"] == 0)


def test_the_quick_guard_takes_a_few_rows_of_a_large_sample(cpu: Ferrule, rng: Random, tmp_path: Path) -> None:
    model = make_model(
        [node("MatMul", ["x", "w"], ["y"])],
        {"x": normal(rng, 4, 32)},
        ["y"],
        {"w": normal(rng, 32, 32)},
        shapes={"x": ["n", 32]},
    )
    flags = ["--precision", "int8", "--samples", save_samples(tmp_path / "s", normal(rng, 100, 32))]
    for guard, is_whole in ("quick", False), ("full", True):
        verdict = cpu.report("inspect", cpu.build(model, *flags, "--guard", guard))["verdict"]
        assert verdict["status"] == "passed"
        assert any("the first ones alone" in note for note in verdict["unchecked"]) != is_whole


def mobile_block(rng: Random, dtype: Any = np.float32) -> onnx.ModelProto:
    """Expands, filters depthwise through SiLU, squeezes and excites, and then has a grouped and a transposed layer."""
    constants: dict[str, Any] = {}
    nodes: list[onnx.NodeProto] = []

    def layer(op_type: str, source: str, name: str, shape: tuple[int, ...], columns: int, **attributes: Any) -> None:
        constants[f"{name}_w"] = normal(rng, *shape, scale=(np.prod(shape) / columns) ** -0.5)
        constants[f"{name}_b"] = normal(rng, columns, scale=0.1)
        nodes.append(node(op_type, [source, f"{name}_w", f"{name}_b"], [name], name=name, **attributes))

    def silu(name: str) -> str:
        nodes.extend([node("Sigmoid", [name], [f"{name}_s"]), node("Mul", [name, f"{name}_s"], [f"{name}_silu"])])
        return f"{name}_silu"

    layer("Conv", "x", "expand", (32, 16, 1, 1), 32)
    layer("Conv", silu("expand"), "depthwise", (32, 1, 3, 3), 32, group=32, pads=[1] * 4)
    nodes.append(node("GlobalAveragePool", [silu("depthwise")], ["mean"]))
    layer("Conv", "mean", "squeeze", (8, 32, 1, 1), 8)
    layer("Conv", silu("squeeze"), "excite", (32, 8, 1, 1), 32)
    nodes += [node("Sigmoid", ["excite"], ["gate"]), node("Mul", ["depthwise_silu", "gate"], ["gated"])]
    layer("Conv", "gated", "project", (32, 32, 1, 1), 32)
    layer("Conv", "project", "grouped", (48, 16, 3, 3), 48, group=2, pads=[1] * 4)
    layer("ConvTranspose", "grouped", "y", (48, 16, 4, 4), 16, strides=[2, 2], pads=[1] * 4)
    constants["expand_w"][5] *= 50  # an outlier channel, which only equalising saves
    constants["depthwise_w"][5] /= 50
    constants = {name: array.astype(dtype) for name, array in constants.items()}
    return make_model(nodes, {"x": normal(rng, 2, 16, 6, 6).astype(dtype)}, ["y"], constants, 17)


@pytest.mark.kernels
@pytest.mark.parametrize("tier", ["hopper", "portable"])
def test_mobile_layers_stay_narrow(gpu: Ferrule, rng: Random, tmp_path: Path, tier: str) -> None:
    model, feed = mobile_block(rng), {"x": normal(rng, 2, 16, 6, 6)}
    samples = save_samples(tmp_path / "s", normal(rng, 40, 16, 6, 6))
    engine = gpu.build(
        model, "--precision", "int8", "--samples", samples, "--tier", tier, "--export-quantised", "q.onnx"
    )
    report = gpu.report("inspect", engine)
    assert list(reasons(report)) == ["squeeze", "excite"]
    between = [text for kernel in report["kernels"][:-1] for text in kernel["outputs"] if ", 6, 6]" in text]
    fused = sum(kernel["tactic"] in ("hopper_prologue", "expanded_int8") for kernel in report["kernels"])
    assert len(between) == 6 - fused and all(text.startswith("int8") for text in between)
    products = [
        kernel["tactic"] for kernel in report["kernels"] if {"depthwise", "grouped", "y"} & set(kernel["nodes"])
    ]
    assert not [tactic for tactic in products if "generic" in tactic]
    ours, source = gpu.run(engine, feed)[0], onnxruntime_outputs(model, feed)[0]
    assert spread_error(ours, source) < 0.06
    assert spread_error(onnxruntime_outputs(onnx.load(tmp_path / "q.onnx"), feed)[0], ours) < 0.015


@pytest.mark.kernels
@pytest.mark.slow
def test_a_gate_multiplies_fp8(gpu: Ferrule, rng: Random, tmp_path: Path) -> None:
    model, feed = mobile_block(rng), {"x": normal(rng, 2, 16, 6, 6)}
    samples = save_samples(tmp_path / "s", normal(rng, 40, 16, 6, 6))
    flags = ["--precision", "fp8", "--max-error", "1", "--level", "1", "--export-quantised", "q.onnx"]
    engine = gpu.build(model, "--samples", samples, *flags)
    kernels = gpu.report("inspect", engine)["kernels"]
    between = [text for kernel in kernels[:-1] for text in kernel["outputs"] if ", 6, 6]" in text]
    assert between and all(text.startswith("float8") for text in between)
    ours = gpu.run(engine, feed)[0]
    assert spread_error(ours, onnxruntime_outputs(model, feed)[0]) < 0.15
    assert spread_error(gpu.on("cpu").run(onnx.load(tmp_path / "q.onnx"), feed)[0], ours) < 0.05


@pytest.mark.kernels
@pytest.mark.parametrize(
    ("precision", "groups", "depth", "columns", "limit"),
    [("int8", 3, 16, 35, 0.03), ("int8", 48, 1, 1, 0.03), ("fp8", 2, 5, 3, 0.08)],
)
def test_transposed_groups_in_8_bits(
    gpu: Ferrule, rng: Random, tmp_path: Path, precision: str, groups: int, depth: int, columns: int, limit: float
) -> None:
    """The columns differ a thousandfold, so each of each group needs its own scale."""
    feed = {"x": normal(rng, 2, groups * depth, 3, 5)}
    gains = np.float32(10) ** rng.uniform(-3, 0, (groups, 1, columns, 1, 1)).astype(np.float32)
    weights = (normal(rng, groups, depth, columns, 4, 3) * gains).reshape(-1, columns, 4, 3)
    layer = node("ConvTranspose", ["x", "w", "b"], ["y"], group=groups, strides=[2, 2], pads=[1, 0, 1, 1])
    model = make_model([layer], feed, ["y"], {"w": weights, "b": gains.ravel()}, 17)
    samples = save_samples(tmp_path / "s", normal(rng, 200, groups * depth, 3, 5))
    engine = gpu.build(model, "--precision", precision, "--samples", samples, "--export-quantised", "q.onnx")
    assert narrow_kernels(gpu.report("inspect", engine))[-1]["tactic"] == "mma_gemm"
    ours, evened = gpu.run(engine, feed)[0], 1 / gains.reshape(-1, 1, 1)
    assert spread_error(ours * evened, onnxruntime_outputs(model, feed)[0] * evened) < limit
    exported = onnx.load(tmp_path / "q.onnx")
    assert spread_error(onnxruntime_outputs(exported, feed)[0] * evened, ours * evened) < 0.005
    assert not reasons(gpu.on("cpu").report("inspect", exported))


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_best_stores_a_gated_tensor_with_zero_points(cpu: Ferrule, rng: Random, tmp_path: Path, dtype: Any) -> None:
    model, feed = mobile_block(rng, dtype), {"x": normal(rng, 2, 16, 6, 6).astype(dtype)}
    samples = save_samples(tmp_path / "s", normal(rng, 40, 16, 6, 6).astype(dtype))
    engine = cpu.build(model, "--precision", "best", "--samples", samples, "--export-quantised", "q.onnx")
    assert "kept in 8 bits" in reasons(cpu.report("inspect", engine))["project"]
    exported = onnx.load(tmp_path / "q.onnx")
    zeros = next(t for t in exported.graph.initializer if t.name == "depthwise_silu_zero_point")
    assert 0 < onnx.numpy_helper.to_array(zeros).min() < onnx.numpy_helper.to_array(zeros).max() < 128
    ours = cpu.run(engine, feed)[0]
    assert spread_error(ours, onnxruntime_outputs(model, feed)[0]) < 0.05
    assert spread_error(onnxruntime_outputs(exported, feed)[0], ours) < 0.015


@pytest.mark.kernels
def test_three_dimensions_in_8_bits(gpu: Ferrule, rng: Random, tmp_path: Path) -> None:
    feed = {"x": normal(rng, 1, 16, 4, 4, 4)}
    model = make_model(
        [node("Conv", ["x", "w"], ["y"], pads=[1] * 6)], feed, ["y"], {"w": normal(rng, 16, 16, 3, 3, 3)}
    )
    engine = gpu.build(
        model, "--precision", "int8", "--samples", save_samples(tmp_path / "s", normal(rng, 20, 16, 4, 4, 4))
    )
    assert narrow_kernels(gpu.report("inspect", engine))[-1]["tactic"].endswith("gemm")
    assert spread_error(gpu.run(engine, feed)[0], onnxruntime_outputs(model, feed)[0]) < 0.03
