"""Each position's token times its expert's factor."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..._runtime.chain import Chain
from ..._runtime.params import Pointer, Reads, Writes
from ..._runtime.spec import Spec
from ..._weights.formats import ceil_div
from ..gemm.operands import Tokens, TokensParams
from ..routing.tables import Tables
from .factor import RANK_STEP, FactorParams, describe, rank_steps


class TermsParams(NamedTuple):
    factor: FactorParams
    x: TokensParams
    tiles: Reads
    tile_count: Reads
    sources: Reads
    terms: Writes
    max_tokens: int
    scale: float


@dataclass(frozen=True)
class LowRankTerms(Spec):
    source = "low_rank/low_rank_terms.cu"
    params = TermsParams

    dtype: torch.dtype
    piece_tokens: int = 32
    warps: int = 4


def low_rank_terms(chain: Chain, x: Tokens, sources: Pointer, factor: Tensor, scale: float, tables: Tables) -> Tensor:
    spec, steps = LowRankTerms(factor.dtype), rank_steps(factor)
    terms = chain.empty(factor, tables.entries, steps * RANK_STEP)
    params = TermsParams(
        factor=describe(factor),
        x=x.as_input(),
        tiles=tables.tiles,
        tile_count=tables.tile_count,
        sources=sources,
        terms=terms,
        max_tokens=tables.max_tokens,
        scale=scale,
    )
    chain.launch(
        spec, params, (tables.capacity, ceil_div(tables.max_tokens, spec.piece_tokens), steps), (32 * spec.warps, 1, 1)
    )
    return terms
