"""The small kernel between the products of a few tokens' adapted experts. See csrc/low_rank/few.cuh."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from ..._runtime.chain import Chain
from ..._runtime.params import Reads, Writes
from ..._runtime.spec import Order, Spec
from ..._weights.formats import ceil_div
from ..gemm.few_tokens import DownTermsParams
from ..gemm.operands import EpilogueSettings, OutputParams, WeightsParams
from ..layer import Layer
from ..routing.routing import RoutingParams
from . import COLUMNS, MAX_RANK, REGISTERS, THREADS
from .factor import FactorParams, describe
from .updates import Update


class ActivateLowRankParams(NamedTuple):
    routing: RoutingParams
    weights: WeightsParams
    products: Reads
    terms: Reads
    up_b: FactorParams
    down_a: FactorParams
    down_b: FactorParams
    inner: OutputParams
    term_parts: Writes


def factors_of(update: Update | None) -> tuple[FactorParams, FactorParams]:
    return (FactorParams(), FactorParams()) if update is None else (describe(update.a), describe(update.b))


@dataclass(frozen=True)
class ActivateLowRank(Spec):
    source = "low_rank/activate_low_rank.cu"
    params = ActivateLowRankParams
    dynamic_shared = True

    epilogue: EpilogueSettings
    registers: int = REGISTERS
    shared_bytes: int = 4 * MAX_RANK + 2 * COLUMNS

    def order(self, params: ActivateLowRankParams) -> Order:
        factors = (params.up_b.data, params.down_a.data)
        routing = (params.routing.ids, params.routing.expert_map)
        return Order(early=(params.weights.bias, *routing, *factors), releases_first=True)

    def launch(
        self, chain: Chain, inner: OutputParams, products: Tensor, terms: Tensor, routing: RoutingParams, layer: Layer
    ) -> DownTermsParams:
        _, up_b = factors_of(layer.up_update)
        down_a, down_b = factors_of(layer.down_update)
        blocks = ceil_div(products.shape[1], COLUMNS)
        parts = chain.empty(terms, routing.routes, blocks, down_a.rank)
        params = ActivateLowRankParams(routing, layer.up.params, products, terms, up_b, down_a, down_b, inner, parts)
        shared_bytes = self.shared_bytes + 2 * COLUMNS * (up_b.rank + down_a.rank)
        chain.launch(self, params, (blocks, routing.routes, 1), (THREADS, 1, 1), shared_bytes)
        return DownTermsParams(parts, down_b, parts=blocks)
