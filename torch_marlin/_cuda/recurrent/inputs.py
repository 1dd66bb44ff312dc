"""What the kernels of `gated_recurrence` read. See csrc/recurrent/inputs.cuh."""

from typing import NamedTuple

from torch import Tensor

from ..._runtime.params import I64, FloatType, Reads, Writes, float_type
from ..tensors import contiguous
from .runs import RunsParams


class TokensParams(NamedTuple):
    data: Reads = None
    stride: I64 = 0

    @staticmethod
    def of(tokens: Tensor | None) -> "TokensParams":
        if tokens is None:
            return TokensParams()
        if not tokens[:1].is_contiguous():
            tokens = tokens.contiguous()
        return TokensParams(tokens, tokens.stride(0))


class FloatsParams(NamedTuple):
    data: Reads
    type: FloatType

    @staticmethod
    def of(floats: Tensor | None) -> "FloatsParams":
        return FloatsParams(contiguous(floats), float_type(floats))


class RecurrenceParams(NamedTuple):
    runs: RunsParams
    q: TokensParams
    k: TokensParams
    v: TokensParams
    dt: TokensParams
    beta: TokensParams
    a_log: FloatsParams
    dt_bias: FloatsParams
    skip: FloatsParams
    states: Writes
    log: Writes
    folded: Writes
    out: Writes
    group: int
    value_width: int
    log_rows: int
    chunks_follow: bool
