"""A decoder of transformers, computed from its modules' tensors and settings by our ops."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..._attention import Heads, LayerCache, Rotation
from ..._cuda.attention.decode_attention import attention_kernels
from ..._cuda.attention.heads import HeadSettings
from ..._cuda.gemm.rms_norm import RmsNorm
from ..._hf.fusing import PROJECTIONS
from ..._hf.routers import Rule
from ..._runtime.spec import Spec
from ..._runtime.target import Target
from ..._warm_up import kernels_of
from ...nn import Experts
from ..products import eps_of, norm_options, normalize, product_kernels, project, project_three

Attend = Callable[[Tensor, Tensor, Tensor, Heads], Tensor]
SHARED_EXPERTS = ("shared_experts", "shared_expert")


@dataclass(frozen=True)
class Layer:
    """What its modules do not say outright."""

    window: int | None
    block: str  # the feed-forward module's name
    router: str | None = None  # None: the block is called as it is
    rule: Rule | None = None


@dataclass(frozen=True)
class Decoder:
    layers: tuple[Layer, ...]
    angles: int  # of RoPE


def embed(model: Any, ids: Tensor) -> Tensor:
    x, multiplier = model.get_input_embeddings()(ids), getattr(model.get_decoder(), "embedding_multiplier", 1)
    return x if multiplier == 1 else x * multiplier


def logits_of(model: Any, x: Tensor) -> Tensor:
    logits = project(model.get_output_embeddings(), x, model.get_decoder().norm)
    scaling = getattr(model.config.get_text_config(), "logits_scaling", 1)
    return logits if scaling == 1 else logits / scaling


def head_norms(attention: Any) -> list[Any]:
    norms = (attention._modules.get(name) for name in ("q_norm", "k_norm"))
    return [None if isinstance(norm, torch.nn.Identity) else norm for norm in norms]


def _heads(attention: Any, rotation: Rotation, dtype: torch.dtype) -> Heads:
    norms = head_norms(attention)
    q_norm, k_norm = (None if norm is None else norm.weight.to(dtype) for norm in norms)
    eps = next((eps_of(norm) for norm in norms if norm is not None), 0.0)
    return Heads(*rotation, q_norm, k_norm, eps, getattr(attention, "sinks", None), attention.scaling)


def run_attention(module: Any, x: Tensor, rotation: Rotation, attend: Attend) -> Tensor:
    """x: [B, T, hidden], the residual stream."""
    attention = module.self_attn
    heads = _heads(attention, rotation, x.dtype)
    projected = project_three([attention._modules[name] for name in PROJECTIONS], x, module.input_layernorm)
    q, k, v = (each.unflatten(2, (-1, attention.head_dim)) for each in projected)
    scale = getattr(module, "residual_multiplier", 1.0)
    return project(attention.o_proj, attend(q, k, v, heads).flatten(2), residual=x, scale=scale)


def run_block(module: Any, layer: Layer, x: Tensor) -> Tensor:
    block, norm = module._modules[layer.block], module.post_attention_layernorm
    scale = getattr(module, "residual_multiplier", 1.0)
    if layer.rule is None:
        y = block(normalize(norm, x))
        return torch.add(x, y[0] if isinstance(y, tuple) else y, alpha=scale)
    residual, experts = x.flatten(0, 1), block.experts
    options = norm_options(norm, x.dtype)
    ids, weights, _, tokens = layer.rule.route(block._modules[layer.router], residual, scale, **options)
    for name in SHARED_EXPERTS:
        if (shared := block._modules.get(name)) is not None:
            y, gate = shared(tokens), block._modules.get("shared_expert_gate")
            residual = torch.add(residual, y if gate is None else gate(tokens).sigmoid() * y, alpha=scale)
    if type(experts) is Experts:
        return experts(tokens, ids, weights, residual=residual).view(x.shape)
    return (residual + experts(tokens, ids.long(), weights.to(x.dtype))).view(x.shape)


def run_step(
    model: Any, decoder: Decoder, caches: list[LayerCache], rotation: Rotation, x: Tensor, positions: Tensor
) -> Tensor:
    """All layers, for new tokens from `positions` on."""

    def attend(cache: LayerCache, q: Tensor, k: Tensor, v: Tensor, heads: Heads) -> Tensor:
        return cache.decode(q, k, v, positions, heads)

    for module, layer, cache in zip(model.get_decoder().layers, decoder.layers, caches, strict=True):
        x = run_block(module, layer, run_attention(module, x, rotation, partial(attend, cache)))
    return x


def head_counts(attention: Any) -> tuple[int, int]:
    return attention.q_proj.out_features // attention.head_dim, attention.k_proj.out_features // attention.head_dim


def decoder_kernels(model: Any, decoder: Decoder, dtype: torch.dtype, target: Target, new_tokens: int) -> list[Spec]:
    needed: list[Spec] = []
    for module, layer in zip(model.get_decoder().layers, decoder.layers, strict=True):
        attention, block = module.self_attn, module._modules[layer.block]
        router = None if layer.router is None else block._modules[layer.router]
        needed += [spec for part in block.modules() if part is not router for spec in kernels_of(part, dtype, target)]
        if layer.rule is not None:
            needed += layer.rule.kernels(router, dtype, target, normed=True)
        three = [attention._modules[name] for name in PROJECTIONS]
        needed += product_kernels(three, module.input_layernorm, dtype, target)
        needed += product_kernels([attention.o_proj], None, dtype, target)
        norms = (None if norm is None else norm.weight for norm in head_norms(attention))
        settings = HeadSettings.with_norms(dtype, attention.head_dim, 2 * decoder.angles, *norms)
        heads, key_heads = head_counts(attention)
        needed += attention_kernels(target, settings, heads // key_heads, (new_tokens,))
    head = product_kernels([model.get_output_embeddings()], model.get_decoder().norm, dtype, target)
    return [*needed, *head, RmsNorm(dtype)]
