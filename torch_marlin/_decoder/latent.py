"""Latent attention.

Steps and short chunks attend to the latents themselves. For a long chunk that costs more than expanding them does.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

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


def _expanded(latents: Tensor, matrices: Tensor, used: int, width: int) -> Tensor:
    """[tokens, heads, width], which starts with each head's product. The columns from `used` on are zeros."""
    heads, columns, _ = matrices.shape
    out = latents.new_empty(len(latents), heads, width)
    torch.bmm(latents.expand(heads, -1, -1), matrices.mT, out=out[..., :columns].transpose(0, 1))
    if used < width:
        out[..., used:] = 0
    return out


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
        q, kv = project_all((self.q, self.kv), x, self.norm, tokens.second_stream)
        if self.q_expansion is not None:
            q = project(self.q_expansion[1], q, self.q_expansion[0])
        if self.query_scale is not None:
            self.query_scale.apply(q, tokens)
        q = q.unflatten(1, (len(self.expansion), -1))
        turning = q[..., self.key_width :]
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
            parts += self._attend(group, pages, q[own], turned)
        attended = parts[0] if len(parts) == 1 else torch.cat(parts)
        if self.gate is not None:
            attended = attended * project(self.gate, x, self.norm).sigmoid()[..., None]
        return project(self.out, attended.flatten(1), residual=residual)

    def _attend(self, group: Group, pages: Tensor, q: Tensor, turned: Tensor) -> list[Tensor]:
        plain = q[..., : self.key_width]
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
                q[own, :, self.key_width :] = turned[own]
                parts.append(self._attend_expanded(q[own], pages, tables, long, width))
        return parts

    def _attend_expanded(self, q: Tensor, pages: Tensor, tables: Tensor, first: Chunk, width: int) -> Tensor:
        """q: chunks of one start and length, with a row of `tables` each. Keys and values are padded to one width."""
        rank = self.expansion.shape[2]
        end = first.start + first.length
        held = pages[tables[:, : -(-end // PAGE_TOKENS)]].flatten(1, 2)[:, :end]
        extra = 0 if first.start else bucket(end, 16) - end  # so that cuDNN meets a shape again
        q = q.unflatten(0, (-1, first.length))
        if extra:
            held = pad(held, (0, 0, 0, extra))
        if extra or q.shape[3] < width:
            q = pad(q, (0, width - q.shape[3], 0, 0, 0, extra))
        latents, shared = held.flatten(0, 1).split((rank, self.rotated), 1)
        to_keys, to_values = self.expansion.tensor_split((self.key_width,), 1)
        k = _expanded(latents, to_keys, self.key_width + self.rotated, width)
        k[..., self.key_width : self.key_width + self.rotated] = shared[:, None]
        v = _expanded(latents, to_values, to_values.shape[1], width)
        k, v = (each.unflatten(0, held.shape[:2]) for each in (k, v))
        attended = attend_prompt(q, k, v, None, self.score_scale, None)
        return attended[:, : first.length, :, : to_values.shape[1]].flatten(0, 1)

    def kernels(self, build: Build) -> list[Spec]:
        specs = projection_kernels((self.q, self.kv), self.norm, build.dtype, build.target)
        specs += projection_kernels([self.out], None, build.dtype, build.target)
        if self.q_expansion is not None:
            specs += projection_kernels([self.q_expansion[1]], self.q_expansion[0], build.dtype, build.target)
        if self.gate is not None:
            specs += projection_kernels([self.gate], self.norm, build.dtype, build.target)
        return specs + latent_kernels(build.target, build.dtype, self.expansion.shape[2], self.rotated, PAGE_TOKENS)
