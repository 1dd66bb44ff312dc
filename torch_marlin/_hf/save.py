"""`save_pretrained`."""

import json
import os
import warnings
from pathlib import Path
from typing import Any

import torch
from tqdm.auto import tqdm

from .._checkpoints.folder import CONFIG_FILE, GENERATION_FILE
from .._checkpoints.replacing import replacing
from .._checkpoints.shards import Shards
from ..nn import Experts
from .experts import require_transformers
from .layer_options import CONFIG_KEY, layer_options
from .prediction_layers import COUNT_KEYS, check_none_is_lost, prediction_layers_of
from .vocabulary import has_one_packed_weight

# As `transformers_weights` in a config, this makes transformers raise with this text. Other readers do not look there.
NOT_FOR_TRANSFORMERS = "transformers alone cannot read these experts: use torch_marlin.from_pretrained, or enable()"


def save_pretrained(
    model: Any,
    folder: str | os.PathLike[str] | None = None,
    *,
    max_shard_bytes: int = 5 << 30,
    progress: bool = True,
    prediction_layers: bool = True,
    **options: Any,
) -> None:
    """Writes a transformers model for transformers, vLLM and SGLang. `from_pretrained` gives the same bits back.

    Only the model's own files in the folder are touched, and it holds the old model or the new one, whatever happens.
    Processes that save to one folder take turns.
    prediction_layers: whether to write the multi-token-prediction layers of the checkpoint that the model came from.
    options: those of transformers' `save_pretrained`, which comes here for a model with packed layers. Of a
        `state_dict`, the floats are used, and the packed weights must be the model's.
    """
    transformers = require_transformers()
    from .export import Export

    if not isinstance(model, transformers.PreTrainedModel):
        raise TypeError(f"model: must be a transformers PreTrainedModel, got {type(model).__name__}")
    folder = options.pop("save_directory", folder)
    if not isinstance(folder, str | os.PathLike):
        raise TypeError(f"folder: must be a path, got {folder!r}")
    if getattr(model, "_hf_peft_config_loaded", False):  # transformers then saves only the adapter
        transformers.PreTrainedModel.save_pretrained(model, folder, **options)
        return
    if wrapped := [name for name, module in model.named_modules() if hasattr(module, "get_base_layer")]:
        raise ValueError(
            f"model: must have no adapter, got one in {wrapped[0]}. Save the PeftModel, or merge_and_unload it first"
        )
    for name, layer in model.named_modules():  # before the ranks part ways, so that all of them raise
        if isinstance(layer, Experts) and (layer.expert_map is not None or layer._sum_over is not None):
            raise ValueError(f"{name}: must be whole, got one rank's share of the layer")
    if prediction_layers:
        check_none_is_lost(model)
    if not options.get("is_main_process", True):
        return
    if (size := options.get("max_shard_size")) is not None:
        max_shard_bytes = transformers.utils.hub.convert_file_size_to_int(size)
    with replacing(Path(folder), model.config.model_type, options.get("variant")) as draft:
        export = Export(model, options.get("state_dict"), prediction_layers_of(model) if prediction_layers else None)
        with Shards(draft, max_shard_bytes, export.header_bytes(), options.get("variant")) as shards, torch.no_grad():
            for step in tqdm(export.steps(), "Saving", unit="module", disable=not progress):
                for name, tensor in step():
                    shards.add(name, tensor)
        _write_configs(model, export, draft, prediction_layers)
        written = [file.name for file in draft.iterdir()]
    if options.get("push_to_hub"):
        _push(Path(folder).expanduser(), written, options)


def _write_configs(model: Any, export: Any, draft: Path, prediction_layers: bool) -> None:
    config = json.loads(model.config.to_json_string())
    for holder in (config, config.get("text_config") or {}):
        holder.pop("quantization_config", None)
        holder.pop(CONFIG_KEY, None)
        if has_one_packed_weight(model) and "tie_word_embeddings" in holder:
            holder["tie_word_embeddings"] = True
        if not prediction_layers:
            holder |= {key: 0 for key in COUNT_KEYS if key in holder}
    if own := layer_options(model):
        config[CONFIG_KEY] = own
    config |= {"architectures": [type(model).__name__], "dtype": str(model.dtype).removeprefix("torch.")}
    if settings := export.settings():
        config["quantization_config"] = settings
    if reason := export.unreadable_by_transformers():
        config["transformers_weights"] = NOT_FOR_TRANSFORMERS
        warnings.warn(
            f"transformers alone cannot load this {model.config.model_type} checkpoint, and will refuse it: {reason}. "
            "Open it with torch_marlin.from_pretrained, or after torch_marlin.integrations.transformers.enable().",
            stacklevel=3,
        )
    (draft / CONFIG_FILE).write_text(json.dumps(config, indent=2))
    if model.can_generate():
        (draft / GENERATION_FILE).write_text(model.generation_config.to_json_string())


def _push(folder: Path, files: list[str], options: dict[str, Any]) -> None:
    from huggingface_hub import HfApi

    api = HfApi(token=options.get("token"))
    repo = api.create_repo(options.get("repo_id", folder.name), private=options.get("private"), exist_ok=True).repo_id
    chosen = {key: options[key] for key in ("commit_message", "create_pr") if key in options}
    api.upload_folder(repo_id=repo, folder_path=folder, allow_patterns=files, **chosen)


def _Routed() -> None:
    """Whole-model pickles of release 0.1.0 call this, just before the model gets its state."""
    from .methods import attach_to_larger_models

    attach_to_larger_models()
