"""Granite with a shared expert, which lies beside the block of experts and not in it, and perhaps with Mamba-2."""

from typing import Any

from ..._decoder.blocks import Mixer
from ..._decoder.decoder import Layer
from .parts import Parts
from .recurrent import mamba


def layer(module: Any, parts: Parts) -> Layer:
    scale = module.residual_multiplier
    mixer: Mixer
    if getattr(module, "mamba", None) is not None:
        mixer = mamba(module.mamba, module.input_layernorm, parts, scale)
    else:
        mixer = parts.attention(module.self_attn, module.input_layernorm, scale)
    norm = module.post_attention_layernorm
    if module.block_sparse_moe is None:
        return Layer(mixer, parts.feed_forward(module.shared_mlp, norm, scale))
    return Layer(mixer, parts.feed_forward(module.block_sparse_moe, norm, scale, shared=module.shared_mlp))
