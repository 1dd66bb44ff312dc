"""Keeps the experts that do not fit a budget of GPU memory in the host's."""

import math
from collections.abc import Mapping
from itertools import chain
from typing import Any, TypeVar

import torch
from torch import Tensor

from ._runtime.pinned import pinned_bytes
from ._weights.weight import QuantizedWeight
from .nn import Experts

Model = TypeVar("Model", bound=torch.nn.Module)
_ALIGNMENT = 512


def gigabytes(nbytes: float) -> str:
    return f"{nbytes / 1e9:.3g} GB"


def check_budget(gpu_memory: Any, device: torch.device) -> None:
    if isinstance(gpu_memory, bool) or not isinstance(gpu_memory, int | float) or not 0 < gpu_memory < math.inf:
        raise ValueError(f"gpu_memory: must be a positive number of bytes, such as 7e9, got {gpu_memory!r}")
    if device.type != "cuda":
        raise ValueError(f"device: must be a CUDA device for gpu_memory to apply, got {device}")


def layers_for_the_host(gpu_memory: float, rest: int, layers: Mapping[str, int], working: int = 0) -> list[str]:
    """The last ones that do not fit. `rest` is the bytes of all else, and `working` what loading needs beside that."""
    everything, fetched = sum(layers.values()), max(layers.values(), default=0)
    if rest + working > gpu_memory or rest + min(everything, fetched) > gpu_memory:
        raise ValueError(
            f"gpu_memory: must hold the {gigabytes(rest)} outside the experts and {gigabytes(max(working, fetched))} "
            f"to work on one layer, got {gigabytes(gpu_memory)}"
        )
    room = gpu_memory - rest - (0 if rest + everything <= gpu_memory else fetched)
    names = []
    for name, nbytes in layers.items():
        if nbytes <= room:
            room -= nbytes
        else:
            names.append(name)
    return names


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


def move_to_host(layer: Experts, block: Tensor) -> None:
    start = 0
    for weight in weights_of(layer):
        weight._hold_in_host(block[start : start + weight.nbytes])
        start += weight.nbytes + -weight.nbytes % _ALIGNMENT


def offload_experts(model: Model, gpu_memory: float, device: torch.device | str | int = "cuda") -> Model:
    """Puts a model on a GPU, with as many layers' experts as fit `gpu_memory` bytes and the others in host memory.

    The budget covers the weights and the copy that a layer in host memory works on, but not activations or a cache.
    The model may be on the CPU or the GPU, and may have had another budget. Its results keep their bits.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model: must be a torch.nn.Module, got {type(model).__name__}")
    check_budget(gpu_memory, torch.device(device))
    layers = {name: module for name, module in model.named_modules() if isinstance(module, Experts)}
    if not layers:
        raise ValueError(f"model: must have packed experts, got a {type(model).__name__} with none")
    sizes = {name: packed_bytes(layer) for name, layer in layers.items()}
    rest = sum(tensor.nbytes for tensor in chain(model.parameters(), model.buffers())) - sum(sizes.values())
    in_host = layers_for_the_host(gpu_memory, rest, sizes)
    device = torch.empty(0, device=device).device

    def is_there(layer: Experts) -> bool:
        return all(weight._is_in_host and weight.device == device for weight in weights_of(layer))

    for name, block in pin({name: sizes[name] for name in in_host if not is_there(layers[name])}, device).items():
        move_to_host(layers[name], block)
    for name in layers.keys() - in_host:
        for weight in weights_of(layers[name]):
            weight._leave_host(device)
    return model.to(device)
