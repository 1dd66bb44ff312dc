"""A drafter that predicts a whole block from the anchor and mask tokens: DFlash, DFlash2 and DSpark."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ... import ops
from ..._decoder.blocks import Attention, Block, Build
from ..._decoder.cache import KeyShape
from ..._decoder.passes import Chunks, Pass, Steps
from ..._decoder.products import Norm, Projection, module_kernels, project, projection_kernels
from ..._runtime.spec import Spec
from ...nn import CandidateSelector, MarkovHead
from . import Draft, DrafterCache, DraftSampling


@dataclass(slots=True)
class Convolved:
    """A branch between DFlash2's two convolutions over a block's rows."""

    norm: Norm
    convolution: Any
    inner: Block

    def run(self, x: Tensor, residual: Tensor | None, tokens: Pass) -> Tensor:
        assert tokens.steps is not None
        rows = self.norm(x).unflatten(0, (-1, tokens.steps.tokens))
        y = self.convolution(rows, partial(self._run_inner, tokens)).flatten(0, 1)
        return y if residual is None else residual + y

    def _run_inner(self, tokens: Pass, rows: Tensor) -> Tensor:
        return self.inner.run(rows.flatten(0, 1), None, tokens).view(rows.shape)

    def kernels(self, build: Build) -> list[Spec]:
        return self.inner.kernels(build) + module_kernels(self.convolution, build.dtype, build.target)


@dataclass(slots=True)
class BlockDrafter:
    draft_tokens: int
    taps: tuple[int, ...]
    context: Projection  # from the taps
    context_norm: Norm
    attentions: Sequence[Attention]
    blocks: Sequence[Block]  # those and the feed-forward ones, in order
    norm: Norm
    frequencies: Tensor
    rotation_scale: float
    embed: Callable[[Tensor], Tensor]  # the rows of the model's table
    embedding_scale: float
    mask_token: int
    skips_anchor_row: bool
    head: Projection
    head_divisor: float
    selector: CandidateSelector | None
    markov_head: MarkovHead | None

    @property
    def states(self) -> list[KeyShape]:
        return [attention.state for attention in self.attentions]

    def _angles(self, positions: Tensor) -> Tensor:
        angles = positions.clamp(min=0)[:, None] * self.frequencies
        both = torch.stack((angles.cos(), angles.sin()))
        return both if self.rotation_scale == 1 else both * self.rotation_scale

    def append(self, cache: DrafterCache, tapped: Tensor, chunks: Chunks) -> None:
        context = self.context_norm(project(self.context, tapped))
        tokens = Pass(cache.pages, cache.tables, self._angles(chunks.positions), chunks=chunks)
        for attention in self.attentions:
            attention.store(context, tokens)

    def hidden(self, cache: DrafterCache, anchors: Tensor, positions: Tensor) -> Tensor:
        """The final states [rows, draft tokens, hidden]. The next context overwrites the block's keys."""
        steps = Steps(positions, self.draft_tokens + self.skips_anchor_row, cache.columns)
        ids = pad(anchors[:, None], (0, steps.tokens - 1), value=self.mask_token)
        x = self.embed(ids.flatten())
        if self.embedding_scale != 1:
            x = x * self.embedding_scale
        tokens = Pass(cache.pages, cache.tables, self._angles(steps.token_positions()), steps)
        for block in self.blocks:
            x = block.run(x, x, tokens)
        return self.norm(x).unflatten(0, (-1, steps.tokens))[:, int(self.skips_anchor_row) :]

    def propose(self, cache: DrafterCache, anchors: Tensor, positions: Tensor, sampling: DraftSampling) -> Draft:
        hidden = self.hidden(cache, anchors, positions)
        logits = project(self.head, hidden if self.head_divisor == 1 else hidden / self.head_divisor)
        if self.selector is not None:
            return Draft(*self.selector(hidden, logits, anchors, *sampling[:4]))
        if self.markov_head is not None:
            return Draft(*self.markov_head(logits, anchors, *sampling))
        return Draft(ops.topk_lse(logits, 1, sampling.valid_vocab)[1][..., 0])

    def kernels(self, build: Build) -> list[Spec]:
        rows = self.draft_tokens + self.skips_anchor_row
        own = replace(build, angles=len(self.frequencies), step_tokens=(rows,), fp8_cache=False)
        specs = [spec for block in self.blocks for spec in block.kernels(own)]
        for projection in (
            self.context,
            self.head,
            *(each for attention in self.attentions for each in attention.qkv[1:]),
        ):
            specs += projection_kernels([projection], None, build.dtype, build.target)
        heads = (head for head in (self.selector, self.markov_head) if head is not None)
        return specs + [spec for head in heads for spec in module_kernels(head, build.dtype, build.target)]
