"""Turning the tables of `moe_align_block_size`, or an engine's, into the grouped product's."""

from dataclasses import dataclass
from typing import NamedTuple

from ..._runtime.params import FloatType, Reads, Writes
from ..._runtime.spec import Spec
from .tables import TileTableParams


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
