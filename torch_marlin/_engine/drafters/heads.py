"""From a drafter's final states to drafts."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from ... import ops
from ..._cuda.sampling.selector_walk import SelectorWalk
from ..._decoder.blocks import Build
from ..._decoder.products import Norm, Projection, project, projection_kernels
from ..._runtime.spec import Spec
from . import Draft, DraftSampling

_CANDIDATES = 32  # among which a sampled draft is drawn


class Scorer(Protocol):
    def best(self, hidden: Tensor, count: int, valid_vocab: int) -> tuple[Tensor, Tensor]:
        """The logits and ids of at most `count` tokens, the best first. No id comes twice."""

    def kernels(self, build: Build) -> list[Spec]: ...


@dataclass(slots=True)
class Head:
    projection: Projection
    columns: int  # that stand for tokens
    token_ids: Tensor | None = None  # of each column, for a reduced vocabulary
    norm: Norm | None = None
    divisor: float = 1.0
    cap: float | None = None

    def logits(self, hidden: Tensor) -> Tensor:
        logits = project(self.projection, hidden, self.norm)
        if self.cap is not None:
            logits = (logits / self.cap).tanh() * self.cap
        return logits if self.divisor == 1 else logits / self.divisor

    def valid_columns(self, valid_vocab: int) -> int:
        return min(self.columns, valid_vocab) if self.token_ids is None else self.columns

    def ids_of(self, columns: Tensor) -> Tensor:
        return columns if self.token_ids is None else self.token_ids[columns]

    def best(self, hidden: Tensor, count: int, valid_vocab: int) -> tuple[Tensor, Tensor]:
        valid = self.valid_columns(valid_vocab)
        values, columns, _ = ops.topk_lse(self.logits(hidden), min(count, valid), valid)
        return values, self.ids_of(columns)

    def kernels(self, build: Build) -> list[Spec]:
        return [*projection_kernels([self.projection], self.norm, build.dtype, build.target), SelectorWalk()]


@dataclass(slots=True)
class ClusteredHead:
    """It scores only the tokens of the best clusters."""

    centroids: Projection
    clusters: int  # that are kept
    members: Tensor  # [all clusters, their tokens]
    weight: Tensor

    def best(self, hidden: Tensor, count: int, valid_vocab: int) -> tuple[Tensor, Tensor]:
        ids = self.members[project(self.centroids, hidden).topk(self.clusters).indices].flatten(1)
        logits = (self.weight[ids] @ hidden[:, :, None])[:, :, 0]
        values, columns, _ = ops.topk_lse(logits, min(count, ids.shape[1]))
        return values, ids.gather(1, columns)

    def kernels(self, build: Build) -> list[Spec]:
        return [*projection_kernels([self.centroids], None, build.dtype, build.target), SelectorWalk()]


def _draw(head: Scorer, hidden: Tensor, depth: int, sampling: DraftSampling) -> Draft:
    values, ids = head.best(hidden, _CANDIDATES if sampling.with_probs else 1, sampling.valid_vocab)
    if not sampling.with_probs:
        return Draft(ids)
    scores = values[:, None, None].expand(-1, -1, values.shape[1], -1).contiguous()
    uniforms = sampling.uniforms[:, depth : depth + 1]
    tokens, probs = ops.selector_walk(ids[:, None], scores, uniforms, sampling.temperatures, sampling.greedy_mask)
    return Draft(tokens, probs, ids[:, None])


def one_by_one(
    head: Scorer, hidden_after: Callable[[list[Tensor]], Tensor], count: int, sampling: DraftSampling
) -> Draft:
    """hidden_after: the final states [rows, hidden] after the drafts so far, each [rows]."""
    drafts: list[Draft] = []
    for depth in range(count):
        drafts.append(_draw(head, hidden_after([each.tokens[:, 0] for each in drafts]), depth, sampling))
    if count == 1:
        return drafts[0]
    fields = zip(*(each[: 3 if sampling.with_probs else 1] for each in drafts), strict=True)
    return Draft(*(torch.cat(parts, 1) for parts in fields))
