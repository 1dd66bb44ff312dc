"""A folder's transformers config, and the class of its model."""

import json
import re
import tempfile
from pathlib import Path
from typing import Any

import transformers
from transformers.activations import ACT2CLS

from .._checkpoints.folder import CONFIG_FILE, GENERATION_FILE, Folder
from .._checkpoints.sizes import check_arithmetic, check_sizes
from .layer_options import CONFIG_KEY
from .merged import MERGED_KEY

_MAX_LAYERS = 4096
_COUNTS = re.compile(r"^(num|top_k$)|_(ids?|tokens|length|size|dim|heads|layers|section|embeddings)$")
_SAME_ARCHITECTURE = {"kimi_k2": "deepseek_v3"}


def _tidied(raw: dict[str, Any], path: Path) -> dict[str, Any]:
    """Spellings that people save and transformers refuses: other letter case, 2.0 for 2, and null for a default."""
    model_type = str(raw.get("model_type")).strip().lower()
    model_type = _SAME_ARCHITECTURE.get(model_type, model_type)
    if model_type not in transformers.CONFIG_MAPPING:
        raise ValueError(
            f"{path}: model_type must be one that transformers {transformers.__version__} knows, "
            f"got {raw.get('model_type')!r}"
        )
    fields = {key: value for key, value in raw.items() if key != "auto_map"} | {"model_type": model_type}
    for key in ("dtype", "torch_dtype", "hidden_act"):
        if isinstance(fields.get(key), str):
            fields[key] = fields[key].strip().lower().removeprefix("torch.")
    if isinstance(activation := fields.get("hidden_act"), str) and activation not in ACT2CLS:
        raise ValueError(f"{path}: hidden_act must be one that transformers knows, got {raw['hidden_act']!r}")
    return _typed(fields, transformers.CONFIG_MAPPING[model_type])


def _whole(value: Any) -> Any:
    if isinstance(value, list):
        return [_whole(each) for each in value]
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else value


def _typed(raw: dict[str, Any], kind: Any) -> dict[str, Any]:
    """Numbers as the config class `kind` wants them, in its parts too. What it does not declare counts something."""
    declared = getattr(kind, "__dataclass_fields__", {})
    aliases = getattr(kind, "attribute_map", {})
    names = aliases | {name: alias for alias, name in aliases.items()}
    fields = {}
    for key, value in raw.items():
        field = declared.get(key) or declared.get(names.get(key))
        annotation = str(field.type) if field else "None"
        if value is None and "None" not in annotation and key in declared:
            continue
        if isinstance(value, dict) and key in getattr(kind, "sub_configs", {}):
            has_type = value.get("model_type") in transformers.CONFIG_MAPPING
            part = transformers.CONFIG_MAPPING[value["model_type"]] if has_type else kind.sub_configs[key]
            value = _typed(value, part) if hasattr(part, "__dataclass_fields__") else value
        elif isinstance(value, dict):
            value = _with_whole_counts(value)
        elif "float" not in annotation:
            value = _whole(value)
        elif type(value) is int and not re.search(r"\bint\b", annotation):
            value = float(value)
        fields[key] = value
    return fields


def _with_whole_counts(raw: dict[str, Any]) -> dict[str, Any]:
    """For settings whose types nothing declares, such as those of the rotary embedding and of generation."""
    fields = {key: _with_whole_counts(value) if isinstance(value, dict) else value for key, value in raw.items()}
    return fields | {key: _whole(value) for key, value in fields.items() if _COUNTS.search(key)}


def check_and_complete(config: Any) -> None:
    """Whoever has read the config, and before a model is built from it."""
    check_arithmetic(config.to_dict(), CONFIG_FILE)
    text = config.get_text_config()
    if text.model_type == "minimax_m2" and (width := getattr(text, "rotary_dim", None)):  # transformers 5.17 ignores it
        text.rope_parameters.setdefault("partial_rotary_factor", width / text.head_dim)


def read_config(raw: dict[str, Any], path: Path, overrides: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The config, and those of `overrides` that are not its fields."""
    check_sizes(raw, path, _MAX_LAYERS)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, CONFIG_FILE).write_text(json.dumps(_tidied(raw, path)))
        try:
            config, others = transformers.AutoConfig.from_pretrained(folder, return_unused_kwargs=True, **overrides)
        except Exception as error:  # transformers validates with exception types of its own
            raise ValueError(f"{path}: {error}") from error
    check_and_complete(config)
    # None clears a note of ours, whether or not the config has it.
    cleared = [key for key in (CONFIG_KEY, MERGED_KEY) if overrides.get(key) is None]
    return config, {key: value for key, value in others.items() if key in overrides and key not in cleared}


def model_class(config: Any) -> Any:
    """The one that saved the checkpoint; or, if that came with its own code, transformers' for generating text."""
    for name in config.architectures or ():
        kind = getattr(transformers, str(name), None)
        if isinstance(config, getattr(kind, "config_class", None) or ()):
            return kind
    for mapping in (transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, transformers.MODEL_FOR_CAUSAL_LM_MAPPING):
        if type(config) in mapping:
            return mapping[type(config)]
    raise ValueError(
        f"{CONFIG_FILE}: architectures must name a class of transformers for {config.model_type}, "
        f"got {config.architectures}"
    )


def read_generation_config(kind: Any, config: Any, folder: Folder) -> Any:
    if GENERATION_FILE in folder.files:
        return kind.generation_config_class.from_dict(_with_whole_counts(folder.json(GENERATION_FILE)))
    try:
        return kind.generation_config_class.from_model_config(config)
    except NotImplementedError:  # as the model's own constructor expects
        return kind.generation_config_class()
