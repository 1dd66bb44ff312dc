"""The products' backward passes, in PyTorch operations on any device.

They expand one expert at a time and keep nothing, and they ask the device which experts are in use,
so a CUDA graph cannot hold them. Each is an op, which hides that from torch.compile.
"""

from typing import Any

import torch
from torch import Tensor

from .. import _activations
from .._cpu.products import by_expert, expand, routes_in_tables
from .._cpu.routing import local_experts
from ..meta.experts import FusedMoe
from ..meta.products import GroupedProduct
from ..meta.registry import on_cpu, on_cuda


@on_cpu
@on_cuda
def _fused_moe_backward(out: tuple[Tensor, Tensor], gradient: Tensor, *args: Any) -> None:
    call = FusedMoe(*args)
    settings = _activations.resolve(call.activation, call.alpha, call.limit)
    of_x, of_weights = (torch.zeros_like(tensor, dtype=torch.float32) for tensor in out)
    for expert, routes in by_expert(local_experts(call.topk_ids, len(call.gate_up), call.expert_map)):
        tokens, gains = routes // call.topk_ids.shape[1], call.topk_weights.flatten()[routes, None].float()
        first, own = expand(call.gate_up, call.gate_up_layout, expert), gradient[tokens].float()
        products = call.x[tokens].float() @ first.T
        bias = 0 if call.gate_up_bias is None else call.gate_up_bias[expert].float()
        of_activated = own @ expand(call.down, call.down_layout, expert)
        if call.apply_router_weight_on_input:
            of_inner = _activations.backward(of_activated, products * gains + bias, call.activation, *settings)
            of_gains = (of_inner * products).sum(-1)
        else:
            of_inner = _activations.backward(of_activated, products + bias, call.activation, *settings)
            of_gains = (of_activated * _activations.apply(products + bias, call.activation, *settings)).sum(-1)
            of_gains += 0 if call.down_bias is None else own @ call.down_bias[expert].float()
        of_weights.view(-1)[routes] = of_gains
        of_x.index_add_(0, tokens, (of_inner * gains) @ first)
    out[0].copy_(of_x)
    out[1].copy_(of_weights)


@on_cpu
@on_cuda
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
@on_cuda
def _marlin_gemm_backward(out: Tensor, gradient: Tensor, x: Tensor, weight: Tensor, layout: str) -> None:
    out.copy_(gradient.float() @ expand(weight, layout, 0))
