"""LoRA's terms on the CPU."""

from torch import Tensor

from .._weights.layout import parse_layout
from ..meta.low_rank import ReadyFactors
from ..meta.training import LowRank
from .products import by_expert


def gate_first(b: Tensor, update: LowRank | ReadyFactors, layout: str) -> Tensor:
    """A view of one expert's b [N, rank] whose elements come in the order of the float matrix's rows."""
    alternates = parse_layout(layout).gated and not update.has_halves
    return b.unflatten(0, (-1, 2)).transpose(0, 1) if alternates else b


def factors_of(update: LowRank | ReadyFactors, layout: str, expert: int) -> tuple[Tensor, Tensor]:
    """Float32 a [rank, K] and, with the scale, b [N, rank]."""
    a, b = update.by_expert()
    return a[expert].float(), update.scale * gate_first(b[expert], update, layout).flatten(0, -2).float()


def add_low_rank(
    y: Tensor, x: Tensor, update: LowRank | ReadyFactors | None, layout: str, experts: Tensor, per_row: int
) -> None:
    """To the result of `project_routes`."""
    if update is not None:
        for expert, routes in by_expert(experts):
            a, b = factors_of(update, layout, expert)
            y[routes] += x[routes // per_row].float() @ a.T @ b.T
