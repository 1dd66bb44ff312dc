"""The quantized products on the CPU."""

from collections.abc import Iterator

import torch
from torch import Tensor

from .._weights.layout import parse_layout
from .._weights.tiling import untile
from ..meta.registry import on_cpu
from . import native
from .routing import local_experts


def expand(packed: Tensor, layout: str, expert: int) -> Tensor:
    return untile(packed[expert : expert + 1], parse_layout(layout)).dequantize()[0]


def project_plainly(
    x: Tensor, packed: Tensor, layout: str, sources: Tensor, experts: Tensor, row_by_row: bool
) -> Tensor:
    """The definition of `project_routes`, less its bias. It runs where there is no C++ compiler."""
    out = x.new_empty(len(experts), parse_layout(layout).rows, dtype=torch.float32)
    for expert, routes in by_expert(experts):
        rows, weight = x[sources[routes]].float(), expand(packed, layout, expert)
        # A matrix product's order of summation depends on its number of rows.
        out[routes] = torch.stack([weight @ row.clone() for row in rows]) if row_by_row else rows @ weight.T
    return out


def project_routes(
    x: Tensor,
    packed: Tensor,
    layout: str,
    bias: Tensor | None,
    sources: Tensor,
    experts: Tensor,
    dtype: torch.dtype,
    row_by_row: bool = False,
) -> Tensor:
    """Float32 [routes, N]: row sources[r] of x through expert experts[r]. Both are int64, and the experts sorted.

    dtype: the operands and the result may be rounded to it.
    row_by_row: a route gets the same bits among any others.
    """
    if (product := native.product_for(layout)) is None:
        y = project_plainly(x, packed, layout, sources, experts, row_by_row)
    else:
        y = product(x, packed, sources, experts, dtype, row_by_row)
    return y if bias is None else y + bias[experts].float()


def project(x: Tensor, packed: Tensor, layout: str, row_by_row: bool = False) -> Tensor:
    """Float32 [..., N], for one matrix."""
    rows = x.reshape(-1, x.shape[-1])
    sources = torch.arange(len(rows), device=x.device)
    y = project_routes(rows, packed, layout, None, sources, torch.zeros_like(sources), x.dtype, row_by_row)
    return y.view(*x.shape[:-1], y.shape[1])


def by_expert(owners: Tensor) -> Iterator[tuple[int, Tensor]]:
    for expert in owners.unique().tolist():
        if expert >= 0:
            yield expert, (owners == expert).nonzero()[:, 0]


def routes_in_tables(
    tables: tuple[Tensor, Tensor, Tensor], block_size: int, experts: int, routes: int
) -> Iterator[tuple[int, Tensor]]:
    sorted_token_ids, expert_ids, num_tokens_post_padded = tables
    used = max(0, min(int(num_tokens_post_padded), len(sorted_token_ids), len(expert_ids) * block_size))
    entries = sorted_token_ids[:used].long()
    owners = local_experts(expert_ids.repeat_interleave(block_size)[:used], experts, None)
    for expert, positions in by_expert(torch.where((entries >= 0) & (entries < routes), owners, -1)):
        yield expert, entries[positions]


@on_cpu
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
    out.zero_()
    tables = (sorted_token_ids, expert_ids, num_tokens_post_padded)
    for expert, routes in routes_in_tables(tables, block_size, len(weight), len(out)):
        y = project_routes(x, weight, layout, bias, routes // top_k, torch.full_like(routes, expert), x.dtype)
        out[routes] = (y if topk_weights is None else y * topk_weights.flatten()[routes, None].float()).to(out.dtype)


@on_cpu
def marlin_gemm(
    out: Tensor, x: Tensor, weight: Tensor, layout: str, bias: Tensor | None = None, batch_invariant: bool = False
) -> None:
    y = project(x, weight, layout, batch_invariant)
    out.copy_(y if bias is None else y + bias.float())
