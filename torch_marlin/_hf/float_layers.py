"""The modules that a transformers model has in floats where it now has packed layers."""

import copy
from typing import Any

import torch
from torch import Tensor

from .._weights.tiling import chunks
from .._weights.weight import QuantizedWeight
from ..nn import Experts, Linear
from .experts import FloatExperts, is_experts
from .swaps import original_class


class FloatLayers:
    """A layer's `name` is the one that it has in `model` without any adapter."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._templates: dict[str, Any] = {}

    def _template(self, name: str) -> Any:
        """The module of this name in a model that is built from the same config, on the meta device; or None."""
        parts = name.split(".")
        for end in reversed(range(len(parts))):
            owner = self._model.get_submodule(prefix := ".".join(parts[:end]))
            if not hasattr(owner, "base_model_prefix"):
                continue
            if prefix not in self._templates:
                with torch.device("meta"):
                    self._templates[prefix] = original_class(owner)(owner.config)
            try:
                return self._templates[prefix].get_submodule(".".join(parts[end:]))
            except AttributeError:
                return None
        return None

    def obstacle(self, name: str, layer: Experts | Linear) -> str | None:
        """Why no float module can take the layer's place."""
        if isinstance(layer, Linear):
            return None
        if layer.expert_map is not None or layer._sum_over is not None:
            return "one rank's share of a layer"
        if (template := self._template(name)) is None or not is_experts(template):
            return "experts that no transformers config describes"
        if (shape := FloatExperts(name, template).matrices("down_proj").shape) != layer.down.shape:
            return f"down projections of {list(layer.down.shape)} where the config has {list(shape)}"
        if not template.has_bias and any(_has_values(bias) for bias in (layer.gate_up_bias, layer.down_bias)):
            return f"biases, which a {type(template).__name__} does not have"
        return None

    def check(self, name: str, layer: Experts | Linear) -> None:
        if reason := self.obstacle(name, layer):
            raise ValueError(f"{name}: must be a layer that the float model has, got {reason}")

    @torch.inference_mode(False)
    @torch.no_grad()
    def build(self, name: str, layer: Experts | Linear, dtype: torch.dtype) -> Any:
        """A module with the layer's values, on its device."""
        module = _linear(layer, dtype) if isinstance(layer, Linear) else _experts(self._template(name), layer, dtype)
        module.train(layer.training)
        module._is_hf_initialized = True
        if hook := getattr(layer, "_hf_hook", None):  # accelerate's, which brings the inputs to its device
            from accelerate.hooks import add_hook_to_module

            add_hook_to_module(module, hook)
        return module

    def fit_block(self, name: str, module: torch.nn.Module) -> None:
        """Gives the block around float experts its own class back, where packing gave it one of ours."""
        if not is_experts(module):
            return
        block = self._model.get_submodule(block_name := name.rpartition(".")[0])
        if type(block).__module__.startswith(__package__):
            block.__class__ = type(self._template(block_name))


def _has_values(bias: Tensor | None) -> bool:
    return bias is not None and bool(bias.any())


def _linear(layer: Linear, dtype: torch.dtype) -> torch.nn.Linear:
    module = torch.nn.Linear(layer.in_features, layer.out_features, bias=False, device="meta")
    module.weight = torch.nn.Parameter(layer.weight.dequantize(dtype))
    if layer.bias is not None:
        module.bias = torch.nn.Parameter(layer.bias.to(dtype, copy=True))
    return module


def _experts(template: Any, layer: Experts, dtype: torch.dtype) -> Any:
    module = copy.copy(template)  # which shares the model's config, as the template does
    module._parameters = {
        key: torch.nn.Parameter(torch.zeros_like(tensor, dtype=dtype, device=layer.down.device))
        for key, tensor in template._parameters.items()
    }
    experts = FloatExperts("", module)
    packed = ((layer.gate_up, layer.gate_up_bias), (layer.down, layer.down_bias))
    for projection, (weight, bias) in zip(experts.projections, packed, strict=True):
        _fill(experts, projection, weight)
        if bias is not None and (own := experts.bias(projection)) is not None:
            _copy_rows(experts, projection, own, bias)
    return module


def _fill(experts: FloatExperts, projection: str, weight: QuantizedWeight) -> None:
    for some in chunks(len(weight.packed), weight.shape[-2:].numel(), weight.device):
        _copy_rows(experts, projection, experts.matrices(projection)[some], weight._plain(some).dequantize())


def _copy_rows(experts: FloatExperts, projection: str, target: Tensor, values: Tensor) -> None:
    """values: [E, N, ...], with the gate's rows first."""
    parts = experts.parts(projection, target)
    for part, rows in zip(parts, values.chunk(len(parts), 1), strict=True):
        part.copy_(rows)
