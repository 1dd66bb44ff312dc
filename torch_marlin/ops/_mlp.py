"""Dense MLPs, alone and as the shared expert of an expert layer."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._weights.weight import QuantizedWeight
from ._decoder import _weight
from ._moe import LowRank, _cache_of, _fetched, _parts


def fused_gate_up(
    x: Tensor,
    gate: QuantizedWeight | Tensor | None,
    up: QuantizedWeight | Tensor,
    gate_bias: Tensor | None = None,
    up_bias: Tensor | None = None,
    *,
    norm_weight: Tensor | None = None,
    eps: float = 1e-6,
    activation: str = "silu",
    alpha: float | None = None,
    limit: float | None = None,
    weigher: Tensor | None = None,
    settled: bool = False,
    gate_low_rank: LowRank | None = None,
    up_low_rank: LowRank | None = None,
) -> Tensor:
    """The first half of an MLP: two products of x, each as in `fused_linear`, and their activation. Returns [..., N].

    gate, up: [N, K]. On CUDA, N is a multiple of 8. `gate` is None for "relu2".
    activation, alpha, limit: as in `fused_moe`.
    weigher: [1, K] in x's dtype. The sigmoid of its product with a normalized token multiplies that token's result.
    """
    weights = (*((None, None) if gate is None else _weight("gate", gate)), *_weight("up", up))
    factors = (*(gate_low_rank or (None, None)), *(up_low_rank or (None, None)))
    return torch.ops.marlin.fused_gate_up.default(
        x, *weights, gate_bias, up_bias, norm_weight, eps, activation, alpha, limit, weigher, settled, *factors
    )


def shared_moe(
    x: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    gate_up: QuantizedWeight,
    down: QuantizedWeight,
    shared: Sequence[Tensor | None],
    *,
    shared_weigher: Tensor | None = None,
    shared_scale: float = 1.0,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    expert_map: Tensor | None = None,
    activation: str = "silu",
    alpha: float | None = None,
    limit: float | None = None,
    apply_router_weight_on_input: bool = False,
    residual: Tensor | None = None,
) -> Tensor:
    """`fused_moe`, plus an unquantized expert that takes every token, with the same activation. It has no gradient.

    shared: its gate [N, H], up [N, H] and down [H, N], in x's dtype. The gate is None for "relu2". On CUDA, N is a
        multiple of 8. For a quantized shared expert, give the result of `nn.FusedMlp` to `fused_moe` as its residual.
    shared_weigher: as `weigher` of `fused_gate_up`.
    shared_scale: multiplies its result. It must be 1 without a residual.
    """
    if not isinstance(shared, list | tuple) or len(shared) != 3:
        raise ValueError(f"shared: must be a tuple of gate, up and down, got {shared!r:.80}")
    for weight in shared:
        if not (weight is None or isinstance(weight, Tensor)):
            raise TypeError(f"shared: must be unquantized tensors, got a {type(weight).__name__}")
    weights = (*_parts("gate_up", gate_up), *_parts("down", down))
    settings = (gate_up_bias, down_bias, expert_map, activation, alpha, limit)
    arguments = _fetched(_cache_of(gate_up, down), topk_ids, (*weights, *settings))
    rare = (False, None, None, None, apply_router_weight_on_input, residual)
    return torch.ops.marlin.shared_moe.default(
        x, topk_ids, topk_weights, *arguments, *rare, *shared, shared_weigher, shared_scale
    )
