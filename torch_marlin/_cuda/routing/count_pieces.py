"""Counting a long batch's routes before they are sorted."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..._runtime.chain import Chain
from ..._runtime.params import Writes
from ..._runtime.spec import Spec
from .routing import Counting, RoutingParams

_LEAST_PIECES = 16  # on an H100 with 128 experts, this saves 2 us there, 9 us at 64 and nothing at 8


class CountParams(NamedTuple):
    routing: RoutingParams
    piece_counts: Writes


@dataclass(frozen=True)
class CountPieces(Spec):
    source = "routing/count_pieces.cu"
    params = CountParams


def count_pieces(chain: Chain, routing: RoutingParams, like: Tensor) -> Tensor | None:
    """[pieces, experts], or None if each block of the sort counts all routes sooner."""
    counting = Counting.of(routing)
    if counting.pieces < _LEAST_PIECES or not 0 < 2 * routing.experts <= counting.threads:
        return None
    counts = chain.empty(like, counting.pieces, routing.experts, dtype=torch.int32)
    grid, block = (counting.pieces, 1, 1), (counting.threads, 1, 1)
    chain.launch(CountPieces(), CountParams(routing, counts), grid, block, 4 * routing.experts)
    return counts
