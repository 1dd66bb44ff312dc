"""`save_pretrained`."""

import json
import os
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from tqdm.auto import tqdm

from .._checkpoints.writer import Shards, describe, encode, replacing
from .._weights.plain import Plain
from ..nn import Experts, Linear
from .experts import FloatExperts, is_experts, require_transformers
from .names import saved_name, saved_projections

Projection = tuple[str, Plain | Tensor, Tensor | None]  # its name, weight and bias


def save_pretrained(
    model: Any, folder: str | os.PathLike[str], *, max_shard_bytes: int = 5 << 30, progress: bool = True
) -> None:
    """Writes a transformers model in the compressed-tensors format. `from_pretrained` gives the same bits back.

    The folder is complete or unchanged, whatever happens. Other files in it, such as a tokenizer, stay.
    """
    if not isinstance(model, require_transformers().PreTrainedModel):
        raise TypeError(f"model: must be a transformers PreTrainedModel, got {type(model).__name__}")
    schemes: dict[str, dict[str, Any]] = {}
    unquantized: list[str] = []
    with replacing(Path(folder)) as draft:
        shards = Shards(draft, max_shard_bytes)
        for name, module in tqdm(list(model.named_modules()), "Saving", unit="module", disable=not progress):
            stored = saved_name(name, model.config.model_type)
            projections = _projections(stored, module, model.config.model_type)
            for own_name, weight, bias in projections or ():
                if isinstance(weight, Plain):
                    tensors, schemes[own_name] = encode(own_name, weight)
                else:
                    tensors = {"weight": weight}
                    unquantized.append(own_name)
                for suffix, tensor in (tensors if bias is None else tensors | {"bias": bias}).items():
                    shards.add(f"{own_name}.{suffix}", tensor)
            if projections is None:
                for key, tensor in _own_tensors(model, name, module):
                    shards.add(f"{stored}.{key}".lstrip("."), tensor)
                if getattr(getattr(module, "weight", None), "ndim", None) == 2:
                    unquantized += dict.fromkeys((stored, name))
        shards.finish()
        config = json.loads(model.config.to_json_string())
        config |= {"architectures": [type(model).__name__], "dtype": str(model.dtype).removeprefix("torch.")}
        if schemes:
            config["quantization_config"] = describe(schemes, unquantized)
        (draft / "config.json").write_text(json.dumps(config, indent=2))
        if model.can_generate():
            (draft / "generation_config.json").write_text(model.generation_config.to_json_string())


def route_saving(model: Any) -> None:
    """transformers' own method would write files that it then loads with random experts."""
    if hasattr(model, "save_pretrained"):
        model.save_pretrained = partial(save_pretrained, model)


def _own_tensors(model: Any, name: str, module: torch.nn.Module) -> Iterator[tuple[str, Tensor]]:
    for key, tensor in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
        source = model.all_tied_weights_keys.get(f"{name}.{key}")
        if key not in module._non_persistent_buffers_set and not (source and model.get_parameter(source) is tensor):
            yield key, tensor


def _projections(name: str, module: torch.nn.Module, model_type: str) -> Iterator[Projection] | None:
    if isinstance(module, Linear):
        return iter([(name, module.weight._plain(slice(1)), module.bias)])
    if isinstance(module, Experts):
        if module.expert_map is not None or module._sum_over is not None:
            raise ValueError(f"{name}: must be whole, got one rank's share of the layer")
        return _packed_experts(name, module, saved_projections(module.gate_up.gated, model_type))
    if is_experts(module):
        experts = FloatExperts(name, module)
        return _float_experts(experts, saved_projections(experts.gated, model_type))
    return None


def _halves(plain: Plain) -> list[Plain]:
    rows = plain.codes.shape[1] // 2
    halves = [replace(plain, g_idx=None).map(lambda tensor, at=at: tensor[:, at : at + rows]) for at in (0, rows)]  # type: ignore[misc]
    if plain.g_idx is None:
        return halves
    return [replace(halves[0], g_idx=plain.g_idx[:, :1]), replace(halves[1], g_idx=plain.g_idx[:, -1:])]


def _packed_experts(name: str, layer: Experts, words: tuple[str, ...]) -> Iterator[Projection]:
    for expert in range(layer.num_experts):
        gate_up, down = (weight._plain(slice(expert, expert + 1)) for weight in (layer.gate_up, layer.down))
        weights = [*(_halves(gate_up) if layer.gate_up.gated else [gate_up]), down]
        first = len(words) - 1
        biases = [None] * first if layer.gate_up_bias is None else list(layer.gate_up_bias[expert].chunk(first))
        down_bias = None if layer.down_bias is None else layer.down_bias[expert]
        yield from zip([f"{name}.{expert}.{word}" for word in words], weights, [*biases, down_bias], strict=True)


def _float_experts(experts: FloatExperts, words: tuple[str, ...]) -> Iterator[Projection]:
    weights = [part for key in experts.projections for part in experts.parts(key, experts.matrices(key))]
    biases = [
        part
        for key in experts.projections
        if (bias := experts.bias(key)) is not None
        for part in experts.parts(key, bias)
    ]
    for expert in range(len(weights[0])):
        for index, word in enumerate(words):
            yield f"{experts.name}.{expert}.{word}", weights[index][expert], biases[index][expert] if biases else None
