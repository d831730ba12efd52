"""The passes, on transformer layers as exporters spell them."""

from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import pytest
from harness import Array, Ferrule
from kernel_checks import check_engine, normal
from onnx import helper, numpy_helper

WIDTH = 64

LAYER = """
<ir_version: 9, opset_import: ["": 17]>
layer (float[batch, length, 64] x, int64[batch, length] mask) => (float[batch, length, 64] y)
<int64[4] split = {0, 0, 2, 32}, int64[3] joined = {0, 0, 64}, int64[2] middle = {1, 2}, float root = {0.42044821},
 float zero = {0}, float one = {1}, float half = {0.5}, float sqrt2 = {1.4142135}, float mild = {-10000}>
{
    q0 = MatMul(x, wq)  q1 = Add(bq, q0)  q2 = Reshape(q1, split)  q = Transpose<perm = [0, 2, 1, 3]>(q2)
    k0 = MatMul(x, wk)  k1 = Add(bk, k0)  k2 = Reshape(k1, split)  k = Transpose<perm = [0, 2, 3, 1]>(k2)
    v0 = MatMul(x, wv)  v1 = Add(bv, v0)  v2 = Reshape(v1, split)  v = Transpose<perm = [0, 2, 1, 3]>(v2)
    flags = Cast<to = 9>(mask)  keep = Unsqueeze(flags, middle)
    ATTENTION
    heads = MatMul(p, v)  rows = Transpose<perm = [0, 2, 1, 3]>(heads)  mixed = Reshape(rows, joined)
    o0 = MatMul(mixed, wo)  o1 = Add(bo, o0)  o2 = Add(o1, x)  normal = LayerNormalization(o2, bq, bk)
    u0 = MatMul(normal, wu)  u = Add(bu, u0)
    g0 = Div(u, sqrt2)  g1 = Erf(g0)  g2 = Add(g1, one)  g3 = Mul(u, g2)  y = Mul(g3, half)
}
"""

SPELLINGS = {
    "sdpa": """qs = Mul(q, root)  ks = Mul(k, root)  s = MatMul(qs, ks)  m = Where(keep, zero, hidden)
               t = Add(s, m)  w = Softmax(t)  lost = IsNaN(w)  p = Where(lost, zero, w)""",
    "eager": """s0 = MatMul(q, k)  s = Mul(s0, root)  kept = Cast<to = 1>(keep)  gone = Sub(one, kept)
                m = Mul(gone, lowest)  t = Add(s, m)  p = Softmax(t)""",
    "filled": "s0 = MatMul(q, k)  s = Div(s0, sqrt2)  t = Where(keep, s, lowest)  p = Softmax(t)",
    "mildly_filled": "s0 = MatMul(q, k)  s = Div(s0, sqrt2)  t = Where(keep, s, mild)  p = Softmax(t)",
}


def layer(spelling: str, rng: np.random.Generator) -> onnx.ModelProto:
    model = onnx.parser.parse_model(LAYER.replace("ATTENTION", SPELLINGS[spelling]))
    constants: dict[str, Array] = {"hidden": np.array(-np.inf), "lowest": np.array(np.finfo(np.float32).min)}
    for part in "qkvou":
        constants |= {f"w{part}": rng.normal(size=(WIDTH, WIDTH)) / 8, f"b{part}": rng.normal(size=WIDTH)}
    for name, value in constants.items():
        model.graph.initializer.append(numpy_helper.from_array(value.astype(np.float32), name))
    for node in model.graph.node:
        node.name = node.output[0]
    return model


def feed(rng: np.random.Generator, batch: int, length: int) -> dict[str, Array]:
    """The first sentence is all padding."""
    mask = np.arange(length) < np.linspace(0, length, batch)[:, None]
    return {"x": rng.normal(size=(batch, length, WIDTH)).astype(np.float32), "mask": mask.astype(np.int64)}


def last_graph(folder: Path) -> str:
    return max(folder.iterdir()).read_text()


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_attention_is_fused_in_each_spelling(
    ferrule: Ferrule, rng: np.random.Generator, tmp_path: Path, spelling: str
) -> None:
    flags = ["--dump", str(tmp_path / "graphs")]
    ferrule.compare(layer(spelling, rng), feed(rng, 3, 9), feed(rng, 2, 21), flags=flags)
    graph = last_graph(tmp_path / "graphs")
    assert "= attention" in graph
    assert "map.gelu" in graph


@pytest.mark.parametrize(("token", "others_read"), [(0, False), (-1, False), (2, True)])
def test_only_the_rows_that_are_read_are_computed(
    ferrule: Ferrule, rng: np.random.Generator, tmp_path: Path, token: int, others_read: bool
) -> None:
    model = layer("sdpa", rng)
    model.graph.initializer.append(numpy_helper.from_array(np.array(token), "token"))
    model.graph.node.append(helper.make_node("Gather", ["y", "token"], ["picked"], axis=1))
    model.graph.output[0].CopyFrom(helper.make_tensor_value_info("picked", onnx.TensorProto.FLOAT, None))
    if others_read:
        model.graph.output.append(helper.make_tensor_value_info("normal", onnx.TensorProto.FLOAT, None))
    shapes = [
        "--min-shape",
        "x=1x3x64",
        "--min-shape",
        "mask=1x3",
        "--max-shape",
        "x=3x21x64",
        "--max-shape",
        "mask=3x21",
    ]
    ferrule.compare(model, feed(rng, 3, 9), feed(rng, 2, 21), flags=["--dump", str(tmp_path / "graphs"), *shapes])
    products = [line for line in last_graph(tmp_path / "graphs").splitlines() if "= matmul" in line]
    whole = {name for line in products if "length" in line for name in line.split("# ")[1].split(", ")}
    assert whole == ({"q0", "k0", "v0", "o0"} if others_read else {"k0", "v0"})


PARALLEL_BLOCK = """
<ir_version: 9, opset_import: ["": 17]>
block (float[BATCH, 1400, 64] x) => (float[BATCH, ?, 64] y)
<int64[4] split = {0, 0, 2, 32}, int64[3] joined = {0, 0, 64}, int64[1] first = {FIRST}, int64[1] end = {1400},
 int64[1] tokens = {1}>
{
    q0 = MatMul(x, wq)  q1 = Reshape(q0, split)  q = Transpose<perm = [0, 2, 1, 3]>(q1)
    k0 = MatMul(x, wk)  k1 = Reshape(k0, split)  k = Transpose<perm = [0, 2, 3, 1]>(k1)
    v0 = MatMul(x, wv)  v1 = Reshape(v0, split)  v = Transpose<perm = [0, 2, 1, 3]>(v1)
    s = MatMul(q, k)  p = Softmax(s)  heads = MatMul(p, v)
    rows = Transpose<perm = [0, 2, 1, 3]>(heads)  mixed = Reshape(rows, joined)
    u0 = MatMul(x, wu)  u = Relu(u0)  both = Concat<axis = 2>(mixed, u, x)
    o0 = MatMul(both, wo)  o = Add(o0, x)  y = Slice(o, first, end, tokens)
}
"""


@pytest.mark.parametrize(
    ("batch", "dropped", "crops"), [(1, 301, True), (1, 77, False), (2, 301, False), (2, 999, True)]
)
def test_a_dropped_prompt_is_left_out_of_the_last_block(
    ferrule: Ferrule, rng: np.random.Generator, tmp_path: Path, batch: int, dropped: int, crops: bool
) -> None:
    model = onnx.parser.parse_model(PARALLEL_BLOCK.replace("BATCH", str(batch)).replace("FIRST", str(dropped)))
    for name, rows in {"wq": WIDTH, "wk": WIDTH, "wv": WIDTH, "wu": WIDTH, "wo": 3 * WIDTH}.items():
        model.graph.initializer.append(numpy_helper.from_array(normal(rng, rows, WIDTH, scale=1 / 16), name))
    ferrule.compare(model, {"x": normal(rng, batch, 1400, WIDTH)}, flags=["--dump", str(tmp_path / "graphs")])
    products = [line for line in last_graph(tmp_path / "graphs").splitlines() if "= matmul" in line]
    whole = {name for line in products if "1400" in line for name in line.split("# ")[1].split(", ")}
    assert whole == ({"k0", "v0"} if crops else {"q0", "k0", "v0", "u0", "o0"})


NORMED = """
<ir_version: 9, opset_import: ["": 17]>
normed (float[2, 9, 64] x) => (float[2, 9, 64] y OTHERS)
{
    normal = LayerNormalization(x, gain, shift)
    u0 = MatMul(normal, wu)  u = Relu(u0)  d0 = MatMul(u, wd)  d = Add(bias, d0)  y = Add(normal, d)
}
"""


@pytest.mark.parametrize("others_read", [False, True])
def test_a_norms_scale_and_shift_move_into_its_readers(
    gpu: Ferrule, rng: np.random.Generator, others_read: bool
) -> None:
    model = onnx.parser.parse_model(NORMED.replace("OTHERS", ", float[2, 9, 64] normal" * others_read))
    constants = {name: rng.normal(size=WIDTH) for name in ("gain", "shift", "bias")}
    constants |= {name: rng.normal(size=(WIDTH, WIDTH)) / 8 for name in ("wu", "wd")}
    for name, value in constants.items():
        model.graph.initializer.append(numpy_helper.from_array(value.astype(np.float32), name))
    kernels = check_engine(gpu, model, [{"x": feed(rng, 2, 9)["x"]}], "fp16")["kernels"]
    assert len(kernels[0]["inputs"]) == (3 if others_read else 1)
    assert len(kernels) == 3


def test_a_disabled_pass_does_not_run(ferrule: Ferrule, rng: np.random.Generator, tmp_path: Path) -> None:
    flags = ["--dump", str(tmp_path / "graphs"), "--disable-passes", "attention,gelu"]
    ferrule.compare(layer("sdpa", rng), feed(rng, 3, 9), flags=flags)
    graph = last_graph(tmp_path / "graphs")
    assert "= softmax" in graph and "map.erf" in graph


def test_unknown_passes_and_idle_pins_are_refused(ferrule: Ferrule, rng: np.random.Generator) -> None:
    path = ferrule.save(layer("sdpa", rng))
    for flag, value in (("--disable-passes", "no_such_pass"), ("--pin", "no_such_node*=fp32")):
        done = ferrule("build", path, "-o", ferrule.new_path(), *ferrule.build_flags, flag, value, status=None)
        assert done.returncode != 0 and value.split("=")[0] in done.stderr


def test_half_precision_merges_projections_and_keeps_masks_wide(
    gpu: Ferrule, rng: np.random.Generator, tmp_path: Path
) -> None:
    shapes = ["--max-shape", "x=2x16x64", "--max-shape", "mask=2x16"]
    gpu.build(layer("eager", rng), "--precision", "fp16", "--pin", "u0=tf32", "--dump", tmp_path / "graphs", *shapes)
    lines = last_graph(tmp_path / "graphs").splitlines()
    products = [line for line in lines if "= matmul" in line or "= attention" in line]
    assert [" in f16" in line for line in products] == [True, True, True, False]
    assert "192]" in products[0] and products[0].endswith("# q0, k0, v0")
    assert " as float16" not in next(line for line in lines if " 'm' " in line)
