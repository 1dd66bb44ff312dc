"""The usual layer: a norm and a mixer, then a norm and a feed-forward block, each added to the residual stream."""

from typing import Any

from ..._decoder.blocks import Mixer
from ..._decoder.decoder import Layer
from ..._decoder.feed_forward import Router
from .latent import latent_attention
from .parts import Parts, require_children
from .recurrent import bailing_delta, delta_net, kimi_delta

_MIXER_NAMES = ("self_attn", "linear_attn")
_FEED_FORWARD_NAMES = ("mlp", "block_sparse_moe", "feed_forward")


def _mixer(module: Any, norm: Any, parts: Parts, scale: float, options: dict[str, Any]) -> Mixer:
    if "kv_b_proj" in module._modules:
        return latent_attention(module, norm, parts)
    if "forget_gate" in module._modules:
        return (bailing_delta if "g_proj" in module._modules else kimi_delta)(module, norm, parts)
    if "conv1d" in module._modules:
        return delta_net(module, norm, parts)
    return parts.attention(module, norm, scale, **options)


def layer(module: Any, parts: Parts, router: Router | None = None, **attention_options: Any) -> Layer:
    children = module._modules
    mixer, feed_forward = (
        next((name for name in names if name in children), "") for names in (_MIXER_NAMES, _FEED_FORWARD_NAMES)
    )
    require_children(module, {"input_layernorm", mixer, "post_attention_layernorm", feed_forward}, "its layers have")
    scale = getattr(module, "residual_multiplier", 1.0)
    return Layer(
        _mixer(children[mixer], module.input_layernorm, parts, scale, attention_options),
        parts.feed_forward(children[feed_forward], module.post_attention_layernorm, scale, router=router),
    )
