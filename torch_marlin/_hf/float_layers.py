"""The modules that a transformers model has in floats where it now has packed layers."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._weights.tiling import chunks
from .._weights.weight import QuantizedWeight
from ..nn import Embedding, Experts, Linear
from .experts import FloatExperts, is_experts

Expand = Callable[[QuantizedWeight, slice], Tensor]  # the floats [some matrices, N, K] of a weight


def exact_values(weight: QuantizedWeight, some: slice) -> Tensor:
    return weight._plain(some).dequantize()


class FloatLayers:
    """A layer's `name` is the one that it has in `model` without any adapter."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._templates: dict[str, Any] = {}

    def owner(self, name: str) -> str | None:
        """The name of the innermost transformers model around it."""
        parts = name.split(".")
        prefixes = (".".join(parts[:end]) for end in reversed(range(len(parts))))
        return next((each for each in prefixes if hasattr(self._model.get_submodule(each), "base_model_prefix")), None)

    def template(self, name: str) -> Any:
        """The module of this name in a model that is built from the same config, on the meta device; or None."""
        if (prefix := self.owner(name)) is None:
            return None
        if prefix not in self._templates:
            self._templates[prefix] = _built_again(self._model.get_submodule(prefix))
        try:
            return self._templates[prefix].get_submodule(name.removeprefix(prefix).lstrip("."))
        except AttributeError:
            return None

    def obstacle(self, name: str, layer: Experts | Linear | Embedding) -> str | None:
        """Why no float module can take the layer's place."""
        if isinstance(layer, Linear | Embedding):
            return None
        if layer.expert_map is not None or layer._sum_over is not None:
            return "one rank's share of a layer"
        if (template := self.template(name)) is None or not is_experts(template):
            return "experts that no transformers config describes"
        if (shape := FloatExperts(name, template).matrices("down_proj").shape) != layer.down.shape:
            return f"down projections of {list(layer.down.shape)} where the config has {list(shape)}"
        if not template.has_bias and any(_has_values(bias) for bias in (layer.gate_up_bias, layer.down_bias)):
            return f"biases, which a {type(template).__name__} does not have"
        return None

    @torch.inference_mode(False)
    @torch.no_grad()
    def build(
        self, name: str, layer: Experts | Linear | Embedding, dtype: torch.dtype, expand: Expand = exact_values
    ) -> Any:
        """A module with the layer's values, on its device."""
        if isinstance(layer, Linear):
            module: Any = _linear(layer, dtype, expand)
        elif isinstance(layer, Embedding):
            values = expand(layer.weight, slice(None))[0].to(dtype)
            module = torch.nn.Embedding.from_pretrained(values, freeze=False, padding_idx=layer.padding_idx)
        else:
            module = _experts(self.template(name), layer, dtype, expand)
        module.train(layer.training)
        module._is_hf_initialized = True
        pass_on_hook(layer, module)
        return module

    def fit_block(self, name: str) -> Callable[[], None] | None:
        """Gives the block around float experts its own class back, if packing gave it ours. Returns the undoing."""
        block = self._model.get_submodule(block_name := name.rpartition(".")[0])
        if not type(block).__module__.startswith(__package__):
            return None
        undo = partial(setattr, block, "__class__", type(block))
        block.__class__ = type(self.template(block_name))
        return undo


def _built_again(model: Any) -> Any:
    try:
        with torch.device("meta"):
            return getattr(model, "_original", type(model))(model.config)
    except TypeError:  # its class needs more than a config
        return None


def pass_on_hook(layer: torch.nn.Module, successor: torch.nn.Module) -> None:
    """accelerate's, which brings the inputs to the layer's device."""
    if hook := getattr(layer, "_hf_hook", None):
        from accelerate.hooks import add_hook_to_module

        add_hook_to_module(successor, hook)


def _has_values(bias: Tensor | None) -> bool:
    return bias is not None and bool(bias.any())


def _linear(layer: Linear, dtype: torch.dtype, expand: Expand) -> torch.nn.Linear:
    module = torch.nn.Linear(layer.in_features, layer.out_features, bias=False, device="meta")
    module.weight = torch.nn.Parameter(expand(layer.weight, slice(None))[0].to(dtype))
    if layer.bias is not None:
        module.bias = torch.nn.Parameter(layer.bias.to(dtype, copy=True))
    return module


def _experts(template: Any, layer: Experts, dtype: torch.dtype, expand: Expand) -> Any:
    module = copy.copy(template)  # which shares the model's config, as the template does
    module._parameters = {
        key: torch.nn.Parameter(torch.zeros_like(tensor, dtype=dtype, device=layer.down.device))
        for key, tensor in template._parameters.items()
    }
    experts = FloatExperts("", module)
    packed = ((layer.gate_up, layer.gate_up_bias), (layer.down, layer.down_bias))
    for projection, (weight, bias) in zip(experts.projections, packed, strict=True):
        for some in chunks(len(weight.packed), weight.shape[-2:].numel(), weight.device):
            _copy_rows(experts, projection, experts.matrices(projection)[some], expand(weight, some))
        if bias is not None and (own := experts.bias(projection)) is not None:
            _copy_rows(experts, projection, own, bias)
    return module


def _copy_rows(experts: FloatExperts, projection: str, target: Tensor, values: Tensor) -> None:
    """values: [E, N, ...], with the gate's rows first."""
    parts = experts.parts(projection, target)
    for part, rows in zip(parts, values.chunk(len(parts), 1), strict=True):
        part.copy_(rows)
