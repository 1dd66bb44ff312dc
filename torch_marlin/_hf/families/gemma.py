"""Gemma: a norm before and after each branch, and in Gemma-4 experts beside a dense block."""

from typing import Any

from ..._decoder.blocks import Block
from ..._decoder.decoder import Layer
from ..._decoder.feed_forward import Moe, Router
from ..._decoder.products import Norm
from ..._decoder.wiring import Normed, Parallel
from .parts import Parts, eps_of, require


def _experts(module: Any, parts: Parts) -> Moe:
    router = module.router
    weight = (router.proj._parameters | router.proj._buffers).get("weight")
    require(weight is not None and weight.dtype == parts.dtype, "its router is of another kind than ours")
    gains = parts.prepared(router.scale.shape, weight.device, lambda: router.scale.float() * router.scalar_root_size)
    rule = Router(weight, parts.config.top_k_experts, router.proj.bias, None, "softmax", True, 1, 1, 1.0, False)
    moe = Moe(parts.norm(module.pre_feedforward_layernorm_2), rule, module.experts)
    moe.router_norm = Norm(gains, eps_of(router.norm))
    moe.expert_scales = router.per_expert_scale
    return parts.with_adapters(moe)


def layer_of_gemma3(module: Any, parts: Parts) -> Layer:
    attention = parts.attention(module.self_attn, module.input_layernorm)
    feed_forward = parts.mlp(module.mlp, module.pre_feedforward_layernorm)
    return Layer(
        Normed(attention, parts.norm(module.post_attention_layernorm)),
        Normed(feed_forward, parts.norm(module.post_feedforward_layernorm)),
    )


def layer(module: Any, parts: Parts) -> Layer:
    require(not module.hidden_size_per_layer_input, "its layers have embeddings of their own")
    require(not parts.config.num_kv_shared_layers, "its layers share their keys")
    attention = parts.attention(module.self_attn, module.input_layernorm)
    feed_forward: Block = parts.mlp(module.mlp, module.pre_feedforward_layernorm)
    if module.enable_moe_block:
        feed_forward = Parallel(
            Normed(feed_forward, parts.norm(module.post_feedforward_layernorm_1)),
            Normed(_experts(module, parts), parts.norm(module.post_feedforward_layernorm_2)),
        )
    return Layer(
        Normed(attention, parts.norm(module.post_attention_layernorm)),
        Normed(feed_forward, parts.norm(module.post_feedforward_layernorm), module.layer_scalar),
    )
