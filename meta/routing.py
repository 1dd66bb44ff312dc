"""Choosing experts, and sorting routes by expert."""

import torch
from torch import Tensor

from .checks import (
    FLOAT_DTYPES,
    ID_DTYPES,
    MAX_EXPERTS,
    check_expert_count,
    check_expert_map,
    check_finite,
    check_tensor,
)
from .registry import op

MAX_BLOCK_SIZE = 256


def check_rule(
    experts: int, top_k: int, scoring: str, has_bias: bool, groups: int, kept_groups: int | None, scale: float
) -> None:
    check_finite("scale", scale)
    if not 1 <= experts <= MAX_EXPERTS:
        raise ValueError(f"logits: the number of experts must lie in 1..{MAX_EXPERTS}, got {experts}")
    if scoring not in ("softmax", "sigmoid"):
        raise ValueError(f"scoring: must be 'softmax' or 'sigmoid', got {scoring!r}")
    if scoring == "softmax" and (has_bias or groups != 1):
        raise ValueError("scoring: correction_bias and groups need 'sigmoid', got 'softmax'")
    if groups < 1 or experts % groups:
        raise ValueError(f"groups: must divide the {experts} experts, got {groups}")
    kept = groups if kept_groups is None else kept_groups
    if not 1 <= kept <= groups:
        raise ValueError(f"kept_groups: must lie in 1..{groups}, got {kept}")
    if not 1 <= top_k <= experts // groups * kept:
        raise ValueError(f"top_k: must lie in 1..{experts // groups * kept}, got {top_k}")


@op(
    "(Tensor logits, int top_k, str scoring='softmax', bool renormalize=True, Tensor? correction_bias=None, int "
    "groups=1, int? kept_groups=None, float scale=1.0) -> (Tensor, Tensor)"
)
def topk_route(
    logits: Tensor,
    top_k: int,
    scoring: str = "softmax",
    renormalize: bool = True,
    correction_bias: Tensor | None = None,
    groups: int = 1,
    kept_groups: int | None = None,
    scale: float = 1.0,
) -> tuple[Tensor, Tensor]:
    check_tensor("logits", logits, FLOAT_DTYPES, ("tokens", "experts"), logits.device)
    tokens, experts = logits.shape
    check_rule(experts, top_k, scoring, correction_bias is not None, groups, kept_groups, scale)
    if correction_bias is not None:
        check_tensor("correction_bias", correction_bias, FLOAT_DTYPES, (experts,), logits.device)
    return logits.new_empty(tokens, top_k, dtype=torch.int32), logits.new_empty(tokens, top_k, dtype=torch.float32)


def check_block_size(block_size: int) -> None:
    if not 1 <= block_size <= MAX_BLOCK_SIZE:
        raise ValueError(f"block_size: must lie in 1..{MAX_BLOCK_SIZE}, got {block_size}")


@op("(Tensor topk_ids, int block_size, int experts, Tensor? expert_map=None) -> (Tensor, Tensor, Tensor)")
def moe_align_block_size(
    topk_ids: Tensor, block_size: int, experts: int, expert_map: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    check_tensor("topk_ids", topk_ids, ID_DTYPES, ("tokens", "top_k"), topk_ids.device)
    check_block_size(block_size)
    check_expert_count("experts", experts)
    check_expert_map(expert_map, topk_ids.device)
    blocks = topk_ids.numel() // block_size + experts + 2  # never 0 or 1, on which the compiler would specialize
    return (
        topk_ids.new_empty(blocks * block_size, dtype=torch.int32),
        topk_ids.new_empty(blocks, dtype=torch.int32),
        topk_ids.new_empty(1, dtype=torch.int32),
    )
