"""The quantized products."""

import torch
from torch import Tensor

from .. import _activations
from .._weights.layout import Layout
from .checks import (
    FLOAT_DTYPES,
    ID_DTYPES,
    activation_dtypes,
    check_expert_count,
    check_expert_map,
    check_gating,
    check_tensor,
    check_weight,
)
from .routing import check_block_size

SCHEMAS = (
    "fused_moe(Tensor x, Tensor topk_ids, Tensor topk_weights, Tensor gate_up, str gate_up_layout, Tensor down, "
    "str down_layout, Tensor? gate_up_bias=None, Tensor? down_bias=None, Tensor? expert_map=None, "
    "str activation='silu', float? alpha=None, float? limit=None, bool batch_invariant=False) -> Tensor",
    "moe_wna16_marlin_gemm(Tensor x, Tensor weight, str layout, Tensor sorted_token_ids, Tensor expert_ids, "
    "Tensor num_tokens_post_padded, int block_size, int top_k=1, Tensor? bias=None, Tensor? topk_weights=None) -> Tensor",
    "marlin_gemm(Tensor x, Tensor weight, str layout, Tensor? bias=None, bool batch_invariant=False) -> Tensor",
)


def check_experts(
    gate_up: Tensor,
    gate_up_layout: str,
    down: Tensor,
    down_layout: str,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    expert_map: Tensor | None,
    activation: str,
    device: torch.device,
) -> Layout:
    """Checks that a layer's weights fit together. Returns the layout of `gate_up`."""
    first = check_weight("gate_up", gate_up, gate_up_layout, "experts", device)
    experts = gate_up.shape[0]
    second = check_weight("down", down, down_layout, experts, device)
    gated = activation in _activations.GATED
    check_expert_count("gate_up", experts)
    check_gating("gate_up", first, gated)
    check_gating("down", second, False)
    if (second.rows, second.columns * (1 + gated)) != (first.columns, first.rows):
        raise ValueError(
            f"down: matrices must be [{first.columns}, {first.rows // (1 + gated)}] to follow gate_up's "
            f"[{first.rows}, {first.columns}] and {activation!r}, got [{second.rows}, {second.columns}]"
        )
    if gate_up_bias is not None:
        check_tensor("gate_up_bias", gate_up_bias, FLOAT_DTYPES, (experts, first.rows), device)
    if down_bias is not None:
        check_tensor("down_bias", down_bias, FLOAT_DTYPES, (experts, second.rows), device)
    check_expert_map(expert_map, device)
    return first


def fused_moe(
    x: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    gate_up: Tensor,
    gate_up_layout: str,
    down: Tensor,
    down_layout: str,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    expert_map: Tensor | None = None,
    activation: str = "silu",
    alpha: float | None = None,
    limit: float | None = None,
    batch_invariant: bool = False,
) -> Tensor:
    device = x.device
    _activations.resolve(activation, alpha, limit)
    first = check_experts(
        gate_up, gate_up_layout, down, down_layout, gate_up_bias, down_bias, expert_map, activation, device
    )
    check_tensor("x", x, activation_dtypes(device), ("tokens", first.columns), device)
    check_tensor("topk_ids", topk_ids, ID_DTYPES, (x.shape[0], "top_k"), device)
    check_tensor("topk_weights", topk_weights, FLOAT_DTYPES, topk_ids.shape, device)
    return x.new_empty(x.shape)


def moe_wna16_marlin_gemm(
    x: Tensor,
    weight: Tensor,
    layout: str,
    sorted_token_ids: Tensor,
    expert_ids: Tensor,
    num_tokens_post_padded: Tensor,
    block_size: int,
    top_k: int = 1,
    bias: Tensor | None = None,
    topk_weights: Tensor | None = None,
) -> Tensor:
    device = x.device
    shape = check_weight("weight", weight, layout, "experts", device)
    check_gating("weight", shape, False)
    check_block_size(block_size)
    if top_k < 1:
        raise ValueError(f"top_k: must be at least 1, got {top_k}")
    check_tensor("x", x, activation_dtypes(device), ("rows", shape.columns), device)
    check_tensor("sorted_token_ids", sorted_token_ids, (torch.int32,), ("entries",), device)
    check_tensor("expert_ids", expert_ids, (torch.int32,), ("blocks",), device)
    check_tensor("num_tokens_post_padded", num_tokens_post_padded, (torch.int32,), (1,), device)
    routes = x.shape[0] * top_k
    if bias is not None:
        check_tensor("bias", bias, FLOAT_DTYPES, (weight.shape[0], shape.rows), device)
    if topk_weights is not None:
        check_tensor("topk_weights", topk_weights, FLOAT_DTYPES, ("any",) * topk_weights.dim(), device)
        if topk_weights.numel() != routes:
            raise ValueError(f"topk_weights: must hold {routes} routes' weights, got {list(topk_weights.shape)}")
    return x.new_empty(routes, shape.rows)


def marlin_gemm(x: Tensor, weight: Tensor, layout: str, bias: Tensor | None = None, batch_invariant: bool = False) -> Tensor:
    device = x.device
    shape = check_weight("weight", weight, layout, 1, device)
    check_gating("weight", shape, False)
    check_tensor("x", x, activation_dtypes(device), (*x.shape[:-1], shape.columns), device)
    if bias is not None:
        check_tensor("bias", bias, FLOAT_DTYPES, (shape.rows,), device)
    return x.new_empty(*x.shape[:-1], shape.rows)
