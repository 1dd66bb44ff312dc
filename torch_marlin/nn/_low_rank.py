"""`LowRankExperts`."""

from typing import Any

import torch
from torch import Tensor

from .. import ops
from .._cuda.low_rank_moe import LowRankPlan
from .._runtime.spec import Spec
from .._runtime.target import Target
from ..ops._moe import LowRank
from ._experts import Experts
from ._shared import own_copy


def run_low_rank(
    experts: Experts,
    gate_up: LowRank | None,
    down: LowRank | None,
    x: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    residual: Tensor | None,
) -> Tensor:
    options: dict[str, Any] = experts._options() | experts._buffers
    del options["activation_format"]
    weights = (experts.gate_up, experts.down)
    return ops.low_rank_moe(x, topk_ids, topk_weights, *weights, gate_up, down, residual=residual, **options)


def low_rank_kernels(experts: Experts, dtype: torch.dtype, target: Target) -> list[Spec]:
    layouts = (experts.gate_up.layout, experts.down.layout)
    return LowRankPlan(target, dtype, *layouts, experts.activation, experts.apply_router_weight_on_input).specs


def is_whole_and_16_bit(experts: torch.nn.Module) -> bool:
    """A rank's share of a layer would need the sum over the ranks, and a subclass its own code."""
    return type(experts) is Experts and experts._sum_over is None and experts.activation_format is None


class LowRankExperts(torch.nn.Module):
    """`ops.low_rank_moe`: experts with a frozen LoRA adapter, for inference. The factors are as the op takes them."""

    def __init__(self, experts: Experts, gate_up: LowRank | None = None, down: LowRank | None = None) -> None:
        super().__init__()
        if not is_whole_and_16_bit(experts):
            raise ValueError(f"experts: must be a whole Experts layer with 16-bit activations, got {experts!r:.200}")
        self.experts = experts
        for name, pair in (("gate_up", gate_up), ("down", down)):
            for letter, factor in zip("ab", pair or (None, None), strict=True):
                self.register_buffer(f"{name}_{letter}", own_copy(name, factor))

    def forward(self, x: Tensor, topk_ids: Tensor, topk_weights: Tensor, *, residual: Tensor | None = None) -> Tensor:
        """As `Experts`."""
        gate_up: Any = (self.gate_up_a, self.gate_up_b)
        down: Any = (self.down_a, self.down_b)
        return run_low_rank(self.experts, gate_up, down, x, topk_ids, topk_weights, residual)

    def _cuda_kernels(self, dtype: torch.dtype, target: Target) -> list[Spec]:
        return low_rank_kernels(self.experts, dtype, target)
