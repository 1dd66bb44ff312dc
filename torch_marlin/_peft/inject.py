"""Lets PEFT's LoRA find the experts' weights. Importing this module wraps its `inject_adapter`."""

import copy
import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from peft.tuners import lora
from peft.tuners.tuners_utils import check_target_module_exists
from peft.utils.transformers_weight_conversion import convert_peft_config_for_transformers

from ..nn import Experts, Linear
from . import layers

_PLAIN_STARTS = (True, False, "gaussian")  # the others read the weights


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


def _obstacle(layer: Experts) -> str | None:
    if layer._sum_over is not None:
        return "one rank's share of a layer"
    if layer.activation_format is not None:
        return f"a layer with activation_format={layer.activation_format!r}"
    return None if type(layer) is Experts else f"a {type(layer).__name__}"


def _check_targets(model: Any, given: Any) -> None:
    """PEFT is content if any one target matches."""
    config = copy.deepcopy(given)
    convert_peft_config_for_transformers(config, model=model, conversions=None)  # gate_proj may mean the experts'
    modules = {name.replace(".base_layer", ""): module for name, module in model.named_modules()}
    owners = {f"{name}.{key}": module for name, module in modules.items() for key in module._parameters}
    listed = () if isinstance(config.target_modules, str) else config.target_modules or ()
    for argument, targets, names in (
        ("target_modules", listed, modules),
        ("target_parameters", config.target_parameters or (), owners),
    ):
        for target in sorted(targets):
            found = [module for name, module in names.items() if f".{name}".endswith(f".{target}")]
            if not found:
                raise ValueError(f"{argument}: each must match a part of the model, got {target!r}")
            if reason := next(filter(None, (_obstacle(each) for each in found if isinstance(each, Experts))), None):
                raise ValueError(f"{argument}: {target!r} must be in plain experts, got {reason}")
    if config.use_dora or config.init_lora_weights not in _PLAIN_STARTS:
        every = config.target_modules == "all-linear"
        packed = (name for name, module in modules.items() if isinstance(module, Linear))
        if config.target_parameters or any(every or check_target_module_exists(config, name) for name in packed):
            raise ValueError(
                f"use_dora, init_lora_weights: packed layers take False and one of {list(_PLAIN_STARTS)}, "
                f"got {config.use_dora} and {config.init_lora_weights!r}"
            )


def _adopt_wrappers(model: Any) -> None:
    for module in model.modules():
        if type(module) is lora.Linear and isinstance(module.get_base_layer(), Linear):
            module.__class__ = layers.Linear
        elif type(module) is lora.ParamWrapper and isinstance(base := module.get_base_layer(), Experts):
            module.__class__ = layers.ParamWrapper
            is_gpt_oss = getattr(getattr(model, "config", None), "model_type", None) == "gpt_oss"
            module.look_over(getattr(base, "_rows_alternate", is_gpt_oss))  # older pickles do not say


_theirs = lora.LoraModel.inject_adapter


@functools.wraps(_theirs)
def _inject_adapter(self: Any, model: Any, adapter_name: str, *args: Any, **kwargs: Any) -> Any:
    if not any(isinstance(module, Experts | Linear) for module in model.modules()):
        return _theirs(self, model, adapter_name, *args, **kwargs)
    try:
        with _with_stand_ins(model):
            _check_targets(model, self.peft_config[adapter_name])
            return _theirs(self, model, adapter_name, *args, **kwargs)
    finally:
        _adopt_wrappers(model)


lora.LoraModel.inject_adapter = _inject_adapter
