"""`Checksum`."""

import torch
from torch import Tensor

from .. import ops
from .._cuda import checksum
from .._runtime.spec import Spec
from .._runtime.target import Target


class Checksum(torch.nn.Module):
    """`ops.checksum` of each of several tensors, such as a model's parameters. It does not wait for the device."""

    def forward(self, *tensors: Tensor) -> Tensor:
        """They must be on one device. Returns int64 [tensors]."""
        if not tensors:
            raise ValueError("tensors: must be at least one, got none")
        return torch.stack([ops.checksum(tensor) for tensor in tensors])

    def _cuda_kernels(self, dtype: torch.dtype, target: Target) -> list[Spec]:
        return [checksum.Checksum()]
