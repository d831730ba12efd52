"""Rules for elementwise operators."""

import numpy as np

from .builder import ANY, BOOL, F32, FLOATS, I8, I32, I64, INTEGERS, NUMBERS, U8, Builder, rule
from .case import Value
from .oracle import Rejected

SMOOTH = "Tanh Sigmoid Exp Erf Sin Cos Atan Sinh Cosh Asinh Softplus Softsign Selu Mish HardSwish".split()  # noqa: SIM905


def activate(g: Builder, x: Value) -> Value:
    """One of the activations that follow a layer, spelled as exporters spell it."""
    match g.choice(["Relu", "Relu", "Relu", "Clip", "LeakyRelu", "Elu", "HardSigmoid", "PRelu", "swish", "gelu", ""]):
        case "Relu":
            return g.exact("Relu", x)
        case "Clip":
            low, high = g.choice([(0, 6), (-1, 1), (None, 0.5), (0.25, None)])
            return g.exact("Clip", x, *(None if end is None else g.constant(end, x.dtype) for end in (low, high)))
        case "LeakyRelu" | "Elu" | "HardSigmoid" as op_type:
            return g.rounds(op_type, x, alpha=g.choice([None, 0.1, 0.5, 1.5]))
        case "PRelu":
            return g.rounds("PRelu", x, g.weights(x.dtype, *(a if a == b else 1 for a, b in x.extents[1:])))
        case "swish":
            return g.rounds("Mul", x, g.rounds("Sigmoid", x))
        case "gelu":
            return gelu(g, x)
    return g.rounds(g.choice(SMOOTH), x)


def gelu(g: Builder, x: Value) -> Value:
    if g.opset >= 20 and g.chance(0.5):
        return g.rounds("Gelu", x, approximate=g.choice(["none", "tanh"]))
    changed = g.choice(["", "", "", "root", "one", "half", "operand"])
    root = g.constant(1.5 if changed == "root" else 2**0.5, x.dtype)
    gate = g.rounds("Erf", g.rounds("Div", x, root))
    gate = g.rounds("Add", gate, g.constant(1.1 if changed == "one" else 1, x.dtype))
    product = g.rounds("Mul", g.like(x) if changed == "operand" else x, gate)
    return g.rounds("Mul", product, g.constant(0.55 if changed == "half" else 0.5, x.dtype))


@rule(5)
def activation(g: Builder) -> Value:
    return activate(g, g.pick(FLOATS))


@rule(4)
def smooth_function(g: Builder) -> Value:
    return g.rounds(g.choice(SMOOTH), g.pick(FLOATS))


@rule(2)
def function_with_a_domain(g: Builder) -> Value:
    x = g.pick(FLOATS)
    if g.chance(0.3):
        inside = g.exact("Clip", x, g.constant(-0.9, x.dtype), g.constant(0.9, x.dtype))
        return g.rounds(g.choice(["Asin", "Acos", "Atanh", "Tan"]), inside)
    positive = g.rounds("Add", g.exact("Abs", x), g.constant(1.25, x.dtype))
    op_type = g.choice(["Sqrt", "Log", "Reciprocal", "Acosh", "Pow"])
    return g.rounds(op_type, positive, g.partner(x) if op_type == "Pow" else None)


@rule(3)
def exact_function(g: Builder) -> Value:
    op_type = g.choice(["Neg", "Abs", "Identity", "Floor", "Ceil", "Round", "Sign"])
    if op_type in ("Neg", "Abs", "Identity"):
        return g.exact(op_type, g.pick([*NUMBERS, I8]))
    return g.jumps(op_type, g.pick(NUMBERS if op_type == "Sign" else FLOATS))


@rule(12)
def arithmetic(g: Builder) -> Value:
    x = g.pick([*FLOATS, *FLOATS, *INTEGERS])
    op_type = g.choice(["Add", "Add", "Sub", "Mul", "Mul", "Min", "Max", "Sum", "Mean"])
    others = [g.partner(x) for _ in range(g.between(1, 2) if op_type in ("Min", "Max", "Sum") else 1)]
    return (g.exact if op_type in ("Min", "Max") else g.rounds)(op_type, *g.shuffled([x, *others]))


@rule(3)
def division(g: Builder) -> Value:
    x = g.pick([*FLOATS, *INTEGERS])
    divisor = g.partner(x)
    if any((np.abs(array) < 0.2).any() for array in divisor.arrays):
        divisor = g.constant(g.choice([2, 3, 7] if x.dtype.kind == "u" else [2, 3, -3, -1, 8]), x.dtype)
    if g.chance(0.6):
        return g.rounds("Div", x, divisor)
    return g.jumps("Mod", x, divisor, fmod=1 if x.dtype.kind == "f" else g.between(0, 1))


@rule(1)
def power(g: Builder) -> Value:
    x = g.pick(NUMBERS)
    exponents = [0, 1, 2, 2, 3, -1, -2] if x.dtype.kind == "f" else [0, 1, 2, 3]
    return g.rounds("Pow", x, g.steady(g.choice(exponents), g.choice([I64, x.dtype])))


@rule(3)
def comparison(g: Builder) -> Value:
    x = g.pick(NUMBERS)
    return g.jumps(g.choice(["Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Equal"]), x, g.partner(x))


@rule(2)
def logic(g: Builder) -> Value:
    x = g.pick([BOOL])
    op_type = g.choice(["And", "Or", "Xor", "Not"])
    return g.exact(op_type, x, None if op_type == "Not" else g.partner(x))


@rule(1)
def bits(g: Builder) -> Value:
    x = g.pick(INTEGERS)
    if x.dtype.kind == "u" and g.chance(0.5):
        return g.exact("BitShift", x, g.constant(g.between(0, 7), x.dtype), direction=g.choice(["LEFT", "RIGHT"]))
    op_type = g.choice(["BitwiseAnd", "BitwiseOr", "BitwiseXor", "BitwiseNot"])
    return g.exact(op_type, x, None if op_type == "BitwiseNot" else g.partner(x))


@rule(3)
def selection(g: Builder) -> Value:
    x = g.pick(NUMBERS)
    return g.exact("Where", g.partner(x, BOOL), *g.shuffled([x, g.partner(x)]))


@rule(4)
def casts(g: Builder) -> Value:
    x = g.pick()
    for _ in range(g.between(1, 3)):
        dtype = g.choice(ANY)
        if x.dtype.kind == "f" and dtype.kind in "iu":
            limits = np.iinfo(dtype)
            if any(((array < limits.min) | (array > limits.max)).any() for array in x.arrays):
                raise Rejected("ONNX leaves the result undefined")
        x = g.cast(x, dtype)
    return x


@rule(1)
def through_float16(g: Builder) -> Value:
    x = g.pick([F32])
    if not x.exact:
        raise Rejected("one step of float16 is as large as the tolerance")
    half = g.cast(x, np.dtype("float16"))
    return g.exact("Mul", g.exact("Sub", g.cast(half, F32), x), g.constant(1024, F32))


def fake_quantize(g: Builder, x: Value) -> Value:
    dtype, axis = g.choice([I8, U8]), g.axis(x) if x.rank and g.chance(0.4) else None
    shape = [] if axis is None else [g.fixed_extent(x, axis)]
    # With powers of two, dividing and multiplying by the reciprocal are the same, and ties are real.
    scale = g.steady(2.0 ** g.generator().integers(-6, 0, shape), F32)
    zero_point = g.weights(dtype, *shape) if g.chance(0.6) else g.constant(np.zeros(shape), dtype)
    return g.exact(
        "DequantizeLinear", g.jumps("QuantizeLinear", x, scale, zero_point, axis=axis), scale, zero_point, axis=axis
    )


@rule(2)
def quantization(g: Builder) -> Value:
    if g.chance(0.2):
        return g.rounds("DequantizeLinear", g.pick([I8, U8, I32], empty=False), g.positive(F32))
    return fake_quantize(g, g.pick([F32], empty=False))
