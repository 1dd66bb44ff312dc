"""`rms_norm`."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..._runtime.chain import Chain
from ..._runtime.params import FloatType, Reads, Writes, float_type
from ..._runtime.repeats import Work
from ..._runtime.spec import Spec
from ..._weights.formats import ceil_div
from ...meta.registry import on_cuda_repeating
from ..tensors import aligned, as_rows
from .fusion import NormParams


class RmsNormParams(NamedTuple):
    x: Reads
    out: Writes
    norm: NormParams
    x_row_chunks: int
    row_chunks: int
    residual: Reads
    scale: Reads
    scale_type: FloatType


@dataclass(frozen=True)
class RmsNorm(Spec):
    source = "gemm/rms_norm.cu"
    params = RmsNormParams

    dtype: torch.dtype
    adds: bool = False


def normalize(
    chain: Chain,
    rows: Tensor,
    norm: NormParams,
    out: Tensor | None = None,
    residual: Tensor | None = None,
    scale: Tensor | None = None,
) -> Tensor:
    if out is None:
        out = chain.empty(rows, *rows.shape)
    chunks = rows.shape[1] // 8
    params = RmsNormParams(rows, out, norm, rows.stride(0) // 8, chunks, residual, scale, float_type(scale))
    threads = min(1024, 32 * ceil_div(chunks, 64))
    chain.launch(RmsNorm(rows.dtype, adds=residual is not None), params, (len(rows), 1, 1), (threads, 1, 1))
    return out


@on_cuda_repeating
def rms_norm(
    out: Tensor,
    x: Tensor,
    weight: Tensor,
    eps: float = 1e-6,
    residual: Tensor | None = None,
    scale: Tensor | None = None,
) -> Work:
    if residual is not None:
        residual = aligned(residual)
    chain = Chain(x.get_device())
    normalize(chain, as_rows(x), NormParams.of(weight, eps), out, residual, scale)
    return chain.work()
