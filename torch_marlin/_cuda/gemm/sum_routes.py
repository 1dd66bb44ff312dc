"""Adding up each token's routes."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..._runtime.chain import Chain
from ..._runtime.params import Pointer, Reads, Writes
from ..._runtime.spec import Order, Spec
from ..._weights.formats import ceil_div

_THREADS = 128


class SumParams(NamedTuple):
    routes: Writes  # it discards them
    positions: Reads
    residual: Reads
    out: Writes
    reports: Reads
    tile_count: Reads
    reports_per_tile: int
    section_chunks: int
    section_pieces: int
    row_chunks: int
    tokens: int
    top_k: int


class Reports(NamedTuple):
    """How a product that still runs tells of its sections. See csrc/gemm/progress.cuh."""

    counters: Pointer = None
    tile_count: Pointer = None
    per_tile: int = 0


NO_REPORTS = Reports()


@dataclass(frozen=True)
class SumRoutes(Spec):
    source = "gemm/sum_routes.cu"
    params = SumParams

    dtype: torch.dtype

    def order(self, params: SumParams) -> Order:
        if params.reports:
            return Order(early=(params.positions, params.tile_count, params.residual), releases_first=True)
        return Order(early=(params.positions,))


def sum_routes(
    chain: Chain,
    out: Tensor,
    routes: Tensor,
    positions: Pointer,
    residual: Tensor | None,
    reports: Reports = NO_REPORTS,
) -> None:
    """routes: [routes, hidden], or with `reports` [sections, routes, columns]."""
    tokens, row_chunks, section_chunks = len(out), out.shape[1] // 8, routes.shape[-1] // 8
    if reports.counters:  # a piece must lie in one section
        piece_chunks = math.gcd(section_chunks, _THREADS)
    else:
        piece_chunks = 32 * ceil_div(row_chunks, 32 * ceil_div(row_chunks, _THREADS))
    block = (piece_chunks, _THREADS // piece_chunks, 1)
    params = SumParams(
        routes=routes,
        positions=positions,
        residual=residual,
        out=out,
        reports=reports.counters,
        tile_count=reports.tile_count,
        reports_per_tile=reports.per_tile,
        section_chunks=section_chunks,
        section_pieces=ceil_div(section_chunks, piece_chunks),
        row_chunks=row_chunks,
        tokens=tokens,
        top_k=routes.shape[-2] // tokens,
    )
    grid = (ceil_div(tokens, block[1]), ceil_div(row_chunks, piece_chunks), 1)
    chain.launch(SumRoutes(out.dtype), params, grid, block)
