"""A dense MLP's first half, and the expert layer with a shared expert, on the CPU."""

import torch
from torch import Tensor

from .. import _activations
from ..meta.mlp import FusedGateUp, SharedMoe
from ..meta.recurrent import GatedNorm
from ..meta.registry import on_cpu
from . import calls
from .decoder import fused_linear, input_of, multiply
from .experts import fused_moe


@on_cpu
def fused_gate_up(out: Tensor, call: FusedGateUp) -> None:
    x = input_of(call)
    products = [torch.empty_like(out) for _ in call.projections]
    for product, projection in zip(products, call.projections, strict=True):
        multiply(product, x, projection)
    if call.activation == "silu" and call.weigher is None:
        gate, up, result = (each.view(-1, 1, out.shape[-1]) for each in (*products, out))
        if calls.gated_norm(result, GatedNorm(up, gate)):
            return
    settings = _activations.resolve(call.activation, call.alpha, call.limit)
    inner = _activations.apply(torch.cat(products, -1).float(), call.activation, *settings)
    out.copy_(inner if call.weigher is None else inner * (x.float() @ call.weigher.float().T).sigmoid())


@on_cpu
def shared_moe(out: Tensor, call: SharedMoe) -> None:
    inner = out.new_empty(len(out), len(call.up))
    fused_gate_up(inner, call.first_half)
    shared = torch.empty_like(out)
    fused_linear(shared, call.second_half(inner))
    fused_moe(out, call.layer._replace(residual=shared))
