"""Each architecture's tiles. `benchmarks/sweep.py` times other candidates against them.

Only Hopper's were measured, on an H100 SXM. The others are its mma.sync tiles that fit those GPUs.
"""

from dataclasses import dataclass, replace

from ..._runtime.target import Target
from .tiles import FewTile, GroupedTile, SmallTile


@dataclass(frozen=True)
class Table:
    """Tiles are listed from the fewest tokens to the most."""

    grouped: tuple[GroupedTile, ...]
    grouped_fp8: tuple[GroupedTile, ...]
    grouped_folded: tuple[GroupedTile, ...]
    split: GroupedTile | None  # for a dense product whose K is split over blocks
    few_up: tuple[FewTile, FewTile]  # for one token, and for several
    few_down: FewTile
    few_dense: tuple[FewTile, FewTile, FewTile, FewTile]
    small: tuple[SmallTile, ...]  # by the time that a block takes
    # The warps that a few-token grid should give each SM, at one tile a warp.
    up_warps: int
    other_warps: int
    grouped_fp8_short: tuple[GroupedTile, ...] = ()  # for groups of under 128 columns, if they need other tiles
    l2_bytes: int = 0  # with 0, the routes' sum does not run beside the down product


_SMALL = (
    SmallTile(max_tokens=8, team_warps=1, teams=8),
    SmallTile(max_tokens=16, team_warps=1, teams=16),
    SmallTile(max_tokens=32, team_warps=1, teams=8, stages=3),
    SmallTile(max_tokens=16, team_warps=2, teams=4),
)
_AMPERE = Table(
    grouped=(GroupedTile(teams=3, slabs=1, max_tokens=16), GroupedTile(teams=1, slabs=2, max_tokens=48)),
    grouped_fp8=(
        GroupedTile(teams=1, slabs=2, max_tokens=16, depth=2),
        GroupedTile(teams=1, slabs=2, max_tokens=32, depth=2),
    ),
    grouped_folded=(GroupedTile(teams=1, slabs=2, max_tokens=48, depth=2),),
    split=None,
    few_up=(FewTile("up", max_tokens=1, max_warps=16), FewTile("up", max_tokens=4, max_warps=16)),
    few_down=FewTile("down", max_tokens=1, max_warps=32),
    few_dense=(
        FewTile("dense", max_tokens=4, max_warps=16),
        FewTile("dense", max_tokens=16, tiles=2, registers=128),
        FewTile("dense", max_tokens=16, tiles=4, registers=168),
        FewTile("dense", max_tokens=32, tiles=4, stages=2, registers=224),
    ),
    small=(*_SMALL, SmallTile(max_tokens=32, team_warps=2, teams=6)),
    up_warps=32,
    other_warps=20,
)

TABLES = {
    "ampere": _AMPERE,  # and Ada, consumer Blackwell, and all PTX
    "hopper": replace(
        _AMPERE,
        grouped=(
            GroupedTile(teams=3, slabs=1, max_tokens=16, depth=2, max_stages=3, most_shared_bytes=192 << 10),
            GroupedTile(teams=2, slabs=2, max_tokens=48, token_step=8, wgmma_steps=1, max_stages=4),
            GroupedTile(teams=1, slabs=2, max_tokens=96, depth=2, wgmma_steps=2, fetches_ahead=True),
            GroupedTile(teams=1, slabs=2, max_tokens=160, wgmma_steps=1),
        ),
        grouped_fp8=(
            GroupedTile(teams=2, slabs=2, max_tokens=32, depth=2, wgmma_steps=1, max_stages=3),
            GroupedTile(
                teams=1,
                slabs=2,
                max_tokens=96,
                depth=2,
                wgmma_steps=1,
                producer_registers=40,
                max_stages=4,
                fetches_ahead=True,
            ),
            GroupedTile(teams=1, slabs=2, max_tokens=144, depth=2, wgmma_steps=1, producer_registers=40, max_stages=4),
        ),
        grouped_fp8_short=(
            GroupedTile(teams=2, slabs=2, max_tokens=16, depth=2, wgmma_steps=1, max_stages=3),
            GroupedTile(teams=1, slabs=2, max_tokens=96, depth=2, wgmma_steps=1, producer_registers=64, max_stages=4),
        ),
        grouped_folded=(
            GroupedTile(teams=1, slabs=2, max_tokens=160, depth=2, wgmma_steps=1, fetches_ahead=True),
            GroupedTile(
                teams=1, slabs=2, max_tokens=176, depth=2, wgmma_steps=1, producer_registers=40, fetches_ahead=True
            ),
        ),
        split=GroupedTile(teams=1, slabs=2, max_tokens=128, depth=2, wgmma_steps=1, fetches_ahead=True),
        few_down=FewTile("down", max_tokens=1, max_warps=32, registers=48),
        small=(
            *_SMALL,
            SmallTile(max_tokens=32, team_warps=4, teams=4, warp_tiles=1, wgmma=True),
            SmallTile(max_tokens=64, team_warps=4, teams=4, warp_tiles=1, wgmma=True),
            SmallTile(max_tokens=48, team_warps=4, teams=4, wgmma=True),
            SmallTile(max_tokens=96, team_warps=4, teams=3, wgmma=True),
        ),
        l2_bytes=50 << 20,
    ),
    # mma.sync emulates FP8 there, and a wider tile would spill.
    "blackwell": replace(_AMPERE, grouped_fp8=_AMPERE.grouped_fp8[:1], grouped_folded=_AMPERE.grouped_fp8[:1]),
}


def table_name(target: Target) -> str:
    return "hopper" if target.has_wgmma else "blackwell" if target.capability // 10 in (10, 11) else "ampere"


def table_for(target: Target) -> Table:
    return TABLES[table_name(target)]
