"""Turning the tables of `moe_align_block_size`, or an engine's, into the grouped product's."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from ..._runtime.chain import Chain
from ..._runtime.params import FloatType, Reads, Writes, float_type
from ..._runtime.spec import Spec
from ..._weights.formats import ceil_div
from ...meta.products import GroupedProduct
from ..tensors import contiguous
from .tables import Tables, TileTableParams


class AdoptParams(NamedTuple):
    sorted_token_ids: Reads
    expert_ids: Reads
    num_tokens_post_padded: Reads
    topk_weights: Reads
    table: TileTableParams
    sources: Writes
    gains: Writes
    targets: Writes
    route_experts: Writes
    weights_type: FloatType
    entries: int
    block_size: int
    max_tokens: int
    experts: int
    routes: int
    routes_per_row: int


@dataclass(frozen=True)
class AdoptTables(Spec):
    source = "routing/adopt_tables.cu"
    params = AdoptParams


def adopt_tables(
    chain: Chain, call: GroupedProduct, max_tokens: int, routes_per_row: int, owners: Tensor | None
) -> Tables:
    """owners: gets the expert of each route that has one."""
    blocks, pieces = ceil_div(call.entries, call.block_size), ceil_div(call.block_size, max_tokens)
    tables = Tables(chain, call.x, blocks * pieces, max_tokens, call.entries)
    params = AdoptParams(
        sorted_token_ids=call.sorted_token_ids.contiguous(),
        expert_ids=call.expert_ids.contiguous(),
        num_tokens_post_padded=call.num_tokens_post_padded,
        topk_weights=contiguous(call.topk_weights),
        table=tables.params,
        sources=tables.sources,
        gains=tables.gains,
        targets=tables.targets,
        route_experts=owners,
        weights_type=float_type(call.topk_weights),
        entries=call.entries,
        block_size=call.block_size,
        max_tokens=max_tokens,
        experts=len(call.weight),
        routes=len(call.x) * call.top_k,
        routes_per_row=routes_per_row,
    )
    chain.launch(AdoptTables(), params, (blocks, pieces, 1), (32, 1, 1))
    return tables
