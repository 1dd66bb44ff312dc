"""`decode_layers` as the ops in turn, on any device."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..meta.decoder import FusedLinear, FusedQkv, FusedRouter
from ..meta.experts import FusedMoe
from ..meta.layers import DecodeLayers, Layouts
from ..meta.pages import PagedAttention
from ..meta.registry import on_cpu

Attend = Callable[[PagedAttention], Tensor]


def _attend_as_step(call: PagedAttention) -> Tensor:
    return torch.ops.marlin.paged_attention.default(*call)


def _run_layer(call: DecodeLayers, layer: int, x: Tensor, attend: Attend, settled: bool) -> Tensor:
    ops = torch.ops.marlin
    layouts = Layouts(*call.layouts)
    weights = (call.q[layer], layouts.q, call.k[layer], layouts.k, call.v[layer], layouts.v)
    qkv = FusedQkv(x, *weights, norm_weight=call.attention_norm[layer], eps=call.eps, settled=settled)
    q, k, v = ops.fused_qkv.default(*qkv)
    attended = attend(call.attention(layer, q, k, v, settled)).flatten(1)
    out = FusedLinear(attended, call.out[layer], layouts.out, residual=x, scale=call.branch_scale, settled=settled)
    x = ops.fused_linear.default(*out)
    router = FusedRouter(x, call.router[layer], call.top_k, None, call.experts_norm[layer], call.eps)
    ids, gains, _, normalized = ops.fused_router.default(*router._replace(scale=call.branch_scale, settled=settled))
    experts = FusedMoe(normalized, ids, gains, call.gate_up[layer], layouts.gate_up, call.down[layer], layouts.down)
    return ops.fused_moe.default(*experts._replace(activation=call.activation, residual=x))


def run_in_turn(call: DecodeLayers, attend: Attend = _attend_as_step, is_aligned: bool = False) -> Tensor:
    """is_aligned: the ops will copy no norm's weight, so all layers but the first can fetch theirs early."""
    x = call.x
    with torch.autocast(x.device.type, enabled=False):  # the pages and the norms fix the dtype
        for layer in range(len(call.q)):
            x = _run_layer(call, layer, x, attend, settled=is_aligned and layer > 0)
    return x


@on_cpu
def decode_layers(out: Tensor, call: DecodeLayers) -> None:
    out.copy_(run_in_turn(call))
