"""Ending a product whose K was split."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..._runtime.chain import Chain
from ..._runtime.params import FloatType, Reads, Writes, float_type
from ..._runtime.spec import Spec
from ..._weights.formats import ceil_div
from .fusion import ResidualParams

_THREADS = 256


class SharesParams(NamedTuple):
    shares: Reads
    out: Writes
    bias: Reads
    residual: ResidualParams
    bias_type: FloatType
    share_count: int
    row_chunks: int


@dataclass(frozen=True)
class SumShares(Spec):
    source = "gemm/sum_shares.cu"
    params = SharesParams

    dtype: torch.dtype


def sum_shares(chain: Chain, out: Tensor, shares: Tensor, bias: Tensor | None, residual: ResidualParams) -> None:
    count, tokens, rows = shares.shape
    params = SharesParams(shares, out, bias, residual, float_type(bias), share_count=count, row_chunks=rows // 4)
    chain.launch(SumShares(out.dtype), params, (ceil_div(rows, 4 * _THREADS), tokens, 1), (_THREADS, 1, 1))
