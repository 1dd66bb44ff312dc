"""Routing on the CPU."""

import torch
from torch import Tensor

from ..meta.registry import on_cpu


def local_experts(topk_ids: Tensor, experts: int, expert_map: Tensor | None) -> Tensor:
    """The local expert of each route, flat, or -1 where it is skipped."""
    ids = topk_ids.flatten().long()
    if expert_map is not None:
        known = (ids >= 0) & (ids < len(expert_map))
        ids = torch.full_like(ids, -1).masked_scatter(known, expert_map[ids[known]].long())
    return torch.where(ids < experts, ids.clamp(min=-1), -1)


def _best_first(scores: Tensor) -> Tensor:
    return scores.argsort(dim=-1, descending=True, stable=True)


@on_cpu
def topk_route(
    out: tuple[Tensor, Tensor],
    logits: Tensor,
    top_k: int,
    scoring: str = "softmax",
    renormalize: bool = True,
    correction_bias: Tensor | None = None,
    groups: int = 1,
    kept_groups: int | None = None,
    scale: float = 1.0,
) -> None:
    logits = logits.float()
    # In float32, torch's sigmoid of a value depends on its place in the tensor, which would break ties.
    scores = logits.softmax(-1) if scoring == "softmax" else logits.double().sigmoid().float()
    keys = logits if scoring == "softmax" else scores if correction_bias is None else scores + correction_bias.float()
    order = _best_first(keys)
    if kept_groups is not None and kept_groups < groups:
        size = logits.shape[1] // groups
        ratings = keys.unflatten(1, (groups, size)).topk(min(2, size)).values.sum(-1)
        dropped = _best_first(ratings).argsort() >= kept_groups
        order = order.gather(1, dropped.gather(1, order // size).argsort(stable=True))
    order = order[:, :top_k]
    weights = scores.gather(1, order)
    if renormalize:
        weights /= weights.sum(-1, keepdim=True).add_(1e-20)
    out[0].copy_(order)
    torch.mul(weights, scale, out=out[1])


@on_cpu
def moe_align_block_size(
    out: tuple[Tensor, Tensor, Tensor],
    topk_ids: Tensor,
    block_size: int,
    experts: int,
    expert_map: Tensor | None = None,
) -> None:
    sorted_token_ids, expert_ids, num_tokens_post_padded = out
    owners, routes = local_experts(topk_ids, experts, expert_map).sort(stable=True)
    owners, routes = owners[owners >= 0], routes[owners >= 0]
    counts = owners.bincount(minlength=experts)
    padding = -counts % block_size
    positions = torch.arange(len(routes)) + (padding.cumsum(0) - padding)[owners]
    sorted_token_ids.fill_(topk_ids.numel())[positions] = routes.int()
    expert_ids.fill_(-1)[positions // block_size] = owners.int()
    num_tokens_post_padded.fill_((counts + padding).sum())
