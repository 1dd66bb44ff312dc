"""Inkling's blocks: attention with a bias by distance, and short convolutions around it and the feed-forward block."""

from dataclasses import dataclass
from functools import partial

from torch import Tensor

from .._cuda.attention.heads import HeadSettings, PageSettings
from .._cuda.attention.store_pages import StoreKernel
from .._cuda.attention.wide import WideShape, wide_kernels
from .._runtime.spec import Spec
from ..meta.attention import MAX_HEAD_WIDTH, kernels_take
from .blocks import Block, Build
from .cache import PAGE_TOKENS, KeyShape, SlotShape
from .passes import Heads, Pass
from .positions import positions_of
from .products import Norm, Projection, project, project_all, projection_kernels
from .recurrent import Convolution


@dataclass(slots=True)
class AddedConvolution:
    """x + convolution(x)."""

    index: int  # among the cache's layers
    convolution: Convolution

    @property
    def state(self) -> SlotShape:
        return SlotShape(self.convolution.weight.dtype, *self.convolution.weight.shape)

    def __call__(self, x: Tensor, tokens: Pass) -> Tensor:
        (inputs,) = tokens.cache.layers[self.index]
        return x + self.convolution(x, inputs, tokens)


@dataclass(frozen=True, slots=True)
class LogScale:
    """Of a token's scores: 1 + gain * log(max(1, (position + 1) / floor))."""

    gain: float
    floor: int

    def factors(self, tokens: Pass) -> Tensor:
        """float32 [tokens, 1, 1]."""
        return 1 + self.gain * ((positions_of(tokens) + 1) / self.floor).clamp(min=1).log().view(-1, 1, 1)


@dataclass(slots=True)
class BiasedAttention:
    """Each head of a query has a few more columns, which `by_distance` turns into a bias for its nearest keys."""

    index: int
    norm: Norm
    projections: tuple[Projection, ...]  # q, k, v and those columns
    key_convolution: AddedConvolution
    value_convolution: AddedConvolution
    by_distance: Tensor  # [those columns, distances]
    out: Projection
    query_heads: int
    key_heads: int
    width: int
    heads: Heads
    log_scale: LogScale | None

    def run(self, x: Tensor, residual: Tensor | None, tokens: Pass) -> Tensor:
        q, k, v, relative = project_all(self.projections, x, self.norm)
        k = self.key_convolution(k, tokens)
        v = self.value_convolution(v, tokens)
        bias = relative.unflatten(1, (self.query_heads, -1)) @ self.by_distance
        gains = None
        if self.log_scale is not None:
            gains = tokens.once(self.log_scale, partial(self.log_scale.factors, tokens))
            bias.mul_(gains)
        q, k, v = (each.unflatten(1, (-1, self.width)) for each in (q, k, v))
        attended = tokens.attend_with_bias(self.index, self.heads, q, k, v, bias, gains)
        return project(self.out, attended.flatten(1), residual=residual)

    def kernels(self, build: Build) -> list[Spec]:
        heads = HeadSettings.with_norms(build.dtype, self.width, 0, self.heads.q_norm, self.heads.k_norm)
        shape = WideShape(build.dtype, self.width, self.width, PAGE_TOKENS, latent=False, biased=True)
        return [
            *projection_kernels(self.projections, self.norm, build.dtype, build.target),
            *projection_kernels([self.out], None, build.dtype, build.target),
            StoreKernel(heads, PageSettings(PAGE_TOKENS, fp8=False)),
            *wide_kernels(build.target, shape),
        ]


@dataclass(slots=True)
class ConvolvedBranches:
    """Both branches of a layer, each followed by a convolution. Together they count as a mixer."""

    attention: BiasedAttention
    after_attention: AddedConvolution
    feed_forward: Block
    after_feed_forward: AddedConvolution

    @property
    def convolutions(self) -> tuple[AddedConvolution, ...]:
        """In their order among the cache's layers, after the keys."""
        own = (self.attention.key_convolution, self.attention.value_convolution)
        return (*own, self.after_attention, self.after_feed_forward)

    @property
    def state(self) -> KeyShape:
        attention = self.attention
        return KeyShape(attention.key_heads, attention.width, attention.heads.window, is_biased=True)

    @property
    def widest(self) -> int:
        return self.attention.query_heads * max(self.attention.width, self.attention.by_distance.shape[1])

    def cuda_obstacle(self, angles: int) -> str | None:
        return (
            None
            if kernels_take(self.attention.width, 0, MAX_HEAD_WIDTH)
            else f"its heads are {self.attention.width} wide"
        )

    def run(self, x: Tensor, residual: Tensor | None, tokens: Pass) -> Tensor:
        assert residual is x
        x = x + self.after_attention(self.attention.run(x, None, tokens), tokens)
        return x + self.after_feed_forward(self.feed_forward.run(x, None, tokens), tokens)

    def kernels(self, build: Build) -> list[Spec]:
        specs = [*self.attention.kernels(build), *self.feed_forward.kernels(build)]
        return specs + [each.convolution.kernel(build) for each in self.convolutions]
