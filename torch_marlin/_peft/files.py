"""Reads an adapter's config and tensors."""

import dataclasses
import json
from pathlib import Path
from typing import Any

import peft
from huggingface_hub import hf_hub_download
from peft.mapping import PEFT_TYPE_TO_CONFIG_MAPPING
from torch import Tensor

from .._weights.weight import QuantizedWeight
from .options import check_no_target_is_a_packed_weight, check_unknown_fields
from .translate import Adapter, translated

_CONFIG_FILE = "adapter_config.json"
_LEAST_COSINE = 0.8  # of a row and its rounding. The coarsest format gives about 0.97, and unrelated rows 0
_STARTS_THAT_LEAVE_THE_WEIGHTS = ("eva", "nora", "orthogonal")  # the stored factors replace what they make


def read_adapter(model: Any, folder: str, is_trainable: bool) -> Adapter:
    """In the form in which PEFT loads it right into `model`."""
    fields = _read_fields(folder)
    kind = PEFT_TYPE_TO_CONFIG_MAPPING[fields["peft_type"]]
    known = {field.name for field in dataclasses.fields(kind) if field.init}
    check_unknown_fields({key: value for key, value in fields.items() if key not in known})
    config = kind(**{key: value for key, value in fields.items() if key in known and key != "runtime_config"})
    config.inference_mode = not is_trainable
    stored = Adapter(config, _without_packed_bases(model, peft.load_peft_weights(folder, device="cpu")))
    if kind is not peft.LoraConfig:
        return stored
    check_no_target_is_a_packed_weight(model, config)
    if config.init_lora_weights in _STARTS_THAT_LEAVE_THE_WEIGHTS:
        config.init_lora_weights = True
        config.eva_config = None
    return translated(model, stored, fields)


def _without_packed_bases(model: Any, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """With an adapter on the head or the embeddings, PEFT also saves their frozen weights, in case of new tokens."""
    kept = dict(tensors)
    packed = {name: module for name, module in model.named_modules() if isinstance(module, QuantizedWeight)}
    for name, weight in packed.items():
        owner = name.replace(".base_layer", "").removesuffix(".weight")
        if (stored := kept.pop(f"base_model.model.{owner}.base_layer.weight", None)) is None:
            continue
        if stored.shape != weight.shape or not _is_rounding_of(weight, stored):
            raise ValueError(
                f"folder: must leave the packed {owner} as it is, got an adapter that brings other weights for it, of "
                f"shape {list(stored.shape)}. Load the model with {owner} in floats"
            )
    return kept


def _is_rounding_of(weight: QuantizedWeight, floats: Tensor) -> bool:
    rounded = weight.dequantize()
    floats = floats.to(rounded)
    return bool(((rounded * floats).sum(-1) >= _LEAST_COSINE * rounded.norm(dim=-1) * floats.norm(dim=-1)).all())


def _read_fields(folder: str) -> dict[str, Any]:
    path = Path(folder, _CONFIG_FILE)
    if not path.is_file():
        if Path(folder).exists():
            raise ValueError(f"folder: must hold {_CONFIG_FILE}, got {folder!r} without one")
        try:
            path = Path(hf_hub_download(folder, _CONFIG_FILE))
        except Exception as error:  # the Hub's client has many types of its own
            raise ValueError(f"folder: must be an adapter's folder or its name on the Hub, got {folder!r}") from error
    try:
        fields = json.loads(path.read_text(encoding="utf-8"))
    except ValueError as error:
        raise ValueError(f"{path}: must be JSON: {error}") from None
    if not isinstance(fields, dict):
        raise ValueError(f"{path}: must be a JSON object, got {type(fields).__name__}")
    if (kind := str(fields.get("peft_type")).strip().upper()) not in PEFT_TYPE_TO_CONFIG_MAPPING:
        raise ValueError(f"peft_type: must be one that PEFT knows, such as 'LORA', got {fields.get('peft_type')!r}")
    fields["peft_type"] = kind
    if isinstance(fields.get("task_type"), str):
        fields["task_type"] = fields["task_type"].upper()
    if kind == "LORA":
        fields["r"] = _rank("r", fields.get("r", peft.LoraConfig.r))
        patterns = fields.get("rank_pattern") or {}
        fields["rank_pattern"] = {key: _rank("rank_pattern", value) for key, value in patterns.items()}
        fields["alpha_pattern"] = fields.get("alpha_pattern") or {}
    return fields


def _rank(argument: str, value: Any) -> int:
    """Some writers put 8.0 for 8."""
    if isinstance(value, bool) or not isinstance(value, int | float) or value <= 0 or not float(value).is_integer():
        raise ValueError(f"{argument}: a rank must be a positive whole number, got {value!r}")
    return int(value)
