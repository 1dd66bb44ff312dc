"""From a sketch's estimates to the exact results of the best rows. See csrc/gemm/floats/screening.cuh."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..._runtime.chain import Chain
from ..._runtime.params import Reads, Writes
from ..._runtime.spec import Spec
from ..._weights.formats import ceil_div
from ..sampling.choosing import BLOCK
from .few_floats import FloatSettings, InputParams, MatrixParams

_GROUPS = 256  # kGroups


class EstimatesParams(NamedTuple):
    data: Reads
    row_stride: int
    valid_rows: int


class BoundGroupsParams(NamedTuple):
    matrix: Reads
    x: InputParams
    estimates: EstimatesParams
    rounding: float
    bounds: Writes


@dataclass(frozen=True)
class BoundGroups(Spec):
    source = "gemm/floats/bound_groups.cu"
    params = BoundGroupsParams

    dtype: torch.dtype

    def launch(
        self, chain: Chain, matrix: Tensor, x: InputParams, estimates: EstimatesParams, rounding: float
    ) -> Tensor:
        """Returns each token's `Bounds`."""
        bounds = chain.empty(matrix, x.tokens, _GROUPS + 1, dtype=torch.float32)
        params = BoundGroupsParams(matrix, x, estimates, rounding, bounds)
        chain.launch(self, params, (_GROUPS, x.tokens, 1), BLOCK)
        return bounds


class RefineBestParams(NamedTuple):
    matrix: MatrixParams
    x: InputParams
    estimates: EstimatesParams
    errors: Reads
    bounds: Reads
    top_k: int
    cap: float
    tie: float
    output: Writes


@dataclass(frozen=True)
class RefineBest(Spec):
    source = "gemm/floats/refine_best.cu"
    params = RefineBestParams

    floats: FloatSettings
    registers: int = 128  # the most at which 16 warps fit an SM
    block_rows: int = 512

    def launch(self, chain: Chain, params: RefineBestParams, warps: int) -> None:
        chain.launch(self, params, (ceil_div(params.matrix.rows, self.block_rows), 1, 1), (32 * warps, 1, 1))
