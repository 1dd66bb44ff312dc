"""A folder's transformers config, and the class of its model."""

import json
import tempfile
from pathlib import Path
from typing import Any

import transformers
from transformers.activations import ACT2CLS

from .._checkpoints.folder import CONFIG_FILE, Folder
from .._checkpoints.sizes import check_sizes

_MAX_LAYERS = 4096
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
    for key, field in transformers.CONFIG_MAPPING[model_type].__dataclass_fields__.items():
        if key in fields and fields[key] is None and "None" not in str(field.type):
            del fields[key]
        elif isinstance(value := fields.get(key), float) and value.is_integer() and "float" not in str(field.type):
            fields[key] = int(value)
    return fields


def read_config(raw: dict[str, Any], path: Path, overrides: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The config, and those of `overrides` that are not its fields."""
    check_sizes(raw, path, _MAX_LAYERS)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, CONFIG_FILE).write_text(json.dumps(_tidied(raw, path)))
        try:
            config, others = transformers.AutoConfig.from_pretrained(folder, return_unused_kwargs=True, **overrides)
        except Exception as error:  # transformers validates with exception types of its own
            raise ValueError(f"{path}: {error}") from error
    return config, {key: value for key, value in others.items() if key in overrides}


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
    if "generation_config.json" in folder.files:
        return kind.generation_config_class.from_dict(folder.json("generation_config.json"))
    try:
        return kind.generation_config_class.from_model_config(config)
    except NotImplementedError:  # as the model's own constructor expects
        return kind.generation_config_class()
