"""Decides which of a model's float modules a recipe packs, and how each becomes a packed layer."""

import re
from collections.abc import Callable, Collection
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _activations
from .._weights.calibrated import Routes, quantize_experts, quantize_linear
from .._weights.layout import Layout
from .._weights.unbiased import unbiased_integers
from .._weights.weight import QuantizedWeight, layout_for, rounded
from ..meta.experts import check_activation_format
from ..nn import Embedding, Experts, Linear
from . import linears as linear_layers
from .calibration import Calls
from .experts import FloatExperts, has_experts, is_experts, is_float_linear
from .layer_options import was_saved_with_packed_vocabulary
from .merged import SAFE_FORMAT, check_fine_tune_survives, former_formats
from .recipe import Recipe, Scheme, matches
from .summary import leave
from .vocabulary import Vocabulary, table_obstacle
from .wrappers import lm_head


class Conversion(NamedTuple):
    """It keeps no float module alive once that is replaced."""

    convert: Callable[[Any, Any, Calls | None], torch.nn.Module]  # from the module, a device or None, and its inputs
    nbytes: int
    scheme: Scheme
    is_widened: bool = False  # to 8 bits, where the recipe's format has fewer


class _Rounding(NamedTuple):
    """How one module's weights become codes, unless calibration makes them."""

    scheme: Scheme
    search_clipping: bool
    is_unbiased: bool  # it keeps a fine-tune, and takes no calibration

    @staticmethod
    def of(model: Any, name: str, scheme: Scheme, recipe: Recipe) -> "_Rounding":
        is_unbiased = scheme.format == SAFE_FORMAT and bool(former_formats(model, name))
        return _Rounding(scheme, recipe.search_clipping, is_unbiased)

    def __call__(self, floats: Tensor, layout: Layout) -> QuantizedWeight:
        return unbiased_integers(floats, layout) if self.is_unbiased else rounded(floats, layout, self.search_clipping)


def plan_conversions(model: torch.nn.Module, recipe: Recipe, taken: Collection[str] = ()) -> dict[str, Conversion]:
    """By the name of each module to quantize, other than those `taken`. It notes why the others stay."""
    modules = dict(model.named_modules())
    candidates = {name: each for name, each in modules.items() if is_experts(each) or is_float_linear(each)}
    for argument, pattern in recipe.patterns():
        if not any(matches(pattern, name) for name in (modules if argument == "ignore" else candidates)):
            raise ValueError(f"{argument}: each pattern must match a module that can be quantized, got {pattern!r}")
    vocabulary = Vocabulary.of(model) if recipe.embeddings else Vocabulary()
    if vocabulary.table and not isinstance(modules[vocabulary.table], Embedding):
        candidates[vocabulary.table] = modules[vocabulary.table]  # last, since it may share the head's weight
    conversions: dict[str, Conversion] = {}
    for name, module in candidates.items():
        scheme = recipe.scheme_for(name)
        if name in taken or not name or (scheme is None and name not in (vocabulary.table, vocabulary.head)):
            continue
        outcome: Conversion | str | None
        if recipe.ignores(name):
            outcome = "ignored"
        elif scheme is not None and is_experts(module):
            outcome = _experts_conversion(FloatExperts(name, module), _Rounding.of(model, name, scheme, recipe), recipe)
        elif name == vocabulary.table:
            outcome = _table_conversion(model, vocabulary, conversions.get(vocabulary.head or ""), recipe)
        else:
            outcome = linear_conversion(model, name, recipe)
        if isinstance(outcome, Conversion):
            check_fine_tune_survives(model, name, outcome.scheme.format)
            conversions[name] = outcome
        elif outcome:
            leave(module, outcome)
    if not conversions and not taken:
        raise ValueError(_nothing_to_quantize(model, recipe))
    return conversions


def _nothing_to_quantize(model: torch.nn.Module, recipe: Recipe) -> str:
    kind = type(model).__name__
    modules = dict(model.named_modules())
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


def linear_conversion(model: Any, name: str, recipe: Recipe) -> Conversion | str | None:
    """Or the reason why the layer stays, or None if the recipe does not ask for it."""
    module = model.get_submodule(name)
    is_head = bool(recipe.embeddings) and module is lm_head(model)
    any_rows = is_head or (
        was_saved_with_packed_vocabulary(getattr(model, "config", None)) and module is lm_head(model)
    )
    scheme = recipe.override_for(name)
    if scheme is None and not is_head:
        if not recipe.linears:
            return None
        if reason := linear_layers.outside_the_decoder(model, name):
            return reason
    if reason := linear_layers.obstacle(model, name, any_rows):
        return reason
    ties = getattr(model, "all_tied_weights_keys", ())
    if len(ties) > 1 and f"{name}.weight" in ties and module is lm_head(model):
        return "its config cannot untie it without untying other layers"
    is_widened = False
    if scheme is None and is_head:
        scheme = recipe.embeddings_scheme(module.in_features)
    elif scheme is None:
        if (scheme := recipe.linears_scheme(module.in_features, linear_layers.is_sensitive(model, name))) is None:
            return None
        is_widened = scheme.format not in (recipe.format, recipe.linears)
    try:
        layout = layout_for(module.weight, *scheme, gated=False, any_rows=any_rows)
    except ValueError as error:
        return str(error)
    rounding = _Rounding.of(model, name, scheme, recipe)
    return Conversion(partial(_convert_linear, rounding, recipe), layout.expert_bytes, scheme, is_widened)


def _convert_linear(rounding: _Rounding, recipe: Recipe, module: Any, device: Any, calls: Calls | None) -> Linear:
    floats = module.weight.to(device)
    layout = layout_for(floats, *rounding.scheme, gated=False, any_rows=True)
    if calls is None or rounding.is_unbiased:
        weight = rounding(floats, layout)
    else:
        weight = quantize_linear(floats, layout, [x for x, *_ in calls])
    return Linear(weight, None if module.bias is None else module.bias.to(device), recipe.batch_invariant)


def _table_conversion(model: Any, vocabulary: Vocabulary, head: Conversion | None, recipe: Recipe) -> Conversion | str:
    table = model.get_input_embeddings()
    if reason := table_obstacle(table):
        return reason
    if vocabulary.is_tied and head is None:
        return "its floats are the LM head's too"
    scheme = recipe.embeddings_scheme(table.embedding_dim)
    if vocabulary.is_tied and head is not None and head.scheme == scheme:
        return Conversion(partial(_share_the_head, model), 0, scheme)
    try:
        layout = layout_for(table.weight, *scheme, gated=False, any_rows=True)
    except ValueError as error:
        return str(error)
    rounding = _Rounding.of(model, vocabulary.table or "", scheme, recipe)
    return Conversion(partial(_convert_table, rounding), layout.expert_bytes, scheme)


def _share_the_head(model: Any, module: Any, device: Any, calls: Calls | None) -> Embedding:
    return Embedding(lm_head(model).weight, module.weight.dtype)


def _convert_table(rounding: _Rounding, module: Any, device: Any, calls: Calls | None) -> Embedding:
    floats = module.weight.to(device)
    layout = layout_for(floats, *rounding.scheme, gated=False, any_rows=True)
    return Embedding(rounding(floats, layout), floats.dtype)


def _layout_of(experts: FloatExperts, projection: str, scheme: Scheme) -> Layout:
    return layout_for(experts.matrices(projection), *scheme, gated=projection == "gate_up_proj")


def _experts_conversion(experts: FloatExperts, rounding: _Rounding, recipe: Recipe) -> Conversion:
    scheme = rounding.scheme
    nbytes = 0
    for projection in experts.projections:
        try:
            layout = _layout_of(experts, projection, scheme)
            check_activation_format(recipe.activation_format, layout)
        except ValueError as error:
            raise ValueError(f"{experts.name}.{projection}: {error}") from None
        nbytes += experts.count * layout.expert_bytes
    return Conversion(partial(_convert_experts, rounding, recipe, experts.options()), nbytes, scheme)


def _convert_experts(
    rounding: _Rounding, recipe: Recipe, options: dict[str, Any], module: Any, device: Any, calls: Calls | None
) -> Experts:
    experts = FloatExperts("", module)
    layouts = [_layout_of(experts, projection, rounding.scheme) for projection in experts.projections]
    floats = (experts.gate_first(each, experts.matrices(each).to(device)) for each in experts.projections)
    biases = []
    for projection in experts.projections:
        bias = experts.bias(projection)
        biases.append(None if bias is None else experts.gate_first(projection, bias.to(device)))
    weights: Collection[QuantizedWeight]
    if calls is None or rounding.is_unbiased:
        weights = [rounding(next(floats), layout) for layout in layouts]
    else:
        first, second = floats
        routes = Routes(*(torch.cat(parts).to(first.device) for parts in zip(*calls, strict=True)))
        activate = partial(_activate, options, biases[0])
        weights = quantize_experts(first, second, layouts, routes, activate, options["apply_router_weight_on_input"])
    gate_up, down = weights
    return Experts(gate_up, down, gate_up_bias=biases[0], down_bias=biases[1], **options | recipe.layer_options())


def _activate(options: dict[str, Any], bias: Tensor | None, values: Tensor, expert: int) -> Tensor:
    settings = _activations.resolve(options["activation"], options.get("alpha"), options.get("limit"))
    return _activations.apply(values if bias is None else values + bias[expert], options["activation"], *settings)
