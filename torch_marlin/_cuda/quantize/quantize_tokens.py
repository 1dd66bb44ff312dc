"""Bringing activations into the form that the grouped FP8 product reads."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from ..._runtime.chain import Chain
from ..._runtime.params import I64, U32, Reads, Writes
from ..._runtime.spec import Order, Spec
from ..._weights.formats import FP8_BLOCK, ceil_div
from ..gemm.operands import Tokens


class RawTokensParams(NamedTuple):
    """See csrc/quantize/raw_tokens.cuh."""

    data: Reads = None
    row_bytes: I64 = 0
    scales: Reads = None
    scale_row_stride: I64 = 0
    scale_group_stride: I64 = 0
    scales_are_packed: bool = False
    columns: U32 = 0

    @staticmethod
    def of(x: Tokens) -> "RawTokensParams":
        row_stride, group_stride = (0, 0) if x.scales is None else x.scales.stride()
        return RawTokensParams(
            data=x.values,
            row_bytes=x.values.stride(0) * x.values.itemsize,
            scales=x.scales,
            scale_row_stride=row_stride,
            scale_group_stride=group_stride,
            scales_are_packed=x.scales is not None and x.scales.dtype == torch.int32,
            columns=x.values.shape[1],
        )


class QuantizeParams(NamedTuple):
    x: RawTokensParams
    codes: Writes
    scales: Writes
    rows: U32
    groups: U32


@dataclass(frozen=True)
class QuantizeTokens(Spec):
    source = "quantize/quantize_tokens.cu"
    params = QuantizeParams

    dtype: torch.dtype

    @property
    def min_capability(self) -> int:
        return 89

    def order(self, params: QuantizeParams) -> Order:
        return Order(releases_first=True)


def quantize_tokens(chain: Chain, x: Tokens, dtype: torch.dtype) -> Tokens:
    rows, columns = x.values.shape
    out = Tokens.empty_fp8(chain, x.values, rows, columns)
    params = QuantizeParams(RawTokensParams.of(x), out.values, out.scales, rows, groups=ceil_div(columns, FP8_BLOCK))
    chain.launch(QuantizeTokens(dtype), params, (ceil_div(rows * params.groups, 16), 1, 1), (128, 1, 1))
    return out
