"""`quantize_model`."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import torch
from tqdm.auto import tqdm

from .._weights.formats import find_format
from .._weights.weight import layout_for, quantize
from ..meta.experts import check_activation_format
from ..nn import Experts, Linear
from .experts import FloatExperts, has_experts, is_experts, put_in_place
from .save import route_saving

Model = TypeVar("Model", bound=torch.nn.Module)
Scheme = tuple[str, int | None, bool]  # format, group_size, symmetric
Converter = Callable[[Any], torch.nn.Module]
_ROUTER_NAMES = ("gate", "router", "shared_expert_gate")


def quantize_model(
    model: Model,
    format: str = "int4",
    group_size: int | None = None,
    symmetric: bool = True,
    linears: bool = False,
    *,
    device: torch.device | str | None = None,
    progress: bool = True,
    **options: Any,
) -> Model:
    """Replaces a transformers model's experts by `nn.Experts`, in place and one layer at a time. Returns the model.

    linears: also replace the decoder layers' linear layers by `nn.Linear`. Routers and the LM head stay.
    device: where each layer is quantized and the whole model ends up, so that a model too large for
        the GPU in 16 bits can be loaded on the CPU. By default every layer stays where it is.
    options: `activation_format` and `batch_invariant`, as in `nn.Experts`.

    Every layer's shapes and activation are checked before the first is changed.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model: must be a torch.nn.Module, got {type(model).__name__}")
    if unknown := set(options) - {"activation_format", "batch_invariant"}:
        raise TypeError(f"options: must be activation_format or batch_invariant, got {sorted(unknown)}")
    find_format(format)
    offloaded = [name for name, parameter in model.named_parameters() if parameter.is_meta]
    if 0 < len(offloaded) < len(list(model.parameters())):
        raise ValueError(f"model: every weight must be in memory, got {offloaded[0]} on the meta device")
    scheme = (format, group_size, symmetric)
    jobs = _plan(model, scheme, linears, device, options)
    if not jobs:
        state = "is quantized already" if has_experts(model) else "has none (linears=True converts linear layers)"
        raise ValueError(f"model: must have unquantized experts, but this {type(model).__name__} {state}")

    for name, convert in tqdm(jobs.items(), "Quantizing", unit="module", disable=not progress):
        try:
            put_in_place(model, name, convert(model.get_submodule(name)))
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from None
    route_saving(model)
    return model if device is None else model.to(device)


def _plan(
    model: torch.nn.Module, scheme: Scheme, linears: bool, device: Any, options: dict[str, Any]
) -> dict[str, Converter]:
    """A converter for each module's name. None of them keeps a module, and so its floats, alive."""
    jobs: dict[str, Converter] = {}
    for name, module in model.named_modules():
        if is_experts(module):
            experts = FloatExperts(name, module)
            for projection in experts.projections:
                _check(f"{name}.{projection}", experts.matrices(projection), scheme, options.get("activation_format"))
            jobs[name] = partial(_convert_experts, scheme=scheme, device=device, options=experts.options() | options)
        elif linears and _is_decoder_linear(name, module):
            _check(name, module.weight, scheme)
            jobs[name] = partial(_convert_linear, scheme=scheme, device=device, options=options)
        elif type(module).__name__.endswith("Experts") and list(module.parameters(recurse=False)):
            raise ValueError(f"{name}: must follow transformers' experts interface, got {type(module).__name__}")
    return jobs


def _is_decoder_linear(name: str, module: torch.nn.Module) -> bool:
    parts = name.split(".")
    in_layer = any(part.isdigit() for part in parts) and not any("vis" in part or "audio" in part for part in parts)
    return type(module) is torch.nn.Linear and in_layer and not any(part in _ROUTER_NAMES for part in parts)


def _check(name: str, weight: Any, scheme: Scheme, activation_format: str | None = None) -> None:
    try:
        check_activation_format(activation_format, layout_for(weight, *scheme, gated=False))
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None


def _convert_experts(module: Any, scheme: Scheme, device: Any, options: dict[str, Any]) -> Experts:
    experts = FloatExperts("", module)
    weights, biases = [], []
    for projection in experts.projections:
        floats = experts.gate_first(projection, experts.matrices(projection).to(device))
        weights.append(quantize(floats, *scheme, gated=projection == "gate_up_proj"))
        bias = experts.bias(projection)
        biases.append(None if bias is None else experts.gate_first(projection, bias.to(device)))
    return Experts(weights[0], weights[1], gate_up_bias=biases[0], down_bias=biases[1], **options)


def _convert_linear(module: Any, scheme: Scheme, device: Any, options: dict[str, Any]) -> Linear:
    bias = None if module.bias is None else module.bias.to(device)
    return Linear(quantize(module.weight.to(device), *scheme), bias, options.get("batch_invariant", False))
