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
from .factor import FactorParams, describe, rank_steps

_PIECE_TOKENS, _WARPS = 32, 4  # as in the kernel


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


def low_rank_terms(
    chain: Chain, terms: Tensor, x: Tokens, sources: Pointer, factor: Tensor, scale: float, tables: Tables
) -> None:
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
    grid = (tables.capacity, ceil_div(tables.max_tokens, _PIECE_TOKENS), rank_steps(factor))
    chain.launch(LowRankTerms(factor.dtype), params, grid, (32 * _WARPS, 1, 1))
