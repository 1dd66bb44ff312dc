"""The quantization config. It is imported in every vLLM process, so it uses only vLLM's stable names."""

import warnings
from typing import Any

import torch
import vllm
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig

from ..._checkpoints.engines import OURS_ONLY

NAME = "torch_marlin"
_TESTED = ("0.26", "0.35")
_METHODS = ("gptq", "awq", "auto-round", "compressed-tensors", "fp8", "mxfp8", "mxfp4", "modelopt")


def _check_engine(settings: dict[str, Any]) -> None:
    config = vllm.config.get_current_vllm_config()
    has_cache_scales = any("kv_cache" in key and value for key, value in settings.items())
    ours = getattr(config.model_config.hf_config, NAME, None) or {}
    unsupported = {
        "a save with packed embeddings": ours.get("packed_embeddings", False),
        "LoRA (--enable-lora)": config.lora_config is not None,
        "load balancing (--enable-eplb)": config.parallel_config.enable_eplb,
        "offloading (--cpu-offload-gb)": config.offload_config.uva.cpu_offload_gb > 0,
        "offloading (--offload-group-size)": config.offload_config.prefetch.offload_group_size > 0,
        "a checkpoint's scales for an FP8 cache (give --kv-cache-dtype bfloat16)": (
            has_cache_scales and config.cache_config.cache_dtype.startswith("fp8")
        ),
    }
    for feature, is_used in unsupported.items():
        if is_used:
            raise ValueError(f"quantization: {NAME} does not support {feature}")


def _ties_its_head() -> bool:
    config = vllm.config.get_current_vllm_config().model_config
    return any(getattr(each, "tie_word_embeddings", False) for each in (config.hf_config, config.hf_text_config))


class MarlinConfig(QuantizationConfig):
    def __init__(self, settings: dict[str, Any] | None = None) -> None:
        """settings: the checkpoint's `quantization_config`."""
        super().__init__()
        if not vllm.__version__.startswith(tuple(f"{version}." for version in _TESTED)):
            warnings.warn(f"{NAME} is written for vLLM {' and '.join(_TESTED)}, got {vllm.__version__}", stacklevel=2)
        method = str((settings or {}).get("quant_method")).lower().removeprefix("gpt_oss_")  # vLLM renames some
        method = method.removeprefix(OURS_ONLY)  # a save that vLLM alone would load with empty experts
        method = "modelopt" if method.startswith("modelopt") or "producer" in (settings or {}) else method
        if settings is None or method not in _METHODS:
            raise ValueError(f"quantization: {NAME} needs a checkpoint of one of {list(_METHODS)}, got {method}")
        self.settings = settings | settings.get("quantization", {}) | {"quant_method": method}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "MarlinConfig":
        return cls(config)

    @classmethod
    def override_quantization_method(cls, hf_quant_cfg: Any, user_quant: str | None, **_: Any) -> str | None:
        return NAME if user_quant == NAME else None

    @classmethod
    def get_name(cls) -> str:
        return NAME

    @classmethod
    def get_supported_act_dtypes(cls) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16, *([] if torch.cuda.is_available() else [torch.float32])]

    @classmethod
    def get_min_capability(cls) -> int:
        return 80

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    @staticmethod
    def get_checkpoint_weight_mapper() -> Any:
        """In place of vLLM's, which drops `g_idx` and with it the activation order."""
        from vllm.model_executor.models.utils import WeightsMapper

        from ._experts import without_bypassing_tensors

        if "weights_transforms" not in WeightsMapper.__dataclass_fields__:
            return WeightsMapper()
        return WeightsMapper(weights_transforms=[without_bypassing_tensors])

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
        from vllm.model_executor.layers.linear import LinearBase
        from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

        from ._experts import ExpertsMethod
        from ._head import HeadMethod
        from ._linear import LinearMethod

        if isinstance(layer, RoutedExperts):
            _check_engine(self.settings)
            return ExpertsMethod(layer, self.settings)
        if isinstance(layer, LinearBase):
            _check_engine(self.settings)
            return LinearMethod(self.settings, prefix, self.packed_modules_mapping)
        if isinstance(layer, ParallelLMHead) and not _ties_its_head():
            return HeadMethod(self.settings, prefix)
        return None
