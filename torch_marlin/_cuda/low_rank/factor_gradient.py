"""For each expert, the sum over its positions of terms^T times the tokens."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..._runtime.chain import Chain
from ..._runtime.params import Pointer, Reads
from ..._runtime.spec import Spec
from ..._weights.formats import ceil_div
from ..gemm.operands import Tokens, TokensParams
from ..routing.tables import Tables
from .factor import FactorOutParams, describe, rank_steps

_BLOCK_COLUMNS = 64


class GradientParams(NamedTuple):
    out: FactorOutParams
    x: TokensParams
    extents: Reads
    sources: Reads
    terms: Reads
    gains: Reads
    adds: bool


@dataclass(frozen=True)
class FactorGradient(Spec):
    source = "low_rank/factor_gradient.cu"
    params = GradientParams

    dtype: torch.dtype


def factor_gradient(
    chain: Chain, out: Tensor, terms: Tensor, x: Tokens, sources: Pointer, gains: Pointer, tables: Tables, adds: bool
) -> None:
    """out: float32 [experts, rank, width]."""
    params = GradientParams(
        out=FactorOutParams(**describe(out)._asdict()),
        x=x.as_input(),
        extents=tables.extents,
        sources=sources,
        terms=terms,
        gains=gains,
        adds=adds,
    )
    grid = (ceil_div(out.shape[2], _BLOCK_COLUMNS), len(out), rank_steps(out))
    chain.launch(FactorGradient(x.values.dtype), params, grid, (128, 1, 1))
