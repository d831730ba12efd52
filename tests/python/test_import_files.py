"""ONNX files as people have them: every encoding, external data, and files that are damaged or are something else."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from harness import Array, Ferrule, make_model
from onnx import TensorProto, helper, numpy_helper
from onnx.helper import make_node

X = {"x": np.arange(6, dtype=np.float32).reshape(2, 3)}
WEIGHT = np.arange(6, dtype=np.float32).reshape(2, 3) * 10


def adder() -> onnx.ModelProto:
    return make_model([make_node("Add", ["x", "w"], ["y"], "add")], X, ["y"], {"w": WEIGHT})


def refusal_of_bytes(ferrule: Ferrule, content: bytes) -> str:
    path = ferrule.new_path(".onnx")
    path.write_bytes(content)
    message = ferrule.refusal(path)
    assert path.name in message
    return message


def with_external_weight(path: Path, location: str, **entries: str) -> Path:
    model = adder()
    weight = model.graph.initializer[0]
    weight.ClearField("raw_data")
    weight.data_location = TensorProto.EXTERNAL
    for key, value in {"location": location, **entries}.items():
        weight.external_data.add(key=key, value=value)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(model.SerializeToString())
    return path


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n", "Git LFS"),
        (b"\n<!DOCTYPE html><html></html>", "HTML"),
        (b"\xef\xbb\xbf<html>", "HTML"),
        (b"PK\x03\x04archive/data.pkl", "ZIP"),
        (b"plain words\n", "not an ONNX model"),
        (numpy_helper.from_array(WEIGHT).SerializeToString(), "not an ONNX model"),
    ],
)
def test_other_files_are_named(ferrule: Ferrule, content: bytes, words: str) -> None:
    assert words in refusal_of_bytes(ferrule, content)


def test_a_truncated_file_is_refused_wherever_it_ends(ferrule: Ferrule) -> None:
    whole = adder().SerializeToString()
    for length in [*range(1, len(whole), 7), len(whole) - 1, len(whole) - 6]:
        assert "truncated" in refusal_of_bytes(ferrule, whole[:length])


def test_typed_fields_hold_the_same_as_raw_data(ferrule: Ferrule) -> None:
    types = ["FLOAT", "DOUBLE", "FLOAT16", "BFLOAT16", "INT8", "UINT8", "INT16", "UINT16", "INT32", "UINT32", "INT64"]
    types += ["UINT64", "BOOL", "INT4", "UINT4", "FLOAT8E4M3FN", "FLOAT4E2M1"]
    model = make_model([make_node("Cast", [name], [f"{name}_y"], to=TensorProto.DOUBLE) for name in types], {}, [])
    expected = []
    for name in types:
        values = [1, 0, 1] if name == "BOOL" else [3, 0, 6] if name.startswith("U") else [3, -2, 6]
        model.graph.initializer.append(helper.make_tensor(name, TensorProto.DataType.Value(name), [3], values))
        model.graph.output.append(helper.make_empty_tensor_value_info(f"{name}_y"))
        expected.append(np.array(values, np.float64))
    ferrule.expect(model, ({}, expected))


@pytest.mark.parametrize("indices", [np.array([1, 5]), np.array([[0, 1], [1, 2]])])
def test_sparse_initializer(ferrule: Ferrule, indices: Array) -> None:
    model = adder()
    del model.graph.initializer[:]
    values = numpy_helper.from_array(np.array([7, 9], np.float32), "w")
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, numpy_helper.from_array(indices), [2, 3]))
    ferrule.expect(model, (X, [X["x"] + np.array([[0, 7, 0], [0, 0, 9]], np.float32)]))


def test_initializers_listed_as_inputs_and_unsorted_nodes(ferrule: Ferrule) -> None:
    model = adder()
    model.graph.input.insert(0, helper.make_tensor_value_info("w", TensorProto.FLOAT, [2, 3]))
    model.graph.node.insert(0, make_node("Neg", ["y"], ["z"]))
    model.graph.output[0].name = "z"
    ferrule.expect(model, (X, [-(X["x"] + WEIGHT)]))


@pytest.mark.parametrize("offset", [0, 3])
def test_external_data_at_any_alignment_outlives_its_file(ferrule: Ferrule, tmp_path: Path, offset: int) -> None:
    path = with_external_weight(tmp_path / "my model" / "m.onnx", "sub/w.bin", offset=str(offset))
    data = path.parent / "sub" / "w.bin"
    data.parent.mkdir()
    data.write_bytes(bytes(offset) + WEIGHT.tobytes() + b"more")
    engine = ferrule.build(path)
    data.unlink()
    np.testing.assert_array_equal(ferrule.run(engine, X)[0], X["x"] + WEIGHT)
    assert "w.bin" in ferrule.refusal(path)


def test_a_hub_cache_of_links(ferrule: Ferrule, tmp_path: Path) -> None:
    blobs, snapshot = tmp_path / "repository" / "blobs", tmp_path / "repository" / "snapshots" / "0a1b" / "onnx"
    snapshot.mkdir(parents=True)
    with_external_weight(blobs / "11", "model.onnx_data")
    (blobs / "22").write_bytes(WEIGHT.tobytes())
    (snapshot / "model.onnx").symlink_to("../../../blobs/11")
    (snapshot / "model.onnx_data").symlink_to("../../../blobs/22")
    np.testing.assert_array_equal(ferrule.run(snapshot / "model.onnx", X)[0], X["x"] + WEIGHT)


def test_external_data_stays_in_the_folder(ferrule: Ferrule, tmp_path: Path) -> None:
    outside = tmp_path / "model_neighbour" / "w.bin"
    outside.parent.mkdir()
    outside.write_bytes(WEIGHT.tobytes())
    folder = tmp_path / "model"
    folder.mkdir()
    (folder / "link").symlink_to(outside)
    (folder / "linked").symlink_to(outside.parent)
    for location in "../model_neighbour/w.bin", str(outside), "link", "linked/w.bin":
        assert "outside the model's folder" in ferrule.refusal(with_external_weight(folder / "m.onnx", location))


@pytest.mark.parametrize(
    ("entries", "words"),
    [({"offset": "8"}, "truncated"), ({"length": "20"}, "needs 24"), ({"offset": "-1"}, "offset")],
)
def test_external_data_of_the_wrong_size(ferrule: Ferrule, tmp_path: Path, entries: dict[str, str], words: str) -> None:
    (tmp_path / "w.bin").write_bytes(WEIGHT.tobytes())
    message = ferrule.refusal(with_external_weight(tmp_path / "m.onnx", "w.bin", **entries))
    assert words in message and "'w'" in message


def test_all_unsupported_parts_are_listed_at_once(ferrule: Ferrule) -> None:
    nodes = [
        make_node("Relu", ["x"], ["a"], "odd_attribute", leak=0.5),
        make_node("Cast", ["x"], ["b"], "to_text", to=TensorProto.STRING),
        make_node("StringConcat", ["b", "b"], ["c"], "words"),
        *(make_node("Warp", ["x"], [f"d{i}"], f"warp_{i}", domain="example") for i in range(200)),
        make_node("Scaler", ["x"], ["e"], "scaler", domain="ai.onnx.ml"),
        make_node("Neg", ["a"], ["y"], "innocent"),
    ]
    message = ferrule.refusal(make_model(nodes, X, ["y"]))
    for words in (
        "'odd_attribute' (Relu)",
        "'leak'",
        "'to_text'",
        "'words'",
        "'warp_0'",
        "'scaler'",
        "204 parts",
        "more",
    ):
        assert words in message
    assert "innocent" not in message


@pytest.mark.parametrize(
    ("nodes", "words"),
    [
        ([make_node("Add", ["x", "z"], ["y"], "n"), make_node("Neg", ["y"], ["z"], "m")], "cycle"),
        ([make_node("Neg", ["x"], ["y"], "m"), make_node("Abs", ["x"], ["y"], "n")], "already defined"),
        ([make_node("Add", ["x", "ghost"], ["y"], "n")], "node 'n' (Add): 'ghost'"),
        ([make_node("Add", ["x"], ["y"], "n")], "node 'n' (Add): input 1 is missing"),
        ([make_node("Neg", ["x", "x"], ["y"], "n")], "node 'n' (Neg): the operator has no input 1"),
        ([make_node("MatMul", ["x", "x"], ["y"], "n")], "node 'n' (MatMul)"),
        ([make_node("Softmax", ["x"], ["y"], "n", axis=2)], "axis 2"),
        ([make_node("Softmax", ["x"], ["y"], "n", axis=1.0)], "must be an integer"),
        ([make_node("Transpose", ["x"], ["y"], "n", perm=[0, 0])], "twice"),
    ],
)
def test_invalid_graphs(ferrule: Ferrule, nodes: list[onnx.NodeProto], words: str) -> None:
    model = adder()
    del model.graph.node[:]
    model.graph.node.extend(nodes)
    assert words in ferrule.refusal(model)


@pytest.mark.parametrize("opset", [6, 99])
def test_opsets_out_of_range(ferrule: Ferrule, opset: int) -> None:
    model = adder()
    model.opset_import[0].version = opset
    assert f"opset {opset}" in ferrule.refusal(model)


@pytest.mark.parametrize(
    ("dims", "words"), [([2, 4], "needs 32"), ([-2, -3], "extent -2"), ([1 << 40] * 2, "more than"), ([1] * 13, "axes")]
)
def test_tensors_whose_shape_is_wrong(ferrule: Ferrule, dims: list[int], words: str) -> None:
    model = adder()
    model.graph.initializer[0].dims[:] = dims
    assert words in ferrule.refusal(model)


def with_functions(callees: list[list[int]]) -> onnx.ModelProto:
    """Function i calls the functions callees[i] in turn, and the graph calls function 0."""
    model = make_model([make_node("f0", ["x"], ["y"], domain="local")], X, ["y"])
    for number, called in enumerate(callees):
        nodes = [make_node(f"f{callee}", [f"v{i}"], [f"v{i + 1}"], domain="local") for i, callee in enumerate(called)]
        nodes.append(make_node("Neg", [f"v{len(called)}"], ["out"]))
        model.functions.append(helper.make_function("local", f"f{number}", ["v0"], ["out"], nodes, model.opset_import))
    return model


def test_functions_past_the_limits(ferrule: Ferrule) -> None:
    assert "calls itself" in ferrule.refusal(with_functions([[1], [0]]))
    assert "nest more than 64" in ferrule.refusal(with_functions([[i + 1] for i in range(100)] + [[]]))
    assert "1000000 nodes" in ferrule.refusal(with_functions([[i + 1, i + 1] for i in range(50)] + [[]]))


def test_graphs_that_nest_too_deep(ferrule: Ferrule) -> None:
    def field(key: bytes, content: bytes) -> bytes:
        size = len(content)
        return key + bytes([size & 0x7F | 0x80, size >> 7 & 0x7F | 0x80, size >> 14]) + content

    graph = b""
    for _ in range(2000):
        graph = field(b"\x0a", field(b"\x2a", field(b"\x32", graph)))  # a node, its attribute, and that one's graph
    assert "nest more than 64" in refusal_of_bytes(ferrule, b"\x08\x08" + field(b"\x3a", graph))
