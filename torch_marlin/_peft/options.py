"""Which fields of a `LoraConfig` do on packed layers what they do on floats. Any other that is set is refused."""

import copy
import dataclasses
from collections.abc import Mapping
from typing import Any

from peft.tuners.tuners_utils import check_target_module_exists
from peft.utils.transformers_weight_conversion import convert_peft_config_for_transformers

from ..nn import Embedding, Experts, Linear
from .conventions import LAYOUT_FIELDS, check_llama4_factors, check_peft_reads_it

_AS_ON_FLOATS = {
    *("task_type", "peft_type", "auto_mapping", "peft_version", "base_model_name_or_path", "revision"),
    *("inference_mode", "runtime_config", "r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern"),
    *("target_modules", "target_parameters", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("lora_dropout", "fan_in_fan_out", "lora_bias", "alora_invocation_tokens", "ensure_weight_tying"),
    *("init_lora_weights", "bias", "modules_to_save", "trainable_token_indices"),  # with the checks below
    # These are read only where another field, which is refused, asks for them.
    *("megatron_core", "qalora_group_size", "loftq_config", "eva_config", "corda_config", "astra_config"),
    "lora_ga_config",
}
_WHOLE_MODEL = ("layer_replication",)  # it acts on the layers without an adapter too
_PLAIN_STARTS = (True, False, "gaussian")  # the others read the weights, or their dtype
_NOTES = ("unsloth_fixed",)  # fields of other writers that change no arithmetic


def check_unknown_fields(fields: Mapping[str, Any]) -> None:
    """fields: those of an adapter's file that PEFT does not know."""
    for key, value in fields.items():
        if value and key not in (*LAYOUT_FIELDS, *_NOTES):
            raise ValueError(f"{key}: an adapter's config must set only fields that we know, got {value!r}")


def check_no_target_is_a_packed_weight(model: Any, config: Any) -> None:
    names = [name.replace(".base_layer", "") for name, module in model.named_modules() if isinstance(module, Linear)]
    for target in config.target_parameters or ():
        if name := next((name for name in names if f".{name}.weight".endswith(f".{target}")), None):
            raise ValueError(
                f"target_parameters: each must be a float parameter or lie in experts, got {target!r}, and {name} is "
                f"packed. Put {target.removesuffix('.weight')!r} in target_modules, which adapts it in the same way"
            )


def check_config(model: Any, given: Any) -> None:
    """The experts must have their stand-ins for parameters."""
    config = copy.deepcopy(given)
    convert_peft_config_for_transformers(config, model=model, conversions=None)  # gate_proj may mean the experts'
    check_no_target_is_a_packed_weight(model, config)
    modules = {name.replace(".base_layer", ""): module for name, module in model.named_modules()}
    on_experts = _check_targets(config, given, modules)
    linears = {name: module for name, module in modules.items() if isinstance(module, Linear)}
    every = config.target_modules == "all-linear"
    adapted = {name: module for name, module in linears.items() if every or check_target_module_exists(config, name)}
    _check_fields(config, adapts_packed=on_experts or bool(adapted))
    _check_table(config, modules)
    _check_trained_parts(config, modules)
    if config.bias != "none" and not config.inference_mode:
        _check_biases(config.bias, linears if config.bias == "all" else adapted)
    check_unknown_fields(getattr(given, "_dropped_fields", {}))
    if on_experts:
        check_peft_reads_it(model, given)
        check_llama4_factors(modules, config.target_parameters or ())


def _obstacle(layer: Experts) -> str | None:
    if layer._sum_over is not None:
        return "one rank's share of a layer"
    if layer.activation_format is not None:
        return f"a layer with activation_format={layer.activation_format!r}"
    return None if type(layer) is Experts else f"a {type(layer).__name__}"


def _check_targets(config: Any, given: Any, modules: Mapping[str, Any]) -> bool:
    """PEFT is content if any one target matches. Returns whether one lies in packed experts."""
    owners = {f"{name}.{key}": module for name, module in modules.items() for key in module._parameters}
    listed = () if isinstance(config.target_modules, str) else config.target_modules or ()
    guessed = set()  # what PEFT makes of a pattern, which not every model of a family has
    if isinstance(given.target_modules, str):
        guessed = {*listed, *(config.target_parameters or ())} - set(given.target_parameters or ())
    on_experts = False
    for argument, targets, names in (
        ("target_modules", listed, modules),
        ("target_parameters", config.target_parameters or (), owners),
    ):
        for target in sorted(targets):
            found = [module for name, module in names.items() if f".{name}".endswith(f".{target}")]
            if not found and target not in guessed:
                raise ValueError(f"{argument}: each must match a part of the model, got {target!r}")
            experts = [each for each in found if isinstance(each, Experts)]
            if reason := next(filter(None, map(_obstacle, experts)), None):
                raise ValueError(f"{argument}: {target!r} must be in plain experts, got {reason}")
            on_experts |= bool(experts)
    return on_experts


def _check_fields(config: Any, adapts_packed: bool) -> None:
    for field in dataclasses.fields(config):
        if field.name in _AS_ON_FLOATS or not (adapts_packed or field.name in _WHOLE_MODEL):
            continue
        default = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
        if (value := getattr(config, field.name)) != default:
            raise ValueError(f"{field.name}: must be {default!r} with packed layers, got {value!r}")
    if adapts_packed and config.init_lora_weights not in _PLAIN_STARTS:
        raise ValueError(
            f"init_lora_weights: must be one of {list(_PLAIN_STARTS)} with packed layers, "
            f"got {config.init_lora_weights!r}"
        )


def _check_table(config: Any, modules: Mapping[str, Any]) -> None:
    for name in (name for name, module in modules.items() if isinstance(module, Embedding)):
        if isinstance(config.trainable_token_indices, list):
            raise ValueError(f"trainable_token_indices: need a table in floats, got the packed {name}")
        if config.target_modules != "all-linear" and check_target_module_exists(config, name):
            raise ValueError(f"target_modules: must not match a packed embedding table, got one that matches {name}")


def _check_trained_parts(config: Any, modules: Mapping[str, Any]) -> None:
    """PEFT would copy a packed layer, and find nothing in it to train."""
    tokens = config.trainable_token_indices
    for argument, targets in (
        ("modules_to_save", config.modules_to_save or ()),
        ("trainable_token_indices", tokens if isinstance(tokens, dict) else ()),
    ):
        for target in targets:
            parts = (part for name, module in modules.items() if name.endswith(target) for part in module.modules())
            if any(isinstance(part, Experts | Linear | Embedding) for part in parts):
                raise ValueError(f"{argument}: each must be in floats, got {target!r}, which is packed or holds such")


def _check_biases(bias: str, linears: Mapping[str, Linear]) -> None:
    if name := next((name for name, layer in linears.items() if layer.bias is not None), None):
        raise ValueError(f"bias: must be 'none', since the bias of the packed {name} cannot be trained, got {bias!r}")
