"""`quantize_model`."""

import re
import sys
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from tqdm.auto import tqdm

from .._weights.weight import layout_for, quantize
from ..meta.experts import check_activation_format
from ..nn import Experts, Linear
from . import linears as linear_layers
from .experts import FloatExperts, has_experts, is_experts, is_float_linear, put_in_place
from .fusing import fuse_blocks
from .merged import check_fine_tune_survives
from .prediction_layers import keep_from_source
from .recipe import Recipe, Scheme, matches
from .summary import leave, summary

Model = TypeVar("Model", bound=torch.nn.Module)


class Conversion(NamedTuple):
    """It keeps no module, and so no floats, alive."""

    convert: Callable[[Any, Any], torch.nn.Module]  # from the module, and a device or None
    nbytes: int


def quantize_model(
    model: Model,
    format: str = "int4",
    group_size: int | None = None,
    symmetric: bool = True,
    linears: bool = False,
    *,
    device: torch.device | str | None = None,
    progress: bool = True,
    ignore: Sequence[str] = (),
    overrides: Mapping[str, str | Mapping[str, Any]] | None = None,
    search_clipping: bool = False,
    **options: Any,
) -> Model:
    """Replaces a transformers model's experts by `nn.Experts`, in place and one layer at a time. Returns the model.

    linears: also replace the decoder layers' linear layers by `nn.Linear`. Routers, towers and the LM head stay,
        as does a layer that the format does not fit. `summary` tells which and why.
    device: where each layer is quantized and the whole model ends up. By default every layer stays where it is.
    ignore: patterns of modules to leave in floats. "layers.0" and "*_proj" match whole parts anywhere in a
        module's name; "re:" starts a regular expression.
    overrides: from such patterns to a format, or to a dict of `format`, `group_size` and `symmetric`. The first
        match wins. A linear layer that one matches is quantized without `linears`, "lm_head" too.
    search_clipping: as in `quantize`.
    options: `activation_format` and `batch_invariant`, as in `nn.Experts`.

    Every layer's shapes and activation are checked before the first is changed.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model: must be a torch.nn.Module, got {type(model).__name__}")
    if unknown := set(options) - {"activation_format", "batch_invariant"}:
        raise TypeError(f"options: must be activation_format or batch_invariant, got {sorted(unknown)}")
    recipe = Recipe(str(format), group_size, symmetric, linears, ignore, overrides, search_clipping, **options)
    if wrapped := [name for name, module in model.named_modules() if hasattr(module, "get_base_layer")]:
        raise ValueError(
            f"model: must have no adapter, got one in {wrapped[0]}. Call merge_and_unload first, or load the adapter "
            "after quantizing"
        )
    offloaded = [name for name, parameter in model.named_parameters() if parameter.is_meta]
    if 0 < len(offloaded) < len(list(model.parameters())):
        raise ValueError(
            f"model: every weight must be in memory, got {offloaded[0]} on the meta device. For a model that does not "
            "fit, torch_marlin.from_pretrained(name, format=...) quantizes each layer as it is read"
        )
    model = pack_floats(model, recipe, device, progress)
    if loaded := next((module for module in model.modules() if hasattr(module, "base_model_prefix")), None):
        keep_from_source(loaded)
    return model


def pack_floats(model: Model, recipe: Recipe, device: torch.device | str | None, progress: bool) -> Model:
    conversions = plan_conversions(model, recipe)
    sharing = defaultdict(list)  # modules whose weights are tied become one layer
    for name, module in model.named_modules():
        sharing[(type(module), *map(id, module.parameters(recurse=False)))].append(name)
    twins = {name: names for names in sharing.values() for name in names if name in conversions}
    del module
    for name, conversion in tqdm(conversions.items(), "Quantizing", unit="module", disable=not progress):
        if isinstance(model.get_submodule(name), Experts | Linear):
            continue
        try:
            layer = conversion.convert(model.get_submodule(name), device)
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from None
        for twin in twins[name]:
            put_in_place(model, twin, layer)
    fuse_blocks(model)
    if "transformers.modeling_utils" in sys.modules:  # or else there is no model of transformers
        from .methods import attach_methods_and_peft, attach_to_larger_models

        attach_methods_and_peft(model)
        attach_to_larger_models()
    if progress:
        print(summary(model), file=sys.stderr)
    return model if device is None else model.to(device)


def plan_conversions(model: torch.nn.Module, recipe: Recipe, taken: Collection[str] = ()) -> dict[str, Conversion]:
    """By the name of each module to quantize, other than those `taken`. It notes why the others stay."""
    modules = dict(model.named_modules())
    candidates = {name: each for name, each in modules.items() if is_experts(each) or is_float_linear(each)}
    for argument, pattern in recipe.patterns():
        if not any(matches(pattern, name) for name in (modules if argument == "ignore" else candidates)):
            raise ValueError(f"{argument}: each pattern must match a module that can be quantized, got {pattern!r}")
    conversions: dict[str, Conversion] = {}
    for name, module in candidates.items():
        if name in taken or not name or (scheme := recipe.scheme_for(name)) is None:
            continue
        if recipe.ignores(name):
            leave(module, "ignored")
        elif is_experts(module):
            conversions[name] = _experts_conversion(FloatExperts(name, module), scheme, recipe)
        elif isinstance(outcome := linear_conversion(model, name, recipe), Conversion):
            conversions[name] = outcome
        elif outcome:
            leave(module, outcome)
        if name in conversions:
            check_fine_tune_survives(model, name, scheme.format)
    if not conversions and not taken:
        raise ValueError(_nothing_to_quantize(model, recipe))
    return conversions


def linear_conversion(model: torch.nn.Module, name: str, recipe: Recipe) -> Conversion | str | None:
    """Or the reason why the layer stays, or None if the recipe does not ask for it."""
    overridden = recipe.override_for(name) is not None
    if (scheme := recipe.scheme_for(name)) is None or not (overridden or recipe.linears):
        return None
    if not overridden and (reason := linear_layers.outside_the_decoder(model, name)):
        return reason
    if reason := linear_layers.obstacle(model, name):
        return reason
    try:
        nbytes = layout_for(model.get_parameter(f"{name}.weight"), *scheme, gated=False).expert_bytes
    except ValueError as error:
        return str(error)
    return Conversion(partial(_convert_linear, scheme, recipe), nbytes)


def _nothing_to_quantize(model: torch.nn.Module, recipe: Recipe) -> str:
    kind, modules = type(model).__name__, dict(model.named_modules())
    if has_experts(model):
        return f"model: must have unquantized experts, but this {kind} is quantized already"
    if any(map(is_experts, modules.values())):
        return f"ignore: must leave something to quantize, got {list(recipe.ignore)}"
    advice = "" if recipe.linears else " (linears=True converts linear layers)"
    for name, module in modules.items():
        if name and re.search("Expert|MoE|Moe|SparseMLP", type(module).__name__.removeprefix(kind.partition("For")[0])):
            return (
                f"{name}: experts must follow transformers' experts interface, of two stacked projections, "
                f"got a {type(module).__name__}{advice}"
            )
    return f"model: must have unquantized experts, but this {kind} has none{advice}"


def _experts_conversion(experts: FloatExperts, scheme: Scheme, recipe: Recipe) -> Conversion:
    nbytes = 0
    for projection in experts.projections:
        try:
            layout = layout_for(experts.matrices(projection), *scheme, gated=False)
            check_activation_format(recipe.activation_format, layout)
        except ValueError as error:
            raise ValueError(f"{experts.name}.{projection}: {error}") from None
        nbytes += experts.count * layout.expert_bytes
    return Conversion(partial(_convert_experts, scheme, recipe, experts.options()), nbytes)


def _convert_experts(scheme: Scheme, recipe: Recipe, options: dict[str, Any], module: Any, device: Any) -> Experts:
    experts = FloatExperts("", module)
    weights, biases = [], []
    for projection in experts.projections:
        floats = experts.gate_first(projection, experts.matrices(projection).to(device))
        gated = projection == "gate_up_proj"
        weights.append(quantize(floats, *scheme, gated=gated, search_clipping=recipe.search_clipping))
        bias = experts.bias(projection)
        biases.append(None if bias is None else experts.gate_first(projection, bias.to(device)))
    options = options | recipe.layer_options()
    return Experts(weights[0], weights[1], gate_up_bias=biases[0], down_bias=biases[1], **options)


def _convert_linear(scheme: Scheme, recipe: Recipe, module: Any, device: Any) -> Linear:
    weight = quantize(module.weight.to(device), *scheme, search_clipping=recipe.search_clipping)
    return Linear(weight, None if module.bias is None else module.bias.to(device), recipe.batch_invariant)
