"""What the modules have in common."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from .._weights.weight import QuantizedWeight
from ..meta.checks import as_integer


def own_copy(name: str, tensor: Tensor | None) -> Tensor | None:
    """A buffer that `load_state_dict` may overwrite without touching the caller's tensor."""
    if tensor is None:
        return None
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name}: must be a tensor or None, got {type(tensor).__name__}")
    with torch.inference_mode(False):
        return tensor.detach().clone(memory_format=torch.contiguous_format)


class WithCache(torch.nn.Module):
    """A `state_dict` leaves its cache out. So the cache follows the device and dtype of tensors that are assigned."""

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, metadata: Any, *args: Any) -> None:
        pairs = ((old, state_dict.get(prefix + name)) for name, old in self.named_buffers())
        old, new = next((pair for pair in pairs if isinstance(pair[1], Tensor)), (None, None))
        super()._load_from_state_dict(state_dict, prefix, metadata, *args)
        if old is None or new is None or not metadata.get("assign_to_params_buffers"):
            return
        for name, held in self.named_buffers(recurse=False):
            if name in self._non_persistent_buffers_set:
                with torch.inference_mode(False):
                    values = torch.zeros_like(held, device=new.device) if held.is_meta else held
                    setattr(self, name, values.to(new.device, new.dtype if held.dtype == old.dtype else held.dtype))


def needs_autograd(*tensors: Tensor | None) -> bool:
    """What is not a tensor is left for the op to refuse by name."""
    for tensor in tensors:  # `any` over a generator would add up to a microsecond to each eager call
        if getattr(tensor, "requires_grad", False):
            return torch.is_grad_enabled()
    return False


def without_autocast(device: torch.device) -> AbstractContextManager[Any]:
    is_on = device.type in ("cpu", "cuda") and torch.is_autocast_enabled(device.type)
    return torch.autocast(device.type, enabled=False) if is_on else nullcontext()


def check_counts(**counts: int) -> None:
    for name, count in counts.items():
        if as_integer(name, count) < 1:
            raise ValueError(f"{name}: must be at least 1, got {count}")


def check_quantized(name: str, weight: QuantizedWeight, dims: tuple[str, ...]) -> None:
    if not isinstance(weight, QuantizedWeight):
        raise TypeError(f"{name}: must be a QuantizedWeight (from_float takes floats), got {type(weight).__name__}")
    if len(weight.shape) != len(dims):
        raise ValueError(f"{name}: shape must be [{', '.join(dims)}], got {list(weight.shape)}")
