"""Inkling. Its feed-forward modules are called as they are, since shared experts take part in their routing."""

from typing import Any

from ..._decoder.convolved import AddedConvolution, BiasedAttention, ConvolvedBranches, LogScale
from ..._decoder.decoder import Layer
from ..._decoder.feed_forward import ModuleCall
from ..._decoder.passes import Heads
from .parts import Parts, require_children
from .recurrent import convolution

_LAYER = {"self_attn", "mlp", "input_layernorm", "post_attention_layernorm", "attn_sconv", "mlp_sconv"}
_PROJECTIONS = ("q_proj", "k_proj", "v_proj", "r_proj")
_ATTENTION = {*_PROJECTIONS, "o_proj", "k_sconv", "v_sconv", "q_norm", "k_norm", "rel_logits_proj"}


def _added(module: Any, parts: Parts) -> AddedConvolution:
    return AddedConvolution(parts.next_state(), convolution(module.conv1d, parts, silu=False, rounds=True))


def _attention(module: Any, norm: Any, parts: Parts) -> BiasedAttention:
    require_children(module, _ATTENTION, "its attention has")
    log_scale = None
    if not module.is_sliding and parts.config.log_scaling_n_floor is not None:
        log_scale = LogScale(parts.config.log_scaling_alpha, parts.config.log_scaling_n_floor)
        parts.has_periods = True
    q_norm = parts.norm(module.q_norm)
    relative = module.rel_logits_proj
    return BiasedAttention(
        index=parts.next_state(),
        norm=parts.norm(norm),
        projections=tuple(parts.projection(module._modules[name]) for name in _PROJECTIONS),
        key_convolution=_added(module.k_sconv, parts),
        value_convolution=_added(module.v_sconv, parts),
        by_distance=relative.proj[:, : relative.rel_extent],
        out=parts.projection(module.o_proj),
        query_heads=module.num_heads,
        key_heads=module.num_key_value_heads,
        width=module.head_dim,
        heads=Heads(q_norm.weight, module.k_norm.weight, q_norm.eps, None, module.sliding_window, module.scaling),
        log_scale=log_scale,
    )


def layer(module: Any, parts: Parts) -> Layer:
    require_children(module, _LAYER, "its layers have")
    branches = ConvolvedBranches(
        _attention(module.self_attn, module.input_layernorm, parts),
        _added(module.attn_sconv, parts),
        ModuleCall(parts.norm(module.post_attention_layernorm), parts.called(module.mlp)),
        _added(module.mlp_sconv, parts),
    )
    return Layer(branches, None, more_states=tuple(each.state for each in branches.convolutions))
