"""Activation order: a copy of the tokens with their columns in the order of the weights'."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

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


def _gather(
    chain: Chain,
    out: Tensor,
    x: Tensor,
    weights: Weights,
    index: int,
    routing: RoutingParams,
    routes_per_row: int,
    positions: Pointer,
) -> None:
    """`index` is the address of the first expert's column numbers."""
    layout, rows = weights.layout, len(out)
    fills_the_gpu = rows >= 8 * routes_per_row * target_of(chain.device_index).sm_count
    params = ReorderParams(
        routing=routing,
        x=x,
        x_stride=x.stride(0),
        orders=index,
        expert_bytes=layout.expert_bytes,
        positions=positions,
        out=out,
        routes_per_row=routes_per_row,
        block_routes=routes_per_row if 0 < routes_per_row <= 32 and fills_the_gpu else 1,
        columns=layout.columns,
        out_columns=out.shape[1],
    )
    threads = min(256, 32 * ceil_div(layout.columns, 256))
    chain.launch(ReorderColumns(), params, (rows // params.block_routes, 1, 1), (threads, 1, 1), 2 * layout.columns)


def reorder_columns(
    chain: Chain,
    x: Tokens,
    weights: Weights,
    routing: RoutingParams = NO_ROUTING,
    routes_per_row: int = 1,
    positions: Pointer = None,
) -> Tokens:
    """A row for each route, at its position if those are given. routes_per_row: 0 if x is by position too."""
    out = chain.empty(x.values, routing.routes or len(x.values), weights.layout.stored_columns)
    _gather(chain, out, x.values, weights, weights.section("order"), routing, routes_per_row, positions)
    return Tokens(out)


def restore_columns(
    chain: Chain, out: Tensor, stored: Tensor, weights: Weights, routing: RoutingParams, positions: Pointer
) -> None:
    """The gradient of `reorder_columns`, for each route. A route without an expert keeps its row of `out`."""
    columns, places = weights.layout.columns, weights.section("places")
    _gather(chain, out, stored, weights, places, routing, 0, positions)
    if weights.layout.orders == 2:
        _gather(
            chain,
            second := torch.zeros_like(out),
            stored[:, columns:],
            weights,
            places + 2 * columns,
            routing,
            0,
            positions,
        )
        out += second


def in_stored_order(factor: Tensor, weights: Weights) -> Tensor:
    """factor: [experts, rank, columns]. With two orders it takes the first."""
    order = weights.packed[:, weights.layout.sections["order"]].view(torch.uint16)[:, None, : weights.layout.columns]
    return factor.gather(2, order.long().expand(factor.shape))
