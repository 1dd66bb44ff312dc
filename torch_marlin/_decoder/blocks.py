"""A decoder layer's branches, and its attention. Each reads the residual stream [tokens, hidden] through its norm."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor
from torch.nn.functional import pad

from .. import ops
from .._cuda.attention.heads import HeadSettings, PageSettings
from .._cuda.attention.paged_attention import paged_kernels
from .._cuda.attention.store_pages import StoreKernel
from .._cuda.recurrent.gated_norm import GatedNormKernel
from .._runtime.spec import Spec
from .._runtime.target import Target
from ..meta.attention import MAX_HEAD_WIDTH, MAX_WIDE_HEAD_WIDTH, kernels_take
from .cache import PAGE_TOKENS, KeyShape, StateShape
from .passes import Angles, Heads, Pass
from .positions import QueryScale, attend_in_segments, rotate
from .products import Norm, Projection, project, project_all, projection_kernels


@dataclass(frozen=True, slots=True)
class Build:
    """What the choice of a block's kernels depends on."""

    dtype: torch.dtype
    target: Target
    angles: int
    step_tokens: tuple[int, ...]  # of each request
    fp8_cache: bool = False


class Block(Protocol):
    def run(self, x: Tensor, residual: Tensor | None, tokens: Pass) -> Tensor:
        """The branch's result for x, added to the residual if there is one."""

    def kernels(self, build: Build) -> list[Spec]: ...


class Mixer(Block, Protocol):
    """A block through which tokens see earlier ones.

    Its state is by position, so writing a position again takes a rejected draft back.
    """

    @property
    def state(self) -> StateShape: ...

    @property
    def widest(self) -> int:
        """The most columns that a token has within it."""

    def cuda_obstacle(self, angles: int) -> str | None:
        """Why the kernels cannot run it. angles: those of a pass."""


@dataclass(slots=True)
class OutputGate:
    """It multiplies each column or each head of the attention's result."""

    projection: Projection | None  # None: each head of the queries is followed by its gate
    activation: Callable[[Tensor], Tensor] = torch.sigmoid

    def __call__(self, heads: Tensor, gate: Tensor) -> Tensor:
        if self.activation is torch.sigmoid and gate.shape == heads.shape:
            return ops.gated_norm(heads, gate, activation="sigmoid")
        return heads * self.activation(gate)


@dataclass(slots=True)
class Attention:
    index: int  # among the cache's layers
    norm: Norm | None
    qkv: tuple[Projection, ...]  # without v, the values are the keys before their norm
    out: Projection
    query_heads: int
    key_heads: int
    width: int
    heads: Heads
    scale: float = 1.0  # of the branch
    value_scale: float = 1.0
    angles: Angles = None
    interleaved: bool = False  # neighbouring columns turn with each other
    value_norm: Norm | None = None
    gate: OutputGate | None = None
    value_width: int | None = None  # where the values are narrower than the keys. The cache holds them padded
    query_scale: QueryScale | None = None
    rotates_first: bool = False  # before the norms of q and k
    segmented: bool = False  # see `attend_in_segments`

    @property
    def state(self) -> KeyShape:
        return KeyShape(self.key_heads, self.width, self.heads.window)

    @property
    def widest(self) -> int:
        return self.query_heads * self.width

    def _rotated(self, angles: int) -> int:
        return 2 * (angles if self.angles is None else self.angles[1] - self.angles[0])

    def cuda_obstacle(self, angles: int) -> str | None:
        norms_tokens = self.heads.q_norm is not None and len(self.heads.q_norm) != self.width
        most = MAX_HEAD_WIDTH if norms_tokens or self.rotates_first else MAX_WIDE_HEAD_WIDTH
        if kernels_take(self.width, self._rotated(angles), most):
            return None
        return f"its heads are {self.width} wide, {self._rotated(angles)} rotated"

    def _split(self, projected: Tensor) -> Tensor:
        return projected.unflatten(1, (-1, self.width))

    def _heads_in(self, dtype: torch.dtype) -> Heads:
        q_norm, k_norm = (None if norm is None else norm.to(dtype) for norm in (self.heads.q_norm, self.heads.k_norm))
        return Heads(q_norm, k_norm, *self.heads[2:])

    def _attend(self, tokens: Pass, heads: Heads, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if self.value_width is not None:
            v = pad(v, (0, self.width - self.value_width))
        if self.rotates_first:
            q, k = rotate(tokens.turned_by(self.angles), self.index, heads, q, k, v)
        tokens = tokens.turned_by((0, 0) if self.rotates_first else self.angles)
        attend = attend_in_segments if self.segmented else Pass.attend
        attended = attend(tokens, self.index, heads, q, k, v)
        return attended if self.value_width is None else attended[..., : self.value_width]

    def run(self, x: Tensor, residual: Tensor | None, tokens: Pass) -> Tensor:
        heads = self._heads_in(x.dtype)
        projected = project_all(self.qkv, x, self.norm, tokens.second_stream)
        if self.query_scale is not None:
            self.query_scale.apply(projected[0], tokens)
        q, k = map(self._split, projected[:2])
        v = projected[-1].unflatten(1, (self.key_heads, -1))
        if self.gate is not None and self.gate.projection is None:
            q, gate = q.unflatten(1, (-1, 2)).unbind(2)
        if self.interleaved:
            q, k = (each.unflatten(2, (-1, 2)).mT.flatten(2) for each in (q, k))
        if self.value_norm is not None:
            v = self.value_norm(v)
        attended = self._attend(tokens, heads, q, k, v)
        if self.gate is not None:
            if self.gate.projection is not None:
                gate = project(self.gate.projection, x, self.norm).unflatten(1, (self.query_heads, -1))
            attended = self.gate(attended, gate)
        if self.value_scale != 1:
            attended = attended * self.value_scale
        return project(self.out, attended.flatten(1), residual=residual, scale=self.scale)

    def store(self, context: Tensor, tokens: Pass) -> None:
        """Adds the keys and values of tokens that ask nothing themselves."""
        k, v = map(self._split, project_all(self.qkv[1:], context, None))
        tokens.store(self.index, self._heads_in(k.dtype), k, v)

    def kernels(self, build: Build) -> list[Spec]:
        specs = projection_kernels(self.qkv, self.norm, build.dtype, build.target)
        specs += projection_kernels([self.out], None, build.dtype, build.target)
        if self.gate is not None:
            specs.append(GatedNormKernel.of(build.dtype, self.width, "sigmoid", gate_first=False))
        if self.gate is not None and self.gate.projection is not None:
            specs += projection_kernels([self.gate.projection], self.norm, build.dtype, build.target)
        if self.cuda_obstacle(build.angles) is None:
            norms = (self.heads.q_norm, self.heads.k_norm)
            rotated = self._rotated(build.angles)
            pages = PageSettings(PAGE_TOKENS, build.fp8_cache)
            if self.rotates_first:
                specs.append(StoreKernel(HeadSettings.with_norms(build.dtype, self.width, rotated, None, None), pages))
            heads = HeadSettings.with_norms(build.dtype, self.width, 0 if self.rotates_first else rotated, *norms)
            step_tokens = (1, *build.step_tokens) if self.segmented else build.step_tokens
            specs += paged_kernels(build.target, heads, self.query_heads // self.key_heads, pages, step_tokens)
        return specs
