"""From logits to tokens: penalties, filters, and the verdict on the drafts."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from .. import ops
from ..meta.speculative import MAX_CANDIDATES
from .drafter import Draft, Sampling
from .options import Options

_ONLY_THE_BEST = 1e-30  # as a top_p


@dataclass(frozen=True)
class SamplerKind:
    """All of the options that a captured step depends on."""

    vocab: int
    sampled: bool
    candidates: int | None  # the best tokens that the filters look at; None without filters
    penalized: bool

    @staticmethod
    def of(options: Options) -> "SamplerKind":
        vocab, sampled = options.valid_vocab, any(options.temperature)
        kept = [(k or vocab) if t else 1 for t, k in zip(options.temperature, options.top_k, strict=True)]
        filtered = sampled and (min(kept) < vocab or min(options.top_p) < 1 or any(options.min_p))
        candidates = min(vocab, MAX_CANDIDATES) if max(kept) <= MAX_CANDIDATES else vocab
        penalties = (*(each - 1 for each in options.repetition_penalty), *options.presence_penalty)
        penalized = any(penalties) or any(options.frequency_penalty)
        return SamplerKind(vocab, sampled, candidates if filtered else None, penalized)


class Sampler:
    def __init__(self, kind: SamplerKind, batch: int, capacity: int, slots: int, device: torch.device) -> None:
        self.kind, self.slots = kind, slots
        floats: dict[str, Any] = {"dtype": torch.float32, "device": device}
        self._numbers = torch.zeros(6, batch, 1, 1, **floats)
        self.temperature, self.top_p, self.min_p, self.repetition, self.presence, self.frequency = self._numbers
        self.last_kept = torch.zeros(batch, 1, 1, dtype=torch.int64, device=device)  # top_k - 1
        self.greedy = torch.ones(batch, dtype=torch.bool, device=device)
        # Each step takes the row at its anchor's position: for the walk, the verdicts and the bonus.
        self.uniforms = torch.zeros(batch, capacity if kind.sampled else 1, 2 * slots + 1, **floats)
        self.counts = torch.zeros(batch, kind.vocab * kind.penalized, **floats)  # of the new tokens
        self.in_prompt = torch.zeros_like(self.counts, dtype=torch.bool)

    @property
    def nbytes(self) -> int:
        return self.uniforms.nbytes + self.counts.nbytes + self.in_prompt.nbytes

    def start(self, options: Options, rows: list[Tensor], total: int) -> None:
        kind = self.kind
        if not (kind.sampled or kind.penalized):
            return
        top_p = zip(options.temperature, options.top_p, strict=True)
        numbers = (
            [each or 1.0 for each in options.temperature],
            [max(p, _ONLY_THE_BEST) if t else _ONLY_THE_BEST for t, p in top_p],
            options.min_p,
            options.repetition_penalty,
            options.presence_penalty,
            options.frequency_penalty,
        )
        self._numbers.copy_(torch.tensor(numbers, dtype=torch.float32, device="cpu")[..., None, None])
        if kind.sampled:
            last_kept = [min(k or kind.vocab, kind.candidates or 1) - 1 for k in options.top_k]
            self.last_kept.copy_(torch.tensor(last_kept, device="cpu")[:, None, None])
            self.greedy.copy_(torch.tensor(options.temperature, device="cpu") == 0)
            self.uniforms.copy_(self._draw_uniforms(options.seed, total))
        if kind.penalized:
            in_prompt = torch.zeros(self.in_prompt.shape, dtype=torch.bool, device="cpu")
            for marks, row in zip(in_prompt, rows, strict=True):
                marks[row[row < kind.vocab]] = True
            self.in_prompt.copy_(in_prompt)
            self.counts.zero_()

    def _draw_uniforms(self, seed: int | list[int] | None, total: int) -> Tensor:
        """On the CPU and by position, so a seed gives the same numbers on any device and with any cache."""
        batch, capacity, width = self.uniforms.shape

        def draw(seed: int | None, requests: int) -> Tensor:
            generator = None if seed is None else torch.Generator("cpu").manual_seed(seed)
            return torch.rand(total, requests, width, generator=generator, dtype=torch.float32, device="cpu")

        drawn = torch.cat([draw(each, 1) for each in seed], 1) if isinstance(seed, list) else draw(seed, batch)
        return pad(drawn.transpose(0, 1), (0, 0, 0, capacity - total))

    def uniforms_at(self, anchor: Tensor) -> Tensor:
        return (self.uniforms.take_along_dim(anchor[:, None, None], 1) if self.kind.sampled else self.uniforms)[:, 0]

    def for_drafter(self, uniforms: Tensor) -> Sampling:
        temperatures = self.temperature[:, 0, 0]
        return Sampling(uniforms[:, : self.slots], temperatures, self.greedy, self.kind.vocab, self.kind.sampled)

    def _penalize(self, logits: Tensor, drafts: Tensor) -> Tensor:
        """Each row of the logits counts the drafts before it."""
        (batch, rows, _), vocab = logits.shape, self.kind.vocab
        scores, counts = logits[..., :vocab].float(), self.counts[:, None]
        if rows > 1:
            earlier = counts.new_ones(rows, rows - 1).tril(-1).expand(batch, -1, -1)
            ids = drafts.clamp(0, vocab - 1)[:, None].expand(-1, rows, -1)
            counts = counts.expand(-1, rows, -1).scatter_add(2, ids, earlier)
        emitted = counts > 0
        repeated = torch.where(scores < 0, scores * self.repetition, scores / self.repetition)
        scores = torch.where(emitted | self.in_prompt[:, None], repeated, scores)
        return scores - emitted * self.presence - counts * self.frequency

    def _probabilities(self, scores: Tensor) -> Tensor:
        """Over all the columns, in which a drafter's law comes too."""
        vocab, candidates = self.kind.vocab, self.kind.candidates
        if candidates is None:
            real = scores[..., :vocab].float()
            law = ((real - real.amax(-1, keepdim=True)) / self.temperature).softmax(-1)
            return law if vocab == scores.shape[2] else pad(law, (0, scores.shape[2] - vocab))
        if candidates <= MAX_CANDIDATES:
            best, ids, _ = ops.topk_lse(scores, candidates, vocab)
        else:
            best, ids = scores[..., :vocab].sort(descending=True, stable=True)
        best = best.float()
        weights = ((best - best[..., :1]) / self.temperature).exp()
        weights = weights * (best >= best.gather(2, self.last_kept.expand(-1, best.shape[1], -1)))
        sums = weights.cumsum(-1)
        # top_p keeps the fewest best tokens whose probabilities reach it.
        weights = weights * ((sums - weights < self.top_p * sums[..., -1:]) & (weights >= self.min_p))
        law = weights / weights.sum(-1, keepdim=True)
        return law.new_zeros(scores.shape).scatter_(2, ids, law)

    def choose(self, draft: Draft, logits: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor]:
        """The number of accepted drafts [B], and tokens [B, drafts + 1]: those, one more, then -1."""
        scores = self._penalize(logits, draft.tokens) if self.kind.penalized else logits
        if not self.kind.sampled:
            accepted, _, new = ops.verify_greedy(draft.tokens, scores, valid_vocab=self.kind.vocab)
            return accepted, new
        law, verdicts = self._probabilities(scores), uniforms[:, self.slots : self.slots + draft.tokens.shape[1]]
        if draft.probs is not None and draft.ids is None and draft.probs.shape[2] != law.shape[2]:
            law = pad(law, (0, draft.probs.shape[2] - law.shape[2]))
        accepted, _, new = ops.verify_sampling(draft.tokens, law, verdicts, uniforms[:, -1], draft.probs, draft.ids)
        return accepted, new

    def count(self, new: Tensor) -> None:
        if self.kind.penalized:
            self.counts.scatter_add_(1, new.clamp(min=0), (new >= 0).float())
