"""The launches of one call, checked against each other."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from . import driver
from .params import Pointer, address
from .repeats import TorchStep, Work
from .spec import Spec

Dims = tuple[int, int, int]


class Chain:
    """Launches kernels in order, and refuses one that would read early what a running kernel may write.

    Nothing is known of the kernel before the first, so it may write anything. Make every copy that the
    kernels need before starting a chain: it does not see PyTorch's own kernels.

    settled: what the op's caller promises that kernel does not write.
    """

    def __init__(self, device_index: int, settled: Iterable[Pointer] = ()) -> None:
        self.device_index = device_index
        self._steps: list[driver.Launch | TorchStep] = []
        self._follows_unknown, self._promised = True, set(map(address, settled))
        self._being_written: set[int] = set()
        self._scratch: list[Tensor] = []
        self._params: list[Any] = []

    def empty(self, like: Tensor, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        """Scratch that only this chain's kernels touch. It lasts as long as the chain."""
        self._scratch.append(tensor := like.new_empty(shape, dtype=dtype))
        return tensor

    def call(self, function: Callable[..., Any], *operands: Tensor | None) -> None:
        """Lets PyTorch take a turn, as a `TorchStep`. It must write nothing that was promised to be settled."""
        function(*operands)
        self._steps.append(TorchStep(function, operands))
        self._follows_unknown = True

    def work(self) -> Work:
        """For a call that did nothing else."""
        return Work(self._steps, self._scratch, self._params)

    def is_settled(self, *pointers: Pointer) -> bool:
        """Whether the next kernel may read these before it waits."""
        addresses = set(map(address, pointers)) - {0}
        are_known = not self._follows_unknown or addresses <= self._promised
        return are_known and addresses.isdisjoint(self._being_written)

    def launch(self, spec: Spec, params: Any, grid: Dims, block: Dims, shared_bytes: int = 0) -> None:
        """An empty grid only loads the kernel, so that any call warms its op up."""
        kernel = driver.kernel(spec, self.device_index)
        if 0 in grid:
            return
        order = spec.order(params)
        if order.early and not self.is_settled(*order.early):
            names = (step.kernel.name for step in self._steps if isinstance(step, driver.Launch))
            earlier = ", ".join(names) or "another op's kernel"
            raise RuntimeError(f"{spec.name} would read before its wait what may still be written, after {earlier}")
        self._params.append(params)
        values = kernel.packing.flatten(params)
        self._steps.append(kernel.launch(grid, block, shared_bytes, values))
        if not order.releases_first:  # by the time that it releases the next, all older kernels have ended
            self._follows_unknown, self._being_written = False, set()
        self._being_written.update(values[number] for number in kernel.packing.written)
