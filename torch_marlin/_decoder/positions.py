"""What some attention layers do by a token's position, beyond what the ops on pages take."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import pad

from .. import ops
from .cache import PAGE_TOKENS, LayerPages, Window
from .passes import Chunk, Chunks, Heads, Pass, Steps


def _step_positions(steps: Steps) -> Tensor:
    """Of each token. All those of a padding row are negative."""
    if steps.tokens == 1:
        return steps.positions
    return steps._replace(positions=steps.positions.where(steps.positions >= 0, -steps.tokens)).token_positions()


def positions_of(tokens: Pass) -> Tensor:
    """Of each token, with 0 for padding."""
    parts = [] if tokens.steps is None else [_step_positions(tokens.steps)]
    if tokens.chunks is not None:
        parts.append(tokens.chunks.positions)
    return torch.cat(parts).clamp(min=0)


@dataclass(frozen=True, slots=True)
class QueryScale:
    """Llama 4's and Mistral's: 1 + gain * log(1 + (position + offset) // period)."""

    gain: float
    period: int
    offset: int = 0

    def _factors(self, tokens: Pass) -> Tensor:
        periods = (positions_of(tokens) + self.offset) // self.period
        return (1 + self.gain * periods.float().log1p())[:, None]

    def apply(self, q: Tensor, tokens: Pass) -> None:
        """q: [tokens, columns], which it changes in place."""
        q.mul_(tokens.once(self, partial(self._factors, tokens)))


def _store(
    tokens: Pass, layer: int, heads: Heads, places: Chunks, q: Tensor, k: Tensor, v: Tensor
) -> tuple[Tensor, Tensor]:
    pages, scales = LayerPages(*tokens.cache.layers[layer])
    where = (pages, tokens.tables[heads.window], places.rows, places.positions)
    cos, sin = tokens.cos_and_sin(slice(None))
    return ops.store_pages(
        q, k, v, *where, cos, sin, page_scales=scales, q_norm=heads.q_norm, k_norm=heads.k_norm, eps=heads.eps
    )


def rotate(tokens: Pass, layer: int, heads: Heads, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """q and k without their norms. `store_pages` does that in one launch, and stores no token that lacks a place."""
    nowhere = tokens.once("nowhere", partial(torch.full, q.shape[:1], -1, device=q.device))
    return _store(tokens, layer, Heads(window=heads.window), Chunks(nowhere, nowhere), q, k, v)


class _Segments:
    """A pass in which each segment of a request is a request of its own, with a row of the table."""

    def __init__(self, tokens: Pass, length: int) -> None:
        table = tokens.tables[length]
        columns = length // PAGE_TOKENS
        if extra := -table.shape[1] % columns:
            table = pad(table, (0, extra), value=-1)
        self._length = length
        self._count = table.shape[1] // columns
        self._table = table.reshape(-1, columns)
        self.step_tokens = 0 if tokens.steps is None else len(tokens.steps.positions) * tokens.steps.tokens
        self.steps = None if tokens.steps is None else self._of_steps(tokens, tokens.steps)
        self.chunks = None if tokens.chunks is None else self._of_chunks(tokens, tokens.chunks)

    def _places(self, rows: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Padding stays negative, and a position past the table stays past it."""
        segments = (positions // self._length).clamp(0, self._count - 1)
        return rows * self._count + segments, positions - segments * self._length

    def _of_steps(self, tokens: Pass, steps: Steps) -> Pass:
        """A step may cross into the next segment, so each of its tokens gets a row."""
        rows = torch.arange(self.step_tokens, device=steps.positions.device) // steps.tokens
        rows, positions = self._places(rows, _step_positions(steps))
        tables: dict[Window, Tensor] = {self._length: self._table.index_select(0, rows)}
        angles = tokens.angles[:, : self.step_tokens]
        return Pass(tokens.cache, tables, angles, Steps(positions, 1, steps.columns), settled=False)

    def _cut(self, listed: Sequence[Chunk]) -> Iterator[Chunk]:
        for row, start, length in listed:
            end = start + length
            for segment in range(start // self._length, (end - 1) // self._length + 1):
                first = segment * self._length
                own_start = max(start - first, 0)
                yield Chunk(row * self._count + segment, own_start, min(end - first, self._length) - own_start)

    def _of_chunks(self, tokens: Pass, chunks: Chunks) -> Pass:
        own = Chunks(*self._places(chunks.rows, chunks.positions), list(self._cut(chunks.listed)))
        return Pass(tokens.cache, {self._length: self._table}, tokens.angles[:, self.step_tokens :], chunks=own)


def attend_in_segments(tokens: Pass, layer: int, heads: Heads, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Llama 4's chunked attention. A text is cut into segments of `heads.window` tokens, and each sees only itself.

    A segment is of whole pages. The window holds all of a token's segment, so the scheduler need know no more.
    """
    length = heads.window
    assert length is not None
    steps = tokens.steps
    if tokens.chunks is None and steps is not None and steps.columns and steps.columns * PAGE_TOKENS <= length:
        return tokens.attend(layer, heads, q, k, v)
    segments = tokens.once(("segments", length), partial(_Segments, tokens, length))
    split = segments.step_tokens
    parts = []
    if (own := segments.steps) is not None:
        assert steps is not None and own.steps is not None
        if steps.tokens > 1:  # as rows of their own they would not see each other's keys
            _store(own, layer, heads, own.once("places", own.steps.as_chunks), q[:split], k[:split], v[:split])
        parts.append(own.attend(layer, heads, q[:split], k[:split], v[:split]))
    if segments.chunks is not None:
        parts.append(segments.chunks.attend(layer, heads, q[split:], k[split:], v[split:]))
    return parts[0] if len(parts) == 1 else torch.cat(parts)
