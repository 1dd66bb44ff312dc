"""The state of a generation, and one step of it. A step touches only tensors, so it can be a CUDA graph.

Between steps both caches hold positions 0..n-1 of each request, and token n, the anchor, is the
newest one emitted. A plain step is a speculative step with no drafts.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from .. import ops
from .drafter import Draft, Drafter, DrafterCache
from .options import Options
from .prompts import Prompts
from .sampler import Sampler, SamplerKind
from .targets import Sizes, Taps, Target


@dataclass(frozen=True)
class LoopKind:
    """All of the options that a captured step depends on."""

    sampler: SamplerKind
    stop_count: int
    logprobs: int | None

    @staticmethod
    def of(options: Options) -> "LoopKind":
        return LoopKind(SamplerKind.of(options), max(map(len, options.stop_tokens)), options.logprobs)


class Loop:
    def __init__(
        self, kind: LoopKind, sizes: Sizes, target: Target, drafter_cache: DrafterCache | None, device: torch.device
    ) -> None:
        self.kind, self.sizes, self.target, self.drafter_cache = kind, sizes, target, drafter_cache
        batch, capacity, slots = sizes
        self.sampler = Sampler(kind.sampler, batch, capacity, slots, device)
        integers: dict[str, Any] = {"dtype": torch.int64, "device": device}
        self.tokens = torch.zeros(batch, capacity, **integers)  # by position; the prompts are left out
        self.bounds = torch.zeros(2, batch, **integers)
        self.anchor, self.end = self.bounds  # the positions of the anchor and of the last token to emit
        self.stop_tokens = torch.zeros(batch, 1, kind.stop_count, **integers)
        self.tally = torch.zeros(2, **integers)  # over unfinished requests: steps, and accepted drafts
        self._after_anchor = torch.arange(1, slots + 2, **integers)
        # By position: the emitted token's, then the best tokens'.
        recorded = (batch, 0 if kind.logprobs is None else capacity, 1 + (kind.logprobs or 0))
        self.logprobs = torch.zeros(recorded, dtype=torch.float32, device=device)
        self.logprob_ids = torch.zeros(recorded, **integers)

    @property
    def nbytes(self) -> int:
        return self.sampler.nbytes + self.tokens.nbytes + self.logprobs.nbytes + self.logprob_ids.nbytes

    def _taps(self, drafter: Drafter | None) -> Taps | None:
        if drafter is None or self.drafter_cache is None:
            return None
        return Taps(drafter.target_layer_ids, partial(drafter._append, self.drafter_cache))

    def prefill(self, model: Any, drafter: Drafter | None, prompts: Prompts, kept: list[int], options: Options) -> None:
        """Emits the first token."""
        anchors = [length - 1 for length in prompts.lengths]
        ends = [anchor + count for anchor, count in zip(anchors, options.max_new_tokens, strict=True)]
        self.bounds.copy_(torch.tensor([anchors, ends], device="cpu"))
        if self.kind.stop_count:
            stops = [torch.tensor(each, dtype=torch.int64, device="cpu") for each in options.stop_tokens]
            self.stop_tokens.copy_(pad_sequence(stops, True, -2)[:, None])
        self.sampler.start(options, prompts.rows, max(ends) + 1)
        logits = self.target.prefill(model, prompts, kept, max(ends) + 1, self._taps(drafter))
        self._emit(Draft(self.tokens[:, :0]), logits, self.sampler.uniforms_at(self.anchor))
        self.tally.zero_()

    def step(self, model: Any, drafter: Drafter | None) -> None:
        ids, uniforms = self.tokens.gather(1, self.anchor[:, None]), self.sampler.uniforms_at(self.anchor)
        draft = Draft(ids[:, :0])
        if drafter is not None and self.drafter_cache is not None:
            sampling = self.sampler.for_drafter(uniforms)
            draft = drafter._propose(model, self.drafter_cache, ids[:, 0], self.anchor, sampling)
            ids = torch.cat((ids, draft.tokens), 1)
        self._emit(draft, self.target.step(model, ids, self.anchor, self._taps(drafter)), uniforms)

    def _emit(self, draft: Draft, logits: Tensor, uniforms: Tensor) -> None:
        slots = draft.tokens.shape[1]
        accepted, new = self.sampler.choose(draft, logits, uniforms)
        positions = self.anchor[:, None] + self._after_anchor[: slots + 1]
        if slots:
            unfinished = self.anchor < self.end
            if self.target.in_lockstep:
                accepted = torch.where(unfinished, accepted, slots).amin().expand_as(accepted)
                new = new.masked_fill(self._after_anchor > accepted[:, None] + 1, -1)
                self.target.take_back(slots - accepted[0])
            self.tally += torch.stack((unfinished.sum(), (accepted * unfinished).sum()))
        self.tokens.scatter_(1, positions, new)
        self.sampler.count(new)
        if self.kind.logprobs is not None:
            self._record(logits, new, positions)
        if self.kind.stop_count:
            stops = (new[..., None] == self.stop_tokens).any(-1)
            self.end.clamp_(max=torch.where(stops, positions, self.sizes.capacity).amin(1))
        self.anchor.copy_((positions[:, 0] + accepted if slots else positions[:, 0]).minimum(self.end))

    def _record(self, logits: Tensor, new: Tensor, positions: Tensor) -> None:
        count = self.kind.logprobs or 0
        _, best, lse = ops.topk_lse(logits, max(1, count), self.kind.sampler.vocab)
        ids = torch.cat((new.clamp(min=0)[..., None], best[..., :count]), 2)
        places = positions[..., None].expand_as(ids)
        self.logprobs.scatter_(1, places, logits.gather(2, ids) - lse[..., None])
        self.logprob_ids.scatter_(1, places, ids)
