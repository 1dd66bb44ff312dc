"""The step between the two transposed products of an expert layer's backward pass."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from ..._runtime.chain import Chain
from ..._runtime.params import I64, FloatType, Reads, Writes, float_type
from ..._runtime.spec import Spec
from ..._weights.formats import ceil_div
from ..routing.routing import RoutingParams
from .operands import EpilogueSettings, OutputParams

_BLOCK_ROUTES = 4


class FirstProductParams(NamedTuple):
    """See csrc/gemm/slopes.cuh."""

    products: Reads = None
    of_products: Writes = None
    bias: Reads = None
    bias_type: FloatType = 0


class GainGradientParams(NamedTuple):
    """See csrc/gemm/gain_gradient.cuh."""

    out: Writes
    of_out: Reads
    of_out_stride: I64
    bias: Reads
    bias_type: FloatType
    hidden: int

    @staticmethod
    def of(out: Tensor, of_out: Tensor, bias: Tensor | None) -> "GainGradientParams":
        return GainGradientParams(out, of_out, of_out.stride(0), bias, float_type(bias), of_out.shape[1])


class ActivationParams(NamedTuple):
    routing: RoutingParams
    positions: Reads
    first: FirstProductParams
    inner: OutputParams
    of_gains: GainGradientParams
    keeps_activations: bool


@dataclass(frozen=True)
class ActivationBackward(Spec):
    source = "gemm/activation_backward.cu"
    params = ActivationParams

    epilogue: EpilogueSettings

    def launch(self, chain: Chain, params: ActivationParams) -> None:
        chain.launch(self, params, (ceil_div(params.routing.routes, _BLOCK_ROUTES), 1, 1), (32 * _BLOCK_ROUTES, 1, 1))
