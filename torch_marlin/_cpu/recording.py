"""Records what some work does on the CPU, as a CUDA graph does on a GPU."""

from collections.abc import Callable, Iterable
from functools import partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from .._runtime.waiting import waits_for_values
from . import calls

_READING = (Tensor.tolist, Tensor.numpy, Tensor.__array__)  # they pass the dispatcher by


def _tensors(values: Any) -> list[Tensor]:
    """Those in an op's arguments or results. `tree_leaves` would take longer than many of the ops do."""
    if isinstance(values, Tensor):
        return [values] if values.numel() else []
    nested = (each for each in values if isinstance(each, Tensor | list | tuple))
    return [tensor for each in nested for tensor in _tensors(each)]


def _memory_of(values: Iterable[Any]) -> set[int]:
    return {each.untyped_storage().data_ptr() for each in _tensors(values)}


def _did_it_all(made: list[calls.Call], given: set[int], results: set[int]) -> bool:
    """Whether these native calls alone lead from an op's arguments to its results."""
    known = set(given)
    for call in made:
        if not _memory_of(call.inputs) <= known:
            return False
        known |= _memory_of(call.outputs)
    return bool(made) and results <= known


def _run_into(outputs: list[Tensor], op: Callable[[], Any]) -> None:
    results = op()
    for output, result in zip(outputs, [results] if isinstance(results, Tensor) else _tensors(results), strict=True):
        output.copy_(result)


class _Recording(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[calls.Call | Callable[[], Any]] = []
        self.is_whole = True

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        run = partial(op, *args, **kwargs)
        with calls.listening() as made:
            out = run()
        given = _memory_of((*args, *kwargs.values()))
        results = _memory_of([out])
        changes_a_shape = torch.Tag.inplace_view in op.tags
        if waits_for_values(op, args, kwargs, "cpu") or changes_a_shape or op._opname == "lift_fresh":
            self.is_whole = False
        elif op.namespace == "marlin" and _did_it_all(made, given, results):
            self.calls += made
        elif not results <= given:
            self.calls.append(partial(_run_into, _tensors(out), run))
        elif op._schema.is_mutable or op.namespace not in ("aten", "prim"):  # a view needs no call
            self.calls.append(run)
        return out


class _Watching(TorchFunctionMode):
    def __init__(self, recording: _Recording) -> None:
        super().__init__()
        self._recording = recording

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in _READING:
            self._recording.is_whole = False
        return function(*args, **kwargs or {})


def record(work: Callable[[], None]) -> list[Callable[[], None]] | None:
    """Runs the work. Returns the calls that do it again, or None if what it does depends on its tensors' values."""
    with _Recording() as recording, _Watching(recording):
        work()
    if not recording.is_whole:
        return None
    again: list[Any] = []
    for is_native, run in groupby(recording.calls, lambda each: isinstance(each, calls.Call)):
        steps: list[Any] = list(run)
        again += [calls.in_sequence(steps)] if is_native else steps
    return again
