"""Tensors and layers. What a layer means is the C API's affair: here each field is one of its attributes."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from .._native import INPUT, OUTPUT, library
from ..errors import Error
from . import _enums as e
from ._attributes import Field, Part, from_attribute, layer_weights, number, only, reals, text, to_attribute
from ._basics import Dims, Permutation, Sealed, Weights, index_of
from ._enums import DataType, LayerType

if TYPE_CHECKING:
    from ._network import INetworkDefinition


class ITensor(Part):
    _getter, _setter = library.ferrule_value_get, library.ferrule_value_set
    dtype, allowed_formats = Field(DataType, "type"), Field(int, "formats")
    is_network_input = property(lambda self: bool(self._get("is_input")))
    is_network_output = property(lambda self: bool(self._get("is_output")))
    broadcast_across_batch = only(False, "broadcast_across_batch")
    is_shape_tensor = property(lambda self: bool(self._get("is_shape_tensor")))
    is_execution_tensor = True

    @property
    def shape(self) -> Dims:
        return Dims(self._get("shape") or ())

    @shape.setter
    def shape(self, shape: Sequence[int]) -> None:
        if self.is_network_input:
            self._set("shape", Dims(shape))
        elif self.shape != Dims(shape):
            self._network._refuse(f"setting the shape of '{self.name}', which is not an input,")

    @property
    def location(self) -> e.TensorLocation:
        return e.TensorLocation.DEVICE

    @location.setter
    def location(self, location: e.TensorLocation) -> None:
        """TensorRT 10 decides a tensor's location by itself too."""
        if location == e.TensorLocation.HOST:
            self._network._warn(f"'{self.name}' is in host memory only if a profile gives its values")

    @property
    def dynamic_range(self) -> tuple[float, ...] | None:
        return tuple(self._get("range") or ()) or None

    @dynamic_range.setter
    def dynamic_range(self, ends: Sequence[float]) -> None:
        self.set_dynamic_range(*ends)

    def set_dynamic_range(self, min: float, max: float) -> bool:
        return self._set("range", reals((min, max)))

    def reset_dynamic_range(self) -> None:
        self._set("range", None)

    def set_dimension_name(self, index: int, name: str | None) -> None:
        names = [self.get_dimension_name(axis) or "" for axis in range(len(self.shape))]
        names[index] = name or ""
        self._set("axis_names", names)

    def get_dimension_name(self, index: int) -> str | None:
        return dict(enumerate(self._get("axis_names") or ())).get(index) or None


class ILayer(Part):
    """One that came from ONNX has the nearest type, and that type's operation, but no other attribute of it."""

    _getter, _setter = library.ferrule_layer_get, library.ferrule_layer_set
    _kind: ClassVar[str]  # the C API's
    metadata, precision = Field(text), Field(DataType)
    num_ranks = only(1, "num_ranks")
    num_inputs = property(lambda self: self._network._count(library.ferrule_layer_value_count, self._pointer, INPUT))
    num_outputs = property(lambda self: self._network._count(library.ferrule_layer_value_count, self._pointer, OUTPUT))
    precision_is_set = property(lambda self: self._get("precision") is not None)

    def __init_subclass__(cls, kind: str = "") -> None:
        super().__init_subclass__()
        cls._kind = kind

    def _get(self, name: str) -> Any:
        try:
            return self._network._native.get(self._getter, self._pointer, name)
        except Error as error:
            raise AttributeError(str(error)) from None

    def __dir__(self) -> list[str]:
        """Tools print whatever this lists."""
        return [name for name in super().__dir__() if name[0] != "_" and hasattr(self, name)]

    @property
    def type(self) -> Any:
        kind = self._network._plugin_kinds.get(self._pointer) or self._get("kind")
        return LayerType["ATTENTION_OUTPUT" if kind == "attention" else kind.upper()]

    def get_input(self, index: int) -> ITensor | None:
        return self._network._tensor(library.ferrule_layer_value, self._pointer, INPUT, index)

    def get_output(self, index: int) -> ITensor | None:
        return self._network._tensor(library.ferrule_layer_value, self._pointer, OUTPUT, index)

    def set_input(self, index: int, tensor: ITensor) -> bool:
        network, value = self._network, self._network._values([tensor])[0]
        return network._changes(
            network._native.call, library.ferrule_layer_set_input, self._pointer, index_of(index), value
        )

    def reset_precision(self) -> None:
        self._set("precision", None)

    def set_output_type(self, index: int, dtype: DataType) -> None:
        self._set(f"output_type.{index}", to_attribute(DataType, dtype))

    def get_output_type(self, index: int) -> DataType:
        asked, output = self._get(f"output_type.{index}"), self.get_output(index)
        dtype: DataType = output.dtype if output and not asked else from_attribute(DataType, asked)
        return dtype

    def output_type_is_set(self, index: int) -> bool:
        return self._get(f"output_type.{index}") is not None

    def reset_output_type(self, index: int) -> None:
        self._set(f"output_type.{index}", None)


def operand(index: int) -> property:
    return property(lambda layer: layer.get_input(index), lambda layer, tensor: layer.set_input(index, tensor))


# ---- Windows. The names without "_nd" are TensorRT 8's. ----


class _WindowLayer(ILayer):
    stride_nd, padding_nd, pre_padding, post_padding = Field(Dims), Field(Dims), Field(Dims), Field(Dims)
    stride, padding, padding_mode = Field(Dims, "stride_nd"), Field(Dims, "padding_nd"), Field(e.PaddingMode)


class _FilterLayer(_WindowLayer):
    num_output_maps, num_groups, kernel, bias = Field(int), Field(int), Field(Weights), Field(Weights)
    kernel_size_nd, dilation_nd = Field(Dims), Field(Dims)
    kernel_size, dilation = Field(Dims, "kernel_size_nd"), Field(Dims, "dilation_nd")


class IConvolutionLayer(_FilterLayer, kind="convolution"): ...


class IDeconvolutionLayer(_FilterLayer, kind="deconvolution"): ...


class IFullyConnectedLayer(ILayer, kind="fully_connected"):
    num_output_channels, kernel, bias = Field(int), Field(Weights), Field(Weights)


class IPoolingLayer(_WindowLayer, kind="pooling"):
    type: Any = Field(e.PoolingType, "pooling_type")
    window_size_nd, window_size = Field(Dims), Field(Dims, "window_size_nd")
    blend_factor, average_count_excludes_padding = Field(float), Field(bool)


class ILRNLayer(ILayer, kind="lrn"):
    window_size, alpha, beta, k = Field(int), Field(float), Field(float), Field(float)


class IPaddingLayer(ILayer, kind="padding"):
    pre_padding_nd, post_padding_nd = Field(Dims), Field(Dims)
    pre_padding, post_padding = Field(Dims, "pre_padding_nd"), Field(Dims, "post_padding_nd")


class IResizeLayer(ILayer, kind="resize"):
    shape, scales, resize_mode = Field(Dims), Field(reals), Field(e.InterpolationMode)
    coordinate_transformation, nearest_rounding = Field(e.ResizeCoordinateTransformation), Field(e.ResizeRoundMode)
    selector_for_single_pixel, exclude_outside, cubic_coeff = Field(e.ResizeSelector), Field(bool), Field(float)
    align_corners = property(
        lambda self: self.coordinate_transformation == e.ResizeCoordinateTransformation.ALIGN_CORNERS,
        lambda self, align: self._set("coordinate_transformation", "align_corners" if align else "asymmetric"),
    )


class IGridSampleLayer(ILayer, kind="grid_sample"):
    interpolation_mode, align_corners, sample_mode = Field(e.InterpolationMode), Field(bool), Field(e.SampleMode)


# ---- Elements ----


class IActivationLayer(ILayer, kind="activation"):
    type: Any = Field(e.ActivationType, "activation_type")
    alpha, beta = Field(float), Field(float)


class IUnaryLayer(ILayer, kind="unary"):
    op = Field(e.UnaryOperation)


class IElementWiseLayer(ILayer, kind="elementwise"):
    op = Field(e.ElementWiseOperation)


class IParametricReLULayer(ILayer, kind="parametric_relu"): ...


class ISelectLayer(ILayer, kind="select"): ...


class IScaleLayer(ILayer, kind="scale"):
    mode, channel_axis = Field(e.ScaleMode), Field(int)
    shift, scale, power = Field(Weights), Field(Weights), Field(Weights)


class IIdentityLayer(ILayer, kind="identity"): ...


class ICastLayer(ILayer, kind="cast"):
    to_type = Field(DataType)


class IAssertionLayer(ILayer, kind="assertion"):
    message = Field(text)


class _QuantizationLayer(ILayer):
    axis, to_type, block_shape = Field(int), Field(DataType), Field(Dims)


class IQuantizeLayer(_QuantizationLayer, kind="quantize"): ...


class IDequantizeLayer(_QuantizationLayer, kind="dequantize"): ...


class IDynamicQuantizeLayer(_QuantizationLayer, kind="dynamic_quantize"):
    block_size, scale_type = Field(int), Field(DataType)


# ---- Making and moving ----


class IConstantLayer(ILayer, kind="constant"):
    shape, weights = Field(Dims), Field(Weights)


class IShapeLayer(ILayer, kind="shape"): ...


class IFillLayer(ILayer, kind="fill"):
    shape, operation, to_type = Field(Dims), Field(e.FillOperation), Field(DataType)
    alpha, beta = Field(number), Field(number)

    def is_alpha_beta_int64(self) -> bool:
        return isinstance(self._get("alpha"), int)


class IOneHotLayer(ILayer, kind="one_hot"):
    axis = Field(int)


class IShuffleLayer(ILayer, kind="shuffle"):
    first_transpose, second_transpose = Field(Permutation), Field(Permutation)
    reshape_dims, zero_is_placeholder = Field(Dims), Field(bool)


class ISqueezeLayer(ILayer, kind="squeeze"): ...


class IUnsqueezeLayer(ILayer, kind="unsqueeze"): ...


class ISliceLayer(ILayer, kind="slice"):
    start, shape, stride, axes, mode = Field(Dims), Field(Dims), Field(Dims), Field(Dims), Field(e.SampleMode)


class IConcatenationLayer(ILayer, kind="concatenation"):
    axis = Field(int)


class IReverseSequenceLayer(ILayer, kind="reverse_sequence"):
    batch_axis, sequence_axis = Field(int), Field(int)


class IGatherLayer(ILayer, kind="gather"):
    axis, num_elementwise_dims, mode = Field(int), Field(int), Field(e.GatherMode)


class IScatterLayer(ILayer, kind="scatter"):
    axis, mode = Field(int), Field(e.ScatterMode)


class INonZeroLayer(ILayer, kind="non_zero"):
    indices_type = Field(DataType)


# ---- Reducing and ranking ----


class IReduceLayer(ILayer, kind="reduce"):
    op, axes, keep_dims = Field(e.ReduceOperation), Field(int), Field(bool)


class ISoftMaxLayer(ILayer, kind="softmax"):
    axes = Field(int)


class IRaggedSoftMaxLayer(ILayer, kind="ragged_softmax"): ...


class ICumulativeLayer(ILayer, kind="cumulative"):
    op, exclusive, reverse = Field(e.CumulativeOperation), Field(bool), Field(bool)


class INormalizationLayer(ILayer, kind="normalization"):
    epsilon, axes, num_groups, compute_precision = Field(float), Field(int), Field(int), Field(DataType)
    is_v2 = property(lambda self: bool(self._get("is_v2")))


class ITopKLayer(ILayer, kind="topk"):
    op, k, axes, indices_type = Field(e.TopKOperation), Field(int), Field(int), Field(DataType)


class INMSLayer(ILayer, kind="nms"):
    bounding_box_format, topk_box_limit, indices_type = Field(e.BoundingBoxFormat), Field(int), Field(DataType)


# ---- Products ----


class IMatrixMultiplyLayer(ILayer, kind="matrix_multiply"):
    op0, op1 = Field(e.MatrixOperation), Field(e.MatrixOperation)


class IEinsumLayer(ILayer, kind="einsum"):
    equation = Field(text)


class IAttention(ILayer, kind="attention"):
    """One layer of the network is the attention, and both of its boundary layers."""

    norm_op, decomposable = Field(e.AttentionNormalizationOp), Field(bool)
    causal, causal_kind = Field(bool, "causal_kind"), Field(e.CausalMaskKind)
    mask, normalization_quantize_scale, normalization_quantize_to_type = operand(3), operand(4), Field(DataType)
    query_form = key_value_form = only(e.AttentionIOForm.PADDED_BHND, "the packed form of attention")
    query_lengths = key_value_lengths = only(None, "attention with lengths")
    attention = property(lambda self: self)


IAttentionBoundaryLayer = IAttentionInputLayer = IAttentionOutputLayer = IAttention


class IRotaryEmbeddingLayer(ILayer, kind="rotary_embedding"):
    interleaved, rotary_embedding_dim = Field(bool), Field(int)


class IKVCacheUpdateLayer(ILayer, kind="kv_cache_update"):
    cache_mode = Field(e.KVCacheMode)
    update_form = only(e.AttentionIOForm.PADDED_BHND, "the packed form of an update")
    update_lengths = only(None, "an update with lengths")


class IMoELayer(ILayer, kind="moe"):
    activation_type = Field(e.MoEActType)
    swiglu_param_limit, swiglu_param_alpha, swiglu_param_beta = Field(float), Field(float), Field(float)
    quantization_to_type = dyn_q_output_scale_type = only(DataType.FLOAT, "a quantised mixture of experts")
    quantization_block_shape = only((), "a quantised mixture of experts")

    def set_gated_weights(
        self, fc_gate_weights: ITensor, fc_up_weights: ITensor, fc_down_weights: ITensor, activation_type: e.MoEActType
    ) -> None:
        for index, tensor in enumerate((fc_gate_weights, fc_up_weights, fc_down_weights), 3):
            self.set_input(index, tensor)
        self.activation_type = activation_type

    def set_gated_biases(self, fc_gate_biases: ITensor, fc_up_biases: ITensor, fc_down_biases: ITensor) -> None:
        for index, tensor in enumerate((fc_gate_biases, fc_up_biases, fc_down_biases), 6):
            self.set_input(index, tensor)

    def set_swiglu_params(self, limit: float, alpha: float, beta: float) -> None:
        self.swiglu_param_limit, self.swiglu_param_alpha, self.swiglu_param_beta = limit, alpha, beta

    def set_quantization_static(self, *_: Any, **__: Any) -> None:
        self._network._refuse("a quantised mixture of experts")

    set_quantization_dynamic_dbl_q = set_quantization_static


class IDistCollectiveLayer(ILayer, kind="dist_collective"): ...


class IRNNv2Layer(ILayer, kind="rnn_v2"):
    op, input_mode, direction = Field(e.RNNOperation), Field(e.RNNInputMode), Field(e.RNNDirection)
    num_layers, hidden_size, max_seq_length = Field(int), Field(int), Field(int)
    hidden_state, cell_state, seq_lengths = operand(1), operand(2), operand(3)
    data_length = property(lambda self: self.get_input(0).shape[-1])

    @staticmethod
    def _key(layer: int, gate: e.RNNGateType, is_w: bool) -> str:
        return f"{layer}.{gate.name.lower()}.{'w' if is_w else 'r'}"

    def set_weights_for_gate(self, layer_index: int, gate: e.RNNGateType, is_w: bool, weights: Any) -> None:
        self._set("weights." + self._key(layer_index, gate, is_w), layer_weights(weights))

    def set_bias_for_gate(self, layer_index: int, gate: e.RNNGateType, is_w: bool, bias: Any) -> None:
        self._set("bias." + self._key(layer_index, gate, is_w), layer_weights(bias))

    def get_weights_for_gate(self, layer_index: int, gate: e.RNNGateType, is_w: bool) -> Any:
        return from_attribute(Weights, self._get("weights." + self._key(layer_index, gate, is_w)))

    def get_bias_for_gate(self, layer_index: int, gate: e.RNNGateType, is_w: bool) -> Any:
        return from_attribute(Weights, self._get("bias." + self._key(layer_index, gate, is_w)))


class IPluginV2Layer(ILayer, kind="plugin_v2"):
    plugin = property(lambda self: self._network._plugins.get(self._pointer))


class IPluginV3Layer(ILayer, kind="plugin_v3"):
    plugin = IPluginV2Layer.plugin


# ---- Loops and conditionals ----


class ILoopBoundaryLayer(ILayer):
    loop = property(lambda self: ILoop(self._network, self._get("block")))


class IRecurrenceLayer(ILoopBoundaryLayer, kind="recurrence"): ...


class ITripLimitLayer(ILoopBoundaryLayer, kind="trip_limit"):
    kind = Field(e.TripLimit, "variety")


class IIteratorLayer(ILoopBoundaryLayer, kind="iterator"):
    axis, reverse = Field(int), Field(bool)


class ILoopOutputLayer(ILoopBoundaryLayer, kind="loop_output"):
    kind, axis = Field(e.LoopOutput, "variety"), Field(int)


class IIfConditionalBoundaryLayer(ILayer):
    conditional = property(lambda self: IIfConditional(self._network, self._get("block")))


class IConditionLayer(IIfConditionalBoundaryLayer, kind="condition"): ...


class IIfConditionalInputLayer(IIfConditionalBoundaryLayer, kind="conditional_input"): ...


class IIfConditionalOutputLayer(IIfConditionalBoundaryLayer, kind="conditional_output"): ...


class _Block(Sealed):
    name = property(
        lambda self: self._network._block_names[self._number],
        lambda self, name: self._network._block_names.__setitem__(self._number, name),
    )

    def __init__(self, network: "INetworkDefinition", number: int) -> None:
        self._network, self._number = network, number

    def _add(self, kind: type[ILayer], inputs: Sequence[ITensor], /, **fields: Any) -> Any:
        layer = self._network._add(kind, inputs, **fields)
        return layer if layer and layer._set("block", self._number) else None


class ILoop(_Block):
    def add_recurrence(self, initial_value: ITensor) -> Any:
        return self._add(IRecurrenceLayer, [initial_value])

    def add_trip_limit(self, tensor: ITensor, kind: e.TripLimit) -> Any:
        return self._add(ITripLimitLayer, [tensor], kind=kind)

    def add_iterator(self, tensor: ITensor, axis: int = 0, reverse: bool = False) -> Any:
        return self._add(IIteratorLayer, [tensor], axis=axis, reverse=reverse)

    def add_loop_output(self, tensor: ITensor, kind: e.LoopOutput, axis: int = 0) -> Any:
        return self._add(ILoopOutputLayer, [tensor], kind=kind, axis=axis)


class IIfConditional(_Block):
    def set_condition(self, condition: ITensor) -> Any:
        return self._add(IConditionLayer, [condition])

    def add_input(self, input: ITensor) -> Any:
        return self._add(IIfConditionalInputLayer, [input])

    def add_output(self, true_subgraph_output: ITensor, false_subgraph_output: ITensor) -> Any:
        return self._add(IIfConditionalOutputLayer, [true_subgraph_output, false_subgraph_output])
