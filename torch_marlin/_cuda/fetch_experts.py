"""Bringing a call's experts from the cache and from host memory."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from .._runtime import driver
from .._runtime.chain import Chain
from .._runtime.params import I64, Reads, Writes
from .._runtime.repeats import Work
from .._runtime.spec import Order, Spec
from .._weights.formats import ceil_div
from ..meta.expert_cache import Fetch
from ..meta.registry import on_cuda_repeating
from .routing.routing import RoutingParams, check_route_count

_BLOCKS = 64  # on an H100, eight nearly fill the link
_THREADS = 1024
_MOVE_WORDS = 3


class ClaimParams(NamedTuple):
    routing: RoutingParams
    holders: Writes
    counts: Writes
    lock: Writes
    slot_of: Writes
    moves: Writes
    move_count: Writes
    has_lock: Writes
    slots: int
    tokens: int
    gathers: bool


@dataclass(frozen=True)
class ClaimSlots(Spec):
    source = "host/claim_slots.cu"
    params = ClaimParams
    dynamic_shared = True


class MatrixParams(NamedTuple):
    packed: Reads = None
    slots: Writes = None
    copy: Writes = None
    expert_chunks: I64 = 0


class FetchParams(NamedTuple):
    first: MatrixParams
    second: MatrixParams
    moves: Reads
    move_count: Reads
    gathers: bool
    early: bool


@dataclass(frozen=True)
class FetchExperts(Spec):
    source = "host/fetch_experts.cu"
    params = FetchParams

    def order(self, params: FetchParams) -> Order:
        return Order(early=(*params.first[:3], params.moves, params.move_count) if params.early else ())


class ReleaseParams(NamedTuple):
    lock: Writes
    has_lock: Reads
    holders: Writes
    forgotten: int


@dataclass(frozen=True)
class ReleaseSlots(Spec):
    source = "host/release_slots.cu"
    params = ReleaseParams


FETCH_KERNELS = (ClaimSlots(), FetchExperts(), ReleaseSlots())


class Fetcher:
    """It owns the cache within a `with` block, which must copy both matrices and hold every kernel that reads a slot.

    gathers: the copies get all the experts in use. Otherwise they lack those with a slot, which `slot_of` names.
    """

    def __init__(self, chain: Chain, call: Fetch, copies: Sequence[Tensor], gathers: bool) -> None:
        check_route_count("topk_ids", call.topk_ids.numel())
        experts = len(call.gate_up)
        self._chain = chain
        self._call = call
        self._gathers = gathers
        self._routing = RoutingParams.of(call.topk_ids, None, call.expert_map, experts)
        self.slot_of = chain.empty(call.topk_ids, experts, dtype=torch.int32)
        self._moves = chain.empty(self.slot_of, experts, _MOVE_WORDS)
        self._move_count = chain.empty(self.slot_of, 1)
        self._has_lock = chain.empty(self.slot_of, 1)
        self.gate_up, self.down = (
            MatrixParams(packed, slots if len(slots) else None, copy, packed.shape[1] // 16)
            for packed, slots, copy in zip((call.gate_up, call.down), call.cache[:2], copies, strict=True)
        )

    def __enter__(self) -> None:
        cache = self._call.cache
        routing = self._routing
        slots = len(cache.holders)
        params = ClaimParams(
            routing=routing,
            holders=cache.holders if slots else None,
            counts=cache.counts,
            lock=cache.lock,
            slot_of=self.slot_of,
            moves=self._moves,
            move_count=self._move_count,
            has_lock=self._has_lock,
            slots=slots,
            tokens=len(self._call.topk_ids),
            gathers=self._gathers,
        )
        threads = min(_THREADS, 32 * ceil_div(max(routing.routes, routing.experts), 32))
        shared_bytes = 4 * (2 + 3 * routing.experts + 2 * slots)
        self._chain.launch(ClaimSlots(), params, (1, 1, 1), (threads, 1, 1), shared_bytes)

    def copy(self, *matrices: MatrixParams, early_blocks: int = 0) -> None:
        """early_blocks: so many blocks copy one matrix while the previous kernel runs."""
        first, second = (*matrices, MatrixParams())[:2]
        params = FetchParams(first, second, self._moves, self._move_count, self._gathers, early=early_blocks > 0)
        grid = (early_blocks or _BLOCKS // len(matrices), len(matrices), 1)
        self._chain.launch(FetchExperts(), params, grid, (_THREADS, 1, 1))

    def __exit__(self, failure: type[BaseException] | None, *others: object) -> None:
        cache = self._call.cache
        forgotten = len(cache.holders) if failure else 0
        params = ReleaseParams(cache.lock, self._has_lock, cache.holders if forgotten else None, forgotten)
        self._chain.launch(ReleaseSlots(), params, (1, 1, 1), (1, 1, 1))


@on_cuda_repeating
def _fetch_experts(outs: Sequence[Tensor], call: Fetch) -> Work | None:
    driver.load(FETCH_KERNELS, call.gate_up.get_device())
    if not (call.topk_ids.numel() and len(call.gate_up)):
        return None
    chain = Chain(call.gate_up.get_device())
    fetcher = Fetcher(chain, call, outs, gathers=True)
    with fetcher:
        fetcher.copy(fetcher.gate_up, fetcher.down)
    return chain.work()
