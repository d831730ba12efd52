"""RMSNorms whose work the matmuls round them do."""

from typing import Any

import numpy as np
import onnx
import pytest
from harness import Array, Ferrule, make_model, onnxruntime_outputs
from kernel_checks import check_engine, conv, normal, tactics_of

pytestmark = pytest.mark.kernels

Rng = np.random.Generator

RIVALS = "hopper_row_norm,hopper_chain,mma_chain"
FLAGS = ["--level", "0", "--guard", "off", "--disable-tactics"]
HIDDEN = 192


def unit(x: str) -> str:
    """Nodes that make `x`_unit."""
    return f"""{x}_squares = Mul({x}, {x})  {x}_mean = ReduceMean({x}_squares, last)
               {x}_padded = Add({x}_mean, epsilon)  {x}_root = Sqrt({x}_padded)  {x}_unit = Div({x}, {x}_root)"""


# Each makes n of the stream s.
NORMS = {
    "rms": f"{unit('s')}  n = Mul(s_unit, gamma)",
    "rounded": f"{unit('s')}  half = Cast<to = 10>(s_unit)  n = Cast<to = 1>(half)",
    "centred": "n = LayerNormalization(s, gamma)",
}
UP = "u = MatMul(n, up)  v = Add(u, up_bias)"
# Each makes y of n.
READERS = {
    "linear": "u = MatMul(n, up)  y = Add(u, up_bias)",
    "gated": f"{UP}  g = MatMul(n, gate)  open = Sigmoid(g)  y = Mul(v, open)",
    "mlp": f"{UP}  h = Tanh(v)  d = MatMul(h, down)  t = Add(d, s)  {unit('t')}  y = MatMul(t_unit, gate)",
    "normed_again": f"{UP}  {unit('v')}  y = MatMul(v_unit, down)",
    "attention": f"""{UP}  r = Reshape(v, by_head)  h = Transpose<perm = [0, 2, 1, 3]>(r)
        queries, keys, values = Split<axis = 1, num_outputs = 3>(h)  kt = Transpose<perm = [0, 1, 3, 2]>(keys)
        dots = MatMul(queries, kt)  scores = Mul(dots, scale)  weights = Softmax(scores)
        y = MatMul(weights, values)""",
    # Near misses.
    "pooled": "u = MatMul(n, up)  peak = ReduceMax(n, last)  y = Add(u, peak)",
    "residual": f"{UP}  h = Tanh(v)  d = MatMul(h, down)  y = Add(d, n)",
    "reversed": "o = Slice(n, last, before, tokens, last)  y = MatMul(o, up)",
}


def block(
    rng: Rng, x: Array, width: int, norm: str, reader: str, shapes: Any = None, **given: Array
) -> onnx.ModelProto:
    channels = x.shape[-1]
    constants = {"first": normal(rng, channels, width, scale=channels**-0.5), "up_bias": normal(rng, HIDDEN, scale=0.3)}
    constants |= {name: normal(rng, width, HIDDEN, scale=width**-0.5) for name in ("up", "gate")}
    constants |= {"down": normal(rng, HIDDEN, width, scale=HIDDEN**-0.5)}
    constants |= {"gamma": 1 + normal(rng, width, scale=0.2), "shift": normal(rng, width)}
    constants |= {"epsilon": np.array(1e-6, np.float32), "scale": np.array(0.125, np.float32)}
    integers = {"last": [-1], "before": [-1000], "tokens": [1], "by_head": [0, 0, 3, 64]}
    constants |= {name: np.array(value) for name, value in integers.items()} | given
    body = f"f = MatMul(x, first)  s = Add(f, shift)  {NORMS[norm]}  {READERS[reader]}"
    nodes = list(onnx.parser.parse_graph(f"g () => () {{ {body} }}").node)
    return make_model(nodes, {"x": x}, ["y"], constants, opset=18, shapes=shapes)


def assert_folds(report: Any, count: int) -> None:
    configurations = [kernel.get("configuration", "") for kernel in report["kernels"]]
    for role in "sums squares", "normalises its input":
        assert report["arch"] != "sm_90" or sum(role in text for text in configurations) == count, configurations


def batch_for(gpu: Ferrule) -> int:
    """On the stand-in, a thread block then takes several tiles."""
    gpu.environment["STANDIN_PROCESSORS"] = "2"
    return 100 if gpu.device == "cuda" else 3


@pytest.mark.parametrize(
    ("norm", "reader", "width", "precision", "folds"),
    [
        ("rounded", "gated", 288, "fp16", 1),
        pytest.param("rms", "mlp", 352, "fp16", 2, marks=pytest.mark.slow),
        pytest.param("rms", "normed_again", 96, "bf16", 2, marks=pytest.mark.slow),
        pytest.param("rms", "attention", 128, "fp16", 1, marks=pytest.mark.slow),
    ],
)
def test_the_matmuls_do_the_work_of_a_norm(
    gpu: Ferrule, rng: Rng, norm: str, reader: str, width: int, precision: str, folds: int
) -> None:
    x = normal(rng, batch_for(gpu), 77, 24)
    spoilt = x.copy()
    spoilt[1, 5, 0] = np.nan
    report = check_engine(gpu, block(rng, x, width, norm, reader), [{"x": x}, {"x": spoilt}], precision, *FLAGS, RIVALS)
    assert_folds(report, folds)
    assert "generic_reduce" not in tactics_of(report) or report["arch"] != "sm_90"


@pytest.mark.slow
def test_blocks_that_split_k_each_do_their_share(gpu: Ferrule, rng: Rng) -> None:
    gpu.environment["STANDIN_PROCESSORS"] = "132"
    x = normal(rng, 1, 70, 1024)
    report = check_engine(gpu, block(rng, x, 1024, "rms", "normed_again"), [{"x": x}], "fp16", *FLAGS, RIVALS)
    assert_folds(report, 2)
    assert sum("K split" in kernel["configuration"] for kernel in report["kernels"]) >= 2 or report["arch"] != "sm_90"


@pytest.mark.slow
def test_a_convolution_sums_the_squares_of_its_pixels(gpu: Ferrule, rng: Rng) -> None:
    """With strips, its tiles have gaps between their lines."""
    x = normal(rng, batch_for(gpu), 64, 11, 19)
    constants = {"up": normal(rng, 64, 72), "last": np.array([-1]), "epsilon": np.array(1e-6, np.float32)}
    body = f"s = Transpose<perm = [0, 2, 3, 1]>(c)  {unit('s')}  y = MatMul(s_unit, up)"
    nodes = [conv(rng, constants, "x", "c", 64, 64, (3, 3), pads=[1] * 4)]
    nodes += onnx.parser.parse_graph(f"g () => () {{ {body} }}").node
    model = make_model(nodes, {"x": x}, ["y"], constants, opset=18)
    assert_folds(check_engine(gpu, model, [{"x": x}], "fp16", *FLAGS, RIVALS), 1)


@pytest.mark.slow
def test_one_engine_serves_a_range_of_rows(gpu: Ferrule, rng: Rng) -> None:
    batch = batch_for(gpu)
    feeds = [{"x": normal(rng, *shape, 24)} for shape in ((batch, 77), (1, 1), (2, 130))]
    model = block(rng, feeds[0]["x"], 96, "rms", "linear", {"x": ["n", "s", 24]})
    points = {"min": (1, 1), "opt": (batch, 77), "max": (batch, 130)}
    flags = [f"--{point}-shape=x={n}x{s}x24" for point, (n, s) in points.items()]
    assert_folds(check_engine(gpu, model, feeds, "fp16", *flags, *FLAGS, RIVALS), 1)


@pytest.mark.slow
def test_awkward_rows_are_as_accurate_as_with_a_kernel_for_the_norm(gpu: Ferrule, rng: Rng) -> None:
    """The rows are half floats already, and the first matmul only moves them, so it adds no error."""
    width = 160
    noise = normal(rng, 10 * batch_for(gpu), width)
    outliers = noise.copy()
    outliers[:, [0, width // 3]] = [3e4, -2e3]
    kinds = {"large mean": noise + 500, "outliers": outliers, "tiny": noise * 1e-4, "zeros": noise * 0}
    kinds |= {"near the limit": np.clip(noise * 3e4, -6.5e4, 6.5e4), "mean near the limit": noise * 200 - 6.3e4}
    x = np.stack(list(kinds.values())).astype(np.float16).astype(np.float32)
    moving = np.roll(np.eye(width, dtype=np.float32), 1, axis=0)
    model = block(rng, x, width, "rms", "linear", first=moving, shift=np.zeros(width, np.float32))
    (expected,) = onnxruntime_outputs(model, {"x": x})
    errors = []
    for disabled, folds in (RIVALS, 1), (f"{RIVALS},hopper_folded_norm", 0):
        engine = gpu.build(model, "--precision", "fp16", *FLAGS, disabled)
        assert_folds(gpu.report("inspect", engine), folds)
        errors.append(np.linalg.norm(gpu.run(engine, {"x": x})[0] - expected, axis=(1, 2)))
    for kind, folded, separate, whole in zip(kinds, *errors, np.linalg.norm(expected, axis=(1, 2)), strict=True):
        assert folded <= 1.1 * separate + 1e-6 * whole, kind


@pytest.mark.slow
def test_an_overflow_before_the_norm_is_still_noticed(gpu: Ferrule, rng: Rng) -> None:
    x = normal(rng, batch_for(gpu), 77, 24)
    engine = gpu.build(block(rng, x, 96, "rms", "linear"), "--precision", "fp16", *FLAGS, RIVALS)
    assert_folds(gpu.report("inspect", engine), 1)
    x[1, 5] = 6e4
    assert "tensor 's' overflows FP16" in gpu("run", engine, *gpu.input_flags({"x": x}), status=1).stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("norm", "reader", "width"),
    [
        ("rms", "pooled", 96),
        ("rms", "residual", 96),
        ("rms", "reversed", 96),
        ("rms", "linear", 104),
        ("centred", "linear", 96),
    ],
)
def test_near_misses_keep_the_norm(gpu: Ferrule, rng: Rng, norm: str, reader: str, width: int) -> None:
    x = normal(rng, batch_for(gpu), 20, 24)
    assert_folds(check_engine(gpu, block(rng, x, width, norm, reader), [{"x": x}], "fp16", *FLAGS, RIVALS), 0)
