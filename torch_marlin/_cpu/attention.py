"""Attention over a ring of keys, and what that over pages shares with it, in PyTorch operations."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..meta.attention import (
    DecodeAttention,
    NewTokens,
    PrepareAttention,
    RingCall,
    norms_whole_tokens,
    score_scale,
    window_of,
)
from ..meta.registry import on_cpu
from . import calls
from .decoder import normalize

_QUERY_BLOCK = 192  # each block skips the keys after it
_MASK_ELEMENTS = 1 << 20  # of a prompt's mask at a time


def prepared(call: NewTokens, heads: Tensor, norm: Tensor | None, angles: tuple[Tensor, Tensor] | None) -> Tensor:
    """heads [..., heads, width] after their norm, and after the rotation by cos and sin [..., angles]."""
    heads = normalize(heads.flatten(-2) if norms_whole_tokens(call) else heads, norm, call.eps).reshape(heads.shape)
    if angles is None:
        return heads
    cos, sin = (table[..., None, :] for table in angles)
    low, high, rest = heads.float().tensor_split((cos.shape[-1], 2 * cos.shape[-1]), -1)
    return torch.cat((low * cos - high * sin, high * cos + low * sin, rest), -1).to(heads.dtype)


def attend(queries: Tensor, keys: Tensor, values: Tensor, seen: Tensor, scale: float, sinks: Tensor | None) -> Tensor:
    """queries: [B, tokens, heads, width]; keys, values: [B, key heads, keys, width]; seen: [B, tokens, keys]."""
    values = values.where(seen.any(1)[:, None, :, None], 0)  # a stale slot may hold NaN
    grouped = queries.float().unflatten(2, (keys.shape[1], -1))
    scores = torch.einsum("bthgw,bhkw->bthgk", grouped * scale, keys.float())
    scores = scores.masked_fill(~seen[:, :, None, None], -torch.inf)
    attended = torch.einsum("bthgk,bhkw->bthgw", scores.softmax(-1), values.float()).flatten(2, 3)
    if sinks is not None:
        attended = attended * (scores.logsumexp(-1).flatten(2) - sinks.float()).sigmoid()[..., None]
    return attended.to(queries.dtype)


def _by_key(bias: Tensor, behind: Tensor) -> Tensor:
    """bias: [tokens, heads, distances]. behind: [tokens, keys], each key's distance. Returns [heads, tokens, keys]."""
    with_zero = pad(bias.float().transpose(0, 1), (0, 1))
    return with_zero.take_along_dim(behind.clamp(0, bias.shape[2])[None], 2)


def attend_causally(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    window: int,
    scale: float,
    sinks: Tensor | None,
    distance_bias: Tensor | None = None,
) -> Tensor:
    """q [tokens, heads, width] are the last of k and v [keys, key heads, width]. No matrix of scores is formed."""
    key_heads = k.shape[1]
    group = q.shape[1] // key_heads
    k, v = (each.float().transpose(0, 1)[:, None].expand(-1, group, -1, -1) for each in (k, v))
    start = k.shape[2] - len(q)
    parts = []
    for queries in q.split(max(16, min(_QUERY_BLOCK, _MASK_ELEMENTS // k.shape[2]))):
        first = max(0, start - window + 1)
        end = start + len(queries)
        behind = torch.arange(start, end, device="cpu")[:, None] - torch.arange(first, end, device="cpu")
        mask = k.new_zeros(behind.shape).masked_fill_((behind < 0) | (behind >= window), -torch.inf)
        if distance_bias is not None:
            own, distance_bias = distance_bias.tensor_split((len(queries),))
            mask = (_by_key(own, behind) + mask).unflatten(0, (key_heads, group))
        grouped = queries.float().transpose(0, 1).unflatten(0, (key_heads, group))
        attended, lse = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
            grouped.contiguous(), k[:, :, first:end], v[:, :, first:end], attn_mask=mask, scale=scale
        )
        if sinks is not None:
            attended = attended * (lse - sinks.float().view(key_heads, group, 1)).sigmoid()[..., None]
        parts.append(attended.flatten(0, 1).transpose(0, 1).to(q.dtype))
        start = end
    return torch.cat(parts)


def _positions(call: RingCall) -> Tensor:
    return call.positions.clamp(0, 1 << 30)[:, None] + torch.arange(call.q.shape[1], device="cpu")


def _angles(call: RingCall) -> tuple[Tensor, Tensor] | None:
    if call.cos is None or call.sin is None:
        return None
    rows = _positions(call).clamp(max=call.cos.shape[-2] - 1)
    places = (torch.arange(len(rows), device="cpu")[:, None], rows) if call.cos.dim() == 3 else (rows,)
    return call.cos[places], call.sin[places]


def _store(call: RingCall, keys: Tensor, lengths: Tensor, cache_rows: Tensor) -> None:
    tokens = keys.shape[1]
    capacity = call.key_cache.shape[2]
    rows = cache_rows[:, None].expand(-1, tokens)
    left = lengths.clamp(max=tokens)[:, None] - torch.arange(tokens, device="cpu")
    kept = (left > 0) & (left <= capacity) & (rows >= 0) & (rows < len(call.key_cache))
    slots = _positions(call)[kept] % capacity
    call.key_cache[rows[kept], :, slots] = keys[kept]
    call.value_cache[rows[kept], :, slots] = call.v[kept]


@on_cpu
def prepare_attention(out: tuple[Tensor, Tensor], call: PrepareAttention) -> None:
    angles = _angles(call)
    out[0].copy_(prepared(call, call.q, call.q_norm, angles))
    out[1].copy_(prepared(call, call.k, call.k_norm, angles))
    lengths = torch.full_like(call.positions, call.q.shape[1]) if call.lengths is None else call.lengths
    rows = torch.arange(len(call.q), device="cpu") if call.cache_rows is None else call.cache_rows
    _store(call, out[1], lengths, rows)


@on_cpu
def decode_attention(out: Tensor, call: DecodeAttention) -> None:
    if calls.decode_attention(out, call) or not len(out):
        return
    own = _positions(call)[..., None]
    newest = own[:, -1:]
    capacity = call.key_cache.shape[2]
    overflows = (newest.flatten() >= capacity) & (call.window is None)
    angles = _angles(call)
    keys = prepared(call, call.k, call.k_norm, angles)
    _store(call, keys, out.shape[1] * ~overflows, torch.arange(len(out), device="cpu"))
    used = min(capacity, int(newest.max()) + 1)
    held = newest - (newest - torch.arange(used, device="cpu")) % capacity  # the position in each slot
    seen = (held >= 0) & (held > own - window_of(call)) & (held <= (own if call.causal else newest))
    queries = prepared(call, call.q, call.q_norm, angles)
    caches = (call.key_cache[:, :, :used], call.value_cache[:, :, :used])
    out.copy_(attend(queries, *caches, seen, score_scale(call), call.sinks))
    out[overflows] = torch.nan
