"""The shapes that the two products come in."""

from typing import NamedTuple

from ..._weights.formats import ceil_div
from ..._weights.layout import SLAB_ROWS, TILE_K, TILE_ROWS, Layout

_TOKEN_BYTES = 2 * TILE_K + 16  # kTokenBytes of csrc/gemm/few/config.cuh
_MAX_SIDE_BYTES = 1024  # of a warp's scales and zeros in a stage: see csrc/gemm/few/copier.cuh
_MAX_DEEP_TILE_BYTES = 1400  # with more, four stages for each of 16 slots overflow an sm_89's shared memory


def _needs_registers(layout: Layout) -> bool:
    """Whether a lane holds more than a plane or two of codes, and a few scales."""
    format = layout.format
    if format.code.is_float:
        return False
    return not format.is_integer or format.bits in (3, 5, 6) or layout.group_size == 16


def _is_lean(layout: Layout) -> bool:
    """Whether a lane holds only one plane of codes and one pair of scales."""
    return layout.format.name == "int4" and not layout.has_zeros and not 0 < layout.group_size < TILE_K


def early_steps(layout: Layout) -> int:
    """Of 16 columns, that a warp of csrc/layers/ has the registers to decode before its token is there."""
    return 6 if _is_lean(layout) else 4


class FewTile(NamedTuple):
    """See csrc/gemm/few/few_tokens.cu."""

    role: str
    max_tokens: int
    tiles: int = 1
    stages: int = 4
    max_warps: int = 8
    registers: int = 64
    early: bool = False  # it fetches its weights while the previous kernel runs
    releases_first: bool = False  # the next kernel may start before this one waits
    normed: bool = False  # it normalizes its tokens
    joined: bool = False  # it takes up to three matrices
    adds_residual: bool = False  # down: being able to costs a layer without one 0.35 us
    adapted: bool = False  # see csrc/gemm/few/low_rank.cuh
    cached: bool = False  # an expert may lie in a slot of the cache
    shared: bool = False  # see csrc/gemm/few/shared_expert.cuh

    def fitted_to(self, layout: Layout, fp8: bool) -> "FewTile":
        tile = self._with_order(layout)
        tile = tile._with_ring(layout, fp8)
        tile = tile._with_registers(layout, fp8)
        return tile._within_limits(layout)

    def _with_order(self, layout: Layout) -> "FewTile":
        follows_own_kernel = self.role == "down" or layout.orders > 0  # the up product, or the reordering of columns
        early = self.early or follows_own_kernel
        # A lone product ends sooner than the next kernel can start and fetch its weights.
        is_lone = early and self.role == "dense" and not self.joined
        return self._replace(early=early, releases_first=self.releases_first or is_lone)

    def _with_ring(self, layout: Layout, fp8: bool) -> "FewTile":
        # After a small kernel, a burst of early loads would hold up that kernel's own.
        if self.early and self.role == "up":
            return self._replace(stages=2, tiles=2, registers=96)
        if fp8 and self.role == "down":
            return self._replace(stages=2)
        if fp8 and layout.format.bits == 4:  # two tiles share the work of widening the tokens
            return self._replace(stages=2, tiles=2)
        return self

    def _with_registers(self, layout: Layout, fp8: bool) -> "FewTile":
        """Enough not to spill. Where a block's warps would then overflow the SM's registers, it has fewer."""
        registers = self.registers
        max_warps = self.max_warps

        # The tables' counts are for the leanest format, with nothing else to do.
        has_extras = fp8 or self.adapted or self.cached or self.shared
        if has_extras or not _is_lean(layout):
            registers = max(registers, 64 if self.tiles == 1 else 96)

        has_two_zeros = layout.has_zeros and 0 < layout.group_size < TILE_K  # or more, for a row of a tile
        adds_shared_expert = self.shared and self.role == "down"
        if _needs_registers(layout) or has_two_zeros:  # decoding holds more values
            registers = max(registers, 80)
            max_warps = min(max_warps, 24)
        elif adds_shared_expert:  # it also multiplies unquantized weights
            registers = max(registers, 72)
            max_warps = min(max_warps, 28)

        if self.normed or self.joined:  # it holds the norm's sums, or the choice of a matrix
            registers = max(registers, 80)

        is_up_for_several = self.role == "up" and self.max_tokens > 1
        if is_up_for_several and layout.has_zeros:  # it holds zero points beside several tokens' rows
            registers = max(registers, 80)
        return self._replace(registers=registers, max_warps=max_warps)

    def _within_limits(self, layout: Layout) -> "FewTile":
        """Of what a warp can copy in a stage, and of shared memory."""
        tile = self
        while tile.tiles * layout.tile_side_bytes > _MAX_SIDE_BYTES:
            tile = tile._replace(tiles=tile.tiles // 2)
        if layout.tile_bytes > _MAX_DEEP_TILE_BYTES:
            tile = tile._replace(stages=2)
        return tile

    def warp_bytes(self, layout: Layout, fp8: bool) -> int:
        token_bytes = 0 if fp8 else self.max_tokens * _TOKEN_BYTES
        return self.stages * (self.tiles * layout.tile_bytes + token_bytes + self.normed * 2 * TILE_K)

    def fp8_bytes(self, layout: Layout) -> int:
        """Of one slot's tokens. See csrc/gemm/few/fp8_tokens.cuh."""
        return ceil_div(layout.k_tiles, 2) * self.max_tokens * _TOKEN_BYTES

    def row_blocks(self, layout: Layout) -> int:
        rows = ceil_div(layout.rows, 32) * 32  # tiles share rows in pairs
        return ceil_div(rows, self.tiles * TILE_ROWS)


class SmallTile(NamedTuple):
    """See csrc/gemm/small_gemm.cu."""

    max_tokens: int
    team_warps: int
    teams: int
    warp_tiles: int = 2
    stages: int = 4
    wgmma: bool = False
    normed: bool = False  # it normalizes its tokens

    @property
    def rows(self) -> int:
        return self.team_warps * self.warp_tiles * TILE_ROWS

    def shared_bytes(self, layout: Layout) -> int:
        stage_bytes = self.rows // TILE_ROWS * layout.tile_bytes + 2 * TILE_K * (self.max_tokens + self.normed)
        result_bytes = 4 * self.max_tokens * (self.rows + 5)
        return ceil_div(self.teams * max(self.stages * stage_bytes, result_bytes), 1024) * 1024

    def fitted_to(self, layout: Layout, shared_bytes: int) -> "SmallTile":
        """With fewer stages, and then fewer teams, until it fits the shared memory."""
        tile = self
        while tile.shared_bytes(layout) > shared_bytes:
            tile = tile._replace(stages=tile.stages - 1) if tile.stages > 3 else tile._replace(teams=tile.teams // 2)
        return tile

    def row_blocks(self, layout: Layout) -> int:
        return ceil_div(layout.rows, self.rows)


class GroupedTile(NamedTuple):
    """See csrc/gemm/grouped/grouped_gemm.cu."""

    teams: int
    slabs: int
    max_tokens: int
    token_step: int = 16
    depth: int = 1
    wgmma_steps: int = 0  # 0: mma.sync
    producer_registers: int = 56
    max_stages: int = 16
    fetches_ahead: bool = False  # it has the registers for a second set of codes
    most_shared_bytes: int = 1 << 20  # with less than an SM has, small kernels can start beside it

    def fitted_to(self, layout: Layout, fp8: bool, transposed: bool = False) -> "GroupedTile":
        """Keeps about as many bytes in flight at other widths as at 4 bits."""
        format = layout.format
        if transposed and self.wgmma_steps and self.teams == 1 and not self.fetches_ahead:
            # Decoding holds it up, and a step's codes take so few registers that most formats can fetch ahead.
            is_plain_int4 = format.is_integer and format.bits == 4 and not _needs_registers(layout)
            would_spill = format.has_superblocks and format.bits > 4
            return self._replace(depth=2 if is_plain_int4 else 1, fetches_ahead=not would_spill)
        if format.bits < 8:
            # A stage is held until the next has come. With int4's quick decoding, a short ring then runs dry.
            runs_dry = format.is_integer and self.wgmma_steps > 0 and self.teams > 1
            tile = self._replace(max_stages=ceil_div(4 * (self.max_stages + runs_dry), format.bits))
            is_narrowest = self.depth == 2 and not (self.wgmma_steps or fp8 or transposed)
            # A stage is copied whole, and rows are padded to only two k tiles.
            fills_deep_stages = layout.padded_columns % (4 * TILE_K) == 0
            if format.is_integer and format.bits == 2 and is_narrowest and fills_deep_stages:
                tile = tile._replace(depth=4, max_stages=4)  # its stages are over so soon that their barriers count
            if format.has_superblocks and self.wgmma_steps:  # at two k tiles a stage, the sums can end up in memory
                tile = tile._replace(depth=1)
            return tile._replace(fetches_ahead=False) if _needs_registers(layout) else tile
        if format.has_minima and layout.group_size == 16 and self.wgmma_steps:  # two teams would spill
            return self._replace(teams=1, depth=1, fetches_ahead=False)
        tile = self._replace(fetches_ahead=False)
        if not fp8:
            return tile._replace(depth=1)
        return tile._replace(max_stages=ceil_div(self.max_stages, 2)) if self.teams > 1 else tile

    def for_fp8_down_on_ada(self, layout: Layout) -> "GroupedTile":
        """With zero points for every 32 columns, the wide tile takes all 168 registers that a thread can have.

        With 16-bit scales it spills at steps of 16 tokens, and not at steps of 8. With float32 ones it is the reverse.
        """
        is_tight = layout.has_zeros and layout.group_size == 32 and self.max_tokens > 16
        if is_tight and layout.scale_bytes == 2:
            return self._replace(token_step=8)
        return self

    def row_blocks(self, rows: int) -> int:
        return ceil_div(rows, self.slabs * SLAB_ROWS)

    def reports(self, rows: int) -> int:
        """What the consumer warps count for one token tile times these rows. See csrc/gemm/progress.cuh."""
        return 4 * self.slabs * self.row_blocks(rows)


class Sections(NamedTuple):
    """The runs of columns in which the down product is finished and summed."""

    number: int
    columns: int
    spare_sms: int  # left to the sum, or to another kernel that runs beside the product


WHOLE = Sections(number=1, columns=0, spare_sms=0)


class Split(NamedTuple):
    """See csrc/gemm/grouped/split.cuh."""

    shares: int
    token_tiles: int
