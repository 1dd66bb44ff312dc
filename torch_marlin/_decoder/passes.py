"""The tokens that go through the layers together, and their attention over the pages.

A pass has no padding between requests. Its tokens are those of the decoding requests, then chunks of prompts:

    | steps: as many tokens for each of the first rows of the tables | chunk | chunk | ... |
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from .. import ops
from .._cpu import pages as plain
from .._prompt_attention import MAX_PROMPT_WIDTH, attend_prompt, is_long
from ..meta.attention import MAX_HEAD_WIDTH, MAX_NEW_TOKENS, MAX_WIDE_HEAD_WIDTH, kernels_take
from ..meta.checks import HALF_DTYPES
from ..meta.pages import AttendPages, PagedAttention, StorePages
from .cache import RECURRENT, LayerPages, PagedCache, Window
from .sizes import bucket
from .streams import SecondStream


class Heads(NamedTuple):
    """What an attention layer does to its heads, as the ops take it."""

    q_norm: Tensor | None = None
    k_norm: Tensor | None = None
    eps: float = 1e-6
    sinks: Tensor | None = None
    window: Window = None
    scale: float | None = None
    causal: bool = True


Angles = tuple[int, int] | None  # the start and end of a layer's among those of a pass, or None for all


class Chunk(NamedTuple):
    row: int
    start: int
    length: int


class Chunks(NamedTuple):
    """Tokens of any requests."""

    rows: Tensor  # [tokens], in the tables
    positions: Tensor  # [tokens]; a negative one is padding
    listed: Sequence[Chunk] = ()  # the same on the host, where no graph is captured
    bounds: Tensor | None = None  # [row, first position and end among the tokens, chunks], for recurrent layers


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


class Runs(NamedTuple):
    """The tokens of a pass as the recurrent ops take them."""

    slots: Tensor
    positions: Tensor
    ends: Tensor


def runs_of(tables: Mapping[Window, Tensor], steps: Steps | None, chunks: Chunks | None) -> Runs | None:
    """The ops read these early, so other work must come between this and the first layer."""
    if RECURRENT not in tables:
        return None
    slots = tables[RECURRENT][:, 0].long()
    parts = []
    step_tokens = 0
    if steps is not None:
        rows = steps.positions.shape[0]
        step_tokens = rows * steps.tokens
        ends = torch.arange(steps.tokens, step_tokens + 1, steps.tokens, device=slots.device)
        parts.append(Runs(slots[:rows], steps.positions, ends))
    if chunks is not None:
        assert chunks.bounds is not None
        chunk_rows, starts, ends = chunks.bounds
        parts.append(Runs(slots[chunk_rows], starts, ends + step_tokens))
    return parts[0] if len(parts) == 1 else Runs(*map(torch.cat, zip(*parts, strict=True)))


class Group(NamedTuple):
    """The steps or the chunks of a pass, for the ops that take any tokens."""

    tokens: slice
    chunks: Chunks
    table: Tensor


class Span(NamedTuple):
    """Tokens that go to one attention kernel."""

    tokens: slice
    long: Chunk | None  # the first of some long chunks of one length, for PyTorch's kernels; None for ours


def spans_of(chunks: Chunks, q: Tensor, takes_long: bool) -> list[Span]:
    """Long prompts of one length go to cuDNN together, and a long chunk with a past to FlashAttention."""
    if not (chunks.listed and takes_long):
        return [Span(slice(0, len(q)), None)]
    spans: list[Span] = []
    start = 0
    for _, alike in groupby(chunks.listed, lambda chunk: chunk if chunk.start else chunk.length):
        first, *others = alike
        end = start + first.length * (1 + len(others))
        if is_long(1 + len(others), first.length):
            spans.append(Span(slice(start, end), first))
        elif spans and spans[-1].long is None:
            spans[-1] = Span(slice(spans[-1].tokens.start, end), None)
        else:
            spans.append(Span(slice(start, end), None))
        start = end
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
    runs: Runs | None = None
    settled: bool = True  # its tables and positions were written well before the first layer
    unverified: Tensor | None = None  # bool [tokens, 1]: drafts whose results nobody reads, which need no experts
    second_stream: SecondStream | None = None
    _derived: dict[Hashable, Any] = field(default_factory=dict)
    _step_chunks: Chunks | None = None

    def once(self, key: Hashable, derive: Callable[[], Any]) -> Any:
        """What several layers need is derived for the first of them."""
        if key not in self._derived:
            self._derived[key] = derive()
        return self._derived[key]

    def turned_by(self, angles: Angles) -> "Pass":
        """This pass with only a layer's own angles."""
        if angles is None or angles == (0, self.angles.shape[2]):
            return self
        own = slice(*angles)
        return self.once(angles, lambda: replace(self, angles=self.angles[..., own].contiguous(), _derived={}))

    def cos_and_sin(self, tokens: slice) -> tuple[Tensor, Tensor] | tuple[None, None]:
        if not self.angles.shape[2]:
            return None, None
        cos, sin = self.angles[:, tokens]
        return cos, sin

    def _step_group(self, steps: Steps, window: Window) -> Group:
        if self._step_chunks is None:
            self._step_chunks = steps.as_chunks()
        table = self.tables[window][: steps.positions.shape[0], : steps.columns]
        return Group(slice(0, self._step_tokens()), self._step_chunks, table)

    def _step_tokens(self) -> int:
        return 0 if self.steps is None else self.steps.positions.shape[0] * self.steps.tokens

    def _chunk_group(self, chunks: Chunks, window: Window) -> Group:
        return Group(slice(self._step_tokens(), None), chunks, self.tables[window])

    def groups(self, window: Window) -> list[Group]:
        steps = [] if self.steps is None else [self._step_group(self.steps, window)]
        return steps if self.chunks is None else [*steps, self._chunk_group(self.chunks, window)]

    def attend(self, layer: int, heads: Heads, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """q, k, v: [tokens, their heads, width], from the kernel just before."""
        parts = []
        groups = []
        if self.steps is not None and q.shape[2] > MAX_HEAD_WIDTH and heads.causal and self._has_kernels(q):
            groups.append(self._step_group(self.steps, heads.window))
        elif self.steps is not None:
            split = self._step_tokens()
            parts.append(self._attend_steps(self.steps, layer, heads, q[:split], k[:split], v[:split]))
        if self.chunks is not None:
            groups.append(self._chunk_group(self.chunks, heads.window))
        for group in groups:
            parts += self._attend_group(group, layer, heads, q[group.tokens], k[group.tokens], v[group.tokens])
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def attend_with_bias(
        self, layer: int, heads: Heads, q: Tensor, k: Tensor, v: Tensor, bias: Tensor, gains: Tensor | None
    ) -> Tensor:
        """bias: as `ops.attend_pages` takes it. gains: [tokens, 1, 1], of the queries after their norm."""
        pages, _ = LayerPages(*self.cache.layers[layer])
        scores: dict[str, Any] = {"window": heads.window, "scale": heads.scale}
        parts = []
        for group in self.groups(heads.window):
            own, chunks, table = group
            queries, _ = self._store(group, layer, heads, q[own], k[own], v[own])
            if gains is not None:
                queries.mul_(gains[own])
            places = (pages, table, chunks.rows, chunks.positions)
            parts.append(ops.attend_pages(queries, *places, distance_bias=bias[own], **scores))
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def store(self, layer: int, heads: Heads, k: Tensor, v: Tensor) -> None:
        """Adds the keys and values of tokens that ask nothing themselves."""
        for group in self.groups(heads.window):
            self._store(group, layer, heads, k[group.tokens, :0], k[group.tokens], v[group.tokens])

    def _store(self, group: Group, layer: int, heads: Heads, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the rotated q and k."""
        pages, scales = LayerPages(*self.cache.layers[layer])
        cos, sin = self.cos_and_sin(group.tokens)
        places = (pages, group.table, group.chunks.rows, group.chunks.positions, cos, sin)
        norms: dict[str, Any] = {
            "page_scales": scales,
            "q_norm": heads.q_norm,
            "k_norm": heads.k_norm,
            "eps": heads.eps,
        }
        if self._has_kernels(q):
            return ops.store_pages(q, k, v, *places, **norms)
        out = (q.new_empty(q.shape), k.new_empty(k.shape))
        plain.store_plainly(out, StorePages(q, k, v, *places, **norms))
        return out

    def _has_kernels(self, q: Tensor, most: int = MAX_WIDE_HEAD_WIDTH) -> bool:
        """A drafter may have heads that the kernels do not take."""
        return q.is_cpu or (q.dtype in HALF_DTYPES and kernels_take(q.shape[-1], 2 * self.angles.shape[2], most))

    def _attend_steps(self, steps: Steps, layer: int, heads: Heads, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        pages, scales = LayerPages(*self.cache.layers[layer])
        shape = (steps.positions.shape[0], steps.tokens)
        cos, sin = (None if each is None else each.unflatten(0, shape) for each in self.cos_and_sin(slice(q.shape[0])))
        q, k, v = (each.unflatten(0, shape) for each in (q, k, v))
        arguments = (q, k, v, pages, self.tables[heads.window][: shape[0], : steps.columns], steps.positions, cos, sin)
        options: dict[str, Any] = heads._asdict() | {"page_scales": scales, "settled": self.settled}
        if self._has_kernels(q, MAX_HEAD_WIDTH) and steps.tokens <= MAX_NEW_TOKENS:
            return ops.paged_attention(*arguments, **options).flatten(0, 1)
        out = q.new_empty(q.shape)
        plain.decode_plainly(out, PagedAttention(*arguments, **options))
        return out.flatten(0, 1)

    def _attend_group(self, group: Group, layer: int, heads: Heads, q: Tensor, k: Tensor, v: Tensor) -> list[Tensor]:
        q, k = self._store(group, layer, heads, q, k, v)
        pages, scales = LayerPages(*self.cache.layers[layer])
        scores = (scales, heads.sinks, heads.window, heads.scale)
        chunks = group.chunks
        parts = []
        for own, long in spans_of(chunks, q, takes_long=q.is_cuda and q.shape[2] <= MAX_PROMPT_WIDTH):
            call = AttendPages(q[own], pages, group.table, chunks.rows[own], chunks.positions[own], *scores)
            if long is None:
                parts.append(torch.ops.marlin.attend_pages.default(*call))
            else:
                parts.append(_attend_long(call, k[own], v[own], long))
        return parts
