"""The expert layer on the CPU."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from .. import _activations
from .._weights.formats import FP8_BLOCK, scale_values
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


def fused_moe(
    out: Tensor,
    x: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    gate_up: Tensor,
    gate_up_layout: str,
    down: Tensor,
    down_layout: str,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    expert_map: Tensor | None = None,
    activation: str = "silu",
    alpha: float | None = None,
    limit: float | None = None,
    batch_invariant: bool = False,
    activation_format: str | None = None,
    x_scales: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> None:
    settings = _activations.resolve(activation, alpha, limit)
    if x_scales is not None:
        x = _dequantize(x, x_scales)
    elif activation_format:
        x = _round_to_fp8(x)
    total = torch.zeros_like(out, dtype=torch.float32)
    for expert, routes in by_expert(local_experts(topk_ids, len(gate_up), expert_map)):
        tokens = routes // topk_ids.shape[1]
        inner = project(x[tokens], gate_up, gate_up_layout, gate_up_bias, expert, batch_invariant)
        rows = inner.split(1) if batch_invariant else (inner,)
        inner = torch.cat([_activations.apply(row, activation, *settings) for row in rows])
        if activation_format:
            inner = _round_to_fp8(inner.to(out.dtype))
        y = project(inner, down, down_layout, down_bias, expert, batch_invariant)
        total.index_add_(0, tokens, y * topk_weights.flatten()[routes, None].float())
    out.copy_(total)
