"""`gated_recurrence`."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..._runtime import driver
from ..._runtime.chain import Chain
from ..._runtime.spec import Order, Spec
from ..._runtime.target import Target
from ..._weights.formats import ceil_div
from ...meta.recurrent import GatedRecurrence
from ...meta.registry import on_cuda
from ..tensors import aligned_rows, check_start
from .chunks import MAX_CHUNK_KEY_WIDTH, ChunkKernels
from .inputs import FloatsParams, RecurrenceParams, TokensParams
from .runs import RunsParams

_THREADS = 128
_COLUMNS = 32
_TILE_TOKENS = 16
_LEAST_CHUNKED_TOKENS = 64  # an estimate of where two more launches pay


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

    def order(self, params: RecurrenceParams) -> Order:
        return Order(early=(params.states, params.log, params.folded, *params.runs.memory) if params.runs.early else ())


class RecurrencePlan:
    def __init__(
        self, target: Target, dtype: torch.dtype, key_width: int, value_width: int, corrects: bool, by_channel: bool
    ) -> None:
        token_floats = (2 + by_channel) * ceil_div(key_width, 32) * 32 + _COLUMNS + 4
        self.by_token = RecurrenceKernel(dtype, key_width, corrects, by_channel, 4 * _TILE_TOKENS * token_floats)
        # A decay for each channel lies inside the products of queries and keys, and so does not fit a chunk's table.
        has_chunks = not by_channel and key_width % 16 == value_width % 16 == 0 and key_width <= MAX_CHUNK_KEY_WIDTH
        self.by_chunk = ChunkKernels.of(dtype, key_width, corrects) if has_chunks else None
        self.specs: list[Spec] = [self.by_token, *(self.by_chunk or ())]


def _has_long_runs(runs: RunsParams, log_rows: int) -> bool:
    """Whether it surely has. Only the device knows the lengths."""
    return runs.runs > 0 and runs.tokens >= _LEAST_CHUNKED_TOKENS and runs.tokens > runs.runs * (log_rows // 2)


@on_cuda
def gated_recurrence(out: Tensor, call: GatedRecurrence) -> None:
    check_start("states", call.states)
    tokens, heads, value_width = out.shape
    _, key_heads, key_width = call.q.shape
    log_rows = call.log.shape[2]
    kind = (key_width, value_width, call.beta is not None, call.dt.dim() == 3)
    plan = driver.loaded_plan(RecurrencePlan, out.get_device(), out.dtype, *kind)
    state = (call.states, call.log, call.folded)
    runs = RunsParams.of(call, tokens, call.states)
    by_chunk = plan.by_chunk if _has_long_runs(runs, log_rows) else None
    vectors = [aligned_rows(each) if by_chunk else each for each in (call.q, call.k, call.v)]
    inputs = [TokensParams.of(each) for each in (*vectors, call.dt, call.beta)]
    constants = [FloatsParams.of(each) for each in (call.a_log, call.dt_bias, call.skip)]
    chain = Chain(out.get_device(), settled=(*state, call.slots, call.positions, call.ends) if call.settled else ())
    runs = runs._replace(early=chain.is_settled(*state, *runs.memory))
    sizes = (heads // key_heads, value_width, log_rows)
    params = RecurrenceParams._make((runs, *inputs, *constants, *state, out, *sizes, by_chunk is not None))
    grid = (runs.runs + 1 if tokens else 0, heads, ceil_div(value_width, _COLUMNS))
    chain.launch(plan.by_token, params, grid, (_THREADS, 1, 1), plan.by_token.shared_bytes)
    if by_chunk:
        by_chunk.launch(chain, params, out)
