"""`gated_recurrence`."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..._runtime import driver
from ..._runtime.chain import Chain
from ..._runtime.repeats import Work
from ..._runtime.spec import Order, Spec
from ..._runtime.target import Target
from ..._weights.formats import ceil_div
from ...meta.recurrent import GatedRecurrence
from ...meta.registry import on_cuda_repeating
from ..tensors import aligned_rows, check_start
from .chunks import MAX_CHUNK_KEY_WIDTH, ChunkKernels
from .inputs import FloatsParams, RecurrenceParams, TokensParams
from .runs import RunsParams

_THREADS = 128
_COLUMNS = 32
_STEP_TILE = 4  # tokens
_PROMPT_TILE = 16
_MAX_REGISTERS = 255
_LEAST_CHUNKED_TOKENS = 16  # from here on two more launches pay on an H100


@dataclass(frozen=True)
class RecurrenceKernel(Spec):
    source = "recurrent/gated_recurrence.cu"
    params = RecurrenceParams
    dynamic_shared = True

    dtype: torch.dtype
    key_width: int
    corrects: bool
    by_channel: bool
    tile_tokens: int
    registers: int
    shared_bytes: int

    def order(self, params: RecurrenceParams) -> Order:
        return Order(early=(params.states, params.log, params.folded, *params.runs.memory) if params.runs.early else ())


class RecurrencePlan:
    def __init__(
        self, target: Target, dtype: torch.dtype, key_width: int, value_width: int, corrects: bool, by_channel: bool
    ) -> None:
        kind = (dtype, key_width, corrects, by_channel)
        token_bytes = 4 * ((2 + by_channel) * ceil_div(key_width, 32) * 32 + _COLUMNS + 4)
        # A step mostly waits for its states, so it gets the fewest registers that do not spill, and an SM many blocks.
        registers = 96 if corrects and not by_channel and target.capability >= 90 else 128
        if key_width > 128:
            registers = _MAX_REGISTERS
        self.for_steps = RecurrenceKernel(*kind, _STEP_TILE, registers, _STEP_TILE * token_bytes)
        self.for_prompts = RecurrenceKernel(*kind, _PROMPT_TILE, _MAX_REGISTERS, _PROMPT_TILE * token_bytes)
        # A decay for each channel lies inside the products of queries and keys, and so does not fit a chunk's table.
        has_chunks = not by_channel and key_width % 16 == value_width % 16 == 0 and key_width <= MAX_CHUNK_KEY_WIDTH
        self.by_chunk = ChunkKernels.of(dtype, key_width, corrects) if has_chunks else None
        self.specs: list[Spec] = [self.for_prompts, self.for_steps, *(self.by_chunk or ())]


def _has_long_runs(runs: RunsParams, log_rows: int) -> bool:
    """Whether it surely has. Only the device knows the lengths."""
    return runs.runs > 0 and runs.tokens >= _LEAST_CHUNKED_TOKENS and runs.tokens > runs.runs * (log_rows // 2)


@on_cuda_repeating
def gated_recurrence(out: Tensor, call: GatedRecurrence) -> Work:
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
    has_only_steps = by_chunk is not None or tokens <= runs.runs * (log_rows // 2)
    by_token = plan.for_steps if has_only_steps else plan.for_prompts
    chain.launch(by_token, params, grid, (_THREADS, 1, 1), by_token.shared_bytes)
    if by_chunk:
        by_chunk.launch(chain, params, out)
    return chain.work()
