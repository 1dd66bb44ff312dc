"""For one or two tokens, `ops.fused_router` in place of vLLM's gate and its choice of experts.

With more it is no faster, and vLLM's own choice keeps a batch's padding away from the experts.
"""

from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe.router.fused_topk_router import FusedTopKRouter
from vllm.model_executor.layers.fused_moe.router.gate_linear import GateLinear
from vllm.model_executor.layers.linear import ReplicatedLinear, UnquantizedLinearMethod

from ... import ops

_MOST_TOKENS = 2


class _Gate(torch.nn.Module):
    """It gives no logits where `choose` needs none."""

    _gate: Any

    def __init__(self, gate: Any, router: Any) -> None:
        super().__init__()
        vars(self)["_gate"] = gate  # its parameters keep their one name in the model
        self._router = router
        self._their_choice = router._compute_routing

    def forward(self, x: Tensor) -> tuple[Tensor | None, Tensor | None]:
        return (None, None) if len(x) <= _MOST_TOKENS else self._gate(x)

    def choose(self, x: Tensor, logits: Tensor | None, *more: Any, **options: Any) -> tuple[Tensor, Tensor]:
        if logits is not None:
            return self._their_choice(x, logits, *more, **options)
        ids, weights, *_ = ops.fused_router(
            x,
            self._gate.weight,
            self._router.top_k,
            renormalize=self._router.renormalize,
            float32_logits=getattr(self._gate, "out_dtype", None) == torch.float32,
        )
        return weights, ids


def _is_understood(runner: Any, dtype: torch.dtype) -> bool:
    """A plain gate and a softmax, whose logits go nowhere else."""
    gate, router, config = runner.gate, runner.router, runner.moe_config
    if type(gate) not in (ReplicatedLinear, GateLinear) or type(gate.quant_method) is not UnquantizedLinearMethod:
        return False
    if type(router) is not FusedTopKRouter or router.scoring_func != "softmax" or gate.bias is not None:
        return False
    if runner.shared_expert_gate is not None or config.dp_size > 1 or config.pcp_size > 1:
        return False
    is_whole = gate.weight.shape == (router.global_num_experts, config.hidden_dim) and config.hidden_dim % 8 == 0
    return is_whole and gate.weight.dtype == dtype and not config.is_sequence_parallel


def take_over_routing(runner: Any, dtype: torch.dtype) -> None:
    """runner: vLLM's `MoERunner`, after its weights have come. Any other routing stays vLLM's."""
    if not _is_understood(runner, dtype):
        return
    weight = runner.gate.weight
    runner.gate = gate = _Gate(runner.gate, runner.router)
    runner.router._compute_routing = gate.choose
    gate.choose(weight.new_zeros(1, weight.shape[1]), None)  # loads its kernel before any graph is captured
