"""Loading within a budget of GPU memory."""

from typing import Any

import torch

from .._offload import layers_for_the_host, move_to_host, offload_experts, packed_bytes, pin, weights_of
from .experts import is_experts
from .plan import Plan

_PACKING_BYTES = 512 << 20  # the temporaries of one piece of a weight, and what the allocator loses


class Budget:
    """Each layer is packed on the GPU and leaves it at once. Those that fit return when no more room is needed."""

    def __init__(self, plan: Plan, gpu_memory: float, device: torch.device) -> None:
        self._model, self._gpu_memory, self._device = plan.model, gpu_memory, device
        packed = {name: packing.nbytes for name, packing in plan.packings.items()}
        self.layers = {name: size for name, size in packed.items() if is_experts(plan.model.get_submodule(name))}
        floats = {name: plan.wanted[name].nbytes for name in plan.floats}
        read = dict.fromkeys(packed, 0)  # as floats, to be quantized
        for name in floats:
            if (owner := name.rpartition(".")[0]) in read:
                read[owner] += floats[name]
        rest = sum(floats.values()) - sum(read.values()) + sum(packed.values()) - sum(self.layers.values())
        # Stacking a layer's floats holds them twice.
        working = _PACKING_BYTES + max((packed[name] + 2 * read[name] for name in packed), default=0)
        in_host = layers_for_the_host(gpu_memory, rest, self.layers, working)
        self._blocks = pin({name: self.layers[name] for name in in_host}, device)

    def take(self, name: str, layer: Any) -> None:
        if name not in self.layers or not layer.gate_up.packed.is_cuda or layer.gate_up._is_in_host:
            return
        if (block := self._blocks.pop(name, None)) is None:
            for weight in weights_of(layer):
                weight.cpu()
            return
        if packed_bytes(layer) > self.layers[name]:
            (block,) = pin({name: packed_bytes(layer)}, self._device).values()
        move_to_host(layer, block)

    def finish(self) -> None:
        torch.cuda.empty_cache()
        if self.layers:
            offload_experts(self._model, self._gpu_memory, self._device)  # by the true sizes, where ours were estimates
