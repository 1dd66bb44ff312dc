"""Repeats a call's launches for the next call on tensors of the same kind, with only the addresses changed.

Outside a CUDA graph most calls cost less on the GPU than checking and planning them does in Python. A call that cannot
be repeated is at least not checked again.
"""

import threading
from collections.abc import Callable, Sequence
from itertools import compress, starmap
from operator import not_
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .driver import Launch, current_context, launch_again, on_forget

_NOT_TENSORS = {type(None), bool, int, float, str, torch.dtype}
_MAX_KEPT = 1024
_ALIGNMENT = 512  # as torch's allocator gives

Sizes = tuple[int, ...]


class TorchStep(NamedTuple):
    """PyTorch's part in a call. The function holds no tensor, and makes its own views of those that it gets."""

    function: Callable[..., Any]
    operands: Sequence[Any]  # tensors or None; in a `_Repeat`, their numbers


class Work(NamedTuple):
    """What a call did, if that followed from its arguments' sizes and types alone."""

    steps: Sequence[Launch | TorchStep]
    scratch: Sequence[Tensor]
    held: Any  # whatever the launches point to, so that no address has stood for two things

    @staticmethod
    def joined(*parts: "Work | None", scratch: Sequence[Tensor] = ()) -> "Work | None":
        """One after another, with more scratch that lies between them."""
        works = [part for part in parts if part is not None]
        if len(works) < len(parts):
            return None
        steps = [step for work in works for step in work.steps]
        return Work(steps, [*scratch, *(tensor for work in works for tensor in work.scratch)], works)


class _Repeat(NamedTuple):
    empty: Callable[[Sizes, Sizes, torch.dtype], Tensor]  # from a shape and strides
    # The outputs, scratch that PyTorch needs, and one for all other scratch.
    tensors: list[tuple[Sizes, Sizes, torch.dtype]]
    outputs: int
    steps: Sequence[list[Launch] | TorchStep]  # none: the call must be planned again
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


def _allocator(device: torch.device) -> Callable[[Sizes, Sizes, torch.dtype], Tensor]:
    """Inductor's skips the dispatcher, but serves only the current device."""
    if device.index == torch._C._cuda_getDevice():
        return torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]
    return lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device=device)


def _kinds_of(outputs: Sequence[Tensor]) -> list[tuple[Sizes, Sizes, torch.dtype]]:
    return [(tuple(out.shape), out.stride(), out.dtype) for out in outputs]


def _is_same(tensor: Tensor, other: Tensor) -> bool:
    return tensor.data_ptr() == other.data_ptr() and _kinds_of([tensor]) == _kinds_of([other])


def _numbered(step: TorchStep, named: Sequence[Tensor]) -> TorchStep | None:
    numbers: list[int | None] = []
    for operand in step.operands:
        found = [None] if operand is None else [n for n, tensor in enumerate(named) if _is_same(operand, tensor)]
        if len(found) != 1:
            return None
        numbers += found
    return TorchStep(step.function, numbers)


def _as_repeat(work: Work, inputs: list[Tensor], outputs: Sequence[Tensor]) -> _Repeat | None:
    """None if a pointer or an operand does not lie in exactly one tensor, as when an input had to be copied."""
    operands = [each for step in work.steps if isinstance(step, TorchStep) for each in step.operands]
    is_operand = [any(each is not None and _is_same(each, own) for each in operands) for own in work.scratch]
    made = [*outputs, *compress(work.scratch, is_operand)]
    named = [*inputs, *made]
    places = [_Place.of(tensor, number, 0) for number, tensor in enumerate(named)]
    scratch_bytes = 0
    for tensor in compress(work.scratch, map(not_, is_operand)):
        places.append(_Place.of(tensor, len(named), scratch_bytes))
        scratch_bytes += tensor.nbytes + -tensor.nbytes % _ALIGNMENT
    steps: list[Any] = []
    pointers = []
    for step in work.steps:
        if isinstance(step, TorchStep):
            steps.append(_numbered(step, named))
            continue
        if not (steps and isinstance(steps[-1], list)):
            steps.append([])
        steps[-1].append(step)
        for index in step.kernel.pointer_words:
            if address := step.words[index]:
                found = [place for place in places if place.start <= address < place.end]
                if len(found) != 1:
                    return None
                pointers.append((step.words, index, found[0].number, found[0].offset + address - found[0].start))
    tensors = _kinds_of(made)
    if scratch_bytes:
        tensors.append(((scratch_bytes,), (1,), torch.uint8))
    return None if None in steps else _Repeat(_allocator(inputs[0].device), tensors, len(outputs), steps, pointers)


def _kind_of_call(args: tuple[Any, ...]) -> tuple[tuple[Any, ...], list[int]]:
    """All but the tensors' values and addresses, and those addresses."""
    kinds: list[Any] = []
    addresses, odd_bits = [], 0
    for arg in args:
        if type(arg) in _NOT_TENSORS:
            kinds.append(arg)
        else:
            kinds += (arg.shape, arg.dtype, arg.get_device(), arg.is_contiguous() or arg.stride())
            addresses.append(address := arg.data_ptr())
            odd_bits |= address
    if odd_bits % 16:
        kinds.append(tuple(address % 16 for address in addresses))
    return tuple(kinds), addresses


def checking_once(allocate: Callable[..., Any]) -> Callable[..., Any]:
    """For the CPU, where only the checks can be saved. The outputs must be contiguous."""
    known: dict[tuple[Any, ...], list[tuple[torch.Size, torch.dtype]]] = {}

    def allocate_again(*args: Any) -> Any:
        key, _ = _kind_of_call(args)
        if kinds := known.get(key):
            outputs = tuple(args[0].new_empty(shape, dtype=dtype) for shape, dtype in kinds)
            return outputs[0] if len(outputs) == 1 else outputs
        out = allocate(*args)
        if len(known) >= _MAX_KEPT:
            known.clear()
        known[key] = [(each.shape, each.dtype) for each in (out if isinstance(out, tuple) else [out])]
        return out

    return allocate_again


def _keep(key: tuple[Any, ...], work: Work | None, args: tuple[Any, ...], outputs: Sequence[Tensor]) -> None:
    inputs = [arg for arg in args if isinstance(arg, Tensor)]
    repeat = _as_repeat(work, inputs, outputs) if work and work.steps else None
    if len(_kept.repeats) >= _MAX_KEPT:
        _kept.repeats.clear()
    _kept.repeats[key] = repeat or _Repeat(_allocator(inputs[0].device), _kinds_of(outputs), len(outputs), (), [])


def _run_again(step: Any, args: tuple[Any, ...], made: list[Tensor]) -> None:
    named = [*(arg for arg in args if type(arg) not in _NOT_TENSORS), *made]
    step.function(*(None if number is None else named[number] for number in step.operands))


def repeating(allocate: Callable[..., Any], compute: Callable[..., Work | None]) -> Callable[..., Any]:
    """The CUDA implementation of an op whose outputs are contiguous."""

    def implementation(*args: Any) -> Any:
        kind, addresses = _kind_of_call(args)
        key = (compute, torch._C._cuda_getDevice(), current_context(), kind)
        if repeat := _kept.repeats.get(key):
            tensors = list(starmap(repeat.empty, repeat.tensors))
            out = tensors[0] if repeat.outputs == 1 else tuple(tensors[: repeat.outputs])
            if repeat.steps:
                addresses += map(Tensor.data_ptr, tensors)
                for words, index, number, offset in repeat.pointers:
                    words[index] = addresses[number] + offset
                for step in repeat.steps:
                    if type(step) is list:
                        launch_again(step)
                    else:
                        _run_again(step, args, tensors)
                return out
        else:
            out = allocate(*args)
        work = compute(out, *args)
        if work or not repeat:
            _keep(key, work, args, out if isinstance(out, tuple) else [out])
        return out

    return implementation
