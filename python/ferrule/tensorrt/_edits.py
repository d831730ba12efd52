"""Writes the changes that a script made to a network into its ONNX model."""

from typing import TYPE_CHECKING

import onnx
from onnx import helper

if TYPE_CHECKING:
    from ._network import INetworkDefinition


def rename(graph: onnx.GraphProto, names: dict[str, str]) -> None:
    for node in graph.node:
        node.input[:] = [names.get(name, name) for name in node.input]
        node.output[:] = [names.get(name, name) for name in node.output]
        for attribute in node.attribute:
            if attribute.HasField("g"):
                rename(attribute.g, names)
                for output in attribute.g.output:
                    output.name = names.get(output.name, output.name)
    for initializer in graph.initializer:
        initializer.name = names.get(initializer.name, initializer.name)


def apply_edits(model: onnx.ModelProto, network: "INetworkDefinition") -> onnx.ModelProto:
    """A tensor with a new name or type keeps its place in the graph, and is joined to the new one by a Cast."""
    graph = model.graph
    for node, layer in zip(graph.node, network.__dict__.get("layers", ()), strict=False):
        node.name = layer.name
    changed = [x for x in (*network.inputs, *network.outputs) if (x.name, x.dtype) != x.declared[:2]]
    inner = {tensor.declared[0]: f"{tensor.declared[0]} (as parsed)" for tensor in changed}
    rename(graph, inner)
    before, after = [], []
    declared = {info.name: info for info in graph.input}
    for tensor in network.inputs:
        name, dtype, shape = tensor.declared
        if tensor.shape != shape:
            extents = [extent if extent >= 0 else None for extent in tensor.shape]
            declared[name].CopyFrom(helper.make_tensor_value_info(name, dtype.onnx_type, extents))
        if name in inner:
            declared[name].name, declared[name].type.tensor_type.elem_type = tensor.name, tensor.dtype.onnx_type
            before.append(helper.make_node("Cast", [tensor.name], [inner[name]], to=dtype.onnx_type))
    for tensor in network.outputs:
        if tensor.declared[0] in inner and tensor not in network.inputs:
            after.append(
                helper.make_node("Cast", [inner[tensor.declared[0]]], [tensor.name], to=tensor.dtype.onnx_type)
            )
    nodes = [*before, *graph.node, *after]
    del graph.node[:], graph.output[:], graph.value_info[:]
    graph.node.extend(nodes)
    graph.output.extend(helper.make_empty_tensor_value_info(tensor.name) for tensor in network.outputs)
    return model
