"""The rules that choose a kernel and its tile. Their numbers were measured on an H100 SXM."""

import math
from dataclasses import dataclass, replace

from .._weights.formats import ceil_div
from .._weights.layout import TILE_K, TILE_ROWS, Layout
from .target import Target

MAX_FEW_ROUTES = 64  # few_tokens.cu keeps a bit for each route
MAX_FEW_TOP_K = 16  # and a warp for each slot
CHUNK_TOKENS = 16384  # longer batches go in pieces, which bounds the scratch memory


@dataclass(frozen=True)
class FewTile:
    """See few_tokens.cu."""

    role: str
    max_tokens: int
    tiles: int = 1
    stages: int = 4
    max_warps: int = 8
    registers: int = 64
    evict: int = 0
    cached: int = 1
    ahead: int = 0

    def fitted_to(self, layout: Layout) -> "FewTile":
        if layout.has_zeros and 0 < layout.group_size < TILE_K:  # two scales and two zero points a tile
            return replace(self, max_warps=min(self.max_warps, 24), registers=max(self.registers, 80))
        return self

    def warp_bytes(self, layout: Layout) -> int:
        return self.stages * (self.tiles * layout.tile_bytes + 144 * self.max_tokens)

    def row_blocks(self, layout: Layout) -> int:
        return ceil_div(ceil_div(layout.rows, 32) * 32, self.tiles * TILE_ROWS)  # tiles share rows in pairs


@dataclass(frozen=True)
class GroupedTile:
    """See grouped_gemm.cu."""

    teams: int
    slabs: int
    max_tokens: int
    token_step: int = 16
    depth: int = 1
    wgmma_steps: int = 0
    producer_registers: int = 56

    def fitted_to(self, layout: Layout) -> "GroupedTile":
        return replace(self, depth=1) if layout.format.bits == 8 else self  # a stage of the same size


FEW_UP = (FewTile("up", 1), FewTile("up", 4))
FEW_DOWN = FewTile("down", 1, max_warps=32)
FEW_DENSE = (FewTile("dense", 4), FewTile("dense", 16, tiles=4, stages=4, registers=168))


def grouped_tiles(target: Target, fp8: bool = False) -> tuple[GroupedTile, ...]:
    """From the fewest tokens to the most."""
    if fp8 and target.has_wgmma:
        return GroupedTile(2, 2, 16, depth=2, wgmma_steps=1), GroupedTile(
            1, 2, 96, depth=2, wgmma_steps=1, producer_registers=64
        )
    if fp8 and target.capability // 10 in (10, 11):  # mma.sync emulates FP8 there, and a wider tile would spill
        return (GroupedTile(1, 2, 16, depth=2),)
    if fp8:
        return GroupedTile(1, 2, 16, depth=2), GroupedTile(1, 2, 32, depth=2)
    if target.has_wgmma:
        return (
            GroupedTile(4, 1, 16, depth=2, wgmma_steps=2),
            GroupedTile(2, 2, 48, 8, wgmma_steps=1),
            GroupedTile(1, 2, 96, 8, depth=2, wgmma_steps=1),
            GroupedTile(1, 2, 160, wgmma_steps=1),
        )
    return GroupedTile(3, 1, 16), GroupedTile(1, 2, 48)


def pick_grouped(tiles: tuple[GroupedTile, ...], routes: int, experts: int) -> int:
    """The first tile that holds nearly every expert's tokens, if routes fall at random."""
    mean = routes / experts
    needed = mean + 2 * math.sqrt(mean)
    return next((index for index, tile in enumerate(tiles) if needed <= tile.max_tokens), len(tiles) - 1)


def takes_few_path(tokens: int, top_k: int, experts: int) -> bool:
    """Sorting pays once many routes share an expert, or the weights take long enough to hide it."""
    routes = tokens * top_k
    return top_k <= MAX_FEW_TOP_K and routes <= MAX_FEW_ROUTES and (tokens == 1 or 2 * routes <= experts)


def warp_k_tiles(tile: FewTile, layout: Layout, target: Target, blocks: int, slots: int) -> int:
    """Each warp's share of K: short enough that the warps fill the GPU, but at least one ring."""
    most = min(tile.max_warps, target.shared_bytes // tile.warp_bytes(layout)) // slots
    wanted = round(24 * target.sm_count / (blocks * slots))
    splits = max(1, min(most, max(wanted, 4 // slots), layout.k_tiles // tile.stages))
    return ceil_div(layout.k_tiles, 2 * splits) * 2  # whole groups of 128


def pick_dense(tokens: int, layout: Layout, target: Target) -> int | None:
    """An index into FEW_DENSE, or None for the grouped product."""
    if tokens <= FEW_DENSE[0].max_tokens:
        return 0
    return 1 if tokens <= 64 else None


def pick_dense_tile(tokens: int, layout: Layout, target: Target) -> int:
    """The widest tile that still gives most SMs some work."""
    tiles = grouped_tiles(target)
    items = [ceil_div(tokens, tile.max_tokens) * ceil_div(layout.rows, 128 * tile.slabs) for tile in tiles]
    return max((index for index, count in enumerate(items) if 2 * count >= target.sm_count), default=0)
