"""Activation order: a copy of the tokens with their columns in the order of the weights'."""

from dataclasses import dataclass
from typing import NamedTuple

from ..._runtime.chain import Chain
from ..._runtime.params import I64, Pointer, Reads, Writes
from ..._runtime.spec import Spec
from ..._runtime.target import target_of
from ..._weights.formats import ceil_div
from ..routing.routing import NO_ROUTING, RoutingParams
from .operands import Tokens, Weights


class ReorderParams(NamedTuple):
    routing: RoutingParams
    x: Reads
    x_stride: I64
    orders: Reads
    expert_bytes: I64
    positions: Reads
    out: Writes
    routes_per_row: int
    block_routes: int
    columns: int
    out_columns: int


@dataclass(frozen=True)
class ReorderColumns(Spec):
    source = "gemm/reorder_columns.cu"
    params = ReorderParams
    dynamic_shared = True


def reorder_columns(
    chain: Chain,
    x: Tokens,
    weights: Weights,
    routing: RoutingParams = NO_ROUTING,
    routes_per_row: int = 1,
    positions: Pointer = None,
) -> Tokens:
    """A row for each route, at its position if those are given. routes_per_row: 0 if x is by position too."""
    layout, rows = weights.layout, routing.routes or len(x.values)
    out = x.values.new_empty(rows, layout.stored_columns)
    fills_the_gpu = rows >= 8 * routes_per_row * target_of(chain.device_index).sm_count
    params = ReorderParams(
        routing=routing,
        x=x.values,
        x_stride=x.values.stride(0),
        orders=weights.section("order"),
        expert_bytes=layout.expert_bytes,
        positions=positions,
        out=out,
        routes_per_row=routes_per_row,
        block_routes=routes_per_row if 0 < routes_per_row <= 32 and fills_the_gpu else 1,
        columns=layout.columns,
        out_columns=layout.stored_columns,
    )
    threads = min(256, 32 * ceil_div(layout.columns, 256))
    chain.launch(ReorderColumns(), params, (rows // params.block_routes, 1, 1), (threads, 1, 1), 2 * layout.columns)
    return Tokens(out)
