"""`rms_norm`."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..._runtime.chain import Chain
from ..._runtime.params import Reads, Writes
from ..._runtime.spec import Spec
from ..._weights.formats import ceil_div
from ...meta.registry import on_cuda
from ..tensors import as_rows
from .fusion import NormParams


class RmsNormParams(NamedTuple):
    x: Reads
    out: Writes
    norm: NormParams
    x_row_chunks: int
    row_chunks: int


@dataclass(frozen=True)
class RmsNorm(Spec):
    source = "gemm/rms_norm.cu"
    params = RmsNormParams

    dtype: torch.dtype


def normalize(chain: Chain, rows: Tensor, norm: NormParams, out: Tensor | None = None) -> Tensor:
    out, chunks = rows.new_empty(rows.shape) if out is None else out, rows.shape[1] // 8
    params = RmsNormParams(x=rows, out=out, norm=norm, x_row_chunks=rows.stride(0) // 8, row_chunks=chunks)
    chain.launch(RmsNorm(rows.dtype), params, (len(rows), 1, 1), (min(1024, 32 * ceil_div(chunks, 64)), 1, 1))
    return out


@on_cuda
def rms_norm(out: Tensor, x: Tensor, weight: Tensor, eps: float = 1e-6) -> None:
    normalize(Chain(x.get_device()), as_rows(x), NormParams.of(weight, eps), out)
