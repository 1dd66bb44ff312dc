"""Stands around a model's `load_weights`. The engines pass over a quantized model's missing tensor in silence."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain

import torch
from torch import Tensor

from .checkpoint import NAME
from .linear import PackedLinear
from .receiving import SUFFIXES, Projection, holds_codes, holds_floats, is_unfilled, mark_unfilled, note_projection

Named = Iterable[tuple[str, Tensor]]
_OF_THE_CACHE = [f"{word}_{kind}" for word in "qkv" for kind in ("scale", "zero_point")]
_BESIDE_CODES = (*SUFFIXES, *_OF_THE_CACHE, "weight", "bias")
_FROM_THE_TARGET = ("embed", "head")  # in the names of what a draft model gets after loading


def inspected(weights: Named) -> Iterator[tuple[str, Tensor]]:
    """Notes each tensor's projection, and raises for one beside codes that no receiver would get."""
    quantized = set()
    unknown = {}
    notes: dict[str, Projection] = {}
    for name, tensor in weights:
        projection, _, suffix = name.rpartition(".")
        if holds_codes(suffix, tensor):
            quantized.add(projection)
        elif suffix not in _BESIDE_CODES:
            unknown[projection] = name
        if projection in quantized and projection in unknown:
            raise ValueError(f"{unknown[projection]}: must be absent, since {NAME} does not apply it")
        note = notes.setdefault(projection, Projection(projection))
        if suffix == "bias":
            note.has_bias = bool(tensor.any())
        note_projection(tensor, note)
        yield name, tensor


def _required_numbers(model: torch.nn.Module) -> dict[str, Tensor]:
    """Gemma-4's factors, whose default of 1 is no checkpoint's value."""
    tensors = chain(model.named_parameters(), model.named_buffers())
    return {name: tensor for name, tensor in tensors if name.endswith(".layer_scalar")}


@contextmanager
def filling_floats(model: torch.nn.Module, is_draft: bool) -> Iterator[set[str]]:
    """Raises unless the block fills the parameters that are not ours. Yields their names."""
    ours = {
        f"{name}.weight"
        for name, module in model.named_modules()
        if isinstance(getattr(module, "quant_method", None), PackedLinear)
    }
    floats: dict[str, Tensor] = {
        name: parameter
        for name, parameter in model.named_parameters()
        if holds_floats(parameter) and parameter.numel() > 1 and name not in ours  # a single number has a default
    }
    floats |= _required_numbers(model)
    if is_draft:
        floats = {name: each for name, each in floats.items() if not any(word in name for word in _FROM_THE_TARGET)}
    for parameter in floats.values():
        mark_unfilled(parameter)
    yield set(floats)
    for name, parameter in chain(model.named_parameters(), model.named_buffers()):
        if name in floats and is_unfilled(parameter):
            raise ValueError(f"{name}: must be stored, without NaN and under a name that the engine's model takes")
