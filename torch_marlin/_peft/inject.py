"""Lets PEFT's LoRA adapt and merge packed layers. `integrations.peft` puts these around PEFT's methods.

Each public function takes the method that it wraps first, as `theirs`.
"""

import dataclasses
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from peft.tuners import lora

from .._hf.dequantize import forget_quantization
from .._hf.float_layers import FloatLayers
from .._hf.merged import record_widening
from ..nn import Embedding, Experts, Linear
from . import layers
from .merging import memory_note, widening_of
from .options import check_config


def _has_packed_layers(model: Any) -> bool:
    return any(isinstance(module, Experts | Linear | Embedding) for module in model.modules())


@contextmanager
def _with_stand_ins(model: Any) -> Iterator[None]:
    """PEFT looks for parameters, and reads their shapes and devices."""
    experts = [module for module in model.modules() if isinstance(module, Experts)]
    for layer in experts:
        for theirs, ours in layers.weight_names(layer).items():
            layer._parameters[theirs] = layers.stand_in(getattr(layer, ours))
    try:
        yield
    finally:
        for layer in experts:
            for theirs in layers.weight_names(layer):
                del layer._parameters[theirs]


def _adopt_wrappers(model: Any) -> None:
    for module in model.modules():
        if type(module) is lora.Linear and isinstance(module.get_base_layer(), Linear):
            module.__class__ = layers.Linear
        elif type(module) is lora.ParamWrapper and isinstance(base := module.get_base_layer(), Experts):
            module.__class__ = layers.ParamWrapper
            is_gpt_oss = getattr(getattr(model, "config", None), "model_type", None) == "gpt_oss"
            module.look_over(getattr(base, "_rows_alternate", is_gpt_oss))  # older pickles do not say


def inject_adapter(theirs: Any, self: Any, model: Any, adapter_name: str, *args: Any, **kwargs: Any) -> Any:
    if not _has_packed_layers(model):
        return theirs(self, model, adapter_name, *args, **kwargs)
    try:
        with _with_stand_ins(model):
            check_config(model, self.peft_config[adapter_name])
            return theirs(self, model, adapter_name, *args, **kwargs)
    finally:
        _adopt_wrappers(model)


def _check_only_lora_is_merged(tuner: Any) -> None:
    for name, wrapper in tuner.model.named_modules():
        is_other = hasattr(wrapper, "get_base_layer") and not isinstance(wrapper, layers.Merging)
        if is_other and isinstance(wrapper.get_base_layer(), Experts | Linear):
            methods = " and ".join(sorted({type(config).__name__ for config in tuner.peft_config.values()}))
            raise NotImplementedError(
                f"peft_config: must be a LoraConfig to be merged into the packed {name}, got {methods}. "
                "Keep the adapter unmerged, or merge it into the float model and quantize that"
            )


def merge_other_method(theirs: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
    _check_only_lora_is_merged(self)
    return theirs(self, *args, **kwargs)


@contextmanager
def _merging(tuner: Any, adapter_names: list[str] | None) -> Iterator[None]:
    """Checks every layer, says what merging costs, and tells each wrapper what to merge into."""
    _check_only_lora_is_merged(tuner)
    model = tuner.model
    floats = FloatLayers(model)
    widenings = {}
    changed = []
    for name, wrapper in model.named_modules():
        if isinstance(wrapper, layers.Merging) and not wrapper._is_inner:
            names = adapter_names or wrapper.active_adapters  # type: ignore[attr-defined]
            wrapper.check_merge(names)
            widenings[wrapper] = widening_of(floats, model, name, wrapper.packed_layer())
            if wrapper.updates(names):
                changed.append((wrapper.packed_layer(), widenings[wrapper]))
    if changed:
        warnings.warn(memory_note(changed), stacklevel=5)
    for wrapper, widening in widenings.items():
        wrapper._widening = widening
    try:
        yield
    finally:
        for wrapper in widenings:
            del wrapper._widening  # it holds the model


def merge_adapter(theirs: Any, self: Any, adapter_names: list[str] | None = None, safe_merge: bool = False) -> None:
    with _merging(self, adapter_names):
        theirs(self, adapter_names, safe_merge)


def merge_and_unload(
    theirs: Any, self: Any, progressbar: bool = False, safe_merge: bool = False, adapter_names: list[str] | None = None
) -> Any:
    wrappers = _wrappers(self.model)
    with _merging(self, adapter_names):
        model = theirs(self, progressbar, safe_merge, adapter_names)
    return _unloaded(model, wrappers)


def unload(theirs: Any, self: Any) -> Any:
    wrappers = _wrappers(self.model)
    return _unloaded(theirs(self), wrappers)


def _wrappers(model: Any) -> dict[str, layers.Merging]:
    return {name: module for name, module in model.named_modules() if isinstance(module, layers.Merging)}


def _unloaded(model: Any, wrappers: dict[str, layers.Merging]) -> Any:
    if not wrappers or not hasattr(model, "base_model_prefix"):
        return model
    replaced = {name: wrapper.packed_layer() for name, wrapper in wrappers.items() if wrapper._unmerged is not None}
    record_widening(model, replaced)
    if not _has_packed_layers(model):
        forget_quantization(model)
    return model


def from_peft_type(theirs: Any, cls: Any, **fields: Any) -> Any:
    """PEFT drops the fields of a file that it does not know. `check_config` has to see them."""
    config = theirs(cls, **fields)
    known = {field.name for field in dataclasses.fields(config)}
    config._dropped_fields = {key: value for key, value in fields.items() if key not in known}
    return config
