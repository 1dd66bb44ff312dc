"""Runs a step again without its Python: as a CUDA graph, or on the CPU as a list of its calls.

Work that is replayed reads and writes the same tensors each time, and leaves no result in memory that it allocated.
"""

import functools
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from .._cpu import native
from .._cpu.recording import record
from .._decoder.streams import CudaStream, SecondStream
from .._runtime.graphs import Graph, GraphPool
from .._runtime.waiting import waits_for_values

Work = Callable[[], None]


class Replays:
    """This base runs all work as it is."""

    second_stream: SecondStream | None = None  # for the work that is running, if it will be a graph

    def is_graph(self, key: Hashable) -> bool:
        return False

    def obstacle(self, key: Hashable) -> str | None:
        """Why a GPU did not capture the work."""
        return None

    def run(
        self,
        key: Hashable,
        work: Work,
        is_trusted: Callable[[], bool] = lambda: False,
        tokens: int | None = None,
        python_state: Callable[[], Any] = lambda: None,
        family: Hashable = None,
    ) -> None:
        """Runs the work once. Work of one key is always the same.

        is_trusted: whether it is known never to wait for the device, which saves checking each of its ops.
        tokens: those of a decoding step.
        python_state: what it must leave unchanged to be replayed.
        family: work that differs only in its sizes. Once one has run, the others have nothing left to set up.
        """
        work()

    def end_call(self) -> None:
        """Lets go of the model's tensors."""


class _Recordings(Replays):
    """Only the CPU's steps of a few tokens are worth it. A recording holds every tensor that it uses."""

    def __init__(self) -> None:
        self._recorded: dict[Hashable, list[Work] | None] = {}

    def run(
        self,
        key: Hashable,
        work: Work,
        is_trusted: Callable[[], bool] = lambda: False,
        tokens: int | None = None,
        python_state: Callable[[], Any] = lambda: None,
        family: Hashable = None,
    ) -> None:
        if tokens is None or tokens > native.FEW_TOKENS:
            work()
        elif key not in self._recorded:
            self._recorded[key] = record(work)
        else:
            for call in self._recorded[key] or [work]:
                call()

    def end_call(self) -> None:
        self._recorded.clear()


class _NoWaiting(TorchDispatchMode):
    """Raises before an op that waits for the device, which would spoil the capture."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if waits_for_values(op, args, kwargs or {}, "cuda"):
            raise RuntimeError(f"{op} waits for the device")
        return op(*args, **kwargs or {})


_capturing = threading.Lock()


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """One for all captures, since cuBLAS keeps a workspace for each stream that it has seen."""
    return torch.cuda.Stream(device)


_second_stream = functools.cache(CudaStream)


class Graphs(Replays):
    """The first work of a family runs eagerly, and is captured while the device is busy with that."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._pool = GraphPool(device.index)
        self._graphs: dict[Hashable, Graph] = {}
        self._failures: dict[Hashable, str] = {}
        self._families: set[Hashable] = set()

    def is_graph(self, key: Hashable) -> bool:
        return key in self._graphs

    def obstacle(self, key: Hashable) -> str | None:
        return self._failures.get(key)

    def run(
        self,
        key: Hashable,
        work: Work,
        is_trusted: Callable[[], bool] = lambda: False,
        tokens: int | None = None,
        python_state: Callable[[], Any] = lambda: None,
        family: Hashable = None,
    ) -> None:
        if (graph := self._graphs.get(key)) is not None:
            graph.replay()
            return
        if key in self._failures:
            work()
            return
        if family in self._families and is_trusted() and self._captures_at_once(key, work):
            self._graphs[key].replay()
            return
        with self._aside():
            before = python_state()
            work()
            if python_state() != before:
                self._failures[key] = "each step changes the model's state outside its tensors"
                return
            try:
                self._capture(key, work, nullcontext() if is_trusted() else _NoWaiting())
            except torch.OutOfMemoryError:
                raise
            except RuntimeError as error:
                self._failures[key] = str(error).partition("\n")[0]
                return
        if family is not None:
            self._families.add(family)

    def _captures_at_once(self, key: Hashable, work: Work) -> bool:
        """It does not if the work has a kernel to load."""
        with self._aside(), suppress(RuntimeError):
            self._capture(key, work, nullcontext())
        return key in self._graphs

    def replace(self, key: Hashable, compiled: Work) -> None:
        """Runs a compiled form of the work that was captured, and captures it instead."""
        with self._aside():
            compiled()
            self._capture(key, compiled, nullcontext())

    @contextmanager
    def _aside(self) -> Iterator[None]:
        main = torch.cuda.current_stream(self._device)
        side = _side_stream(self._device)
        second = _second_stream(self._device)
        with _capturing, torch.cuda.stream(side):
            for stream in (second.stream, side):
                with torch.cuda.stream(stream):
                    torch.cuda.current_blas_handle()  # or its workspace would come from the graphs' pool
            side.wait_stream(main)
            self.second_stream = second
            try:
                yield
            finally:
                self.second_stream = None
                main.wait_stream(side)

    def _capture(self, key: Hashable, work: Work, guard: Any) -> None:
        """During a capture the allocator cannot give up the blocks that eager work has left it."""
        with suppress(torch.OutOfMemoryError):
            return self._capture_once(key, work, guard)
        torch.cuda.empty_cache()
        self._capture_once(key, work, guard)

    def _capture_once(self, key: Hashable, work: Work, guard: Any) -> None:
        if not self._graphs:
            self._pool = GraphPool(self._device.index)  # one whose graphs have all gone cannot be used again
        with guard:
            self._graphs[key] = Graph(work, self._pool)


def new_replays(device: torch.device) -> Replays:
    return Graphs(device) if device.type == "cuda" else _Recordings()
