"""The option weight_bits: rounding a model's matrices to 4 or 8 bits, within the accuracy budget."""

import ml_dtypes
import numpy as np
import pytest
from decoder_checks import decoder_model, step_feed
from harness import make_model, onnxruntime_outputs
from kernel_checks import normal
from onnx import TensorProto, helper
from onnx.helper import make_node as node
from seeded_decoders import Decoder

DEPTH, COLUMNS = 272, 250  # neither is a whole number of blocks


def rounded(weights, bits, block):
    """The values that docs/quantisation.md says that a [K, N] matrix is rounded to. Stored engines rely on them."""
    half = np.float32(2 ** (bits - 1))
    x = np.pad(weights.astype(np.float32), [(0, -len(weights) % block), (0, 0)]).reshape(-1, block, weights.shape[1])
    peaks = np.take_along_axis(x, np.abs(x).argmax(axis=1, keepdims=True), axis=1)
    shares, best = np.full_like(peaks, -1 / half), np.zeros_like(peaks)
    unit = x * (1 / peaks)
    for code in np.float32([-8, -7, -7.5, -8.5, -9] if bits == 4 else []):
        codes = np.rint(np.clip(unit * code, -8, 7))
        products = (unit * codes).cumsum(axis=1)[:, -1:]
        share = products / (codes * codes).sum(axis=1, keepdims=True)
        shares, best = np.where(share * products > best, share, shares), np.maximum(best, share * products)
    scales = (shares * peaks).astype(ml_dtypes.bfloat16).astype(np.float32)
    return (np.rint(np.clip(x * (1 / scales), -half, half - 1)) * scales).reshape(-1, weights.shape[1])[: len(weights)]


def error_between(actual, expected):
    return np.sqrt(np.mean(np.square(actual - expected))) / expected.std()


def product(weights, x):
    return make_model([node("MatMul", ["x", "w"], ["y"], name="only")], {"x": x}, ["y"], {"w": weights})


def sum_of_products(rng, gains, columns=COLUMNS):
    """Each product has an input of its own, and causes an error in proportion to its gain."""
    feed = {f"x{i}": normal(rng, 8, DEPTH) for i in range(len(gains))}
    weights = {f"w{i}": normal(rng, DEPTH, columns, scale=gain / 16) for i, gain in enumerate(gains)}
    nodes = [node("MatMul", [f"x{i}", f"w{i}"], [f"y{i}"], name=f"product{i}") for i in range(len(gains))]
    return make_model([*nodes, node("Sum", [n.output[0] for n in nodes], ["y"])], feed, ["y"], weights), feed


def samples(ferrule, feed):
    folder = ferrule.new_path()
    folder.mkdir()
    np.savez(folder / "sample.npz", **feed)
    return "--samples", folder


def account_of(ferrule, engine):
    return ferrule.report("inspect", engine)["weight_quantisation"]


def widths_of(ferrule, engine):
    return [layer["bits"] for layer in account_of(ferrule, engine)["layers"]]


@pytest.mark.parametrize(("bits", "block", "most"), [(4, 32, 0.085), (4, 128, 0.1), (8, 16, 0.005)])
def test_a_stored_engine_multiplies_by_the_documented_values(ferrule, rng, bits, block, most):
    weights, x = normal(rng, DEPTH, COLUMNS), np.eye(DEPTH, dtype=np.float32)
    engine = ferrule.build(product(weights, x), "--weight-bits", bits, "--weight-block", block, "--max-error", 1)
    (values,) = ferrule.run(engine, {"x": x})
    np.testing.assert_array_equal(values, rounded(weights, bits, block))
    assert error_between(values, weights) < most
    verdict = ferrule.report("inspect", engine)["verdict"]
    assert verdict["limits"]["relative_error"] == 1e-4 and "quantising itself makes an error" in verdict["summary"]


def test_weights_of_any_size_keep_their_precision(ferrule, rng):
    sizes = np.float32(10) ** rng.integers(-20, 20, COLUMNS).astype(np.float32)
    weights, x = normal(rng, DEPTH, COLUMNS), np.eye(DEPTH, dtype=np.float32)
    weights[:64, ::2] = 0
    (values,) = ferrule.run(product(weights * sizes, x), {"x": x}, "--weight-bits", 8)
    assert 0 < error_between(values / sizes, weights) < 0.006 and not values[:64, ::2].any()


def test_the_products_that_do_most_harm_get_more_bits(ferrule, rng):
    model, feed = sum_of_products(rng, [0.01, 1, 0.01, 0.1])
    (expected,) = onnxruntime_outputs(model, feed)
    for budget, widths in (0.1, [4, 4, 4, 4]), (0.02, [4, 8, 4, 4]), (0.002, [4, None, 4, 8]), (1e-7, [None] * 4):
        engine = ferrule.build(model, "--weight-bits", 4, "--max-error", budget, *samples(ferrule, feed))
        account, error = account_of(ferrule, engine), error_between(ferrule.run(engine, feed)[0], expected)
        assert widths_of(ferrule, engine) == widths and account["measured_on"] == "samples"
        assert account["error"] <= budget and account["error"] == pytest.approx(error, rel=0.01, abs=1e-6)
        assert [layer["over_budget"] for layer in account["layers"]] == [bits != 4 for bits in widths]
    assert "In floats    product1: over the accuracy budget" in ferrule("inspect", engine).stdout


@pytest.mark.slow
def test_one_harmful_product_is_found_among_too_many_to_measure_each(ferrule, rng):
    gains = [0.01] * 170
    gains[101] = 1
    model, feed = sum_of_products(rng, gains)
    engine = ferrule.build(model, "--weight-bits", 4, "--max-error", 0.02, *samples(ferrule, feed))
    assert widths_of(ferrule, engine) == [4] * 101 + [8] + [4] * 68


def test_a_pinned_or_infinite_matrix_stays_wide(ferrule, rng):
    model, feed = sum_of_products(rng, [1, 1, 1])
    model.graph.initializer[2].raw_data = np.float32(np.inf).tobytes() + model.graph.initializer[2].raw_data[4:]
    engine = ferrule.build(model, "--weight-bits", 8, "--pin", "product0=fp32", *samples(ferrule, feed))
    layers = account_of(ferrule, engine)["layers"]
    assert [(layer["bits"], layer["reason"]) for layer in layers] == [
        (None, "its precision is pinned"),
        (8, None),
        (None, "not all of its weights are finite"),
    ]


def test_branches_share_a_matrix_and_one_that_never_ran_stays_wide(ferrule, rng):
    def branch(name, *nodes):
        return helper.make_graph(nodes, name, [], [helper.make_tensor_value_info(name, TensorProto.FLOAT, None)])

    rare = branch(
        "rare", node("MatMul", ["x", "w"], ["a"], name="twin"), node("MatMul", ["a", "v"], ["rare"], name="own")
    )
    usual = branch("usual", node("MatMul", ["x", "w"], ["usual"], name="usual"))
    nodes = [
        node("Sin", ["x"], ["sine"]),
        node("ReduceMax", ["sine"], ["peak"], keepdims=0),
        node("Greater", ["peak", "two"], ["never"]),
        node("If", ["never"], ["y"], then_branch=rare, else_branch=usual),
    ]
    feed = {"x": normal(rng, 4, DEPTH)}
    constants = {"w": normal(rng, DEPTH, DEPTH), "v": normal(rng, DEPTH, DEPTH), "two": np.float32(2)}
    engine = ferrule.build(make_model(nodes, feed, ["y"], constants), "--weight-bits", 4)
    account = account_of(ferrule, engine)
    assert {layer["node"]: layer["bits"] for layer in account["layers"]} == {"usual": 4, "twin": 4, "own": None}
    assert account["share_in_4_bits"] == 0.5 and account["measured_on"] == "seeded data"
    np.testing.assert_allclose(ferrule.run(engine, feed)[0], feed["x"] @ rounded(constants["w"], 4, 32), atol=1e-4)


def test_a_mixtures_experts_are_rounded(ferrule, rng):
    feed = {"x": normal(rng, 6, 96), "router": normal(rng, 6, 4)}
    weights = {"up": normal(rng, 4, 200, 96, scale=0.1), "down": normal(rng, 4, 96, 200, scale=0.1)}
    mixture = node("MoE", ["x", "router", "up", "", "down"], ["y"], domain="com.microsoft", k=2, activation_type="relu")
    expected = {name: np.stack([rounded(expert.T, 8, 32).T for expert in w]) for name, w in weights.items()}
    (actual,) = ferrule.run(make_model([mixture], feed, ["y"], weights), feed, "--weight-bits", 8)
    np.testing.assert_allclose(actual, ferrule.run(make_model([mixture], feed, ["y"], expected), feed)[0], atol=1e-5)


def test_a_refit_rounds_the_new_weights_and_meets_the_budget_again(ferrule, rng):
    model, feed = sum_of_products(rng, [0.01, 1, 0.01])
    old, new = ferrule.build(model, "--weight-bits", 4, "--max-error", 0.02, "--portable"), ferrule.new_path(".engine")
    assert widths_of(ferrule, old) == [4, 8, 4]
    weights = normal(rng, DEPTH, COLUMNS, scale=1 / 16)
    np.save(ferrule.folder / "w2.npy", weights)
    ferrule("refit", old, "-o", new, "--strict", "--weights", "w2=w2.npy")
    assert widths_of(ferrule, new) == [4, 8, 8] and account_of(ferrule, new)["error"] < 0.02
    feed = {name: x * (name == "x2") for name, x in feed.items()}
    np.testing.assert_allclose(ferrule.run(new, feed)[0], feed["x2"] @ rounded(weights, 8, 32), atol=1e-4)
    assert ferrule.report("verify", new)["status"] == "passed"
    other = ferrule.save(sum_of_products(rng, [1, 1, 1], columns=8)[0])
    assert "weights of node 'product0'" in ferrule("verify", new, "--model", other, status=1).stderr


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--weight-bits", 3], "'3' is not 4 or 8"),
        (["--weight-bits", 4, "--weight-block", 48], "'48' is not 16, 32, 64 or 128"),
        (["--weight-block", 64], "weight_bits is not"),
        (["--weight-bits", 4, "--precision", "int8"], "must be fp32, tf32, fp16 or bf16, not int8"),
        (["--weight-bits", 4, "--input-range", "x=0:0"], "the error cannot be measured"),
    ],
)
def test_what_cannot_be_done_is_refused(ferrule, rng, flags, message):
    path = ferrule.save(product(normal(rng, DEPTH, COLUMNS), normal(rng, 2, DEPTH)))
    done = ferrule("build", path, "-o", ferrule.new_path(), *ferrule.build_flags, *flags, status=None)
    assert done.returncode and message in done.stderr


def test_a_model_without_large_matrices_is_built_as_it_is(ferrule, rng):
    path = ferrule.save(product(normal(rng, 8, 8), normal(rng, 2, 8)))
    done = ferrule("inspect", path, "--json", *ferrule.build_flags, "--weight-bits", 4)
    assert "weight_bits changes nothing" in done.stderr and '"weight_quantisation": null' in done.stdout


@pytest.mark.kernels
@pytest.mark.slow
@pytest.mark.parametrize("bits", [4, 8])
def test_the_kernels_and_the_gpus_reference_expand_the_blocks(gpu, rng, bits):
    """The second matrix is there because the host computes the first node of each kind too."""
    weights = {"w": normal(rng, 256, 320, scale=1 / 16), "v": normal(rng, DEPTH, 320, scale=1 / 16)}
    nodes = [node("MatMul", ["x", "w"], ["a"]), node("Gemm", ["a", "v"], ["y"], transB=1)]
    halves = {name: w.astype(np.float16) for name, w in weights.items()}
    model = make_model(nodes, {"x": np.zeros((1, 256), np.float16)}, ["y"], halves, shapes={"x": ["rows", 256]})
    gpu.environment["FERRULE_REFERENCE"] = "gpu"
    shapes = "--opt-shape", "x=1x256", "--max-shape", "x=40x256"
    engine, flags = gpu.new_path(".engine"), ("--precision", "fp16", "--weight-bits", bits, "--max-error", 1)
    log = gpu("build", gpu.save(model), "-o", engine, "--portable", *gpu.build_flags, *flags, *shapes).stderr
    assert "runs on the CPU instead" not in log
    report = gpu.report("inspect", engine)
    assert {kernel["tactic"] for kernel in report["kernels"] if f"from {bits} bits" in kernel["configuration"]}
    assert report["weight_bytes"] < 1.15 * (bits + 0.5) / 16 * sum(w.nbytes for w in halves.values())
    for subject, rows in (gpu, 1), (gpu, 40), (gpu.on("cpu"), 3):
        x = normal(rng, rows, 256).astype(np.float16)
        expected = x @ rounded(halves["w"], bits, 32) @ rounded(halves["v"].T, bits, 32)
        assert error_between(subject.run(engine, {"x": x})[0], expected) < 1.5e-3


@pytest.mark.slow
def test_a_decoder_is_judged_by_its_logits_and_keeps_its_fused_kernels(gpu, rng, tmp_path):
    decoder = Decoder(layers=1, width=272, hidden=256, heads=17, key_heads=17, vocabulary=264, dtype=np.float16)
    model, feed = decoder_model(decoder, tmp_path), step_feed(rng, decoder, 1, 8, 0)
    flags = "--state", "auto", "--max-shape", "input_ids=1x8", "--weight-bits", 4, "--max-error", 1, *samples(gpu, feed)
    report = gpu.report("inspect", gpu.save(model), "--arch", "sm_90", "--precision", "fp16", "--level", 0, *flags)
    products = [k["configuration"] for k in report["kernels"] if "up to 16 rows" in k["configuration"]]
    assert len(products) == 5 and all("from 4 bits" in text for text in products)
    cpu = gpu.on("cpu")
    logits = cpu.run(model, feed, "--weight-bits", 4, "--max-error", 1)[0].astype(np.float32)
    error = error_between(logits, onnxruntime_outputs(model, feed)[0].astype(np.float32))
    assert report["weight_quantisation"]["error"] == pytest.approx(error, rel=0.02)
