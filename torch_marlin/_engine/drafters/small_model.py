"""A smaller model with the same tokenizer."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..._decoder.blocks import Build
from ..._decoder.cache import RECURRENT
from ..._decoder.decoder import Decoder
from ..._decoder.passes import Steps
from ..._runtime.spec import Spec
from . import Anchors, Draft, DrafterCache, DraftSampling, Proposer, Seen
from .heads import Head, one_by_one


@dataclass(kw_only=True)
class SmallModel(Proposer):
    decoder: Decoder
    table_rows: int
    head: Head

    def _embed(self, ids: Tensor) -> Tensor:
        return self.decoder.embed(ids.clamp(max=self.table_rows - 1))

    def propose(self, cache: DrafterCache, anchors: Anchors, count: int, sampling: DraftSampling) -> Draft:
        def hidden_after(drafts: list[Tensor]) -> Tensor:
            # A recurrent layer can take back only its last step, so each of its steps starts at the anchor.
            first = 0 if RECURRENT in cache.pages.windows else len(drafts)
            ids = torch.stack([anchors.ids, *drafts][first:], 1)
            tokens = cache.pass_over(Steps(anchors.positions + first, ids.shape[1], anchors.columns))
            x = self.decoder.mix_all(self._embed(ids.flatten()), tokens)
            return self.decoder.layers[-1].finish(x.unflatten(0, ids.shape)[:, -1].contiguous(), tokens)

        return one_by_one(self.head, hidden_after, count, sampling)

    def observe(self, cache: DrafterCache, seen: Seen, anchors: Anchors) -> None:
        assert seen.ids is not None
        tokens = cache.pass_over(seen.steps, seen.chunks)
        self.decoder.mix_all(self._embed(seen.ids), tokens)

    def kernels(self, build: Build) -> list[Spec]:
        step_tokens = tuple(range(1, self.draft_tokens + 2))
        own = replace(build, angles=self.layout.angles, step_tokens=step_tokens, fp8_cache=False)
        return [*(spec for layer in self.decoder.layers for spec in layer.kernels(own)), *self.head.kernels(own)]
