"""The gradient of the routes' weights, from the parts that the transposed down product leaves."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from ..._runtime.chain import Chain
from ..._runtime.params import Reads
from ..._runtime.spec import Spec
from ..._weights.formats import ceil_div
from ..routing.routing import RoutingParams
from .activation_backward import GainGradientParams

_THREADS = 256
_BLOCK_ROUTES = 32


class GainPartsParams(NamedTuple):
    routing: RoutingParams
    positions: Reads
    parts: Reads
    of_gains: GainGradientParams
    slabs: int


@dataclass(frozen=True)
class SumGainParts(Spec):
    source = "gemm/sum_gain_parts.cu"
    params = GainPartsParams

    dtype: torch.dtype

    def launch(self, chain: Chain, params: GainPartsParams) -> None:
        chain.launch(self, params, (ceil_div(params.routing.routes, _BLOCK_ROUTES), 1, 1), (_THREADS, 1, 1))
