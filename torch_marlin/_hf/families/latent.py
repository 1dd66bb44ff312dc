"""Latent attention, as DeepSeek-V2 and V3, Kimi and GLM have it."""

from typing import Any

import torch
from torch import Tensor

from ..._decoder.latent import LatentAttention
from ..._decoder.products import Product
from .parts import Parts, require, require_children

_KEYS = {"kv_a_proj_with_mqa", "kv_a_layernorm", "kv_b_proj", "o_proj"}
_LOW_RANK_QUERIES = {"q_a_proj", "q_a_layernorm", "q_b_proj"}


def _matrix_of(module: Any, parts: Parts, device: torch.device) -> Tensor:
    """Each head's part is used transposed too, so a packed or adapted layer is brought into floats."""
    projection = parts.projection(module)
    biases = (getattr(part, "bias", None) for part in module.modules())  # an adapter may bring its own
    require(all(bias is None for bias in biases), "its kv_b_proj has a bias")
    if isinstance(projection, Product) and type(projection.weight) is torch.nn.Parameter and not projection.low_rank:
        return projection.weight

    def matrix() -> Tensor:
        return projection(torch.eye(module.in_features, dtype=parts.dtype, device=device)).T

    return parts.prepared((module.out_features, module.in_features), device, matrix)


def latent_attention(module: Any, norm: Any, parts: Parts) -> LatentAttention:
    has_low_rank = module.q_lora_rank is not None
    gate = module._modules.keys() & {"g_proj"}
    require_children(module, _KEYS | gate | (_LOW_RANK_QUERIES if has_low_rank else {"q_proj"}), "its attention has")
    require(parts.window() is None, "its latent attention has a window")
    latent_norm = parts.norm(module.kv_a_layernorm)
    require(latent_norm.weight.dtype == parts.dtype, f"its kv_a_layernorm is in {latent_norm.weight.dtype}")
    expansion = _matrix_of(module.kv_b_proj, parts, latent_norm.weight.device)
    return LatentAttention(
        index=parts.next_state(),
        norm=parts.norm(norm),
        q=parts.projection(module.q_a_proj if has_low_rank else module.q_proj),
        q_expansion=(parts.norm(module.q_a_layernorm), parts.projection(module.q_b_proj)) if has_low_rank else None,
        kv=parts.projection(module.kv_a_proj_with_mqa),
        latent_norm=latent_norm,
        expansion=expansion.unflatten(0, (module.num_heads, -1)),
        out=parts.projection(module.o_proj),
        key_width=module.qk_nope_head_dim,
        rotated=module.qk_rope_head_dim,
        interleaved=getattr(parts.config, "rope_interleave", True),
        score_scale=module.scaling,
        angles=parts.angles(),
        query_scale=parts.query_scale(),
        gate=parts.projection(module.g_proj) if gate else None,
    )
