"""A key-value cache that is addressed by position, and attention over it."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

_FEW_QUERIES = 32


class PositionCache:
    """Keys and values [B, heads, capacity, width] for each layer, allocated on first use.

    It has no length. A pass writes where `rows` says and masks what it must not see, so rolling back
    is only a matter of the next pass's positions.
    """

    is_compileable = True

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.layers: dict[int, tuple[Tensor, ...]] = {}
        self.rows = torch.empty(0)  # [B, tokens], for the pass under way

    def update(self, keys: Tensor, values: Tensor, layer: int, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
        """The method that transformers' attention layers call."""
        if layer not in self.layers:
            self.layers[layer] = tuple(
                new.new_zeros(*new.shape[:2], self.capacity, new.shape[3]) for new in (keys, values)
            )
        requests = torch.arange(len(keys), device=keys.device)[:, None]
        for stored, new in zip(self.layers[layer], (keys, values), strict=True):
            stored[requests, :, self.rows] = new.transpose(1, 2)
        return self.layers[layer]

    def clear(self) -> None:
        """A masked NaN would still spread, so none may stay from an earlier call."""
        for stored in self.layers.values():
            for tensor in stored:
                tensor.zero_()

    def mask(self, positions: Tensor, last: Tensor, window: int | None, dtype: torch.dtype) -> Tensor:
        """Additive [B, 1, tokens, capacity]: each token sees the keys up to `last`, less than `window` behind it."""
        keys = torch.arange(self.capacity, device=positions.device)
        hidden = keys > last[:, None, :, None]
        if window is not None:
            hidden = hidden | (positions[:, None, :, None] - keys >= window)
        return hidden.to(dtype) * torch.finfo(dtype).min


def attend(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor, scale: float | None) -> Tensor:
    """queries: [B, heads, tokens, width], with a multiple of the keys' heads. Returns [B, tokens, heads, width]."""
    batch, heads, tokens, width = queries.shape
    shared = keys.shape[1]
    scale = width**-0.5 if scale is None else scale
    if tokens > _FEW_QUERIES:
        keys, values = (tensor.repeat_interleave(heads // shared, 1) for tensor in (keys, values))
        return scaled_dot_product_attention(queries, keys, values, mask, scale=scale).transpose(1, 2)
    # Heads that share keys become rows of one product, so the cache is read once and never copied.
    scores = (queries * scale).reshape(batch, shared, -1, width) @ keys.mT
    weights = (scores.view(batch, heads, tokens, -1).float() + mask).softmax(-1).to(values.dtype)
    return (weights.view(scores.shape) @ values).view(batch, heads, tokens, -1).transpose(1, 2)
