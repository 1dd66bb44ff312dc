"""The cache of experts on the CPU, which states the policy of csrc/host/claim_slots.cu plainly.

Each call shrinks every count by a twenty-fourth, which halves it in 16 calls, and adds the share of its tokens that use
the expert. So a long prompt weighs no more than one step of decoding. A missing expert takes the slot of a held one
whose count is lower, unless this call uses that one too.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..meta.expert_cache import CachedMoe, Fetch, Slots
from ..meta.registry import on_cpu
from .experts import fused_moe
from .routing import local_experts

_ONE = 1 << 16
_DECAY = 43  # of 1024


def _admit(cache: Slots, uses: Tensor, tokens: int) -> list[tuple[int, int]]:
    """Updates the counts and the holders. Returns the slots to fill, each with its expert."""
    cache.counts.add_(uses.clamp(max=tokens) * _ONE // tokens - (cache.counts * _DECAY >> 10))
    counts = cache.counts.tolist()
    holders = cache.holders.tolist()
    used = set(uses.nonzero()[:, 0].tolist())
    missing = sorted(used.difference(holders), key=lambda expert: (-counts[expert], expert))
    victims = sorted((counts[held] if held >= 0 else -1, slot) for slot, held in enumerate(holders) if held not in used)
    admitted = [
        (slot, expert) for expert, (worth, slot) in zip(missing, victims, strict=False) if worth < counts[expert]
    ]
    for slot, expert in admitted:
        cache.holders[slot] = expert
    return admitted


@on_cpu
def _fetch_experts(outs: Sequence[Tensor], call: Fetch) -> None:
    cache = call.cache
    experts = local_experts(call.topk_ids, len(call.gate_up), call.expert_map)
    uses = torch.bincount(experts + 1, minlength=len(call.gate_up) + 1)[1:]
    has_lock = bool(experts.numel()) and not cache.lock.item()
    admitted = _admit(cache, uses, len(call.topk_ids)) if has_lock else []
    for out, packed, slots in zip(outs, (call.gate_up, call.down), cache[:2], strict=True):
        out.copy_(packed)
        for slot, expert in admitted:
            slots[slot] = packed[expert]
        if has_lock:
            is_held = cache.holders >= 0
            out[cache.holders[is_held]] = slots[is_held]


@on_cpu
def _cached_moe(outs: Sequence[Tensor], call: CachedMoe) -> None:
    gate_up, down, out = outs
    _fetch_experts((gate_up, down), call.fetch)
    fused_moe(out, call.layer._replace(gate_up=gate_up, down=down))
