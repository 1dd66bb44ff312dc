"""`dequantize`."""

from typing import Any

import torch

from ..nn import Embedding, Experts, Linear
from .experts import is_experts
from .float_layers import FloatLayers
from .merged import record_widening


def dequantize(model: Any, dtype: torch.dtype | None = None) -> Any:
    """Replaces each packed layer by the float model's own module, in place and one at a time. Returns the model.

    dtype: of the float model. By default it is the model's own.

    Every layer is checked before the first is changed.
    """
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point and dtype.itemsize > 1):
        raise ValueError(f"dtype: must be a floating-point dtype of 16 bits or more, got {dtype!r}")
    if wrapped := [name for name, module in model.named_modules() if hasattr(module, "get_base_layer")]:
        raise ValueError(f"model: must have no adapter, got one in {wrapped[0]}. Call merge_and_unload or unload first")
    places: dict[int, list[str]] = {}  # tied layers are one module in several places
    for name, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, Experts | Linear | Embedding):
            places.setdefault(id(module), []).append(name)
    floats = FloatLayers(model)
    for names in places.values():
        if reason := floats.obstacle(names[0], model.get_submodule(names[0])):
            raise ValueError(f"{names[0]}: must be a layer that the float model has, got {reason}")

    record_widening(model, {name: model.get_submodule(name) for names in places.values() for name in names})
    if dtype is not None:
        _cast(model, dtype)
    for names in places.values():
        module = floats.build(names[0], model.get_submodule(names[0]), model.dtype)
        for name in names:
            model.set_submodule(name, module)
            if is_experts(module):
                floats.fit_block(name)
    _restore_classes(model)
    forget_quantization(model)
    vars(model).pop("hf_quantizer", None)
    return model


def _cast(model: Any, dtype: torch.dtype) -> None:
    """Unlike `to`, it leaves in float32 what loading does: rotary frequencies and routing biases."""
    before = model.dtype
    for parameter in model.parameters():
        if parameter.dtype == before:
            parameter.data = parameter.data.to(dtype)
    for buffer in model.buffers():
        if buffer.dtype == before != torch.float32:
            buffer.data = buffer.data.to(dtype)
    model.config.dtype = dtype


def _restore_classes(model: Any) -> None:
    for module in model.modules():
        if hasattr(type(module), "_original"):  # one of our subclasses
            module.__class__ = module._original
            vars(module).pop("_marlin", None)


def forget_quantization(model: Any) -> None:
    """For a model that has only floats now. Its saved config must not ask for them to be quantized."""
    for name in ("quantization_method", "_weight_conversions"):
        vars(model).pop(name, None)
    for config in (model.config, model.config.get_text_config()):
        vars(config).pop("quantization_config", None)
        vars(config).pop("_is_quantized", None)
    model.is_quantized = False
