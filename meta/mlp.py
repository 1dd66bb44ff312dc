"""The first half of a dense MLP, and the expert layer with such an MLP as its shared expert."""

import math
from typing import Any, NamedTuple

from torch import Tensor

from .. import _activations
from .checks import check_finite, check_tensor
from .decoder import NORM, FusedLinear, Projection, check_input, product_flops, product_of
from .experts import ARGUMENTS, FusedMoe, fused_moe, layer_flops
from .registry import op


class FusedGateUp(NamedTuple):
    x: Tensor
    gate: Tensor | None
    gate_layout: str | None
    up: Tensor
    up_layout: str | None
    gate_bias: Tensor | None = None
    up_bias: Tensor | None = None
    norm_weight: Tensor | None = None
    eps: float = 1e-6
    activation: str = "silu"
    alpha: float | None = None
    limit: float | None = None
    weigher: Tensor | None = None
    settled: bool = False
    gate_a: Tensor | None = None
    gate_b: Tensor | None = None
    up_a: Tensor | None = None
    up_b: Tensor | None = None

    @property
    def projections(self) -> tuple[Projection, ...]:
        """The gate comes first, if there is one."""
        up = Projection(self.up, self.up_layout, self.up_bias, self.up_a, self.up_b)
        if self.gate is None:
            return (up,)
        return Projection(self.gate, self.gate_layout, self.gate_bias, self.gate_a, self.gate_b), up


class SharedMoe(NamedTuple):
    layer: FusedMoe
    gate: Tensor | None = None
    up: Any = None  # these two are refused unless they are tensors
    down: Any = None
    weigher: Tensor | None = None
    scale: float = 1.0

    @staticmethod
    def of(*args: Any) -> "SharedMoe":
        count = len(FusedMoe._fields)
        return SharedMoe(FusedMoe(*args[:count]), *args[count:])

    @property
    def first_half(self) -> FusedGateUp:
        layer = self.layer
        call = FusedGateUp(layer.x, self.gate, None, self.up, None, weigher=self.weigher)
        return call._replace(activation=layer.activation, alpha=layer.alpha, limit=layer.limit)

    def second_half(self, inner: Tensor) -> FusedLinear:
        return FusedLinear(inner, self.down, None, residual=self.layer.residual, scale=self.scale)


def _check_gate(name: str, gate: Tensor | None, activation: str) -> None:
    if (gate is not None) != (activation in _activations.GATED):
        need, got = ("be given", "None") if gate is None else ("be None", "a weight")
        raise ValueError(f"{name}: must {need} for the activation {activation!r}, got {got}")


def _check_width(name: str, rows: int, x: Tensor) -> None:
    if rows < 1 or (x.is_cuda and rows % 8):
        raise ValueError(f"{name}: its rows must be at least one, and a multiple of 8 on CUDA, got {rows}")


@op(
    "(Tensor x, Tensor? gate, str? gate_layout, Tensor up, str? up_layout, Tensor? gate_bias=None, "
    f"Tensor? up_bias=None, {NORM}, str activation='silu', float? alpha=None, float? limit=None, Tensor? weigher=None, "
    "bool settled=False, Tensor? gate_a=None, Tensor? gate_b=None, Tensor? up_a=None, Tensor? up_b=None) -> Tensor",
    record=FusedGateUp,
    flops=lambda call: product_flops(call.x, *call.projections),
)
def fused_gate_up(call: FusedGateUp) -> Tensor:
    x = call.x
    check_input(x, "norm_weight", call.norm_weight, call.eps)
    _activations.resolve(call.activation, call.alpha, call.limit)
    _check_gate("gate", call.gate, call.activation)
    *gates, up = call.projections
    out = product_of(x, up, "up", "up_")
    _check_width("up", up.rows, x)
    if gates:
        product_of(x, gates[0], "gate", "gate_")
        if gates[0].rows != up.rows:
            raise ValueError(f"gate: must have the {up.rows} rows of up, got {gates[0].rows}")
    for name in () if gates else ("gate_bias", "gate_a", "gate_b"):
        if getattr(call, name) is not None:
            raise ValueError(f"{name}: must be None without a gate, got a tensor")
    if call.weigher is not None:
        check_tensor("weigher", call.weigher, (x.dtype,), (1, x.shape[-1]), x.device)
    return out


def _flops(call: Any) -> int:
    shared = sum(math.prod(shape) for shape in (call.gate, call.up, call.down) if shape is not None)
    return layer_flops(call.layer) + 2 * call.layer.x[0] * shared


@op(
    f"({ARGUMENTS}, Tensor? shared_gate=None, Tensor? shared_up=None, Tensor? shared_down=None, "
    "Tensor? shared_weigher=None, float shared_scale=1.0) -> Tensor",
    record=SharedMoe.of,
    flops=_flops,
)
def shared_moe(call: SharedMoe) -> Tensor:
    layer = call.layer
    out = fused_moe(layer)
    x = layer.x
    if layer.activation_format is not None:
        raise ValueError(f"activation_format: must be None with a shared expert, got {layer.activation_format!r}")
    check_input(x, "norm_weight", None, 0.0)
    _check_gate("shared_gate", call.gate, layer.activation)
    check_tensor("shared_up", call.up, (x.dtype,), ("width", x.shape[1]), x.device)
    _check_width("shared_up", call.up.shape[0], x)
    check_tensor("shared_down", call.down, (x.dtype,), (x.shape[1], call.up.shape[0]), x.device)
    if call.gate is not None:
        check_tensor("shared_gate", call.gate, (x.dtype,), call.up.shape, x.device)
    if call.weigher is not None:
        check_tensor("shared_weigher", call.weigher, (x.dtype,), (1, x.shape[1]), x.device)
    check_finite("shared_scale", call.scale)
    if layer.residual is None and call.scale != 1:
        raise ValueError(f"shared_scale: must be 1 without a residual, got {call.scale}")
    return out
