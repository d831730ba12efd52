"""A torch.compile back end: `torch.compile(model, backend="ferrule", options={"precision": "fp16"})`."""

import gc
import importlib.util
import tempfile
from collections.abc import Callable, Mapping, Sequence
from itertools import compress
from operator import attrgetter
from pathlib import Path
from typing import Any

import torch

import ferrule
from ferrule.errors import UnsupportedError

__all__ = ["backend"]

MOST_ENGINES = 8  # for each graph


def is_weight(value: Any) -> bool:
    """Dynamo passes parameters and buffers as inputs. They are built in, so that they can be folded and packed."""
    return isinstance(value, torch.nn.Parameter) or hasattr(value, "_dynamo_static_input_type")


class BuiltIn:
    """The weights that engines were built with. They are kept alive, so that no other tensor can take an address."""

    def __init__(self, weights: Sequence[Any]) -> None:
        self.kept = [x.detach() for x in weights]
        self.versioned = [not x.is_inference() for x in weights]
        self.stamps = self.stamps_of(weights)

    def stamps_of(self, weights: Sequence[Any]) -> list[int]:
        """This runs in every call, on hundreds of tensors, so its loops are those of the interpreter."""
        versions = map(attrgetter("_version"), compress(weights, self.versioned))
        return [*map(torch.Tensor.data_ptr, weights), *versions]

    def are(self, weights: Sequence[Any]) -> bool:
        try:
            return self.stamps == self.stamps_of(weights)
        except RuntimeError:  # one was replaced by an inference tensor, which has no version
            return False


class Specialised(torch.nn.Module):
    """The graph as a function of its varying tensors alone, which returns tensors alone."""

    def __init__(self, graph: Any, arguments: Sequence[Any], varying: Sequence[int]) -> None:
        super().__init__()
        self.graph, self.varying = graph, varying
        self.others = [None if isinstance(x, torch.Tensor) else x for x in arguments]
        for i, x in enumerate(arguments):
            if isinstance(x, torch.Tensor) and i not in varying:
                self.register_buffer(f"weight_{i}", x.detach().clone())

    def results(self, *tensors: Any) -> Sequence[Any]:
        given = dict(zip(self.varying, tensors, strict=True))
        return list(self.graph(*(given.get(i, getattr(self, f"weight_{i}", x)) for i, x in enumerate(self.others))))

    def forward(self, *tensors: Any) -> tuple[Any, ...]:
        return tuple(y for y in self.results(*tensors) if isinstance(y, torch.Tensor))


class Compiled:
    """An engine for one set of shapes."""

    def __init__(
        self, graph: Any, arguments: Sequence[Any], varying: Sequence[int], options: Mapping[str, Any]
    ) -> None:
        with torch.inference_mode(False), torch.no_grad():
            module = Specialised(graph, arguments, varying)
            tensors = tuple(arguments[i].detach().clone() for i in varying)
            watched = [*tensors, *module.buffers()]
            before = [x._version for x in watched]
            results = module.results(*tensors)
            if before != [x._version for x in watched]:
                raise UnsupportedError("the function changes an input or a buffer in place: is the model in eval()?")
            # For each result: a tensor's device and strides, which later code may rely on, or the value itself.
            self.layouts = [(y.device, y.stride()) if isinstance(y, torch.Tensor) else None for y in results]
            self.literals = [None if isinstance(y, torch.Tensor) else y for y in results]
            places = [x.device for x in (*watched, *results) if isinstance(x, torch.Tensor)]
            device = next((str(place) for place in places if place.type == "cuda"), "cpu")
            names = {f"input_{i}": i for i in varying}
            with tempfile.TemporaryDirectory() as scratch:
                path, modern = Path(scratch, "model.onnx"), importlib.util.find_spec("onnxscript") is not None
                torch.onnx.export(module.eval(), tensors, path, input_names=list(names), dynamo=modern, verbose=False)
                model = ferrule.Model(path)
                self.used = [names[info.name] for info in model.inputs]
                sample = {info.name: arguments[names[info.name]] for info in model.inputs}
                self.engine = ferrule.build(model, samples=[sample], **{"device": device, **options})
            for copy in watched:
                copy.set_()  # frees its memory, which the exporter's caches would hold

    def __call__(self, arguments: Sequence[Any]) -> list[Any]:
        outputs, results = iter(self.engine(*(arguments[i] for i in self.used))), list(self.literals)
        for index, layout in enumerate(self.layouts):
            if layout:
                y = results[index] = torch.as_tensor(next(outputs), device=layout[0])
                if y.stride() != layout[1] and 0 not in layout[1]:
                    results[index] = torch.empty_strided(y.shape, layout[1], dtype=y.dtype, device=y.device).copy_(y)
        return results


def backend(graph: Any, examples: Sequence[Any], options: Mapping[str, Any] | None = None) -> Callable[..., list[Any]]:
    """`options` are those of `ferrule.build`. An engine is built for each new set of shapes, and of weights."""
    weights = [i for i, x in enumerate(examples) if isinstance(x, torch.Tensor) and is_weight(x)]
    varying = [i for i, x in enumerate(examples) if isinstance(x, torch.Tensor) and not is_weight(x)]
    numbers = [i for i, x in enumerate(examples) if not isinstance(x, torch.Tensor)]
    engines: dict[object, Compiled] = {}
    built_in: BuiltIn | None = None

    def run(*arguments: Any) -> list[Any]:
        nonlocal built_in
        if torch.is_grad_enabled() and any(arguments[i].requires_grad for i in weights + varying):
            raise UnsupportedError("Ferrule computes no gradients: call the model under torch.no_grad()")
        key = (*(arguments[i].shape for i in varying), *(arguments[i] for i in numbers))
        # The work is queued before the weights are checked, so that the GPU does not wait for the check.
        results = engines[key](arguments) if key in engines else None
        current = [arguments[i] for i in weights]
        if not (built_in and built_in.are(current)):
            engines.clear()
            built_in = BuiltIn(current)
        elif results is not None:
            return results
        if len(engines) >= MOST_ENGINES:
            del engines[next(iter(engines))]
        engines[key] = Compiled(graph, arguments, varying, options or {})
        # Building ran the graph eagerly, on copies. PyTorch would keep their memory, and that of its activations.
        gc.collect()
        torch.cuda.empty_cache()
        return engines[key](arguments)

    return run
