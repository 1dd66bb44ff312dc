"""Latent attention over pages, in PyTorch operations."""

import torch
from torch import Tensor

from ..meta.latents import AttendLatents, StoreLatents
from ..meta.registry import on_cpu
from .decoder import normalize
from .pages import consecutive_runs, pages_at

_SCORE_ELEMENTS = 1 << 22  # at a time


def _rotated(call: StoreLatents, heads: Tensor) -> Tensor:
    if call.cos is None or call.sin is None:
        return heads
    cos, sin = (table[:, None] for table in (call.cos, call.sin))
    side = 3 if call.interleaved else 2
    low, high = heads.float().unflatten(2, (cos.shape[2], 2) if call.interleaved else (2, cos.shape[2])).unbind(side)
    return torch.stack((low * cos - high * sin, high * cos + low * sin), side).flatten(2).to(heads.dtype)


@on_cpu
def store_latents(out: Tensor, call: StoreLatents) -> None:
    latent, key = call.kv.tensor_split((len(call.norm_weight),), 1)
    out.copy_(_rotated(call, call.q))
    rows = torch.cat((normalize(latent, call.norm_weight, call.eps), _rotated(call, key[:, None])[:, 0]), 1)
    pages, is_held = pages_at(call, call.requests, call.positions)
    call.pages[pages[is_held], call.positions[is_held] % call.pages.shape[1]] = rows[is_held]


@on_cpu
def attend_latents(out: Tensor, call: AttendLatents) -> None:
    for first, end, position in consecutive_runs(out, call):
        positions = torch.arange(position + end - first, device="cpu")
        pages, is_held = pages_at(call, call.requests[first], positions)
        if not is_held.all():
            out[first:end] = torch.nan
            continue
        keys = call.pages[pages, positions % call.pages.shape[1]].float()
        step = max(1, _SCORE_ELEMENTS // (len(keys) * out.shape[1]))
        for start in range(first, end, step):
            own = slice(start, min(end, start + step))
            seen = position + own.stop - first
            scores = torch.cat((call.q[own], call.q_rotated[own]), 2).float() @ keys[:seen].T * call.scale
            scores.masked_fill_(positions[:seen] > call.positions[own, None, None], -torch.inf)
            out[own] = scores.softmax(2) @ keys[:seen, : out.shape[2]]
