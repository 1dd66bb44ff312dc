"""Makes a module of a model's first multi-token-prediction layer, which until now was bytes in host memory.

No config says reliably which kind of layer it is. It is the kind of the model's last layer that has the same tensors.
"""

import copy
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._checkpoints.stored import StoredWeight
from ..._weights.weight import QuantizedWeight, quantize
from ...nn import Experts, Linear
from ..experts import FloatExperts, is_experts, is_float_linear
from ..families import last_norm
from ..prediction_layers import PredictionLayers, as_floats, prediction_layers_of
from ..routers import ROUTER_NAMES
from ..swaps import original_class
from ..vocabulary import table_like
from ..wrappers import decoder_layers

Stored = Mapping[str, Tensor | StoredWeight]

_COPIES = re.compile(r"(embed_tokens|shared_head\.head)\.weight")  # of the model's own


class Naming(NamedTuple):
    """The stored names of the parts, after their common prefix."""

    embedding_norm: str
    hidden_norm: str
    join: str
    norm: str
    layers: tuple[str, ...]


_NAMINGS = (
    Naming("pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "norm", ("layers.0.",)),  # Qwen
    Naming("enorm", "hnorm", "eh_proj", "shared_head.norm", ("",)),  # GLM and DeepSeek
    Naming("0.enorm", "0.hnorm", "0.eh_proj", "1.final_layernorm", ("0.", "1.")),  # Nemotron
)


def naming_of(model: Any, kept: PredictionLayers) -> tuple[str, Naming]:
    """With the prefix."""
    for name in sorted(kept.stored, key=len):
        for naming in _NAMINGS:
            prefix = name.removesuffix(f"{naming.hidden_norm}.weight")
            if prefix != name and f"{prefix}{naming.norm}.weight" in kept.stored:
                return prefix, naming
    raise ValueError(
        "drafter: 'mtp' knows the layers of Qwen, GLM, DeepSeek, Nemotron and Inkling, got those of a "
        f"{model.config.model_type}, with tensors such as {min(kept.stored, key=len)}"
    )


def _under(stored: Stored, prefix: str) -> dict[str, Tensor | StoredWeight]:
    return {name.removeprefix(prefix): value for name, value in stored.items() if name.startswith(prefix)}


def _floats(value: Tensor | StoredWeight, dtype: torch.dtype) -> Tensor:
    return value.to(dtype) if isinstance(value, Tensor) else as_floats(value, dtype)


def _matrices(stored: Stored, experts: FloatExperts, projection: str) -> list[Tensor | StoredWeight]:
    """The stack as the module holds it; or for each expert its matrices, the gate's first."""
    if projection in stored:
        parts = [stored[projection]]
        shape = getattr(experts.module, projection).shape
    else:
        words = ("gate_proj", "up_proj") if projection == "gate_up_proj" else (projection,)
        names = [f"{expert}.{word}.weight" for expert in range(experts.count) for word in words]
        if missing := next((name for name in names if name not in stored), None):
            raise ValueError(f"drafter: 'mtp' needs all its experts, got none for {experts.name}.{missing}")
        parts = [stored[name] for name in names]
        _, rows, columns = experts.matrices(projection).shape
        shape = (rows // len(words), columns)
    if wrong := next((part.shape for part in parts if part.shape != shape), None):
        raise ValueError(f"drafter: 'mtp' needs {experts.name}.{projection} of {list(shape)}, got {list(wrong)}")
    return parts


def _stacked(parts: list[Tensor | StoredWeight], like: Tensor, table: Tensor) -> Tensor:
    stack = torch.empty(like.shape, dtype=table.dtype, device=table.device)
    for place, part in zip(stack.view(len(parts), *parts[0].shape), parts, strict=True):
        place.copy_(_floats(part, table.dtype))
    return stack


def _packed(
    parts: list[Tensor | StoredWeight], floats: Tensor, like: QuantizedWeight, table: Tensor
) -> QuantizedWeight:
    """In its stored format, or else in that of the model's own experts."""
    matrices = [matrix for part in parts if isinstance(part, StoredWeight) for matrix in part.matrices]
    formats = {(matrix.format, matrix.group_size) for matrix in matrices}
    if len(formats) == 1 and not any(isinstance(part, Tensor) for part in parts):
        return StoredWeight(matrices, table.device, stacked=True, gated=len(matrices) > len(floats)).read()
    scheme = (like.format, like.group_size, not like._layout.has_zeros)
    return quantize(_stacked(parts, floats, table), *scheme, gated=like.gated)


def _load_experts(layer: Any, experts: FloatExperts, stored: Stored, like: Any, table: Tensor) -> None:
    module = experts.module
    if module.has_bias or module.is_transposed or not module.is_concatenated:
        raise ValueError(f"drafter: 'mtp' needs experts of plain matrices, got a {type(module).__name__}")
    parts = {projection: _matrices(stored, experts, projection) for projection in experts.projections}
    packed = next((each for each in like.modules() if isinstance(each, Experts)), None)
    if packed is None:
        for projection, own in parts.items():
            stack = _stacked(own, getattr(module, projection), table)
            setattr(module, projection, torch.nn.Parameter(stack, requires_grad=False))
        return
    pairs = zip(parts.items(), (packed.gate_up, packed.down), strict=True)
    gate_up, down = (_packed(own, getattr(module, projection), each, table) for (projection, own), each in pairs)
    layer.set_submodule(experts.name, Experts(gate_up, down, **experts.options()))


def _load(root: Any, stored: Stored, table: Tensor, like: Any = None) -> Any:
    """Fills a module that is on the meta device. like: the model's own of this kind."""
    dtypes = (
        {} if like is None else {key: each.dtype for key, each in (*like.named_parameters(), *like.named_buffers())}
    )
    stacks = [FloatExperts(name, module) for name, module in root.named_modules() if is_experts(module)]
    inside = tuple(f"{experts.name}." for experts in stacks)
    empties = {key: each for key, each in root.state_dict().items() if not key.startswith(inside)}
    values = {}
    for key, empty in empties.items():
        if key not in stored or stored[key].shape != empty.shape:
            given = list(stored[key].shape) if key in stored else "none"
            raise ValueError(f"drafter: 'mtp' needs {key} of the shape {list(empty.shape)}, got {given}")
        values[key] = _floats(stored[key], dtypes.get(key, table.dtype)).to(table.device, copy=True)
    root.load_state_dict(values, assign=True, strict=False)
    for name, module in list(root.named_modules()):
        weight = stored.get(f"{name}.weight")
        is_projection = is_float_linear(module) and name.rpartition(".")[2] not in ROUTER_NAMES
        if is_projection and isinstance(weight, StoredWeight) and module.out_features % 8 == 0:
            root.set_submodule(name, Linear(StoredWeight(weight.matrices, table.device).read(), module.bias))
    for experts in stacks:
        _load_experts(root, experts, _under(stored, f"{experts.name}."), like, table)
    return root


def _keys(names: Any) -> set[str]:
    return {re.sub(r"(^|\.)experts\..*", r"\1experts", name) for name in names if not _COPIES.fullmatch(name)}


def _layer_like(model: Any, stored: Stored) -> tuple[int, Any]:
    """The index of the model's layer that it is like, and an empty one of that kind."""
    config = copy.deepcopy(model.config.get_text_config())
    wanted = _keys(stored)
    nearest: set[str] | None = None
    for index, like in reversed(list(enumerate(decoder_layers(model)))):
        with torch.device("meta"):
            layer = original_class(like)(config, index)
        if not (others := wanted ^ _keys(layer.state_dict())):
            return index, layer
        nearest = others if nearest is None or len(others) < len(nearest) else nearest
    names = ", ".join(sorted(nearest or ())[:5])
    raise ValueError(f"drafter: 'mtp' needs a layer with the tensors of one of the model's, got one apart by {names}")


class PredictionModule(torch.nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        kept = prediction_layers_of(model)
        assert kept is not None
        prefix, naming = naming_of(model, kept)
        floats, weights = kept.read()
        stored = _under({**floats, **weights}, prefix)
        table = table_like(model)
        hidden = table.shape[1]
        norm = last_norm(model)
        self.embedding_norm = copy.deepcopy(norm)
        self.hidden_norm = copy.deepcopy(norm)
        self.norm = copy.deepcopy(norm)
        self.join = torch.nn.Linear(2 * hidden, hidden, bias=False, device="meta")
        own: dict[str, Tensor | StoredWeight] = {}
        for part, name in zip(naming._fields[:4], naming, strict=False):
            if f"{name}.weight" not in stored:
                raise ValueError(f"drafter: 'mtp' needs the tensor {prefix}{name}.weight, got a checkpoint without it")
            own[f"{part}.weight"] = stored.pop(f"{name}.weight")
        _load(self, own, table)

        self.likes: list[int] = []  # for each layer, the index of one of the model's that is of its kind
        self.layers = torch.nn.ModuleList()
        for layer_prefix in naming.layers:
            tensors = _under(stored, layer_prefix)
            index, layer = _layer_like(model, tensors)
            self.likes.append(index)
            self.layers.append(_load(layer, tensors, table, decoder_layers(model)[index]))
        self.eval().requires_grad_(False)
