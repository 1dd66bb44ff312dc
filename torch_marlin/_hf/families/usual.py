"""The usual layer: a norm and attention, then a norm and a feed-forward block, each added to the residual stream."""

from typing import Any

from ..._decoder.decoder import Layer
from .parts import Parts, require_children

_FEED_FORWARD_NAMES = ("mlp", "block_sparse_moe", "feed_forward")


def layer(module: Any, parts: Parts) -> Layer:
    name = next((name for name in _FEED_FORWARD_NAMES if name in module._modules), "")
    require_children(module, {"input_layernorm", "self_attn", "post_attention_layernorm", name}, "its layers have")
    scale = getattr(module, "residual_multiplier", 1.0)
    return Layer(
        parts.attention(module.self_attn, module.input_layernorm, scale),
        parts.feed_forward(module._modules[name], module.post_attention_layernorm, scale),
    )
