"""The caller's routing, as the kernels read it."""

from typing import NamedTuple

from torch import Tensor

from ..._runtime.params import FloatType, Reads, float_type
from ..._weights.formats import ceil_div
from ..tensors import contiguous

_MAX_ROUTES = 1 << 30  # positions are 32-bit


class RoutingParams(NamedTuple):
    ids: Reads = None
    weights: Reads = None
    expert_map: Reads = None
    ids_are_64_bit: bool = False
    weights_type: FloatType = 0
    global_experts: int = 0
    experts: int = 0
    top_k: int = 0
    routes: int = 0

    @staticmethod
    def of(ids: Tensor, weights: Tensor | None, expert_map: Tensor | None, experts: int) -> "RoutingParams":
        if expert_map is not None and expert_map.itemsize == 8:
            expert_map = expert_map.clamp(-1, experts).int()
        return RoutingParams(
            ids=ids.contiguous(),
            weights=contiguous(weights),
            expert_map=contiguous(expert_map),
            ids_are_64_bit=ids.itemsize == 8,
            weights_type=float_type(weights),
            global_experts=experts if expert_map is None else len(expert_map),
            experts=experts,
            top_k=ids.shape[1],
            routes=ids.numel(),
        )


NO_ROUTING = RoutingParams()


class Counting(NamedTuple):
    """The sizes of a launch that uses csrc/routing/counting.cuh."""

    threads: int
    pieces: int
    shared_bytes: int

    @staticmethod
    def of(routing: RoutingParams) -> "Counting":
        threads = min(1024, 32 * ceil_div(max(routing.routes, routing.experts, 1), 32))
        return Counting(threads, pieces=max(1, ceil_div(routing.routes, threads)), shared_bytes=8 * routing.experts)


def check_route_count(name: str, count: int) -> None:
    if count > _MAX_ROUTES:
        raise ValueError(f"{name}: a call takes at most {_MAX_ROUTES} routes, got {count}")
