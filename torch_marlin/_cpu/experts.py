"""The expert layer on the CPU."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from .. import _activations
from .._weights.formats import FP8_BLOCK
from .._weights.scales import scale_values
from ..meta.experts import FusedMoe
from ..meta.low_rank import LowRankMoe
from ..meta.registry import on_cpu
from ..meta.training import AdaptedMoe
from . import calls
from .low_rank import add_low_rank
from .products import project_folded, project_routes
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


def _sum_experts(
    given: AdaptedMoe | LowRankMoe, x: Tensor, topk_ids: Tensor, topk_weights: Tensor, dtype: torch.dtype
) -> Tensor:
    call = given.layer
    experts, (tokens, top_k) = local_experts(topk_ids, call.gate_up.shape[0], call.expert_map), topk_ids.shape
    gains = topk_weights.reshape(-1, 1)
    operands, on_input = torch.float32 if call.rounding == "fp8" else dtype, call.apply_router_weight_on_input
    project = project_folded if call.rounding == "fp8_token" else project_routes

    inner = project(x, call.gate_up, call.gate_up_layout, experts, top_k, operands, call.batch_invariant)
    add_low_rank(inner, x, given.gate_up, call.gate_up_layout, experts, top_k)
    if on_input:
        inner *= gains
    if call.gate_up_bias is not None:
        inner += call.gate_up_bias[experts]
    settings = _activations.resolve(call.activation, call.alpha, call.limit)
    if call.batch_invariant:
        inner = torch.cat([_activations.apply(row, call.activation, *settings) for row in inner.split(1)])
    else:
        inner = _activations.apply(inner, call.activation, *settings)
    if call.rounding == "fp8":
        inner = _round_to_fp8(inner.to(dtype))

    y = project(inner, call.down, call.down_layout, experts, 1, operands, call.batch_invariant)
    add_low_rank(y, inner, given.down, call.down_layout, experts, 1)
    if call.down_bias is not None:
        y += call.down_bias[experts]
    if not on_input:
        y *= gains
    y.index_fill_(0, (experts < 0).nonzero()[:, 0], 0)  # a skipped route's weight may be NaN
    return y.view(tokens, top_k, y.shape[1]).sum(1)


def _run(out: Tensor, given: AdaptedMoe | LowRankMoe) -> None:
    call, x = given.layer, given.layer.x
    if call.x_scales is not None:
        x = _dequantize(x, call.x_scales)
    elif call.rounding == "fp8":
        x = _round_to_fp8(x)
    if not call.gate_up.shape[0]:
        total = torch.zeros_like(out)
    elif x.shape[0] <= _CHUNK_TOKENS:
        total = _sum_experts(given, x, call.topk_ids, call.topk_weights, out.dtype)
    else:
        chunks = zip(*(each.split(_CHUNK_TOKENS) for each in (x, call.topk_ids, call.topk_weights)), strict=True)
        total = torch.cat([_sum_experts(given, rows, ids, weights, out.dtype) for rows, ids, weights in chunks])
    out.copy_(total if call.residual is None else total + call.residual)


@on_cpu
def fused_moe(out: Tensor, call: FusedMoe) -> None:
    if call.rounding is not None or not calls.experts(out, call):
        _run(out, AdaptedMoe(call))


@on_cpu
def _keeping_moe(outs: Sequence[Tensor], call: FusedMoe) -> None:
    fused_moe(outs[-1], call)


@on_cpu
def _adapted_moe(outs: Sequence[Tensor], *args: Any) -> None:
    _run(outs[-1], AdaptedMoe.of(*args))


@on_cpu
def low_rank_moe(out: Tensor, call: LowRankMoe) -> None:
    _run(out, call)
