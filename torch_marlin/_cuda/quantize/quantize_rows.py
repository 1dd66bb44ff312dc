"""Bringing activations into FP8 with one scale a row."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from ..._runtime.chain import Chain
from ..._runtime.params import I64, Reads, Writes
from ..._runtime.spec import Order, Spec
from ..._weights.formats import ceil_div
from ..gemm.operands import Tokens

_LINE_BYTES = 128  # the products copy whole lines


class RowsParams(NamedTuple):
    x: Reads
    x_row_chunks: I64
    codes: Writes
    scales: Writes
    code_row_chunks: int
    rows: int
    chunks: int
    runs: int
    release_first: bool


@dataclass(frozen=True)
class QuantizeRows(Spec):
    source = "quantize/quantize_rows.cu"
    params = RowsParams

    dtype: torch.dtype

    @property
    def min_capability(self) -> int:
        return 89

    def order(self, params: RowsParams) -> Order:
        return Order(releases_first=params.release_first)


def quantize_rows(chain: Chain, x: Tokens, release_first: bool = False) -> Tokens:
    """release_first: faster, if the next kernel reads nothing early."""
    values, (rows, columns) = x.values, x.values.shape
    codes = chain.empty(values, rows, ceil_div(columns, _LINE_BYTES) * _LINE_BYTES, dtype=torch.uint8)
    scales, runs = chain.empty(values, rows, dtype=torch.float32), 2 * ceil_div(columns, 32)
    params = RowsParams(
        x=values,
        x_row_chunks=values.stride(0) // 8,
        codes=codes,
        scales=scales,
        code_row_chunks=codes.stride(0) // 16,
        rows=rows,
        chunks=columns // 8,
        runs=runs,
        release_first=release_first,
    )
    threads = min(1024, 32 * ceil_div(runs, 32))
    block_rows = max(1, 256 // threads)  # smaller blocks end faster than they can be started
    chain.launch(QuantizeRows(values.dtype), params, (ceil_div(rows, block_rows), 1, 1), (threads, block_rows, 1))
    return Tokens(codes[:, : 16 * runs], scales)
