"""`gated_recurrence`."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..._runtime.chain import Chain
from ..._runtime.params import I64, FloatType, Reads, Writes, float_type
from ..._runtime.spec import Order, Spec
from ..._weights.formats import ceil_div
from ...meta.recurrent import GatedRecurrence
from ...meta.registry import on_cuda
from ..tensors import check_start, contiguous
from .runs import RunsParams

_THREADS = 128
_COLUMNS = 32
_TILE_TOKENS = 16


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


@dataclass(frozen=True)
class RecurrenceKernel(Spec):
    source = "recurrent/gated_recurrence.cu"
    params = RecurrenceParams
    dynamic_shared = True

    dtype: torch.dtype
    key_width: int
    corrects: bool
    by_channel: bool
    shared_bytes: int

    @staticmethod
    def of(dtype: torch.dtype, key_width: int, corrects: bool, by_channel: bool) -> "RecurrenceKernel":
        token_floats = (2 + by_channel) * ceil_div(key_width, 32) * 32 + _COLUMNS + 4
        return RecurrenceKernel(dtype, key_width, corrects, by_channel, shared_bytes=4 * _TILE_TOKENS * token_floats)

    def order(self, params: RecurrenceParams) -> Order:
        return Order(early=(params.states, params.log, params.folded, *params.runs.memory) if params.runs.early else ())


@on_cuda
def gated_recurrence(out: Tensor, call: GatedRecurrence) -> None:
    check_start("states", call.states)
    tokens, heads, value_width = out.shape
    state = (call.states, call.log, call.folded)
    runs = RunsParams.of(call, tokens, call.states)
    inputs = [TokensParams.of(each) for each in (call.q, call.k, call.v, call.dt, call.beta)]
    constants = [FloatsParams.of(each) for each in (call.a_log, call.dt_bias, call.skip)]
    chain = Chain(out.get_device(), settled=(*state, call.slots, call.positions, call.ends) if call.settled else ())
    runs = runs._replace(early=chain.is_settled(*state, *runs.memory))
    sizes = (heads // call.q.shape[1], value_width, call.log.shape[2])
    params = RecurrenceParams._make((runs, *inputs, *constants, *state, out, *sizes))
    kernel = RecurrenceKernel.of(out.dtype, call.q.shape[2], call.beta is not None, call.dt.dim() == 3)
    grid = (runs.runs + 1 if tokens else 0, heads, ceil_div(value_width, _COLUMNS))
    chain.launch(kernel, params, grid, (_THREADS, 1, 1), kernel.shared_bytes)
