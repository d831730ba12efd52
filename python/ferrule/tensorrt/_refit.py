"""Changing an engine's weights, by the names of the ONNX initializers."""

import os
from typing import Any

import numpy as np

from .._model import Buffer, Model, Path
from .._tensors import DTYPE_CODES, Array, numpy_dtype
from ..errors import InvalidArgumentError
from ._basics import ILogger, Sealed, Weights, log_to, logged
from ._enums import TensorLocation
from ._runtime import ICudaEngine


class Refitter(Sealed):
    _settable = ("weights_validation",)
    weights_validation = True

    def __init__(self, engine: ICudaEngine, logger: ILogger) -> None:
        if not engine.refittable:
            raise TypeError("the engine cannot be refitted: build it with BuilderFlag.REFIT")
        self.engine, self.logger = engine, logger
        self._known = {entry["name"]: entry for entry in engine.description["weights"]}
        self._weights: dict[str, Array] = {}

    def get_all_weights(self) -> list[str]:
        return list(self._known)

    def get_missing_weights(self) -> list[str]:
        """The engine keeps the weights that are not set, so none is ever missing."""
        return []

    def _set(self, name: str, weights: Any, location: TensorLocation) -> None:
        if name not in self._known or location != TensorLocation.HOST:
            raise InvalidArgumentError(f"'{name}' is not one of the engine's weights, in host memory")
        array = weights.numpy() if isinstance(weights, Weights) else np.asarray(weights)
        dtype, shape = numpy_dtype(DTYPE_CODES[self._known[name]["dtype"]]), self._known[name]["shape"]
        if array.dtype != dtype or array.size != np.prod(shape):
            raise InvalidArgumentError(f"weights '{name}' are {dtype} {shape}, not {array.dtype} {list(array.shape)}")
        self._weights[name] = array.reshape(shape)

    def set_named_weights(self, name: str, weights: Any, location: TensorLocation = TensorLocation.HOST) -> bool:
        return bool(logged(self.logger, False, self._set, name, weights, location))

    def unset_named_weights(self, weights_name: str) -> bool:
        return self._weights.pop(weights_name, None) is not None

    def _refit(self) -> None:
        self.engine.become(self.engine.native.refit(self._weights, log=log_to(self.logger)))

    def refit_cuda_engine(self) -> bool:
        return bool(logged(self.logger, False, self._refit))

    def refit_cuda_engine_async(self, stream_handle: int) -> bool:
        return self.refit_cuda_engine()


class OnnxParserRefitter(Sealed):
    """Sets a refitter's weights from the initializers of an ONNX model. It needs `onnx`."""

    def __init__(self, refitter: Refitter, logger: ILogger) -> None:
        self._refitter = refitter

    def refit_from_bytes(self, model: Buffer, path: Path | None = None) -> bool:
        import onnx

        folder = os.path.dirname(os.path.abspath(path)) if path else os.getcwd()
        if not logged(self._refitter.logger, False, Model, model, folder):
            return False
        names = set(self._refitter.get_all_weights())
        given = [tensor for tensor in onnx.load_from_string(bytes(model)).graph.initializer if tensor.name in names]
        return bool(given) and all(
            self._refitter.set_named_weights(tensor.name, onnx.numpy_helper.to_array(tensor, folder))
            for tensor in given
        )

    def refit_from_file(self, model: Path) -> bool:
        with open(model, "rb") as file:
            return self.refit_from_bytes(file.read(), model)
