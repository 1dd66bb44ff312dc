"""A packed layer and its adapter's update as one layer of wider weights.

A fine-tune moves a weight by far less than a step of its format, so the format cannot hold the sum.
"""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .._hf.float_layers import FloatLayers, exact_values, pass_on_hook
from .._offload import gigabytes
from .._weights.tiling import chunks
from .._weights.unbiased import INT8_GROUP, fixed_generator, unbiased_floats, unbiased_int8
from .._weights.weight import QuantizedWeight
from ..nn import Experts, Linear

Updates = Mapping[QuantizedWeight, Callable[[slice], Tensor]]  # each gives float32 [some matrices, N, K]


def _generator(layer: Experts | Linear) -> torch.Generator:
    return fixed_generator(weights_of(layer)[0].device)


def weights_of(layer: Experts | Linear) -> list[QuantizedWeight]:
    return [layer.weight] if isinstance(layer, Linear) else [layer.gate_up, layer.down]


@dataclass(frozen=True)
class IntoFloats:
    """The float model's own module takes the layer's place."""

    floats: FloatLayers
    name: str
    dtype: torch.dtype

    def __str__(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    def nbytes(self, weight: QuantizedWeight) -> int:
        return weight.shape.numel() * self.dtype.itemsize

    def merged(self, layer: Experts | Linear, updates: Updates) -> torch.nn.Module:
        generator = _generator(layer)

        def expand(weight: QuantizedWeight, some: slice) -> Tensor:
            values = exact_values(weight, some)
            if weight not in updates:
                return values
            return unbiased_floats(values.add_(updates[weight](some)), self.dtype, generator)

        return self.floats.build(self.name, layer, self.dtype, expand).requires_grad_(False)

    def fit_block(self) -> Callable[[], None] | None:
        return self.floats.fit_block(self.name)


class IntoInt8:
    """For a layer that has no float module, as in a model that is built from ours."""

    def __str__(self) -> str:
        return "int8"

    def nbytes(self, weight: QuantizedWeight) -> int:
        return weight.shape.numel() * (INT8_GROUP + 2) // INT8_GROUP

    def merged(self, layer: Experts | Linear, updates: Updates) -> torch.nn.Module:
        generator = _generator(layer)
        merged: Any = copy.copy(layer)
        merged._modules = dict(layer._modules)
        for bound in ("forward", "_old_forward"):  # a hook's, which would call the old layer
            vars(merged).pop(bound, None)
        pass_on_hook(layer, merged)
        merged.activation_format = None  # FP8 activations need weights of another format
        for key, weight in layer.named_children():
            if not isinstance(weight, QuantizedWeight) or weight not in updates:
                continue
            parts = [
                unbiased_int8(exact_values(weight, some).add_(updates[weight](some)), weight.gated, generator)
                for some in chunks(len(weight.packed), weight.shape[-2:].numel(), weight.device)
            ]
            packed = torch.cat([part.packed for part in parts])
            setattr(merged, key, QuantizedWeight(packed, parts[0].layout, weight.shape))
        return merged

    def fit_block(self) -> None:
        """The layer is called as before."""


Widening = IntoFloats | IntoInt8


def widening_of(floats: FloatLayers, model: Any, name: str, layer: Experts | Linear) -> Widening:
    if (owner := floats.owner(name)) is None or floats.obstacle(name, layer):
        return IntoInt8()
    return IntoFloats(floats, name, model.get_submodule(owner).dtype)


def memory_note(layers: list[tuple[Experts | Linear, Widening]]) -> str:
    weights = [(weight, widening) for layer, widening in layers for weight in weights_of(layer)]
    before = sum(weight.nbytes for weight, _ in weights)
    after = sum(widening.nbytes(weight) for weight, widening in weights)
    formats = " and ".join(sorted({weight.format for weight, _ in weights}))
    wider = " and ".join(sorted({str(widening) for _, widening in weights}))
    return (
        f"Rounding to {formats} would erase the fine-tune, so merging keeps it in {wider}: the adapted layers take "
        f"{gigabytes(after)} in place of {gigabytes(before)}. To stay at 4 bits, keep the adapter unmerged, "
        "or merge it into the original float model and quantize that."
    )
