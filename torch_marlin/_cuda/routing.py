"""Launches the routing kernels."""

from typing import NamedTuple

import torch
from torch import Tensor

from .._weights.formats import ceil_div
from . import specs
from .arguments import Routing, contiguous, float_type, pointer
from .driver import Kernel, kernel

_MAX_ROUTES = 1 << 30  # positions are 32-bit


class Tables(NamedTuple):
    """Addresses of what the grouped product reads; see `Params` in csrc/grouped_ring.cuh."""

    tiles: int = 0
    tile_count: int = 0
    sources: int = 0
    gains: int = 0
    extra: int = 0  # `positions` by route after sorting, `targets` by position after adopting
    capacity: int = 0
    memory: Tensor | None = None

    @staticmethod
    def allocate(capacity: int, entries: int, device: torch.device) -> "Tables":
        memory = torch.empty(4 * capacity + 3 + 3 * entries, dtype=torch.int32, device=device)
        count = memory.data_ptr() + 16 * capacity
        sources, gains, extra = (count + 12 + 4 * entries * index for index in range(3))
        return Tables(memory.data_ptr(), count, sources, gains, extra, capacity, memory)


def check_route_count(name: str, count: int) -> None:
    if count > _MAX_ROUTES:
        raise ValueError(f"{name}: a call takes at most {_MAX_ROUTES} routes, got {count}")


def _launch_counting(counting_kernel: Kernel, routing: Routing, *params: int) -> None:
    threads = min(1024, 32 * ceil_div(max(routing.routes, routing.experts, 1), 32))
    blocks = max(1, ceil_div(routing.routes, threads))
    counting_kernel.launch((blocks, 1, 1), (threads, 1, 1), 8 * routing.experts, *routing.params, *params)


def sort_routes(sorter: Kernel, routing: Routing, max_tokens: int, device: torch.device) -> Tables:
    tables = Tables.allocate(
        min(routing.routes, routing.routes // max_tokens + routing.experts), routing.routes, device
    )
    _launch_counting(sorter, routing, *tables[:5], max_tokens)
    return tables


def moe_align_block_size(
    out: tuple[Tensor, Tensor, Tensor],
    topk_ids: Tensor,
    block_size: int,
    experts: int,
    expert_map: Tensor | None = None,
) -> None:
    check_route_count("topk_ids", len(out[0]))
    routing = Routing(topk_ids, None, expert_map, experts)
    aligner = kernel(specs.MOE_ALIGN_BLOCK_SIZE, topk_ids.device.index)
    _launch_counting(aligner, routing, *map(pointer, out), block_size, len(out[1]))


def topk_route(
    out: tuple[Tensor, Tensor],
    logits: Tensor,
    top_k: int,
    scoring: str = "softmax",
    renormalize: bool = True,
    correction_bias: Tensor | None = None,
    groups: int = 1,
    kept_groups: int | None = None,
    scale: float = 1.0,
) -> None:
    router = kernel(specs.TOPK_ROUTE, logits.device.index)
    tokens, experts = logits.shape
    if not tokens:
        return
    logits, correction_bias = logits.contiguous(), contiguous(correction_bias)
    warp_bytes = 4 * (2 * experts + groups + top_k)
    warps = min(4 if warp_bytes <= 16384 else 1, tokens)
    router.launch(
        (ceil_div(tokens, warps), 1, 1),
        (32, warps, 1),
        warps * warp_bytes,
        *map(pointer, (logits, correction_bias, *out)),
        *(float_type(logits), float_type(correction_bias), tokens, experts, top_k),
        *(scoring == "sigmoid", renormalize, groups, kept_groups or groups, scale),
    )
