"""The product for a handful of tokens."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from ..._runtime.chain import Chain
from ..._runtime.params import I64, Reads, Writes
from ..._runtime.spec import Order, Spec
from ..._runtime.target import Target
from ..._weights.formats import ceil_div
from ..._weights.layout import Layout
from ..low_rank.factor import FactorParams
from ..quantize.quantize_tokens import RawTokensParams
from ..routing.routing import NO_ROUTING, RoutingParams
from ..tuning import rules
from ..tuning.tiles import FewTile
from .few_floats import TILE_ROWS
from .fusion import NO_NORM, NO_RESIDUAL, NormParams, ResidualParams
from .operands import (
    CacheParams,
    EpilogueSettings,
    FormatSettings,
    JoinedParams,
    OutputParams,
    Tokens,
    TokensParams,
    Weights,
    WeightsParams,
)


class UpTermsParams(NamedTuple):
    data: Writes = None
    a: FactorParams = FactorParams()
    blocks: int = 0  # `launch` sets it


class DownTermsParams(NamedTuple):
    data: Reads = None
    b: FactorParams = FactorParams()
    parts: int = 0


class SharedParams(NamedTuple):
    gate: Reads = None
    up: Reads = None
    down: Reads = None
    weigher: Reads = None
    inner: Writes = None
    gain: Writes = None
    width: int = 0
    hidden: int = 0
    scale: float = 1.0
    first_block: int = 0  # `launch` sets it


NO_SHARED = SharedParams()
NO_UP_TERMS = UpTermsParams()
NO_DOWN_TERMS = DownTermsParams()


class FewParams(NamedTuple):
    weights: WeightsParams
    routing: RoutingParams
    output: OutputParams
    x: TokensParams
    places: Reads
    places_expert_bytes: I64
    tokens: int
    warp_k_tiles: int
    row_per_route: int
    residual: ResidualParams
    norm: NormParams
    second: JoinedParams
    third: JoinedParams
    up_terms: UpTermsParams
    down_terms: DownTermsParams
    cache: CacheParams
    shared: SharedParams
    raw: RawTokensParams


@dataclass(frozen=True)
class FewTokens(Spec):
    source = "gemm/few/few_tokens.cu"
    params = FewParams
    dynamic_shared = True

    format: FormatSettings
    tile: FewTile
    epilogue: EpilogueSettings
    warp_bytes: int

    @staticmethod
    def of(layout: Layout, format: FormatSettings, tile: FewTile, epilogue: EpilogueSettings) -> "FewTokens":
        tile = tile.fitted_to(layout, format.fp8)
        return FewTokens(format, tile, epilogue, tile.warp_bytes(layout, format.fp8))

    @property
    def min_capability(self) -> int:
        return 89 if self.format.fp8 else 80

    def order(self, params: FewParams) -> Order:
        if not self.tile.early:
            return Order()
        matrices, routing = (params.weights, params.second.weights, params.third.weights), params.routing
        constants = (*(each.data for each in matrices), *(each.bias for each in matrices), params.norm.weight)
        early = (*constants, routing.ids, routing.weights, routing.expert_map, params.places, *params.cache)
        return Order(early, releases_first=self.tile.releases_first)

    def _fp8_bytes(self, layout: Layout) -> int:
        return self.tile.fp8_bytes(layout) if self.format.fp8 else 0

    def most_splits(self, layout: Layout, target: Target, slots: int) -> int:
        """The warps that fit a block, for each of its slots. It is 0 for an FP8 token that is too long."""
        fitting = (target.shared_bytes // slots - self._fp8_bytes(layout)) // self.warp_bytes
        return max(0, min(self.tile.max_warps // slots, fitting))

    def warp_k_tiles(self, layout: Layout, target: Target, blocks: int, slots: int) -> int:
        return rules.warp_k_tiles(self.tile, layout, target, blocks, slots, self.most_splits(layout, target, slots))

    def launch(
        self,
        chain: Chain,
        target: Target,
        output: OutputParams,
        x: Tokens,
        weights: Weights,
        routing: RoutingParams = NO_ROUTING,
        routes_per_row: int = 1,
        next_weights: Weights | None = None,
        *,
        residual: ResidualParams = NO_RESIDUAL,
        norm: NormParams = NO_NORM,
        joined: Sequence[tuple[Weights, Tensor]] = (),
        up_terms: UpTermsParams = NO_UP_TERMS,
        down_terms: DownTermsParams = NO_DOWN_TERMS,
        shared: SharedParams = NO_SHARED,
    ) -> None:
        """next_weights: those whose activation order a scattered output takes. joined: more weights and outputs."""
        tile, layout = self.tile, weights.layout
        tokens = len(x.values) if tile.role == "dense" else routing.routes // routing.top_k
        row_blocks, token_blocks = tile.row_blocks(layout), ceil_div(tokens, tile.max_tokens)
        others = [JoinedParams(), JoinedParams()]
        for index, (other, out) in enumerate(joined):
            others[index] = JoinedParams(other.params, out, first_block=row_blocks)
            row_blocks += tile.row_blocks(other.layout)
        grid = (row_blocks, routing.routes, 1) if tile.role == "up" else (token_blocks, row_blocks, 1)
        slots = routing.top_k if tile.role == "down" else 1
        share = self.warp_k_tiles(layout, target, grid[0] * grid[1], slots)
        splits = ceil_div(layout.k_tiles, share)
        if up_terms.a.rank:
            up_terms = up_terms._replace(blocks=ceil_div(up_terms.a.rank, splits))
            grid = (grid[0] + up_terms.blocks, grid[1], 1)
        if tile.shared and tile.role == "up":
            shared = shared._replace(first_block=grid[0])
            blocks = ceil_div(shared.width * (1 + layout.gated), TILE_ROWS) + (shared.weigher is not None)
            grid = (grid[0] + ceil_div(blocks, grid[1]), grid[1], 1)
        params = FewParams(
            weights=weights.params,
            routing=routing,
            output=output,
            x=x.as_input(),
            places=next_weights.section("places") if next_weights else None,
            places_expert_bytes=next_weights.layout.expert_bytes if next_weights else 0,
            tokens=tokens,
            warp_k_tiles=share,
            row_per_route=ceil_div(1 << 16, routes_per_row),
            residual=residual,
            norm=norm,
            second=others[0],
            third=others[1],
            up_terms=up_terms,
            down_terms=down_terms,
            cache=weights.cache,
            shared=shared,
            raw=RawTokensParams.of(x) if self.format.fp8 else RawTokensParams(),
        )
        chain.launch(
            self, params, grid, (32, splits, slots), slots * (splits * self.warp_bytes + self._fp8_bytes(layout))
        )
