"""What a packed weight holds, and where. The picture is at the top of csrc/formats/layout.cuh."""

import functools
import re
from dataclasses import dataclass, replace
from functools import cached_property

from .formats import FORMATS, PER_CHANNEL, SUPERBLOCK, Format, ceil_div
from .scales import ScaleType

TILING = 1  # the version of the bytes' order. Exported programs hold packed bytes beside a layout's text
TILE_ROWS = 16
TILE_K = 64
SLAB_ROWS = 128
MAX_REORDERED_COLUMNS = 49152  # reorder_columns holds a row in shared memory, and a column's number has 16 bits


@dataclass(frozen=True)
class Layout:
    """Describes one expert's bytes. Ops take it as text, beside a uint8 [experts, bytes] tensor."""

    format: Format
    rows: int
    columns: int
    group_size: int
    scale_type: ScaleType
    has_zeros: bool  # integer zero points
    gated: bool  # the two halves of the rows are interleaved
    orders: int  # activation order: 1 if the columns are reordered, 2 if each half of the rows has its own order

    def __post_init__(self) -> None:
        if self.columns <= 0 or self.columns % 16:
            raise ValueError(f"weight: columns must be a positive multiple of 16, got {self.columns}")
        if self.rows <= 0 or self.rows % 8:
            raise ValueError(f"weight: rows must be a positive multiple of 8, got {self.rows}")
        if self.orders and self.columns > MAX_REORDERED_COLUMNS:
            raise ValueError(
                f"g_idx: activation order takes at most {MAX_REORDERED_COLUMNS} columns, got {self.columns}"
            )
        self.format.group_size_for(self.group_size, self.columns)
        if self.orders and not (self.format.is_integer or self.format.code.is_float):
            raise ValueError(f"g_idx: {self.format.name} must have its groups in order, got activation order")
        if self.orders == 2 and self.columns % self.group_size:
            raise ValueError(f"g_idx: an order for each half needs whole groups, got {self.columns} columns")

    def __str__(self) -> str:
        flags = f"z{self.has_zeros:d} a{self.gated:d} o{self.orders} t{TILING}"
        return f"{self.format.name} {self.rows}x{self.columns} g{self.group_size} {self.scale_type.name} {flags}"

    def with_rows(self, rows: int) -> "Layout":
        return replace(self, rows=rows)

    @cached_property
    def stored_columns(self) -> int:
        """With two orders the input is laid out twice, and each half of the rows is zero over the other's copy."""
        return self.columns * max(1, self.orders)

    @cached_property
    def scale_group(self) -> int:
        """The columns under one value of the section "scales". The groups of a superblock have theirs in the tiles."""
        return SUPERBLOCK if self.format.has_superblocks else self.group_size

    @cached_property
    def span(self) -> int:
        return max(self.scale_group, TILE_K)

    @cached_property
    def padded_columns(self) -> int:
        return ceil_div(self.stored_columns, 2 * TILE_K) * 2 * TILE_K

    @cached_property
    def padded_rows(self) -> int:
        return ceil_div(self.rows, SLAB_ROWS) * SLAB_ROWS

    @cached_property
    def k_tiles(self) -> int:
        """Those that the kernels must multiply; padding may add one."""
        return ceil_div(self.stored_columns, self.span) * self.span // TILE_K

    @cached_property
    def padded_groups(self) -> int:
        return 1 if self.group_size == PER_CHANNEL else self.padded_columns // self.scale_group

    @cached_property
    def scale_bytes(self) -> int:
        """Of one group scale. A per-channel weight has only its row scales."""
        return 0 if self.group_size == PER_CHANNEL else self.scale_type.dtype.itemsize

    @cached_property
    def zero_bytes(self) -> int:
        """Of one zero point or minimum."""
        return self.scale_bytes if self.format.has_minima else int(self.has_zeros)

    @cached_property
    def tile_groups(self) -> int:
        return 1 if self.group_size == PER_CHANNEL else self.span // self.scale_group

    @cached_property
    def multiplied_groups(self) -> int:
        """With superblocks, the groups in a k tile."""
        return TILE_K // self.group_size if self.format.has_superblocks else 0

    @cached_property
    def tile_code_bytes(self) -> int:
        """With the multipliers, which follow the codes."""
        multiplier_bits = self.multiplied_groups * self.format.multiplier_bits * (1 + self.format.has_minima)
        return TILE_ROWS * (TILE_K * self.format.bits + multiplier_bits) // 8

    @cached_property
    def tile_side_bytes(self) -> int:
        return TILE_ROWS * self.tile_groups * (self.scale_bytes + self.zero_bytes)

    @cached_property
    def tile_bytes(self) -> int:
        """Codes, scales and zeros that one tile needs."""
        return self.tile_code_bytes + self.tile_side_bytes

    @cached_property
    def sections(self) -> dict[str, slice]:
        side = self.padded_rows * self.padded_columns // self.span * self.tile_groups
        sizes = {
            "codes": self.padded_rows // TILE_ROWS * self.padded_columns // TILE_K * self.tile_code_bytes,
            "scales": side * self.scale_bytes,
            "zeros": side * self.zero_bytes,
            "row_scales": 4 * self.padded_rows,
            "order": 2 * self.columns * self.orders,  # the caller's column at each place
            "places": 2 * self.columns * self.orders,  # and the inverse
        }
        sections, start = {}, 0
        for name, size in sizes.items():
            sections[name] = slice(start, start + size)
            start += size
        return sections

    @cached_property
    def expert_bytes(self) -> int:
        return ceil_div(int(self.sections["places"].stop), 128) * 128


_TEXT = re.compile(r"(\w+) (\d+)x(\d+) g(-?\d+) (\w+) z([01]) a([01]) o([012])(?: t(\d+))?")


@functools.cache
def parse_layout(text: str) -> Layout:
    match = _TEXT.fullmatch(text)
    scale_types = {kind.name: kind for kind in FORMATS[match[1]].scale_types} if match and match[1] in FORMATS else {}
    if not match or match[5] not in scale_types:
        raise ValueError(f"layout: must be the `layout` of a QuantizedWeight, got {text!r}")
    name, rows, columns, group_size, scale_type, zeros, gated, orders, tiling = match.groups(default="1")
    if int(tiling) != TILING:
        raise ValueError(f"layout: this release reads weights in tiling {TILING}, got {text!r} from another")
    return Layout(
        format=FORMATS[name],
        rows=int(rows),
        columns=int(columns),
        group_size=int(group_size),
        scale_type=scale_types[scale_type],
        has_zeros=zeros == "1",
        gated=gated == "1",
        orders=int(orders),
    )
