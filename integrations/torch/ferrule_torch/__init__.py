"""A torch.compile back end: `torch.compile(model, backend="ferrule", options={"precision": "fp16"})`."""

import importlib.util
import tempfile
from collections.abc import Callable, Mapping, Sequence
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


def version_of(tensor: Any) -> int:
    return 0 if tensor.is_inference() else int(tensor._version)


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
    # The built-in weights are kept alive, so that no other tensor can take the address of one.
    built_in: list[Any] = []
    stamps: list[tuple[int, int]] = []

    def run(*arguments: Any) -> list[Any]:
        if torch.is_grad_enabled() and any(arguments[i].requires_grad for i in weights + varying):
            raise UnsupportedError("Ferrule computes no gradients: call the model under torch.no_grad()")
        now = [(arguments[i].data_ptr(), version_of(arguments[i])) for i in weights]
        if now != stamps:
            engines.clear()
            built_in[:], stamps[:] = [arguments[i].detach() for i in weights], now
        key = (*(arguments[i].shape for i in varying), *(arguments[i] for i in numbers))
        compiled = engines.get(key)
        if not compiled:
            if len(engines) >= MOST_ENGINES:
                del engines[next(iter(engines))]
            compiled = engines[key] = Compiled(graph, arguments, varying, options or {})
        return compiled(arguments)

    return run
