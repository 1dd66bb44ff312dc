"""The transformers quantizer: its config, and the hooks through which a `Plan` takes part in loading."""

import os
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from tqdm.auto import tqdm
from transformers import logging
from transformers.core_model_loading import WeightRenaming
from transformers.quantizers import HfQuantizer, auto
from transformers.utils.quantization_config import QuantizationConfigMixin

from .._checkpoints.files import Tensors
from .._checkpoints.folder import CONFIG_FILE, Folder, is_half_replaced
from .._checkpoints.settings import Settings, take_settings
from .._parallel import Share
from .accounting import check_top_k
from .budget import Budget
from .config import check_and_complete
from .dequantize import forget_quantization
from .experts import is_experts
from .fusing import fuse_blocks
from .layer_options import restore_layer_options
from .methods import attach_methods_and_peft, has_packed_layers
from .plan import Plan
from .prediction_layers import keep_prediction_layers
from .recipe import Recipe
from .save import NOT_FOR_TRANSFORMERS
from .summary import summary

METHOD = "torch_marlin"
_PLACE = "_marlin_place"  # a buffer that transformers puts on the device that its module is to have
_IGNORED = "_read_by_torch_marlin"


@dataclass
class Located:
    """What `torch_marlin.from_pretrained` has found out already."""

    tensors: Tensors
    files: list[Path]
    settings: Settings
    folder: Folder
    device: torch.device | None = None
    share: Share | None = None
    progress: bool = True
    gpu_memory: float | None = None
    calibration: Sequence[torch.Tensor] = ()

    def __deepcopy__(self, memo: dict[int, Any]) -> "Located":
        return self


@auto.register_quantization_config(METHOD)
class MarlinConfig(QuantizationConfigMixin):
    """The `quantization_config` for transformers' `from_pretrained`. The arguments are `torch_marlin.quantize_model`'s.

    With a `format`, weights that are stored as floats are quantized as they are read. A checkpoint that is quantized
    already needs `enable()`, and this only for its `activation_format` or `batch_invariant`. For `calibration`, use
    `torch_marlin.from_pretrained`.
    """

    def __init__(
        self,
        format: str | None = None,
        group_size: int | None = None,
        symmetric: bool = True,
        linears: bool | str = False,
        *,
        embeddings: str | Mapping[str, Any] | None = None,
        ignore: Sequence[str] = (),
        overrides: Mapping[str, str | Mapping[str, Any]] | None = None,
        search_clipping: bool = False,
        activation_format: str | None = None,
        batch_invariant: bool = False,
    ) -> None:
        self.quant_method = METHOD
        self.format, self.group_size, self.symmetric, self.linears = format, group_size, symmetric, linears
        self.ignore, self.overrides, self.search_clipping = ignore, overrides, search_clipping
        self.activation_format, self.batch_invariant = activation_format, batch_invariant
        self.embeddings = embeddings
        self._stored: dict[str, Any] | None = None  # the checkpoint's own settings
        self._found: Located | None = None
        self._recipe()

    def _recipe(self) -> Recipe:
        return Recipe(**{key: vars(self)[key] for key in Recipe.__dataclass_fields__ if key in vars(self)})

    @classmethod
    def _located(cls, recipe: Recipe, located: Located) -> "MarlinConfig":
        config = cls(**asdict(recipe))
        config._found = located
        return config

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], return_unused_kwargs: bool = False, **kwargs: Any) -> Any:
        """Takes a checkpoint's own `quantization_config` too."""
        fields = {key: value for key, value in config_dict.items() if key != "quant_method"}
        if config_dict.get("quant_method", METHOD) == METHOD:
            return super().from_dict(fields, return_unused_kwargs, **kwargs)
        return super().from_dict({}, return_unused_kwargs, _stored=dict(config_dict), **kwargs)

    def to_dict(self) -> dict[str, Any]:
        return {"quant_method": METHOD} | asdict(self._recipe())

    def get_loading_attributes(self) -> dict[str, Any]:
        """What transformers keeps of this config when the checkpoint has one of its own."""
        return asdict(self._recipe())


class _Withholding(WeightRenaming):
    """Hides stored tensors from transformers. It is emptied afterwards, since an adapter is loaded through it too."""

    def __init__(self, hidden: set[str]) -> None:
        super().__init__(_IGNORED, _IGNORED)
        self.hidden = hidden

    def rename_source_key(self, source_key: str) -> tuple[str, None]:
        return (_IGNORED if source_key in self.hidden else source_key), None


@auto.register_quantizer(METHOD)
class MarlinQuantizer(HfQuantizer):
    is_trainable = is_qat_trainable = is_compileable = True  # packed weights are frozen, and all else trains

    def __init__(self, quantization_config: MarlinConfig, **kwargs: Any) -> None:
        super().__init__(quantization_config, pre_quantized=False)  # so transformers casts the floats that it loads
        self._found, quantization_config._found = quantization_config._found, None
        self._model: Any = None
        self._folder: Folder | None = None  # if transformers has found the files
        self._plan: Plan | None = None
        self._budget: Budget | None = None
        self._restore: list[Callable[[], None]] = []
        self._on_cuda = False

    def is_serializable(self, **kwargs: Any) -> bool:
        return True

    def update_tp_plan(self, config: Any) -> Any:
        if getattr(config, "distributed_config", None) is not None:
            raise ValueError(
                "distributed_config: transformers cannot split packed layers; give torch_marlin.from_pretrained a mesh"
            )
        if getattr(config, "transformers_weights", None) == NOT_FOR_TRANSFORMERS:
            del config.transformers_weights
        check_and_complete(config)
        return config

    update_attn_implementation = update_tp_plan  # what later releases call at that point

    def update_device_map(self, device_map: Any) -> Any:
        if self._found and self._found.device:
            device_map = {"": self._found.device}
        places = (
            device_map.values()
            if isinstance(device_map, dict)
            else ["cuda"] * (bool(device_map) and torch.cuda.is_available())
        )
        self._on_cuda = any(isinstance(place, int) or str(place).startswith("cuda") for place in places)
        return device_map

    def update_dtype(self, dtype: torch.dtype) -> torch.dtype:
        if self._on_cuda and dtype == torch.float32:
            warnings.warn(
                "torch_marlin's CUDA kernels take 16-bit activations, so the model is loaded in bfloat16", stacklevel=2
            )
            return torch.bfloat16
        return dtype

    def validate_environment(self, *args: Any, device_map: Any = None, **kwargs: Any) -> None:
        places = set(map(str, device_map.values())) if isinstance(device_map, dict) else set()
        if "disk" in places or ("cpu" in places and len(places) > 1):
            raise ValueError(f"device_map: must hold the whole model on GPUs, or on the CPU, got {sorted(places)}")

    def _process_model_before_weight_loading(
        self, model: Any, checkpoint_files: list[str] | None = None, **_: Any
    ) -> None:
        check_top_k(model)
        if not checkpoint_files or not checkpoint_files[0].endswith(".safetensors"):
            raise ValueError(f"torch_marlin reads weights from safetensors files only, got {checkpoint_files}")
        if self._found:
            checkpoint_files[:] = map(str, self._found.files)
        else:
            folder = Folder(Path(os.path.commonpath([Path(file).parent for file in checkpoint_files])))
            self._folder = folder
            stored, files = self.quantization_config._stored, list(map(Path, checkpoint_files))
            config = (
                {"quantization_config": stored}
                if stored or CONFIG_FILE not in folder.files
                else folder.json(CONFIG_FILE)
            )
            tensors = Tensors.in_files(files, folder.path, folder.weight_map())
            self._found = Located(
                tensors, files, take_settings(folder, config), folder, progress=logging.is_progress_bar_enabled()
            )
        self._model = model
        # Near-ties between experts turn on the low bits of a routing bias.
        blocks = tuple(f"{name.rpartition('.')[0]}." for name, module in model.named_modules() if is_experts(module))
        keys = (name.rpartition(".")[2] for name in model.state_dict() if name.startswith(blocks))
        routing_biases = {key for key in keys if key.endswith("_bias") and not key.endswith("proj_bias")}
        model._keep_in_fp32_modules_strict = {*(model._keep_in_fp32_modules_strict or ()), *routing_biases}

    def update_weight_conversions(self, weight_conversions: list[Any], *others: Any) -> list[Any]:
        """The first hook that is shown the mapping. transformers calls it again when it loads an adapter."""
        if self._model is None or self._found is None:
            return weight_conversions
        model, found, self._model = self._model, self._found, None
        recipe = self.quantization_config._recipe()
        self._plan = plan = Plan(model, found.tensors, found.settings, weight_conversions, recipe, found.share)
        if found.calibration and not plan.converted:
            raise ValueError(f"calibration: needs weights to round, got a checkpoint that is {recipe.format} already")
        if found.gpu_memory is not None and found.device is not None:
            self._budget = Budget(plan, found.gpu_memory, found.device)
        in_float32 = model._get_dtype_plan(model.config.dtype)
        for name in plan.withheld:
            self._withhold(model, name, torch.float32 if any(each in name for each in in_float32) else None)
        for target, source in plan.ties.items():
            if {target, source} & plan.withheld:
                del model.all_tied_weights_keys[target]
        model._keys_to_ignore_on_load_unexpected = {*(model._keys_to_ignore_on_load_unexpected or ()), _IGNORED}
        passed_on = {key for target, keys in plan.passed_on.items() if target not in plan.withheld for key in keys}
        hidden = set(found.tensors.names) - passed_on
        self._restore.append(hidden.clear)
        return [_Withholding(hidden), *weight_conversions]

    def _withhold(self, model: Any, name: str, dtype: torch.dtype | None) -> None:
        """As a plain attribute, a tensor is neither loaded nor allocated, but the code that initializes finds it."""
        owner, _, key = name.rpartition(".")
        module = model.get_submodule(owner)
        table = module._parameters if key in module._parameters else module._buffers
        original, table[key] = table[key], None
        original.data = original.data.to(dtype or original.dtype)
        vars(module)[key] = original
        module.register_buffer(_PLACE, torch.empty(1, dtype=torch.uint8, device="meta"), persistent=False)

        def restore() -> None:
            table[key] = vars(module).pop(key)

        self._restore.append(restore)

    def param_element_size(self, model: Any, param_name: str, param: torch.Tensor) -> float:
        owner, _, key = param_name.rpartition(".")
        if key != _PLACE or self._plan is None:
            return param.element_size()
        if self._budget and owner in self._budget.layers:
            return 1
        if owner in self._plan.packings:
            return self._plan.packings[owner].nbytes
        return sum(self._plan.wanted[name].nbytes for name in self._plan.withheld if name.rpartition(".")[0] == owner)

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        plan, found, self._plan, self._found = self._plan, self._found, None, None
        budget, self._budget = self._budget, None
        assert plan is not None and found is not None
        while self._restore:
            self._restore.pop()()
        devices = {
            name: module._buffers.pop(_PLACE).device
            for name, module in model.named_modules()
            if _PLACE in module._buffers
        }
        bar = tqdm(
            desc="Packing", total=len(plan.packings), unit="module", disable=not (found.progress and plan.packings)
        )
        with torch.no_grad(), bar:
            plan.run(devices, found.calibration, bar.update, budget.take if budget else None)
        if budget:
            budget.finish()
        if found.share is None and model.device.type != "meta":  # the others cannot be saved
            keep_prediction_layers(model, found.tensors, found.settings, found.folder)
        folder, self._folder = self._folder, None
        if folder and (folder.has_changed() or is_half_replaced(folder.path)):
            raise RuntimeError(
                f"{folder.path}: must stay as it is while it is read, got a save meanwhile. Load it again"
            )
        vars(model.config).pop("transformers_weights", None)
        restore_layer_options(model, plan.converted)
        if not has_packed_layers(model):  # transformers' own save would name this quantizer, for floats
            forget_quantization(model)
            vars(model).pop("hf_quantizer", None)
        fuse_blocks(model)
        attach_methods_and_peft(model)
        if found.progress and plan.recipe.quantizes:
            print(summary(model), file=sys.stderr)
        return model
