"""Network definitions. Weights are copied when they are given."""

import ctypes
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from .._native import INPUT, OUTPUT, dims_of, encode, library
from ..errors import Error, InvalidArgumentError, UnsupportedError
from . import _enums as e
from . import _layers as layers
from ._attributes import NativeNetwork, to_attribute
from ._basics import IS_BEFORE_10, Dims, IHostMemory, Reporting, Weights, index_of
from ._enums import DataType
from ._layers import ILayer, ITensor
from ._plugins import Plugin

if TYPE_CHECKING:
    from ._builder import Builder

Extents = Sequence[int]


class INetworkDefinition(Reporting):
    builder: "Builder"
    flags: int

    def __init__(self, builder: "Builder", flags: int) -> None:
        self._inherit(builder)
        self._fix(builder=builder, flags=flags)
        self._native, self._first_failure = NativeNetwork(), ""
        self._tensors: weakref.WeakValueDictionary[int, ITensor] = weakref.WeakValueDictionary()
        self._plugins: dict[int, Plugin] = {}  # these two are by layer
        self._plugin_kinds: dict[int, str] = {}
        self._block_names: list[str] = []
        self._marked: set[str] = set()
        kinds = e.NetworkDefinitionCreationFlag
        is_explicit = self.get_flag(kinds.EXPLICIT_BATCH) or self.get_flag(kinds.STRONGLY_TYPED)
        self._set("batch", "explicit" if is_explicit else "implicit" if IS_BEFORE_10 else "either")
        self._set("narrow_integers", IS_BEFORE_10)
        self._set("max_batch", builder._max_batch)

    # ---- For the package's other classes ----

    def _set(self, name: str, value: Any) -> None:
        self._native.set(library.ferrule_network_set, self._native.handle, name, value)

    def _get(self, name: str) -> Any:
        return self._native.get(library.ferrule_network_get, self._native.handle, name)

    def _changes(self, work: Callable[..., Any], *arguments: Any) -> bool:
        """A change that fails is reported now, and again by the build: the network is not what the script meant."""
        try:
            work(*arguments)
        except Error as error:
            self._first_failure = self._first_failure or str(error)
            self._report(error)
            return False
        return True

    def _call(self, function: Any, *arguments: Any) -> bool:
        return self._changes(self._native.call, function, self._native.handle, *arguments)

    def _refuse(self, call: str) -> bool:
        def fail() -> None:
            raise UnsupportedError(f"{call} is not supported")

        return self._changes(fail)

    def _count(self, function: Any, *arguments: Any) -> int:
        with self._native.lock:
            return int(function(*arguments))

    def _wrap(self, pointer: int | None) -> ITensor | None:
        return self._tensors.setdefault(pointer, ITensor(self, pointer)) if pointer else None

    def _tensor(self, function: Any, owner: Any, side: int, index: int) -> ITensor | None:
        with self._native.lock:
            return self._wrap(function(owner, side, index_of(index)))

    def _values(self, tensors: Sequence[ITensor]) -> Any:
        tensors = list(tensors)
        for tensor in tensors:
            if not isinstance(tensor, ITensor):
                raise TypeError(f"an ITensor is needed, not {type(tensor).__name__}")
            if tensor._network is not self:
                raise InvalidArgumentError(f"tensor '{tensor.name}' belongs to another network")
        return (ctypes.c_void_p * len(tensors))(*(tensor._pointer for tensor in tensors))

    def _add(self, kind: type[ILayer], inputs: Sequence[ITensor], /, **fields: Any) -> Any:
        """A field that is None keeps its default."""
        given = [(getattr(kind, name), value) for name, value in fields.items() if value is not None]
        attributes = {field.key: to_attribute(field.sort, value) for field, value in given}
        values, pointer = self._values(inputs), ctypes.c_void_p()
        if not self._call(library.ferrule_network_add_layer, encode(kind._kind), values, len(values), pointer):
            return None
        layer = kind(self, pointer.value or 0)
        return layer if all(layer._set(name, value) for name, value in attributes.items()) else None

    # ---- Looking at it ----

    name = property(lambda self: self._get("name"), lambda self, name: self._changes(self._set, "name", name))
    num_layers = property(lambda self: self._count(library.ferrule_network_layer_count, self._native.handle))
    num_inputs = property(lambda self: self._count(library.ferrule_network_value_count, self._native.handle, INPUT))
    num_outputs = property(lambda self: self._count(library.ferrule_network_value_count, self._native.handle, OUTPUT))
    has_explicit_precision = property(lambda self: self.get_flag(e.NetworkDefinitionCreationFlag.EXPLICIT_PRECISION))

    @property
    def has_implicit_batch_dimension(self) -> bool:
        if self._get("max_batch") != self.builder._max_batch:
            self._set("max_batch", self.builder._max_batch)
        return bool(self._guarded(False, self._get, "has_implicit_batch"))

    def get_flag(self, flag: e.NetworkDefinitionCreationFlag) -> bool:
        return bool(self.flags >> int(flag) & 1)

    def get_input(self, index: int) -> ITensor | None:
        return self._tensor(library.ferrule_network_value, self._native.handle, INPUT, index)

    def get_output(self, index: int) -> ITensor | None:
        return self._tensor(library.ferrule_network_value, self._native.handle, OUTPUT, index)

    def get_layer(self, index: int) -> ILayer | None:
        """As in TensorRT, it is a plain ILayer until its __class__ is set."""
        with self._native.lock:
            pointer = library.ferrule_network_layer(self._native.handle, index_of(index))
        return ILayer(self, pointer) if pointer else None

    def __len__(self) -> int:
        return int(self.num_layers)

    def __bool__(self) -> bool:
        return True

    def __getitem__(self, index: int) -> ILayer:
        layer = self.get_layer(range(len(self))[index])
        assert layer
        return layer

    def __iter__(self) -> Iterator[ILayer]:
        return map(self.__getitem__, range(len(self)))

    def serialize(self) -> IHostMemory:
        """As an ONNX model that holds all its weights."""
        data, size = ctypes.c_void_p(), ctypes.c_size_t()
        self._native.call(library.ferrule_network_serialize, self._native.handle, data, size)
        try:
            return IHostMemory((ctypes.c_char * size.value).from_address(data.value or 0))
        finally:
            library.ferrule_free(data)

    # ---- Inputs, outputs and weights ----

    def add_input(self, name: str, dtype: DataType, shape: Extents) -> ITensor | None:
        dims, value = Dims(shape), ctypes.c_void_p()
        declared = encode(name), to_attribute(DataType, dtype), len(dims), dims_of(dims)
        self._call(library.ferrule_network_add_input, *declared, value)
        return self._wrap(value.value)

    def remove_tensor(self, tensor: ITensor) -> None:
        self._call(library.ferrule_network_remove_input, self._values([tensor])[0])

    def mark_output(self, tensor: ITensor) -> None:
        self._call(library.ferrule_network_mark_output, self._values([tensor])[0], 1)

    def unmark_output(self, tensor: ITensor) -> None:
        self._call(library.ferrule_network_mark_output, self._values([tensor])[0], 0)

    def set_weights_name(self, weights: Any, name: str) -> bool:
        arguments = self._native.handle, Weights(weights)._address, encode(name)
        return self._succeeds(self._native.call, library.ferrule_network_name_weights, *arguments)

    def mark_weights_refittable(self, name: str) -> bool:
        """All the weights of a refittable engine can be refitted, whichever were marked."""
        self._marked.add(name)
        return True

    def unmark_weights_refittable(self, name: str) -> bool:
        self._marked.discard(name)
        return True

    def are_weights_marked_refittable(self, name: str) -> bool:
        return name in self._marked

    # These are not supported. Mark the tensor as an ordinary output instead.

    def mark_output_for_shapes(self, tensor: ITensor) -> bool:
        return self._refuse("mark_output_for_shapes")

    def mark_debug(self, tensor: ITensor) -> bool:
        return self._refuse("mark_debug")

    def mark_unfused_tensors_as_debug_tensors(self) -> bool:
        return self._refuse("mark_unfused_tensors_as_debug_tensors")

    def is_debug_tensor(self, tensor: ITensor | None = None) -> bool:
        return False

    unmark_output_for_shapes = unmark_debug = unmark_unfused_tensors_as_debug_tensors = is_debug_tensor

    # ---- Windows ----

    def add_convolution_nd(
        self, input: ITensor, num_output_maps: int, kernel_shape: Extents, kernel: Any, bias: Any = None
    ) -> Any:
        sizes = {"num_output_maps": num_output_maps, "kernel_size_nd": kernel_shape}
        return self._add(layers.IConvolutionLayer, [input], **sizes, kernel=kernel, bias=bias)

    def add_deconvolution_nd(
        self, input: ITensor, num_output_maps: int, kernel_shape: Extents, kernel: Any, bias: Any = None
    ) -> Any:
        sizes = {"num_output_maps": num_output_maps, "kernel_size_nd": kernel_shape}
        return self._add(layers.IDeconvolutionLayer, [input], **sizes, kernel=kernel, bias=bias)

    def add_fully_connected(self, input: ITensor, num_outputs: int, kernel: Any, bias: Any = None) -> Any:
        return self._add(
            layers.IFullyConnectedLayer, [input], num_output_channels=num_outputs, kernel=kernel, bias=bias
        )

    def add_pooling_nd(self, input: ITensor, type: e.PoolingType, window_size: Extents) -> Any:
        return self._add(layers.IPoolingLayer, [input], type=type, window_size_nd=window_size)

    def add_lrn(self, input: ITensor, window: int, alpha: float, beta: float, k: float) -> Any:
        return self._add(layers.ILRNLayer, [input], window_size=window, alpha=alpha, beta=beta, k=k)

    def add_padding_nd(self, input: ITensor, pre_padding: Extents, post_padding: Extents) -> Any:
        return self._add(layers.IPaddingLayer, [input], pre_padding_nd=pre_padding, post_padding_nd=post_padding)

    def add_resize(self, input: ITensor) -> Any:
        return self._add(layers.IResizeLayer, [input])

    def add_grid_sample(self, input: ITensor, grid: ITensor) -> Any:
        return self._add(layers.IGridSampleLayer, [input, grid])

    add_convolution, add_deconvolution = add_convolution_nd, add_deconvolution_nd
    add_pooling, add_padding = add_pooling_nd, add_padding_nd

    # ---- Elements ----

    def add_activation(self, input: ITensor, type: e.ActivationType) -> Any:
        return self._add(layers.IActivationLayer, [input], type=type)

    def add_unary(self, input: ITensor, op: e.UnaryOperation) -> Any:
        return self._add(layers.IUnaryLayer, [input], op=op)

    def add_elementwise(self, input1: ITensor, input2: ITensor, op: e.ElementWiseOperation) -> Any:
        return self._add(layers.IElementWiseLayer, [input1, input2], op=op)

    def add_parametric_relu(self, input: ITensor, slopes: ITensor) -> Any:
        return self._add(layers.IParametricReLULayer, [input, slopes])

    def add_select(self, condition: ITensor, then_input: ITensor, else_input: ITensor) -> Any:
        return self._add(layers.ISelectLayer, [condition, then_input, else_input])

    def add_scale_nd(
        self,
        input: ITensor,
        mode: e.ScaleMode,
        shift: Any = None,
        scale: Any = None,
        power: Any = None,
        channel_axis: int | None = None,
    ) -> Any:
        fields = {"mode": mode, "shift": shift, "scale": scale, "power": power, "channel_axis": channel_axis}
        return self._add(layers.IScaleLayer, [input], **fields)

    add_scale = add_scale_nd

    def add_identity(self, input: ITensor) -> Any:
        return self._add(layers.IIdentityLayer, [input])

    def add_cast(self, input: ITensor, to_type: DataType) -> Any:
        return self._add(layers.ICastLayer, [input], to_type=to_type)

    def add_assertion(self, condition: ITensor, message: str) -> Any:
        return self._add(layers.IAssertionLayer, [condition], message=message)

    def add_quantize(self, input: ITensor, scale: ITensor, output_type: DataType | None = None) -> Any:
        return self._add(layers.IQuantizeLayer, [input, scale], to_type=output_type)

    def add_dequantize(self, input: ITensor, scale: ITensor, output_type: DataType | None = None) -> Any:
        return self._add(layers.IDequantizeLayer, [input, scale], to_type=output_type)

    def add_dynamic_quantize(
        self, input: ITensor, axis: int, block_size: int, output_type: DataType, scale_type: DataType
    ) -> Any:
        types = {"to_type": output_type, "scale_type": scale_type}
        return self._add(layers.IDynamicQuantizeLayer, [input], axis=axis, block_size=block_size, **types)

    def add_dynamic_quantize_v2(
        self, input: ITensor, block_shape: Extents, output_type: DataType, scale_type: DataType
    ) -> Any:
        types = {"to_type": output_type, "scale_type": scale_type}
        return self._add(layers.IDynamicQuantizeLayer, [input], block_shape=block_shape, **types)

    # ---- Making and moving ----

    def add_constant(self, shape: Extents, weights: Any) -> Any:
        return self._add(layers.IConstantLayer, [], shape=shape, weights=weights)

    def add_shape(self, input: ITensor) -> Any:
        return self._add(layers.IShapeLayer, [input])

    def add_fill(self, shape: Extents, op: e.FillOperation, output_type: DataType | None = None) -> Any:
        return self._add(layers.IFillLayer, [], shape=shape, operation=op, to_type=output_type)

    def add_one_hot(self, indices: ITensor, values: ITensor, depth: ITensor, axis: int) -> Any:
        return self._add(layers.IOneHotLayer, [indices, values, depth], axis=axis)

    def add_shuffle(self, input: ITensor) -> Any:
        return self._add(layers.IShuffleLayer, [input])

    def add_squeeze(self, input: ITensor, axes: ITensor) -> Any:
        return self._add(layers.ISqueezeLayer, [input, axes])

    def add_unsqueeze(self, input: ITensor, axes: ITensor) -> Any:
        return self._add(layers.IUnsqueezeLayer, [input, axes])

    def add_slice(self, input: ITensor, start: Extents, shape: Extents, stride: Extents) -> Any:
        return self._add(layers.ISliceLayer, [input], start=start, shape=shape, stride=stride)

    def add_concatenation(self, inputs: Sequence[ITensor]) -> Any:
        return self._add(layers.IConcatenationLayer, inputs)

    def add_reverse_sequence(self, input: ITensor, sequence_lens: ITensor) -> Any:
        return self._add(layers.IReverseSequenceLayer, [input, sequence_lens])

    def add_gather(self, input: ITensor, indices: ITensor, axis: int) -> Any:
        return self._add(layers.IGatherLayer, [input, indices], axis=axis)

    def add_gather_v2(self, input: ITensor, indices: ITensor, mode: e.GatherMode) -> Any:
        return self._add(layers.IGatherLayer, [input, indices], mode=mode)

    def add_scatter(self, data: ITensor, indices: ITensor, updates: ITensor, mode: e.ScatterMode) -> Any:
        return self._add(layers.IScatterLayer, [data, indices, updates], mode=mode)

    def add_non_zero(self, input: ITensor, indices_type: DataType = DataType.INT32) -> Any:
        return self._add(layers.INonZeroLayer, [input], indices_type=indices_type)

    # ---- Reducing and ranking ----

    def add_reduce(self, input: ITensor, op: e.ReduceOperation, axes: int, keep_dims: bool) -> Any:
        return self._add(layers.IReduceLayer, [input], op=op, axes=axes, keep_dims=keep_dims)

    def add_softmax(self, input: ITensor) -> Any:
        return self._add(layers.ISoftMaxLayer, [input])

    def add_ragged_softmax(self, input: ITensor, bounds: ITensor) -> Any:
        return self._add(layers.IRaggedSoftMaxLayer, [input, bounds])

    def add_cumulative(
        self, input: ITensor, axis: ITensor, op: e.CumulativeOperation, exclusive: bool, reverse: bool
    ) -> Any:
        return self._add(layers.ICumulativeLayer, [input, axis], op=op, exclusive=exclusive, reverse=reverse)

    def add_normalization(self, input: ITensor, scale: ITensor, bias: ITensor, axesMask: int) -> Any:
        return self._add(layers.INormalizationLayer, [input, scale, bias], axes=axesMask)

    def add_normalization_v2(self, input: ITensor, scale: ITensor, bias: ITensor, axesMask: int) -> Any:
        layer = self.add_normalization(input, scale, bias, axesMask)
        return layer if layer and layer._set("is_v2", True) else None

    def add_topk(
        self, input: ITensor, op: e.TopKOperation, k: int, axes: int, indices_type: DataType = DataType.INT32
    ) -> Any:
        return self._add(layers.ITopKLayer, [input], op=op, k=k, axes=axes, indices_type=indices_type)

    def add_nms(
        self,
        boxes: ITensor,
        scores: ITensor,
        max_output_boxes_per_class: ITensor,
        indices_type: DataType = DataType.INT32,
    ) -> Any:
        return self._add(layers.INMSLayer, [boxes, scores, max_output_boxes_per_class], indices_type=indices_type)

    # ---- Products ----

    def add_matrix_multiply(
        self, input0: ITensor, op0: e.MatrixOperation, input1: ITensor, op1: e.MatrixOperation
    ) -> Any:
        return self._add(layers.IMatrixMultiplyLayer, [input0, input1], op0=op0, op1=op1)

    def add_einsum(self, inputs: Sequence[ITensor], equation: str) -> Any:
        return self._add(layers.IEinsumLayer, inputs, equation=equation)

    def add_attention(
        self, query: ITensor, key: ITensor, value: ITensor, norm_op: e.AttentionNormalizationOp, causal: bool
    ) -> Any:
        return self._add(layers.IAttention, [query, key, value], norm_op=norm_op, causal=causal)

    def add_attention_v2(
        self, query: ITensor, key: ITensor, value: ITensor, norm_op: e.AttentionNormalizationOp, causal_kind: Any
    ) -> Any:
        return self._add(layers.IAttention, [query, key, value], norm_op=norm_op, causal_kind=causal_kind)

    def add_rotary_embedding(
        self, input: ITensor, cos_cache: ITensor, sin_cache: ITensor, interleaved: bool, rotary_embedding_dim: int
    ) -> Any:
        fields = {"interleaved": interleaved, "rotary_embedding_dim": rotary_embedding_dim}
        return self._add(layers.IRotaryEmbeddingLayer, [input, cos_cache, sin_cache], **fields)

    def add_kv_cache_update(
        self, cache: ITensor, update: ITensor, write_indices: ITensor, cache_mode: e.KVCacheMode
    ) -> Any:
        return self._add(layers.IKVCacheUpdateLayer, [cache, update, write_indices], cache_mode=cache_mode)

    def add_moe(
        self, hidden_states: ITensor, selected_experts_for_tokens: ITensor, scores_for_selected_experts: ITensor
    ) -> Any:
        return self._add(layers.IMoELayer, [hidden_states, selected_experts_for_tokens, scores_for_selected_experts])

    def add_rnn_v2(
        self, input: ITensor, layer_count: int, hidden_size: int, max_seq_length: int, op: e.RNNOperation
    ) -> Any:
        sizes = {"num_layers": layer_count, "hidden_size": hidden_size, "max_seq_length": max_seq_length}
        return self._add(layers.IRNNv2Layer, [input], **sizes, op=op)

    def add_dist_collective(self, input: ITensor, *_: Any, **__: Any) -> Any:
        """Refused, as an engine runs on one GPU."""
        return self._add(layers.IDistCollectiveLayer, [input])

    # ---- Loops, conditionals and plugins ----

    def _new_block(self, what: str) -> int:
        self._block_names.append(f"(Unnamed {what}* {len(self._block_names)})")
        return len(self._block_names) - 1

    def add_loop(self) -> layers.ILoop:
        return layers.ILoop(self, self._new_block("Loop"))

    def add_if_conditional(self) -> layers.IIfConditional:
        return layers.IIfConditional(self, self._new_block("Conditional"))

    def _add_plugin(
        self, kind: type[ILayer], inputs: Sequence[ITensor], shape_inputs: Sequence[ITensor], plugin: Any
    ) -> Any:
        if plugin is None:
            raise TypeError("a plugin is needed, not None")
        if not isinstance(plugin, Plugin):
            return self._refuse(f"{type(plugin).__name__}, a plugin that is written in Python,") or None
        values, pointer = self._values([*inputs, *shape_inputs]), ctypes.c_void_p()
        fields = plugin._tensors(range(len(values) - len(shape_inputs), len(values)))
        arguments = encode(plugin.plugin_type), fields.items, fields.count, values, len(values), 0, pointer
        if not self._call(library.ferrule_network_add_plugin, *arguments) or not pointer.value:
            return None
        self._plugins[pointer.value], self._plugin_kinds[pointer.value] = plugin, kind._kind
        return kind(self, pointer.value)

    def add_plugin_v2(self, inputs: Sequence[ITensor], plugin: Any) -> Any:
        return self._add_plugin(layers.IPluginV2Layer, inputs, [], plugin)

    def add_plugin_v3(self, inputs: Sequence[ITensor], shape_inputs: Sequence[ITensor], plugin: Any) -> Any:
        return self._add_plugin(layers.IPluginV3Layer, inputs, shape_inputs, plugin)

    def add_plugin(self, tuple: Any, aot: bool = False) -> Any:
        return self.add_plugin_v3(*tuple[:3])
