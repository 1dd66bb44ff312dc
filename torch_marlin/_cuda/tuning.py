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
    early: bool = False
    scatters: bool = False
    cluster: int = 1  # blocks that share a group of an FP8 output

    def fitted_to(self, layout: Layout, fp8: bool) -> "FewTile":
        tile = replace(self, early=self.role == "down" or fp8 or layout.orders > 0)
        # After a small kernel, a burst of early loads would hold up that kernel's own. More tiles share the work of
        # widening FP8 tokens, which is how Hopper's mma.sync takes them.
        if fp8 and self.role == "up":
            tile = replace(tile, stages=2, tiles=4, registers=128, cluster=2 * (1 + layout.gated))
        elif fp8:
            tile = replace(tile, stages=2)
        elif tile.early and self.role == "up":
            tile = replace(tile, stages=2, tiles=2, registers=96)
        if layout.has_zeros and 0 < layout.group_size < TILE_K:  # two scales and two zero points a tile
            tile = replace(tile, max_warps=min(tile.max_warps, 24), registers=max(tile.registers, 80))
        return tile

    def warp_bytes(self, layout: Layout) -> int:
        return self.stages * (self.tiles * layout.tile_bytes + 144 * self.max_tokens)

    def gathering_bytes(self) -> int:
        return 512 * self.max_tokens + 16 if self.cluster > 1 else 0

    def row_blocks(self, layout: Layout) -> int:
        rows = ceil_div(layout.rows, 32) * 32  # tiles share rows in pairs
        return ceil_div(rows, self.cluster * self.tiles * TILE_ROWS) * self.cluster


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
    max_stages: int = 16

    def fitted_to(self, layout: Layout, fp8: bool) -> "GroupedTile":
        """Keeps about as many bytes in flight at 8 bits as at 4."""
        if layout.format.bits == 4:
            return self
        return replace(self, max_stages=ceil_div(self.max_stages, 2)) if fp8 else replace(self, depth=1)


FEW_UP = (FewTile("up", 1, max_warps=16), FewTile("up", 4, max_warps=16))
FEW_DOWN = FewTile("down", 1, max_warps=32)
FEW_DENSE = (
    FewTile("dense", 4, max_warps=16),
    FewTile("dense", 16, tiles=2, registers=128),
    FewTile("dense", 16, tiles=4, registers=168),
    FewTile("dense", 32, tiles=4, stages=2, registers=224),
)


def grouped_tiles(target: Target, fp8: bool = False) -> tuple[GroupedTile, ...]:
    """From the fewest tokens to the most."""
    if fp8 and target.has_wgmma:
        return (
            GroupedTile(2, 2, 16, depth=2, wgmma_steps=1, max_stages=3),
            GroupedTile(1, 2, 96, depth=2, wgmma_steps=1, producer_registers=64),
        )
    if fp8 and target.capability // 10 in (10, 11):  # mma.sync emulates FP8 there, and a wider tile would spill
        return (GroupedTile(1, 2, 16, depth=2),)
    if fp8:
        return GroupedTile(1, 2, 16, depth=2), GroupedTile(1, 2, 32, depth=2)
    if target.has_wgmma:
        return (
            GroupedTile(3, 1, 16, depth=2, max_stages=3),
            GroupedTile(2, 2, 48, 8, wgmma_steps=1, max_stages=4),
            GroupedTile(1, 2, 96, depth=2, wgmma_steps=2),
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
    """Each warp's share of K. Blocks have up to 8 warps of 8 k tiles or more, unless that leaves the GPU part empty.

    Blocks start on whichever SM the previous kernel leaves first, so a grid with room to spare spreads unevenly.
    """
    most = min(tile.max_warps, (target.shared_bytes - tile.gathering_bytes()) // tile.warp_bytes(layout)) // slots
    wanted = target.sm_count * (32 if tile.role == "up" and tile.cluster == 1 else 20) // tile.tiles
    splits = 1
    while 2 * splits * slots <= 8 and 16 * splits <= layout.k_tiles:
        splits *= 2
    while blocks * splits * slots < wanted:
        splits *= 2
    splits = max(1, min(splits, most, layout.k_tiles // 4))
    return ceil_div(layout.k_tiles, 2 * splits) * 2  # whole groups of 128


def pick_dense(tokens: int, layout: Layout, target: Target) -> int | None:
    """The largest of FEW_DENSE that gives most SMs a block, by index, or None for the grouped product."""
    if tokens <= FEW_DENSE[0].max_tokens:
        return 0
    narrow, wide = (ceil_div(tokens, tile.max_tokens) * tile.row_blocks(layout) for tile in FEW_DENSE[2:])
    if narrow > 4 * target.sm_count:
        return None
    if tokens > FEW_DENSE[2].max_tokens and 4 * wide >= 3 * target.sm_count:
        return 3
    return 2 if 4 * narrow >= 3 * target.sm_count else 1


def pick_dense_tile(tokens: int, layout: Layout, target: Target) -> int:
    """The widest tile that still gives most SMs some work."""
    tiles = grouped_tiles(target)
    items = [ceil_div(tokens, tile.max_tokens) * ceil_div(layout.rows, 128 * tile.slabs) for tile in tiles]
    return max((index for index, count in enumerate(items) if 2 * count >= target.sm_count), default=0)
