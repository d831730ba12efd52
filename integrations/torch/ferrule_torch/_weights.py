"""Noticing that a weight which an engine has built in has changed.

A tensor's version misses writes through `.data`, through NumPy and under `inference_mode`, so it is of no use here. A
weight on the CPU is compared with a copy in each call. On a GPU that would take as long as a small network, so there
its storage is marked copy-on-write, with nothing left to share it. PyTorch lifts that mark whenever it hands the memory
out for writing, and only then is the content compared.
"""

import hashlib
import itertools
from collections.abc import Sequence
from typing import Any

import torch

MARKED_DEVICES = {"cuda"}

# From a storage's address to the number of its latest marking. Engines share weights, and one that marks a storage
# again must not hide the write from the others.
_markings: dict[int, int] = {}
_numbers = itertools.count()
_is_marked, _address = getattr(torch._C, "_is_cow_tensor", None), getattr(torch._C, "_data_address", None)


def is_weight(value: Any) -> bool:
    """Dynamo passes parameters and buffers as inputs. They are built in, so that they can be folded and packed."""
    return isinstance(value, torch.nn.Parameter) or hasattr(value, "_dynamo_static_input_type")


def bits_of(x: Any) -> Any:
    """Its bytes as integers, so that NaN equals itself."""
    flat = x.detach().contiguous().view(-1).view(torch.uint8)
    return flat.view(torch.int64) if not len(flat) % 8 and not flat.storage_offset() % 8 else flat


def digest_of(x: Any) -> bytes:
    return hashlib.sha256(bits_of(x).to("cpu", copy=True).numpy()).digest()


def mark(x: Any) -> bool:
    """False if writes to the tensor cannot be noticed, as with memory that another library owns or sees."""
    if not _is_marked or not _address or x.device.type not in MARKED_DEVICES or not x.untyped_storage().resizable():
        return False
    if not _is_marked(x):
        try:
            torch._lazy_clone(x.detach())
        except RuntimeError:
            return False
        _markings[_address(x)] = next(_numbers)
    return bool(_is_marked(x))


def stamps_of(weights: Sequence[Any]) -> list[tuple[Any, ...]]:
    """This runs in every call, on hundreds of tensors, so its loops are those of the interpreter."""
    if not _is_marked or not _address:
        return []
    markings = map(_markings.get, map(_address, weights))
    return list(zip(map(_is_marked, weights), markings, map(torch.Tensor.storage_offset, weights), strict=True))


class BuiltIn:
    """What some of a graph's arguments held when engines were built with them. It keeps none of them alive."""

    def __init__(self, arguments: Sequence[Any], places: Sequence[int]) -> None:
        self.places = places
        self.digests = {i: digest_of(arguments[i]) for i in places if mark(arguments[i])}
        self.copies = {i: bits_of(arguments[i]).clone() for i in places if i not in self.digests}
        self.stamps = stamps_of([arguments[i] for i in self.digests])

    def changed(self, arguments: Sequence[Any]) -> list[int]:
        changed = [i for i, copy in self.copies.items() if not torch.equal(bits_of(arguments[i]), copy)]
        stamps = stamps_of([arguments[i] for i in self.digests])
        if stamps == self.stamps:
            return changed
        touched = [i for i, now, then in zip(self.digests, stamps, self.stamps, strict=True) if now != then]
        for i in touched:
            is_marked = mark(arguments[i])
            if digest_of(arguments[i]) != self.digests[i]:
                changed.append(i)
            elif not is_marked:
                del self.digests[i]
                self.copies[i] = bits_of(arguments[i]).clone()
        if not changed:
            self.stamps = stamps_of([arguments[i] for i in self.digests])
        return changed
