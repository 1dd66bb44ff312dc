"""One layer's cache of keys and values, and attention over it: ours for a few tokens, PyTorch's for a prompt."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ._cpu import attention as plain
from .meta.attention import MAX_NEW_TOKENS, DecodeAttention, PrepareAttention, kernels_take
from .meta.checks import HALF_DTYPES

_PLAIN_QUERIES = 512  # at a time, which bounds the scores' memory
# cuDNN is up to twice as fast as FlashAttention on Hopper, but plans for some 60 ms at each new shape.
_LEAST_CUDNN_LENGTH, _LEAST_CUDNN_TOKENS = 512, 4096

Rotation = tuple[Tensor, Tensor]  # cosines and sines, [positions, angles]


class Heads(NamedTuple):
    """What a layer does to its heads, as `ops.decode_attention` takes it."""

    cos: Tensor | None = None
    sin: Tensor | None = None
    q_norm: Tensor | None = None
    k_norm: Tensor | None = None
    eps: float = 1e-6
    sinks: Tensor | None = None
    scale: float | None = None


class Place(NamedTuple):
    """Where new tokens go, as `ops.prepare_attention` takes it."""

    positions: Tensor
    lengths: Tensor | None = None
    rows: Tensor | None = None


class LayerCache(NamedTuple):
    keys: Tensor
    values: Tensor
    window: int | None

    @staticmethod
    def empty(
        like: Tensor, requests: int, key_heads: int, width: int, capacity: int, window: int | None, new_tokens: int = 1
    ) -> "LayerCache":
        """With a window it is a ring, with room for the new tokens and for taking as many back."""
        window = window if window and window < capacity else None
        slots = capacity if window is None else window + 2 * max(new_tokens, MAX_NEW_TOKENS)
        shape = (requests, key_heads, slots, width)
        return LayerCache(like.new_empty(shape), like.new_empty(shape), window)

    def _has_kernels(self, heads: Heads) -> bool:
        """A drafter may have heads that the kernels do not take."""
        rotated = 0 if heads.cos is None else 2 * heads.cos.shape[-1]
        return self.keys.is_cpu or (self.keys.dtype in HALF_DTYPES and kernels_take(self.keys.shape[3], rotated))

    def store(self, q: Tensor, k: Tensor, v: Tensor, place: Place, heads: Heads) -> tuple[Tensor, Tensor]:
        """Returns the rotated q and k."""
        before_attention = (heads.cos, heads.sin, heads.q_norm, heads.k_norm, heads.eps)
        call = PrepareAttention(
            q, k, v, self.keys, self.values, place.positions, *before_attention, place.lengths, place.rows
        )
        if self._has_kernels(heads):
            return torch.ops.marlin.prepare_attention.default(*call)
        plain.prepare_attention(out := (q.new_empty(q.shape), k.new_empty(k.shape)), call)
        return out

    def decode(self, q: Tensor, k: Tensor, v: Tensor, positions: Tensor, heads: Heads, causal: bool = True) -> Tensor:
        """The kernel just before must be the one that made q, k or v."""
        settings: dict[str, Any] = heads._asdict() | {"window": self.window, "causal": causal, "settled": True}
        call = DecodeAttention(q, k, v, self.keys, self.values, positions, **settings)
        if self._has_kernels(heads) and q.shape[1] <= MAX_NEW_TOKENS:
            return torch.ops.marlin.decode_attention.default(*call)
        plain.decode_plainly(out := q.new_empty(q.shape), call)
        return out

    def prefill(self, q: Tensor, k: Tensor, v: Tensor, place: Place, heads: Heads) -> Tensor:
        """For prompts from their start, padded on the right."""
        q, k = self.store(q, k, v, place, heads)
        return attend_prompt(q, k, v, self.window, heads)

    def extend(self, q: Tensor, k: Tensor, v: Tensor, place: Place, heads: Heads, row: int, past: int) -> Tensor:
        """For more of one request's prompt, after `past` tokens."""
        held = [cache[row : row + 1].transpose(1, 2) for cache in (self.keys, self.values)]
        if self.window is None:
            q, _ = self.store(q, k, v, place, heads)
            keys, values = (cache[:, : past + q.shape[1]] for cache in held)
            return attend_prompt(q, keys, values, None, heads)
        slots = torch.arange(max(0, past - self.window + 1), past, device=q.device) % self.keys.shape[2]
        keys, values = (cache[:, slots] for cache in held)  # before the new tokens overwrite them
        q, k = self.store(q, k, v, place, heads)
        return attend_prompt(q, torch.cat((keys, k), 1), torch.cat((values, v), 1), self.window, heads)


def attend_prompt(q: Tensor, k: Tensor, v: Tensor, window: int | None, heads: Heads) -> Tensor:
    """Causal attention of q [B, T, heads, width], which are the last T of k and v [B, keys, key heads, width]."""
    (requests, tokens, count, width), keys = q.shape, k.shape[1]
    scale = width**-0.5 if heads.scale is None else heads.scale
    window = window if window and window < keys else None
    if q.is_cpu:
        return _attend_plainly(q, k, v, window or keys, scale, heads.sinks)
    if window is None and tokens == keys and _cudnn_pays(q, k, v):
        out, lse = torch.ops.aten._scaled_dot_product_cudnn_attention(
            *(each.transpose(1, 2) for each in (q, k, v)), None, heads.sinks is not None, is_causal=True, scale=scale
        )[:2]
        out = out.transpose(1, 2)
    else:
        sides = {} if window is None else {"window_size_left": window - 1, "window_size_right": 0}
        out, lse = torch.ops.aten._flash_attention_forward(
            q, k, v, None, None, tokens, keys, 0.0, True, False, scale=scale, **sides
        )[:2]
    if heads.sinks is None:
        return out
    share_of_keys = (lse.reshape(requests, count, tokens).mT - heads.sinks).sigmoid()
    return out.mul_(share_of_keys.to(out.dtype, memory_format=torch.contiguous_format)[..., None])


def _cudnn_pays(q: Tensor, k: Tensor, v: Tensor) -> bool:
    if q.shape[1] < _LEAST_CUDNN_LENGTH or q.shape[0] * q.shape[1] < _LEAST_CUDNN_TOKENS:
        return False
    if torch.compiler.is_compiling() or torch.cuda.get_device_capability(q.device) < (9, 0):
        return False
    params = torch.backends.cuda.SDPAParams(
        q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), None, 0, True, True
    )
    return torch.backends.cuda.can_use_cudnn_attention(params)


def _attend_plainly(q: Tensor, k: Tensor, v: Tensor, window: int, scale: float, sinks: Tensor | None) -> Tensor:
    parts, start = [], k.shape[1] - q.shape[1]
    for queries in q.split(_PLAIN_QUERIES, 1):
        first, end = max(0, start - window + 1), start + queries.shape[1]
        behind = torch.arange(start, end, device=q.device)[:, None] - torch.arange(first, end, device=q.device)
        keys, values = (each[:, first:end].transpose(1, 2) for each in (k, v))
        parts.append(plain.attend(queries, keys, values, ((behind >= 0) & (behind < window))[None], scale, sinks))
        start = end
    return torch.cat(parts, 1)
