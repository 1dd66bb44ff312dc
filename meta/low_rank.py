"""The expert layer with low-rank factors that are ready for its kernels, for inference."""

import math
from typing import Any, NamedTuple

from torch import Tensor

from .._weights.layout import parse_layout
from .checks import check_tensor
from .experts import ARGUMENTS, FusedMoe, fused_moe, layer_flops
from .registry import op


class ReadyFactors(NamedTuple):
    """Expert e adds b[e]^T a[e] to its matrix."""

    a: Tensor  # [experts, rank, K]
    b: Tensor  # [experts, rank, N], in which a gate's column and its up column alternate

    @property
    def scale(self) -> float:
        return 1.0

    @property
    def has_halves(self) -> bool:
        return False

    def by_expert(self) -> tuple[Tensor, Tensor]:
        return self.a, self.b.mT


class LowRankMoe(NamedTuple):
    layer: FusedMoe
    gate_up: ReadyFactors | None
    down: ReadyFactors | None

    @staticmethod
    def of(*args: Any) -> "LowRankMoe":
        count = len(FusedMoe._fields)
        factors: tuple[Any, ...] = (*args[count:], None, None, None, None)
        pairs = (factors[:2], factors[2:4])
        gate_up, down = (None if a is None and b is None else ReadyFactors(a, b) for a, b in pairs)
        return LowRankMoe(FusedMoe(*args[:count]), gate_up, down)


def _flops(call: LowRankMoe) -> int:
    elements = sum(math.prod(shape[1:]) for factors in call[1:] if factors for shape in factors)
    return layer_flops(call.layer) + 2 * math.prod(call.layer.topk_ids) * elements


@op(
    f"({ARGUMENTS}, Tensor? gate_up_a=None, Tensor? gate_up_b=None, Tensor? down_a=None, "
    "Tensor? down_b=None) -> Tensor",
    record=LowRankMoe.of,
    flops=_flops,
)
def low_rank_moe(call: LowRankMoe) -> Tensor:
    layer = call.layer
    out = fused_moe(layer)
    if layer.activation_format is not None:
        raise ValueError(f"activation_format: must be None with low-rank factors, got {layer.activation_format!r}")
    for name, factors, text in (
        ("gate_up", call.gate_up, layer.gate_up_layout),
        ("down", call.down, layer.down_layout),
    ):
        if factors is not None:
            layout = parse_layout(text)
            check_tensor(f"{name}_a", factors.a, (out.dtype,), (len(layer.gate_up), "rank", layout.columns), out.device)
            check_tensor(f"{name}_b", factors.b, (out.dtype,), (*factors.a.shape[:2], layout.rows), out.device)
            if factors.a.shape[1] < 1:
                raise ValueError(f"{name}_a: its rank must be at least 1, got shape {list(factors.a.shape)}")
    return out
