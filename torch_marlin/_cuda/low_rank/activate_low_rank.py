"""The small kernel between the products of a few tokens' adapted experts. See csrc/low_rank/few.cuh."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..._runtime.chain import Chain
from ..._runtime.params import Reads, Writes
from ..._runtime.spec import Order, Spec
from ..._runtime.target import Target
from ..._weights.formats import ceil_div
from ..gemm.few_floats import InputParams
from ..gemm.few_tokens import TermPartsParams
from ..gemm.fusion import NO_NORM
from ..gemm.operands import EpilogueSettings, OutputParams, WeightsParams
from ..layer import Layer
from ..routing.routing import RoutingParams
from .factor import FactorParams, describe
from .few import COLUMNS, REGISTERS, TERMS_BYTES, THREADS, plan_stage
from .updates import Update


class ActivateLowRankParams(NamedTuple):
    routing: RoutingParams
    x: InputParams
    weights: WeightsParams
    products: Reads
    up_a: FactorParams
    up_b: FactorParams
    down_a: FactorParams
    down_b: FactorParams
    inner: OutputParams
    term_parts: Writes
    span: int


def _factors(update: Update | None) -> tuple[FactorParams, FactorParams]:
    return (FactorParams(), FactorParams()) if update is None else (describe(update.a), describe(update.b))


@dataclass(frozen=True)
class ActivateLowRank(Spec):
    source = "low_rank/activate_low_rank.cu"
    params = ActivateLowRankParams
    dynamic_shared = True

    epilogue: EpilogueSettings
    registers: int = REGISTERS
    shared_bytes: int = TERMS_BYTES + 2 * COLUMNS

    def order(self, params: ActivateLowRankParams) -> Order:
        factors = (params.up_a.data, params.up_b.data, params.down_a.data)
        routing = (params.routing.ids, params.routing.expert_map)
        return Order(early=(params.x.data, params.weights.bias, *routing, *factors), releases_first=True)

    def launch(
        self,
        chain: Chain,
        target: Target,
        inner: OutputParams,
        products: Tensor,
        x: Tensor,
        routing: RoutingParams,
        layer: Layer,
    ) -> TermPartsParams:
        """Returns what the second product adds."""
        up_a, up_b = _factors(layer.up_update)
        down_a, down_b = _factors(layer.down_update)
        blocks = ceil_div(products.shape[1], COLUMNS)
        parts = chain.empty(x, routing.routes, blocks, down_a.rank, dtype=torch.float32)
        tokens = InputParams.of(x, NO_NORM, early=True)
        other_bytes = self.shared_bytes + 2 * COLUMNS * (up_a.rank + down_a.rank)
        span, shared_bytes = plan_stage(target, x.shape[1], 1, other_bytes)
        params = ActivateLowRankParams(
            routing, tokens, layer.up.params, products, up_a, up_b, down_a, down_b, inner, parts, span
        )
        chain.launch(self, params, (blocks, routing.routes, 1), (THREADS, 1, 1), shared_bytes)
        return TermPartsParams(parts, down_b, parts=blocks)
