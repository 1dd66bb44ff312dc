"""Host memory that a GPU can read. torch's own pinned allocator rounds sizes up to powers of two, and never frees."""

import weakref

import torch
from torch import Tensor

from . import driver


class _Pinned:
    def __init__(self, nbytes: int, device_index: int) -> None:
        address = driver.allocate_pinned(nbytes, device_index)
        self.__cuda_array_interface__ = {"shape": (nbytes,), "typestr": "|u1", "data": (address, False), "version": 2}
        weakref.finalize(self, driver.free_pinned, address, device_index).atexit = False


def pinned_bytes(nbytes: int, device: torch.device) -> Tensor:
    """uint8 [nbytes] in host memory. To torch it is a tensor on `device`, so every op and CUDA graph takes it."""
    with torch.inference_mode(False):
        return torch.as_tensor(_Pinned(max(nbytes, 1), device.index), device=device)[:nbytes]
