"""Fits a model to a budget of GPU memory, with experts in the host's and a cache of them on the GPU."""

import math
from collections.abc import Mapping
from itertools import chain
from typing import Any, TypeVar

import torch
from torch import Tensor

from ._runtime.pinned import pinned_bytes
from ._weights.cache import ExpertCache
from ._weights.weight import QuantizedWeight
from .nn import Experts

Model = TypeVar("Model", bound=torch.nn.Module)
_ALIGNMENT = 512


def gigabytes(nbytes: float) -> str:
    return f"{nbytes / 1e9:.3g} GB"


def require_cuda(device: torch.device | str | int) -> None:
    """device: the CUDA device that was asked for."""
    if not torch.cuda.is_available():
        shown = device if isinstance(device, int) else str(device)
        raise ValueError(f"device: must be one that this torch can use, got {shown!r} and no CUDA device")


def check_budget(gpu_memory: Any, device: torch.device) -> None:
    if isinstance(gpu_memory, bool) or not isinstance(gpu_memory, int | float) or not 0 < gpu_memory < math.inf:
        raise ValueError(f"gpu_memory: must be a positive number of bytes, such as 7e9, got {gpu_memory!r}")
    if device.type != "cuda":
        raise ValueError(f"device: must be a CUDA device for gpu_memory to apply, got {device}")


def layers_for_the_host(gpu_memory: float, rest: int, layers: Mapping[str, int], working: int = 0) -> dict[str, float]:
    """The last layers, each with the bytes of its cache.

    rest: the bytes of all else. working: what loading needs beside that.

    A cache serves more routes than its share of the experts, so all layers are better off with one. But they must then
    lie in host memory whole, so only as many go there as can have half of their experts held.
    """
    everything = sum(layers.values())
    fetched = max(layers.values(), default=0)
    if rest + working > gpu_memory or rest + min(everything, fetched) > gpu_memory:
        raise ValueError(
            f"gpu_memory: must hold the {gigabytes(rest)} outside the experts and {gigabytes(max(working, fetched))} "
            f"to work on one layer, got {gigabytes(gpu_memory)}"
        )
    if rest + everything <= gpu_memory:
        return {}
    excess = rest + everything + fetched - gpu_memory
    in_host: dict[str, int] = {}
    for name in reversed(list(layers)):
        if sum(in_host.values()) < 2 * excess:
            in_host[name] = layers[name]
    share = 1 - excess / sum(in_host.values())
    return {name: share * nbytes for name, nbytes in reversed(in_host.items())}


def _slots_of(layers: Mapping[str, Experts], cache_bytes: Mapping[str, float]) -> dict[str, int]:
    """What one layer cannot use goes to the next."""
    slots = {}
    room = 0.0
    for name, nbytes in cache_bytes.items():
        layer = layers[name]
        expert_bytes = packed_bytes(layer) // max(1, layer.num_experts)
        room += nbytes
        slots[name] = min(layer.num_experts, int(room // max(1, expert_bytes)))
        room -= slots[name] * expert_bytes
    return slots


def pin(sizes: Mapping[str, int], device: torch.device) -> dict[str, Tensor]:
    """A block for each layer."""
    try:
        return {name: pinned_bytes(nbytes + _ALIGNMENT, device) for name, nbytes in sizes.items()}
    except RuntimeError as error:
        raise MemoryError(
            f"gpu_memory: the experts of {len(sizes)} layers, {gigabytes(sum(sizes.values()))}, must go into "
            f"pinned host memory, and that could not be had: {error}"
        ) from None


def weights_of(layer: Experts) -> tuple[QuantizedWeight, QuantizedWeight]:
    return layer.gate_up, layer.down


def packed_bytes(layer: Experts) -> int:
    return layer.gate_up.nbytes + layer.down.nbytes


def _new_cache(layer: Experts, slots: int, device: torch.device) -> ExpertCache:
    expert_bytes = (layer.gate_up.packed.shape[1], layer.down.packed.shape[1])
    return ExpertCache(layer.num_experts, expert_bytes, slots, device)


def move_to_host(layer: Experts, block: Tensor) -> None:
    """Its cache has no slots yet."""
    cache = _new_cache(layer, 0, block.device)
    start = 0
    for weight in weights_of(layer):
        weight._hold_in_host(block[start : start + weight.nbytes], cache)
        start += weight.nbytes + -weight.nbytes % _ALIGNMENT


def resize_cache(layer: Experts, slots: int) -> None:
    cache = _new_cache(layer, slots, layer.gate_up.device)
    for weight in weights_of(layer):
        weight._expert_cache = cache


def offload_experts(model: Model, gpu_memory: float, device: torch.device | str | int = "cuda") -> Model:
    """Puts a model on a GPU, within `gpu_memory` bytes. Experts that do not fit lie in host memory, behind a cache.

    The budget covers the weights, that cache and the copy that a layer works on, but not activations or keys.
    The model may be on the CPU or the GPU, and may have had another budget. Its results keep their bits.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model: must be a torch.nn.Module, got {type(model).__name__}")
    check_budget(gpu_memory, torch.device("cuda", device) if isinstance(device, int) else torch.device(device))
    layers = {name: module for name, module in model.named_modules() if isinstance(module, Experts)}
    if not layers:
        raise ValueError(f"model: must have packed experts in nn.Experts, got a {type(model).__name__} with none")
    sizes = {name: packed_bytes(layer) for name, layer in layers.items()}
    rest = sum(tensor.nbytes for tensor in chain(model.parameters(), model.buffers())) - sum(sizes.values())
    in_host = layers_for_the_host(gpu_memory, rest, sizes)
    require_cuda(device)
    device = torch.empty(0, device=device).device

    def is_there(layer: Experts) -> bool:
        return all(weight._is_in_host and weight.device == device for weight in weights_of(layer))

    blocks = pin({name: sizes[name] for name in in_host if not is_there(layers[name])}, device)
    for layer in filter(is_there, layers.values()):
        resize_cache(layer, 0)  # all that leaves the GPU does so before anything comes
    for name, block in blocks.items():
        move_to_host(layers[name], block)
    for name in layers.keys() - in_host:
        for weight in weights_of(layers[name]):
            weight._leave_host(device)
    model.to(device)
    for name, slots in _slots_of(layers, in_host).items():
        resize_cache(layers[name], slots)
    return model
