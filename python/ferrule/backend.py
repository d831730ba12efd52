"""Ferrule as an `onnx.backend`: `prepare(model, "CUDA").run(inputs)`."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.backend.base import Backend, BackendRep

from ._call import Outputs, name_inputs
from ._engine import Engine, build
from ._model import Model
from ._values import flatten_value, restore_value
from .errors import DeviceError, InvalidArgumentError


class FerruleRep(BackendRep):
    """Builds at the first run, and again for inputs that the engine was not built for."""

    def __init__(self, model: Model, options: Mapping[str, Any]) -> None:
        self.model, self.options = model, options
        self.engine: Engine | None = None

    def run(self, inputs: Any, **_: Any) -> Outputs:
        given = inputs if isinstance(inputs, list | tuple) else [inputs]
        parts = {info.name: info for info in self.engine.inputs} if self.engine else {}
        feed: dict[str, Any] = {}
        for declared, value in zip(self.model.inputs, name_inputs(self.model.inputs, given, {}), strict=True):
            feed |= flatten_value(declared, value, parts)
        try:
            tensors = self.engine(feed) if self.engine else None
        except InvalidArgumentError:
            tensors = None
        if tensors is None:
            self.engine = build(self.model, samples=[feed], **self.options)
            tensors = self.engine(feed)
        outputs = Outputs(restore_value(declared, tensors.as_dict()) for declared in self.model.outputs)
        outputs.names = tuple(declared.name for declared in self.model.outputs)
        return outputs


class FerruleBackend(Backend):
    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **options: Any) -> FerruleRep:
        """The options are those of `ferrule.build`, but the precision is fp32 unless they say otherwise."""
        kept = {name: value for name, value in options.items() if name not in ("rtol", "atol")}  # ONNX's test runner's
        return FerruleRep(Model(model), {"precision": "fp32", "device": device.lower(), **kept})

    @classmethod
    def run_node(
        cls, node: onnx.NodeProto, inputs: Any, device: str = "CPU", outputs_info: Any = None, **options: Any
    ) -> Outputs:
        names: Sequence[str] = [name for name in node.input if name]
        given = inputs if isinstance(inputs, Mapping) else dict(zip(names, inputs, strict=True))
        feed = {name: np.asarray(value) for name, value in given.items()}
        declared = [
            helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape) for n, x in feed.items()
        ]
        results = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
        opsets = [helper.make_opsetid("", options.pop("opset_version", onnx.defs.onnx_opset_version()))]
        opsets += [helper.make_opsetid(node.domain, 1)] if node.domain else []
        model = helper.make_model(helper.make_graph([node], "node", declared, results), opset_imports=opsets)
        return cls.prepare(model, device, **options).run(feed)

    @classmethod
    def supports_device(cls, device: str) -> bool:
        try:
            cls.run_node(helper.make_node("Identity", ["x"], ["y"]), [np.float32(0)], device, guard="off", cache="off")
        except (DeviceError, InvalidArgumentError):
            return False
        return True


prepare = FerruleBackend.prepare
run_model = FerruleBackend.run_model
run_node = FerruleBackend.run_node
supports_device = FerruleBackend.supports_device
