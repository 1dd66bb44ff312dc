"""Chooses each step's number of drafts: the one with the most expected tokens for its cost.

A request's *outlook* gives each of its next drafts a grade, from the drafter's confidence or else from the draft's
depth. How often the drafts of a grade were accepted lately is counted over all requests. Counts fade, so a grade that
has fallen out of use is tried again after a while. After some steps in a row in which nothing was accepted, those
tries grow rare.
"""

from bisect import bisect
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import accumulate
from operator import mul
from typing import NamedTuple

from ..request import Request
from . import Proposer
from .costs import Machine, Weights

Outlook = tuple[int, ...]

_GRADES = 20  # a confidence is rounded to so many parts
_BY_DEPTH = (0.8, 0.75, 0.7)  # for a drafter without a confidence
_PRIOR_DRAFTS = 2.5  # the weight of a grade's own value against the counts
_FADING = 0.985  # at each step
_COUNTS = (0, 1, 2, 3, 5, 7, 11, 15, 23)  # each is a graph of its own
_BARS = (0.1, 0.25, 0.4, 0.55)  # the chances of being accepted below which a draft may go unverified
LEAST_SURVIVAL = _BARS[0]
# A drafter whose upkeep is more than this share of a step is let go once it has lost the time of so many steps.
_DEAR_UPKEEP = 0.05
_MAX_LOST_STEPS = 12
_PAUSES = (0, 0, 0, 0, 0, 4, 12, 24, 48)  # the steps before the next try, by the tries that have failed in a row


def draft_counts(most: int) -> tuple[int, ...]:
    return (*(count for count in _COUNTS if count < most), most)


def _graded(confidence: Sequence[float]) -> Outlook:
    return tuple(round(each * _GRADES) if 0 <= each <= 1 else 0 for each in confidence)


class Choice(NamedTuple):
    drafts: int  # of each request
    budget: int | None = None  # of drafts to verify over all requests; None verifies each
    outlooks: Sequence[Outlook] = ()  # that it rests on
    steps: float = 1.0  # its cost in steps without a drafter


class Verdict(NamedTuple):
    verified: int
    accepted: int


class DraftPolicy:
    """token_bytes: of the keys that a step reads for each earlier token.

    most_tokens: of a step with drafts.
    lockstep: all requests accept as many drafts as the worst. Each count is then a compiled step, so there are two.
    """

    def __init__(
        self,
        drafter: Proposer,
        model: Weights,
        machine: Machine,
        token_bytes: float,
        most_tokens: int,
        lockstep: bool = False,
    ) -> None:
        self._cost = drafter.cost
        self._model = model
        self._machine = machine
        self._token_bytes = token_bytes
        self._most_tokens = most_tokens
        self._lockstep = lockstep
        self.has_budget = drafter.has_confidence and not lockstep
        self._counts = (0, drafter.draft_tokens) if lockstep else draft_counts(drafter.draft_tokens)
        self._usual = _graded([_BY_DEPTH[min(depth, len(_BY_DEPTH) - 1)] for depth in range(drafter.draft_tokens)])
        self._outlooks: dict[Request, Outlook] = {}
        self._tried = [0.0] * (_GRADES + 1)
        self._accepted = [0.0] * (_GRADES + 1)
        self._lost_steps = 0.0
        self._failed_tries = 0
        self._idle_steps = 0
        self.has_given_up = False

    def _rate(self, grade: int, prior: float) -> float:
        return (self._accepted[grade] + _PRIOR_DRAFTS * prior) / (self._tried[grade] + _PRIOR_DRAFTS)

    def _rates(self, outlook: Outlook) -> Iterator[float]:
        """Without a confidence, a depth that has seldom been reached is taken to fare like the one before it."""
        trust = 1.0
        for grade in outlook:
            yield (rate := self._rate(grade, min(1.0, trust * grade / _GRADES)))
            if outlook is self._usual:
                trust = rate * _GRADES / grade

    def _survivals(self, outlooks: Sequence[Outlook]) -> list[tuple[list[float], int]]:
        """The chance that each draft is accepted, and how many requests have those chances."""
        groups = [(list(accumulate(self._rates(own), mul)), alike) for own, alike in Counter(outlooks).items()]
        if not self._lockstep:
            return groups
        together = [1.0] * len(self._usual)
        for survivals, requests in groups:
            together = [each * own**requests for each, own in zip(together, survivals, strict=True)]
        return [(together, len(outlooks))]

    def choose(self, requests: Sequence[Request]) -> Choice:
        rows = len(requests)
        machine = self._machine
        outlooks = [self._outlooks.get(request, self._usual) for request in requests]
        groups = self._survivals(outlooks)
        keys = self._token_bytes * sum(len(request.tokens) for request in requests)
        plain = keys * (1 + machine.attention) + self._model.time(machine, rows)
        upkeep = self._cost.following(machine, rows) / plain
        if upkeep > _DEAR_UPKEEP and self._lost_steps > _MAX_LOST_STEPS and not self._lockstep:
            self.has_given_up = True
            return Choice(0, None, outlooks)

        best = Choice(0, None, outlooks, 1 + upkeep)
        is_guessing = all(outlook is self._usual for outlook in outlooks)
        if is_guessing and self._idle_steps < _PAUSES[min(self._failed_tries, len(_PAUSES) - 1)]:
            self._idle_steps += 1
            return best
        best_speed = rows / best.steps
        bars = _BARS if self.has_budget else (0.0,)
        drafts = [0] * (len(bars) + 1)  # between each bar and the next
        gains = [0.0] * (len(bars) + 1)
        wanted = max(request.max_length - len(request.tokens) - request.in_flight for request in requests) - 1
        for depth in range(min(self._counts[-1], self._most_tokens // rows - 1)):
            for survivals, alike in groups:
                place = bisect(bars, survivals[depth])
                drafts[place] += alike
                gains[place] += alike * survivals[depth] * (depth < wanted)
            if not sum(drafts[1:]):
                break
            if (count := depth + 1) not in self._counts:
                continue
            tokens = rows * (count + 1)
            fixed = self._cost.drafting(machine, rows, count) + self._cost.following(machine, tokens)
            fixed += keys * (1 + machine.attention * (count + 1))
            for bar in range(1, len(drafts)):
                budget = sum(drafts[bar:])
                steps = (fixed + self._model.time(machine, tokens, rows + budget)) / plain
                if (speed := (rows + sum(gains[bar:])) / steps) > best_speed:
                    best_speed = speed
                    best = Choice(count, budget if self.has_budget else None, outlooks, steps)
        self._idle_steps = 0 if best.drafts else self._idle_steps + 1
        return best

    def expect(self, request: Request, confidence: Sequence[float] | None) -> None:
        if confidence is None:
            self._outlooks.pop(request, None)
        else:
            self._outlooks[request] = _graded(confidence)

    def learn(self, choice: Choice, verdicts: Sequence[Verdict | None]) -> None:
        """verdicts: of the choice's requests, or None for one that had ended."""
        self._tried = [each * _FADING for each in self._tried]
        self._accepted = [each * _FADING for each in self._accepted]
        pairs = [(own, each) for own, each in zip(choice.outlooks, verdicts, strict=True) if each is not None]
        gained = 0
        for outlook, verdict in pairs:
            for depth in range(min(verdict.accepted + 1, verdict.verified)):
                self._tried[outlook[depth]] += 1
                self._accepted[outlook[depth]] += depth < verdict.accepted
            gained += verdict.accepted
        self._failed_tries = 0 if gained else self._failed_tries + (choice.drafts > 0)
        self._lost_steps += choice.steps - 1 - gained / max(1, len(pairs))
