"""Products whose sizes have no useful bound stay on fast kernels."""

import re

import numpy as np
import onnx.parser
import pytest
from harness import Ferrule, make_model, onnxruntime_outputs
from kernel_checks import check_engine, normal
from onnx import helper

node = helper.make_node


@pytest.mark.kernels
@pytest.mark.parametrize("tier", ["hopper", "portable"])
def test_a_length_that_data_decides(gpu: Ferrule, rng: np.random.Generator, tier: str) -> None:
    def weights(*shape):
        return (rng.standard_normal(shape) / np.sqrt(np.prod(shape[1:]))).astype("f")

    nodes = [
        node("Concat", ["lead", "n"], ["shape"], axis=0),
        node("Expand", ["x", "shape"], ["long"]),
        node("Conv", ["long", "w1"], ["a"], strides=[2]),
        node("ConvTranspose", ["a", "w2"], ["b"], strides=[4], pads=[2, 2]),
        node("Conv", ["b", "w3"], ["c"], pads=[1, 1], group=32),
        node("Conv", ["c", "w4"], ["d"], pads=[2, 2]),
        node("Transpose", ["d"], ["rows"], perm=[0, 2, 1]),
        node("MatMul", ["d", "rows"], ["y"]),
    ]
    constants = {"lead": np.array([1, 32]), "w1": weights(32, 32, 3), "w2": weights(32, 32, 8)}
    constants |= {"w3": weights(32, 1, 3), "w4": weights(32, 32, 5)}
    feed = {"x": weights(1, 32, 1) * 4, "n": np.array([9])}
    model = make_model(nodes, feed, ["y"], constants)
    engine = gpu.build(model, "--precision", "fp16", "--tier", tier, "--guard", "off")
    tactics = {kernel["tactic"] for kernel in gpu.report("inspect", engine)["kernels"]}
    assert not tactics & {"generic_conv", "generic_matmul"} and ("hopper_gemm" in tactics) == (tier == "hopper")
    for n in 3, 70:
        feed["n"] = np.array([n])
        wanted = onnxruntime_outputs(model, feed)[0]
        np.testing.assert_allclose(gpu.run(engine, feed)[0], wanted, atol=5e-3 * np.abs(wanted).max())


@pytest.mark.kernels
@pytest.mark.slow
def test_scratch_memory_grows_with_a_size_that_data_decides(gpu: Ferrule, rng: np.random.Generator) -> None:
    """Several kernels share an instance norm's long rows, and pass partial moments to one another."""
    constants = {"w": normal(rng, 32, 32, 1, 3) / 10, "scale": normal(rng, 32), "shift": normal(rng, 32)}
    nodes = [
        node("Concat", ["n", "one"], ["shape"], axis=0),
        node("Expand", ["x", "shape"], ["long"]),
        node("Conv", ["long", "w"], ["a"], pads=[0, 1, 0, 1]),
        node("InstanceNormalization", ["a", "scale", "shift"], ["b"]),
        node("Conv", ["b", "w"], ["y"]),
    ]
    gpu.environment |= {"STANDIN_ARCH": "86", "STANDIN_PROCESSORS": "64"}  # many blocks, and no clusters
    feeds = [{"x": normal(rng, 1, 32, 1, 4000), "n": np.array([n])} for n in (1, 2)]
    model = make_model(nodes, feeds[0], ["y"], constants | {"one": np.array([1])})
    report = check_engine(gpu, model, feeds, "fp16", "--guard", "off")
    assert gpu.device == "cuda" or any(kernel["configuration"].startswith("moments") for kernel in report["kernels"])


@pytest.mark.kernels
def test_a_late_layer_is_tuned_at_the_size_that_the_guard_saw(gpu: Ferrule, rng: np.random.Generator, tmp_path) -> None:
    nodes = [
        node("Concat", ["n", "width"], ["shape"], axis=0),
        node("Expand", ["x", "shape"], ["rows"]),
        node("MatMul", ["rows", "w"], ["y"]),
    ]
    constants = {"width": np.array([64]), "w": rng.standard_normal((64, 64)).astype("f")}
    feed = {"x": rng.standard_normal((1, 64)).astype("f"), "n": np.array([150])}
    model = make_model(nodes, feed, ["y"], constants)
    np.savez(tmp_path / "sample.npz", **feed)

    def product(engine):
        return next(k for k in gpu.report("inspect", engine)["kernels"] if k["tactic"].endswith("gemm"))

    flags = ["--precision", "fp16", "--level", "1"]
    engine = gpu.build(model, *flags, "--samples", tmp_path / "sample.npz")
    tuned = product(engine)
    assert tuned["tuned_us"]
    gpu("refit", engine, "--model", gpu.save(model), "--guard", "off", "-o", tmp_path / "again.engine")
    assert product(tmp_path / "again.engine") == tuned


@pytest.mark.kernels
def test_a_product_on_a_generic_kernel_is_explained(gpu: Ferrule, rng: np.random.Generator, tmp_path) -> None:
    nodes = [
        node("MatMul", ["a", "a"], ["y"], name="tiny"),
        node("MatMul", ["y", "a"], ["z"]),
        node("Conv", ["x", "filters"], ["c"], name="correlate"),
    ]
    feed = {"a": np.ones((9, 2, 2), "f"), "x": np.ones((1, 4, 9), "f"), "filters": np.ones((4, 4, 3), "f")}
    path = tmp_path / "model.onnx"
    path.write_bytes(make_model(nodes, feed, ["z", "c"]).SerializeToString())
    said = gpu("build", path, "-o", tmp_path / "model.engine", "--guard", "off").stderr
    assert "matmul in node 'tiny' and 1 more run on a slow generic kernel, because the matrices are too small" in said
    assert "convolution in node 'correlate' runs on a slow generic kernel, because the filters are computed" in said


@pytest.mark.kernels
def test_odd_groups_and_wide_types_have_tactics(gpu: Ferrule, rng: np.random.Generator) -> None:
    nodes = [
        node("ConvTranspose", ["x", "up"], ["doubled"], group=74, strides=[2], pads=[1, 1], output_padding=[1]),
        node("Conv", ["x", "pairs"], ["mixed"], group=37, pads=[1, 1]),
        node("Transpose", ["a"], ["turned"], perm=[0, 1, 3, 2]),
        node("MatMul", ["a", "turned"], ["squares"]),
        node("MatMul", ["a", "b"], ["narrow"]),
        node("MatMul", ["n", "n"], ["wrapped"]),
    ]
    constants = {"up": rng.standard_normal((74, 1, 3), "f"), "pairs": rng.standard_normal((37 * 20, 2, 3), "f")}
    constants["b"] = rng.standard_normal((3, 20, 11))
    feed = {"x": rng.standard_normal((2, 74, 9), "f"), "a": rng.standard_normal((2, 3, 70, 20))}
    feed["n"] = rng.integers(-(2**20), 2**20, (17, 17), np.int32)
    model = make_model(nodes, feed, ["doubled", "mixed", "squares", "narrow", "wrapped"], constants)
    engine = gpu.build(model, "--guard", "off")
    assert not {k["tactic"] for k in gpu.report("inspect", engine)["kernels"]} & {"generic_conv", "generic_matmul"}
    for got, wanted in zip(gpu.run(engine, feed), onnxruntime_outputs(model, feed), strict=True):
        np.testing.assert_allclose(got, wanted, rtol=0, atol={"float32": 1e-5, "float64": 1e-12}.get(got.dtype.name, 0))


@pytest.mark.kernels
def test_a_voice_predicts_its_durations_exactly(gpu: Ferrule, rng: np.random.Generator) -> None:
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["" : 18]>
    voice (float[n, 32] text, float[1] speed, int64[1] length) => (float[?, 32] sound)
        <int64 zero = {0}, int64 one = {1}, int64[1] first = {0}, int64[1] last = {1}> {
      hidden = MatMul(text, encoder)  bent = Tanh(hidden)  [predict] times = MatMul(bent, predictor)
      slow = Sigmoid(times)  each = ReduceSum<keepdims = 0>(slow, last)  scaled = Div(each, speed)  whole = Ceil(scaled)
      shape = Shape(text)  n = Gather(shape, zero)  places = Range(zero, n, one)  valid = Less(places, length)
      mask = Cast<to = 1>(valid)  kept = Mul(whole, mask)  total = ReduceSum<keepdims = 0>(kept)
      count = Cast<to = 7>(total)  frames = Range(zero, count, one)  which = Mod(frames, n)
      rows = Gather(bent, which)  [decode] sound = MatMul(rows, decoder)
    }""")
    for name in "encoder", "predictor", "decoder":
        model.graph.initializer.append(onnx.numpy_helper.from_array(rng.standard_normal((32, 32), "f") / 4, name))
    engine = gpu.build(model, "--precision", "fp16", "--shape", "text=40x32")
    products = {k["nodes"][0]: k["tactic"] for k in gpu.report("inspect", engine)["kernels"] if "gemm" in k["tactic"]}
    assert products["predict"] == "simt_gemm" and products["decode"] == "hopper_gemm"
    # Seeds give a speed near 1 and a length near the text's, so about 16 frames for each of 20 to 40 sounds.
    assert 250 < int(re.findall(rb'"late_sizes":\[(\d+)', engine.read_bytes())[0]) < 1100


def test_arithmetic_on_a_count_reads_nothing_more(ferrule: Ferrule, tmp_path) -> None:
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["" : 18]>
    places (float[m, n] x) => (int64[?, 1] y) <int64 zero = {0}, int64 one = {1}, int64[2] column = {-1, 1}> {
      found = NonZero(x)  shape = Shape(found)  count = Gather(shape, one)  all = Range(zero, count, one)
      tall = Reshape(all, column)  target = Shape(tall)  y = Reshape(all, target)
    }""")
    ferrule.compare(model, {"x": np.eye(3, dtype="f")})
    ferrule.build(model, "--dump", tmp_path / "graphs")
    assert (tmp_path / "graphs" / "00-imported.txt").read_text().count("binds(") == 1
