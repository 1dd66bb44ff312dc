"""The dense product of tens or hundreds of tokens with small matrices."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from ..._runtime.chain import Chain
from ..._runtime.spec import Order, Spec
from ..._runtime.target import Target
from ..._weights.formats import ceil_div
from ..._weights.layout import Layout
from ..tuning import rules
from ..tuning.tiles import SmallTile
from .fusion import NO_NORM, NO_RESIDUAL, NormParams, ResidualParams
from .operands import FormatSettings, JoinedParams, Tokens, TokensParams, Weights


class SmallParams(NamedTuple):
    first: JoinedParams
    second: JoinedParams
    third: JoinedParams
    x: TokensParams
    residual: ResidualParams
    norm: NormParams
    tokens: int
    early: bool


@dataclass(frozen=True)
class SmallGemm(Spec):
    source = "gemm/small_gemm.cu"
    params = SmallParams
    dynamic_shared = True

    format: FormatSettings
    tile: SmallTile
    shared_bytes: int

    @staticmethod
    def of(layout: Layout, format: FormatSettings, tile: SmallTile, target: Target) -> "SmallGemm":
        tile = tile.fitted_to(layout, target.shared_bytes)
        return SmallGemm(format, tile, tile.shared_bytes(layout))

    def order(self, params: SmallParams) -> Order:
        matrices = (params.first.weights, params.second.weights, params.third.weights)
        return Order((*(each.data for each in matrices), params.norm.weight) if params.early else ())

    def launch(
        self,
        chain: Chain,
        target: Target,
        x: Tokens,
        matrices: Sequence[tuple[Weights, Tensor]],
        *,
        residual: ResidualParams = NO_RESIDUAL,
        norm: NormParams = NO_NORM,
    ) -> None:
        """matrices: up to three, each with its output."""
        parts = [JoinedParams()] * 3
        row_blocks = 0
        for index, (weights, out) in enumerate(matrices):
            parts[index] = JoinedParams(weights.params, out, first_block=row_blocks)
            row_blocks += self.tile.row_blocks(weights.layout)
        tokens = len(x.values)
        early = chain.is_settled(norm.weight, *(part.weights.data for part in parts))
        params = SmallParams(parts[0], parts[1], parts[2], x.as_input(), residual, norm, tokens, early)
        grid = (ceil_div(tokens, self.tile.max_tokens), row_blocks, 1)
        shared_bytes = max(self.shared_bytes, rules.spreading_bytes(target, grid[0] * grid[1]))
        chain.launch(self, params, grid, (32 * self.tile.teams * self.tile.team_warps, 1, 1), shared_bytes)
