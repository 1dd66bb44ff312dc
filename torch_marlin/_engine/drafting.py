"""A drafter's part in a call, on the host and within the step."""

from collections.abc import Callable, Mapping
from functools import partial

import torch
from torch import Tensor

from .. import ops
from .batch import Batch
from .drafters import Anchors, Draft, DrafterCache, Proposer, Seen
from .drafters.policy import LEAST_SURVIVAL, Choice, DraftPolicy, Verdict
from .loop import Emitting
from .request import Request
from .transfer import Download


def _anchors(batch: Batch, rows: int, columns: int | None) -> Anchors:
    return Anchors(batch.anchors[:rows], batch.positions[:rows], columns)


class Drafting:
    """policy: None drafts the most at each step."""

    def __init__(self, drafter: Proposer, policy: DraftPolicy | None) -> None:
        self.drafter = drafter
        self._policy = policy
        self._reports = policy is not None and drafter.has_confidence
        self._schedules = policy is not None and policy.has_budget

    @property
    def key(self) -> tuple[bool, ...]:
        """All of it that a captured pass depends on, besides the drafter and the count."""
        return self._reports, self._schedules

    @property
    def has_given_up(self) -> bool:
        return self._policy is not None and self._policy.has_given_up

    def choose(self, batch: Batch, emitting: Emitting) -> Choice:
        if self._policy is None:
            return Choice(self.drafter.draft_tokens)
        choice = self._policy.choose([request for _, request in emitting])
        if choice.budget is not None:
            batch.budget.fill_(choice.budget)
        return choice

    def propose(self, cache: DrafterCache, batch: Batch, rows: int, count: int, columns: int | None = None) -> Draft:
        if not count:
            return batch.no_draft(rows)
        anchors = _anchors(batch, rows, columns)
        draft = self.drafter.propose(cache, anchors, count, batch.sampler.for_drafter(rows, count))
        if not self._schedules or draft.confidence is None:
            return draft
        confidence = draft.confidence[:, :count] * (anchors.positions[:, None] >= 0)
        return draft._replace(verify_lens=ops.schedule_verify_lens(confidence, batch.budget, LEAST_SURVIVAL))

    def observe(self, cache: DrafterCache, batch: Batch, rows: int, seen: Seen, columns: int | None = None) -> None:
        """After the verdict."""
        outlook = self.drafter.observe(cache, seen, _anchors(batch, rows, columns))
        if not self._reports:
            return
        report = batch.outlooks[:rows]
        if outlook is None:
            report[:, 1].fill_(-1)
        else:
            report[:, 1:].copy_(outlook)
        if seen.draft is not None and seen.draft.verify_lens is not None:
            report[:, 0].copy_(seen.draft.verify_lens)

    def feedback(
        self, batch: Batch, rows: int, emitting: Emitting, choice: Choice | None
    ) -> Callable[[Mapping[Request, int]], None] | None:
        """For the pass that has just been launched. choice: None for one over prompts."""
        if self._policy is None or not emitting:
            return None
        outlooks = Download(batch.outlooks[:rows]) if self._reports else None
        return partial(_teach, self._policy, emitting, choice, outlooks)


def _teach(
    policy: DraftPolicy,
    emitting: Emitting,
    choice: Choice | None,
    outlooks: Download | None,
    accepted: Mapping[Request, int],
) -> None:
    reports = None if outlooks is None else outlooks.wait().tolist()
    verdicts: list[Verdict | None] = []
    for row, request in emitting:
        verified = 0 if choice is None else choice.drafts
        if reports is not None:
            verify_len, *confidence = reports[row]
            policy.expect(request, None if request.is_finished or confidence[0] < 0 else confidence)
            if choice is not None and choice.budget is not None:
                verified = int(verify_len) - 1
        verdicts.append(Verdict(verified, accepted[request]) if request in accepted else None)
    if choice is not None:
        policy.learn(choice, verdicts)


def unverified_tokens(draft: Draft) -> Tensor | None:
    """As `Pass` takes them."""
    if draft.verify_lens is None:
        return None
    depths = torch.arange(draft.tokens.shape[1] + 1, device=draft.tokens.device)
    return (depths >= draft.verify_lens[:, None]).view(-1, 1)
