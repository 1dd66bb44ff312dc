"""Gemma-4's assistant: a few narrow layers that attend to the model's own keys, and keep none."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ... import ops
from ..._decoder.blocks import Build
from ..._decoder.cache import KeyShape, LayerPages, StateShape
from ..._decoder.decoder import Layer
from ..._decoder.passes import Angles, Chunks, Pass
from ..._decoder.products import Norm, Projection, project, projection_kernels
from ..._runtime.spec import Spec
from . import Anchors, Draft, DrafterCache, DraftSampling, Proposer, Seen
from .heads import Scorer, one_by_one


@dataclass(slots=True)
class BorrowedAttention:
    """Its tokens stand at the anchor, and see what the anchor will see, except for itself."""

    index: int  # among the layers of the model's cache
    keys: KeyShape
    norm: Norm
    q: Projection
    q_norm: Norm
    out: Projection
    score_scale: float
    angles: Angles

    @property
    def state(self) -> StateShape:
        return self.keys

    @property
    def widest(self) -> int:
        return self.keys.width

    def cuda_obstacle(self, angles: int) -> str | None:
        return None

    def run(self, x: Tensor, residual: Tensor | None, tokens: Pass) -> Tensor:
        assert tokens.chunks is not None
        q = self.q_norm(project(self.q, x, self.norm).unflatten(1, (-1, self.keys.width)))
        cos, sin = tokens.turned_by(self.angles).angles[:, :, None]
        first, second = q.chunk(2, 2)
        q = torch.cat((first * cos - second * sin, second * cos + first * sin), 2).to(x.dtype)
        pages, scales = LayerPages(*tokens.cache.layers[self.index])
        window = self.keys.window
        attended = ops.attend_pages(
            q,
            pages,
            tokens.tables[window],
            tokens.chunks.rows,
            tokens.chunks.positions,
            page_scales=scales,
            window=window and max(1, window - 1),
            scale=self.score_scale,
        )
        return project(self.out, attended.flatten(1), residual=residual)

    def kernels(self, build: Build) -> list[Spec]:
        parts = ((self.q, self.norm), (self.out, None))
        return [spec for part, norm in parts for spec in projection_kernels([part], norm, build.dtype, build.target)]


@dataclass(kw_only=True)
class Assistant(Proposer):
    embed: Callable[[Tensor], Tensor]  # the model's, with its scale
    model_norm: Norm
    narrow: Projection
    layers: Sequence[Layer]
    norm: Norm
    widen: Projection
    head: Scorer

    def observe(self, cache: DrafterCache, seen: Seen, anchors: Anchors) -> None:
        assert seen.tapped is not None
        cache.carry(seen.tapped, seen.newest())

    def propose(self, cache: DrafterCache, anchors: Anchors, count: int, sampling: DraftSampling) -> Draft:
        assert cache.model_pages is not None
        rows = len(anchors.ids)
        chunks = Chunks(torch.arange(rows, device=anchors.ids.device), anchors.positions - 1)
        tables = {window: table[:rows, : anchors.columns] for window, table in cache.tables.items()}
        tokens = Pass(cache.model_pages, tables, cache.angles_at(anchors.positions), chunks=chunks)
        hidden = cache.carried[:rows]

        def hidden_after(drafts: list[Tensor]) -> Tensor:
            nonlocal hidden
            state = project(self.widen, hidden) if drafts else self.model_norm(hidden)
            x = project(self.narrow, torch.cat((self.embed(drafts[-1] if drafts else anchors.ids), state), 1))
            for layer in self.layers:
                x = layer.finish(layer.mix(x, tokens), tokens)
            hidden = self.norm(x)
            return hidden

        return one_by_one(self.head, hidden_after, count, sampling)

    def kernels(self, build: Build) -> list[Spec]:
        specs = [spec for layer in self.layers for spec in layer.kernels(build)]
        for projection in (self.narrow, self.widen):
            specs += projection_kernels([projection], None, build.dtype, build.target)
        return specs + self.head.kernels(build)
