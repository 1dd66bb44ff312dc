"""`quantize_model`."""

import sys
import warnings
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from tqdm.auto import tqdm

from ..meta.checks import activation_dtypes
from .calibration import Calls, pack_in_turn
from .conversions import plan_conversions
from .experts import put_in_place
from .fusing import fuse_blocks
from .prediction_layers import keep_from_source
from .recipe import Recipe
from .summary import summary
from .texts import TokenIds, read_texts

Model = TypeVar("Model", bound=torch.nn.Module)


def quantize_model(
    model: Model,
    format: str = "int4",
    group_size: int | None = None,
    symmetric: bool = True,
    linears: bool | str = False,
    *,
    embeddings: str | Mapping[str, Any] | None = None,
    calibration: TokenIds | None = None,
    device: torch.device | str | None = None,
    progress: bool = True,
    ignore: Sequence[str] = (),
    overrides: Mapping[str, str | Mapping[str, Any]] | None = None,
    search_clipping: bool = False,
    **options: Any,
) -> Model:
    """Replaces a transformers model's experts by `nn.Experts`, in place and one layer at a time. Returns the model.

    linears: also replace the decoder layers' linear layers by `nn.Linear`. True keeps 8 bits for those that every
        token passes, and a format's name gives them that format. Routers, towers and the LM head stay, as does a
        layer that the format does not fit. `summary` tells which and why.
    embeddings: a format other than the FP4 and FP8 ones, or a dict as in `overrides`, for the embedding table and
        the LM head.
    calibration: token ids, as a tensor [texts, tokens] without padding or as lists. The model runs on them once, and
        each layer is rounded so that its errors cancel on such text.
    device: where each layer is quantized and the whole model ends up. By default every layer stays where it is.
    ignore: patterns of modules to leave in floats. "layers.0" and "*_proj" match whole parts anywhere in a
        module's name; "re:" starts a regular expression.
    overrides: from such patterns to a format, or to a dict of `format`, `group_size` and `symmetric`. The first
        match wins. A linear layer that one matches is quantized without `linears`, "lm_head" too.
    search_clipping: as in `quantize`. Calibration has a search of its own.
    options: `activation_format` and `batch_invariant`, as in `nn.Experts`.

    Every layer's shapes and activation are checked before the first is changed. After a later failure the model still
    runs, with some layers packed.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model: must be a torch.nn.Module, got {type(model).__name__}")
    if unknown := set(options) - {"activation_format", "batch_invariant"}:
        raise TypeError(f"options: must be activation_format or batch_invariant, got {sorted(unknown)}")
    recipe = Recipe(
        str(format),
        group_size,
        symmetric,
        linears,
        ignore,
        overrides,
        search_clipping,
        embeddings=embeddings,
        **options,
    )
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
    if calibration is None:
        return pack_floats(model, recipe, device, progress)
    _check_it_runs(model, device)
    return pack_floats(model, recipe, device, progress, read_texts("calibration", calibration, model.config))


def _check_it_runs(model: Any, device: torch.device | str | None) -> None:
    if not hasattr(model, "get_input_embeddings"):
        raise TypeError(f"calibration: needs a transformers model, got a {type(model).__name__}")
    place = model.device if device is None else torch.device(device)
    if place.type == "meta" or model.device.type == "meta":
        raise ValueError("calibration: needs a model with weights, got one on the meta device")
    if model.dtype not in activation_dtypes(place):
        raise ValueError(
            f"calibration: needs a model in one of {list(activation_dtypes(place))} on {place}, got {model.dtype}"
        )


def pack_floats(
    model: Model, recipe: Recipe, device: torch.device | str | None, progress: bool, texts: Sequence[Tensor] = ()
) -> Model:
    conversions = plan_conversions(model, recipe)
    sharing = defaultdict(list)  # modules whose weights are tied become one layer
    for name, module in model.named_modules():
        sharing[(type(module), *map(id, module.parameters(recurse=False)))].append(name)
    twins = {name: names for names in sharing.values() for name in names if name in conversions}
    del module
    homes = {name: next(model.get_submodule(name).parameters()).device for name in conversions}
    packed: list[str] = []

    def pack(name: str, calls: Calls | None) -> None:
        if name in packed:
            return
        try:
            layer = conversions[name].convert(model.get_submodule(name), device, calls)
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from None
        for twin in twins[name]:
            put_in_place(model, twin, layer)
            packed.append(twin)

    try:
        if texts and device is not None:
            _move_others(model, conversions, device)
        with tqdm(desc="Quantizing", total=len(conversions), unit="module", disable=not progress) as bar:
            pack_in_turn(model, list(conversions), pack, texts, bar.update)
    except BaseException as error:
        if device is not None and len(set(homes.values())) == 1:
            model.to(homes.popitem()[1])
        if not packed:
            raise
        _finish(model)
        note = (
            f"{len(packed)} of {len(conversions)} modules were packed, up to {packed[-1]}. The model still runs, "
            "torch_marlin.summary lists them, and another call packs the rest"
        )
        if type(error) is ValueError:
            raise ValueError(f"{error}. {note}") from None
        warnings.warn(f"Quantizing has stopped. {note}", stacklevel=3)
        raise
    _finish(model)
    if progress:
        print(summary(model), file=sys.stderr)
    return model if device is None else model.to(device)


def _move_others(model: torch.nn.Module, names: Collection[str], device: torch.device | str) -> None:
    """The floats that calibration runs on. Those to be packed go there one at a time."""
    for name, module in model.named_modules():
        if name not in names or isinstance(module, torch.nn.Embedding):
            module._apply(lambda tensor: tensor.to(device), recurse=False)


def _finish(model: torch.nn.Module) -> None:
    fuse_blocks(model)
    if "transformers.modeling_utils" in sys.modules:  # or else there is no model of transformers
        from .methods import attach_methods_and_peft, attach_to_larger_models

        attach_methods_and_peft(model)
        attach_to_larger_models()
    if loaded := next((module for module in model.modules() if hasattr(module, "base_model_prefix")), None):
        keep_from_source(loaded)
