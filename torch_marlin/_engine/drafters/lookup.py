"""Prompt lookup: finds the text's end earlier in the text, and proposes what followed there."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..request import Request
from ..transfer import upload_into
from . import Anchors, Carried, Draft, DrafterCache, DrafterLayout, DraftSampling, Proposer, Seen
from .costs import DrafterCost

# That the next token continues a match, by the match's length. The policy corrects these as it goes.
_CONFIDENCE = (0.0, 0.15, 0.3, 0.45, 0.55, 0.65, 0.7, 0.7, 0.8, 0.8, 0.8, 0.8, 0.9, 0.9, 0.9, 0.9, 0.95)
_LONGEST = len(_CONFIDENCE) - 1
# A request's row: where its match ends, the match's length, tokens that match nothing, its text, and a spare column.
_END = 0
_LENGTH = 1
_PADDING = 2
_TEXT = _PADDING + _LONGEST - 1


@dataclass(kw_only=True)
class Lookup(Proposer):
    confidences: Tensor  # [length of the match, drafts]

    @staticmethod
    def new_confidences(draft_tokens: int, device: torch.device) -> Tensor:
        """Each accepted draft makes the match longer."""
        by_length = [
            [_CONFIDENCE[min(length + depth, _LONGEST)] * (length > 0) for depth in range(draft_tokens)]
            for length in range(_LONGEST + 1)
        ]
        return torch.tensor(by_length, dtype=torch.float32, device=device)

    @staticmethod
    def of(confidences: Tensor) -> "Lookup":
        return Lookup(
            draft_tokens=confidences.shape[1],
            layout=DrafterLayout(carried=Carried(torch.int32, _TEXT + 1, by_position=True)),
            cost=DrafterCost(),
            has_confidence=True,
            confidences=confidences,
        )

    def start(self, cache: DrafterCache, rows: Sequence[int], requests: Sequence[Request]) -> None:
        for row, request in zip(rows, requests, strict=True):
            text = array("q", [-1]) * (_TEXT - _PADDING) + request.tokens
            upload_into(cache.carried[row, _PADDING : _PADDING + len(text)], text)

    def propose(self, cache: DrafterCache, anchors: Anchors, count: int, sampling: DraftSampling) -> Draft:
        """A copy that reaches the anchor starts over, as a repeating text would."""
        rows = cache.carried[: len(anchors.ids)]
        end = rows[:, _END, None]
        period = (anchors.positions[:, None] - end).clamp(min=1)
        places = end + 1 + torch.arange(count, device=rows.device) % period
        tokens = rows[:, _TEXT:].gather(1, places.clamp(max=rows.shape[1] - _TEXT - 1)).long()
        return Draft(tokens, confidence=self.confidences[rows[:, _LENGTH]])

    def observe(self, cache: DrafterCache, seen: Seen, anchors: Anchors) -> Tensor:
        rows = cache.carried[: len(anchors.ids)]
        if seen.steps is not None and seen.steps.tokens > 1:
            assert seen.ids is not None
            _write(rows, seen.steps.token_positions().view(len(rows), -1), seen.ids[:-1].view(len(rows), -1))
        _write(rows, anchors.positions[:, None], anchors.ids[:, None])

        windows = rows[:, _PADDING:-1].unfold(1, _LONGEST, 1)[:, : anchors.length]  # that end at each position
        positions = torch.arange(windows.shape[1], device=rows.device)
        last = anchors.positions.clamp(0, len(positions) - 1)[:, None]
        suffix = windows.gather(1, last[:, :, None].expand(-1, -1, _LONGEST))
        places = torch.arange(1, _LONGEST + 1, dtype=torch.uint8, device=rows.device)
        lengths = (_LONGEST - ((windows != suffix) * places).amax(2)) * (positions < last)
        best = (lengths.long() << 32 | positions * (lengths > 0)).amax(1)  # the longest, and of those the latest
        rows[:, _END].copy_(best & 0xFFFFFFFF)
        rows[:, _LENGTH].copy_(best >> 32)
        return self.confidences[rows[:, _LENGTH]]


def _write(rows: Tensor, positions: Tensor, ids: Tensor) -> None:
    """A position outside the text goes to the spare column."""
    text = rows[:, _TEXT:]
    text.scatter_(1, positions.clamp(-1, text.shape[1] - 1) % text.shape[1], ids.int())
