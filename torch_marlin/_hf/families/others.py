"""The families that differ from the usual layer only in their names and their wiring."""

from typing import Any

from torch.nn.functional import softplus

from ..._decoder.decoder import Layer
from ..._decoder.recurrent import GatedConvolution
from ..._decoder.wiring import Normed
from . import usual
from .parts import Parts
from .recurrent import convolution, mamba


def afmoe(module: Any, parts: Parts) -> Layer:
    rotates = module.self_attn.is_local_attention
    attention = parts.attention(module.self_attn, module.input_layernorm, rotates=rotates)
    return Layer(
        Normed(attention, parts.norm(module.post_attention_layernorm)),
        Normed(parts.feed_forward(module.mlp, module.pre_mlp_layernorm), parts.norm(module.post_mlp_layernorm)),
    )


def ernie(module: Any, parts: Parts) -> Layer:
    return usual.layer(module, parts, interleaved=True)


def _rotates_in_exaone(attention: Any) -> bool:
    return attention.sliding_window is None or attention.is_sliding


def exaone(module: Any, parts: Parts) -> Layer:
    return usual.layer(module, parts, rotates=_rotates_in_exaone(module.self_attn))


def flex_olmo(module: Any, parts: Parts) -> Layer:
    return Layer(
        Normed(parts.attention(module.self_attn, None), parts.norm(module.post_attention_layernorm)),
        Normed(parts.feed_forward(module.mlp, None), parts.norm(module.post_feedforward_layernorm)),
    )


def kolibri(module: Any, parts: Parts) -> Layer:
    rotates = _rotates_in_exaone(module.self_attn)
    attention = parts.attention(module.self_attn, module.input_layernorm, rotates=rotates)
    return Layer(
        Normed(attention, parts.norm(module.post_self_attn_layernorm)),
        Normed(parts.feed_forward(module.mlp, module.post_attention_layernorm), parts.norm(module.post_mlp_layernorm)),
    )


def laguna(module: Any, parts: Parts) -> Layer:
    return usual.layer(module, parts, gate_activation=softplus)


def lara(module: Any, parts: Parts) -> Layer:
    return usual.layer(module, parts, rotates=module.block_type == "sliding_attention")


def lfm2(module: Any, parts: Parts) -> Layer:
    if module.is_attention_layer:
        attention = parts.attention(module.self_attn, module.operator_norm)
        return Layer(attention, parts.feed_forward(module.feed_forward, module.ffn_norm))
    mixer = GatedConvolution(
        index=parts.next_state(),
        norm=parts.norm(module.operator_norm),
        projection=parts.projection(module.conv.in_proj),
        convolution=convolution(module.conv.conv, parts, silu=False),
        out=parts.projection(module.conv.out_proj),
    )
    return Layer(mixer, parts.feed_forward(module.feed_forward, module.ffn_norm))


def nemotron(module: Any, parts: Parts) -> Layer:
    """Each layer has one branch."""
    if "conv1d" in module.mixer._modules:
        return Layer(mamba(module.mixer, module.norm, parts), None)
    if "q_proj" in module.mixer._modules:
        return Layer(parts.attention(module.mixer, module.norm), None)
    return Layer(None, parts.feed_forward(module.mixer, module.norm))
