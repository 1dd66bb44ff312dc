"""The two small kernels that give a few tokens' experts their low-rank terms. See csrc/low_rank/few.cuh."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..._runtime.chain import Chain
from ..._runtime.params import Reads, Writes
from ..._runtime.spec import Order, Spec
from ..._weights.formats import ceil_div
from ..gemm.few_floats import FloatSettings, InputParams
from ..gemm.fusion import NO_NORM
from ..gemm.operands import EpilogueSettings, OutputParams, WeightsParams
from ..layer import Layer
from ..routing.routing import RoutingParams
from .add_low_rank import TERMS_BYTES, THREADS, TOKENS
from .factor import FactorParams, describe
from .updates import Update

_SUM_COLUMNS = 64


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


def _factors(update: Update | None) -> tuple[FactorParams, FactorParams]:
    return (FactorParams(), FactorParams()) if update is None else (describe(update.a), describe(update.b))


@dataclass(frozen=True)
class ActivateLowRank(Spec):
    source = "low_rank/activate_low_rank.cu"
    params = ActivateLowRankParams
    dynamic_shared = True

    floats: FloatSettings
    epilogue: EpilogueSettings
    registers: int = 128
    shared_bytes: int = TERMS_BYTES + 2 * THREADS

    @staticmethod
    def of(dtype: torch.dtype, activation: str) -> "ActivateLowRank":
        return ActivateLowRank(FloatSettings(dtype, TOKENS, normed=False), EpilogueSettings(dtype, activation))

    def order(self, params: ActivateLowRankParams) -> Order:
        factors = (params.up_a.data, params.up_b.data, params.down_a.data)
        routing = (params.routing.ids, params.routing.expert_map)
        return Order(early=(params.x.data, params.weights.bias, *routing, *factors), releases_first=True)

    def launch(
        self, chain: Chain, inner: OutputParams, products: Tensor, x: Tensor, routing: RoutingParams, layer: Layer
    ) -> Tensor:
        """Returns the parts of the second product's terms, [routes, parts, rank]."""
        up_a, up_b = _factors(layer.up_update)
        down_a, down_b = _factors(layer.down_update)
        blocks = ceil_div(products.shape[1], THREADS)
        parts = chain.empty(x, routing.routes, blocks, down_a.rank, dtype=torch.float32)
        tokens = InputParams.of(x, NO_NORM, early=True)
        params = ActivateLowRankParams(
            routing, tokens, layer.up.params, products, up_a, up_b, down_a, down_b, inner, parts
        )
        shared_bytes = self.shared_bytes + 2 * THREADS * (up_a.rank + down_a.rank)
        chain.launch(self, params, (blocks, routing.routes, 1), (THREADS, 1, 1), shared_bytes)
        return parts


class SumLowRankParams(NamedTuple):
    routing: RoutingParams
    term_parts: Reads
    b: FactorParams
    output: Writes
    parts: int


@dataclass(frozen=True)
class SumLowRank(Spec):
    source = "low_rank/sum_low_rank.cu"
    params = SumLowRankParams

    dtype: torch.dtype

    def order(self, params: SumLowRankParams) -> Order:
        routing = (params.routing.ids, params.routing.weights, params.routing.expert_map)
        return Order(early=(params.term_parts, params.b.data, *routing), releases_first=True)

    def launch(self, chain: Chain, out: Tensor, term_parts: Tensor, b: Tensor, routing: RoutingParams) -> None:
        params = SumLowRankParams(routing, term_parts, describe(b), out, parts=term_parts.shape[1])
        chain.launch(self, params, (ceil_div(out.shape[1], _SUM_COLUMNS), len(out), 1), (THREADS, 1, 1))
