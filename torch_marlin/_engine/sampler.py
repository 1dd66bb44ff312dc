"""From logits to tokens: penalties, filters, and the verdict on the drafts."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from .. import ops
from .._cuda.sampling.commit_tokens import CommitTokens
from .._cuda.sampling.summarize_rows import SummarizeRows
from .._cuda.sampling.topk_lse import TopkLse
from .._cuda.sampling.verify_greedy import VerifyGreedy
from .._cuda.sampling.verify_sampling import VerifySampling
from ..meta.speculative import MAX_CANDIDATES
from .drafters import Draft, DraftSampling
from .request import Request, Sampling
from .transfer import upload, upload_into

_ONLY_THE_BEST = 1e-30  # as a top_p
# How a request's probabilities are found: from its best few tokens, from all of them sorted, or with no filter.
_FEW, _SORTED, _UNFILTERED = range(3)

SAMPLER_KERNELS = (SummarizeRows(), TopkLse(), VerifyGreedy(), VerifySampling(), CommitTokens())


def _method(sampling: Sampling, vocab: int) -> int:
    """It depends on the request alone, so that no neighbour changes its draws."""
    top_k = min(sampling.top_k or vocab, vocab)
    if sampling.temperature == 0:
        return _FEW
    if top_k == vocab and sampling.top_p == 1 and sampling.min_p == 0:
        return _UNFILTERED
    return _FEW if top_k <= MAX_CANDIDATES else _SORTED


@dataclass(frozen=True)
class SamplerKind:
    """All of the options that a captured step depends on."""

    vocab: int
    methods: tuple[int, ...]  # none if all requests are greedy
    penalized: bool

    @staticmethod
    def of(requests: Sequence[Request], vocab: int) -> "SamplerKind":
        samplings = {request.sampling for request in requests}
        is_sampled = any(each.temperature for each in samplings)
        methods = sorted({_method(each, vocab) for each in samplings}) if is_sampled else ()
        penalized = any(
            each.repetition_penalty != 1 or each.presence_penalty or each.frequency_penalty for each in samplings
        )
        return SamplerKind(vocab, tuple(methods), penalized)

    @property
    def best_needed(self) -> int | None:
        """How many of the best logits decide a token. None if any may."""
        if self.penalized or self.methods not in ((), (_FEW,)):
            return None
        return min(self.vocab, MAX_CANDIDATES) if self.methods else 1


class Sampler:
    """It has a row for each running request. Its methods work on as many rows as their tensors have."""

    def __init__(self, kind: SamplerKind, rows: int, draft_tokens: int, device: torch.device) -> None:
        self.kind = kind
        floats: dict[str, Any] = {"dtype": torch.float32, "device": device}
        self._settings = torch.ones(rows, 9, **floats)
        columns = self._settings[:, None, None].unbind(3)
        self._temperature, self._last_kept, self._top_p, self._min_p = columns[:4]
        self._repetition, self._presence, self._frequency, self._method, self._is_greedy = columns[4:]
        self._uniforms = torch.zeros(rows, 2 * draft_tokens + 1, **floats)  # for the bonus, the drafts and the verdicts
        self._counts = torch.zeros(rows, kind.vocab * kind.penalized, **floats)  # of the new tokens
        self._in_prompt = torch.zeros_like(self._counts, dtype=torch.bool)
        self._settings[:, 1] = 0

    @property
    def by_row(self) -> list[Tensor]:
        if self.kind.penalized:
            return [self._settings, self._counts, self._in_prompt]
        return [self._settings] if self.kind.methods else []

    def _settings_of(self, sampling: Sampling) -> tuple[float, ...]:
        is_greedy = sampling.temperature == 0
        last_kept = 0 if is_greedy else min(sampling.top_k or self.kind.vocab, self.kind.vocab) - 1
        top_p = _ONLY_THE_BEST if is_greedy else max(sampling.top_p, _ONLY_THE_BEST)
        method = _method(sampling, self.kind.vocab)
        return sampling.temperature or 1.0, last_kept, top_p, *sampling[3:], method, is_greedy

    def start(self, rows: Sequence[int], requests: Sequence[Request]) -> None:
        if not self.by_row:
            return
        device = self._settings.device
        on_device = upload(rows, device)
        settings = [number for request in requests for number in self._settings_of(request.sampling)]
        self._settings[on_device] = upload(settings, device, "f").view(len(rows), -1)
        if not self.kind.penalized:
            return
        vocab = self.kind.vocab
        pairs = list(zip(rows, requests, strict=True))
        in_prompts = (
            row * vocab + token
            for row, each in pairs
            for token in set(each.tokens[: each.prompt_length])
            if token < vocab
        )
        new = upload(
            (row * vocab + token for row, each in pairs for token in each.tokens[each.prompt_length :]), device
        )
        self._in_prompt.index_fill_(0, on_device, False).view(-1).index_fill_(0, upload(in_prompts, device), True)
        self._counts.index_fill_(0, on_device, 0).view(-1).index_add_(0, new, torch.ones_like(new, dtype=torch.float32))

    def draw(self, rows: int, emitting: Sequence[tuple[int, Request]], drafts: int = 0) -> None:
        """Takes the random numbers for the next choice."""
        if not self.kind.methods:
            return
        width = self._uniforms.shape[1]
        uniforms = array("f", bytes(4 * rows * width))
        for row, request in emitting:
            uniforms[row * width : row * width + 2 * drafts + 1] = array("f", request.uniforms(2 * drafts + 1))
        upload_into(self._uniforms[:rows], uniforms)

    def for_drafter(self, rows: int, drafts: int) -> DraftSampling:
        uniforms = self._uniforms[:rows, 1 : 1 + drafts]
        is_greedy = self._is_greedy[:rows, 0, 0] > 0
        return DraftSampling(
            uniforms, self._temperature[:rows, 0, 0], is_greedy, self.kind.vocab, bool(self.kind.methods)
        )

    def penalize(self, logits: Tensor, drafts: Tensor) -> Tensor:
        """logits: [rows, drafts + 1, vocabulary]. Each counts the drafts before it."""
        if not self.kind.penalized:
            return logits
        rows, tokens, _ = logits.shape
        scores = logits[..., : self.kind.vocab].float()
        counts = self._counts[:rows, None]
        if tokens > 1:
            earlier = counts.new_ones(tokens, tokens - 1).tril(-1).expand(rows, -1, -1)
            ids = drafts.clamp(0, self.kind.vocab - 1)[:, None].expand(-1, tokens, -1)
            counts = counts.expand(-1, tokens, -1).scatter_add(2, ids, earlier)
        emitted = counts > 0
        repeated = torch.where(scores < 0, scores * self._repetition[:rows], scores / self._repetition[:rows])
        scores = torch.where(emitted | self._in_prompt[:rows, None], repeated, scores)
        return scores - emitted * self._presence[:rows] - counts * self._frequency[:rows]

    def _probabilities(self, scores: Tensor, method: int) -> Tensor:
        """Over all the columns, as a drafter's are."""
        rows, tokens, columns = scores.shape
        vocab = self.kind.vocab
        if method == _UNFILTERED:
            real = scores[..., :vocab].float()
            probs = ((real - real.amax(-1, keepdim=True)) / self._temperature[:rows]).softmax(-1)
            return probs if vocab == columns else pad(probs, (0, columns - vocab))
        if method == _FEW:
            best, ids, _ = ops.topk_lse(scores, min(vocab, MAX_CANDIDATES), vocab)
        else:
            best, ids = scores[..., :vocab].sort(descending=True, stable=True)
            best = best.float()
        weights = ((best - best[..., :1]) / self._temperature[:rows]).exp()
        last_kept = self._last_kept[:rows].long().clamp(max=best.shape[2] - 1)
        weights = weights * (best >= best.gather(2, last_kept.expand(-1, tokens, -1)))
        sums = weights.cumsum(-1)
        # top_p keeps the fewest best tokens whose probabilities reach it.
        weights = weights * ((sums - weights < self._top_p[:rows] * sums[..., -1:]) & (weights >= self._min_p[:rows]))
        probs = weights / weights.sum(-1, keepdim=True)
        return probs.new_zeros(scores.shape).scatter_(2, ids, probs)

    def choose(self, draft: Draft, scores: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the accepted drafts and the tokens as `ops.verify_greedy` does, and what those were chosen from.

        That is the scores, or the probabilities if any request is sampled.
        """
        rows, drafts = draft.tokens.shape
        if not self.kind.methods:
            accepted, _, new = ops.verify_greedy(draft.tokens, scores, draft.verify_lens, self.kind.vocab)
            return accepted, new, scores
        probs = self._probabilities(scores, self.kind.methods[0])
        for method in self.kind.methods[1:]:
            probs = torch.where(self._method[:rows] == method, self._probabilities(scores, method), probs)
        if draft.probs is not None and draft.ids is None and (extra := draft.probs.shape[2] - probs.shape[2]):
            draft = draft._replace(probs=pad(draft.probs, (0, -extra)))  # it is 0 past the real tokens
        verdicts = self._uniforms[:rows, 1 + drafts : 1 + 2 * drafts]
        accepted, _, new = ops.verify_sampling(
            draft.tokens, probs, verdicts, self._uniforms[:rows, 0], draft.probs, draft.ids, draft.verify_lens
        )
        return accepted, new, probs

    def count(self, new: Tensor, active: Tensor | None) -> None:
        if self.kind.penalized:
            if active is not None:
                new = new.where(active[:, None], -1)
            self._counts[: new.shape[0]].scatter_add_(1, new.clamp(min=0), (new >= 0).float())
