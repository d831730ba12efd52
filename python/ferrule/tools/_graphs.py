"""Reading, cutting and writing ONNX graphs."""

import math
import os
import shutil
import tempfile
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path

import onnx
from onnx import GraphProto, ModelProto, NodeProto, ValueInfoProto, external_data_helper, helper

from .._model import Model
from .._tensors import Array
from ..errors import InvalidArgumentError

Source = ModelProto | str | os.PathLike[str]
MOST_PROTOBUF_BYTES = 2**31 - 2**20


def load(source: Source) -> ModelProto:
    if isinstance(source, ModelProto):
        return source
    Model(source)  # says what is wrong with the file better than protobuf does
    return onnx.load(source, format="protobuf")


def files_of(path: Path) -> list[Path]:
    """A model's file, and those of its external data."""
    tensors = external_data_helper._get_all_tensors(onnx.load(path, format="protobuf", load_external_data=False))
    places = {entry.value for tensor in tensors for entry in tensor.external_data if entry.key == "location"}
    return [path, *(path.parent / place for place in places)]


def save(model: ModelProto, path: Path) -> None:
    """Replaces the file in one step. A model too large for one file keeps its weights in PATH.data."""
    large = sum(tensor.ByteSize() for tensor in model.graph.initializer) > MOST_PROTOBUF_BYTES
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        onnx.save(
            model, Path(scratch, path.name), "protobuf", save_as_external_data=large, location=f"{path.name}.data"
        )
        for written in sorted(Path(scratch).iterdir(), reverse=True):
            target = path.with_name(written.name).resolve()
            if target.exists():
                shutil.copymode(target, written)
            shutil.move(written, target)


def subgraphs(node: NodeProto) -> list[GraphProto]:
    return [g for attribute in node.attribute for g in ([attribute.g] if attribute.HasField("g") else attribute.graphs)]


def constant_names(graph: GraphProto) -> set[str]:
    return {tensor.name for tensor in graph.initializer} | {tensor.values.name for tensor in graph.sparse_initializer}


def reads(node: NodeProto) -> list[str]:
    """The node's inputs, and the outer tensors that its subgraphs use."""
    names = [name for name in node.input if name]
    for graph in subgraphs(node):
        own = constant_names(graph) | {x.name for x in graph.input} | set(writes(graph.node))
        used = [*(name for inner in graph.node for name in reads(inner)), *(y.name for y in graph.output)]
        names += [name for name in used if name not in own]
    return names


def writes(nodes: Iterable[NodeProto]) -> list[str]:
    return [name for node in nodes for name in node.output if name]


def needed_nodes(nodes: Sequence[NodeProto], outputs: Iterable[str], given: Collection[str] = ()) -> list[NodeProto]:
    producers = {name: index for index, node in enumerate(nodes) for name in node.output if name}
    pending, needed = list(outputs), set()
    while pending:
        name = pending.pop()
        if name in producers and name not in given and producers[name] not in needed:
            needed.add(producers[name])
            pending += reads(nodes[producers[name]])
    return [nodes[index] for index in sorted(needed)]


def free_names(nodes: Sequence[NodeProto], outputs: Iterable[str]) -> list[str]:
    made = set(writes(nodes))
    return [name for name in dict.fromkeys([*(n for node in nodes for n in reads(node)), *outputs]) if name not in made]


def assemble(
    model: ModelProto,
    nodes: Sequence[NodeProto],
    inputs: Sequence[ValueInfoProto],
    outputs: Sequence[ValueInfoProto],
    constants: Iterable[onnx.TensorProto] | None = None,
) -> ModelProto:
    """A model like `model` with these nodes, and those of the constants (by default its own) that they use."""
    used = set(free_names(nodes, (y.name for y in outputs))) - {x.name for x in inputs}
    result = ModelProto(
        ir_version=max(model.ir_version, 4),  # from which initializers need not be inputs
        opset_import=model.opset_import,
        functions=model.functions,
        metadata_props=model.metadata_props,
        producer_name=model.producer_name,
        doc_string=model.doc_string,
    )
    graph = result.graph
    graph.name = model.graph.name or "graph"
    graph.node.extend(nodes)
    graph.input.extend(inputs)
    graph.output.extend(outputs)
    graph.initializer.extend(x for x in (model.graph.initializer if constants is None else constants) if x.name in used)
    graph.sparse_initializer.extend(x for x in model.graph.sparse_initializer if x.values.name in used)
    return result


def true_inputs(model: ModelProto) -> list[ValueInfoProto]:
    constants = constant_names(model.graph)
    return [x for x in model.graph.input if x.name not in constants]


def declare(name: str, array: Array) -> ValueInfoProto:
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)


def infer_types(model: ModelProto) -> dict[str, ValueInfoProto]:
    """What ONNX can tell of each tensor. Large weights are left out, so that a model of any size will do."""
    graph = model.graph
    weights = [helper.make_tensor_value_info(x.name, x.data_type, x.dims) for x in graph.initializer]
    large = [x for x, tensor in zip(weights, graph.initializer, strict=True) if math.prod(tensor.dims) > 1024]
    skeleton = assemble(model, graph.node, true_inputs(model) + large, graph.output)
    skeleton.graph.value_info.extend(graph.value_info)
    inferred = onnx.shape_inference.infer_shapes(skeleton, data_prop=True).graph
    described = [*weights, *inferred.input, *inferred.value_info, *inferred.output]
    return {x.name: x for x in described if x.type.WhichOneof("value")}


def with_shapes(model: ModelProto, shapes: Mapping[str, Sequence[int]]) -> list[ValueInfoProto]:
    """The model's inputs, some with other shapes."""
    inputs = true_inputs(model)
    for name in shapes.keys() - {x.name for x in inputs}:
        raise InvalidArgumentError(f"there is no input '{name}'; there are {', '.join(x.name for x in inputs)}")
    return [
        helper.make_tensor_value_info(x.name, x.type.tensor_type.elem_type, shapes[x.name]) if x.name in shapes else x
        for x in inputs
    ]
