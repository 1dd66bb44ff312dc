"""The products' backward passes on the CPU. They expand one expert at a time."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _activations
from ..meta.products import GroupedProduct
from ..meta.registry import on_cpu
from ..meta.training import KEPT_TENSORS, AdaptedMoe, LowRank
from .low_rank import factors_of, gate_first
from .products import by_expert, expand, routes_in_tables
from .routing import local_experts


class _Projection:
    """One expert's matrix and its update, in float32."""

    def __init__(self, packed: Tensor, layout: str, update: LowRank | None, expert: int) -> None:
        self.matrix, self.update, self.expert, self.layout = expand(packed, layout, expert), update, expert, layout
        self.factors = update and factors_of(update, layout, expert)

    def forward(self, x: Tensor) -> Tensor:
        y = x @ self.matrix.T
        return y + x @ self.factors[0].T @ self.factors[1].T if self.factors else y

    def backward(self, of_y: Tensor) -> Tensor:
        of_x = of_y @ self.matrix
        return of_x + of_y @ self.factors[1] @ self.factors[0] if self.factors else of_x

    def write_gradients(self, out: Sequence[Tensor], x: Tensor, of_y: Tensor) -> None:
        if self.update and self.factors:
            a, scaled_b = self.factors
            of_a, of_b = self.update._replace(a=out[0], b=out[1]).by_expert()
            of_a[self.expert] = (of_y @ scaled_b).T @ x
            of_b = gate_first(of_b[self.expert], self.update, self.layout)
            of_b.copy_((self.update.scale * of_y.T @ (x @ a.T)).view(of_b.shape))


@on_cpu
def _fused_moe_backward(out: Sequence[Tensor], gradient: Tensor, *args: Any) -> None:
    call, first_update, second_update, _ = AdaptedMoe.of(*args[KEPT_TENSORS:])
    settings = _activations.resolve(call.activation, call.alpha, call.limit)
    for each in out:
        each.zero_()
    of_x = torch.zeros_like(out[0], dtype=torch.float32)
    for expert, routes in by_expert(local_experts(call.topk_ids, len(call.gate_up), call.expert_map)):
        tokens, gains = routes // call.topk_ids.shape[1], call.topk_weights.flatten()[routes, None].float()
        first = _Projection(call.gate_up, call.gate_up_layout, first_update, expert)
        second = _Projection(call.down, call.down_layout, second_update, expert)
        x, of_y = call.x[tokens].float(), gradient[tokens].float()
        products, of_activated = first.forward(x), second.backward(of_y)
        values = products * gains if call.apply_router_weight_on_input else products
        if call.gate_up_bias is not None:
            values = values + call.gate_up_bias[expert].float()
        activated = _activations.apply(values, call.activation, *settings)
        of_values = _activations.backward(of_activated, values, call.activation, *settings)
        if call.apply_router_weight_on_input:
            of_gains = (of_values * products).sum(-1)
        else:
            of_gains, activated = (of_activated * activated).sum(-1), activated * gains
            of_gains += 0 if call.down_bias is None else of_y @ call.down_bias[expert].float()
        out[1].view(-1)[routes] = of_gains.to(out[1].dtype)
        of_products = of_values * gains
        of_x.index_add_(0, tokens, first.backward(of_products))
        first.write_gradients(out[2:4], x, of_products)
        second.write_gradients(out[4:6], activated, of_y)
    out[0].copy_(of_x)


@on_cpu
def _moe_wna16_marlin_gemm_backward(out: tuple[Tensor, Tensor], gradient: Tensor, *args: Any) -> None:
    call = GroupedProduct(*args)
    of_x, of_gains = torch.zeros_like(call.x, dtype=torch.float32), out[1].zero_()
    for expert, routes in routes_in_tables(call):
        own, tokens = gradient[routes].float(), routes // call.top_k
        of_rows = own @ expand(call.weight, call.layout, expert)
        if call.topk_weights is not None:
            of_bias = 0 if call.bias is None else own @ call.bias[expert].float()
            of_gains[routes] = (of_rows * call.x[tokens]).sum(-1) + of_bias
            of_rows *= call.topk_weights.flatten()[routes, None]
        of_x.index_add_(0, tokens, of_rows)
    out[0].copy_(of_x)


@on_cpu
def _marlin_gemm_backward(out: Tensor, gradient: Tensor, x: Tensor, weight: Tensor, layout: str) -> None:
    out.copy_(gradient.float() @ expand(weight, layout, 0))
