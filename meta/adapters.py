"""The expert layer with LoRA on its projections, and the backward pass of the layer with or without it."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._weights.formats import ceil_div
from .._weights.layout import Layout, parse_layout
from .checks import FLOAT_DTYPES, check_finite, check_tensor
from .experts import ARGUMENTS, FusedMoe, fused_moe, layer_flops
from .registry import op

_ADAPTED = (
    f"{ARGUMENTS}, Tensor? gate_up_a=None, Tensor? gate_up_b=None, float gate_up_scale=1.0, Tensor? down_a=None, "
    "Tensor? down_b=None, float down_scale=1.0, bool rows_alternate=False"
)
FACTORS = ("gate_up_a", "gate_up_b", "down_a", "down_b")
RANK_STEP = 16  # kRankStep of csrc/low_rank/factor.cuh


class LowRank(NamedTuple):
    """One projection's update, as PEFT holds it."""

    a: Tensor  # [experts * rank, K]
    b: Tensor  # [N, rank * experts]
    scale: float
    experts: int
    has_halves: bool  # b has all the gate's rows before the up's

    @property
    def rank(self) -> int:
        return self.a.shape[0] // self.experts

    def by_expert(self) -> tuple[Tensor, Tensor]:
        """Views [experts, rank, K] and [experts, N, rank]."""
        return self.a.unflatten(0, (self.experts, -1)), self.b.unflatten(1, (-1, self.experts)).permute(2, 0, 1)


class _Extras(NamedTuple):
    gate_up_a: Any = None
    gate_up_b: Any = None
    gate_up_scale: float = 1.0
    down_a: Any = None
    down_b: Any = None
    down_scale: float = 1.0
    rows_alternate: bool = False


class AdaptedMoe(NamedTuple):
    """The arguments of both ops."""

    layer: FusedMoe
    gate_up: LowRank | None = None
    down: LowRank | None = None

    @property
    def has_updates(self) -> bool:
        return bool(self.gate_up or self.down)

    @staticmethod
    def of(*args: Any) -> "AdaptedMoe":
        count = len(FusedMoe._fields)
        layer, extras = FusedMoe(*args[:count]), _Extras(*args[count:])
        experts, has_halves = layer.gate_up.shape[0], parse_layout(layer.gate_up_layout).gated
        gate_up = LowRank(*extras[:3], experts, has_halves and not extras.rows_alternate)
        down = LowRank(*extras[3:6], experts, has_halves=False)
        return AdaptedMoe(layer, *(None if each.a is None and each.b is None else each for each in (gate_up, down)))


def _check_update(name: str, update: LowRank | None, layout: Layout, device: torch.device) -> None:
    if update is None:
        return
    check_tensor(f"{name}_a", update.a, FLOAT_DTYPES, ("experts * rank", layout.columns), device)
    rows = update.a.shape[0]
    if not (update.experts and rows) or rows % update.experts:
        raise ValueError(f"{name}_a: must have as many rows for each of {update.experts} experts, got {rows} in all")
    check_tensor(f"{name}_b", update.b, FLOAT_DTYPES, (layout.rows, rows), device)
    check_finite(f"{name}_scale", update.scale)


def _flops(*shapes: Any) -> int:
    count = len(FusedMoe._fields)
    layer, extras = FusedMoe(*shapes[:count]), _Extras(*shapes[count:])
    elements = sum(math.prod(shape) for name in FACTORS if (shape := getattr(extras, name)) is not None)
    return layer_flops(layer) + 2 * math.prod(layer.topk_ids) * elements // max(1, int(layer.gate_up[0]))


def _empty_terms(update: LowRank | None, topk_ids: Tensor) -> Tensor:
    pairs = ceil_div(update.rank, RANK_STEP) * RANK_STEP // 2 if update else 0
    return topk_ids.new_empty(*topk_ids.shape, pairs, dtype=torch.int32)


@op(f"({_ADAPTED}) -> (Tensor, Tensor, Tensor)", narrows_x=True, flops=_flops)
def _adapted_moe(*args: Any) -> tuple[Tensor, Tensor, Tensor]:
    """What CUDA keeps for the backward pass, each update's terms as pairs of 16-bit floats; and the result."""
    layer, gate_up, down = AdaptedMoe.of(*args)
    out = fused_moe(layer)
    if layer.activation_format is not None:
        raise ValueError(f"activation_format: must be None with an adapter, got {layer.activation_format!r}")
    _check_update("gate_up", gate_up, parse_layout(layer.gate_up_layout), out.device)
    _check_update("down", down, parse_layout(layer.down_layout), out.device)
    return _empty_terms(gate_up, layer.topk_ids), _empty_terms(down, layer.topk_ids), out


@op(
    f"(Tensor gradient, Tensor? gate_up_terms, Tensor? down_terms, {_ADAPTED}) -> ({', '.join(['Tensor'] * 6)})",
    flops=lambda gradient, gate_up_terms, down_terms, *shapes: _flops(*shapes),
)
def _fused_moe_backward(gradient: Tensor, gate_up_terms: Any, down_terms: Any, *args: Any) -> tuple[Tensor, ...]:
    """Those of x, of the routing weights and of the `FACTORS`; an empty one for a factor that is absent."""
    layer, *updates = AdaptedMoe.of(*args)
    factors = [factor for update in updates for factor in (update[:2] if update else (None, None))]
    tensors = (layer.x, layer.topk_weights, *factors)
    return tuple(gradient.new_empty(0) if each is None else each.new_empty(each.shape) for each in tensors)
