"""Attention for a model's own code: on a static cache, and over a long prompt in one pass."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from ..experts import require_transformers
from ..wrappers import is_from_transformers
from .masks import MaskByRows, sdpa_mask
from .parts import block_tokens

_NAME = "torch_marlin"
_FEW_QUERIES = 32
_UNUSUAL = ("position_bias", "s_aux", "softcap", "indices")


# Inductor would fit its own softmax to the first cache's length, and be slow on a much longer one.
@torch.library.custom_op("torch_marlin::softmax", mutates_args=())
def _opaque_softmax(scores: Tensor) -> Tensor:
    return scores.softmax(-1).contiguous()


_opaque_softmax.register_fake(lambda scores: scores.new_empty(scores.shape))


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    """transformers' SDPA copies the keys for each head that shares them. Here those heads are rows of one product."""
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    batch, heads, tokens, width = query.shape
    is_usual = all(options.get(name) is None for name in _UNUSUAL)
    if isinstance(attention_mask, MaskByRows) and is_usual:
        size = block_tokens(batch)
        outputs = []
        for index, block in enumerate(query.split(size, 2)):
            mask = attention_mask.rows(index * size, block.shape[2])
            outputs.append(sdpa_attention_forward(module, block, key, value, mask, **options)[0])
        return torch.cat(outputs, 1), None
    if attention_mask is None or tokens > _FEW_QUERIES or not is_usual:
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    scale = width**-0.5 if options.get("scaling") is None else options["scaling"]
    scores = (query * scale).reshape(batch, key.shape[1], -1, width) @ key.mT
    wide = scores.view(batch, heads, tokens, -1).float()
    if attention_mask.dtype == torch.bool:
        wide = wide.masked_fill(~attention_mask, torch.finfo(wide.dtype).min)
    else:
        wide = wide + attention_mask
    probs = _opaque_softmax(wide) if torch.compiler.is_compiling() else wide.softmax(-1)
    weights = probs.to(value.dtype).view(scores.shape)
    return (weights @ value).view(batch, heads, tokens, -1).transpose(1, 2).contiguous(), None


def has_foreign_attention(model: Any) -> bool:
    """Whether the model attends through a function that someone has registered, which may compute anything."""
    transformers = require_transformers()
    name = model.config.get_text_config()._attn_implementation
    tables = (
        transformers.modeling_utils.ALL_ATTENTION_FUNCTIONS,
        transformers.masking_utils.ALL_MASK_ATTENTION_FUNCTIONS,
    )
    functions = [table[name] for table in tables if name in table]
    is_known = name is None or name in ("eager", "sdpa", "flex_attention") or "flash" in name
    return not is_known or not all(is_from_transformers(function) for function in functions)


@contextmanager
def prepared_attention(model: Any) -> Iterator[None]:
    """Takes the place of SDPA, and of the kernels that cannot mask a static cache."""
    transformers = require_transformers()
    config = model.config.get_text_config()
    transformers.AttentionInterface.register(_NAME, _attention)
    transformers.AttentionMaskInterface.register(_NAME, sdpa_mask)
    before = config._attn_implementation
    takes_ours = model._supports_attention_backend or config.model_type == "jamba"  # it only does not declare it
    if takes_ours and before != "eager" and not has_foreign_attention(model):
        is_plain = model._supports_sdpa and not getattr(config, "attn_logit_softcapping", None)
        config._attn_implementation_internal = _NAME if is_plain else "eager"
    try:
        yield
    finally:
        config._attn_implementation_internal = before
