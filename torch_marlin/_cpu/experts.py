"""The expert layer on the CPU."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from .. import _activations
from .._weights.formats import FP8_BLOCK
from .._weights.scales import scale_values
from ..meta.experts import FusedMoe
from ..meta.registry import on_cpu
from .products import by_expert, project
from .quantization import quantize_groups
from .routing import local_experts


def _dequantize(codes: Tensor, scales: Tensor) -> Tensor:
    if scales.dtype == torch.int32:
        scales = scale_values(scales.new_empty(scales.shape).copy_(scales).view(torch.uint8))
    return codes.float() * scales.repeat_interleave(FP8_BLOCK, 1)[:, : codes.shape[1]]


def _round_to_fp8(x: Tensor) -> Tensor:
    groups = pad(x.float(), (0, -x.shape[1] % FP8_BLOCK)).unflatten(1, (-1, FP8_BLOCK))
    codes, scales = quantize_groups(groups, torch.float8_e4m3fn)
    return _dequantize(codes.flatten(1)[:, : x.shape[1]], scales)


@on_cpu
def fused_moe(out: Tensor, call: FusedMoe) -> None:
    x, settings = call.x, _activations.resolve(call.activation, call.alpha, call.limit)
    if call.x_scales is not None:
        x = _dequantize(x, call.x_scales)
    elif call.activation_format:
        x = _round_to_fp8(x)
    total, on_input = torch.zeros_like(out, dtype=torch.float32), call.apply_router_weight_on_input
    for expert, routes in by_expert(local_experts(call.topk_ids, len(call.gate_up), call.expert_map)):
        tokens, gains = routes // call.topk_ids.shape[1], call.topk_weights.flatten()[routes, None].float()
        own = x[tokens] * gains if on_input else x[tokens]
        inner = project(own, call.gate_up, call.gate_up_layout, call.gate_up_bias, expert, call.batch_invariant)
        rows = inner.split(1) if call.batch_invariant else (inner,)
        inner = torch.cat([_activations.apply(row, call.activation, *settings) for row in rows])
        if call.activation_format:
            inner = _round_to_fp8(inner.to(out.dtype))
        y = project(inner, call.down, call.down_layout, call.down_bias, expert, call.batch_invariant)
        total.index_add_(0, tokens, y if on_input else y * gains)
    out.copy_(total if call.residual is None else total + call.residual)
