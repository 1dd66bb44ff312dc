"""What both passes of an expert layer make of their arguments."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from .. import _activations
from .._weights.layout import parse_layout
from ..meta.experts import FusedMoe
from ..meta.training import AdaptedMoe, Kept
from .gemm.operands import Weights
from .low_rank.updates import Update
from .routing.routing import RoutingParams
from .tuning import rules


class Beside(NamedTuple):
    """A kernel that runs at the same time as a grouped product."""

    launch: Callable[[], None]
    sms: int  # that the product leaves to it


class Layer(NamedTuple):
    up: Weights
    down: Weights
    settings: tuple[float, float]  # the activation's alpha and limit
    up_update: Update | None
    down_update: Update | None
    products: Tensor | None  # [tokens, top_k, rows], if the forward pass keeps them
    beside_first: Beside | None = None  # it writes `down`

    @staticmethod
    def of(given: AdaptedMoe, kept: Kept, dtype: torch.dtype) -> "Layer":
        call = given.layer
        up = Weights("gate_up", call.gate_up, parse_layout(call.gate_up_layout), call.gate_up_bias)
        down = Weights("down", call.down, parse_layout(call.down_layout), call.down_bias)
        settings = _activations.resolve(call.activation, call.alpha, call.limit)
        kept = Kept(*(each.contiguous().view(dtype) if each is not None and each.numel() else None for each in kept))
        may_be_few = not given.has_updates and call.topk_ids.numel() <= rules.MAX_FEW_ROUTES  # that path keeps nothing
        return Layer(
            up,
            down,
            settings,
            up_update=given.gate_up and Update.of(given.gate_up, kept.gate_up_factors, kept.gate_up_terms),
            down_update=given.down and Update.of(given.down, kept.down_factors, kept.down_terms),
            products=None if may_be_few else kept.products,
        )

    @property
    def needs_order(self) -> bool:
        """Whether both passes must give each route the same position."""
        return bool(self.up_update or self.down_update) or self.products is not None

    def for_tokens(self, part: slice) -> "Layer":
        up_update, down_update = (each and each.for_tokens(part) for each in (self.up_update, self.down_update))
        products = None if self.products is None else self.products[part]
        return self._replace(up_update=up_update, down_update=down_update, products=products)


def pieces_of(call: FusedMoe) -> list[tuple[slice, RoutingParams]]:
    """The tokens that go together, and their routing. Empty if no route can have an expert."""
    experts, ids, weights = len(call.gate_up), call.topk_ids, call.topk_weights
    if not (ids.numel() and experts and (call.expert_map is None or len(call.expert_map))):
        return []
    if len(ids) <= rules.CHUNK_TOKENS:
        return [(slice(None), RoutingParams.of(ids, weights, call.expert_map, experts))]
    parts = [slice(start, start + rules.CHUNK_TOKENS) for start in range(0, len(ids), rules.CHUNK_TOKENS)]
    return [(part, RoutingParams.of(ids[part], weights[part], call.expert_map, experts)) for part in parts]
