"""vLLM's LM head: a linear layer whose rows are padded before they are split over the ranks."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from vllm.model_executor.layers.vocab_parallel_embedding import UnquantizedEmbeddingMethod

import torch_marlin as tm

from ._linear import LinearMethod, Shards


class HeadMethod(LinearMethod):
    def __init__(self, settings: dict[str, Any], prefix: str) -> None:
        super().__init__(settings, prefix or "lm_head", {})
        self._floats = UnquantizedEmbeddingMethod()
        self._dummy = None  # a random head stays in floats

    def _read(self, layer: Any, shards: Shards, device: torch.device) -> tm.QuantizedWeight:
        own = layer.shard_indices
        return tm.read_weight(
            {f"{self._prefix}.{suffix}": tensor for suffix, tensor in self._stored[shards].items()},
            self._prefix,
            (layer.org_vocab_size, layer.embedding_dim),
            self._settings,
            device=device,
            rows=slice(own.org_vocab_start_index, own.org_vocab_end_index),
        )

    def process_weights_after_loading(self, layer: Any) -> None:
        super().process_weights_after_loading(layer)
        if layer.quant_method is self._floats and hasattr(layer, "_finalize_cpu_embedding"):
            layer._finalize_cpu_embedding()  # vLLM arranges this only for a head that never had another method

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        logits = layer.packed[0](x)
        if padding := layer.num_embeddings_per_partition - logits.shape[-1]:
            logits = pad(logits, (0, padding))
        return logits if bias is None else logits + bias
