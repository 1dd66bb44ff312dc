"""An expert layer with low-rank terms on its projections. The weights' updates are never formed."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .. import _activations, ops
from .._weights.layout import without_gating
from .._weights.weight import QuantizedWeight
from ..nn import Experts


class Factors(NamedTuple):
    """Expert e's update is b[e] @ a[e], with the gate's rows first."""

    a: Tensor  # [E, rank, K]
    b: Tensor  # [E, N, rank]


def joined(terms: Sequence[Factors]) -> Factors:
    return Factors(torch.cat([term.a for term in terms], 1), torch.cat([term.b for term in terms], 2))


class _Routes:
    """A call's routes, in blocks of one expert each."""

    def __init__(self, layer: Experts, topk_ids: Tensor) -> None:
        self.count = topk_ids.numel()
        self.block = 64 if self.count >= 32 * layer.num_experts else 16
        self.tables = ops.moe_align_block_size(topk_ids, self.block, layer.num_experts, layer.expert_map)
        blocks = min(len(self.tables[1]), self.count)
        self.owners = self.tables[1][:blocks].clamp(min=0).long()
        self.targets = self.tables[0][: blocks * self.block].long()  # padding goes to a row past the end
        spread = torch.arange(blocks * self.block, device=topk_ids.device) % self.count
        self.sources = torch.where(self.targets < self.count, self.targets, spread).view(blocks, self.block)

    def product(self, x: Tensor, weight: QuantizedWeight, routes_per_row: int) -> Tensor:
        layout = without_gating(weight.layout)
        y = torch.ops.marlin.moe_wna16_marlin_gemm.default(
            x, weight.packed, layout, *self.tables, self.block, routes_per_row
        )
        return y.unflatten(1, (-1, 2)).mT.flatten(1) if layout != weight.layout else y

    def add_low_rank(self, y: Tensor, x: Tensor, terms: Sequence[Factors], routes_per_row: int) -> Tensor:
        if not terms:
            return y
        a, b = joined(terms)
        rows = x.to(y.dtype)[self.sources // routes_per_row]
        update = rows @ a.to(y.dtype)[self.owners].mT @ b.to(y.dtype)[self.owners].mT
        return y + self._by_route(update.flatten(0, 1))

    def add_bias(self, y: Tensor, bias: Tensor | None) -> Tensor:
        if bias is None:
            return y
        return y + self._by_route(bias.to(y.dtype)[self.owners].repeat_interleave(self.block, 0))

    def _by_route(self, rows: Tensor) -> Tensor:
        return rows.new_zeros(self.count + 1, rows.shape[1]).index_put((self.targets,), rows)[:-1]


def adapted_experts(
    layer: Experts,
    x: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    gate_up: Sequence[Factors],
    down: Sequence[Factors],
) -> Tensor:
    if not topk_ids.numel():
        return layer(x, topk_ids, topk_weights)
    routes, top_k = _Routes(layer, topk_ids), topk_ids.shape[1]
    first = routes.add_low_rank(routes.product(x, layer.gate_up, top_k), x, gate_up, top_k)
    gains = topk_weights.reshape(-1, 1).to(first.dtype)
    if layer.apply_router_weight_on_input:
        first = first * gains
    settings = _activations.resolve(layer.activation, layer.alpha, layer.limit)
    inner = _activations.apply(routes.add_bias(first, layer.gate_up_bias), layer.activation, *settings)
    second = routes.add_low_rank(routes.product(inner, layer.down, 1), inner, down, 1)
    second = routes.add_bias(second, layer.down_bias)
    if not layer.apply_router_weight_on_input:
        second = second * gains
    return second.unflatten(0, (-1, top_k)).sum(1, dtype=second.dtype)
