"""Blocks that are made of other blocks."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from .._cuda.gemm.rms_norm import RmsNorm
from .._runtime.spec import Spec
from .blocks import Block, Build, Mixer
from .cache import StateShape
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
        return self.second.run(x, self.first.run(x, residual, tokens), tokens)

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
