"""An expert layer with PEFT's low-rank factors."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..meta.training import LowRank
from ..nn import Experts
from ..ops._moe import _fetched


class Factors(NamedTuple):
    a: Tensor  # [experts * rank, K]
    b: Tensor  # [N, rank * experts]
    scale: float

    def update(self, some: slice, experts: int, rows_alternate: bool) -> Tensor:
        """Float32 [some experts, N, K], with the gate's rows first."""
        a, b = (each[some].float() for each in LowRank(*self, experts, has_halves=False).by_expert())
        return self.scale * (torch.cat((b[:, 0::2], b[:, 1::2]), 1) if rows_alternate else b) @ a


def joined(terms: Sequence[Factors], experts: int) -> Factors:
    """Several adapters as one of a higher rank."""
    if len(terms) == 1:
        return terms[0]
    a = torch.cat([term.a.unflatten(0, (experts, -1)) for term in terms], 1).flatten(0, 1)
    return Factors(a, torch.cat([term.scale * term.b for term in terms], 1), 1.0)


def adapted_experts(
    layer: Experts,
    x: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    gate_up: Sequence[Factors],
    down: Sequence[Factors],
    rows_alternate: bool = False,
) -> Tensor:
    named: dict[str, Any] = {"rows_alternate": rows_alternate, "keeps_products": torch.is_grad_enabled()}
    for name, terms in (("gate_up", gate_up), ("down", down)):
        if terms:
            named[f"{name}_a"], named[f"{name}_b"], named[f"{name}_scale"] = joined(terms, layer.num_experts)
    arguments = _fetched(layer._cache(), topk_ids, layer._arguments())
    *_, out = torch.ops.marlin._adapted_moe.default(x, topk_ids, topk_weights, *arguments, **named)
    return out
