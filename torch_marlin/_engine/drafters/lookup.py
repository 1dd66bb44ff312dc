"""Prompt lookup: finds the text's end earlier in the text, and proposes what followed there."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..._decoder.blocks import Build
from ..._decoder.products import module_kernels
from ..._runtime.spec import Spec
from ...nn import PromptLookup
from ..request import Request
from ..transfer import upload_into
from . import Anchors, Carried, Draft, DrafterCache, DrafterLayout, DraftSampling, Proposer, Seen
from .costs import DrafterCost


@dataclass(kw_only=True)
class Lookup(Proposer):
    """Each request carries its text."""

    search: PromptLookup

    @staticmethod
    def of(search: PromptLookup) -> "Lookup":
        return Lookup(
            draft_tokens=search.draft_tokens,
            layout=DrafterLayout(carried=Carried(torch.int64, by_position=True)),
            cost=DrafterCost(),
            has_confidence=True,
            search=search,
        )

    def start(self, cache: DrafterCache, rows: Sequence[int], requests: Sequence[Request]) -> None:
        for row, request in zip(rows, requests, strict=True):
            upload_into(cache.carried[row, : len(request.tokens)], request.tokens)

    def propose(self, cache: DrafterCache, anchors: Anchors, count: int, sampling: DraftSampling) -> Draft:
        tokens, confidence = self.search(cache.carried[: len(anchors.ids)], anchors.positions)
        return Draft(tokens[:, :count], confidence=confidence)

    def observe(self, cache: DrafterCache, seen: Seen, anchors: Anchors) -> Tensor:
        text = cache.carried[: len(anchors.ids)]
        if seen.steps is not None and seen.steps.tokens > 1:
            assert seen.ids is not None
            _write(text, seen.steps.token_positions(), seen.ids)
        _write(text, anchors.positions, anchors.ids)
        return self.search(text, anchors.positions)[1]

    def kernels(self, build: Build) -> list[Spec]:
        return module_kernels(self.search, build.dtype, build.target)


def _write(text: Tensor, positions: Tensor, ids: Tensor) -> None:
    """Only a row that has not started, or has ended, has positions outside its text."""
    text.scatter_(1, positions.clamp(0, text.shape[1] - 1).view(len(text), -1), ids.view(len(text), -1))
