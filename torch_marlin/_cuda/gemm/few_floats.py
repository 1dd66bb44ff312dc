"""The product of unquantized weights with a handful of tokens."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from ..._runtime.chain import Chain
from ..._runtime.params import I64, FloatType, Reads, Writes, float_type
from ..._runtime.spec import Order, Spec
from ..._runtime.target import Target
from ..._weights.formats import ceil_div
from ..tensors import aligned, contiguous
from ..tuning import rules
from .fusion import NormParams, ResidualParams

TILE_ROWS = 16  # floats::kRows
_NO_BLOCK = (1 << 31) - 1


class FloatSettings(NamedTuple):
    """See csrc/gemm/floats/product.cuh."""

    dtype: torch.dtype
    max_tokens: int
    normed: bool
    wide: bool = False  # the weights are float32

    @property
    def registers(self) -> int:
        """The fewest at which it does not spill."""
        holds_more = self.wide or self.max_tokens > 8  # twice the weights' bytes, or a second block of tokens
        if self.normed and holds_more:
            return 168
        if self.normed or holds_more:
            return 128
        return 80


class MatrixParams(NamedTuple):
    data: Reads = None
    bias: Reads = None
    bias_type: FloatType = 0
    rows: int = 0

    @staticmethod
    def of(weight: Tensor, bias: Tensor | None) -> "MatrixParams":
        return MatrixParams(aligned(weight), contiguous(bias), float_type(bias), len(weight))


class InputParams(NamedTuple):
    data: Reads
    row_stride: I64
    tokens: int
    columns: int
    early: bool
    norm: NormParams

    @staticmethod
    def of(rows: Tensor, norm: NormParams, early: bool) -> "InputParams":
        return InputParams(rows, rows.stride(0), tokens=len(rows), columns=rows.shape[1], early=early, norm=norm)


class PartParams(NamedTuple):
    matrix: MatrixParams = MatrixParams()
    output: Writes = None
    first_tile: int = _NO_BLOCK


class FewFloatsParams(NamedTuple):
    first: PartParams
    second: PartParams
    third: PartParams
    x: InputParams
    residual: ResidualParams


@dataclass(frozen=True)
class FewFloats(Spec):
    source = "gemm/floats/few_floats.cu"
    params = FewFloatsParams

    floats: FloatSettings
    registers: int

    @staticmethod
    def family(target: Target, dtype: torch.dtype, normed: bool) -> list["FewFloats"]:
        """From the fewest tokens to the most."""
        both = (FloatSettings(dtype, 8, normed), FloatSettings(dtype, 16, normed))
        least = 96 if target.capability < 90 else 0  # it would spill on Ada
        return [FewFloats(floats, max(least, floats.registers)) for floats in both]

    def order(self, params: FewFloatsParams) -> Order:
        matrices = (params.first.matrix, params.second.matrix, params.third.matrix)
        constants = (params.x.norm.weight, *(each.data for each in matrices), *(each.bias for each in matrices))
        return Order(early=constants if params.x.early else ())

    def warps(self, target: Target, tokens: int, columns: int, *rows: int) -> int:
        """For matrices of so many rows. They decide the order of a sum."""
        tiles = sum(ceil_div(count, TILE_ROWS) for count in rows)
        return rules.float_warps(target, tiles * ceil_div(tokens, self.floats.max_tokens), columns, self.registers)

    def launch(
        self,
        chain: Chain,
        target: Target,
        outs: Sequence[Tensor],
        x: InputParams,
        matrices: Sequence[MatrixParams],
        residual: ResidualParams,
    ) -> None:
        *starts, tiles = accumulate((ceil_div(matrix.rows, TILE_ROWS) for matrix in matrices), initial=0)
        first, second, third, *_ = *map(PartParams, matrices, outs, starts), PartParams(), PartParams()
        grid = (tiles, ceil_div(x.tokens, self.floats.max_tokens), 1)
        warps = self.warps(target, x.tokens, x.columns, *(matrix.rows for matrix in matrices))
        chain.launch(self, FewFloatsParams(first, second, third, x, residual), grid, (32 * warps, 1, 1))
