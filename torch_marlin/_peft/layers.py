"""PEFT's LoRA layers, where they wrap packed ones."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from peft.tuners import lora
from peft.tuners.tuners_utils import check_adapters_to_merge
from torch import Tensor

from .._runtime.spec import Spec
from .._runtime.target import Target
from .._weights.tiling import chunks
from .._weights.weight import QuantizedWeight, quantize
from ..nn import Experts
from .experts import Factors, adapted_experts, joined


def weight_names(layer: Experts) -> dict[str, str]:
    """From transformers' names of the parameters to ours."""
    return {"gate_up_proj" if layer.gate_up.gated else "up_proj": "gate_up", "down_proj": "down"}


def stand_in(weight: QuantizedWeight) -> torch.nn.Parameter:
    """It has the weight's shape and device, and one element of memory."""
    return torch.nn.Parameter(torch.zeros((), device=weight.device).expand(weight.shape), requires_grad=False)


def _rounded_again(weight: QuantizedWeight, update: Callable[[slice], Tensor]) -> QuantizedWeight:
    """`update` gives that of some experts, so that only a few are ever in floats."""
    layout, parts = weight._layout, []
    for some in chunks(len(weight.packed), layout.rows * layout.columns, weight.device):
        floats = weight._plain(some).dequantize() + update(some)
        parts.append(quantize(floats, weight.format, weight.group_size, not layout.has_zeros, gated=weight.gated))
    return QuantizedWeight(torch.cat([part.packed for part in parts]), parts[0].layout, weight.shape)


class _Merging:
    """The weight from before a merge is kept, so that unmerging is exact."""

    _rows_alternate = False  # the adapter's gate and up rows, as in the float model

    def _factors(self: Any, name: str) -> Factors:
        return Factors(self.lora_A[name].weight, self.lora_B[name].weight, self.scaling[name])

    def merge(self: Any, safe_merge: bool = False, adapter_names: list[str] | None = None) -> None:
        names = [name for name in check_adapters_to_merge(self, adapter_names) if name in self.lora_A]
        if not names:
            return
        if any(self.lora_bias[name] for name in names):
            raise ValueError("lora_bias: an adapter with a bias cannot be merged into a packed layer")
        base, key = self.get_base_layer(), self._weight_name
        weight = getattr(base, key)
        warnings.warn(
            f"Merging rounds the {weight.format} weights again, which adds about as much error as quantizing them "
            "did. An adapter that is not merged adds none.",
            stacklevel=2,
        )
        with torch.no_grad():
            factors = joined([self._factors(name) for name in names], experts := len(weight.packed))
            merged = _rounded_again(weight, lambda some: factors.update(some, experts, self._rows_alternate))
        vars(self).setdefault("_unmerged", weight)  # not as a child, which would be saved
        setattr(base, key, merged)
        self.merged_adapters += names

    def unmerge(self: Any) -> None:
        if self.merged:
            base = self.get_base_layer()
            setattr(base, self._weight_name, vars(self).pop("_unmerged").to(getattr(base, self._weight_name).device))
            self.merged_adapters.clear()


class Linear(_Merging, lora.Linear):
    _weight_name = "weight"


class ParamWrapper(_Merging, lora.ParamWrapper):
    """PEFT knows its wrappers by this name. One wraps the other, and the outer one computes for both."""

    def look_over(self, rows_alternate: bool) -> None:
        base = self.get_base_layer()
        self._rows_alternate = rows_alternate and self.parameter_name == "gate_up_proj"
        self._weight_name = weight_names(base)[self.parameter_name]

    def get_param(self) -> Tensor:
        return stand_in(getattr(self.get_base_layer(), self._weight_name))

    def _cuda_kernels(self, dtype: torch.dtype, target: Target) -> list[Spec]:
        return self.get_base_layer()._cuda_kernels(dtype, target, adapted=True)

    def _active_factors(self) -> list[Factors]:
        if self.disable_adapters:
            self.unmerge()
        is_idle = self.disable_adapters or self.merged
        return [] if is_idle else [self._factors(name) for name in self.active_adapters if name in self.lora_A]

    def forward(self, x: Tensor, topk_ids: Tensor, topk_weights: Tensor, **kwargs: Any) -> Tensor:
        self._check_forward_args(x, **kwargs)
        terms: dict[str, list[Factors]] = {"gate_up": [], "down": []}
        layer, rows_alternate = self, False
        while isinstance(layer, ParamWrapper):
            terms[layer._weight_name] += layer._active_factors()
            layer, rows_alternate = layer.base_layer, rows_alternate or layer._rows_alternate
        if not any(terms.values()):
            return layer(x, topk_ids, topk_weights)
        return adapted_experts(layer, x, topk_ids, topk_weights, terms["gate_up"], terms["down"], rows_alternate)
