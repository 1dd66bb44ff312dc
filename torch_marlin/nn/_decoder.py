"""What a decoder layer needs around its experts."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import ops
from .._cuda.linear import LinearPlan
from .._cuda.low_rank.add_low_rank import AddLowRank
from .._cuda.routing.fused_router import router_kernels
from .._cuda.routing.topk_route import RuleParams
from .._runtime.spec import Spec
from .._runtime.target import Target
from .._weights.weight import QuantizedWeight
from ..meta.checks import FLOAT_DTYPES, check_tensor
from ._moe import Router
from ._shared import check_quantized, own_copy


class FusedLinear(torch.nn.Module):
    """`ops.fused_linear`: a frozen linear layer, with an optional RMS norm before it and a residual after.

    weight: [out_features, in_features], quantized or in the activations' dtype.
    low_rank: LoRA's factors (a [rank, in_features], b [rank, out_features]), in the activations' dtype.
    """

    weight: QuantizedWeight | Tensor
    bias: Tensor | None
    norm_weight: Tensor | None

    def __init__(
        self,
        weight: QuantizedWeight | Tensor,
        bias: Tensor | None = None,
        *,
        norm_weight: Tensor | None = None,
        eps: float = 1e-6,
        low_rank: tuple[Tensor, Tensor] | None = None,
    ) -> None:
        super().__init__()
        if isinstance(weight, Tensor):
            check_tensor("weight", weight, FLOAT_DTYPES, ("out_features", "in_features"), weight.device)
            self.register_buffer("weight", own_copy("weight", weight))
        else:
            check_quantized("weight", weight, ("out_features", "in_features"))
            self.weight = weight.with_gating(False)
        (self.out_features, self.in_features), self.eps = weight.shape, eps
        for name, tensor, size in (("bias", bias, self.out_features), ("norm_weight", norm_weight, self.in_features)):
            self.register_buffer(name, own_copy(name, tensor))
            if tensor is not None:
                check_tensor(name, tensor, FLOAT_DTYPES, (size,), weight.device)
        for name, factor in zip("ab", low_rank, strict=True) if low_rank else ():
            self.register_buffer(name, own_copy("low_rank", factor))

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """x: [..., in_features]; residual: [..., out_features]."""
        return ops.fused_linear(
            x,
            self.weight,
            self.bias,
            norm_weight=self.norm_weight,
            eps=self.eps,
            residual=residual,
            low_rank=self._low_rank,
        )

    @property
    def _low_rank(self) -> Any:
        return (self.a, self.b) if "a" in self._buffers else None

    @property
    def _layout(self) -> str | None:
        return None if isinstance(self.weight, Tensor) else self.weight.layout

    def _cuda_kernels(self, dtype: torch.dtype, target: Target) -> list[Spec]:
        normed = self.norm_weight is not None
        specs = LinearPlan(target, dtype, (self._layout,), normed, settled=False).specs
        return [*specs, AddLowRank.of(dtype, normed)] if self._low_rank else specs

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, bias={self.bias is not None}, norm={self.norm_weight is not None}"


class FusedQKV(torch.nn.Module):
    """`ops.fused_qkv`: x -> (q, k, v), after an optional RMS norm. Each part is as in `FusedLinear`."""

    norm_weight: Tensor | None

    def __init__(
        self,
        weights: Sequence[QuantizedWeight | Tensor],
        biases: Sequence[Tensor | None] = (None, None, None),
        *,
        norm_weight: Tensor | None = None,
        eps: float = 1e-6,
        low_rank: Sequence[tuple[Tensor, Tensor] | None] = (None, None, None),
    ) -> None:
        super().__init__()
        if len(weights) != 3 or len(biases) != 3:
            raise ValueError(f"weights, biases: must be three each, got {len(weights)} and {len(biases)}")
        if len(low_rank) != 3:
            raise ValueError(f"low_rank: must be three, for q, k and v, got {len(low_rank)}")
        parts = zip(weights, biases, low_rank, strict=True)
        self.q_proj, self.k_proj, self.v_proj = (
            FusedLinear(weight, bias, low_rank=pair) for weight, bias, pair in parts
        )
        self.eps = eps
        self.register_buffer("norm_weight", own_copy("norm_weight", norm_weight))

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        parts = (self.q_proj, self.k_proj, self.v_proj)
        weights, biases = [part.weight for part in parts], [part.bias for part in parts]
        low_rank = [part._low_rank for part in parts]
        return ops.fused_qkv(x, weights, biases, norm_weight=self.norm_weight, eps=self.eps, low_rank=low_rank)

    def _cuda_kernels(self, dtype: torch.dtype, target: Target) -> list[Spec]:
        parts = (self.q_proj, self.k_proj, self.v_proj)
        normed = self.norm_weight is not None
        specs = LinearPlan(target, dtype, tuple(part._layout for part in parts), normed, settled=False).specs
        return [*specs, AddLowRank.of(dtype, normed)] if any(part._low_rank for part in parts) else specs


class FusedRouter(Router):
    """`ops.fused_router`: a `Router` in one launch, after an optional RMS norm. It has no gradient.

    `options` are those of `Router`. The weight is in the activations' dtype or float32.
    """

    norm_weight: Tensor | None
    _normalizes = True

    def __init__(
        self,
        weight: Tensor,
        top_k: int,
        bias: Tensor | None = None,
        *,
        norm_weight: Tensor | None = None,
        eps: float = 1e-6,
        expert_scales: Tensor | None = None,
        **options: Any,
    ) -> None:
        super().__init__(weight, top_k, bias, **options)
        self.eps = eps
        self.register_buffer("norm_weight", own_copy("norm_weight", norm_weight))
        if expert_scales is not None:
            self.register_buffer("expert_scales", own_copy("expert_scales", expert_scales))

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:  # type: ignore[override]
        """x: [tokens, hidden]. Returns (normalized x, topk_ids, topk_weights), as `Experts` takes them."""
        names = ("norm_weight", "eps", "scoring", "renormalize", "correction_bias", "groups", "kept_groups", "scale")
        options = {name: getattr(self, name) for name in names}
        options["expert_scales"] = self._buffers.get("expert_scales")
        ids, weights, _, normalized = ops.fused_router(x, self.weight, self.top_k, self.bias, **options)
        return normalized, ids, weights

    def _cuda_kernels(self, dtype: torch.dtype, target: Target) -> list[Spec]:
        rule = RuleParams.of(
            self.num_experts, self.top_k, self.scoring, self.renormalize, self.groups, self.kept_groups
        )
        return router_kernels(target, dtype, self.weight, rule, self.norm_weight is not None)
