"""The activations between an expert's two projections. csrc/gemm/epilogue.cuh has their kernels."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from .meta.checks import check_finite

GATED = ("silu", "gelu", "gelu_tanh", "swiglu_clamp", "swiglu_oai", "swiglu_step")
NAMES = (*GATED, "relu2")
_OAI_ALPHA, _OAI_LIMIT = 1.702, 7.0


def resolve(activation: str, alpha: float | None, limit: float | None) -> tuple[float, float]:
    """Checks an activation's settings, and returns (alpha, limit) with the defaults filled in."""
    if activation not in NAMES:
        raise ValueError(f"activation: must be one of {list(NAMES)}, got {activation!r}")
    if alpha is not None and activation != "swiglu_oai":
        raise ValueError(f"alpha: only 'swiglu_oai' takes one, got {alpha} with {activation!r}")
    if limit is not None and not activation.startswith("swiglu"):
        raise ValueError(f"limit: only the 'swiglu_' activations take one, got {limit} with {activation!r}")
    if alpha is not None:
        check_finite("alpha", alpha)
    if activation == "swiglu_oai":
        alpha, limit = _OAI_ALPHA if alpha is None else alpha, _OAI_LIMIT if limit is None else limit
    if activation.startswith("swiglu") and not (limit is not None and hasattr(limit, "__float__") and limit > 0):
        raise ValueError(f"limit: {activation!r} needs a positive one, got {limit!r}")
    return 1.0 if alpha is None else alpha, math.inf if limit is None else limit


def apply(values: Tensor, activation: str, alpha: float, limit: float) -> Tensor:
    """values: [..., 2I] with the gate first, or [..., I] if the activation is not gated."""
    if activation == "relu2":
        return values.relu().square()
    gate, up = values.chunk(2, -1)
    if activation == "swiglu_step":
        return functional.silu(gate).clamp(max=limit) * up.clamp(-limit, limit)
    if limit < math.inf:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    if activation == "swiglu_oai":
        return gate * torch.sigmoid(alpha * gate) * (up + 1)
    if activation.startswith("gelu"):
        return functional.gelu(gate, approximate="tanh" if activation == "gelu_tanh" else "none") * up
    return functional.silu(gate) * up


def backward(gradient: Tensor, values: Tensor, activation: str, alpha: float, limit: float) -> Tensor:
    """The gradient of `apply`'s values, from that of its result."""
    if activation == "relu2":
        return gradient * 2 * values.relu()
    raw_gate, raw_up = values.chunk(2, -1)
    gate, up = raw_gate.clamp(max=limit), raw_up.clamp(-limit, limit) + (activation == "swiglu_oai")
    gate_passes = raw_gate <= limit
    if activation == "swiglu_step":
        activated, gate_passes = functional.silu(raw_gate).clamp(max=limit), functional.silu(raw_gate) <= limit
        of_gate = torch.ops.aten.silu_backward(gradient * up, raw_gate)
    elif activation.startswith("gelu"):
        approximate = "tanh" if activation == "gelu_tanh" else "none"
        activated = functional.gelu(gate, approximate=approximate)
        of_gate = torch.ops.aten.gelu_backward(gradient * up, gate, approximate=approximate)
    else:
        activated = gate * torch.sigmoid(alpha * gate)
        of_gate = torch.ops.aten.silu_backward(gradient * up, alpha * gate)
    return torch.cat((of_gate * gate_passes, gradient * activated * (raw_up.abs() <= limit)), -1)
