"""An LM head that reads a rounded copy of its weight, and of the weight itself only rows that may be the best."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .checks import check_gating, check_tensor, check_weight
from .decoder import NORM, FusedLinear, check_input, product_flops, product_of
from .registry import op
from .speculative import MAX_CANDIDATES

MAX_SCREENED_TOKENS = 8  # more share the reading of the whole weight well enough


class ScreenedLinear(NamedTuple):
    x: Tensor
    weight: Tensor
    sketch: Tensor
    sketch_layout: str
    errors: Tensor
    top_k: int = 1
    valid_rows: int | None = None
    norm_weight: Tensor | None = None
    eps: float = 1e-6
    cap: float | None = None
    settled: bool = False

    @property
    def whole(self) -> FusedLinear:
        """The product whose best results it must give."""
        return FusedLinear(self.x, self.weight, None, None, self.norm_weight, self.eps, settled=self.settled)

    @property
    def rows(self) -> int:
        """Those that compete."""
        return self.weight.shape[0] if self.valid_rows is None else self.valid_rows

    @property
    def tie(self) -> float:
        """Results that differ by less than this share could become equal in five more roundings."""
        return max(6 * torch.finfo(self.x.dtype).eps, 2.0**-16)


def check_choice(rows: int, top_k: int, valid_rows: int | None, cap: float | None) -> None:
    if valid_rows is not None and not 1 <= valid_rows <= rows:
        raise ValueError(f"valid_rows: must lie in 1..{rows}, got {valid_rows}")
    most = min(valid_rows or rows, MAX_CANDIDATES)
    if not 1 <= top_k <= most:
        raise ValueError(f"top_k: must lie in 1..{most}, got {top_k}")
    if cap is not None and not 0 < cap < math.inf:
        raise ValueError(f"cap: must be positive and finite, got {cap}")


@op(
    "(Tensor x, Tensor weight, Tensor sketch, str sketch_layout, Tensor errors, int top_k=1, int? valid_rows=None, "
    f"{NORM}, float? cap=None, bool settled=False) -> Tensor",
    record=ScreenedLinear,
    flops=lambda call: product_flops(call.x, call.whole.projection),
)
def screened_linear(call: ScreenedLinear) -> Tensor:
    x = call.x
    check_input(x, "norm_weight", call.norm_weight, call.eps)
    out = product_of(x, call.whole.projection, "weight", "")
    rows, columns = call.weight.shape
    layout = check_weight("sketch", call.sketch, call.sketch_layout, 1, x.device)
    check_gating("sketch", layout, False)
    if layout.rows != (rows + 7) // 8 * 8 or layout.columns != columns:
        raise ValueError(f"sketch: must be of the [{rows}, {columns}] weight, got [{layout.rows}, {layout.columns}]")
    check_tensor("errors", call.errors, (torch.float32,), (rows,), x.device)
    check_choice(rows, call.top_k, call.valid_rows, call.cap)
    return out
