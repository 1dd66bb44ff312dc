"""vLLM's linear layers and its LM head."""

from collections.abc import Mapping, Sequence
from typing import Any

from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.linear import LinearMethodBase, UnquantizedLinearMethod
from vllm.model_executor.layers.vocab_parallel_embedding import UnquantizedEmbeddingMethod

from .._serving.checkpoint import Checkpoint
from .._serving.linear import PackedHead, PackedLinear
from .._serving.receiving import Share


class LinearMethod(PackedLinear, LinearMethodBase):
    def __init__(self, name: str, checkpoint: Checkpoint, fused: Mapping[str, Sequence[str]]) -> None:
        super().__init__(name, checkpoint, UnquantizedLinearMethod(), fused)

    def share(self, layer: Any, part: int) -> Share:
        """Where there are more ranks than key heads, several hold the same."""
        copies = getattr(layer, "num_kv_head_replicas", 1) if part else 1
        return Share(layer.tp_rank // copies, layer.tp_size // copies)

    def process_weights_after_loading(self, layer: Any) -> None:
        super().process_weights_after_loading(layer)
        if layer.quant_method is self and hasattr(layer, "_use_min_latency_gemm"):
            layer._use_min_latency_gemm = False  # DeepSeek-V3 chose this kernel for the floats that are gone


class HeadMethod(PackedHead, LinearMethodBase):
    def __init__(self, name: str, checkpoint: Checkpoint) -> None:
        has_drafts = get_current_vllm_config().speculative_config is not None
        super().__init__(name, checkpoint, UnquantizedEmbeddingMethod(), may_be_empty=has_drafts)

    def process_weights_after_loading(self, layer: Any) -> None:
        super().process_weights_after_loading(layer)
        if layer.quant_method is self._floats and hasattr(layer, "_finalize_cpu_embedding"):
            layer._finalize_cpu_embedding()  # vLLM arranges this only for a head that never had another method
