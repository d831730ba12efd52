"""Rules for If, Loop and Scan."""

import onnx
from onnx import TensorProto, helper

from .builder import BOOL, F32, I64, Builder, attempt, choose_rule, rule
from .case import Value, free_values
from .oracle import Kind, Rejected

MOST_DEPTH = 2


def branch(g: Builder, model: Value) -> tuple[onnx.GraphProto, list[Value]]:
    """A random subgraph that gives a value of the model's type and rank, and the outer values that it reads."""
    first_step, first_value = len(g.steps), len(g.pool)
    g.depth += 1
    try:
        for _ in range(g.between(1, 3)):
            attempt(g, choose_rule(g), first_step + 6)
    finally:
        g.depth -= 1
    alike = [x for x in g.pool[first_value:] if x.dtype == model.dtype and x.rank == model.rank]
    result = g.exact("Identity", alike[-1]) if alike else g.rounds("Mul", model, g.constant(g.between(2, 3), F32))
    steps = g.steps[first_step:]
    del g.steps[first_step:], g.pool[first_value:]
    return helper.make_graph([step.node for step in steps], g.name("branch"), [], [result.declare(None)]), free_values(
        steps
    )


@rule(2)
def conditional(g: Builder) -> list[Value]:
    if g.depth >= MOST_DEPTH:
        raise Rejected("nested too deeply")
    x = g.pick([F32], empty=False)
    if g.chance(0.5):
        condition = g.jumps("Greater", g.reduce("ReduceMean", x, None, keepdims=0), g.constant(0.01, F32))
    else:
        condition = g.constant_or_input(lambda: g.chance(0.5), BOOL)
    (then_branch, then_reads), (else_branch, else_reads) = branch(g, x), branch(g, x)
    return g.add(
        Kind.ROUNDS, "If", [condition], 1, then_reads + else_reads, then_branch=then_branch, else_branch=else_branch
    )


class Body:
    """A loop's body. Its nodes cannot be tried on their own, so they are all smooth and keep values small."""

    def __init__(self, g: Builder) -> None:
        self.g = g
        self.inputs: list[onnx.ValueInfoProto] = []
        self.nodes: list[onnx.NodeProto] = []
        self.captured: list[Value] = []

    def input(self, element_type: int, shape: list[int] | None = None) -> str:
        self.inputs.append(helper.make_tensor_value_info(self.g.name("carried"), element_type, shape))
        return self.inputs[-1].name

    def outer(self, x: Value) -> str:
        self.captured.append(x)
        return x.name

    def node(self, op_type: str, *inputs: str, **attributes: int) -> str:
        self.nodes.append(
            helper.make_node(op_type, inputs, [self.g.name("inner")], None, None, None, None, **attributes)
        )
        return self.nodes[-1].output[0]

    def mix(self, state: str, others: list[str]) -> str:
        for _ in range(self.g.between(1, 3)):
            state = self.node(
                self.g.choice(["Add", "Sub", "Mul", "Max"]), *self.g.shuffled([state, self.g.choice(others)])
            )
        return self.node(self.g.choice(["Tanh", "Sigmoid", "Sin", "Softsign"]), state)

    def graph(self, *outputs: tuple[str, int], rank: int | None = None) -> onnx.GraphProto:
        shape = None if rank is None else [None] * rank
        declared = [helper.make_tensor_value_info(name, element_type, shape) for name, element_type in outputs]
        return helper.make_graph(self.nodes, self.g.name("body"), self.inputs, declared)


@rule(2)
def loop(g: Builder) -> list[Value]:
    x, body = g.pick([F32], empty=False), Body(g)
    iteration, go = body.input(TensorProto.INT64, []), body.input(TensorProto.BOOL, [])
    state, history = body.input(TensorProto.FLOAT), body.input(TensorProto.FLOAT)
    count = body.node("Cast", iteration, to=TensorProto.FLOAT)
    following = body.mix(state, [count, body.outer(x), body.outer(g.like(x)), body.outer(g.weights(F32))])
    # The second carried value grows, or takes the first one's place.
    if x.rank and g.chance(0.4):
        history = body.node("Concat", history, following, axis=g.axis(x))
    else:
        history = body.node("Identity", state)
    stops_early = g.chance(0.5)
    if stops_early:
        go = body.node("Less", iteration, body.outer(g.constant_or_input(lambda: g.between(0, 3), I64)))
    else:
        go = body.node("Identity", go)
    outputs = [(go, TensorProto.BOOL), (following, TensorProto.FLOAT), (history, TensorProto.FLOAT)]
    stacks = g.chance(0.6)
    if stacks:
        outputs.append((body.node("Neg", following), TensorProto.FLOAT))
    # After no trips, ONNX Runtime cannot know the shape of a stack.
    trips = None if stops_early and g.chance(0.3) else g.constant_or_input(lambda: g.between(stacks, 5), I64)
    start = g.constant(True, BOOL) if stops_early or g.chance(0.5) else None
    return g.add(Kind.ROUNDS, "Loop", [trips, start, x, x], len(outputs) - 1, body.captured, body=body.graph(*outputs))


@rule(1)
def scan(g: Builder) -> list[Value]:
    x, body = g.pick([F32], least_rank=1, empty=False), Body(g)
    axis = g.between(0, x.rank - 1)
    if max(x.extents[axis]) > 17:
        raise Rejected("too many steps")
    state, item = body.input(TensorProto.FLOAT), body.input(TensorProto.FLOAT)
    following = body.mix(state, [item, item, body.outer(g.weights(F32))])
    graph = body.graph(
        (following, TensorProto.FLOAT), (body.node("Add", following, item), TensorProto.FLOAT), rank=x.rank - 1
    )
    return g.add(
        Kind.ROUNDS,
        "Scan",
        [g.reduce("ReduceMean", x, [axis], keepdims=0), x],
        2,
        body.captured,
        body=graph,
        num_scan_inputs=1,
        scan_input_axes=[axis],
        scan_input_directions=[g.between(0, 1)],
        scan_output_axes=[g.between(0, x.rank - 1)],
        scan_output_directions=[g.between(0, 1)],
    )
