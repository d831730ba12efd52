"""A parsed ONNX model as a network. Each node is a layer. Looking at layers or editing tensors needs `onnx`."""

import os
from collections.abc import Iterator
from functools import cached_property
from typing import Any

from .._engine import build
from .._model import Buffer, Model, Path
from ..errors import Error, InvalidArgumentError, UnsupportedError
from ._basics import Dims, ILogger, Sealed
from ._enums import (
    DataType,
    ErrorCode,
    LayerType,
    NetworkDefinitionCreationFlag,
    OnnxParserFlag,
    Severity,
    TensorLocation,
    data_type_of,
)

OPERATORS = {
    LayerType.ACTIVATION: "Relu LeakyRelu Sigmoid HardSigmoid HardSwish Tanh Elu Selu Softplus Softsign Clip Gelu Mish",
    LayerType.CAST: "Cast CastLike",
    LayerType.CONCATENATION: "Concat",
    LayerType.CONSTANT: "Constant",
    LayerType.CONVOLUTION: "Conv",
    LayerType.CUMULATIVE: "CumSum",
    LayerType.DECONVOLUTION: "ConvTranspose",
    LayerType.DEQUANTIZE: "DequantizeLinear",
    LayerType.EINSUM: "Einsum",
    LayerType.ELEMENTWISE: "Add Sub Mul Div Pow Mod Min Max Sum And Or Xor Equal Less Greater",
    LayerType.FILL: "Range ConstantOfShape RandomNormal RandomUniform",
    LayerType.GATHER: "Gather GatherElements GatherND",
    LayerType.GRID_SAMPLE: "GridSample",
    LayerType.IDENTITY: "Identity Dropout",
    LayerType.LRN: "LRN",
    LayerType.MATRIX_MULTIPLY: "MatMul Gemm",
    LayerType.NMS: "NonMaxSuppression",
    LayerType.NON_ZERO: "NonZero",
    LayerType.NORMALIZATION: "LayerNormalization GroupNormalization InstanceNormalization",
    LayerType.PARAMETRIC_RELU: "PRelu",
    LayerType.POOLING: "MaxPool AveragePool",
    LayerType.QUANTIZE: "QuantizeLinear",
    LayerType.REDUCE: "ReduceSum ReduceMean ReduceMax ReduceMin ReduceProd ReduceL2 GlobalAveragePool GlobalMaxPool",
    LayerType.RESIZE: "Resize Upsample",
    LayerType.SCALE: "BatchNormalization",
    LayerType.SCATTER: "ScatterND ScatterElements",
    LayerType.SELECT: "Where",
    LayerType.SHAPE: "Shape Size",
    LayerType.SHUFFLE: "Reshape Transpose Flatten Squeeze Unsqueeze DepthToSpace SpaceToDepth",
    LayerType.SLICE: "Slice Split Pad Expand Tile",
    LayerType.SOFTMAX: "Softmax LogSoftmax",
    LayerType.TOPK: "TopK ArgMax ArgMin",
    LayerType.UNARY: "Exp Log Sqrt Reciprocal Abs Neg Sin Cos Erf Floor Ceil Round Sign Not IsNaN IsInf",
}
LAYER_TYPES = {operator: kind for kind, operators in OPERATORS.items() for operator in operators.split()}


class ITensor(Sealed):
    """An input's or output's `name` and `dtype` can be set, and so can an input's `shape`."""

    _settable = ("name", "shape", "dtype", "allowed_formats")
    is_shape_tensor, is_execution_tensor, location = False, True, TensorLocation.DEVICE

    def __init__(self, network: "INetworkDefinition", name: str, onnx_type: int, shape: Any) -> None:
        self._network, self.name, self.shape = network, name, Dims(shape or ())
        self.dtype = data_type_of(onnx_type) if onnx_type else DataType.FLOAT
        self.allowed_formats = 1
        self.declared = (name, self.dtype, tuple(self.shape))

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, Dims(value) if name == "shape" else value)

    @property
    def is_network_input(self) -> bool:
        return self in self._network.inputs

    @property
    def is_network_output(self) -> bool:
        return self in self._network.outputs


class ILayer(Sealed):
    _settable = ("name", "metadata")

    def __init__(self, name: str, kind: LayerType, inputs: list[ITensor | None], outputs: list[ITensor]) -> None:
        self.name, self.type, self.metadata = name, kind, f"[ONNX Layer: {name}]"
        self.num_inputs, self.num_outputs = len(inputs), len(outputs)
        self._inputs, self._outputs = inputs, outputs
        self._precision: DataType | None = None
        self._output_types: dict[int, DataType] = {}

    def get_input(self, index: int) -> ITensor | None:
        return self._inputs[index]

    def get_output(self, index: int) -> ITensor:
        return self._outputs[index]

    @property
    def precision(self) -> DataType:
        return self._precision or DataType.FLOAT

    @precision.setter
    def precision(self, dtype: DataType) -> None:
        self._precision = dtype

    @property
    def precision_is_set(self) -> bool:
        return self._precision is not None

    def reset_precision(self) -> None:
        self._precision = None

    def set_output_type(self, index: int, dtype: DataType) -> None:
        self._output_types[index] = dtype

    def get_output_type(self, index: int) -> DataType:
        return self._output_types.get(index, self._outputs[index].dtype)

    def output_type_is_set(self, index: int) -> bool:
        return index in self._output_types

    def reset_output_type(self, index: int) -> None:
        self._output_types.pop(index, None)

    def asked_type(self) -> DataType | None:
        """A node has one precision here, for its arithmetic and its results: the widest that was set."""
        asked = [dtype for dtype in (self._precision, *self._output_types.values()) if dtype]
        return max(asked, key=lambda dtype: dtype.itemsize, default=None)


class INetworkDefinition(Sealed):
    _settable = ("name",)
    has_implicit_batch_dimension = False

    def __init__(self, builder: Any, flags: int) -> None:
        self.builder, self.flags, self.name = builder, flags, "Unnamed Network 0"
        self.inputs: list[ITensor] = []
        self.outputs: list[ITensor] = []
        self.model: Model | None = None
        self._source: Path | bytes = b""
        self._folder: Path | None = None

    def adopt(self, source: Path | bytes, folder: Path | None) -> Model:
        if self.model:
            raise InvalidArgumentError("the network already holds a model")
        model = Model(source, folder)
        vars(self)["model"], self._source, self._folder = model, source, folder
        self.inputs[:], self.outputs[:] = (
            [ITensor(self, info.name, info.onnx_type, info.shape) for info in side]
            for side in (model.inputs, model.outputs)
        )
        self._declared_outputs = list(self.outputs)
        self.__dict__.pop("layers", None)
        return model

    def _load(self) -> Any:
        import onnx

        if isinstance(self._source, bytes):
            return onnx.load_from_string(self._source)
        return onnx.load(self._source, format="protobuf", load_external_data=False)

    @cached_property
    def layers(self) -> list[ILayer]:
        if not self.model:
            return []
        import onnx

        graph = onnx.shape_inference.infer_shapes(self._load()).graph
        tensors = {x.name: ITensor(self, x.name, x.data_type, x.dims) for x in graph.initializer}
        for info in graph.value_info:
            dims = [dim.dim_value if dim.HasField("dim_value") else -1 for dim in info.type.tensor_type.shape.dim]
            tensors[info.name] = ITensor(self, info.name, info.type.tensor_type.elem_type, dims)
        tensors |= {tensor.declared[0]: tensor for tensor in (*self._declared_outputs, *self.inputs)}

        def tensor(name: str) -> ITensor:
            return tensors.get(name) or tensors.setdefault(name, ITensor(self, name, 0, ()))

        return [
            ILayer(
                node.name or f"{node.op_type}_{index}",
                LAYER_TYPES.get(node.op_type, LayerType.PLUGIN_V3),
                [tensor(name) if name else None for name in node.input],
                [tensor(name) for name in node.output if name],
            )
            for index, node in enumerate(graph.node)
        ]

    def constrained_layers(self) -> dict[str, DataType]:
        layers: list[ILayer] = self.__dict__.get("layers", [])
        return {layer.name: dtype for layer in layers if (dtype := layer.asked_type())}

    def to_model(self) -> Model:
        """The model, with the edits that were made to the network."""
        if not self.model:
            raise InvalidArgumentError("the network is empty: parse an ONNX model into it first")
        ports = (*self.inputs, *self.outputs)
        if any(tensor.allowed_formats & 1 == 0 for tensor in ports):
            raise UnsupportedError("inputs and outputs have the LINEAR format alone")
        untouched = all((tensor.name, tensor.dtype, tensor.shape) == tensor.declared for tensor in ports)
        if untouched and self.outputs == self._declared_outputs and not self.constrained_layers():
            return self.model
        from ._edits import apply_edits

        return Model(apply_edits(self._load(), self), self._folder)

    @property
    def num_inputs(self) -> int:
        return len(self.inputs)

    @property
    def num_outputs(self) -> int:
        return len(self.outputs)

    @property
    def num_layers(self) -> int:
        return len(self.layers)

    def get_input(self, index: int) -> ITensor | None:
        return self.inputs[index] if 0 <= index < len(self.inputs) else None

    def get_output(self, index: int) -> ITensor | None:
        return self.outputs[index] if 0 <= index < len(self.outputs) else None

    def get_layer(self, index: int) -> ILayer | None:
        return self.layers[index] if 0 <= index < len(self.layers) else None

    def get_flag(self, flag: NetworkDefinitionCreationFlag) -> bool:
        return bool(self.flags >> int(flag) & 1)

    def mark_output(self, tensor: ITensor) -> None:
        if tensor not in self.outputs:
            self.outputs.append(tensor)

    def unmark_output(self, tensor: ITensor) -> None:
        if tensor in self.outputs:
            self.outputs.remove(tensor)

    def __len__(self) -> int:
        return len(self.layers)

    def __bool__(self) -> bool:
        return True

    def __getitem__(self, index: int) -> ILayer:
        return self.layers[index]

    def __iter__(self) -> Iterator[ILayer]:
        return iter(self.layers)

    def __getattr__(self, name: str) -> Any:
        advice = ": networks come from ONNX here, not layer by layer" if name.startswith("add_") else ""
        raise AttributeError(f"INetworkDefinition has no '{name}'{advice}")


class ParserError:
    def __init__(self, code: ErrorCode, description: str) -> None:
        self._code, self._description = code, description

    def code(self) -> ErrorCode:
        return self._code

    def desc(self) -> str:
        return self._description

    def node(self) -> int:
        return -1

    def __repr__(self) -> str:
        return f"{self._code.name}: {self._description}"


class OnnxParser(Sealed):
    _settable = ("flags",)

    def __init__(self, network: INetworkDefinition, logger: ILogger) -> None:
        self._network, self._logger, self.flags = network, logger, 1
        self._errors: list[ParserError] = []

    def parse(self, model: Buffer, path: Path | None = None) -> bool:
        """`path` is the model's, whose folder holds its external data."""
        return self._parse(bytes(model), os.path.dirname(os.path.abspath(path)) if path else os.getcwd())

    def parse_from_file(self, model: Path) -> bool:
        return self._parse(model, os.path.dirname(os.path.abspath(model)))

    def _parse(self, source: Path | bytes, folder: Path) -> bool:
        try:
            require_support(self._network.adopt(source, folder))
        except Error as error:
            code = ErrorCode.UNSUPPORTED_NODE if isinstance(error, UnsupportedError) else ErrorCode.INVALID_GRAPH
            self._errors.append(ParserError(code, str(error)))
            self._logger.log(Severity.ERROR, str(error))
            return False
        return True

    @property
    def num_errors(self) -> int:
        return len(self._errors)

    def get_error(self, index: int) -> ParserError:
        return self._errors[index]

    def clear_errors(self) -> None:
        self._errors.clear()

    def set_flag(self, flag: OnnxParserFlag) -> None:
        self.flags |= 1 << int(flag)

    def clear_flag(self, flag: OnnxParserFlag) -> None:
        self.flags &= ~(1 << int(flag))

    def get_flag(self, flag: OnnxParserFlag) -> bool:
        return bool(self.flags >> int(flag) & 1)


def require_support(model: Model) -> None:
    """Scripts expect the parser to refuse unknown operators. Other failures may be the guessed shapes', and wait."""
    try:
        build(model, device="cpu", guard="off", disable_passes="fold,scales", log=lambda *_: None).close()
    except UnsupportedError:
        raise
    except Error:
        pass
