"""The families that differ from the usual layer only in their names and their wiring."""

from typing import Any

import torch
from torch.nn.functional import softplus

from ..._decoder.blocks import Attention
from ..._decoder.decoder import Layer
from ..._decoder.feed_forward import Router
from ..._decoder.latent import LatentAttention
from ..._decoder.positions import QueryScale
from ..._decoder.products import Norm
from ..._decoder.recurrent import GatedConvolution
from ..._decoder.wiring import Normed, Shortcut, SideBySide
from . import usual
from .latent import latent_attention
from .parts import Parts, centers, require, require_children
from .recurrent import convolution, mamba


def afmoe(module: Any, parts: Parts) -> Layer:
    rotates = module.self_attn.is_local_attention
    attention = parts.attention(module.self_attn, module.input_layernorm, rotates=rotates)
    return Layer(
        Normed(attention, parts.norm(module.post_attention_layernorm)),
        Normed(parts.feed_forward(module.mlp, module.pre_mlp_layernorm), parts.norm(module.post_mlp_layernorm)),
    )


def cohere(module: Any, parts: Parts) -> Layer:
    require_children(module, {"input_layernorm", "self_attn", "mlp"}, "its layers have")
    norm = module.input_layernorm
    rotates = module.self_attn.sliding_window is not None or getattr(module.self_attn, "force_rope", False)
    attention = parts.attention(module.self_attn, norm, rotates=rotates, interleaved=rotates)
    return Layer(SideBySide(attention, parts.feed_forward(module.mlp, norm), centers(norm)), None)


def ernie(module: Any, parts: Parts) -> Layer:
    return usual.layer(module, parts, interleaved=True)


def _rotates_in_exaone(attention: Any) -> bool:
    return attention.sliding_window is None or attention.is_sliding


def exaone(module: Any, parts: Parts) -> Layer:
    return usual.layer(module, parts, rotates=_rotates_in_exaone(module.self_attn))


def exaone4(module: Any, parts: Parts) -> Layer:
    attention = parts.attention(module.self_attn, None, rotates=_rotates_in_exaone(module.self_attn))
    return Layer(
        Normed(attention, parts.norm(module.post_attention_layernorm)),
        Normed(parts.feed_forward(module.mlp, None), parts.norm(module.post_feedforward_layernorm)),
    )


def flex_olmo(module: Any, parts: Parts) -> Layer:
    return Layer(
        Normed(parts.attention(module.self_attn, None), parts.norm(module.post_attention_layernorm)),
        Normed(parts.feed_forward(module.mlp, None), parts.norm(module.post_feedforward_layernorm)),
    )


def flint(module: Any, parts: Parts) -> Layer:
    return usual.layer(module, parts, rotates=module.self_attn.sliding_window is not None)


def _router_over(linear: Any, top_k: int, scoring: str, renormalize: bool) -> Router | None:
    """None for a layer that is packed or adapted."""
    if not isinstance(linear, torch.nn.Linear) or linear._modules:
        return None
    return Router(linear.weight, top_k, linear.bias, None, scoring, renormalize, 1, 1, 1.0, False)


def hunyuan(module: Any, parts: Parts) -> Layer:
    gate = module.mlp._modules.get("gate")
    router = None if gate is None else _router_over(gate.wg, gate.top_k, "softmax", renormalize=True)
    return usual.layer(module, parts, router, rotates_first=True)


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


def llama4(module: Any, parts: Parts) -> Layer:
    """Its norm of q and k has no weight, so it may come before the rotation."""
    from ..llama4 import PackedLlama4TextMoe

    block = module.feed_forward
    router = None
    if type(block) is PackedLlama4TextMoe:  # transformers' own experts take no ids
        router = _router_over(block.router, block.top_k, "sigmoid", renormalize=False)
    attention = module.self_attn
    rotates = bool(attention.use_rope)
    layer = usual.layer(module, parts, router, rotates=rotates, interleaved=rotates)
    if attention.attn_temperature_tuning and not rotates:
        assert isinstance(layer.mixer, Attention)
        layer.mixer.query_scale = QueryScale(attention.attn_scale, attention.floor_scale, offset=1)
        parts.has_periods = True
    return layer


def _longcat_attention(module: Any, norm: Any, parts: Parts) -> LatentAttention:
    """It scales its queries and its latents by their ranks."""
    attention = latent_attention(module, norm, parts)
    attention.score_scale *= module.mla_scale_q_lora
    weight = attention.latent_norm.weight
    scaled = parts.prepared(weight.shape, weight.device, lambda: weight.float() * module.mla_scale_kv_lora)
    attention.latent_norm = Norm(scaled, attention.latent_norm.eps)
    return attention


def longcat(module: Any, parts: Parts) -> Layer:
    require(type(module.mlp.router.classifier) is torch.nn.Linear, "its router is of another kind than ours")
    first, second = (_longcat_attention(module.self_attn[i], module.input_layernorm[i], parts) for i in range(2))
    norms = module.post_attention_layernorm
    dense = (parts.mlp(module.mlps[0], norms[0]), parts.mlp(module.mlps[1], norms[1]))
    return Layer(Shortcut((first, second), dense, parts.feed_forward(module.mlp, norms[0])), None, (second.state,))


def mimo(module: Any, parts: Parts) -> Layer:
    layer = usual.layer(module, parts)
    assert isinstance(layer.mixer, Attention)
    layer.mixer.value_scale = module.self_attn.v_scale
    return layer


def nemotron(module: Any, parts: Parts) -> Layer:
    """Each layer has one branch."""
    if "conv1d" in module.mixer._modules:
        return Layer(mamba(module.mixer, module.norm, parts), None)
    if "q_proj" in module.mixer._modules:
        return Layer(parts.attention(module.mixer, module.norm), None)
    return Layer(None, parts.feed_forward(module.mixer, module.norm))


def smollm3(module: Any, parts: Parts) -> Layer:
    return usual.layer(module, parts, rotates=bool(module.self_attn.use_rope))
