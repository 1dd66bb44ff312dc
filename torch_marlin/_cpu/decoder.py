"""The norm and the products around it, on the CPU."""

import torch
from torch import Tensor

from ..meta.decoder import FusedLinear, FusedQkv, FusedRouter, Projection
from ..meta.mlp import FusedGateUp
from ..meta.registry import on_cpu
from . import calls
from .products import project
from .routing import topk_route


def normalize(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    if weight is None:
        return x
    return torch.nn.functional.rms_norm(x.float(), weight.shape, weight.float(), eps).to(x.dtype)


def input_of(call: FusedLinear | FusedQkv | FusedGateUp) -> Tensor:
    if call.norm_weight is None:
        return call.x
    rms_norm(out := call.x.new_empty(call.x.shape), call.x, call.norm_weight, call.eps)
    return out


def multiply(
    out: Tensor, x: Tensor, projection: Projection, residual: Tensor | None = None, scale: float = 1.0
) -> None:
    weight, layout, bias, a, b = projection
    if a is not None and b is not None:
        terms = x.new_empty(*x.shape[:-1], len(a))
        multiply(terms, x, Projection(a, None, None))
        update = scale * (terms.float() @ b.float())
        residual = update if residual is None else update + residual
    if layout is not None and calls.dense(out, x, weight, layout, bias, residual, scale):
        return
    if layout is None and calls.floats(out, x, weight, bias, residual, scale):
        return
    y = (x @ weight.T).float() if layout is None else project(x, weight, layout)
    y = y if bias is None else y + bias.float()
    out.copy_(y if residual is None else residual + scale * y)


@on_cpu
def rms_norm(
    out: Tensor,
    x: Tensor,
    weight: Tensor,
    eps: float = 1e-6,
    residual: Tensor | None = None,
    scale: Tensor | None = None,
) -> None:
    if residual is not None:
        total = normalize(x.float(), weight, eps) + residual
        out.copy_(total if scale is None else total * scale)
    elif not calls.rms_norm(out, x, weight, eps):
        out.copy_(normalize(x, weight, eps))


@on_cpu
def fused_linear(out: Tensor, call: FusedLinear) -> None:
    multiply(out, input_of(call), call.projection, call.residual, call.scale)


@on_cpu
def fused_qkv(out: tuple[Tensor, Tensor, Tensor], call: FusedQkv) -> None:
    x = input_of(call)
    for target, projection in zip(out[: len(call.projections)], call.projections, strict=True):
        multiply(target, x, projection)


@on_cpu
def fused_router(out: tuple[Tensor, Tensor, Tensor, Tensor], call: FusedRouter) -> None:
    ids, weights, logits, normalized = out
    x = call.x
    if call.norm_weight is not None:
        rms_norm(x := normalized, call.x, call.norm_weight, call.eps)
    if calls.router(out, x, call):
        return
    logits.copy_(
        torch.nn.functional.linear(x.float(), call.weight.float(), None if call.bias is None else call.bias.float())
    )
    rule = (call.scoring, call.renormalize, call.correction_bias, call.groups, call.kept_groups, call.scale)
    topk_route((ids, weights), logits, call.top_k, *rule)
    if call.expert_scales is not None:
        weights *= call.expert_scales[ids]
