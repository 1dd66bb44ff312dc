"""Adding up each token's routes."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..._runtime.chain import Chain
from ..._runtime.params import Pointer, Reads, Writes
from ..._runtime.spec import Order, Spec
from ..._weights.formats import ceil_div


class SumParams(NamedTuple):
    routes: Reads
    positions: Reads
    residual: Reads
    out: Writes
    row_chunks: int
    top_k: int


@dataclass(frozen=True)
class SumRoutes(Spec):
    source = "gemm/sum_routes.cu"
    params = SumParams

    dtype: torch.dtype

    def order(self, params: SumParams) -> Order:
        return Order(early=(params.positions,))


def sum_routes(chain: Chain, out: Tensor, routes: Tensor, positions: Pointer, residual: Tensor | None) -> None:
    tokens, chunks = len(out), out.shape[1] // 8
    params = SumParams(routes, positions, residual, out, row_chunks=chunks, top_k=len(routes) // tokens)
    pieces = ceil_div(chunks, 128)
    chain.launch(SumRoutes(out.dtype), params, (tokens, pieces, 1), (32 * ceil_div(chunks, 32 * pieces), 1, 1))
