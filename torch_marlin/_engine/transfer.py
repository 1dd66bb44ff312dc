"""Copies between the host and the device that wait for no earlier kernel."""

import functools
from array import array
from collections.abc import Iterable

import torch
from torch import Tensor

_DTYPES = {"q": torch.int64, "f": torch.float32}


def as_tensor(values: "array[int] | array[float]") -> Tensor:
    """On the CPU, in the array's own memory."""
    dtype = _DTYPES[values.typecode]
    return torch.frombuffer(values, dtype=dtype) if values else torch.empty(0, dtype=dtype, device="cpu")


def staged(values: Tensor, device: torch.device) -> Tensor:
    """A CPU tensor in memory from which the device can copy it later."""
    return values.pin_memory() if device.type == "cuda" else values.clone()


def upload(values: Iterable[float], device: torch.device, typecode: str = "q") -> Tensor:
    return staged(as_tensor(array(typecode, values)), device).to(device, non_blocking=True)


def upload_into(target: Tensor, values: "array[int] | array[float]") -> None:
    target.copy_(staged(as_tensor(values), target.device).view(target.shape), non_blocking=True)


@functools.cache
def _download_stream(device: torch.device) -> torch.cuda.Stream:
    """torch hands its streams out in turn. With another priority, this is none that a graph is captured on."""
    return torch.cuda.Stream(device, priority=-1)


class Download:
    """A tensor's present values, on their way to the host.

    On an H100 a copy between two steps holds the second up for 6 us longer than a kernel does. So a kernel takes a
    snapshot, and that is copied on another stream.
    """

    def __init__(self, tensor: Tensor) -> None:
        self._values = torch.empty_like(tensor, device="cpu", pin_memory=tensor.is_cuda)
        self._arrived: torch.cuda.Event | None = None
        if not tensor.is_cuda:
            self._values.copy_(tensor)
            return
        self._snapshot = tensor * 1  # `clone` would be a copy too. It is held, so that nothing reuses its memory
        stream = _download_stream(tensor.device)
        stream.wait_stream(torch.cuda.current_stream(tensor.device))
        with torch.cuda.stream(stream):
            self._values.copy_(self._snapshot, non_blocking=True)
        self._arrived = stream.record_event()

    def wait(self) -> Tensor:
        if self._arrived is not None:
            self._arrived.synchronize()
        return self._values
