"""The quantization config. It is imported in every SGLang process, so the rest is imported only when one is made."""

from typing import Any

import torch
from sglang.srt.layers.quantization.base_config import QuantizationConfig

from .._serving.checkpoint import NAME, Checkpoint


class MarlinConfig(QuantizationConfig):
    """SGLang rewrites some checkpoints' settings and misses others, so `_loading` reads them from the files."""

    def __init__(self) -> None:
        from ._loading import add_hooks

        super().__init__()
        self.checkpoint: Checkpoint | None = None
        self.model_config: Any = None
        add_hooks()

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "MarlinConfig":
        return cls()

    @classmethod
    def override_quantization_method(cls, hf_quant_cfg: Any, user_quant: str | None) -> str | None:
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

    def get_scaled_act_names(self) -> list[str]:
        return []

    def can_fuse_shared_expert(self) -> bool:
        return False

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        from sglang.srt.layers.linear import LinearBase
        from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
        from sglang.srt.layers.quantization.unquant import UnquantizedLinearMethod
        from sglang.srt.layers.vocab_parallel_embedding import ParallelLMHead

        from ._experts import ExpertsMethod
        from ._linear import READ_AS_FLOATS, HeadMethod, LinearMethod

        if self.checkpoint is None:
            raise RuntimeError(f"{prefix}: SGLang builds this model past the hook in which {NAME} checks its loading")
        configs = (self.model_config.hf_config, self.model_config.hf_text_config)
        if isinstance(layer, FusedMoE):
            return ExpertsMethod(self.checkpoint, self.model_config.hf_text_config)
        if isinstance(layer, LinearBase):
            if prefix.rpartition(".")[2] in READ_AS_FLOATS:
                return UnquantizedLinearMethod()
            return LinearMethod(prefix, self.checkpoint, self.model_config.hf_text_config)
        if isinstance(layer, ParallelLMHead) and not any(getattr(each, "tie_word_embeddings", 0) for each in configs):
            return HeadMethod(prefix, self.checkpoint, may_be_empty=self.model_config.is_draft_model)
        return None
