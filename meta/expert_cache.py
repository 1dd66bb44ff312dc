"""The expert layer with its weights in host memory, and a cache of them on the device."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .checks import ID_DTYPES, check_expert_count, check_expert_map, check_tensor
from .experts import ARGUMENTS, FusedMoe, fused_moe, layer_flops
from .registry import op

_SLOTS = "Tensor(a!) gate_up_slots, Tensor(b!) down_slots, Tensor(c!) holders, Tensor(d!) counts, Tensor(e!) lock"


class Slots(NamedTuple):
    gate_up_slots: Tensor  # uint8 [slots, an expert's bytes]
    down_slots: Tensor
    holders: Tensor  # int32 [slots]: each one's expert, or -1
    counts: Tensor  # int32 [experts]: decaying counts of use
    lock: Tensor  # int32 [1]: 1 while a call owns the others


class Fetch(NamedTuple):
    cache: Slots
    gate_up: Tensor
    down: Tensor
    topk_ids: Tensor
    expert_map: Tensor | None = None

    @staticmethod
    def of(*args: Any) -> "Fetch":
        count = len(Slots._fields)
        return Fetch(Slots(*args[:count]), *args[count:])


class CachedMoe(NamedTuple):
    cache: Slots
    layer: FusedMoe

    @staticmethod
    def of(*args: Any) -> "CachedMoe":
        count = len(Slots._fields)
        return CachedMoe(Slots(*args[:count]), FusedMoe(*args[count:]))

    @property
    def fetch(self) -> Fetch:
        return Fetch(self.cache, self.layer.gate_up, self.layer.down, self.layer.topk_ids, self.layer.expert_map)


@op(
    f"({_SLOTS}, Tensor gate_up, Tensor down, Tensor topk_ids, Tensor? expert_map=None) -> (Tensor, Tensor)",
    record=Fetch.of,
)
def _fetch_experts(call: Fetch) -> tuple[Tensor, Tensor]:
    """Tensors like `gate_up` and `down`, in which only the experts with a route are set."""
    cache = call.cache
    device = call.gate_up.device
    check_tensor("topk_ids", call.topk_ids, ID_DTYPES, ("tokens", "top_k"), device)
    check_expert_map(call.expert_map, device)
    check_tensor("gate_up", call.gate_up, (torch.uint8,), ("experts", "bytes"), device)
    experts = call.gate_up.shape[0]
    check_expert_count("gate_up", experts)
    check_tensor("down", call.down, (torch.uint8,), (experts, "bytes"), device)
    check_tensor("holders", cache.holders, (torch.int32,), ("slots",), device)
    slots = cache.holders.shape[0]
    if slots > experts:
        raise ValueError(f"holders: must have at most a slot for each of the {experts} experts, got {slots}")
    check_tensor("gate_up_slots", cache.gate_up_slots, (torch.uint8,), (slots, call.gate_up.shape[1]), device)
    check_tensor("down_slots", cache.down_slots, (torch.uint8,), (slots, call.down.shape[1]), device)
    check_tensor("counts", cache.counts, (torch.int32,), (experts,), device)
    check_tensor("lock", cache.lock, (torch.int32,), (1,), device)
    for name, tensor in (*zip(Slots._fields, cache, strict=True), ("gate_up", call.gate_up), ("down", call.down)):
        if not tensor.is_contiguous():
            raise ValueError(f"{name}: must be contiguous, got strides {tensor.stride()}")
    return call.gate_up.new_empty(call.gate_up.shape), call.down.new_empty(call.down.shape)


@op(
    f"({_SLOTS}, {ARGUMENTS}) -> (Tensor, Tensor, Tensor)",
    record=CachedMoe.of,
    flops=lambda call: layer_flops(call.layer),
)
def _cached_moe(call: CachedMoe) -> tuple[Tensor, Tensor, Tensor]:
    """`fused_moe`'s result comes last.

    The two copies before it are scratch. As outputs they have one size at every token count, so that the allocator
    gives every call the same memory.
    """
    out = fused_moe(call.layer)
    return *_fetch_experts(call.fetch), out
