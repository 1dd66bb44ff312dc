"""`moe_align_block_size`."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from ..._runtime.chain import Chain
from ..._runtime.params import Writes
from ..._runtime.spec import Spec
from ..._runtime.target import target_of
from ..._weights.formats import ceil_div
from ...meta.registry import on_cuda
from .routing import Counting, RoutingParams, check_route_count


class AlignParams(NamedTuple):
    routing: RoutingParams
    sorted_token_ids: Writes
    expert_ids: Writes
    num_tokens_post_padded: Writes
    block_size: int
    capacity: int
    pieces: int
    block_pieces: int


@dataclass(frozen=True)
class MoeAlignBlockSize(Spec):
    source = "routing/moe_align_block_size.cu"
    params = AlignParams


@on_cuda
def moe_align_block_size(
    out: tuple[Tensor, Tensor, Tensor],
    topk_ids: Tensor,
    block_size: int,
    experts: int,
    expert_map: Tensor | None = None,
) -> None:
    sorted_token_ids, expert_ids, num_tokens_post_padded = out
    check_route_count("topk_ids", len(sorted_token_ids))
    routing = RoutingParams.of(topk_ids, None, expert_map, experts)
    counting, chain = Counting.of(routing), Chain(topk_ids.get_device())
    params = AlignParams(
        routing=routing,
        sorted_token_ids=sorted_token_ids,
        expert_ids=expert_ids,
        num_tokens_post_padded=num_tokens_post_padded,
        block_size=block_size,
        capacity=len(expert_ids),
        pieces=counting.pieces,
        block_pieces=ceil_div(counting.pieces, target_of(chain.device_index).sm_count),
    )
    blocks = ceil_div(counting.pieces, params.block_pieces)
    chain.launch(MoeAlignBlockSize(), params, (blocks, 1, 1), (counting.threads, 1, 1), counting.shared_bytes)
