"""Runs a transformers model on a `PositionCache`."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from .._hf.experts import require_transformers
from .attention import PositionCache, attend

_ATTENTION = "torch_marlin"
_LAYER_TYPES = ("full_attention", "sliding_attention")


def check_target(model: Any) -> None:
    if not isinstance(model, require_transformers().PreTrainedModel) or model.get_output_embeddings() is None:
        raise TypeError(f"model: must be a transformers causal language model, got {type(model).__name__}")
    others = sorted(set(getattr(model.config.get_text_config(), "layer_types", None) or ()) - set(_LAYER_TYPES))
    stateful = getattr(model, "_is_stateful", False)  # later versions of transformers tell by the layer types
    # The few models that have neither SDPA nor a static cache keep a state of their own.
    if (
        others
        or not (model._supports_sdpa or model._can_compile_fullgraph)
        or stateful
        or model.config.is_encoder_decoder
    ):
        raise ValueError(
            f"model: must keep only keys and values, in a cache that can be rolled back ({' or '.join(_LAYER_TYPES)}), "
            f"got {type(model).__name__} with {others or 'other state'}"
        )
    if len(devices := {str(tensor.device) for tensor in (*model.parameters(), *model.buffers())}) > 1:
        raise ValueError(f"model: must be on one device, got {sorted(devices)}")


def decoder_layers(model: Any) -> Any:
    lists = (module for module in model.get_decoder().children() if isinstance(module, torch.nn.ModuleList))
    return max(lists, key=len)


def _attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor,
    scaling: float | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    return attend(query, key, value, attention_mask, scaling).contiguous(), None


@contextmanager
def prepared(model: Any) -> Iterator[None]:
    """Evaluation mode and our attention, for as long as the context lasts."""
    require_transformers().AttentionInterface.register(_ATTENTION, _attention)
    config = model.config
    before, training = config._attn_implementation, [module for module in model.modules() if module.training]
    # Attention with sinks or a soft cap is not plain, and stays the model's own.
    plain = (
        model._supports_sdpa
        and model._supports_attention_backend
        and not getattr(config, "attn_logit_softcapping", None)
    )
    config._attn_implementation = _ATTENTION if plain else "eager"
    model.eval()
    try:
        yield
    finally:
        config._attn_implementation = before
        for module in training:
            module.training = True


def run_target(
    model: Any, cache: PositionCache, input_ids: Tensor, positions: Tensor, rows: Tensor, keep: int
) -> Tensor:
    """The logits of the last `keep` tokens. Keys and values go to the cache's `rows`."""
    config, dtype = model.config.get_text_config(), model.get_input_embeddings().weight.dtype
    window, types = getattr(config, "sliding_window", None) or None, set(getattr(config, "layer_types", None) or ())
    mask: Any = cache.mask(positions, positions, None if types == {"full_attention"} else window, dtype)
    if len(types) > 1:
        mask = {"sliding_attention": mask, "full_attention": cache.mask(positions, positions, None, dtype)}
    cache.rows = rows
    # Drafts can reach past the model's last position. They are never emitted.
    positions = positions.clamp(max=getattr(config, "max_position_embeddings", cache.capacity) - 1)
    keyword = "cache" if "cache" in inspect.signature(type(model).forward).parameters else "past_key_values"  # renamed
    options = {keyword: cache, "use_cache": True, "logits_to_keep": keep}
    return model(input_ids, attention_mask=mask, position_ids=positions, **options).logits
