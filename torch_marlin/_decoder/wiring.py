"""Blocks that are made of other blocks."""

from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor

from .._cuda.gemm.rms_norm import RmsNorm
from .._runtime.spec import Spec
from .blocks import Block, Build, Mixer
from .cache import StateShape
from .feed_forward import Mlp
from .passes import Pass
from .products import Norm, centered


@dataclass(slots=True)
class Normed:
    """A branch with a norm after it. It is a mixer if the branch is."""

    branch: Any
    norm: Norm
    scale: Tensor | None = None  # [1], of the residual stream after it

    @property
    def state(self) -> StateShape:
        return self.branch.state

    @property
    def widest(self) -> int:
        return self.branch.widest

    def cuda_obstacle(self, angles: int) -> str | None:
        return self.branch.cuda_obstacle(angles)

    def run(self, x: Tensor, residual: Tensor | None, tokens: Pass) -> Tensor:
        return self.norm(self.branch.run(x, None, tokens), residual, self.scale)

    def kernels(self, build: Build) -> list[Spec]:
        return [*self.branch.kernels(build), RmsNorm(build.dtype), RmsNorm(build.dtype, adds=True)]


@dataclass(slots=True)
class Parallel:
    """Two branches of the same input, added up."""

    first: Block
    second: Block

    def run(self, x: Tensor, residual: Tensor | None, tokens: Pass) -> Tensor:
        first, second = self.first, self.second
        is_plain = isinstance(first, Normed) and Mlp.is_plain(first.branch)
        if tokens.second_stream is None or not is_plain or not isinstance(second, Normed):
            return second.run(x, first.run(x, residual, tokens), tokens)
        branches = (partial(first.run, x, residual, tokens), partial(second.branch.run, x, None, tokens))
        residual, y = tokens.second_stream.both(*branches)
        return second.norm(y, residual, second.scale)

    def kernels(self, build: Build) -> list[Spec]:
        return [*self.first.kernels(build), *self.second.kernels(build)]


@dataclass(slots=True)
class SideBySide:
    """A mixer and a feed-forward block of the same input, which together count as a mixer."""

    mixer: Mixer
    feed_forward: Block
    centers: bool  # their norms are LayerNorms

    @property
    def state(self) -> StateShape:
        return self.mixer.state

    @property
    def widest(self) -> int:
        return self.mixer.widest

    def cuda_obstacle(self, angles: int) -> str | None:
        return self.mixer.cuda_obstacle(angles)

    def run(self, x: Tensor, residual: Tensor | None, tokens: Pass) -> Tensor:
        if self.centers:
            x = centered(x)
        return self.feed_forward.run(x, self.mixer.run(x, residual, tokens), tokens)

    def kernels(self, build: Build) -> list[Spec]:
        return [*self.mixer.kernels(build), *self.feed_forward.kernels(build)]


@dataclass(slots=True)
class Shortcut:
    """LongCat's layer: two mixers, each with its feed-forward block. A third block starts beside the first of those
    blocks, and is added only at the end. Together they count as a mixer."""

    mixers: tuple[Mixer, Mixer]
    feed_forwards: tuple[Block, Block]
    shortcut: Block

    @property
    def state(self) -> StateShape:
        return self.mixers[0].state

    @property
    def widest(self) -> int:
        return max(mixer.widest for mixer in self.mixers)

    def cuda_obstacle(self, angles: int) -> str | None:
        return self.mixers[0].cuda_obstacle(angles) or self.mixers[1].cuda_obstacle(angles)

    def run(self, x: Tensor, residual: Tensor | None, tokens: Pass) -> Tensor:
        assert residual is x
        start = self.mixers[0].run(x, x, tokens)
        x = self.feed_forwards[0].run(start, start, tokens)
        x = self.mixers[1].run(x, x, tokens)
        return self.shortcut.run(start, self.feed_forwards[1].run(x, x, tokens), tokens)

    def kernels(self, build: Build) -> list[Spec]:
        return [spec for block in (*self.mixers, *self.feed_forwards, self.shortcut) for spec in block.kernels(build)]
