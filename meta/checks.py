"""Argument checks that several ops share."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._weights.layout import Layout, parse_layout

HALF_DTYPES = (torch.bfloat16, torch.float16)
FLOAT_DTYPES = (*HALF_DTYPES, torch.float32)
ID_DTYPES = (torch.int32, torch.int64)
MAX_EXPERTS = 4096  # the sorting kernels count in shared memory


def check_tensor(
    name: str, tensor: Tensor, dtypes: Sequence[torch.dtype], shape: Sequence[int | str], device: torch.device
) -> None:
    """A name in `shape` stands for any size."""
    require_tensors(**{name: tensor})
    if tensor.device != device:
        raise ValueError(f"{name}: must be on {device} like the other tensors, got {tensor.device}")
    if tensor.dtype not in dtypes:
        raise ValueError(f"{name}: dtype must be {' or '.join(map(str, dtypes))} on {device}, got {tensor.dtype}")
    sizes = tensor.shape
    if len(sizes) == len(shape):
        for size, wanted in zip(sizes, shape, strict=True):
            if not isinstance(wanted, str) and size != wanted:
                break
        else:
            return
    raise ValueError(f"{name}: shape must be [{', '.join(map(str, shape))}], got {list(sizes)}")


def require_tensors(**tensors: Tensor) -> None:
    """For a function that looks at them before any op does."""
    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name}: must be a tensor, got {tensor if tensor is None else type(tensor).__name__}")


def as_integer(name: str, value: Any) -> int:
    """A plain one, also of NumPy's and of a tensor. A truth value is a mistake."""
    plain = value.tolist() if not isinstance(value, int) and hasattr(value, "tolist") else value
    if type(plain) is not int:
        raise TypeError(f"{name}: must be an integer, got {value!r}")
    return plain


def check_finite(name: str, value: float) -> None:
    if not (hasattr(value, "__float__") and -math.inf < value < math.inf):
        raise ValueError(f"{name}: must be finite, got {value!r}")


def activation_dtypes(device: torch.device) -> tuple[torch.dtype, ...]:
    return HALF_DTYPES if device.type == "cuda" else FLOAT_DTYPES


def check_weight(name: str, packed: Tensor, layout_text: str, experts: int | str, device: torch.device) -> Layout:
    layout = parse_layout(layout_text)
    check_tensor(name, packed, (torch.uint8,), (experts, layout.expert_bytes), device)
    if not packed.is_contiguous():
        raise ValueError(f"{name}: must be contiguous, got strides {packed.stride()}")
    if packed.storage_offset() % 16:
        raise ValueError(f"{name}: must start at a multiple of 16 bytes, got an offset of {packed.storage_offset()}")
    return layout


def check_gating(name: str, layout: Layout, gated: bool) -> None:
    if layout.gated != gated:
        raise ValueError(
            f"{name}: must be packed with gated={gated} here, got gated={layout.gated}; "
            f"convert it once with .with_gating({gated})"
        )


def check_expert_count(name: str, experts: int) -> None:
    if not 0 <= experts <= MAX_EXPERTS:
        raise ValueError(f"{name}: the number of experts must lie in 0..{MAX_EXPERTS}, got {experts}")


def check_expert_map(expert_map: Tensor | None, device: torch.device) -> None:
    if expert_map is not None:
        check_tensor("expert_map", expert_map, ID_DTYPES, ("global experts",), device)
