"""Drafters of one layer, which reads the model's state at a token together with the token that follows.

That gives the token after next. Further drafts come from the same layer, on its own state and its last draft. After the
verdict the layer runs on the model's true states, which overwrites its keys. It stops after its attention there, and a
request carries that result to its next first draft. So a step without drafts costs little.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..._decoder.blocks import Attention, Block, Build, Mixer
from ..._decoder.decoder import Layer
from ..._decoder.passes import Pass, Steps
from ..._decoder.products import Norm, Projection, project, projection_kernels
from ..._runtime.spec import Spec
from . import Anchors, Draft, DrafterCache, DraftSampling, Proposer, Seen
from .heads import Head, one_by_one


@dataclass(kw_only=True)
class Chain(Proposer):
    embed: Callable[[Tensor], Tensor]
    embedding_norm: Norm
    hidden_norm: Norm
    join: Projection
    mixer: Mixer
    feed_forward: Block | None  # None if the mixer is the whole layer
    norm: Norm | None
    passes_normed_state: bool
    head: Head

    def _state_of(self, tapped: Tensor) -> Tensor:
        raise NotImplementedError

    def _attend(self, embedded: Tensor, state: Tensor, tokens: Pass) -> Tensor:
        """The residual stream after the attention."""
        raise NotImplementedError

    def observe(self, cache: DrafterCache, seen: Seen, anchors: Anchors) -> None:
        assert seen.tapped is not None
        tokens = cache.pass_over(seen.steps, seen.chunks)
        newest = seen.newest()
        embedded = self.embedding_norm(self.embed(seen.next_ids(newest, anchors)))
        cache.carry(self._attend(embedded, self._state_of(seen.tapped), tokens), newest)

    def propose(self, cache: DrafterCache, anchors: Anchors, count: int, sampling: DraftSampling) -> Draft:
        state = cache.carried[: len(anchors.ids)]
        alone = Pass(cache.pages, {}, cache.angles[:, :0])

        def hidden_after(drafts: list[Tensor]) -> Tensor:
            nonlocal state
            if drafts:
                tokens = cache.pass_over(Steps(anchors.positions + (len(drafts) - 1), 1, anchors.columns))
                state = self._attend(self.embedding_norm(self.embed(drafts[-1])), state, tokens)
            if self.feed_forward is not None:
                state = self.feed_forward.run(state, state, alone)
            normed = state if self.norm is None else self.norm(state)
            if self.passes_normed_state:
                state = normed
            return normed

        return one_by_one(self.head, hidden_after, count, sampling)

    def kernels(self, build: Build) -> list[Spec]:
        own = replace(build, angles=self.layout.angles, step_tokens=(1, *build.step_tokens), fp8_cache=False)
        specs = Layer(self.mixer, self.feed_forward).kernels(own) + self.head.kernels(own)
        return specs + projection_kernels([self.join], None, build.dtype, build.target)


@dataclass(kw_only=True)
class PredictionLayer(Chain):
    """A checkpoint's multi-token-prediction layer. It reads the model's last state, after its norm."""

    model_norm: Norm
    joins_state_first: bool = False

    def _state_of(self, tapped: Tensor) -> Tensor:
        return self.model_norm(tapped)

    def _attend(self, embedded: Tensor, state: Tensor, tokens: Pass) -> Tensor:
        halves = (embedded, self.hidden_norm(state))
        x = project(self.join, torch.cat(halves[::-1] if self.joins_state_first else halves, 1))
        return self.mixer.run(x, x, tokens)


@dataclass(kw_only=True)
class Eagle3(Chain):
    """It joins the taps, and its attention takes the embedding beside the state."""

    mixer: Attention
    tap_norms: Sequence[Norm]  # of each, or none
    joined_norm: Norm | None
    norms_residual: bool

    def _state_of(self, tapped: Tensor) -> Tensor:
        if self.joined_norm is not None:
            tapped = self.joined_norm(tapped)
        if self.tap_norms:
            parts = zip(self.tap_norms, tapped.chunk(len(self.tap_norms), 1), strict=True)
            tapped = torch.cat([norm(part) for norm, part in parts], 1)
        return project(self.join, tapped)

    def _attend(self, embedded: Tensor, state: Tensor, tokens: Pass) -> Tensor:
        normed = self.hidden_norm(state)
        return self.mixer.run(torch.cat((embedded, normed), 1), normed if self.norms_residual else state, tokens)
