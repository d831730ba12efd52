"""Folding a model's constants, with Ferrule's CPU device as the evaluator."""

from collections.abc import Mapping, Sequence

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from .._engine import build
from ..errors import Error
from . import _graphs as graphs

# The first differ from run to run; the last tell a compiler where to quantise.
NEVER_FOLDED = ("Random", "Bernoulli", "Multinomial", "Dropout", "QuantizeLinear", "DequantizeLinear")
MOST_GROWTH = 1 << 20  # in bytes, of a node's outputs over its inputs


class Folder:
    def __init__(self, model: ModelProto) -> None:
        self.model, self.types = model, graphs.infer_types(model)
        self.constants = {tensor.name: tensor for tensor in model.graph.initializer}
        self.shapes: dict[str, list[int | None]] = {}  # the outputs of Shape nodes, as far as they are known

    def extents(self, name: str) -> list[int | None] | None:
        described = self.types.get(name, ValueInfoProto()).type.tensor_type
        if not described.HasField("shape"):
            return None
        return [d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else None for d in described.shape.dim]

    def from_shapes(self, node: NodeProto) -> np.typing.NDArray[np.object_] | None:
        """The value of a Shape node, or of a Gather from one. None stands for an extent that varies."""
        if node.op_type == "Shape" and (extents := self.extents(node.input[0])) is not None:
            ends = {attribute.name: attribute.i for attribute in node.attribute}
            self.shapes[node.output[0]] = extents[ends.get("start") : ends.get("end")]
            return np.array(self.shapes[node.output[0]], object)
        if node.op_type == "Gather" and node.input[0] in self.shapes and node.input[1] in self.constants:
            shape, indices = self.shapes[node.input[0]], numpy_helper.to_array(self.constants[node.input[1]])
            if ((indices >= -len(shape)) & (indices < len(shape))).all():
                return np.asarray(np.array(shape, object)[indices], object)
        return None

    def fold(self, node: NodeProto) -> list[TensorProto] | None:
        if node.domain not in ("", "ai.onnx") or node.op_type.startswith(NEVER_FOLDED) or graphs.subgraphs(node):
            return None
        extents = self.from_shapes(node)
        if extents is not None and None not in extents.ravel().tolist():
            return [numpy_helper.from_array(extents.astype(np.int64), node.output[0])]
        if node.op_type == "Constant" and node.attribute and node.attribute[0].name == "value":
            return [numpy_helper.from_array(numpy_helper.to_array(node.attribute[0].t), node.output[0])]
        if not all(name in self.constants for name in graphs.reads(node)):
            return None
        operands = [self.constants[name] for name in dict.fromkeys(graphs.reads(node))]
        results = [helper.make_empty_tensor_value_info(name) for name in graphs.writes([node])]
        try:
            engine = build(
                graphs.assemble(self.model, [node], [], results, operands), device="cpu", guard="off", cache="off"
            )
            if any(info.kind != "tensor" for info in engine.outputs):
                return None
            arrays = engine().as_dict()
        except Error:
            return None  # the node stays, for a runtime that knows it
        if sum(y.nbytes for y in arrays.values()) > sum(x.ByteSize() for x in operands) + MOST_GROWTH:
            return None
        return [numpy_helper.from_array(array, name) for name, array in arrays.items()]

    def run(self) -> ModelProto:
        graph, kept = self.model.graph, []
        for node in graph.node:
            tensors = self.fold(node)
            if tensors is None:
                kept.append(node)
            self.constants |= {tensor.name: tensor for tensor in tensors or ()}
        nodes = graphs.needed_nodes(kept, (y.name for y in graph.output))
        outputs = [self.types.get(y.name, y) for y in graph.output]
        return graphs.assemble(self.model, nodes, graph.input, outputs, self.constants.values())


def sanitize(model: graphs.Source, shapes: Mapping[str, Sequence[int]] | None = None) -> ModelProto:
    """Folds the main graph's constants and known shapes, and drops what is unused. `shapes` fixes some inputs'."""
    model = graphs.load(model)
    outputs = [ValueInfoProto(name=y.name, type=y.type) for y in model.graph.output]
    if shapes:  # the outputs' declared extents may no longer hold
        for extent in (d for y in outputs for d in y.type.tensor_type.shape.dim):
            extent.Clear()
    model = graphs.assemble(model, model.graph.node, graphs.with_shapes(model, shapes or {}), outputs)
    while True:
        folded = Folder(model).run()
        if len(folded.graph.node) == len(model.graph.node):
            return folded
        model = folded
