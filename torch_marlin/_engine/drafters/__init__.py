"""What proposes tokens for the model to verify.

A step is `propose`, the model's pass over the anchor and the drafts, the verdict, and `observe`. A pass over prompts
has only the last three. Both methods touch nothing but tensors, so they are captured with the rest.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..._decoder.blocks import Build
from ..._decoder.cache import PagedCache, StateShape, Window
from ..._decoder.passes import Chunks, Pass, Steps, runs_of
from ..._runtime.spec import Spec
from ..request import Request
from .costs import DrafterCost


class DraftSampling(NamedTuple):
    uniforms: Tensor  # [rows, drafts]
    temperatures: Tensor
    greedy_mask: Tensor
    valid_vocab: int
    with_probs: bool


class Draft(NamedTuple):
    """The first three are as `ops.verify_sampling` takes them."""

    tokens: Tensor
    probs: Tensor | None = None
    ids: Tensor | None = None
    confidence: Tensor | None = None  # [rows, at least the drafts]: that each is accepted, if those before it are
    verify_lens: Tensor | None = None


class Anchors(NamedTuple):
    """The newest token of each of the first rows. The model has not run it yet."""

    ids: Tensor
    positions: Tensor  # a negative one marks a row that takes no part
    columns: int | None = None  # as in `Steps`


class Seen(NamedTuple):
    """A pass of the model. Its tokens are those of the steps, and then those of the chunks."""

    steps: Steps | None
    chunks: Chunks | None
    tapped: Tensor | None  # [tokens, taps * hidden]
    ids: Tensor | None = None
    draft: Draft | None = None
    accepted: Tensor | None = None  # [rows], in a pass of steps alone
    last_tokens: Tensor | None = None  # [rows], in any other: the token from which each new anchor came, or -1
    following: Tensor | None = None  # there too, each token's next, as far as the prompts tell it

    def newest(self) -> Tensor | None:
        """As `last_tokens`, for any pass. None for a step without drafts, in which each row has only that token."""
        if self.last_tokens is not None:
            return self.last_tokens
        assert self.steps is not None and self.accepted is not None
        tokens = self.steps.tokens
        if tokens == 1:
            return None
        return torch.arange(0, len(self.accepted) * tokens, tokens, device=self.accepted.device) + self.accepted

    def next_ids(self, newest: Tensor | None, anchors: Anchors) -> Tensor:
        """The token that follows each. Those of rejected drafts mean nothing."""
        if newest is None:
            return anchors.ids
        assert self.ids is not None
        known = pad(self.ids[1:], (0, 2)) if self.following is None else pad(self.following, (0, 1))
        return known.index_put_((newest,), anchors.ids)[:-1]


class Carried(NamedTuple):
    """The form of a row of `DrafterCache.carried`."""

    dtype: torch.dtype = torch.float32
    width: int = 0
    by_position: bool = False  # whether it has a further column for each position


class DrafterLayout(NamedTuple):
    states: tuple[StateShape, ...] = ()
    angles: int = 0
    carried: Carried = Carried()
    block_reach: int = 0  # the positions past the anchor that it writes, however few drafts are taken

    def reach(self, draft_tokens: int) -> int:
        """The positions past the anchor for which a step needs room."""
        return max(draft_tokens, self.block_reach)


@dataclass
class DrafterCache:
    pages: PagedCache
    tables: Mapping[Window, Tensor]
    angles: Tensor  # [cosines and sines, positions, angles]
    carried: Tensor  # a row for each request, from one pass to the next
    model_pages: PagedCache | None = None

    @staticmethod
    def new(
        layout: DrafterLayout,
        rows: int,
        positions: int,
        pages: Mapping[Window, int],
        tables: Mapping[Window, Tensor],
        dtype: torch.dtype,
        device: torch.device,
    ) -> "DrafterCache":
        angles = torch.zeros(2, positions, layout.angles, dtype=torch.float32, device=device)
        width = layout.carried.width + layout.carried.by_position * positions
        carried = torch.zeros(rows, width, dtype=layout.carried.dtype, device=device)
        return DrafterCache(PagedCache(layout.states, pages, dtype, device), tables, angles, carried)

    def angles_at(self, positions: Tensor) -> Tensor:
        return self.angles.index_select(1, positions.clamp(0, self.angles.shape[1] - 1))

    def pass_over(self, steps: Steps | None, chunks: Chunks | None = None) -> Pass:
        runs = runs_of({window: self.tables[window] for window in self.pages.windows}, steps, chunks)
        parts = [] if steps is None else [steps.token_positions()]
        if chunks is not None:
            parts.append(chunks.positions)
        positions = parts[0] if len(parts) == 1 else torch.cat(parts)
        return Pass(self.pages, self.tables, self.angles_at(positions), steps, chunks, runs)

    def carry(self, values: Tensor, newest: Tensor | None) -> None:
        """Keeps, for each row that has a new anchor, the values [tokens, width] of the token before that."""
        if newest is None:
            self.carried[: len(values)].copy_(values)
            return
        carried = self.carried[: len(newest)]
        carried.copy_(values[newest].where(newest[:, None] >= 0, carried))


@dataclass(kw_only=True)
class Proposer:
    draft_tokens: int  # the most
    layout: DrafterLayout
    cost: DrafterCost
    taps: tuple[int, ...] = ()  # the model's layers after which it reads the residual stream. -1 is the embedding
    has_confidence: bool = False  # whether its drafts come with one
    fill_angles: Callable[[Tensor], None] = lambda table: None  # [cosines and sines, positions, angles]

    def start(self, cache: DrafterCache, rows: Sequence[int], requests: Sequence[Request]) -> None:
        """On the host, before the pass in which these requests' prompts end."""

    def propose(self, cache: DrafterCache, anchors: Anchors, count: int, sampling: DraftSampling) -> Draft:
        raise NotImplementedError

    def observe(self, cache: DrafterCache, seen: Seen, anchors: Anchors) -> Tensor | None:
        """anchors: the new ones. May return its outlook [rows, draft tokens]: the confidence of its next drafts."""
        raise NotImplementedError

    def kernels(self, build: Build) -> list[Spec]:
        return []
