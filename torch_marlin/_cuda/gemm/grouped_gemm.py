"""The product for tokens sorted by expert, and for a dense matrix with many tokens."""

from dataclasses import dataclass
from typing import NamedTuple

from ..._runtime.chain import Chain
from ..._runtime.params import Pointer, Reads, Writes
from ..._runtime.spec import Order, Spec
from ..._runtime.target import Target
from ..._weights.formats import ceil_div
from ..._weights.layout import Layout
from ..low_rank.factor import Addend, FactorParams, describe
from ..routing.tables import Tables
from ..tuning import dense
from ..tuning.tables import table_for
from ..tuning.tiles import WHOLE, GroupedTile, Sections, Split
from .activation_backward import FirstProductParams
from .operands import EpilogueSettings, FormatSettings, OutputParams, Tokens, TokensParams, Weights, WeightsParams


class OverlapParams(NamedTuple):
    reports: Writes = None
    awaited: Reads = None
    reports_by_band: bool = False
    awaited_per_tile: int = 0
    guessed_experts: int = 0


NO_OVERLAP = OverlapParams()


class GroupedParams(NamedTuple):
    weights: WeightsParams
    output: OutputParams
    x: TokensParams
    factor: FactorParams
    terms: Reads
    tiles: Reads
    tile_count: Reads
    next_item: Writes
    sources: Reads
    targets: Reads
    gains: Reads
    overlap: OverlapParams
    tile_capacity: int
    dense_tokens: int
    dense_width: int
    wider_tiles: int
    sections: int
    section_rows: int
    row_blocks: int
    tiles_are_settled: bool
    kept: Writes
    first: FirstProductParams
    gain_parts: Writes


class Variant(NamedTuple):
    transposed: bool = False  # it sums over the weights' rows; with an activation, it takes that one's backward step
    adapted: bool = False  # it takes an `Addend`
    keeps: bool = False  # it can also store its products without gain, bias or activation
    split: bool = False  # blocks share K, and store float32


_PLAIN = Variant()


@dataclass(frozen=True)
class GroupedGemm(Spec):
    source = "gemm/grouped/grouped_gemm.cu"
    params = GroupedParams
    dynamic_shared = True

    format: FormatSettings
    tile: GroupedTile
    epilogue: EpilogueSettings
    variant: Variant
    shared_bytes: int

    @staticmethod
    def family(
        layout: Layout,
        format: FormatSettings,
        epilogue: EpilogueSettings,
        target: Target,
        variant: Variant = _PLAIN,
        short_groups: bool = False,
    ) -> list["GroupedGemm"]:
        """One for each tile of the target's table. short_groups: see `rules.has_short_groups`."""
        table = table_for(target)
        tiles = table.grouped_folded if format.folded else table.grouped_fp8 if format.fp8 else table.grouped
        if short_groups and table.grouped_fp8_short:
            tiles = table.grouped_fp8_short
        if variant.split:
            tiles = (table.split,) if table.split else ()
        is_fp8_down = format.fp8 and not format.folded and epilogue.destination == "rows"
        kernels = []
        for tile in tiles:
            tile = tile.fitted_to(layout, format.fp8, variant.transposed)
            if is_fp8_down and target.capability < 90:
                tile = tile.for_fp8_down_on_ada(layout)
            shared_bytes = min(target.shared_bytes, tile.most_shared_bytes)
            kernels.append(GroupedGemm(format, tile, epilogue, variant, shared_bytes))
        return kernels

    @property
    def min_capability(self) -> int:
        return 89 if self.format.fp8 else 80

    def order(self, params: GroupedParams) -> Order:
        if params.overlap.awaited:
            return Order(early=(params.tiles, params.tile_count, params.gains), releases_first=True)
        return Order(early=(params.tiles, params.tile_count) if params.tiles_are_settled else ())

    def launch(
        self,
        chain: Chain,
        target: Target,
        output: OutputParams,
        x: Tokens,
        weights: Weights,
        tables: Tables | None = None,
        *,
        sources: Pointer = None,
        targets: Pointer = None,
        gains: Pointer = None,
        addend: Addend | None = None,
        kept: Pointer = None,
        first: FirstProductParams | None = None,
        gain_parts: Pointer = None,
        split: Split | None = None,
        overlap: OverlapParams = NO_OVERLAP,
        sections: Sections = WHOLE,
    ) -> None:
        """Without `tables`, the weights are one matrix."""
        tile, tokens = self.tile, len(x.values)
        row_blocks = tile.row_blocks(output.width if self.variant.transposed else weights.layout.rows)
        if tables:
            token_tiles = tables.capacity
        else:
            token_tiles = dense.token_tiles(tile, tokens, row_blocks, target, self.format.folded)
        steps, wider_tiles = (0, 0) if tables else divmod(ceil_div(tokens, tile.token_step), token_tiles)
        params = GroupedParams(
            weights=weights.params,
            output=output,
            x=x.as_input(),
            factor=describe(addend.factor) if addend else FactorParams(),
            terms=addend.terms if addend else None,
            tiles=tables.tiles if tables else None,
            tile_count=tables.tile_count if tables else None,
            next_item=tables.take_item_counter() if tables else None,
            sources=sources,
            targets=targets,
            gains=gains,
            overlap=overlap,
            tile_capacity=token_tiles,
            dense_tokens=tokens,
            dense_width=steps * tile.token_step,
            wider_tiles=wider_tiles,
            sections=sections.number,
            section_rows=tokens,
            row_blocks=row_blocks // sections.number,
            tiles_are_settled=tables is not None and chain.is_settled(tables.tiles, tables.tile_count),
            kept=kept,
            first=first or FirstProductParams(),
            gain_parts=gain_parts,
        )
        blocks = min(target.sm_count - sections.spare_sms, params.tile_capacity * row_blocks)
        grid = (split.shares, split.token_tiles, row_blocks) if split else (blocks, 1, 1)
        chain.launch(self, params, grid, (128 * (1 + tile.teams * tile.slabs), 1, 1), self.shared_bytes)
