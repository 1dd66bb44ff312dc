"""Sorting routes by expert, into the grouped product's tiles."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from ..._runtime.chain import Chain
from ..._runtime.params import Reads, Writes
from ..._runtime.spec import Order, Spec
from .count_pieces import CountPieces, count_pieces
from .routing import Counting, RoutingParams
from .tables import Tables, TileTableParams


class SortParams(NamedTuple):
    routing: RoutingParams
    table: TileTableParams
    sources: Writes
    gains: Writes
    positions: Writes
    extents: Writes
    section_reports: Writes
    band_reports: Writes
    piece_counts: Reads
    max_tokens: int


@dataclass(frozen=True)
class SortRoutes(Spec):
    source = "routing/sort_routes.cu"
    params = SortParams

    def order(self, params: SortParams) -> Order:
        return Order(releases_first=True)


SORT_KERNELS = (SortRoutes(), CountPieces())


def sort_routes(
    chain: Chain,
    routing: RoutingParams,
    max_tokens: int,
    like: Tensor,
    in_order: bool = False,
) -> Tables:
    """in_order: an expert's routes keep their order, and the tables have the experts' extents."""
    capacity = min(routing.routes, routing.routes // max_tokens + routing.experts)
    tables = Tables(chain, like, capacity, max_tokens, routing.routes, routing.experts if in_order else 0)
    params = SortParams(
        routing=routing,
        table=tables.params,
        sources=tables.sources,
        gains=tables.gains,
        positions=tables.positions,
        extents=tables.extents,
        section_reports=tables.section_reports,
        band_reports=tables.band_reports,
        piece_counts=count_pieces(chain, routing, like),
        max_tokens=max_tokens,
    )
    counting = Counting.of(routing)
    chain.launch(SortRoutes(), params, (counting.pieces, 1, 1), (counting.threads, 1, 1), counting.shared_bytes)
    return tables
