"""A graph's engine, by way of ONNX."""

import logging
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

import ferrule
from ferrule.errors import UnsupportedError, ValueFaultError

from ._graph import Graph, LeftToPyTorch
from ._weights import bits_of


class Wrapped:
    """Stands for a tensor of which the graph asks only the value."""

    def __init__(self, tensor: Any) -> None:
        self.value = tensor.item()

    def item(self) -> Any:
        return self.value


class Specialised(torch.nn.Module):
    """The graph as a function of its varying tensors alone."""

    def __init__(self, graph: Graph, arguments: Sequence[Any], varying: Sequence[int]) -> None:
        super().__init__()
        self.graph, self.extents, self.varying = graph.module, graph.extents, varying
        self.others = [None if isinstance(x, torch.Tensor) else x for x in arguments]
        for i, x in enumerate(arguments):
            if i in graph.wrapped:
                self.others[i] = Wrapped(x)
            elif isinstance(x, torch.Tensor) and i not in varying:
                self.register_buffer(f"weight_{i}", x.detach().clone())

    def forward(self, *tensors: Any) -> Any:
        given = dict(zip(self.varying, tensors, strict=True))
        given |= {i: given[tensor].shape[axis] for i, (tensor, axis) in self.extents.items()}
        return self.graph(*(given.get(i, getattr(self, f"weight_{i}", x)) for i, x in enumerate(self.others)))


def try_eagerly(module: Specialised, tensors: Sequence[Any], arguments: Sequence[Any]) -> None:
    """Runs the graph on copies, to find the effects that an engine would not have."""
    copies = dict(zip(module.varying, tensors, strict=True))
    copies |= {int(name.removeprefix("weight_")): x for name, x in module.named_buffers(recurse=False)}
    gpus = sorted({x.device.index for x in copies.values() if x.is_cuda})

    def generators() -> list[bytes]:
        return [state.numpy().tobytes() for state in (torch.get_rng_state(), *map(torch.cuda.get_rng_state, gpus))]

    with torch.random.fork_rng(gpus):
        versions, states = [x._version for x in copies.values()], generators()
        module(*tensors)
        is_random = states != generators()
    unchanged = all(torch.equal(bits_of(x), bits_of(arguments[i])) for i, x in copies.items())
    if not unchanged or versions != [x._version for x in copies.values()]:
        raise UnsupportedError("the function changes an input or a buffer in place: is the model in eval()?")
    if is_random:
        raise LeftToPyTorch("it draws random numbers, which must come from PyTorch's generator")


def export(module: Specialised, tensors: Sequence[Any], axes: Sequence[Sequence[int]], path: Path) -> None:
    """Axes that the exporter cannot leave open are fixed."""
    names = [f"input_{i}" for i in module.varying]
    if any(axes):
        shapes = {"tensors": tuple(dict.fromkeys(each, torch.export.Dim.AUTO) for each in axes)}
        try:
            program = torch.export.export(module, tuple(tensors), dynamic_shapes=shapes, strict=False)
            torch.onnx.export(program, (), path, input_names=names, dynamo=True, verbose=False)
            return
        except Exception as error:  # the exporter has no one class for its refusals
            logging.getLogger("ferrule").warning("each shape gets its own engine, since the export failed: %s", error)
    torch.onnx.export(module, tuple(tensors), path, input_names=names, dynamo=True, verbose=False)


class Compiled:
    """An engine for the shapes of these arguments, and for any others that Dynamo has left open."""

    def __init__(
        self, graph: Graph, arguments: Sequence[Any], varying: Sequence[int], options: Mapping[str, Any]
    ) -> None:
        with torch.inference_mode(False), torch.no_grad(), tempfile.TemporaryDirectory() as scratch:
            module = Specialised(graph, arguments, varying).eval()
            tensors = [arguments[i].detach().clone() for i in varying]
            try_eagerly(module, tensors, arguments)
            path = Path(scratch, "model.onnx")
            export(module, tensors, [graph.dynamic_axes.get(i, ()) for i in varying], path)
            copies = [*tensors, *module.buffers(recurse=False)]
            places = [x.device for x in (*copies, *graph.outputs)]
            device = next((str(place) for place in places if place.type == "cuda"), "cpu")
            for copy in copies:
                copy.set_()  # frees its memory, which the exporter's caches would hold
            model = ferrule.Model(path)
            self.used = [int(info.name.removeprefix("input_")) for info in model.inputs]
            sample = {info.name: arguments[i] for info, i in zip(model.inputs, self.used, strict=True)}
            self.engine = ferrule.build(model, samples=[sample], **{"device": device, **options})
        # Between floats, a fault is an overflow, and shows as NaN as it does in eager FP16. Only other calls must wait.
        all_floats = all("float" in info.dtype.name for info in (*self.engine.inputs, *self.engine.outputs))
        is_checked = self.engine.uses_gpu and str(options.get("run_checks")).lower() != "false"
        self.waits = is_checked and (self.engine.may_wait or not all_floats)

    def takes(self, arguments: Sequence[Any]) -> bool:
        return any(
            all(
                least <= extent <= most
                for i, (smallest, _, largest) in zip(self.used, profile.values(), strict=True)
                for least, extent, most in zip(smallest, arguments[i].shape, largest, strict=True)
            )
            for profile in self.engine.profiles
        )

    def start(self, arguments: Sequence[Any]) -> Sequence[Any]:
        inputs = [arguments[i] for i in self.used]
        try:
            return self.engine(*inputs)
        except ValueFaultError:
            if self.engine.may_wait or not any(x.is_cuda for x in inputs):
                raise
        return self.engine(*inputs)  # the fault was an earlier call's, which got NaN, and it has been logged

    def finish(self) -> None:
        """Waits, so that a fault is raised by the call that met it. A stream that is being captured cannot wait."""
        if self.waits and not torch.cuda.is_current_stream_capturing():
            self.engine.synchronize()
