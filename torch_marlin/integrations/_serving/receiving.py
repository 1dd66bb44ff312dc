"""Stands where an engine's loader expects parameters, and finds out which it never filled."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

# The last parts of all the names that the checkpoints give a quantized matrix's tensors, besides `weight`.
SUFFIXES = (
    *("qweight", "qzeros", "scales", "g_idx"),
    *("weight_packed", "weight_shape", "weight_zero_point", "weight_g_idx"),
    *("weight_scale", "weight_scale_inv", "weight_scale_2", "weight_global_scale"),
    *("input_scale", "input_global_scale", "input_zero_point"),
)


@dataclass(frozen=True)
class Share:
    """One of `ranks` equal runs of a dimension."""

    rank: int = 0
    ranks: int = 1

    def of(self, size: int) -> slice:
        return slice(self.rank * size // self.ranks, (self.rank + 1) * size // self.ranks)

    def index(self, size: int) -> slice | None:
        """As `read_weight` takes it."""
        return self.of(size) if self.ranks > 1 else None


def add_receiver(layer: torch.nn.Module, name: str, take: Callable[..., Any]) -> None:
    """An empty parameter. The engine finds it by its name, and hands the tensors of that name to `take`."""
    receiver: Any = torch.nn.Parameter(torch.empty(0, dtype=torch.uint8), requires_grad=False)
    receiver.weight_loader = partial(take, name)
    layer.register_parameter(name, receiver)


def holds_floats(tensor: Tensor) -> bool:
    """FP8 counts as codes."""
    return tensor.is_floating_point() and tensor.itemsize > 1


def holds_codes(suffix: str, tensor: Tensor) -> bool:
    return suffix in ("qweight", "weight_packed") or (suffix == "weight" and not holds_floats(tensor))


@dataclass
class Projection:
    """What the checkpoint holds under one name. All its tensors carry the same one."""

    name: str  # the engines rename a tensor on its way, and a checkpoint's settings may differ by the stored name
    has_bias: bool = False  # one that is not zero; known only once all tensors have come


def note_projection(tensor: Any, projection: Projection) -> None:
    tensor.stored_projection = projection


def noted_projection(tensor: Tensor) -> Projection | None:
    """None if the engine has cut or copied it."""
    return getattr(tensor, "stored_projection", None)


def mark_unfilled(parameter: Tensor) -> None:
    """Loaders write to parameters in many ways and from several threads, so only the values tell what has come."""
    parameter.data.fill_(torch.nan)


def is_unfilled(parameter: Tensor) -> bool:
    return not parameter.is_meta and bool(parameter.isnan().any())


@contextmanager
def naming(name: str) -> Iterator[None]:
    """Puts a layer's name before the errors of reading it."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None
