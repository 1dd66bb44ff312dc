"""Rounding that is right on average. Rounding to nearest sends a small change back to the value that it left."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from .layout import Layout
from .weight import QuantizedWeight, pack, rounded

INT8_GROUP = 32
_INT8_REACH = 126  # which leaves room for the rounding of the scale
_SEED = 0x6D657267  # not a usual one, whose stream may have made a random model's weights


def fixed_generator(device: torch.device) -> torch.Generator:
    """With it, rounding gives the same bits every time, and leaves the global generator alone."""
    return torch.Generator(device).manual_seed(_SEED)


def unbiased_integers(weight: Tensor, layout: Layout) -> QuantizedWeight:
    """In any int8 layout. Its seed is another, since the floats may have been rounded with `fixed_generator`."""
    return rounded(weight, layout, search_clipping=False, dither=torch.Generator(weight.device).manual_seed(_SEED + 1))


def unbiased_floats(values: Tensor, dtype: torch.dtype, generator: torch.Generator) -> Tensor:
    """Each float32 value goes to one of its two neighbours in `dtype`, the more likely the nearer that is."""
    nearest = values.to(dtype)
    if dtype.itemsize >= values.itemsize:
        return nearest
    error = values - nearest
    other = nearest.nextafter(torch.where(error < 0, -torch.inf, torch.inf).to(dtype))
    chance = error.div_(other.float() - nearest)
    return torch.where(_uniform(values, generator) < chance, other, nearest)


def unbiased_int8(values: Tensor, gated: bool, generator: torch.Generator) -> QuantizedWeight:
    """values: float32 [..., N, K].

    Its grid reaches beyond every value. A symmetric one of `unbiased_integers` can end below a group's largest.
    """
    columns = values.shape[-1]
    groups = pad(values, (0, -columns % INT8_GROUP)).unflatten(-1, (-1, INT8_GROUP))
    scales = (groups.abs().amax(-1) / _INT8_REACH).bfloat16()
    steps = torch.where(scales == 0, 1.0, scales.float())
    codes = (groups / steps[..., None] + _uniform(groups, generator)).floor_().add_(128).clamp_(0, 255)
    return pack(codes.to(torch.uint8).flatten(-2)[..., :columns], scales, "int8", INT8_GROUP, gated=gated)


def _uniform(like: Tensor, generator: torch.Generator) -> Tensor:
    return torch.rand(like.shape, generator=generator, dtype=torch.float32, device=like.device)
