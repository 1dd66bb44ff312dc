"""The expert layer on the CPU."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from .. import _activations
from .._weights.formats import FP8_BLOCK
from .._weights.scales import scale_values
from ..meta.experts import FusedMoe
from ..meta.registry import on_cpu
from .products import project_routes
from .quantization import quantize_groups
from .routing import local_experts

_CHUNK_TOKENS = 1024  # bounds the routes' memory


def _dequantize(codes: Tensor, scales: Tensor) -> Tensor:
    if scales.dtype == torch.int32:
        scales = scale_values(scales.new_empty(scales.shape).copy_(scales).view(torch.uint8))
    return codes.float() * scales.repeat_interleave(FP8_BLOCK, 1)[:, : codes.shape[1]]


def _round_to_fp8(x: Tensor) -> Tensor:
    groups = pad(x.float(), (0, -x.shape[1] % FP8_BLOCK)).unflatten(1, (-1, FP8_BLOCK))
    codes, scales = quantize_groups(groups, torch.float8_e4m3fn)
    return _dequantize(codes.flatten(1)[:, : x.shape[1]], scales)


def _sum_experts(call: FusedMoe, x: Tensor, topk_ids: Tensor, topk_weights: Tensor, dtype: torch.dtype) -> Tensor:
    experts, routes = local_experts(topk_ids, len(call.gate_up), call.expert_map).sort(stable=True)
    skipped = int((experts < 0).sum())
    experts, routes = experts[skipped:], routes[skipped:]
    tokens, gains = routes // max(1, topk_ids.shape[1]), topk_weights.flatten()[routes, None].float()
    own_rows, on_input = torch.arange(len(routes), device=x.device), call.apply_router_weight_on_input
    operands = torch.float32 if call.activation_format else dtype

    rows, sources = (x[tokens] * gains, own_rows) if on_input else (x, tokens)
    first = (call.gate_up, call.gate_up_layout, call.gate_up_bias)
    inner = project_routes(rows, *first, sources, experts, operands, call.batch_invariant)
    settings = _activations.resolve(call.activation, call.alpha, call.limit)
    parts = inner.split(1) if call.batch_invariant else (inner,)
    inner = torch.cat([_activations.apply(part, call.activation, *settings) for part in parts])
    if call.activation_format:
        inner = _round_to_fp8(inner.to(dtype))
    second = (call.down, call.down_layout, call.down_bias)
    y = project_routes(inner, *second, own_rows, experts, operands, call.batch_invariant)
    return y.new_zeros(len(x), y.shape[1]).index_add_(0, tokens, y if on_input else y * gains)


@on_cpu
def fused_moe(out: Tensor, call: FusedMoe) -> None:
    x = call.x
    if call.x_scales is not None:
        x = _dequantize(x, call.x_scales)
    elif call.activation_format:
        x = _round_to_fp8(x)
    for start in range(0, len(x), _CHUNK_TOKENS):
        part = slice(start, start + _CHUNK_TOKENS)
        total = _sum_experts(call, x[part], call.topk_ids[part], call.topk_weights[part], out.dtype)
        out[part] = total if call.residual is None else total + call.residual[part]
