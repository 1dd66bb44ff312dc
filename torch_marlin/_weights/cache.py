"""The device's memory for some of a layer's experts, whose weights lie in host memory."""

from typing import Any

import torch
from torch import Tensor


class ExpertCache:
    """Both weights of a layer hold it. No result depends on its contents, so it is no buffer and is never saved."""

    def __init__(self, experts: int, expert_bytes: tuple[int, int], slots: int, device: torch.device) -> None:
        self._settings = (experts, expert_bytes, slots, device)
        self._stamp: list[tuple[int, int]] = []
        self.slots = slots
        with torch.inference_mode(False):
            self.holders = torch.full((slots,), -1, dtype=torch.int32, device=device)
            self.tensors = (  # as `Slots` of meta/expert_cache.py
                *(torch.empty(slots, nbytes, dtype=torch.uint8, device=device) for nbytes in expert_bytes),
                self.holders,
                torch.zeros(experts, dtype=torch.int32, device=device),
                torch.zeros(1, dtype=torch.int32, device=device),
            )
        for tensor in self.tensors:
            torch._dynamo.mark_static_address(tensor, guard=False)  # or `reduce-overhead` would capture no graph

    def clear(self) -> None:
        self.holders.fill_(-1)

    def follow(self, gate_up: Tensor, down: Tensor) -> None:
        """Empties it if the packed tensors were written or replaced since the last time."""
        stamp = [(each.data_ptr(), 0 if each.is_inference() else each._version) for each in (gate_up, down)]
        if stamp == self._stamp:
            return
        if self._stamp:
            self.clear()
        if not (self._stamp and gate_up.is_cuda and torch.cuda.is_current_stream_capturing()):  # it has not run then
            self._stamp = stamp

    def __deepcopy__(self, memo: dict[int, Any]) -> "ExpertCache":
        return ExpertCache(*self._settings)
