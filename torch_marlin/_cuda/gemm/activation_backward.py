"""The step between the two transposed products of an expert layer's backward pass."""

from dataclasses import dataclass
from typing import NamedTuple

from ..._runtime.chain import Chain
from ..._runtime.params import I64, FloatType, Reads, Writes
from ..._runtime.spec import Spec
from ..._weights.formats import ceil_div
from ..routing.routing import RoutingParams
from .operands import EpilogueSettings, OutputParams

_BLOCK_ROUTES = 4


class ActivationParams(NamedTuple):
    routing: RoutingParams
    positions: Reads
    products: Reads
    of_products: Writes
    inner: OutputParams
    of_out: Reads
    of_out_stride: I64
    first_bias: Reads
    second_bias: Reads
    of_gains: Writes
    first_bias_type: FloatType
    second_bias_type: FloatType
    hidden: int
    keeps_activations: bool


@dataclass(frozen=True)
class ActivationBackward(Spec):
    source = "gemm/activation_backward.cu"
    params = ActivationParams

    epilogue: EpilogueSettings

    def launch(self, chain: Chain, params: ActivationParams) -> None:
        chain.launch(self, params, (ceil_div(params.routing.routes, _BLOCK_ROUTES), 1, 1), (32 * _BLOCK_ROUTES, 1, 1))
