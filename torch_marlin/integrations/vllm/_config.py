"""The quantization config. It is imported in every vLLM process, so it uses only vLLM's stable names."""

from typing import Any

import torch
import vllm
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig

from .._serving.checkpoint import NAME, Checkpoint, checked_settings, refuse, refuse_packed_embeddings, warn_if_untested

TESTED = ("0.26", "0.35", "0.36")


def _checked(settings: dict[str, Any]) -> Checkpoint:
    """Raises for what the engine is set to do and we cannot."""
    from ._loading import check_loading

    check_loading()
    config = vllm.config.get_current_vllm_config()
    checkpoint = Checkpoint(settings, is_dummy=config.load_config.load_format == "dummy")
    refuse_packed_embeddings(config.model_config.hf_config)
    refuse(
        {
            "LoRA (--enable-lora)": config.lora_config is not None,
            "load balancing (--enable-eplb)": config.parallel_config.enable_eplb,
            "offloading (--cpu-offload-gb)": config.offload_config.uva.cpu_offload_gb > 0,
            "offloading (--offload-group-size)": config.offload_config.prefetch.offload_group_size > 0,
            "a checkpoint's scales for an FP8 cache (give --kv-cache-dtype bfloat16)": (
                checkpoint.has_cache_scales and config.cache_config.cache_dtype.startswith("fp8")
            ),
        }
    )
    return checkpoint


def _ties_its_head() -> bool:
    config = vllm.config.get_current_vllm_config().model_config
    return any(getattr(each, "tie_word_embeddings", False) for each in (config.hf_config, config.hf_text_config))


class MarlinConfig(QuantizationConfig):
    def __init__(self, settings: dict[str, Any] | None = None) -> None:
        """settings: the checkpoint's `quantization_config`."""
        super().__init__()
        warn_if_untested("vLLM", vllm.__version__, TESTED)
        self.settings = checked_settings(settings)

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
        from ._linear import HeadMethod, LinearMethod

        if isinstance(layer, RoutedExperts):
            return ExpertsMethod(layer, _checked(self.settings))
        if isinstance(layer, LinearBase):
            return LinearMethod(prefix, _checked(self.settings), self.packed_modules_mapping)
        if isinstance(layer, ParallelLMHead) and not _ties_its_head():
            return HeadMethod(prefix, _checked(self.settings))
        return None
