"""A checkpoint's multi-token-prediction layers, which transformers' models leave out.

They are copied into host memory as they are stored, and are no part of the module tree. So they stay off the GPU, and
a save has them whatever has become of the files.
"""

import re
import tempfile
import warnings
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .._checkpoints.files import CPU, Tensors
from .._checkpoints.floats import read_stacked_fp8, scales_divide
from .._checkpoints.folder import CONFIG_FILE, Folder
from .._checkpoints.readers import choose_reader, quantized_projection, stored_shape
from .._checkpoints.settings import Settings, take_settings
from .._checkpoints.shards import ENTRY_BYTES, Shards
from .._checkpoints.stored import StoredWeight

COUNT_KEYS = ("num_nextn_predict_layers", "num_mtp_layers", "num_mtp_modules", "mtp_num_hidden_layers")
_UNDER_MTP = re.compile(r"(?:.*?\.)??mtp(?:_\w+)?\.")
_UNDER_A_LAYER = re.compile(r"((?:model\.|language_model\.|backbone\.)*layers\.(\d+)\.)(eh_proj\.)?")
_VOCABULARY_COPY = re.compile(r".*\.(?:(embed_tokens|embeddings?|embed)|head|lm_head)\.weight")
# Scales of activations and of the cache, and buffers that older exports stored.
UNNEEDED = re.compile(
    r".*[._](input_scale|input_global_scale|input_zero_point|output_scale|activation_scale|[qkv]_scale|prob_scale"
    r"|[kv]_zero_point|[kv]_proj\.[kv]_bias|kv_scale|[kv]_cache_scale|rotary_emb\.inv_freq|position_ids)"
)


def declared_count(config: Any) -> int:
    return max(getattr(config.get_text_config(), key, 0) or 0 for key in COUNT_KEYS)


def prediction_prefixes(config: Any, names: Collection[str]) -> tuple[str, ...]:
    """How the layers' stored names begin: with `mtp`, or as layers past the model's last."""
    layers = getattr(config.get_text_config(), "num_hidden_layers", 0)
    end = layers + declared_count(config)
    prefixes = set()
    for name in names:
        if match := _UNDER_MTP.match(name):
            prefixes.add(match[0])
        elif (match := _UNDER_A_LAYER.match(name)) and int(match[2]) >= layers and (match[3] or int(match[2]) < end):
            prefixes.add(match[1])
    return tuple(sorted(prefixes))


@dataclass
class PredictionLayers:
    prefixes: tuple[str, ...]
    stored: dict[str, tuple[Tensor, torch.dtype, torch.Size]]  # as bytes, since FP8 tensors do not unpickle
    settings: dict[str, Any]  # of the checkpoint's quantization
    _as_floats: tempfile.TemporaryDirectory[str] | None = field(default=None, repr=False)

    def __deepcopy__(self, memo: dict[int, Any]) -> "PredictionLayers":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return PredictionLayers, (self.prefixes, self.stored, self.settings)

    def read(self) -> tuple[dict[str, Tensor], dict[str, StoredWeight]]:
        """The floats, and the quantized weights by the names that they would have as floats."""
        values = {name: data.view(dtype).view(shape) for name, (data, dtype, shape) in self.stored.items()}
        tensors = Tensors.of(values)
        settings = Settings("quantization_config", self.settings)
        reader = choose_reader(tensors, settings)
        weights = {}
        for name, tensor in values.items():
            if projection := quantized_projection(tensors, name):
                if matrix := reader(projection, *stored_shape(tensors, projection)):
                    weights[f"{projection}.weight"] = StoredWeight([matrix], CPU)
            elif tensor.dim() == 3 and tensor.dtype == torch.float8_e4m3fn:
                experts, rows, columns = tensor.shape
                matrices = read_stacked_fp8(tensors, name, experts, rows, columns, False, scales_divide(settings))
                weights[name] = StoredWeight(matrices, CPU, stacked=True)
        floats = {name: values[name] for name in tensors.unclaimed() if not UNNEEDED.fullmatch(name)}
        for name, tensor in floats.items():
            if tensor.itemsize == 1 or tensor.dtype == torch.int32:
                raise ValueError(f"{name}: is stored quantized, but not in a way that can be read")
        return floats, weights

    def header_bytes(self) -> int:
        """At most. Stored codes can become six tensors."""
        return sum(6 * (len(name) + 24 + ENTRY_BYTES) for name in self.stored)

    def folder_of_floats(self, dtype: torch.dtype, shared: dict[str, Tensor]) -> str:
        """A checkpoint of these layers and the `shared` tensors, which is written once and lives as long as they do."""
        if self._as_floats is None:
            folder = tempfile.TemporaryDirectory(prefix="torch_marlin-mtp-")
            header_bytes = self.header_bytes() + sum(len(name) + ENTRY_BYTES for name in shared)
            with Shards(Path(folder.name), 1 << 62, header_bytes, None) as shards:
                for name, tensor in (*shared.items(), *self._floats(dtype)):
                    shards.add(name, tensor)
            self._as_floats = folder
        return self._as_floats.name

    def _floats(self, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
        floats, weights = self.read()
        yield from floats.items()
        for name, weight in weights.items():
            yield name, as_floats(weight, dtype)


def as_floats(weight: StoredWeight, dtype: torch.dtype) -> Tensor:
    """One expert at a time."""
    matrices = [StoredWeight([matrix], CPU).dequantize().to(dtype) for matrix in weight.matrices]
    return torch.stack(matrices).view(weight.shape)


def fitted_to_vocabulary(model: Any, name: str, tensor: Tensor) -> Tensor:
    """The layers' copies of the embeddings and the head follow `resize_token_embeddings`, with the model's new rows."""
    if not (match := _VOCABULARY_COPY.fullmatch(name)):
        return tensor
    own = model.get_input_embeddings() if match[1] else model.get_output_embeddings() or model.get_input_embeddings()
    rows, columns = own.weight.shape
    if tensor.shape[1:] != (columns,) or len(tensor) == rows:
        return tensor
    values = own.weight.detach() if isinstance(own.weight, Tensor) else own.weight.dequantize()
    return torch.cat((tensor[:rows], values[len(tensor) :].to(tensor)))


def prediction_layers_of(model: Any) -> PredictionLayers | None:
    """Those of the model, or of the part of it that was loaded."""
    return next((kept for module in model.modules() if (kept := vars(module).get("_prediction_layers"))), None)


def keep_prediction_layers(model: Any, tensors: Tensors, settings: Settings, folder: Folder) -> None:
    """Of the tensors, those that the model itself has claimed are not among them."""
    is_elsewhere = declared_count(model.config) and not prediction_prefixes(model.config, tensors.names)
    if is_elsewhere and (files := folder.prediction_files()):
        tensors = Tensors.in_files(files, folder.path, {})
    spare = tensors.unclaimed()
    if not (prefixes := prediction_prefixes(model.config, spare)):
        return
    stored = {}
    with torch.inference_mode(False):
        for name in spare:
            if name.startswith(prefixes):
                tensor = tensors[name].read()
                stored[name] = (tensor.flatten().view(torch.uint8).clone(), tensor.dtype, tensor.shape)
    model._prediction_layers = PredictionLayers(prefixes, stored, settings.values)


def keep_from_source(model: Any) -> None:
    """For a model that transformers loaded, from a folder or from what is now in the Hub's cache."""
    if not model.name_or_path or prediction_layers_of(model) or model.device.type == "meta":
        return
    try:
        _source_of(model).read_whole(lambda folder: keep_from_folder(model, folder))
    except (OSError, ValueError) as error:
        if declared_count(model.config):
            model._unread_source = f"{model.name_or_path!r} cannot be read ({error})"
            warnings.warn(
                "The model lacks the multi-token-prediction layers that its config declares, so saving it needs "
                f"prediction_layers=False: {model._unread_source}",
                stacklevel=5,
            )


def check_none_is_lost(model: Any) -> None:
    for module in model.modules():
        reason = vars(module).get("_unread_source")
        if reason and declared_count(module.config) and not prediction_layers_of(model):
            raise ValueError(
                "prediction_layers: must be False for a model that lacks the multi-token-prediction layers that its "
                f"config declares, got True. To keep them, load it with torch_marlin.from_pretrained: {reason}"
            )


def _source_of(model: Any) -> Folder:
    from transformers.utils.hub import cached_file

    if (path := Path(model.name_or_path).expanduser()).is_dir():
        return Folder(path)
    commit = getattr(model.config, "_commit_hash", None)
    return Folder(Path(cached_file(model.name_or_path, CONFIG_FILE, revision=commit, local_files_only=True)).parent)


def keep_from_folder(model: Any, folder: Folder) -> None:
    raw = folder.json(CONFIG_FILE)
    config = model.config.get_text_config()
    for key in ("hidden_size", "num_hidden_layers"):
        stored = (raw.get("text_config") or raw).get(key)
        if stored not in (None, getattr(config, key, stored)):
            raise ValueError(f"{folder.path / CONFIG_FILE}: {key} must be the model's, got {stored}")
    tensors = Tensors.in_files(folder.weight_files(), folder.path, folder.weight_map())
    for name, _ in model.named_parameters():  # a family may have modules of its own for them
        if name in tensors:
            tensors.claim(name, (tensors[name].dtype,), tensors[name].shape)
    keep_prediction_layers(model, tensors, take_settings(folder, raw), folder)
