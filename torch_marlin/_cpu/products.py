"""The quantized products on the CPU: float32 arithmetic on one expanded expert at a time."""

from collections.abc import Iterator

import torch
from torch import Tensor

from .._weights.layout import parse_layout
from .._weights.tiling import untile
from ..meta.registry import on_cpu
from .routing import local_experts


def expand(packed: Tensor, layout: str, expert: int) -> Tensor:
    return untile(packed[expert : expert + 1], parse_layout(layout)).dequantize()[0]


def project(
    x: Tensor, packed: Tensor, layout: str, bias: Tensor | None, expert: int, row_by_row: bool = False
) -> Tensor:
    weight = expand(packed, layout, expert)
    # A matrix product's order of summation depends on its number of rows.
    y = torch.stack([weight @ row.clone() for row in x.float()]) if row_by_row else x.float() @ weight.T
    return y if bias is None else y + bias[expert].float()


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
        y = project(x[routes // top_k], weight, layout, bias, expert)
        out[routes] = (y if topk_weights is None else y * topk_weights.flatten()[routes, None].float()).to(out.dtype)


@on_cpu
def marlin_gemm(
    out: Tensor, x: Tensor, weight: Tensor, layout: str, bias: Tensor | None = None, batch_invariant: bool = False
) -> None:
    if out.numel():
        rows = x.reshape(-1, x.shape[-1])
        out.copy_(project(rows, weight, layout, None if bias is None else bias[None], 0, batch_invariant).view_as(out))
