"""The tokens that go through the layers together, and their attention over the pages.

A pass has no padding between requests. Its tokens are those of the decoding requests, then chunks of prompts:

    | steps: as many tokens for each of the first rows of the tables | chunk | chunk | ... |
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from .. import ops
from .._cpu import pages as plain
from .._prompt_attention import attend_prompt, is_long
from ..meta.attention import MAX_NEW_TOKENS, kernels_take
from ..meta.checks import HALF_DTYPES
from ..meta.pages import AttendPages, PagedAttention, StorePages
from .cache import LayerPages, PagedCache, Window
from .sizes import bucket


class Heads(NamedTuple):
    """What an attention layer does to its heads, as the ops take it."""

    q_norm: Tensor | None = None
    k_norm: Tensor | None = None
    eps: float = 1e-6
    sinks: Tensor | None = None
    window: Window = None
    scale: float | None = None
    causal: bool = True


class Chunk(NamedTuple):
    row: int
    start: int
    length: int


class Chunks(NamedTuple):
    """Tokens of any requests."""

    rows: Tensor  # [tokens], in the tables
    positions: Tensor  # [tokens]; a negative one is padding
    listed: Sequence[Chunk] = ()  # the same on the host, where no graph is captured


class Steps(NamedTuple):
    """The next few tokens of the tables' first rows."""

    positions: Tensor  # [rows], of the first; a negative one is padding
    tokens: int
    columns: int | None = None  # of the tables, where fewer than all hold these requests

    def token_positions(self) -> Tensor:
        if self.tokens == 1:
            return self.positions
        return (self.positions[:, None] + torch.arange(self.tokens, device=self.positions.device)).flatten()

    def as_chunks(self) -> Chunks:
        rows = torch.arange(self.positions.shape[0] * self.tokens, device=self.positions.device) // self.tokens
        return Chunks(rows, self.token_positions())


class _Span(NamedTuple):
    """Tokens that go to one attention kernel."""

    tokens: int
    long: Chunk | None  # the first of some long chunks of one length, for PyTorch's kernels; None for ours


def _spans(chunks: Sequence[Chunk]) -> list[_Span]:
    """Long prompts of one length go to cuDNN together, and a long chunk with a past to FlashAttention."""
    spans: list[_Span] = []
    for _, alike in groupby(chunks, lambda chunk: chunk if chunk.start else chunk.length):
        first, *others = alike
        tokens = first.length * (1 + len(others))
        if is_long(1 + len(others), first.length):
            spans.append(_Span(tokens, first))
        elif spans and spans[-1].long is None:
            spans[-1] = _Span(spans[-1].tokens + tokens, None)
        else:
            spans.append(_Span(tokens, None))
    return spans


def _attend_long(call: AttendPages, k: Tensor, v: Tensor, first: Chunk) -> Tensor:
    scores: dict[str, Any] = {"window": call.window, "scale": call.scale, "sinks": call.sinks}
    if first.start:
        oldest = max(0, first.start - call.window + 1) if call.window else 0
        positions = torch.arange(oldest, first.start + first.length, device=k.device)
        held, _ = plain.read_pages(call, call.requests[:1], positions)
        return attend_prompt(call.q[None], held[None, :, :, 0], held[None, :, :, 1], **scores)[0]
    q, k, v = (each.unflatten(0, (-1, first.length)) for each in (call.q, k, v))
    if extra := bucket(first.length, 16) - first.length:  # so that cuDNN meets a shape again
        q, k, v = (pad(each, (0, 0, 0, 0, 0, extra)) for each in (q, k, v))
    return attend_prompt(q, k, v, **scores)[:, : first.length].flatten(0, 1)


@dataclass(slots=True)
class Pass:
    cache: PagedCache
    tables: Mapping[Window, Tensor]
    angles: Tensor  # float32 [cosines and sines, tokens, angles]
    steps: Steps | None = None
    chunks: Chunks | None = None

    def attend(self, layer: int, heads: Heads, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """q, k, v: [tokens, their heads, width], from the kernel just before."""
        parts = []
        split = 0
        if self.steps is not None:
            split = self.steps.positions.shape[0] * self.steps.tokens
            parts.append(self._attend_steps(self.steps, layer, heads, q[:split], k[:split], v[:split]))
        if self.chunks is not None:
            parts += self._attend_chunks(self.chunks, layer, heads, q[split:], k[split:], v[split:])
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def store(self, layer: int, heads: Heads, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """Adds the chunks' keys and values. Returns their rotated q and k."""
        assert self.chunks is not None
        pages, scales = self.cache.layers[layer]
        cos, sin = self.angles[:, self.angles.shape[1] - q.shape[0] :]
        places = (pages, self.tables[heads.window], self.chunks.rows, self.chunks.positions)
        norms: dict[str, Any] = {
            "page_scales": scales,
            "q_norm": heads.q_norm,
            "k_norm": heads.k_norm,
            "eps": heads.eps,
        }
        if self._has_kernels(q):
            return ops.store_pages(q, k, v, *places, cos, sin, **norms)
        out = (q.new_empty(q.shape), k.new_empty(k.shape))
        plain.store_plainly(out, StorePages(q, k, v, *places, cos, sin, **norms))
        return out

    def _has_kernels(self, q: Tensor) -> bool:
        """A drafter may have heads that the kernels do not take."""
        return q.is_cpu or (q.dtype in HALF_DTYPES and kernels_take(q.shape[-1], 2 * self.angles.shape[2]))

    def _attend_steps(self, steps: Steps, layer: int, heads: Heads, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        pages, scales = self.cache.layers[layer]
        shape = (steps.positions.shape[0], steps.tokens)
        cos, sin = self.angles[:, : q.shape[0]].unflatten(1, shape)
        q, k, v = (each.unflatten(0, shape) for each in (q, k, v))
        arguments = (q, k, v, pages, self.tables[heads.window][: shape[0], : steps.columns], steps.positions, cos, sin)
        options: dict[str, Any] = heads._asdict() | {"page_scales": scales, "settled": True}
        if self._has_kernels(q) and steps.tokens <= MAX_NEW_TOKENS:
            return ops.paged_attention(*arguments, **options).flatten(0, 1)
        out = q.new_empty(q.shape)
        plain.decode_plainly(out, PagedAttention(*arguments, **options))
        return out.flatten(0, 1)

    def _attend_chunks(self, chunks: Chunks, layer: int, heads: Heads, q: Tensor, k: Tensor, v: Tensor) -> list[Tensor]:
        q, k = self.store(layer, heads, q, k, v)
        held: LayerPages = self.cache.layers[layer]
        scores = (held.scales, heads.sinks, heads.window, heads.scale)
        parts = []
        start = 0
        for span in _spans(chunks.listed) if chunks.listed and q.is_cuda else [_Span(len(q), None)]:
            own = slice(start, start + span.tokens)
            call = AttendPages(
                q[own], held.pages, self.tables[heads.window], chunks.rows[own], chunks.positions[own], *scores
            )
            if span.long is None:
                parts.append(torch.ops.marlin.attend_pages.default(*call))
            else:
                parts.append(_attend_long(call, k[own], v[own], span.long))
            start += span.tokens
        return parts
