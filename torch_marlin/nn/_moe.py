"""`Router` and `MoE`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from .. import ops
from .._cuda.routing.topk_route import TopkRoute
from .._runtime.spec import Spec
from .._runtime.target import Target
from ..meta.checks import FLOAT_DTYPES, check_tensor, require_tensors
from ..meta.routing import check_rule
from ._experts import Experts
from ._shared import own_copy, without_autocast


class Router(torch.nn.Module):
    """A linear layer and `ops.topk_route`, whose options it takes: x -> (topk_ids, topk_weights).

    weight: floats [experts, hidden]; bias: [experts]. Both become frozen parameters. The logits are
    computed in the weight's dtype, so a float32 weight gives float32 routing in a 16-bit model,
    and under autocast.
    """

    weight: Tensor
    bias: Tensor | None
    correction_bias: Tensor | None

    def __init__(
        self,
        weight: Tensor,
        top_k: int,
        bias: Tensor | None = None,
        *,
        scoring: str = "softmax",
        renormalize: bool = True,
        correction_bias: Tensor | None = None,
        groups: int = 1,
        kept_groups: int | None = None,
        scale: float = 1.0,
    ) -> None:
        super().__init__()
        require_tensors(weight=weight)
        for name, tensor in (("weight", weight), ("bias", bias)):
            copy = own_copy(name, tensor)
            self.register_parameter(name, None if copy is None else torch.nn.Parameter(copy, requires_grad=False))
        self.register_buffer("correction_bias", own_copy("correction_bias", correction_bias))
        check_tensor("weight", weight, FLOAT_DTYPES, ("experts", "hidden"), weight.device)
        self.num_experts, self.hidden_size = weight.shape
        check_rule(self.num_experts, top_k, scoring, correction_bias is not None, groups, kept_groups, scale)
        if bias is not None:
            check_tensor("bias", bias, (weight.dtype,), (self.num_experts,), weight.device)
        if correction_bias is not None:
            check_tensor("correction_bias", correction_bias, FLOAT_DTYPES, (self.num_experts,), weight.device)
        self.top_k = top_k
        self.scoring, self.renormalize, self.scale = scoring, renormalize, scale
        self.groups, self.kept_groups = groups, kept_groups

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        # Near-ties turn on the correction bias's low bits, so it follows the device but not the dtype.
        exact = self.correction_bias
        super()._apply(fn, recurse)
        if exact is not None and self.correction_bias is not None and self.correction_bias.dtype != exact.dtype:
            self.correction_bias = exact.to(self.correction_bias.device)
        return self

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """x: [tokens, hidden]. Returns int32 ids and float32 weights, both [tokens, top_k]."""
        check_tensor("x", x, FLOAT_DTYPES, ("tokens", self.hidden_size), self.weight.device)
        with without_autocast(x.device):
            logits = linear(x.to(self.weight.dtype), self.weight, self.bias)
        return ops.topk_route(
            logits,
            self.top_k,
            scoring=self.scoring,
            renormalize=self.renormalize,
            correction_bias=self.correction_bias,
            groups=self.groups,
            kept_groups=self.kept_groups,
            scale=self.scale,
        )

    def _cuda_kernels(self, dtype: torch.dtype, target: Target) -> list[Spec]:
        return [TopkRoute()]

    def extra_repr(self) -> str:
        groups = f", groups={self.groups}, kept_groups={self.kept_groups}" if self.groups > 1 else ""
        return (
            f"experts={self.num_experts}, hidden={self.hidden_size}, top_k={self.top_k}, scoring={self.scoring}, "
            f"renormalize={self.renormalize}, scale={self.scale}{groups}"
        )


class MoE(torch.nn.Module):
    """A router, its experts and an optional shared expert: [..., hidden] -> [..., hidden].

    shared_expert: any module from [tokens, hidden] to [tokens, hidden]; its output is added.
    """

    def __init__(self, router: Router, experts: Experts, shared_expert: torch.nn.Module | None = None) -> None:
        super().__init__()
        if getattr(router, "_normalizes", False):
            raise TypeError("router: must return ids and weights; give a FusedRouter's results to Experts yourself")
        if isinstance(router, Router):
            wanted = [
                experts.num_experts if experts.expert_map is None else len(experts.expert_map),
                experts.hidden_size,
            ]
            if list(router.weight.shape) != wanted:
                raise ValueError(
                    f"router: its weight must be {wanted} for these experts, got {list(router.weight.shape)}"
                )
        self.router = router
        self.experts = experts
        self.shared_expert = shared_expert

    def forward(self, x: Tensor) -> Tensor:
        require_tensors(x=x)
        tokens = x.reshape(-1, x.shape[-1])
        y = self.experts(tokens, *self.router(tokens))
        if self.shared_expert is not None:
            y = y + self.shared_expert(tokens)
        return y.view(x.shape)
