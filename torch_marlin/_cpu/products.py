"""The quantized products on the CPU."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from .._weights.layout import parse_layout
from .._weights.tiling import untile
from ..meta.products import DenseProduct, GroupedProduct
from ..meta.registry import on_cpu
from . import calls, native
from .folded import expand_folded, round_rows
from .routing import local_experts


def expand(packed: Tensor, layout: str, expert: int) -> Tensor:
    return untile(packed[expert : expert + 1], parse_layout(layout)).dequantize()[0]


def project_plainly(
    x: Tensor,
    packed: Tensor,
    layout: str,
    experts: Tensor | None,
    per_row: int,
    row_by_row: bool,
    expand: Callable[[Tensor, str, int], Tensor] = expand,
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


def project_folded(
    x: Tensor, packed: Tensor, layout: str, experts: Tensor | None, per_row: int, dtype: torch.dtype, row_by_row: bool
) -> Tensor:
    """`project_routes` with the roundings of "fp8_token", for an x that is in `dtype` on a GPU."""
    return project_plainly(round_rows(x.to(dtype)), packed, layout, experts, per_row, row_by_row, expand_folded)


def project(x: Tensor, packed: Tensor, layout: str, row_by_row: bool = False) -> Tensor:
    """Float32 [..., N], for one matrix."""
    y = project_routes(x, packed, layout, None, 1, x.dtype, row_by_row)
    return y.view(*x.shape[:-1], y.shape[1])


def by_expert(owners: Tensor) -> Iterator[tuple[int, Tensor]]:
    for expert in owners.unique().tolist():
        if expert >= 0:
            yield expert, (owners == expert).nonzero()[:, 0]


def routes_in_tables(call: GroupedProduct) -> Iterator[tuple[int, Tensor]]:
    used = max(0, min(int(call.num_tokens_post_padded), call.entries))
    entries, routes = call.sorted_token_ids[:used].long(), len(call.x) * call.top_k
    owners = local_experts(call.expert_ids.repeat_interleave(call.block_size)[:used], len(call.weight), None)
    for expert, positions in by_expert(torch.where((entries >= 0) & (entries < routes), owners, -1)):
        yield expert, entries[positions]


@on_cpu
def moe_wna16_marlin_gemm(out: Tensor, call: GroupedProduct) -> None:
    out.zero_()
    for expert, routes in routes_in_tables(call):
        y = project(call.x[routes // call.top_k], call.weight[expert : expert + 1], call.layout)
        y = y if call.bias is None else y + call.bias[expert].float()
        y = y if call.topk_weights is None else y * call.topk_weights.flatten()[routes, None].float()
        out[routes] = y.to(out.dtype)


@on_cpu
def marlin_gemm(out: Tensor, call: DenseProduct) -> None:
    if not call.rounds_to_fp8 and calls.dense(out, *call[:4], row_by_row=call.batch_invariant):
        return
    product = project_folded if call.rounds_to_fp8 else project_routes
    y = product(call.x, call.weight, call.layout, None, 1, out.dtype, call.batch_invariant).view(out.shape)
    out.copy_(y if call.bias is None else y + call.bias.float())
