"""Runs a step on the CPU again without its Python, as a CUDA graph does on a GPU."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from . import calls

# With the pointwise ones. Code that chooses by a tensor's values, as a loop over experts does, needs others.
_PLAIN_OPS = {"_to_copy", "addmm", "linear", "mm", "to"}


def _memory_of(values: Iterable[Any]) -> set[int]:
    return {each.untyped_storage().data_ptr() for each in values if isinstance(each, Tensor) and each.numel()}


def _did_it_all(made: list[calls.Call], given: set[int], results: set[int]) -> bool:
    """Whether these calls alone lead from an op's arguments to its results."""
    known = set(given)
    for call in made:
        if not _memory_of(call.inputs) <= known:
            return False
        known |= _memory_of(call.outputs)
    return bool(made) and results <= known


def _run_into(out: Tensor, op: Callable[[], Tensor]) -> None:
    out.copy_(op())


class _Recording(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.steps: list[Callable[[], None]] = []
        self.is_whole = True

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        run = partial(op, *args, **kwargs or {})
        with calls.listening() as made:
            out = run()
        given, results = _memory_of(tree_leaves((args, kwargs))), _memory_of(tree_leaves(out))
        if op.namespace == "marlin":
            self.is_whole &= _did_it_all(made, given, results)
            self.steps += [call.run for call in made]
        elif op._schema.is_mutable or not results or torch.Tag.nondeterministic_seeded in op.tags:
            self.is_whole = False
        elif not results <= given:  # a view needs no step
            self.is_whole &= isinstance(out, Tensor) and (torch.Tag.pointwise in op.tags or op._opname in _PLAIN_OPS)
            self.steps.append(partial(_run_into, out, run))
        return out


class Replay:
    """For work that does the same at every call, on inputs of the same shapes. It holds every tensor that it uses."""

    def __init__(self) -> None:
        self._inputs: list[Tensor] | None = None
        self._steps: list[Callable[[], None]] = []
        self._result: Tensor | None = None  # None: the work runs as it is

    def __call__(self, work: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        """The next call may overwrite the result."""
        if not inputs[0].is_cpu:
            return work(*inputs)
        if self._inputs is None:
            self._inputs = [each.clone() for each in inputs]
            with _Recording() as recording:
                result = work(*self._inputs)
            if recording.is_whole:
                self._steps, self._result = recording.steps, result
            return result
        if self._result is None:
            return work(*inputs)
        for own, new in zip(self._inputs, inputs, strict=True):
            own.copy_(new)
        for step in self._steps:
            step()
        return self._result
