"""The norm before a product and the residual after it. See csrc/gemm/fusion.cuh."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..._runtime.params import Reads
from ..tensors import aligned


class NormParams(NamedTuple):
    weight: Reads = None
    eps: float = 0.0
    inverse_columns: float = 0.0

    @staticmethod
    def of(weight: Tensor | None, eps: float) -> "NormParams":
        return NO_NORM if weight is None else NormParams(aligned(weight), eps, 1 / len(weight))


class ResidualParams(NamedTuple):
    data: Reads = None
    scale: float = 1.0


NO_NORM, NO_RESIDUAL = NormParams(), ResidualParams()


def takes_norm(dtype: torch.dtype) -> bool:
    """Whether a product can normalize its own tokens."""
    return dtype == torch.bfloat16
