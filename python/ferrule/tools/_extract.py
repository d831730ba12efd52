"""Cutting a subgraph out of a model."""

from collections.abc import Sequence

from onnx import ModelProto, ValueInfoProto

from ..errors import InvalidArgumentError
from . import _graphs as graphs


def extract(model: graphs.Source, inputs: Sequence[str] = (), outputs: Sequence[str] = ()) -> ModelProto:
    """What computes `outputs` (by default the model's) from `inputs`, and from any of the model's own that it needs."""
    model = graphs.load(model)
    graph, types = model.graph, graphs.infer_types(model)
    outputs = list(dict.fromkeys(outputs)) or [y.name for y in graph.output]
    known = types.keys() | set(graphs.writes(graph.node))
    for name in *inputs, *outputs:
        if name not in known:
            raise InvalidArgumentError(f"the model has no tensor '{name}'")
        if name in inputs and name not in types:
            raise InvalidArgumentError(f"the type of '{name}' cannot be inferred, so it cannot be an input")
    nodes = []
    for node in graphs.needed_nodes(graph.node, outputs, inputs):
        nodes.append(type(node)())
        nodes[-1].CopyFrom(node)
        # A node may be needed for one output while another has become an input.
        nodes[-1].output[:] = [f"{name} (replaced)" if name in inputs else name for name in node.output]
    free = graphs.free_names(nodes, outputs)
    names = dict.fromkeys([*inputs, *(x.name for x in graphs.true_inputs(model) if x.name in free)])
    declared = [types.get(name, ValueInfoProto(name=name)) for name in outputs]
    return graphs.assemble(model, nodes, [types[name] for name in names], declared)
