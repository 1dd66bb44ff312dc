"""How the one launch shares out a product. It follows the product's own kernel, which sets the order of its sums.

csrc/layers/products.cuh has the terms.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from ..._runtime.target import Target
from ..._weights.formats import ceil_div
from ..._weights.layout import TILE_K, TILE_ROWS, Layout
from ..gemm.few_floats import FewFloats
from ..gemm.few_tokens import FewTokens
from ..gemm.operands import FormatSettings
from ..tuning.tiles import early_steps

MULTIPLIERS = 24
RUN_TILES = 4
RUN_BYTES = 2 * RUN_TILES * TILE_K  # of the token
_FLOAT_TILE_ROWS = 8
_FLOAT_PIECE_BYTES = 17 * 128  # eight rows of 128 columns, and a gap


class PackedSettings(NamedTuple):
    format: FormatSettings
    share_tiles: int
    round_tiles: int
    piece_tiles: int
    held_runs: int
    early_steps: int
    is_packed: bool = True


class FloatsSettings(NamedTuple):
    shares: int
    round_tiles: int
    is_packed: bool = False


class PackedShares(NamedTuple):
    layout: Layout
    format: FormatSettings
    tiles: int
    share_tiles: int
    tile_items: int
    waits: bool  # its weights are there before its token

    @staticmethod
    def of(target: Target, kernel: FewTokens, matrices: Sequence[Layout], slots: int = 1) -> "PackedShares":
        """matrices: those whose rows the product has."""
        layout = matrices[0]
        share = kernel.warp_k_tiles(layout, target, sum(map(kernel.tile.row_blocks, matrices)), slots)
        tiles = sum(matrix.rows for matrix in matrices) // TILE_ROWS
        items = slots * ceil_div(layout.k_tiles, share)
        return PackedShares(layout, kernel.format, tiles, share, items, waits=kernel.tile.role != "up")

    @property
    def token_bytes(self) -> int:
        """The shared memory for a token before its norm's weight."""
        return RUN_BYTES * self.tile_items

    def _bytes_of(self, k_tiles: int) -> int:
        layout = self.layout
        side_bytes = k_tiles * TILE_K // layout.span * layout.tile_side_bytes
        return ceil_div(k_tiles * layout.tile_code_bytes + side_bytes + 2 * TILE_ROWS * 4, 128) * 128

    def _piece_tiles(self, room: int) -> int:
        return 4 if self._bytes_of(4) <= room else 2

    def piece_bytes(self, room: int) -> int:
        """It may be more than the room for a piece."""
        return self._bytes_of(self._piece_tiles(room))

    def settings(self, target: Target, room: int) -> PackedSettings:
        round_tiles = min(MULTIPLIERS // self.tile_items, ceil_div(self.tiles, target.sm_count))
        steps = early_steps(self.layout) if self.waits else 0
        return PackedSettings(self.format, self.share_tiles, round_tiles, self._piece_tiles(room), 1, steps)


class FloatShares(NamedTuple):
    columns: int
    tiles: int
    tile_items: int

    @staticmethod
    def of(target: Target, dtype: torch.dtype, rows: Sequence[int], columns: int, normed: bool) -> "FloatShares":
        """rows: those of each matrix."""
        warps = FewFloats.family(target, dtype, normed)[0].warps(target, 1, columns, *rows)
        return FloatShares(columns, sum(rows) // _FLOAT_TILE_ROWS, warps)

    @property
    def token_bytes(self) -> int:
        return 2 * self.columns

    def piece_bytes(self, room: int) -> int:
        return _FLOAT_PIECE_BYTES

    def settings(self, target: Target, room: int) -> FloatsSettings:
        def cost(round_tiles: int) -> int:
            """The busiest block's, if a round costs as much as a tile."""
            return ceil_div(self.tiles, round_tiles * target.sm_count) * (round_tiles + 1)

        round_tiles = min(range(MULTIPLIERS // self.tile_items, 0, -1), key=cost)
        return FloatsSettings(self.tile_items, round_tiles)
