"""One pass over each expert's tokens, for their terms, a factor's gradient or both."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..._runtime.chain import Chain
from ..._runtime.params import Pointer, Reads, Writes
from ..._runtime.spec import Spec
from ..._weights.formats import ceil_div
from ...meta.training import RANK_STEP
from ..gemm.fusion import NO_RESIDUAL
from ..gemm.operands import Tokens, TokensParams
from ..gemm.sum_shares import sum_shares
from ..routing.tables import Tables
from .add_later_runs import add_later_runs
from .factor import FactorOutParams, FactorParams, describe, describe_out

_BLOCK_COLUMNS, _THREADS = 256, 128
_RUN_POSITIONS = 512  # kRunPositions of csrc/low_rank/runs.cuh


class TermsParams(NamedTuple):
    factor: FactorParams = FactorParams()
    shares: Writes = None
    positions: int = 0
    scale: float = 0.0


class GradientParams(NamedTuple):
    out: FactorOutParams = FactorOutParams()
    later: FactorOutParams = FactorOutParams()
    terms: Reads = None
    gains: Reads = None
    adds: bool = False


class ProductsParams(NamedTuple):
    x: TokensParams
    extents: Reads
    sources: Reads
    terms: TermsParams
    gradient: GradientParams
    slots: int


@dataclass(frozen=True)
class FactorProducts(Spec):
    source = "low_rank/factor_products.cu"
    params = ProductsParams
    dynamic_shared = True

    dtype: torch.dtype
    shared_bytes: int = 52608  # its ring


class Rows(NamedTuple):
    """A row of `x` for each position of `tables`."""

    x: Tokens
    tables: Tables
    sources: Pointer = None  # None stands for the position itself


class Terms(NamedTuple):
    """Asks for `scale` times the rows times the factor."""

    out: Tensor  # [..., padded rank], by position
    factor: Tensor
    scale: float


class Gradient(NamedTuple):
    """Asks for each expert's sum of the rows times their terms and gains."""

    out: Tensor  # float32 [experts, rank, width]
    terms: Tensor
    gains: Pointer
    adds: bool  # to what `out` holds


def factor_products(chain: Chain, rows: Rows, terms: Terms | None = None, gradient: Gradient | None = None) -> None:
    of_terms, of_gradient = TermsParams(), GradientParams()
    slots = (rows.tables.entries - 1) // _RUN_POSITIONS
    if gradient:
        experts, rank, width = gradient.out.shape
        later = chain.empty(gradient.out, slots, rank, width)
        of_gradient = GradientParams(
            describe_out(gradient.out), describe_out(later), gradient.terms, gradient.gains, gradient.adds
        )
    if terms:
        experts, rank, width = terms.factor.shape
        shares = chain.empty(terms.out, ceil_div(width, _BLOCK_COLUMNS), 1, terms.out.numel(), dtype=torch.float32)
        of_terms = TermsParams(describe(terms.factor), shares, rows.tables.entries, terms.scale)
    spec = FactorProducts(rows.x.values.dtype)
    params = ProductsParams(rows.x.as_input(), rows.tables.extents, rows.sources, of_terms, of_gradient, slots)
    grid = (ceil_div(width, _BLOCK_COLUMNS), slots + experts, ceil_div(rank, RANK_STEP))
    chain.launch(spec, params, grid, (_THREADS, 1, 1), spec.shared_bytes)
    if terms:
        sum_shares(chain, terms.out, shares, None, NO_RESIDUAL)
    if gradient and slots:
        add_later_runs(chain, gradient.out, later, rows.tables)
