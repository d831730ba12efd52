"""Reading ONNX models into networks, and their weights into refitters."""

import os
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np

from .._lifetime import call
from .._model import Buffer, Path
from .._native import check, encode, library
from ..errors import Error, FileError, InvalidArgumentError, UnsupportedError
from ._attributes import NativeNetwork
from ._basics import Flagged, Reporting
from ._enums import ErrorCode, OnnxParserFlag
from ._interfaces import ILogger
from ._layers import ITensor
from ._network import INetworkDefinition
from ._refit import Refitter

OPSETS = range(7, 30)


class ParserError:
    """The description names the nodes at fault."""

    def __init__(self, error: Error) -> None:
        self._error = error

    def code(self) -> ErrorCode:
        codes = {UnsupportedError: ErrorCode.UNSUPPORTED_NODE, FileError: ErrorCode.MODEL_DESERIALIZE_FAILED}
        return codes.get(type(self._error), ErrorCode.INVALID_GRAPH)

    def desc(self) -> str:
        return str(self._error)

    def node(self) -> int:
        return -1

    def line(self) -> int:
        return 0

    def file(self) -> str:
        return ""

    func = node_name = node_operator = file
    local_function_stack_size = line

    def local_function_stack(self) -> list[str]:
        return []

    def __repr__(self) -> str:
        return f"{self.code().name}: {self._error}"


class Reader(Reporting):
    """What the parser and the refitter share. A `path` is the model's, whose folder holds its external data."""

    num_errors = property(lambda self: len(self._errors))

    def __init__(self, logger: ILogger) -> None:
        self.logger = logger
        self._errors: list[ParserError] = []

    def _report(self, error: Error) -> None:
        self._errors.append(ParserError(error.with_traceback(None)))
        super()._report(error)

    def _target(self) -> NativeNetwork:
        raise NotImplementedError

    def _read(self, function: Callable[..., int], *arguments: Any) -> bool:
        native = self._target()
        return self._succeeds(native.call, function, native.handle, *arguments)

    def _load_file(self, path: Path) -> bool:
        return self._read(library.ferrule_network_open, encode(path))

    def load_model_proto(self, model: Buffer, path: Path | None = None) -> bool:
        data, folder = np.frombuffer(model, np.uint8), os.path.dirname(os.path.abspath(path)) if path else os.getcwd()
        return self._read(library.ferrule_network_parse, data.ctypes.data, data.size, encode(folder))

    def load_initializer(self, name: str, data: int, size: int) -> bool:
        return self._refuse("load_initializer")

    def get_error(self, index: int) -> ParserError:
        return self._errors[index]

    def clear_errors(self) -> None:
        self._errors.clear()


class OnnxParser(Reader, Flagged):
    """A model counts as one subgraph, which is supported if all of it is."""

    _settings: ClassVar = {"flags": 1}
    num_subgraphs = 1

    def __init__(self, network: INetworkDefinition, logger: ILogger) -> None:
        super().__init__(logger)
        self._network = network

    def _target(self) -> NativeNetwork:
        return self._network._native

    def _require_support(self) -> None:
        """Scripts expect the parser to refuse unknown operators. Other failures may be due to guessed shapes."""
        if self.get_flag(OnnxParserFlag.ENABLE_PLUGIN_OVERRIDE):
            raise UnsupportedError("OnnxParserFlag.ENABLE_PLUGIN_OVERRIDE is not supported")
        with self._target().held() as handle:
            try:
                check(call(library.ferrule_network_check, handle, None))
            except Error as error:
                if isinstance(error, UnsupportedError):
                    raise

    def parse_model_proto(self) -> bool:
        return self._succeeds(self._require_support)

    def parse(self, model: Buffer, path: Path | None = None) -> bool:
        return self.load_model_proto(model, path) and self.parse_model_proto()

    def parse_from_file(self, model: Path) -> bool:
        return self._load_file(model) and self.parse_model_proto()

    parse_with_weight_descriptors = supports_model_v2 = parse

    def supports_model(self, model: Buffer, path: Path | None = None) -> tuple[bool, list[tuple[list[int], bool]]]:
        supported = self.parse(model, path)
        return supported, [(self.get_subgraph_nodes(0), supported)]

    def is_subgraph_supported(self, index: int) -> bool:
        return not index and not self._errors

    def get_subgraph_nodes(self, index: int) -> list[int]:
        return [] if index else list(range(len(self._network)))

    def supports_operator(self, op_name: str) -> bool:
        return any(library.ferrule_supports_operator(b"", encode(op_name), opset) for opset in OPSETS)

    def get_layer_output_tensor(self, name: str, i: int) -> ITensor | None:
        return next((layer.get_output(i) for layer in self._network if layer.name == name), None)

    def get_used_vc_plugin_libraries(self) -> list[str]:
        return []

    def set_builder_config(self, builder_config: Any) -> bool:
        return True


class OnnxParserRefitter(Reader):
    """Refits the engine with those of a model's weights that the engine has."""

    def __init__(self, refitter: Refitter, logger: ILogger) -> None:
        super().__init__(logger)
        self._refitter, self._model = refitter, NativeNetwork()

    def _target(self) -> NativeNetwork:
        self._model = NativeNetwork()
        return self._model

    def _refit(self) -> bool:
        model, names = self._model, self._refitter.get_all_weights()
        found = {name: model.get(library.ferrule_network_get, model.handle, f"weights.{name}") for name in names}
        given = [self._refitter.set_named_weights(name, x) for name, x in found.items() if x is not None]
        if not given:
            raise InvalidArgumentError("the model has none of the engine's weights")
        return all(given) and self._refitter.refit_cuda_engine()

    def refit_model_proto(self) -> bool:
        return self._succeeds(self._refit)

    def refit_from_bytes(self, model: Buffer, path: Path | None = None) -> bool:
        return self.load_model_proto(model, path) and self.refit_model_proto()

    def refit_from_file(self, model: Path) -> bool:
        return self._load_file(model) and self.refit_model_proto()


def get_nv_onnx_parser_version() -> int:
    return 100
