"""Attention over a cache, in PyTorch operations. A drafter that the kernels do not take uses them on CUDA too."""

import torch
from torch import Tensor

from ..meta.attention import DecodeAttention, NewTokens, PrepareAttention, norms_whole_tokens
from ..meta.registry import on_cpu
from . import calls
from .decoder import normalize


def _positions(call: NewTokens) -> Tensor:
    return call.positions.clamp(0, 1 << 30)[:, None] + torch.arange(call.q.shape[1], device=call.q.device)


def _prepared(call: NewTokens, heads: Tensor, norm: Tensor | None) -> Tensor:
    heads = normalize(heads.flatten(2) if norms_whole_tokens(call) else heads, norm, call.eps).reshape(heads.shape)
    if call.cos is None or call.sin is None:
        return heads
    rows, angles = _positions(call).clamp(max=call.cos.shape[-2] - 1), call.cos.shape[-1]
    requests = (torch.arange(len(rows), device=rows.device)[:, None],) if call.cos.dim() == 3 else ()
    cos, sin = (table[(*requests, rows)][:, :, None] for table in (call.cos, call.sin))
    low, high, rest = heads.float().tensor_split((angles, 2 * angles), -1)
    return torch.cat((low * cos - high * sin, high * cos + low * sin, rest), -1).to(heads.dtype)


def _store(call: NewTokens, keys: Tensor, lengths: Tensor | None = None, cache_rows: Tensor | None = None) -> None:
    (requests, tokens), capacity, device = keys.shape[:2], call.key_cache.shape[2], keys.device
    rows = (torch.arange(requests, device=device) if cache_rows is None else cache_rows)[:, None].expand(-1, tokens)
    slots, values = _positions(call) % capacity, call.v
    if lengths is not None or cache_rows is not None or tokens > capacity:
        left = (tokens if lengths is None else lengths.clamp(max=tokens)[:, None]) - torch.arange(tokens, device=device)
        kept = (left > 0) & (left <= capacity) & (rows >= 0) & (rows < len(call.key_cache))
        rows, slots, keys, values = rows[kept], slots[kept], keys[kept], values[kept]
    call.key_cache[rows, :, slots] = keys
    call.value_cache[rows, :, slots] = values


@on_cpu
def prepare_attention(out: tuple[Tensor, Tensor], call: PrepareAttention) -> None:
    out[0].copy_(_prepared(call, call.q, call.q_norm))
    out[1].copy_(_prepared(call, call.k, call.k_norm))
    _store(call, out[1], call.lengths, call.cache_rows)


def attend(queries: Tensor, keys: Tensor, values: Tensor, seen: Tensor, scale: float, sinks: Tensor | None) -> Tensor:
    """queries: [B, tokens, heads, width]; keys, values: [B, key heads, keys, width]; seen: [B or 1, tokens, keys]."""
    grouped = queries.float().unflatten(2, (keys.shape[1], -1))
    scores = torch.einsum("bthgw,bhkw->bthgk", grouped * scale, keys.float())
    scores = scores.masked_fill(~seen[:, :, None, None], -torch.inf)
    attended = torch.einsum("bthgk,bhkw->bthgw", scores.softmax(-1), values.float()).flatten(2, 3)
    if sinks is not None:
        attended = attended * (scores.logsumexp(-1).flatten(2) - sinks.float()).sigmoid()[..., None]
    return attended.to(queries.dtype)


@on_cpu
def decode_attention(out: Tensor, call: DecodeAttention) -> None:
    if not calls.decode_attention(out, call):
        decode_plainly(out, call)


def decode_plainly(out: Tensor, call: DecodeAttention) -> None:
    if not len(out):
        return
    _store(call, _prepared(call, call.k, call.k_norm))
    own, capacity = _positions(call)[..., None], call.key_cache.shape[2]
    newest = own[:, -1:]
    used = min(capacity, int(newest.max()) + 1) if out.is_cpu else capacity
    held = newest - (newest - torch.arange(used, device=out.device)) % capacity  # the position in each slot
    seen = (held >= 0) & (held > own - call.reach) & (held <= (own if call.causal else newest))
    values = call.value_cache[:, :, :used].where(seen.any(1)[:, None, :, None], 0)  # a stale slot may hold NaN
    queries = _prepared(call, call.q, call.q_norm)
    out.copy_(attend(queries, call.key_cache[:, :, :used], values, seen, call.score_scale, call.sinks))
