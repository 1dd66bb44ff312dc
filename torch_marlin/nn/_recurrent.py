"""Layers that keep a state of fixed size for each of some requests."""

import torch
from torch import Tensor

from .. import ops
from .._cuda.recurrent.causal_conv import ConvKernel
from .._cuda.recurrent.gated_norm import GatedNormKernel
from .._cuda.recurrent.gated_recurrence import RecurrencePlan
from .._runtime.spec import Spec
from .._runtime.target import Target
from ..meta.checks import require_tensors
from ..meta.recurrent import log_rows, log_width
from ._shared import WithCache, check_counts, own_copy


class CausalConv(WithCache):
    """`ops.causal_conv` for `slots` requests. step_tokens: the most tokens of a run that a later one can take back."""

    weight: Tensor
    bias: Tensor | None
    inputs: Tensor

    def __init__(
        self, slots: int, weight: Tensor, bias: Tensor | None = None, *, silu: bool = False, step_tokens: int = 1
    ) -> None:
        super().__init__()
        require_tensors(weight=weight)
        check_counts(slots=slots, step_tokens=step_tokens)
        if weight.dim() != 2:
            raise ValueError(f"weight: shape must be [channels, taps], got {list(weight.shape)}")
        self.silu = silu
        self.register_buffer("weight", own_copy("weight", weight))
        self.register_buffer("bias", own_copy("bias", bias))
        with torch.inference_mode(False):
            inputs = weight.new_zeros(slots, weight.shape[1] - 1 + step_tokens, len(weight))
        self.register_buffer("inputs", inputs, persistent=False)

    def forward(self, x: Tensor, slots: Tensor, positions: Tensor, ends: Tensor) -> Tensor:
        """x: [tokens, channels]."""
        return ops.causal_conv(x, self.weight, self.inputs, slots, positions, ends, self.bias, silu=self.silu)

    def _cuda_kernels(self, dtype: torch.dtype, target: Target) -> list[Spec]:
        return [ConvKernel(dtype, self.weight.shape[1], self.silu)]

    def extra_repr(self) -> str:
        return f"inputs={list(self.inputs.shape)}, taps={self.weight.shape[1]}, silu={self.silu}"


class GatedRecurrence(WithCache):
    """`ops.gated_recurrence` for `slots` requests: the gated delta rule, or with `delta=False` Mamba-2's scan.

    step_tokens: the most tokens of a run that a later one can take back.
    """

    a_log: Tensor
    dt_bias: Tensor
    skip: Tensor | None
    state_bits: Tensor
    log_bits: Tensor
    folded: Tensor

    def __init__(
        self,
        slots: int,
        key_width: int,
        value_width: int,
        a_log: Tensor,
        dt_bias: Tensor,
        *,
        delta: bool = True,
        skip: Tensor | None = None,
        step_tokens: int = 1,
    ) -> None:
        super().__init__()
        require_tensors(a_log=a_log, dt_bias=dt_bias)
        check_counts(slots=slots, key_width=key_width, value_width=value_width, step_tokens=step_tokens)
        self.delta = delta
        for name, tensor in (("a_log", a_log), ("dt_bias", dt_bias), ("skip", skip)):
            self.register_buffer(name, own_copy(name, tensor))
        shapes = {
            "state_bits": (value_width, key_width),
            "log_bits": (log_rows(step_tokens), log_width(key_width, value_width, dt_bias.dim() == 2)),
            "folded": (value_width,),
        }
        for name, shape in shapes.items():
            with torch.inference_mode(False):  # floats are held as integers, so that a change of dtype leaves them
                held = torch.zeros(slots, a_log.numel(), *shape, dtype=torch.int32, device=a_log.device)
            self.register_buffer(name, held, persistent=False)

    def forward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        dt: Tensor,
        slots: Tensor,
        positions: Tensor,
        ends: Tensor,
        beta: Tensor | None = None,
    ) -> Tensor:
        """q, k: [tokens, key heads, key width]. v: [tokens, heads, value width]. Returns v's shape."""
        if (beta is not None) != self.delta:
            raise ValueError(f"beta: must be given for the delta rule and only for that, got delta={self.delta}")
        state = (self.state_bits.view(torch.float32), self.log_bits.view(torch.float32), self.folded)
        return ops.gated_recurrence(
            q, k, v, dt, self.a_log, self.dt_bias, *state, slots, positions, ends, beta=beta, skip=self.skip
        )

    def _cuda_kernels(self, dtype: torch.dtype, target: Target) -> list[Spec]:
        value_width, key_width = self.state_bits.shape[2:]
        return RecurrencePlan(target, dtype, key_width, value_width, self.delta, self.dt_bias.dim() == 2).specs

    def extra_repr(self) -> str:
        return f"states={list(self.state_bits.shape)}, delta={self.delta}"


class GatedNorm(torch.nn.Module):
    """`ops.gated_norm`. weight: [width] or [groups, width]."""

    weight: Tensor

    def __init__(
        self, weight: Tensor, eps: float = 1e-6, *, activation: str = "silu", gate_first: bool = False
    ) -> None:
        super().__init__()
        require_tensors(weight=weight)
        self.eps = eps
        self.activation = activation
        self.gate_first = gate_first
        self.register_buffer("weight", own_copy("weight", weight))

    def forward(self, x: Tensor, gate: Tensor) -> Tensor:
        """x, gate: [tokens, groups, width]."""
        return ops.gated_norm(x, gate, self.weight, self.eps, activation=self.activation, gate_first=self.gate_first)

    def _cuda_kernels(self, dtype: torch.dtype, target: Target) -> list[Spec]:
        return [GatedNormKernel.of(dtype, self.weight.shape[-1], self.activation, self.gate_first)]

    def extra_repr(self) -> str:
        return f"{list(self.weight.shape)}, activation={self.activation!r}, gate_first={self.gate_first}"
