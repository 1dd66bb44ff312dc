"""Repeats a call's launches for the next call on tensors of the same kind, with only the addresses changed.

Outside a CUDA graph most calls cost less on the GPU than checking and planning them does in Python.
"""

import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .driver import Launch, launch_again, on_forget

_NOT_TENSORS = {type(None), bool, int, float, str, torch.dtype}
_MAX_KEPT = 1024
_ALIGNMENT = 512  # as torch's allocator gives


class Work(NamedTuple):
    """What a call did, if that followed from its arguments' sizes and types alone."""

    launches: Sequence[Launch]
    scratch: Sequence[Tensor]
    held: Any  # whatever the launches point to, so that no address has stood for two things


class _Repeat(NamedTuple):
    outputs: list[tuple[tuple[int, ...], torch.dtype]]
    scratch_elements: int  # of one allocation that holds all the scratch tensors, in the first argument's dtype
    launches: Sequence[Launch]
    # A launch's words, one of them, the number of the tensor that it points into, and how many bytes into it.
    pointers: list[tuple[Any, int, int, int]]


class _Kept(threading.local):  # a launch's words are rewritten in place
    def __init__(self) -> None:
        self.repeats: dict[tuple[Any, ...], _Repeat] = {}


_kept = _Kept()
on_forget(lambda: _kept.repeats.clear())


class _Place(NamedTuple):
    """The addresses that a tensor had, and where they will lie in the next call."""

    start: int
    end: int
    number: int
    offset: int

    @staticmethod
    def of(tensor: Tensor, number: int, offset: int) -> "_Place":
        start = tensor.data_ptr()
        return _Place(start, start + (tensor.nbytes if tensor.is_contiguous() else 1), number, offset)


def _as_repeat(work: Work, inputs: list[Tensor], outputs: Sequence[Tensor]) -> _Repeat | None:
    """None if a pointer does not lie in exactly one tensor, as when an input had to be copied."""
    named = (*inputs, *outputs)
    places = [_Place.of(tensor, number, 0) for number, tensor in enumerate(named)]
    scratch_bytes = 0
    for tensor in work.scratch:
        places.append(_Place.of(tensor, len(named), scratch_bytes))
        scratch_bytes += tensor.nbytes + -tensor.nbytes % _ALIGNMENT
    pointers = []
    for kernel, words in work.launches:
        for index in kernel.pointer_words:
            if address := words[index]:
                found = [place for place in places if place.start <= address < place.end]
                if len(found) != 1:
                    return None
                pointers.append((words, index, found[0].number, found[0].offset + address - found[0].start))
    kinds = [(tuple(out.shape), out.dtype) for out in outputs]
    return _Repeat(kinds, scratch_bytes // inputs[0].itemsize, work.launches, pointers)


def _kind_of_call(function: Any, args: tuple[Any, ...]) -> tuple[tuple[Any, ...], list[int]]:
    """All but the tensors' values and addresses, and those addresses."""
    kinds, addresses, odd_bits = [], [], 0
    for arg in args:
        if type(arg) in _NOT_TENSORS:
            kinds.append(arg)
        else:
            kinds.append((arg.shape, arg.dtype, arg.get_device(), arg.is_contiguous() or arg.stride()))
            addresses.append(address := arg.data_ptr())
            odd_bits |= address
    return (function, odd_bits % 16 == 0 or tuple(address % 16 for address in addresses), *kinds), addresses


def checking_once(allocate: Callable[..., Any]) -> Callable[..., Any]:
    """For the CPU, where only the checks can be saved. The outputs must be contiguous."""
    known: dict[tuple[Any, ...], list[tuple[torch.Size, torch.dtype]]] = {}

    def allocate_again(*args: Any) -> Any:
        key, _ = _kind_of_call(None, args)
        if kinds := known.get(key):
            outputs = tuple(args[0].new_empty(shape, dtype=dtype) for shape, dtype in kinds)
            return outputs[0] if len(outputs) == 1 else outputs
        out = allocate(*args)
        if len(known) >= _MAX_KEPT:
            known.clear()
        known[key] = [(each.shape, each.dtype) for each in (out if isinstance(out, tuple) else [out])]
        return out

    return allocate_again


def repeating(allocate: Callable[..., Any], compute: Callable[..., Work | None]) -> Callable[..., Any]:
    """The CUDA implementation of an op whose outputs are contiguous."""

    def implementation(*args: Any) -> Any:
        key, addresses = _kind_of_call(compute, args)
        if repeat := _kept.repeats.get(key):
            outputs = []
            for shape, dtype in repeat.outputs:
                outputs.append(out := args[0].new_empty(*shape, dtype=dtype))
                addresses.append(out.data_ptr())
            if repeat.scratch_elements:
                scratch = args[0].new_empty(repeat.scratch_elements)
                addresses.append(scratch.data_ptr())
            for words, index, number, offset in repeat.pointers:
                words[index] = addresses[number] + offset
            launch_again(repeat.launches)
            return out if len(outputs) == 1 else tuple(outputs)
        work = compute(out := allocate(*args), *args)
        inputs = [arg for arg in args if isinstance(arg, Tensor)]
        if work and work.launches and (repeat := _as_repeat(work, inputs, out if isinstance(out, tuple) else [out])):
            if len(_kept.repeats) >= _MAX_KEPT:
                _kept.repeats.clear()
            _kept.repeats[key] = repeat
        return out

    return implementation
