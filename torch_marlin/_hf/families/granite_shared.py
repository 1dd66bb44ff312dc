"""Granite with a shared expert, which lies beside the block of experts and not in it."""

from typing import Any

from ..._decoder.decoder import Layer
from .parts import Parts


def layer(module: Any, parts: Parts) -> Layer:
    scale = module.residual_multiplier
    return Layer(
        parts.attention(module.self_attn, module.input_layernorm, scale),
        parts.feed_forward(module.block_sparse_moe, module.post_attention_layernorm, scale, shared=module.shared_mlp),
    )
