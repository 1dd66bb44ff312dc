"""Attention over pages, in PyTorch operations.

`store_plainly` and `decode_plainly` never wait for the device: a drafter whose heads the kernels do not take uses them
in CUDA graphs.
"""

from collections.abc import Iterator
from itertools import pairwise

import torch
from torch import Tensor

from ..meta.attention import score_scale, window_of
from ..meta.pages import AttendPages, Paged, PagedAttention, PagesCall, PlacedTokens, StorePages
from ..meta.registry import on_cpu
from . import calls
from .attention import attend, attend_causally, prepared
from .quantization import quantize_groups


def pages_at(call: Paged, requests: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
    """The page of each position, or some other; and whether it has one."""
    table = call.page_table
    columns = positions // call.pages.shape[-2]
    is_listed = (requests >= 0) & (requests < len(table)) & (columns >= 0) & (columns < table.shape[1])
    pages = table[requests * is_listed, columns * is_listed].long()
    is_held = is_listed & (pages >= 0) & (pages < len(call.pages))
    return pages * is_held, is_held


def read_pages(call: PagesCall, requests: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
    """Keys and values [*positions, key heads, 2, width] in the dtype of q, and whether each position has a page."""
    pages, is_held = pages_at(call, requests, positions)
    slots = positions % call.pages.shape[3]
    if call.page_scales is None:
        return call.pages[pages, :, :, slots], is_held
    codes = call.pages.view(torch.uint8)[pages, :, :, slots].view(call.pages.dtype)
    return (codes.float() * call.page_scales[pages, :, :, slots][..., None]).to(call.q.dtype), is_held


def _write(call: PagedAttention | StorePages, requests: Tensor, positions: Tensor, keys: Tensor) -> None:
    """A token without a page repeats the write of one that has one, or else writes back what is there."""
    pages, is_held = (each.flatten() for each in pages_at(call, requests, positions))
    sources = torch.arange(len(pages), device=pages.device).where(is_held, is_held.int().argmax())
    place = (pages[sources], slice(None), slice(None), positions.flatten()[sources] % call.pages.shape[3])
    new = torch.stack((keys, call.v), -2).flatten(0, -4)[sources]
    writes = [(call.pages, new)]
    if call.page_scales is not None:
        codes, scales = quantize_groups(new.float(), call.pages.dtype, ue8m0=True)
        writes = [(call.pages.view(torch.uint8), codes.view(torch.uint8)), (call.page_scales, scales)]
    for tensor, values in writes:
        tensor[place] = values.where(is_held.any(), tensor[place])


def _angles(call: PagedAttention | StorePages) -> tuple[Tensor, Tensor] | None:
    return None if call.cos is None or call.sin is None else (call.cos, call.sin)


def store_plainly(out: tuple[Tensor, Tensor], call: StorePages) -> None:
    if len(call.q):
        out[0].copy_(prepared(call, call.q, call.q_norm, _angles(call)))
        out[1].copy_(prepared(call, call.k, call.k_norm, _angles(call)))
        _write(call, call.requests, call.positions, out[1])


def decode_plainly(out: Tensor, call: PagedAttention) -> None:
    if not len(out):
        return
    requests = torch.arange(len(out), device=out.device)[:, None]
    is_padding = call.positions[:, None] < 0
    own = call.positions.clamp(0, 1 << 30)[:, None] + torch.arange(out.shape[1], device=out.device)
    _write(call, requests, own.masked_fill(is_padding, -1), prepared(call, call.k, call.k_norm, _angles(call)))
    listed = call.page_table.shape[1] * call.pages.shape[3]
    positions = torch.arange(min(listed, int(own.max()) + 1) if out.is_cpu else listed, device=out.device)
    held, is_held = read_pages(call, requests, positions.expand(len(out), -1))
    last_seen = own if call.causal else own[:, -1:]
    seen = (positions > own[..., None] - window_of(call)) & (positions <= last_seen[..., None])
    queries = prepared(call, call.q, call.q_norm, _angles(call))
    keys, values = held.transpose(1, 2).unbind(3)
    attended = attend(queries, keys, values, seen, score_scale(call), call.sinks)
    is_lost = (seen.any(1) & ~is_held).any(1) | (own[:, -1] >= listed)
    out.copy_(attended.masked_fill(is_lost.view(-1, 1, 1, 1), torch.nan).masked_fill(is_padding[..., None, None], 0))


@on_cpu
def store_pages(out: tuple[Tensor, Tensor], call: StorePages) -> None:
    store_plainly(out, call)


@on_cpu
def paged_attention(out: Tensor, call: PagedAttention) -> None:
    if not calls.paged_attention(out, call):
        decode_plainly(out, call)


def consecutive_runs(out: Tensor, call: PlacedTokens) -> Iterator[tuple[int, int, int]]:
    """The first token, the end and the position of each run of one request. Those without work get their results."""
    out.zero_()
    breaks = (call.requests.diff() != 0) | (call.positions.diff() != 1) | (call.positions[:-1] < 0)
    starts = [0, *(breaks.nonzero()[:, 0] + 1).tolist()] if len(out) else []
    for first, end in pairwise([*starts, len(out)]):
        position = int(call.positions[first])
        if position >= call.page_table.shape[1] * call.pages.shape[-2]:
            out[first:end] = torch.nan
        elif position >= 0:
            yield first, end, position


@on_cpu
def attend_pages(out: Tensor, call: AttendPages) -> None:
    window = window_of(call)
    for first, end, position in consecutive_runs(out, call):
        positions = torch.arange(max(0, position - window + 1), position + end - first, device="cpu")
        held, is_held = read_pages(call, call.requests[first], positions)
        keys, values = held.unbind(2)
        bias = None if call.distance_bias is None else call.distance_bias[first:end]
        attended = attend_causally(call.q[first:end], keys, values, window, score_scale(call), call.sinks, bias)
        out[first:end] = attended if is_held.all() else torch.nan
