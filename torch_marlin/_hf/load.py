"""`from_pretrained`."""

import os
import re
from pathlib import Path
from typing import Any

import torch
from tqdm.auto import tqdm

from .._checkpoints.files import Tensors, check_sizes, find_folder, read_json
from .._checkpoints.readers import choose_reader
from .._checkpoints.settings import take_settings
from .._parallel import Share, check_parallel
from ..meta.checks import activation_dtypes
from .experts import require_transformers
from .plan import Planner
from .save import route_saving

# Activation and KV-cache scales, and a buffer that older exports stored.
_UNNEEDED = re.compile(r".*\.(input_scale|input_global_scale|input_zero_point|[kv]_scale|rotary_emb\.inv_freq)")


def from_pretrained(
    name_or_folder: str | os.PathLike[str],
    device: torch.device | str | None = None,
    dtype: torch.dtype | None = None,
    *,
    activation_format: str | None = None,
    batch_invariant: bool = False,
    mesh: Any = None,
    parallel: str = "expert",
    attn_implementation: str | None = None,
    revision: str | None = None,
    progress: bool = True,
) -> Any:
    """Loads a quantized causal language model as an ordinary transformers model whose weights stay packed.

    name_or_folder: a folder, or a name on the Hugging Face Hub.
    device: torch's default device unless given. Modules are read and packed there one at a time.
    dtype: of the activations and the unquantized weights. By default it is the checkpoint's, except
        that a CUDA device gets bfloat16 in place of float32.
    activation_format, batch_invariant: as in `nn.Experts`.
    mesh, parallel: as in `shard`. A rank reads only its share of the experts' codes, except with "tensor" and
        activation order, which scatters that share.

    A missing, unused or misshapen tensor raises before any weight is read.
    """
    transformers = require_transformers()
    device = torch.empty(0, device=device).device
    if dtype is not None and dtype not in activation_dtypes(device):
        raise ValueError(f"dtype: must be one of {list(activation_dtypes(device))} on {device}, got {dtype!r}")
    check_parallel(parallel)
    share = None if mesh is None else Share.of(mesh, parallel)
    folder = find_folder(name_or_folder, revision=revision)
    raw = read_json(folder / "config.json")
    tensors = Tensors.in_folder(folder)
    reader = choose_reader(tensors, take_settings(folder, raw))
    config = _config(raw, folder, len(tensors))
    dtype = dtype or (config.dtype if config.dtype in activation_dtypes(device) else torch.bfloat16)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(
            config, dtype=dtype, attn_implementation=attn_implementation, trust_remote_code=False
        ).eval()
    options = {"activation_format": activation_format, "batch_invariant": batch_invariant}
    steps = Planner(model, tensors, reader, device, options, share).steps()
    _check_all_used(tensors, config.get_text_config())

    with torch.inference_mode(False), torch.no_grad():
        for step in tqdm(steps, "Loading", unit="module", disable=not progress):
            step()
        if device.type != "meta":
            _finish(model, device)
    if (folder / "generation_config.json").is_file():
        model.generation_config = transformers.GenerationConfig.from_dict(read_json(folder / "generation_config.json"))
    model.name_or_path = model.config.name_or_path = os.fspath(name_or_folder)
    route_saving(model)
    return model


def _config(raw: dict[str, Any], folder: Path, tensor_count: int) -> Any:
    path, known = folder / "config.json", require_transformers().CONFIG_MAPPING
    check_sizes(raw, path, tensor_count)
    model_type = str(raw.get("model_type")).strip().lower()
    model_type = {"kimi_k2": "deepseek_v3"}.get(model_type, model_type)  # the same architecture
    if model_type not in known:
        raise ValueError(f"{path}: model_type must be one that transformers knows, got {raw.get('model_type')!r}")
    kind = known[model_type]
    fields = {key: value for key, value in raw.items() if key not in ("model_type", "auto_map")}
    for key in ("dtype", "torch_dtype", "hidden_act"):
        if isinstance(fields.get(key), str):
            fields[key] = fields[key].strip().lower().removeprefix("torch.")
    from transformers.activations import ACT2CLS

    if isinstance(activation := fields.get("hidden_act"), str) and activation not in ACT2CLS:
        raise ValueError(f"{path}: hidden_act must be one that transformers knows, got {raw['hidden_act']!r}")
    # A null stands for the default, unless None is a value that the field can take.
    for key, field in kind.__dataclass_fields__.items():
        if key in fields and fields[key] is None and "None" not in str(field.type):
            del fields[key]
        elif isinstance(value := fields.get(key), float) and value.is_integer() and "float" not in str(field.type):
            fields[key] = int(value)
    try:
        return kind.from_dict(fields)
    except Exception as error:  # transformers validates with exception types of its own
        raise ValueError(f"{path}: {error}") from error


def _check_all_used(tensors: Tensors, config: Any) -> None:
    layers = config.num_hidden_layers
    extra = max(getattr(config, key, 0) or 0 for key in ("num_nextn_predict_layers", "num_mtp_layers"))
    predictors = ("mtp.", *(f"model.layers.{layer}." for layer in range(layers, layers + extra)))
    tensors.check_all_used(lambda name: name.startswith(predictors) or _UNNEEDED.fullmatch(name) is not None)


def _finish(model: Any, device: torch.device) -> None:
    """Ties weights, and computes the buffers that checkpoints do not store."""
    for target, source in model.all_tied_weights_keys.items():
        (owner, _, key), (source_owner, _, source_key) = target.rpartition("."), source.rpartition(".")
        module, shared = model.get_submodule(owner), getattr(model.get_submodule(source_owner), source_key)
        own = getattr(module, key)
        if isinstance(own, torch.Tensor) and (own.is_meta or torch.equal(own, shared)):
            setattr(module, key, shared)
    for name, module in model.named_modules():
        pending = {key: buffer for key, buffer in module.named_buffers(recurse=False) if buffer.is_meta}
        for key, buffer in pending.items():
            if buffer.is_floating_point() and not list(module.parameters()):
                setattr(module, key, torch.full_like(buffer, torch.nan, device=device))
        if pending and not list(module.parameters()):
            model._init_weights(module)
        for key in pending:
            if getattr(module, key).is_meta or getattr(module, key).isnan().any():
                raise ValueError(
                    f"{name}.{key}: is not in the checkpoint, and {type(model).__name__} does not compute it"
                )
