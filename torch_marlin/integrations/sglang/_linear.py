"""SGLang's linear layers and its LM head."""

from typing import Any

from sglang.srt.distributed.utils import get_group_rank_size
from sglang.srt.layers.quantization.base_config import LinearMethodBase
from sglang.srt.layers.quantization.unquant import UnquantizedEmbeddingMethod, UnquantizedLinearMethod
from torch import Tensor

from .._serving.checkpoint import Checkpoint
from .._serving.linear import ROUTERS, PackedHead, PackedLinear
from .._serving.receiving import Share
from ._padding import naming_the_padding

# SGLang's models read or join these layers' weights themselves, so quantized ones are expanded as they load.
READ_AS_FLOATS = (*ROUTERS, "q_a_proj", "kv_a_proj_with_mqa", "fused_qkv_a_proj_with_mqa", "kv_b_proj")
FUSED = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
    "in_proj_ba": ("in_proj_b", "in_proj_a"),
}


class LinearMethod(PackedLinear, LinearMethodBase):
    def __init__(self, name: str, checkpoint: Checkpoint, text_config: Any) -> None:
        super().__init__(name, checkpoint, UnquantizedLinearMethod(), FUSED)
        self._text_config = text_config

    def process_weights_after_loading(self, layer: Any) -> None:
        with naming_the_padding(self._text_config):
            super().process_weights_after_loading(layer)

    def share(self, layer: Any, part: int) -> Share:
        if part >= getattr(layer, "num_column_parallel", part + 1):  # the later parts are whole on every rank
            return Share()
        if part and hasattr(layer, "kv_tp_group"):  # where there are more ranks than key heads, several hold the same
            rank, ranks = get_group_rank_size(layer.kv_tp_group)
            return Share(rank // layer.num_kv_head_replicas, ranks // layer.num_kv_head_replicas)
        return Share(*get_group_rank_size(layer.tp_group))

    def apply_into(self, layer: Any, x: Tensor, output: Tensor, bias: Tensor | None = None) -> Tensor:
        return output.copy_(self.apply(layer, x, bias))


class HeadMethod(PackedHead, LinearMethodBase):
    def __init__(self, name: str, checkpoint: Checkpoint, may_be_empty: bool) -> None:
        super().__init__(name, checkpoint, UnquantizedEmbeddingMethod(), may_be_empty)
