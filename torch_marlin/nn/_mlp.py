"""Dense MLPs, alone and as the shared expert of an expert layer."""

from typing import Any

import torch
from torch import Tensor

from .. import _activations, ops
from .._cuda.fetch_experts import FETCH_KERNELS
from .._cuda.gate_up import GateUpPlan
from .._cuda.shared_moe import SharedPlan
from .._runtime.spec import Spec
from .._runtime.target import Target
from .._weights.weight import QuantizedWeight
from ._decoder import FusedLinear
from ._experts import Experts
from ._low_rank import is_whole_and_16_bit
from ._shared import own_copy


class FusedMlp(torch.nn.Module):
    """`ops.fused_gate_up` and then `ops.fused_linear`: a frozen MLP, with an optional RMS norm and a residual.

    gate, up: [width, hidden]. down: [hidden, width]. Each is quantized or in the activations' dtype. It has no
    biases. The keywords mean what they do in `ops.fused_gate_up`.
    """

    norm_weight: Tensor | None
    weigher: Tensor | None

    def __init__(
        self,
        gate: QuantizedWeight | Tensor | None,
        up: QuantizedWeight | Tensor,
        down: QuantizedWeight | Tensor,
        *,
        norm_weight: Tensor | None = None,
        eps: float = 1e-6,
        activation: str = "silu",
        alpha: float | None = None,
        limit: float | None = None,
        weigher: Tensor | None = None,
    ) -> None:
        super().__init__()
        _activations.resolve(activation, alpha, limit)
        self.gate_proj = None if gate is None else FusedLinear(gate)
        self.up_proj = FusedLinear(up)
        self.down_proj = FusedLinear(down)
        width, hidden = up.shape
        if tuple(down.shape) != (hidden, width):
            raise ValueError(f"down: shape must be [{hidden}, {width}] to follow up, got {list(down.shape)}")
        self.eps = eps
        self.activation = activation
        self.alpha = alpha
        self.limit = limit
        self.register_buffer("norm_weight", own_copy("norm_weight", norm_weight))
        self.register_buffer("weigher", own_copy("weigher", weigher))

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """x, residual: [..., hidden]."""
        names = ("norm_weight", "eps", "activation", "alpha", "limit", "weigher")
        options = {name: getattr(self, name) for name in names}
        gate = None if self.gate_proj is None else self.gate_proj.weight
        return self.down_proj(ops.fused_gate_up(x, gate, self.up_proj.weight, **options), residual)

    def _cuda_kernels(self, dtype: torch.dtype, target: Target) -> list[Spec]:
        layouts = tuple(part._layout for part in (self.gate_proj, self.up_proj) if part is not None)
        options = (self.activation, self.norm_weight is not None, self.weigher is not None)
        return GateUpPlan(target, dtype, layouts, *options, settled=False).specs

    def extra_repr(self) -> str:
        return f"activation={self.activation!r}, norm={self.norm_weight is not None}"


def run_shared(experts: Experts, x: Tensor, topk_ids: Tensor, topk_weights: Tensor, **options: Any) -> Tensor:
    """options: those of `ops.shared_moe` that the layer does not hold."""
    names = ("activation", "alpha", "limit", "apply_router_weight_on_input", "gate_up_bias", "down_bias", "expert_map")
    options |= {name: getattr(experts, name) for name in names}
    return ops.shared_moe(x, topk_ids, topk_weights, experts.gate_up, experts.down, **options)


def shared_kernels(experts: Experts, dtype: torch.dtype, target: Target) -> list[Spec]:
    layouts = (experts.gate_up.layout, experts.down.layout)
    specs = SharedPlan(target, dtype, *layouts, experts.activation, experts.apply_router_weight_on_input).specs
    return [*specs, *FETCH_KERNELS] if experts.gate_up._is_in_host else specs


def takes_shared(experts: Any) -> bool:
    return is_whole_and_16_bit(experts) and not experts.batch_invariant


def _check_takes_shared(experts: Any) -> None:
    if not takes_shared(experts):
        raise ValueError(
            "experts: must be a whole Experts layer with 16-bit activations and without batch_invariant, "
            f"got {experts!r:.200}"
        )


class SharedExperts(torch.nn.Module):
    """`ops.shared_moe`: routed experts and an unquantized one that takes every token, for inference.

    gate, up: [width, hidden]. down: [hidden, width]. weigher: [1, hidden]. All are in the activations' dtype.
    experts: a whole layer, with 16-bit activations and without `batch_invariant`.
    """

    def __init__(
        self, experts: Experts, gate: Tensor | None, up: Tensor, down: Tensor, *, weigher: Tensor | None = None
    ) -> None:
        super().__init__()
        _check_takes_shared(experts)
        self.experts = experts
        for name, tensor in (("gate", gate), ("up", up), ("down", down), ("weigher", weigher)):
            self.register_buffer(name, own_copy(name, tensor))

    def forward(self, x: Tensor, topk_ids: Tensor, topk_weights: Tensor, *, residual: Tensor | None = None) -> Tensor:
        """As `Experts`."""
        _check_takes_shared(self.experts)  # its settings may have changed
        options = {"shared": (self.gate, self.up, self.down), "shared_weigher": self.weigher, "residual": residual}
        return run_shared(self.experts, x, topk_ids, topk_weights, **options)

    def _cuda_kernels(self, dtype: torch.dtype, target: Target) -> list[Spec]:
        return shared_kernels(self.experts, dtype, target)
