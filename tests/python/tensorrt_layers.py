"""Each kind of layer, against ONNX Runtime running nodes that were written for the purpose.

test_tensorrt.py runs this in a process that has a driver. Arguments choose cases by the start of their names.
"""

import sys
from types import SimpleNamespace

import numpy as np
import onnx.parser
from harness import onnxruntime_outputs
from onnx import numpy_helper
from tensorrt_scripts import built, infer_by_name, logger, start

import ferrule.tensorrt as trt

rng = np.random.default_rng(0)
Act, Element, Reduce, Matrix = trt.ActivationType, trt.ElementWiseOperation, trt.ReduceOperation, trt.MatrixOperation


def normal(*shape):
    return rng.standard_normal(shape, np.float32)


def whole(*numbers, dtype=np.int32):
    return np.array(numbers[0] if len(numbers) == 1 else numbers, dtype)


corners = rng.random((2, 6, 2), np.float32)
INPUTS = {
    **{"x": normal(2, 4, 5, 6), "z": normal(2, 4, 5, 6), "m": normal(2, 3, 4), "trips": whole(3)},
    **{"boxes": np.concatenate([corners, corners + 0.5], 2), "scores": rng.random((2, 6, 2), np.float32)},
}
CONSTANTS = {
    **{"w": normal(4, 2, 3, 3), "b": normal(4), "fc": normal(3, 120), "square": normal(1, 4, 4), "row": normal(1, 4)},
    **{"gain": normal(1, 4, 1, 1), "shift": normal(1, 4, 1, 1), "width": normal(1, 1, 1, 6), "step": np.float32(0.02)},
    **{"grid": normal(2, 3, 3, 2), "picks": whole(2, 0), "each": whole([[2, 0], [1, 1]]), "lengths": whole(2, 3)},
    **{"places": rng.permuted(np.broadcast_to(whole(0, 1, 2, 3), (2, 3, 4)), axis=2), "pair": normal(2, 4)},
    **{"bounds": whole([[[1], [2], [4]], [[3], [4], [2]]]), "one": whole(1), "axes": whole([1]), "four": whole(4)},
    **{"cells": whole([[0, 1], [1, 2]]), "off_on": normal(2), "half": np.float32(0.5), "mask": normal(1, 1, 5, 5)},
    **{"cosines": normal(2, 5, 3), "sines": normal(2, 5, 3), "update": normal(2, 4, 2, 6), "written": whole(1, 3)},
    **{"experts": whole([[[0], [1], [1]], [[1], [0], [0]]]), "shares": normal(2, 3, 1), "gates": normal(2, 4, 4)},
    **{"W": normal(1, 8, 4), "R": normal(1, 8, 2), "steps": rng.random(4, np.float32) * 0.02 + 0.01},
}
W = SimpleNamespace(**CONSTANTS)


def having(layer, *inputs, **fields):
    """`inputs` are pairs of an index and a tensor."""
    for index, tensor in inputs:
        layer.set_input(index, tensor)
    for name, value in fields.items():
        setattr(layer, name, value)
    return layer


def out(layer):
    return layer.get_output(0)


def ints(*numbers):
    return f"Constant<value_ints = {list(numbers)}>()"


def scan(n, t):
    loop = n.add_loop()
    loop.add_trip_limit(t.trips, trt.TripLimit.COUNT)
    total = loop.add_recurrence(t.pair)
    after = out(n.add_elementwise(out(total), out(loop.add_iterator(t.m, 1, reverse=True)), Element.SUM))
    total.set_input(1, after)
    rows = having(loop.add_loop_output(after, trt.LoopOutput.CONCATENATE, 1), (1, t.four))
    return [loop.add_loop_output(out(total), trt.LoopOutput.LAST_VALUE), rows]


def count_up(n, t):
    loop = n.add_loop()
    number = loop.add_recurrence(t.one)
    loop.add_trip_limit(out(n.add_elementwise(out(number), t.trips, Element.LESS)), trt.TripLimit.WHILE)
    number.set_input(1, out(n.add_elementwise(out(number), out(number), Element.SUM)))
    return loop.add_loop_output(out(number), trt.LoopOutput.LAST_VALUE)


def branches(n, t):
    choice = n.add_if_conditional()
    choice.set_condition(out(n.add_elementwise(t.trips, t.four, Element.GREATER)))
    inner = out(choice.add_input(t.m))
    return choice.add_output(out(n.add_unary(inner, trt.UnaryOperation.NEG)), out(n.add_activation(inner, Act.TANH)))


def lstm(n, t):
    layer, kinds = n.add_rnn_v2(t.m, 1, 2, 3, trt.RNNOperation.LSTM), trt.RNNGateType
    for index, gate in enumerate((kinds.INPUT, kinds.OUTPUT, kinds.FORGET, kinds.CELL)):
        for is_w, weights in ((True, W.W), (False, W.R)):
            layer.set_weights_for_gate(0, gate, is_w, weights[0, 2 * index : 2 * index + 2])
            layer.set_bias_for_gate(0, gate, is_w, np.zeros(2, np.float32))
    return [out(layer)]


def mixture(n, t):
    layer = n.add_moe(t.m, t.experts, t.shares)
    layer.set_gated_weights(t.gates, t.gates, t.gates, trt.MoEActType.SILU)
    return layer


def blocks(n, t):
    layer = n.add_dynamic_quantize(t.m, 2, 4, trt.fp8, trt.float32)
    return n.add_dequantize(layer.get_output(0), layer.get_output(1), trt.float32)


def asserted(n, t):
    n.add_assertion(out(n.add_elementwise(t.trips, t.four, Element.LESS)), "too many trips")
    return n.add_identity(t.m)


def activations(n, t):
    kinds = [kind for kind in Act if kind != Act.SCALED_TANH]
    layers = [having(n.add_activation(t.m, kind), alpha=0.25, beta=1.0) for kind in kinds]
    return n.add_concatenation([out(layer) for layer in layers])


def unaries(n, t):
    positive = out(n.add_activation(t.m, Act.SIGMOID))
    return n.add_concatenation([out(n.add_unary(positive, trt.UnaryOperation[name.upper()])) for name in UNARIES])


def joined(calls):
    names = [f"part{index}" for index in range(len(calls))]
    nodes = " ".join(f"{name} = {call}" for name, call in zip(names, calls, strict=True))
    return f"{nodes} y = Concat<axis = 0>({', '.join(names)})"


UNARIES = ["Exp", "Log", "Sqrt", "Abs", "Neg", "Sin", "Cos", "Tan", "Asin", "Atanh", "Ceil", "Erf", "Sign", "Round"]
BINARIES = {Element.SUM: "Add", Element.PROD: "Mul", Element.MAX: "Max", Element.MIN: "Min", Element.DIV: "Div"}
# From a name to what adds the layers, and to nodes that give the same as y, y1 and so on.
CASES = {
    "convolution": (
        lambda n, t: having(
            n.add_convolution_nd(t.x, 4, (3, 3), W.w, W.b),
            num_groups=2,
            stride_nd=(2, 1),
            pre_padding=(1, 0),
            post_padding=(0, 2),
        ),
        "y = Conv<group = 2, strides = [2, 1], pads = [1, 0, 0, 2]>(x, w, b)",
    ),
    "deconvolution": (
        lambda n, t: having(n.add_deconvolution_nd(t.x, 2, (3, 3), W.w), stride_nd=(2, 2), padding_nd=(1, 1)),
        "y = ConvTranspose<strides = [2, 2], pads = [1, 1, 1, 1]>(x, w)",
    ),
    "fully_connected": (
        lambda n, t: n.add_fully_connected(t.x, 3, W.fc),
        f"f = Flatten(x) g = Gemm<transB = 1>(f, fc) a = {ints(2, 3)} y = Unsqueeze(g, a)",
    ),
    "pooling": (
        lambda n, t: [
            having(n.add_pooling_nd(t.x, trt.PoolingType.AVERAGE, (3, 3)), padding_nd=(1, 1)),
            having(
                n.add_pooling(t.x, trt.PoolingType.MAX, (2, 2)), stride=(2, 2), padding_mode=trt.PaddingMode.SAME_UPPER
            ),
        ],
        """y = AveragePool<kernel_shape = [3, 3], pads = [1, 1, 1, 1]>(x)
        y1 = MaxPool<kernel_shape = [2, 2], strides = [2, 2], auto_pad = "SAME_UPPER">(x)""",
    ),
    "lrn": (lambda n, t: n.add_lrn(t.x, 3, 0.5, 0.6, 2), "y = LRN<size = 3, alpha = 0.5, beta = 0.6, bias = 2.0>(x)"),
    "padding": (
        lambda n, t: n.add_padding_nd(t.x, (1, -1), (0, 2)),
        f"p = {ints(0, 0, 1, -1, 0, 0, 0, 2)} y = Pad(x, p)",
    ),
    "resize": (
        lambda n, t: [
            having(n.add_resize(t.x), scales=(1, 1, 2, 2)),
            having(n.add_resize(t.x), shape=(2, 4, 7, 4), resize_mode=trt.ResizeMode.LINEAR, align_corners=True),
        ],
        f"""a = {ints(2, 4, 10, 12)} c = {ints(2, 4, 7, 4)}
        y = Resize<coordinate_transformation_mode = "asymmetric", nearest_mode = "floor">(x, , , a)
        y1 = Resize<mode = "linear", coordinate_transformation_mode = "align_corners">(x, , , c)""",
    ),
    "grid_sample": (lambda n, t: n.add_grid_sample(t.x, t.grid), "y = GridSample(x, grid)"),
    "activation": (
        activations,
        "low = Constant<value_float = 0.25>() high = Constant<value_float = 1.0>() "
        + joined(
            [
                *("Relu(m)", "Sigmoid(m)", "Tanh(m)", "LeakyRelu<alpha = 0.25>(m)", "Elu<alpha = 0.25>(m)"),
                *("Selu<alpha = 0.25, gamma = 1.0>(m)", "Softsign(m)", "Softplus(m) part = Mul(part7, low)"),
                *("Clip(m, low, high)", "HardSigmoid<alpha = 0.25, beta = 1.0>(m)"),
                *("ThresholdedRelu<alpha = 0.25>(m)", "Gelu(m)", 'Gelu<approximate = "tanh">(m)'),
            ]
        ).replace(" part7,", " part,"),
    ),
    "unary": (unaries, "p = Sigmoid(m) " + joined([f"{name}(p)" for name in UNARIES])),
    "elementwise": (
        lambda n, t: having(n.add_concatenation([out(n.add_elementwise(t.x, t.gain, op)) for op in BINARIES]), axis=0),
        joined([f"{name}(x, gain)" for name in BINARIES.values()]),
    ),
    "parametric_relu": (lambda n, t: n.add_parametric_relu(t.x, t.gain), "y = PRelu(x, gain)"),
    "select": (
        lambda n, t: n.add_select(out(n.add_elementwise(t.x, t.z, Element.LESS)), t.x, t.gain),
        "c = Less(x, z) y = Where(c, x, gain)",
    ),
    "scale": (
        lambda n, t: n.add_scale(t.x, trt.ScaleMode.CHANNEL, W.shift, W.gain, np.full(4, 2, np.float32)),
        "p = Mul(x, gain) s = Add(p, shift) y = Mul(s, s)",
    ),
    "cast": (lambda n, t: n.add_cast(t.x, trt.int32), "y = Cast<to = 6>(x)"),
    "assertion": (asserted, "y = Identity(m)"),
    "quantize": (
        lambda n, t: having(n.add_dequantize(out(having(n.add_quantize(t.x, t.steps), axis=1)), t.steps), axis=1),
        "q = QuantizeLinear<output_dtype = 3>(x, steps) y = DequantizeLinear(q, steps)",
    ),
    "dynamic_quantize": (
        blocks,
        f"""a = Abs(m) last = {ints(2)} most = ReduceMax(a, last) top = Constant<value_float = 448.0>()
        s = Div(most, top) d = Div(m, s) q = Cast<to = 17>(d) f = Cast<to = 1>(q) y = Mul(f, s)""",
    ),
    "shape": (lambda n, t: n.add_shape(t.x), "y = Shape(x)"),
    "fill": (
        lambda n, t: having(n.add_fill((7,), trt.FillOperation.LINSPACE), alpha=0.5, beta=0.5),
        "end = Cast<to = 1>(four) y = Range(half, end, half)",
    ),
    "one_hot": (
        lambda n, t: n.add_one_hot(t.places, t.off_on, t.four, 1),
        "p = Cast<to = 7>(places) d = Cast<to = 7>(four) y = OneHot<axis = 1>(p, d, off_on)",
    ),
    "shuffle": (
        lambda n, t: having(
            n.add_shuffle(t.x), first_transpose=(0, 2, 3, 1), reshape_dims=(0, -1, 8), second_transpose=(2, 0, 1)
        ),
        f"""a = Transpose<perm = [0, 2, 3, 1]>(x) s = {ints(2, 15, 8)}
        r = Reshape(a, s) y = Transpose<perm = [2, 0, 1]>(r)""",
    ),
    "squeeze": (
        lambda n, t: [n.add_unsqueeze(t.m, t.axes), n.add_squeeze(t.width, t.axes)],
        f"a = {ints(1)} y = Unsqueeze(m, a) y1 = Squeeze(width, a)",
    ),
    "slice": (
        lambda n, t: [
            n.add_slice(t.m, (0, 2, 1), (2, 3, 2), (1, -1, 2)),
            having(n.add_slice(t.m, (0, -1, 0), (2, 5, 6), (1, 1, 1)), mode=trt.SampleMode.REFLECT),
            having(n.add_slice(t.m, (0, 0, -2), (2, 3, 5), (1, 1, 1)), (4, t.half), mode=trt.SampleMode.FILL),
        ],
        f"""a = {ints(0, 2, 1)} e = {ints(2, -9, 4)} s = {ints(1, -1, 2)} y = Slice(m, a, e, , s)
        p = {ints(0, 1, 0, 0, 1, 2)} y1 = Pad<mode = "reflect">(m, p)
        q = {ints(0, 0, 2, 0, 0, -1)} y2 = Pad(m, q, half)""",
    ),
    "reverse_sequence": (
        lambda n, t: having(n.add_reverse_sequence(t.m, t.lengths), batch_axis=0, sequence_axis=1),
        "l = Cast<to = 7>(lengths) y = ReverseSequence<batch_axis = 0, time_axis = 1>(m, l)",
    ),
    "gather": (
        lambda n, t: [
            n.add_gather(t.m, t.picks, 1),
            having(n.add_gather_v2(t.m, t.places, trt.GatherMode.ELEMENT), axis=2),
            n.add_gather_v2(t.m, t.cells, trt.GatherMode.ND),
            having(n.add_gather(t.m, t.each, 1), num_elementwise_dims=1),
        ],
        f"""y = Gather<axis = 1>(m, picks) y1 = GatherElements<axis = 2>(m, places)
        c = Cast<to = 7>(cells) y2 = GatherND(m, c)
        a = {ints(2)} e = Cast<to = 7>(each) u = Unsqueeze(e, a) y3 = GatherND<batch_dims = 1>(m, u)""",
    ),
    "scatter": (
        lambda n, t: [
            having(n.add_scatter(t.m, t.places, t.m, trt.ScatterMode.ELEMENT), axis=2),
            n.add_scatter(t.m, t.cells, t.pair, trt.ScatterMode.ND),
        ],
        "y = ScatterElements<axis = 2>(m, places, m) c = Cast<to = 7>(cells) y1 = ScatterND(m, c, pair)",
    ),
    "non_zero": (
        lambda n, t: n.add_non_zero(out(n.add_activation(t.m, Act.RELU)), trt.int64),
        "r = Relu(m) y = NonZero(r)",
    ),
    "reduce": (
        lambda n, t: [n.add_reduce(t.x, Reduce.AVG, 0b1010, True), n.add_reduce(t.m, Reduce.MAX, 0b10, False)],
        f"a = {ints(1, 3)} y = ReduceMean(x, a) c = {ints(1)} y1 = ReduceMax<keepdims = 0>(m, c)",
    ),
    "softmax": (lambda n, t: n.add_softmax(t.x), "y = Softmax<axis = 1>(x)"),
    "ragged_softmax": (
        lambda n, t: n.add_ragged_softmax(t.m, t.bounds),
        """zero = Sub(one, one) r = Range(zero, four, one) c = Less(r, bounds) low = Constant<value_float = -999.0>()
        s = Where(c, m, low) y = Softmax(s)""",
    ),
    "cumulative": (
        lambda n, t: n.add_cumulative(t.m, t.one, trt.CumulativeOperation.SUM, True, True),
        "y = CumSum<exclusive = 1, reverse = 1>(m, one)",
    ),
    "normalization": (
        lambda n, t: [
            n.add_normalization(t.x, t.width, t.width, 0b1000),
            having(n.add_normalization_v2(t.x, t.gain, t.shift, 0b1100), num_groups=2),
        ],
        f"""flat = {ints(-1)} v = Reshape(width, flat) y = LayerNormalization(x, v, v)
        g = Reshape(gain, flat) s = Reshape(shift, flat) y1 = GroupNormalization<num_groups = 2>(x, g, s)""",
    ),
    "topk": (
        lambda n, t: n.add_topk(t.x, trt.TopKOperation.MIN, 2, 0b100),
        f"k = {ints(2)} y, i = TopK<axis = 2, largest = 0>(x, k) y1 = Cast<to = 6>(i)",
    ),
    "nms": (
        lambda n, t: [out(having(n.add_nms(t.boxes, t.scores, t.four, trt.int64), (3, t.half)))],
        f"""s = Transpose<perm = [0, 2, 1]>(scores) most = {ints(4)} found = NonMaxSuppression(boxes, s, most, half)
        score = GatherND(s, found) first = Constant<value_int = 0>() i = Gather<axis = 1>(found, first)
        picture = Cast<to = 1>(i) key = Sub(score, picture) k = Shape(key) v, order = TopK(key, k)
        y = Gather(found, order)""",
    ),
    "matrix_multiply": (
        lambda n, t: [
            n.add_matrix_multiply(t.m, Matrix.NONE, t.square, Matrix.TRANSPOSE),
            n.add_matrix_multiply(t.m, Matrix.NONE, t.row, Matrix.VECTOR),
        ],
        f"s = Transpose<perm = [0, 2, 1]>(square) y = MatMul(m, s) a = {ints(0)} v = Squeeze(row, a) y1 = MatMul(m, v)",
    ),
    "einsum": (lambda n, t: n.add_einsum([t.m, t.pair], "bij,bj->ib"), 'y = Einsum<equation = "bij,bj->ib">(m, pair)'),
    "attention": (
        lambda n, t: having(n.add_attention(t.x, t.z, t.z, trt.AttentionNormalizationOp.SOFTMAX, False), mask=t.mask),
        "k = Transpose<perm = [0, 1, 3, 2]>(z) s = MatMul(x, k) a = Add(s, mask) p = Softmax(a) y = MatMul(p, z)",
    ),
    "rotary_embedding": (
        lambda n, t: n.add_rotary_embedding(t.x, t.cosines, t.sines, True, 0),
        "y = RotaryEmbedding<interleaved = 1>(x, cosines, sines)",
    ),
    "kv_cache_update": (
        lambda n, t: n.add_kv_cache_update(t.x, t.update, t.written, trt.KVCacheMode.LINEAR),
        f"""r = {ints(1, 2, 3, 4)} s = {ints(2, 1, 2, 1)} p = Reshape(r, s) all = Shape(update) i = Expand(p, all)
        y = ScatterElements<axis = 2>(x, i, update)""",
    ),
    "moe": (
        mixture,
        f"""a = {ints(2)} own = Gather(gates, experts) rows = Unsqueeze(m, a) e = Squeeze(own, a) h = MatMul(rows, e)
        s = Sigmoid(h) g = Mul(s, h) u = Mul(g, h) d = MatMul(u, e) f = Squeeze(d, a) y = Mul(f, shares)""",
    ),
    "rnn_v2": (
        lstm,
        f"""s = Transpose<perm = [1, 0, 2]>(m) h = LSTM<hidden_size = 2>(s, W, R) a = {ints(1)} f = Squeeze(h, a)
        y = Transpose<perm = [1, 0, 2]>(f)""",
    ),
    "loop": (
        scan,
        f"""back = {ints(2, 1, 0)} r = Gather<axis = 1>(m, back) c = CumSum(r, one) a = {ints(1)} u = Unsqueeze(pair, a)
        all = Add(c, u) last = Constant<value_int = 2>() y = Gather<axis = 1>(all, last)
        p = {ints(0, 0, 0, 0, 1, 0)} y1 = Pad(all, p)""",
    ),
    "loop_while": (count_up, "y = Identity(four)"),
    "conditional": (branches, "y = Tanh(m)"),
}


def reference(nodes, count):
    outputs = ", ".join(f"y{index or ''}" for index in range(count))
    model = onnx.parser.parse_model(f'<ir_version: 11, opset_import: ["": 23]> case () => ({outputs}) {{ {nodes} }}')
    for output in model.graph.output:
        output.ClearField("type")
    model.graph.initializer.extend(
        numpy_helper.from_array(np.asarray(x), name) for name, x in (INPUTS | CONSTANTS).items()
    )
    return onnxruntime_outputs(model, {})


def outputs_of(result):
    for item in result if isinstance(result, list) else [result]:
        yield from [item] if isinstance(item, trt.ITensor) else map(item.get_output, range(item.num_outputs))


def check(chosen):
    builder = trt.Builder(logger)
    network, config = builder.create_network(), builder.create_builder_config()
    tensors = {name: network.add_input(name, trt.Weights(x).dtype, x.shape) for name, x in INPUTS.items()}
    tensors |= {name: out(network.add_constant(x.shape, x)) for name, x in CONSTANTS.items()}
    wanted = {}
    for name in chosen:
        add, nodes = CASES[name]
        outputs = list(outputs_of(add(network, SimpleNamespace(**tensors))))
        for index, (tensor, y) in enumerate(zip(outputs, reference(nodes, len(outputs)), strict=True)):
            assert tensor.dtype == trt.Weights(y).dtype, name
            assert all(own in (-1, extent) for own, extent in zip(tensor.shape, y.shape, strict=True)), name
            assert -1 not in tensor.shape or name in ("nms", "non_zero"), name
            tensor.name = f"{name} {index}"
            network.mark_output(tensor)
            wanted[tensor.name] = y
    config.clear_flag(trt.BuilderFlag.TF32)
    config.builder_optimization_level = 0
    got = infer_by_name(built(builder, network, config), INPUTS)
    for name, y in wanted.items():
        np.testing.assert_allclose(got[name], y, 1e-4, 1e-5, err_msg=name, strict=True)
    return {layer.type for layer in network}


if __name__ == "__main__":
    start()
    kinds = check([name for name in CASES if name.startswith(tuple(sys.argv[1:] or [""]))])
    print("not covered:", *(kind.name for kind in trt.LayerType if kind not in kinds))
