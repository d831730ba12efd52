"""Small files that ask for absurd amounts of work or memory end in a message, under a cap of 1 GB."""

import resource
import subprocess
from collections.abc import Callable

import onnx
import onnx.parser
import pytest
from harness import Ferrule
from onnx import TensorProto, helper

pytestmark = pytest.mark.slow  # Sanitizers cannot start under a cap on address space.


def model_bytes(text: str) -> bytes:
    header = '<ir_version: 10, opset_import: ["" : 18]> graph '
    return bytes(onnx.parser.parse_model(header + text).SerializeToString())


def field(key: bytes, content: bytes) -> bytes:
    size = len(content)
    return key + bytes([*(size >> shift & 0x7F | 0x80 for shift in (0, 7, 14)), size >> 21]) + content


def graph_of(content: bytes) -> bytes:
    return b"\x08\x08" + field(b"\x3a", content)


def huge_sparse_constant() -> bytes:
    model = onnx.load_from_string(model_bytes("(float[1] x) => (float[?] y) { y = Add(x, w) }"))
    values = helper.make_tensor("w", TensorProto.FLOAT, [1], [1])
    indices = helper.make_tensor("", TensorProto.INT64, [1], [0])
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [1 << 36]))
    return bytes(model.SerializeToString())


def nested_loops_that_never_settle_at_once() -> bytes:
    body = "Concat<axis = 0>(v0, v0)"
    for n in range(24):
        body = (
            f'Loop(trips, "", v{n + 1}) <body = b (int64 i{n}, bool c{n}, float[?] v{n}) => (bool d{n}, float[?] w{n})'
            f" {{ d{n} = Identity(c{n})  w{n} = {body} }}>"
        )
    return model_bytes(f"(float[1] v24, int64 trips) => (float[?] y) {{ y = {body} }}")


ONE = "(float[1] x) => (float[] y)"
REFUSED: dict[str, tuple[Callable[[], bytes], str]] = {
    "nodes": (lambda: graph_of(b"\x0a\x00" * 1_000_001), "more than 1000000 nodes"),
    "attributes": (lambda: graph_of(field(b"\x0a", b"\x2a\x00" * 8_000_000)), "structure"),
    "initializers": (lambda: graph_of(b"\x2a\x00" * 8_000_000), "structure"),
    "rank": (
        lambda: model_bytes(f"{ONE} <int64[12] a = {{{str(list(range(12)))[1:-1]}}}> {{ y = Unsqueeze(x, a) }}"),
        "12 axes",
    ),
    "input": (lambda: model_bytes("(float[2000000, 2000000] x) => (float[] y) { y = Neg(x) }"), "elements"),
    "extent": (lambda: model_bytes(f"{ONE} <int64[1] s = {{{1 << 50}}}> {{ y = Expand(x, s) }}"), "outside"),
    "result": (
        lambda: model_bytes(f"{ONE} <int64[2] s = {{{1 << 30}, {1 << 30}}}> {{ y = Expand(x, s) }}"),
        "elements",
    ),
    "sparse": (huge_sparse_constant, "sparse"),
    "lowering": (nested_loops_that_never_settle_at_once, "importing the model"),
}

# These are valid, and cost nothing until they run. The build does not do their work, and says so.
UNCHECKED = {
    "constant": f"""{ONE} <int64[2] s = {{100000, 100000}}> {{
        a = ConstantOfShape<value = float[1] {{1}}>(s)  b = CumSum(a, zero)  zero = Constant<value_int = 0>()
        c = ReduceMax(b)  y = Add(x, c) }}""",
    "product": f"""{ONE} <int64[4] s = {{1, 1, 5000, 5000}}, int64[4] t = {{1, 1, 2500, 2500}}> {{
        a = ConstantOfShape<value = float[1] {{1}}>(s)  w = ConstantOfShape<value = float[1] {{2}}>(t)
        b = Conv(a, w)  c = ReduceMax(b)  y = Add(x, c) }}""",
    "window": f"""{ONE} <int64[4] s = {{1, 1, 5000, 5000}}> {{
        a = ConstantOfShape<value = float[1] {{1}}>(s)  b = MaxPool<kernel_shape = [2500, 2500]>(a)
        c = ReduceMax(b)  y = Add(x, c) }}""",
    "loop": f"""{ONE} <bool go = {{1}}> {{
        y = Loop("", go, x) <body = b (int64 i, bool c, float[1] v) => (bool d, float[1] w) {{
          d = Identity(c)  w = Neg(v) }}> }}""",
}


def build_under_cap(ferrule: Ferrule, content: bytes) -> subprocess.CompletedProcess[str]:
    path = ferrule.new_path(".onnx")
    path.write_bytes(content)
    return subprocess.run(
        [ferrule.binary, "build", path, "-o", ferrule.new_path(), "--device", "cpu"],
        env=ferrule.environment | {"FERRULE_THREADS": "1"},
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (10**9, 10**9)),
        capture_output=True,
        text=True,
        timeout=300,
        check=False,
    )


@pytest.mark.parametrize("name", REFUSED)
def test_past_a_limit(ferrule: Ferrule, name: str) -> None:
    make, words = REFUSED[name]
    done = build_under_cap(ferrule, make())
    assert done.returncode == 1 and words in done.stderr, done.stderr[-2000:]


@pytest.mark.parametrize("name", UNCHECKED)
def test_too_costly_to_check(ferrule: Ferrule, name: str) -> None:
    done = build_under_cap(ferrule, model_bytes(UNCHECKED[name]))
    assert done.returncode == 0 and "warning: guard" in done.stderr, done.stderr[-2000:]


def test_a_models_text_reaches_neither_the_terminal_nor_a_kernel(ferrule: Ferrule) -> None:
    odd = 'planted\x1b[2J\r\x07"*/\n#error'
    nodes = [helper.make_node("Softmax", [odd + "x"], [odd + "y"], odd)]
    ends = [[helper.make_tensor_value_info(odd + name, TensorProto.FLOAT, [odd, 8])] for name in "xy"]
    model = helper.make_model(
        helper.make_graph(nodes, odd, ends[0], ends[1]), opset_imports=[helper.make_opsetid("", 18)]
    )
    kernels, engine = ferrule.new_path(), ferrule.new_path(".engine")
    kernels.mkdir()
    flags = ["-o", str(engine), "--arch", "sm_90", "--verbose"]
    runs = [ferrule("build", ferrule.save(model), *flags, env={"FERRULE_DUMP_KERNELS": str(kernels)})]
    runs.append(ferrule("inspect", engine))
    model.graph.node[0].op_type = odd
    runs.append(ferrule("build", ferrule.save(model), *flags, status=1))
    for done in runs:
        shown = done.stdout + done.stderr
        assert "planted" in shown and not set(shown) & set("\x1b\x07")
    texts = [path.read_text() for path in kernels.iterdir()]
    assert texts and not any("planted" in text for text in texts)
