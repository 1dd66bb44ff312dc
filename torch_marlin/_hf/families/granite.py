"""Granite with a shared expert, which lies beside the block of experts and not in it, and perhaps with Mamba-2."""

from typing import Any

from ..._decoder.blocks import Mixer
from ..._decoder.decoder import Layer
from . import usual
from .parts import Parts
from .recurrent import mamba


def _rotation(attention: Any, config: Any) -> dict[str, Any]:
    """With `layer_rope_theta` the decoder has a rotary module for each theta, in their order. 0 stands for none."""
    thetas = getattr(config, "layer_rope_theta", None)
    if thetas is None:
        return {}
    if not (own := thetas[attention.layer_idx]):
        return {"rotates": False}
    return {"rotation": str(sorted(set(filter(None, thetas))).index(own))}


def dense_layer(module: Any, parts: Parts) -> Layer:
    return usual.layer(module, parts, **_rotation(module.self_attn, parts.config))


def layer(module: Any, parts: Parts) -> Layer:
    scale = module.residual_multiplier
    mixer: Mixer
    if getattr(module, "mamba", None) is not None:
        mixer = mamba(module.mamba, module.input_layernorm, parts, scale)
    else:
        rotation = _rotation(module.self_attn, parts.config)
        mixer = parts.attention(module.self_attn, module.input_layernorm, scale, **rotation)
    norm = module.post_attention_layernorm
    if module.block_sparse_moe is None:
        return Layer(mixer, parts.feed_forward(module.shared_mlp, norm, scale))
    return Layer(mixer, parts.feed_forward(module.block_sparse_moe, norm, scale, shared=module.shared_mlp))
