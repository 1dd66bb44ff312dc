"""Copying the experts in use from host memory."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from ..._runtime.chain import Chain
from ..._runtime.params import I64, Reads, Writes
from ..._runtime.repeats import Work
from ..._runtime.spec import Spec
from ...meta.registry import on_cuda_repeating
from ..routing.routing import RoutingParams, check_route_count

_BLOCKS, _THREADS = 64, 1024  # on an H100, eight blocks nearly fill the link


class FetchParams(NamedTuple):
    routing: RoutingParams
    packed: Reads
    out: Writes
    expert_chunks: I64


@dataclass(frozen=True)
class FetchExperts(Spec):
    source = "host/fetch_experts.cu"
    params = FetchParams


@on_cuda_repeating
def _fetch_experts(out: Tensor, packed: Tensor, topk_ids: Tensor, expert_map: Tensor | None = None) -> Work:
    check_route_count("topk_ids", topk_ids.numel())
    routing, chain = RoutingParams.of(topk_ids, None, expert_map, len(packed)), Chain(out.get_device())
    params = FetchParams(routing, packed.contiguous(), out, expert_chunks=packed.shape[1] // 16)
    chain.launch(FetchExperts(), params, (_BLOCKS, 1, 1), (_THREADS, 1, 1), shared_bytes=len(packed))
    return chain.work()
