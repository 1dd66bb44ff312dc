"""The expert layer's two passes for training, with or without LoRA on its projections."""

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
    "Tensor? down_b=None, float down_scale=1.0, bool rows_alternate=False, bool keeps_products=False"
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


class Kept(NamedTuple):
    """What CUDA's forward pass leaves for the backward one, as pairs of 16-bit floats. The CPU writes none of it."""

    products: Any = None  # [tokens, top_k, rows] by position: the first projection's, without gain or bias
    gate_up_factors: Any = None  # a, and then the transpose of b
    gate_up_terms: Any = None  # [tokens, top_k, padded rank] by position
    down_factors: Any = None
    down_terms: Any = None


KEPT_TENSORS = len(Kept._fields)
_KEPT = ", ".join(f"Tensor? {name}" for name in Kept._fields)


class _Extras(NamedTuple):
    gate_up_a: Any = None
    gate_up_b: Any = None
    gate_up_scale: float = 1.0
    down_a: Any = None
    down_b: Any = None
    down_scale: float = 1.0
    rows_alternate: bool = False
    keeps_products: bool = False


class AdaptedMoe(NamedTuple):
    """The arguments of both ops."""

    layer: FusedMoe
    gate_up: LowRank | None = None
    down: LowRank | None = None
    keeps_products: bool = False  # which an update's backward pass needs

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
        gate_up_update, down_update = (None if each.a is None and each.b is None else each for each in (gate_up, down))
        return AdaptedMoe(layer, gate_up_update, down_update, extras.keeps_products)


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


def _empty_by_route(layer: FusedMoe, width: int) -> Tensor:
    return layer.topk_ids.new_empty(*layer.topk_ids.shape, width // 2, dtype=torch.int32)


def _empty_for_update(layer: FusedMoe, update: LowRank | None) -> tuple[Tensor, Tensor]:
    elements, rank = (update.a.numel() + update.b.numel(), update.rank) if update else (0, 0)
    factors = layer.topk_ids.new_empty(elements // 2, dtype=torch.int32)
    return factors, _empty_by_route(layer, ceil_div(rank, RANK_STEP) * RANK_STEP)


def _in_16_bits(layer: FusedMoe) -> Tensor:
    out = fused_moe(layer)
    if layer.activation_format is not None:
        raise ValueError(f"activation_format: must be None with an adapter, got {layer.activation_format!r}")
    return out


@op(f"({ARGUMENTS}) -> (Tensor, Tensor)", record=FusedMoe, narrows_x=True, flops=layer_flops)
def _keeping_moe(call: FusedMoe) -> tuple[Tensor, Tensor]:
    """`Kept.products`, which saves the backward pass the first product, and the result of `fused_moe`."""
    out = _in_16_bits(call)
    return _empty_by_route(call, parse_layout(call.gate_up_layout).rows), out


@op(f"({_ADAPTED}) -> ({', '.join(['Tensor'] * (KEPT_TENSORS + 1))})", narrows_x=True, flops=_flops)
def _adapted_moe(*args: Any) -> tuple[Tensor, ...]:
    """The fields of `Kept`, and the result."""
    given = AdaptedMoe.of(*args)
    layer, out = given.layer, _in_16_bits(given.layer)
    first = parse_layout(layer.gate_up_layout)
    _check_update("gate_up", given.gate_up, first, out.device)
    _check_update("down", given.down, parse_layout(layer.down_layout), out.device)
    products = _empty_by_route(layer, first.rows if given.keeps_products else 0)
    return products, *_empty_for_update(layer, given.gate_up), *_empty_for_update(layer, given.down), out


@op(
    f"(Tensor gradient, {_KEPT}, {_ADAPTED}) -> ({', '.join(['Tensor'] * 6)})",
    flops=lambda gradient, *shapes: _flops(*shapes[KEPT_TENSORS:]),
)
def _fused_moe_backward(gradient: Tensor, *args: Any) -> tuple[Tensor, ...]:
    """Those of x, of the routing weights and of the `FACTORS`; an empty one for a factor that is absent."""
    given = AdaptedMoe.of(*args[KEPT_TENSORS:])
    layer, updates = given.layer, (given.gate_up, given.down)
    if given.has_updates and not given.keeps_products:
        raise RuntimeError("experts with an adapter have no gradient in a program that was traced under no_grad")
    factors = [factor for update in updates for factor in (update[:2] if update else (None, None))]
    tensors = (layer.x, layer.topk_weights, *factors)
    return tuple(gradient.new_empty(0) if each is None else each.new_empty(each.shape) for each in tensors)
