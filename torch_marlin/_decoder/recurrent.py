"""The mixers that keep a state of fixed size: delta-nets, Mamba-2 and short convolutions."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from .. import ops
from .._cuda.recurrent.causal_conv import ConvKernel
from .._cuda.recurrent.gated_norm import GatedNormKernel
from .._cuda.recurrent.gated_recurrence import RecurrencePlan
from .._runtime.spec import Spec
from ..meta.recurrent import kernel_takes_heads
from .blocks import Build
from .cache import SlotShape
from .passes import Pass
from .products import Norm, Projection, project, project_all, projection_kernels


@dataclass(slots=True)
class Convolution:
    weight: Tensor  # [channels, taps]
    bias: Tensor | None
    silu: bool

    def __call__(self, x: Tensor, inputs: Tensor, tokens: Pass) -> Tensor:
        assert tokens.runs is not None
        return ops.causal_conv(x, self.weight, inputs, *tokens.runs, self.bias, silu=self.silu, settled=True)

    def kernel(self, build: Build) -> Spec:
        return ConvKernel(build.dtype, self.weight.shape[1], self.silu)


@dataclass(slots=True)
class OutputNorm:
    """As `ops.gated_norm` takes it."""

    weight: Tensor
    eps: float
    activation: str = "silu"
    gate_first: bool = False

    def __call__(self, x: Tensor, gate: Tensor) -> Tensor:
        x, gate = (each.reshape(len(each), -1, self.weight.shape[-1]) for each in (x, gate))
        normed = ops.gated_norm(x, gate, self.weight, self.eps, activation=self.activation, gate_first=self.gate_first)
        return normed.flatten(1)

    def kernel(self, build: Build) -> Spec:
        return GatedNormKernel.of(build.dtype, self.weight.shape[-1], self.activation, self.gate_first)


class Projected(NamedTuple):
    """What a recurrent layer makes of its input."""

    mixed: Tensor  # q, k and v before the convolution; for Mamba-2 v, k and q
    gate: Tensor
    dt: Tensor
    beta: Tensor | None = None


@dataclass(slots=True)
class Recurrent:
    """A gated delta-net; or with `skip`, Mamba-2."""

    index: int  # among the cache's layers
    norm: Norm
    projections: tuple[Projection, ...]
    arrange: Callable[..., Projected]  # from their results
    convolution: Convolution
    key_width: int
    value_width: int
    a_log: Tensor
    dt_bias: Tensor
    output_norm: OutputNorm
    out: Projection
    skip: Tensor | None = None
    inner_projections: tuple[Projection, ...] = ()  # those that `arrange` runs
    scale: float = 1.0

    @property
    def state(self) -> SlotShape:
        heads = (len(self.a_log), self.key_width, self.value_width, self.dt_bias.dim() == 2)
        channels, taps = self.convolution.weight.shape
        return SlotShape(self.convolution.weight.dtype, channels, taps, *heads)

    @property
    def widest(self) -> int:
        return len(self.convolution.weight)

    def cuda_obstacle(self, angles: int) -> str | None:
        columns = (self.widest, self.output_norm.weight.shape[-1], len(self.a_log) * self.value_width)
        if kernel_takes_heads(self.key_width, self.value_width) and not any(each % 8 for each in columns):
            return None
        return f"its recurrent heads are {self.key_width} by {self.value_width}"

    def run(self, x: Tensor, residual: Tensor | None, tokens: Pass) -> Tensor:
        assert tokens.runs is not None
        mixed, gate, dt, beta = self.arrange(*project_all(self.projections, x, self.norm, tokens.second_stream))
        inputs, states, log, folded = tokens.cache.layers[self.index]
        mixed = self.convolution(mixed, inputs, tokens)
        values = len(self.a_log) * self.value_width
        keys = (mixed.shape[1] - values) // 2
        if self.skip is None:
            q, k, v = mixed.split((keys, keys, values), 1)
        else:
            v, k, q = mixed.split((values, keys, keys), 1)
        heads = (q.unflatten(1, (-1, self.key_width)), k.unflatten(1, (-1, self.key_width)))
        heads_and_gates = (*heads, v.unflatten(1, (-1, self.value_width)), dt, self.a_log, self.dt_bias)
        y = ops.gated_recurrence(
            *heads_and_gates, states, log, folded, *tokens.runs, beta=beta, skip=self.skip, settled=True
        )
        return project(self.out, self.output_norm(y, gate), residual=residual, scale=self.scale)

    def kernels(self, build: Build) -> list[Spec]:
        kind = (self.key_width, self.value_width, self.skip is None, self.dt_bias.dim() == 2)
        recurrence = RecurrencePlan(build.target, build.dtype, *kind)
        specs = projection_kernels(self.projections, self.norm, build.dtype, build.target)
        for projection in (*self.inner_projections, self.out):
            specs += projection_kernels([projection], None, build.dtype, build.target)
        return [*specs, *recurrence.specs, self.convolution.kernel(build), self.output_norm.kernel(build)]


@dataclass(slots=True)
class GatedConvolution:
    """LFM2's: c * convolution(b * x), from one projection."""

    index: int
    norm: Norm
    projection: Projection
    convolution: Convolution
    out: Projection

    @property
    def state(self) -> SlotShape:
        channels, taps = self.convolution.weight.shape
        return SlotShape(self.convolution.weight.dtype, channels, taps)

    @property
    def widest(self) -> int:
        return 3 * len(self.convolution.weight)

    def cuda_obstacle(self, angles: int) -> str | None:
        return None

    def run(self, x: Tensor, residual: Tensor | None, tokens: Pass) -> Tensor:
        b, c, x = project(self.projection, x, self.norm).chunk(3, 1)
        (inputs,) = tokens.cache.layers[self.index]
        return project(self.out, c * self.convolution(b * x, inputs, tokens), residual=residual)

    def kernels(self, build: Build) -> list[Spec]:
        specs = projection_kernels([self.projection], self.norm, build.dtype, build.target)
        return [
            *specs,
            *projection_kernels([self.out], None, build.dtype, build.target),
            self.convolution.kernel(build),
        ]
