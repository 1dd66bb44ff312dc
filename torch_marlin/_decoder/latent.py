"""Latent attention.

Steps and short chunks attend to the latents themselves. For a long chunk that costs more than expanding them does.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import linear, pad

from .. import ops
from .._cuda.attention.latents import latent_kernels
from .._prompt_attention import MAX_PROMPT_WIDTH, attend_prompt
from .._runtime.spec import Spec
from ..meta.latents import kernels_take_latents
from ..nn._attention import times_each_head
from .blocks import Build
from .cache import PAGE_TOKENS, LatentShape
from .passes import Angles, Chunk, Group, Pass, spans_of
from .positions import QueryScale
from .products import Norm, Projection, project, project_all, projection_kernels
from .sizes import bucket


@dataclass(slots=True)
class LatentAttention:
    index: int  # among the cache's layers
    norm: Norm
    q: Projection
    q_expansion: tuple[Norm, Projection] | None  # where the queries have a latent too
    kv: Projection
    latent_norm: Norm
    expansion: Tensor  # [heads, key width + value width, rank]
    out: Projection
    key_width: int  # without the rotated columns
    rotated: int
    interleaved: bool
    score_scale: float
    angles: Angles = None
    query_scale: QueryScale | None = None
    gate: Projection | None = None  # its sigmoid multiplies each head's result

    @property
    def state(self) -> LatentShape:
        return LatentShape(self.expansion.shape[2] + self.rotated)

    @property
    def widest(self) -> int:
        return len(self.expansion) * self.expansion.shape[1]

    def cuda_obstacle(self, angles: int) -> str | None:
        if kernels_take_latents(self.expansion.shape[2], self.rotated):
            return None
        return f"its latents are {self.expansion.shape[2]} wide, with {self.rotated} rotated columns"

    def run(self, x: Tensor, residual: Tensor | None, tokens: Pass) -> Tensor:
        q, kv = project_all((self.q, self.kv), x, self.norm)
        if self.q_expansion is not None:
            q = project(self.q_expansion[1], q, self.q_expansion[0])
        if self.query_scale is not None:
            self.query_scale.apply(q, tokens)
        plain, turning = q.unflatten(1, (len(self.expansion), -1)).split((self.key_width, self.rotated), 2)
        tokens = tokens.turned_by(self.angles)
        (pages,) = tokens.cache.layers[self.index]
        parts = []
        for group in tokens.groups(None):
            own = group.tokens
            places = (pages, group.table, group.chunks.rows, group.chunks.positions)
            angles = tokens.cos_and_sin(own)
            norm = self.latent_norm
            turned = ops.store_latents(
                turning[own], kv[own], *places, norm.weight, *angles, eps=norm.eps, interleaved=self.interleaved
            )
            parts += self._attend(group, pages, plain[own], turned)
        attended = parts[0] if len(parts) == 1 else torch.cat(parts)
        if self.gate is not None:
            attended = attended * project(self.gate, x, self.norm).sigmoid()[..., None]
        return project(self.out, attended.flatten(1), residual=residual)

    def _attend(self, group: Group, pages: Tensor, plain: Tensor, turned: Tensor) -> list[Tensor]:
        to_keys, to_values = self.expansion.tensor_split((self.key_width,), 1)
        width = max(self.key_width + self.rotated, to_values.shape[1])
        parts = []
        for own, long in spans_of(group.chunks, plain, takes_long=width <= MAX_PROMPT_WIDTH and width % 8 == 0):
            if long is None:
                places = (pages, group.table, group.chunks.rows[own], group.chunks.positions[own])
                latents = ops.attend_latents(
                    times_each_head(plain[own], to_keys), turned[own], *places, self.score_scale
                )
                parts.append(times_each_head(latents, to_values.mT))
            else:
                tables = group.table[group.chunks.rows[own][:: long.length]]
                parts.append(self._attend_expanded(torch.cat((plain[own], turned[own]), 2), pages, tables, long, width))
        return parts

    def _attend_expanded(self, q: Tensor, pages: Tensor, tables: Tensor, first: Chunk, width: int) -> Tensor:
        """q: chunks of one start and length, with a row of `tables` each. Keys and values are padded to one width."""
        heads, _, rank = self.expansion.shape
        end = first.start + first.length
        held = pages[tables[:, : -(-end // PAGE_TOKENS)]].flatten(1, 2)[:, :end]
        extra = 0 if first.start else bucket(end, 16) - end  # so that cuDNN meets a shape again
        latents, shared = pad(held, (0, 0, 0, extra)).split((rank, self.rotated), 2)
        expanded = linear(latents, self.expansion.flatten(0, 1)).unflatten(2, (heads, -1))
        k, v = expanded.tensor_split((self.key_width,), 3)
        k = torch.cat((k, shared[:, :, None].expand(-1, -1, heads, -1)), 3)
        q = pad(q.unflatten(0, (-1, first.length)), (0, 0, 0, 0, 0, extra))
        q, k, wide = (each if each.shape[3] == width else pad(each, (0, width - each.shape[3])) for each in (q, k, v))
        attended = attend_prompt(q, k, wide, None, self.score_scale, None)
        return attended[:, : first.length, :, : v.shape[3]].flatten(0, 1)

    def kernels(self, build: Build) -> list[Spec]:
        specs = projection_kernels((self.q, self.kv), self.norm, build.dtype, build.target)
        specs += projection_kernels([self.out], None, build.dtype, build.target)
        if self.q_expansion is not None:
            specs += projection_kernels([self.q_expansion[1]], self.q_expansion[0], build.dtype, build.target)
        if self.gate is not None:
            specs += projection_kernels([self.gate], self.norm, build.dtype, build.target)
        return specs + latent_kernels(build.target, build.dtype, self.expansion.shape[2], self.rotated, PAGE_TOKENS)
