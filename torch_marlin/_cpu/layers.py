"""`decode_layers` as the ops in turn, on any device."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..meta.decoder import FusedLinear, FusedRouter
from ..meta.experts import FusedMoe
from ..meta.layers import DecodeLayers
from ..meta.pages import PagedAttention
from ..meta.registry import on_cpu

Attend = Callable[[PagedAttention], Tensor]


def _attend_as_step(call: PagedAttention) -> Tensor:
    return torch.ops.marlin.paged_attention.default(*call)


def _run_layer(call: DecodeLayers, layer: int, x: Tensor, attend: Attend, settled: bool) -> Tensor:
    ops = torch.ops.marlin
    projections = [call.projection(name, layer) for name in "qkv"]
    weights = [field for each in projections for field in (each.weight, each.layout)]
    biases = [each.bias for each in projections]
    q, k, v = ops.fused_qkv.default(x, *weights, *biases, call.attention_norm[layer], call.eps, settled)
    attended = attend(call.attention(layer, q, k, v, settled)).flatten(1)
    weight, layout, bias, *_ = call.projection("out", layer)
    out = FusedLinear(attended, weight, layout, bias, residual=x, scale=call.branch_scale, settled=settled)
    x = ops.fused_linear.default(*out)
    router_bias = call.optional("router_bias", layer)
    router = FusedRouter(x, call.router[layer], call.top_k, router_bias, call.experts_norm[layer], call.eps)
    ids, gains, _, normalized = ops.fused_router.default(*router._replace(scale=call.branch_scale, settled=settled))
    experts = FusedMoe(
        normalized,
        ids,
        gains,
        call.gate_up[layer],
        call.gate_up_layout,
        call.down[layer],
        call.down_layout,
        call.optional("gate_up_bias", layer),
        call.optional("down_bias", layer),
        activation=call.activation,
        alpha=call.alpha,
        limit=call.limit,
        residual=x,
    )
    return ops.fused_moe.default(*experts)


def run_in_turn(call: DecodeLayers, attend: Attend = _attend_as_step, is_aligned: bool = False) -> Tensor:
    """is_aligned: the ops will copy no weight, so all layers but the first can fetch theirs early."""
    x = call.x
    with torch.autocast(x.device.type, enabled=False):  # the pages and the norms fix the dtype
        for layer in range(len(call.q)):
            x = _run_layer(call, layer, x, attend, settled=is_aligned and layer > 0)
    return x


@on_cpu
def decode_layers(out: Tensor, call: DecodeLayers) -> None:
    out.copy_(run_in_turn(call))
