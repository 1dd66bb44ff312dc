"""Runs work eagerly the first time, and as a CUDA graph from then on if it can be captured."""

import functools
import gc
import threading
import warnings
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

Work = Callable[[], None]

_INDEXING = ("index", "index_put", "index_put_", "_index_put_impl_")
_capturing = threading.Lock()


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """One for all captures, since cuBLAS keeps a workspace for each stream that it has seen."""
    return torch.cuda.Stream(device)


class _NoWaiting(TorchDispatchMode):
    """Raises before an op that waits for the device. The op itself would spoil the capture, and calls after it."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, op._opname
        if name in _INDEXING:
            waits = any(index is not None and (index.is_cpu or index.dtype == torch.bool) for index in args[1])
        elif name == "_to_copy":
            waits = (kwargs.get("device") or args[0].device).type != args[0].device.type
        elif name == "copy_":
            waits = isinstance(args[1], Tensor) and args[0].device != args[1].device
        else:
            by_values = torch.Tag.data_dependent_output in op.tags or torch.Tag.dynamic_output_shape in op.tags
            waits = by_values and kwargs.get("output_size") is None
        if waits and (name == "_to_copy" or any(isinstance(each, Tensor) and each.is_cuda for each in args)):
            raise RuntimeError(f"{op} waits for the device")
        return op(*args, **kwargs)


class Graphs:
    """The graphs of one session. They share their scratch memory, so none may leave a result in it."""

    def __init__(self, device: torch.device, obstacle: str | None) -> None:
        self.device, self._obstacle = device, obstacle
        self._graphs: dict[Hashable, torch.cuda.CUDAGraph] = {}
        self._failures: dict[Hashable, str] = {}

    def has(self, key: Hashable) -> bool:
        return key in self._graphs

    def obstacle(self, key: Hashable) -> str | None:
        return self._failures.get(key, self._obstacle) if self.device.type == "cuda" else None

    def run(self, key: Hashable, work: Work, python_state: Callable[[], Any] = lambda: None) -> None:
        if (graph := self._graphs.get(key)) is not None:
            graph.replay()
        elif self.device.type != "cuda" or self.obstacle(key):
            work()
        else:
            with self._aside():
                before = python_state()
                work()
                if python_state() != before:
                    self._failures[key] = "each step changes the model's state outside its tensors"
                    return
                try:
                    self._graphs[key] = self._capture(work, _NoWaiting())
                except torch.OutOfMemoryError:
                    raise
                except RuntimeError as error:
                    self._failures[key] = str(error).partition("\n")[0]

    def replace(self, key: Hashable, compiled: Work) -> None:
        """Runs a compiled form of the work that was captured, and captures it instead."""
        with self._aside():
            compiled()
            self._graphs[key] = self._capture(compiled, nullcontext())

    def capture_again(self, key: Hashable, work: Work) -> None:
        """For the same work on other memory. It does not run."""
        with self._aside():
            self._graphs[key] = self._capture(work, nullcontext())

    @contextmanager
    def _aside(self) -> Iterator[None]:
        main, side = torch.cuda.current_stream(self.device), _side_stream(self.device)
        with _capturing, torch.cuda.stream(side):
            side.wait_stream(main)
            try:
                yield
            finally:
                main.wait_stream(side)

    def _capture(self, work: Work, guard: Any) -> torch.cuda.CUDAGraph:
        graph, collects = torch.cuda.CUDAGraph(), gc.isenabled()
        pool = next((each.pool() for each in self._graphs.values()), None)
        gc.disable()  # it could free another graph, which a capture forbids
        try:
            graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                with guard:
                    work()
            finally:
                with warnings.catch_warnings():
                    warnings.filterwarnings("ignore", "The CUDA Graph is empty")
                    graph.capture_end()
        finally:
            if collects:
                gc.enable()
        return graph
