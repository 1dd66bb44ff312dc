"""The quantized products on CUDA devices: which kernels run, and in what order.

A plan holds every kernel that an op can need for a configuration, so that its first call, or
`warm_up`, leaves nothing to compile at any token count.
"""

import functools

import torch
from torch import Tensor

from .. import _activations
from .._weights.formats import ceil_div
from .._weights.layout import parse_layout
from . import driver, specs, tuning
from .arguments import NO_ROUTING, Routing, aligned_rows, contiguous, float_type, pointer
from .projection import Projection
from .routing import Tables, check_route_count, sort_routes
from .target import Target, target_of


class ExpertsPlan:
    def __init__(
        self, target: Target, dtype: torch.dtype, gate_up: str, down: str, activation: str, settings: tuple[float, float]
    ) -> None:
        self.up = Projection(parse_layout(gate_up), dtype, target, tuning.FEW_UP, activation, settings)
        self.down = Projection(parse_layout(down), dtype, target, [tuning.FEW_DOWN])
        self._sum_spec = specs.sum_routes(dtype)
        self.specs = [*self.up.specs, *self.down.specs, specs.SORT_ROUTES, self._sum_spec]

    def load(self, device_index: int) -> "ExpertsPlan":
        kernels = driver.load(self.specs, device_index)
        self.up.bind(kernels)
        self.down.bind(kernels)
        self._sort, self._sum = kernels[specs.SORT_ROUTES], kernels[self._sum_spec]
        return self

    def few(
        self, out: Tensor, x: Tensor, routing: Routing, gate_up: Tensor, down: Tensor, biases: tuple[Tensor | None, ...]
    ) -> None:
        inner, per_row = x.new_empty(routing.routes, self.up.width), routing.top_k
        if self.up.layout.orders:
            x, per_row = self.up.reorder(x, gate_up, routing.params, routing.routes, per_row), 1
        self.up.few(inner, x, gate_up, biases[0], routing, per_row, which=int(routing.tokens > 1))
        if self.down.layout.orders:
            inner = self.down.reorder(inner, down, routing.params, routing.routes, 1)
        self.down.few(out, inner, down, biases[1], routing)

    def grouped(
        self, out: Tensor, x: Tensor, routing: Routing, gate_up: Tensor, down: Tensor, biases: tuple[Tensor | None, ...]
    ) -> None:
        which = tuning.pick_grouped(self.up.grouped_tiles, routing.routes, routing.global_experts)
        tables = sort_routes(self._sort, routing, self.up.grouped_tiles[which].max_tokens, x.device)
        sources, positions = tables.sources, tables.extra
        inner = x.new_empty(routing.routes, self.up.width)
        if self.up.layout.orders:
            x, sources = self.up.reorder(x, gate_up, routing.params, routing.routes, routing.top_k, positions), 0
        self.up.grouped(which, inner, x, gate_up, biases[0], tables.capacity, tables[:2], sources)
        del x  # a reordered copy makes room for the routes
        if self.down.layout.orders:
            inner = self.down.reorder(inner, down, routing.params, routing.routes, 0, positions)
        routes = inner.new_empty(routing.routes, self.down.width)
        self.down.grouped(which, routes, inner, down, biases[1], tables.capacity, tables[:2], gains=tables.gains, settled=True)
        chunks = self.down.width // 8
        pieces = ceil_div(chunks, 128)
        threads = 32 * ceil_div(chunks, 32 * pieces)
        self._sum.launch(
            (routing.tokens, pieces, 1), (threads, 1, 1), 0, routes.data_ptr(), positions, out.data_ptr(), chunks, routing.top_k
        )


@functools.cache
def _experts_plan(
    device_index: int, dtype: torch.dtype, gate_up: str, down: str, activation: str, alpha: float | None, limit: float | None
) -> ExpertsPlan:
    settings = _activations.resolve(activation, alpha, limit)
    return ExpertsPlan(target_of(device_index), dtype, gate_up, down, activation, settings).load(device_index)


def fused_moe(
    out: Tensor,
    x: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    gate_up: Tensor,
    gate_up_layout: str,
    down: Tensor,
    down_layout: str,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    expert_map: Tensor | None = None,
    activation: str = "silu",
    alpha: float | None = None,
    limit: float | None = None,
    batch_invariant: bool = False,
) -> None:
    plan = _experts_plan(x.get_device(), x.dtype, gate_up_layout, down_layout, activation, alpha, limit)
    routing = Routing(topk_ids, topk_weights, expert_map, gate_up.shape[0])
    if not (routing.routes and routing.experts and routing.global_experts):
        out.zero_()
        return
    x, biases = aligned_rows(x), (contiguous(gate_up_bias), contiguous(down_bias))
    if not batch_invariant and tuning.takes_few_path(routing.tokens, routing.top_k, routing.global_experts):
        plan.few(out, x, routing, gate_up, down, biases)
    elif routing.tokens <= tuning.CHUNK_TOKENS:
        plan.grouped(out, x, routing, gate_up, down, biases)
    else:
        pieces = (tensor.split(tuning.CHUNK_TOKENS) for tensor in (out, x, topk_ids, topk_weights))
        for part_out, part_x, ids, weights in zip(*pieces, strict=True):
            plan.grouped(part_out, part_x, Routing(ids, weights, expert_map, routing.experts), gate_up, down, biases)


def dense_projection(target: Target, dtype: torch.dtype, layout: str) -> Projection:
    return Projection(parse_layout(layout), dtype, target, tuning.FEW_DENSE)


@functools.cache
def _loaded_projection(device_index: int, dtype: torch.dtype, layout: str, dense: bool) -> Projection:
    target = target_of(device_index)
    projection = dense_projection(target, dtype, layout) if dense else Projection(parse_layout(layout), dtype, target, ())
    projection.bind(driver.load(projection.specs, device_index))
    return projection


def moe_wna16_marlin_gemm(
    out: Tensor,
    x: Tensor,
    weight: Tensor,
    layout: str,
    sorted_token_ids: Tensor,
    expert_ids: Tensor,
    num_tokens_post_padded: Tensor,
    block_size: int,
    top_k: int = 1,
    bias: Tensor | None = None,
    topk_weights: Tensor | None = None,
) -> None:
    projection = _loaded_projection(x.get_device(), x.dtype, layout, False)
    adopt = driver.kernel(specs.ADOPT_TABLES, x.get_device())
    routes, experts = len(out), len(weight)
    entries = min(len(sorted_token_ids), len(expert_ids) * block_size)
    check_route_count("sorted_token_ids", max(routes, entries))
    out.zero_()
    if not (routes and experts and entries):
        return
    tiles = projection.grouped_tiles
    which = next((index for index, tile in enumerate(tiles) if block_size <= tile.max_tokens), len(tiles) - 1)
    pieces = ceil_div(block_size, tiles[which].max_tokens)
    tables = Tables.allocate(ceil_div(entries, block_size) * pieces, entries, x.device)
    owners = expert_ids.new_full((routes, 1), -1) if projection.layout.orders else None
    inputs = [contiguous(tensor) for tensor in (sorted_token_ids, expert_ids, num_tokens_post_padded, topk_weights)]
    adopt.launch(
        (tables.capacity // pieces, pieces, 1),
        (32, 1, 1),
        0,
        *(*map(pointer, inputs), *tables[:5], pointer(owners), float_type(topk_weights)),
        *(entries, block_size, tiles[which].max_tokens, experts, routes, top_k if owners is None else 1),
    )
    x = aligned_rows(x)
    if owners is not None:
        x = projection.reorder(x, weight, Routing(owners, None, None, experts).params, routes, top_k)
    projection.grouped(
        which, out, x, weight, contiguous(bias), tables.capacity, tables[:2], tables.sources, tables.extra, tables.gains
    )


def marlin_gemm(
    out: Tensor, x: Tensor, weight: Tensor, layout: str, bias: Tensor | None = None, batch_invariant: bool = False
) -> None:
    projection = _loaded_projection(x.get_device(), x.dtype, layout, True)
    x, bias = aligned_rows(x.reshape(-1, x.shape[-1])), contiguous(bias)
    tokens = len(x)
    check_route_count("x", tokens)
    if not tokens:
        return
    if projection.layout.orders:
        x = projection.reorder(x, weight, NO_ROUTING, tokens, 1)
    which = None if batch_invariant else tuning.pick_dense(tokens, projection.layout, projection.target)
    if which is not None:
        projection.few(out, x, weight, bias, None, which=which)
    else:
        which = tuning.pick_dense_tile(tokens, projection.layout, projection.target)
        projection.grouped(which, out, x, weight, bias, ceil_div(tokens, projection.grouped_tiles[which].max_tokens))
