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
    x: Tensor, packed: Tensor, layout: str, experts: Tensor | None, per_row: int, row_by_row: bool
) -> Tensor:
    """The definition of `project_routes`. It runs where there is no C++ compiler."""
    x = x.reshape(-1, x.shape[-1])
    out = x.new_zeros(len(x) * per_row, parse_layout(layout).rows, dtype=torch.float32)
    owners = x.new_zeros(len(out), dtype=torch.int64) if experts is None else local_experts(experts, len(packed), None)
    for expert, routes in by_expert(owners):
        rows, weight = x[routes // per_row].float(), expand(packed, layout, expert)
        # A matrix product's order of summation depends on its number of rows.
        out[routes] = torch.stack([weight @ row.clone() for row in rows]) if row_by_row else rows @ weight.T
    return out


def project_routes(
    x: Tensor, packed: Tensor, layout: str, experts: Tensor | None, per_row: int, dtype: torch.dtype, row_by_row: bool
) -> Tensor:
    """Float32 [routes, N]: row r // per_row of x [..., K] through expert experts[r], or zeros if there is none such.

    experts: int64, or None for a dense product.
    dtype: the operands and the result may be rounded to it.
    row_by_row: a route gets the same bits among any others.
    """
    if (product := native.product_for(layout)) is None:
        return project_plainly(x, packed, layout, experts, per_row, row_by_row)
    return product(x, packed, experts, per_row, dtype, row_by_row)


def project(x: Tensor, packed: Tensor, layout: str, row_by_row: bool = False) -> Tensor:
    """Float32 [..., N], for one matrix."""
    y = project_routes(x, packed, layout, None, 1, x.dtype, row_by_row)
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
        y = project(x[routes // top_k], weight[expert : expert + 1], layout)
        y = y if bias is None else y + bias[expert].float()
        out[routes] = (y if topk_weights is None else y * topk_weights.flatten()[routes, None].float()).to(out.dtype)


@on_cpu
def marlin_gemm(
    out: Tensor, x: Tensor, weight: Tensor, layout: str, bias: Tensor | None = None, batch_invariant: bool = False
) -> None:
    y = project(x, weight, layout, batch_invariant)
    out.copy_(y if bias is None else y + bias.float())
