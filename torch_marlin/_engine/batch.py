"""The running requests on the device, a row each. Choosing their tokens touches only tensors, so it can be captured.

Between steps the cache holds positions 0..n-1 of a request. Token n, the anchor, is the newest one emitted.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from .. import ops
from .drafters import Draft
from .request import Request
from .sampler import Sampler, SamplerKind
from .transfer import upload

IDLE = -(1 << 40)  # the position of a row that takes no part. Steps add to it, and it stays negative


@dataclass(frozen=True)
class BatchKind:
    """All of the options that a captured step depends on."""

    sampler: SamplerKind
    logprobs: int | None
    is_processed: bool  # the host's logits processors come between the model and the choice


class Batch:
    def __init__(self, kind: BatchKind, rows: int, draft_tokens: int, device: torch.device) -> None:
        self.kind = kind
        self.sampler = Sampler(kind.sampler, rows, draft_tokens, device)
        self._state = torch.zeros(3, rows, dtype=torch.int64, device=device)
        self.anchors = self._state[0]
        self.positions = self._state[1]
        self.rotary_positions = self._state[2]
        # For each token: its id or -1, a score that is finite if all were sound,
        # and with `logprobs` its own, the best ones and their ids.
        self._columns = 2 if kind.logprobs is None else 3 + 2 * kind.logprobs
        self._report = torch.zeros(rows * (draft_tokens + 1) * self._columns, dtype=torch.float64, device=device)
        self._held_logits = torch.empty(0, device=device)
        self.budget = torch.zeros(1, dtype=torch.int64, device=device)  # of the drafts that a step verifies
        self.outlooks = torch.zeros(rows, 1 + draft_tokens, dtype=torch.float32, device=device)  # after its verify_len

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in (self._report, self._held_logits, *self.sampler.by_row))

    def report(self, rows: int, tokens: int) -> Tensor:
        return self._report[: rows * tokens * self._columns].view(rows, tokens, self._columns)

    def clear(self, first: int = 0, end: int | None = None) -> None:
        self._state[0, first:end].zero_()
        self._state[1:, first:end].fill_(IDLE)

    def start(self, rows: Sequence[int], requests: Sequence[Request]) -> None:
        """Their last known tokens become the anchors."""
        positions = [len(request.tokens) - 1 for request in requests]
        offsets = [request.inputs.rotary_offset if request.inputs else 0 for request in requests]
        state = (
            *rows,
            *(request.tokens[-1] for request in requests),
            *positions,
            *map(sum, zip(positions, offsets, strict=True)),
        )
        on_device = upload(state, self._state.device).view(4, -1)
        self._state.index_copy_(1, on_device[0], on_device[1:])
        self.sampler.start(rows, requests)

    def move(self, sources: Tensor, targets: Tensor) -> None:
        for tensor in (self._state.T, *self.sampler.by_row):
            tensor[targets] = tensor[sources]

    def take(
        self, draft: Draft, logits: Tensor, active: Tensor | None = None, running: Tensor | None = None
    ) -> Tensor | None:
        """Emits tokens from logits [rows, drafts + 1, vocabulary], or holds those for the processors.

        active: the rows that these logits are for, if not all.
        running: in lockstep, all rows accept as many drafts as the worst of these.
        Returns how many drafts each row accepted.
        """
        if not self.kind.is_processed:
            return self._emit(draft, logits, self.sampler.penalize(logits, draft.tokens), active, running)
        if not self._held_logits.numel():
            self._held_logits = logits.new_zeros(self._state.shape[1], *logits.shape[1:])
        held = self._held_logits[: logits.shape[0]]
        held.copy_(logits if active is None else logits.where(active[:, None, None], held))
        return None

    def held_scores(self, rows: int) -> Tensor:
        """Float32 [rows, vocabulary] after the penalties, in memory of their own."""
        logits = self._held_logits[:rows]
        scores = self.sampler.penalize(logits, self.no_draft(rows).tokens)[:, 0].to(torch.float32, copy=True)
        if self.kind.sampler.vocab == logits.shape[2]:
            return scores
        unreal = logits.shape[2] - self.kind.sampler.vocab
        return torch.nn.functional.pad(scores[:, : self.kind.sampler.vocab], (0, unreal), value=-torch.inf)

    def emit_held(self, scores: Tensor, active: Tensor | None) -> None:
        rows = len(scores)
        self._emit(self.no_draft(rows), self._held_logits[:rows], scores[:, None], active, None)

    def no_draft(self, rows: int) -> Draft:
        return Draft(self.anchors[:rows, None][:, :0])

    def _emit(
        self, draft: Draft, logits: Tensor, scores: Tensor, active: Tensor | None, running: Tensor | None
    ) -> Tensor:
        rows, drafts = draft.tokens.shape
        accepted, new, chosen_from = self.sampler.choose(draft, scores)
        if drafts and running is not None:
            accepted = accepted.where(running, drafts).amin().expand_as(accepted)
            new = new.masked_fill(torch.arange(drafts + 1, device=new.device) > accepted[:, None], -1)
        report = self.report(rows, drafts + 1)
        ops.commit_tokens(self.anchors[:rows], self._state[1:, :rows], report[..., :2], new, chosen_from, active)
        if self.kind.sampler.methods:
            report[..., 1].log_()  # a token of probability 0 is unsound too
        self.sampler.count(new, active)
        if (count := self.kind.logprobs) is not None:
            _, best, lse = ops.topk_lse(logits, max(1, count), self.kind.sampler.vocab)
            ids = torch.cat((new.clamp(min=0)[..., None], best[..., :count]), 2)
            report[..., 2 : 3 + count].copy_(logits.gather(2, ids) - lse[..., None])
            report[..., 3 + count :].copy_(best[..., :count])
        return accepted
