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
from ..._decoder.passes import Pass, Steps
from ..._decoder.products import Norm, Projection, module_kernels, project, projection_kernels
from ..._runtime.spec import Spec
from ...nn import CandidateSelector, ConfidenceHead, MarkovHead
from . import Anchors, Draft, DrafterCache, DraftSampling, Proposer, Seen
from .heads import Head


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


@dataclass(kw_only=True)
class BlockDrafter(Proposer):
    block_tokens: int  # with the anchor. The block keeps this size however few of its drafts are taken
    skips_anchor_row: bool
    context: Projection  # from the taps
    context_norm: Norm
    attentions: Sequence[Attention]
    blocks: Sequence[Block]  # those and the feed-forward ones, in order
    norm: Norm
    embed: Callable[[Tensor], Tensor]  # the rows of the model's table
    table_rows: int
    embedding_scale: float
    mask_token: int
    head: Head
    selector: CandidateSelector | None
    markov_head: MarkovHead | None
    confidence_head: ConfidenceHead | None

    def observe(self, cache: DrafterCache, seen: Seen, anchors: Anchors) -> Tensor | None:
        assert seen.tapped is not None
        tokens = cache.pass_over(seen.steps, seen.chunks)
        context = self.context_norm(project(self.context, seen.tapped))
        for attention in self.attentions:
            attention.store(context, tokens)
        return None if seen.draft is None else seen.draft.confidence

    def hidden(self, cache: DrafterCache, anchors: Anchors) -> Tensor:
        """The final states [rows, drafts, hidden]. The next context overwrites the block's keys."""
        tokens = cache.pass_over(Steps(anchors.positions, self.block_tokens, anchors.columns))
        ids = pad(anchors.ids[:, None], (0, self.block_tokens - 1), value=self.mask_token)
        x = self.embed(ids.flatten())
        if self.embedding_scale != 1:
            x = x * self.embedding_scale
        for block in self.blocks:
            x = block.run(x, x, tokens)
        return self.norm(x).unflatten(0, ids.shape)[:, int(self.skips_anchor_row) :]

    def propose(self, cache: DrafterCache, anchors: Anchors, count: int, sampling: DraftSampling) -> Draft:
        hidden = self.hidden(cache, anchors)[:, :count]
        if self.selector is not None:
            values, ids = self.head.best(hidden, self.selector.top_k, sampling.valid_vocab)
            scores = self.selector.scores(hidden, anchors.ids, values, ids)
            draft = Draft(*ops.selector_walk(ids, scores, *sampling[:3]), ids)
        elif self.markov_head is not None:
            draft = self._walk(self.markov_head, self.head.logits(hidden), anchors.ids, sampling)
        else:
            draft = Draft(self.head.best(hidden, 1, sampling.valid_vocab)[1][..., 0])
        if self.confidence_head is None or not self.has_confidence:
            return draft
        reads_tokens = self.markov_head is not None and self.confidence_head.proj.in_features > hidden.shape[2]
        previous = self.markov_head.embed(anchors.ids, draft.tokens) if self.markov_head and reads_tokens else None
        confidence = self.confidence_head(hidden, previous)
        deeper = confidence[:, -1:].expand(-1, self.draft_tokens - count)
        return draft._replace(confidence=torch.cat((confidence, deeper), 1))

    def _walk(self, markov_head: MarkovHead, logits: Tensor, anchors: Tensor, sampling: DraftSampling) -> Draft:
        sampling = sampling._replace(valid_vocab=self.head.valid_columns(sampling.valid_vocab))
        if (token_ids := self.head.token_ids) is None:
            return Draft(*markov_head(logits, anchors, *sampling))
        tokens = [anchors[:, None]]
        probs = []
        for depth in range(logits.shape[1]):  # the head reads the model's ids, and scores its own columns
            own = slice(depth, depth + 1)
            column, law = markov_head(logits[:, own], tokens[-1][:, 0], sampling.uniforms[:, own], *sampling[1:])
            tokens.append(token_ids[column])
            probs.append(law)
        draft = Draft(torch.cat(tokens[1:], 1))
        if not sampling.with_probs:
            return draft
        spread = probs[0].new_zeros(*draft.tokens.shape, self.table_rows)
        return draft._replace(probs=spread.index_copy_(2, token_ids, torch.cat(probs, 1)[..., : len(token_ids)]))

    def kernels(self, build: Build) -> list[Spec]:
        own = replace(build, angles=self.layout.angles, step_tokens=(self.block_tokens,), fp8_cache=False)
        specs = [spec for block in self.blocks for spec in block.kernels(own)] + self.head.kernels(own)
        for projections in ([self.context], *(attention.qkv[1:] for attention in self.attentions)):
            specs += projection_kernels(projections, None, build.dtype, build.target)
        heads = (head for head in (self.selector, self.markov_head) if head is not None)
        return specs + [spec for head in heads for spec in module_kernels(head, build.dtype, build.target)]
