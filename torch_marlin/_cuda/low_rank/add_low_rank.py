"""The low-rank terms of `fused_linear` and `fused_qkv`."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from ..._runtime.chain import Chain
from ..._runtime.params import Reads, Writes
from ..._runtime.spec import Order, Spec
from ..._runtime.target import Target, target_of
from ..._weights.formats import ceil_div
from ..gemm.few_floats import InputParams
from ..gemm.fusion import NO_NORM, NormParams, takes_norm
from ..gemm.rms_norm import normalize
from ..tensors import aligned
from ..tuning import rules
from . import COLUMNS, MAX_RANK, REGISTERS, THREADS

TOKENS = 8  # these three as in csrc/low_rank/terms.cuh
TERMS_BYTES = 4 * TOKENS * (8 * 17 + MAX_RANK)
_TILE_RANKS = 16
_NO_BLOCK = (1 << 31) - 1


class LowRankPartParams(NamedTuple):
    a: Reads = None
    b: Reads = None
    output: Writes = None
    rank: int = 0
    width: int = 0
    first_block: int = _NO_BLOCK


class AddLowRankParams(NamedTuple):
    first: LowRankPartParams
    second: LowRankPartParams
    third: LowRankPartParams
    x: InputParams
    span: int
    scale: float


@dataclass(frozen=True)
class AddLowRank(Spec):
    source = "low_rank/add_low_rank.cu"
    params = AddLowRankParams
    dynamic_shared = True

    dtype: torch.dtype
    normed: bool
    registers: int
    shared_bytes: int = TERMS_BYTES

    @staticmethod
    def of(dtype: torch.dtype, normed: bool) -> "AddLowRank":
        normed = normed and takes_norm(dtype)
        return AddLowRank(dtype, normed, registers=REGISTERS + 16 * normed)

    def order(self, params: AddLowRankParams) -> Order:
        if not params.x.early:
            return Order()
        factors = (factor for part in (params.first, params.second, params.third) for factor in (part.a, part.b))
        return Order(early=(params.x.norm.weight, *factors), releases_first=True)


def _plan_stage(target: Target, columns: int, other_rows: int, other_bytes: int) -> tuple[int, int]:
    """The columns that a stage holds, and the block's shared bytes. other_rows: the tokens and the norm's weight."""
    rows = _TILE_RANKS + other_rows
    most = ((target.shared_bytes - other_bytes) // (2 * rows) - 8) // 32 * 32
    span = ceil_div(columns, 32 * ceil_div(columns, most)) * 32
    return span, other_bytes + 2 * rows * (span + 8)


def add_low_rank(
    updates: Sequence[tuple[Tensor, Tensor, Tensor]], rows: Tensor, norm: NormParams, scale: float, settled: bool
) -> None:
    """Adds scale * norm(rows) a^T b to each output. updates: up to three of (output, a, b)."""
    constants = [norm.weight, *(factor for _, a, b in updates for factor in (a, b))]
    updates = [(out.view(len(rows), -1), aligned(a), aligned(b)) for out, a, b in updates]
    chain = Chain(rows.get_device(), settled=constants if settled else ())
    kernel = AddLowRank.of(rows.dtype, normed=norm.weight is not None)
    rank = max(len(a) for _, a, _ in updates)
    is_few = len(rows) <= rules.MAX_LOW_RANK_TOKENS and rank <= MAX_RANK
    is_few = is_few and all(out.shape[1] % 8 == 0 for out, _, _ in updates)
    if norm.weight is not None and not (is_few and kernel.normed):
        rows = normalize(chain, rows, norm)
        norm = NO_NORM
    if not is_few:
        for out, a, b in updates:
            out.addmm_(rows @ a.T, b, alpha=scale)
        return
    *starts, blocks = accumulate((ceil_div(out.shape[1], COLUMNS) for out, _, _ in updates), initial=0)
    parts = [
        LowRankPartParams(a, b, out, len(a), out.shape[1], start)
        for (out, a, b), start in zip(updates, starts, strict=True)
    ]
    first, second, third, *_ = *parts, LowRankPartParams(), LowRankPartParams()
    early = chain.is_settled(norm.weight, *(factor for _, a, b in updates for factor in (a, b)))
    other_rows = min(TOKENS, len(rows)) + (norm.weight is not None)
    other_bytes = kernel.shared_bytes + 2 * rank * COLUMNS
    span, shared_bytes = _plan_stage(target_of(rows.get_device()), rows.shape[1], other_rows, other_bytes)
    params = AddLowRankParams(first, second, third, InputParams.of(rows, norm, early), span, scale)
    grid = (blocks, ceil_div(len(rows), TOKENS), 1)
    chain.launch(kernel, params, grid, (THREADS, 1, 1), shared_bytes)
