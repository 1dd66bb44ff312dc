"""Bringing activations into the form that the FP8 products read."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from ..._runtime.chain import Chain
from ..._runtime.params import I64, U32, Reads, Writes
from ..._runtime.spec import Order, Spec
from ..._weights.formats import FP8_BLOCK, ceil_div
from ..gemm.operands import Tokens


class QuantizeParams(NamedTuple):
    x: Reads
    x_row_bytes: I64
    given_scales: Reads
    scale_row_stride: I64
    scale_group_stride: I64
    codes: Writes
    scales: Writes
    given_are_packed: bool
    rows: U32
    columns: U32
    groups: U32
    release_first: bool


@dataclass(frozen=True)
class QuantizeTokens(Spec):
    source = "quantize/quantize_tokens.cu"
    params = QuantizeParams

    dtype: torch.dtype

    @property
    def min_capability(self) -> int:
        return 89

    def order(self, params: QuantizeParams) -> Order:
        return Order(releases_first=params.release_first)


def quantize_tokens(chain: Chain, x: Tokens, dtype: torch.dtype, release_first: bool) -> Tokens:
    """release_first: faster, if the next kernel reads nothing early."""
    (rows, columns), given = x.values.shape, x.scales
    out = Tokens.empty_fp8(chain, x.values, rows, columns)
    row_stride, group_stride = (0, 0) if given is None else given.stride()
    params = QuantizeParams(
        x=x.values,
        x_row_bytes=x.values.stride(0) * x.values.itemsize,
        given_scales=given,
        scale_row_stride=row_stride,
        scale_group_stride=group_stride,
        codes=out.values,
        scales=out.scales,
        given_are_packed=given is not None and given.dtype == torch.int32,
        rows=rows,
        columns=columns,
        groups=ceil_div(columns, FP8_BLOCK),
        release_first=release_first,
    )
    chain.launch(QuantizeTokens(dtype), params, (ceil_div(rows * params.groups, 16), 1, 1), (128, 1, 1))
    return out
