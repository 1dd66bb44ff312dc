"""The single products on CUDA devices: grouped by the caller's tables, and dense."""

import functools

import torch
from torch import Tensor

from .._weights.formats import ceil_div
from .._weights.layout import parse_layout
from . import driver, specs, tuning
from .arguments import NO_ROUTING, Routing, Tokens, aligned_rows, contiguous, float_type, pointer
from .projection import Projection
from .repeats import Work
from .routing import Tables, check_route_count
from .target import Target, target_of


def dense_projection(target: Target, dtype: torch.dtype, layout: str) -> Projection:
    return Projection(parse_layout(layout), dtype, target, tuning.FEW_DENSE)


@functools.cache
def _loaded_projection(device_index: int, dtype: torch.dtype, layout: str, dense: bool) -> Projection:
    target = target_of(device_index)
    projection = (
        dense_projection(target, dtype, layout) if dense else Projection(parse_layout(layout), dtype, target, ())
    )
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
    rows = Tokens(aligned_rows(x))
    if owners is not None:
        rows = projection.reorder(rows, weight, Routing(owners, None, None, experts).params, routes, top_k)
    projection.grouped(
        which,
        Tokens(out),
        rows,
        weight,
        contiguous(bias),
        tables.capacity,
        tables[:2],
        tables.sources,
        tables.extra,
        tables.gains,
    )


def marlin_gemm(
    out: Tensor, x: Tensor, weight: Tensor, layout: str, bias: Tensor | None = None, batch_invariant: bool = False
) -> Work | None:
    projection = _loaded_projection(x.get_device(), x.dtype, layout, True)
    rows, bias = Tokens(aligned_rows(x.reshape(-1, x.shape[-1]))), contiguous(bias)
    tokens = len(rows.values)
    check_route_count("x", tokens)
    if not tokens:
        return None
    if projection.layout.orders:
        rows = projection.reorder(rows, weight, NO_ROUTING, tokens, 1)
    which = None if batch_invariant else tuning.pick_dense(tokens, projection.layout, projection.target)
    if which is not None:
        return Work([projection.few(Tokens(out), rows, weight, bias, None, which=which)])
    which = tuning.pick_dense_tile(tokens, projection.layout, projection.target)
    capacity = ceil_div(tokens, projection.grouped_tiles[which].max_tokens)
    projection.grouped(which, Tokens(out), rows, weight, bias, capacity)
    return None
