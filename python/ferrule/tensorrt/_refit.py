"""Changing an engine's weights."""

from typing import Any, ClassVar

import numpy as np

from .._tensors import DTYPE_CODES, Array
from ..errors import InvalidArgumentError
from ._basics import Reporting, Weights, log_to, volume
from ._enums import TensorLocation, WeightsRole, data_type_of
from ._interfaces import ILogger
from ._memory import address_of, download
from ._runtime import ICudaEngine


class Refitter(Reporting):
    """Weights are read when the engine is refitted. Those that are not set keep their values, so none is missing."""

    _settings: ClassVar = {"weights_validation": True, "max_threads": 1}

    def __init__(self, engine: ICudaEngine, logger: ILogger) -> None:
        if not engine.refittable:
            raise TypeError("the engine cannot be refitted: build it with BuilderFlag.REFIT")
        self._engine, self.logger = engine, logger
        self._known = {entry["name"]: entry for entry in engine.description["weights"]}
        self._given: dict[str, tuple[Weights, TensorLocation]] = {}

    # ---- By name ----

    def get_all_weights(self) -> list[str]:
        return list(self._known)

    def get_missing_weights(self) -> list[str]:
        return []

    def _prototype(self, name: str) -> Weights:
        if name not in self._known:
            raise InvalidArgumentError(f"the engine has no weights named '{name}'")
        return Weights(data_type_of(DTYPE_CODES[self._known[name]["dtype"]]), 0, volume(self._known[name]["shape"]))

    def get_weights_prototype(self, weights_name: str) -> Weights:
        prototype: Weights = self._guarded(Weights(), self._prototype, weights_name)
        return prototype

    def _give(self, name: str, weights: Weights, location: TensorLocation) -> None:
        wanted = self._prototype(name)
        if (weights.dtype, weights.size) != (wanted.dtype, wanted.size) or (weights.size and not weights._address):
            raise InvalidArgumentError(
                f"weights '{name}' must be {wanted.size} of {wanted.dtype}, not {weights.size} of {weights.dtype}"
            )
        self._given[name] = weights, location if weights._array is None else TensorLocation.HOST

    def set_named_weights(self, name: str, weights: Any, location: TensorLocation = TensorLocation.HOST) -> bool:
        return self._succeeds(self._give, name, Weights(weights), location)

    def unset_named_weights(self, weights_name: str) -> bool:
        return self._given.pop(weights_name, None) is not None

    def get_named_weights(self, weights_name: str) -> Weights:
        return self._given[weights_name][0] if weights_name in self._given else Weights()

    def get_weights_location(self, weights_name: str) -> TensorLocation:
        return self._given[weights_name][1] if weights_name in self._given else TensorLocation.HOST

    # ---- By layer and role. Weights that no layer has in a role count as a constant layer of their name. ----

    def get_all(self) -> tuple[list[str], list[WeightsRole]]:
        entries = self._known.values()
        roles = [WeightsRole.__members__.get(entry.get("role", "").upper(), WeightsRole.CONSTANT) for entry in entries]
        return [entry.get("layer", entry["name"]) for entry in entries], roles

    def get_missing(self) -> tuple[list[str], list[WeightsRole]]:
        return [], []

    def set_weights(self, layer_name: str, role: WeightsRole, weights: Any) -> bool:
        for name, layer, own in zip(self._known, *self.get_all(), strict=True):
            if layer == layer_name and role in (own, WeightsRole.ANY):
                return self.set_named_weights(name, weights)
        self._report(InvalidArgumentError(f"the engine has no layer '{layer_name}' with weights of {role}"))
        return False

    def set_dynamic_range(self, tensor_name: str, range: Any) -> bool:
        return self._refuse("Refitter.set_dynamic_range")

    def get_tensors_with_dynamic_range(self) -> list[str]:
        return []

    # ---- Refitting ----

    def _array(self, name: str, stream: int) -> Array:
        weights, location = self._given[name]
        is_on_device = location == TensorLocation.DEVICE
        data = download(weights._address, weights.nbytes, stream) if is_on_device else weights._bytes()
        return np.reshape(weights._elements(data), self._known[name]["shape"])

    def _refit(self, stream: int) -> None:
        if arrays := {name: self._array(name, stream) for name in self._given}:
            self._engine._become(self._engine.native.refit(arrays, log=log_to(self.logger)))
        self._given.clear()  # the engine holds them now, so the script may free them

    def refit_cuda_engine_async(self, stream_handle: Any = 0) -> bool:
        """It returns when the engine is ready."""
        return self._succeeds(self._refit, address_of(stream_handle))

    refit_cuda_engine = refit_cuda_engine_async
