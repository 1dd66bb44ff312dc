"""The order of the bytes in a weight's tiles. The picture is in csrc/formats/layout.cuh.

Rows are as they are stored here, and rows and columns are padded.
"""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .codes import planes_of
from .layout import SLAB_ROWS, TILE_K, TILE_ROWS, Layout

# From a view [E, slab, warp, quad, tile of the warp, ...] to the lines that are wanted, [E, lines, ...].
# A line is the two rows, or halves, that a quad of lanes holds.
Lines = Callable[[Tensor], Tensor]

# Rows split as (slab, warp, quad, tile of the warp, half); columns as (k tile, step, register pair,
# lane of the quad, neighbour). These put the axes in the order of the bytes.
_ROW_AXES = (4, 8, 2, 2)
_NIBBLE_ORDER = (0, 1, 5, 2, 4, 3, 8, 6, 9, 7)  # the half is the nibble
_BYTE_ORDER = (0, 1, 6, 2, 4, 7, 3, 10, 8, 5, 11, 9)  # the step is split in two: plane, and word pair
_SIDE_ORDER = (0, 1, 6, 2, 4, 3, 7, 5)  # columns are (span, group of the span)
_SLAB_TILES = SLAB_ROWS // TILE_ROWS


def all_lines(view: Tensor) -> Tensor:
    return view.flatten(1, 4)


def lines_of(rows: Tensor) -> Lines:
    """One for each of these rows, of which it is half `row % 2`."""
    return lambda view: view[:, rows // SLAB_ROWS, rows // 32 % 4, rows // 4 % 8, rows // 2 % 2]


def _unpermute(values: Tensor, shape: tuple[int, ...], order: tuple[int, ...]) -> Tensor:
    """The tensor of `shape` whose `permute(order)` has the elements of `values`."""
    return values.reshape([shape[axis] for axis in order]).permute([order.index(axis) for axis in range(len(order))])


def _permuted(values: Tensor, order: tuple[int, ...], inner: int) -> Tensor:
    """[E, slabs, bytes]. A CPU moves runs of the last `inner` axes and gathers within them, five times as fast."""
    if not values.is_cpu:
        return values.permute(order).flatten(2)
    axes = sorted(order[-inner:])
    runs = values.permute(*order[:-inner], *axes)
    index = torch.arange(runs.shape[-inner:].numel(), device="cpu").view(runs.shape[-inner:])
    runs, index = runs.flatten(-inner), index.permute([axes.index(axis) for axis in order[-inner:]]).flatten()
    return runs.contiguous().gather(-1, index.expand(runs.shape)).flatten(2)


def _lead(data: Tensor, layout: Layout) -> tuple[int, ...]:
    return (len(data), layout.padded_rows // SLAB_ROWS, *_ROW_AXES)


def _in_tiles(section: Tensor, layout: Layout, start: int, count: int) -> Tensor:
    """These bytes of each tile."""
    return section.unflatten(1, (-1, layout.tile_code_bytes))[..., start : start + count]


def _tile_plane(slabs: Tensor, width: int) -> Tensor:
    """A narrow plane's fields lie in the nibbles of a 4-bit one, and each nibble holds several steps."""
    low, high = slabs.reshape(*slabs.shape[:2], *_ROW_AXES, -1, width, 4 // width, 2, 4, 2).unbind(5)
    first, *others = (low | high << 4).unbind(-4)
    words = functools.reduce(torch.bitwise_or, (step << width * (i + 1) for i, step in enumerate(others)), first)
    return _permuted(words, _NIBBLE_ORDER, inner=4)


def tile_codes(slabs: Tensor, multipliers: Sequence[Tensor], layout: Layout) -> Tensor:
    """From codes [E, slabs, 128, K], and the multipliers of their scales and minima, to [E, slabs, bytes]."""
    format, k_tiles = layout.format, layout.padded_columns // TILE_K
    lead = (*slabs.shape[:2], *_ROW_AXES, k_tiles)
    if format.bits == 8:
        parts = [_permuted(slabs.reshape(*lead, 2, 2, 2, 4, 2), _BYTE_ORDER, inner=5)]
    elif format.bits == 4:
        parts = [format.code.shuffle(_tile_plane(slabs, 4), inverse=False)]
    else:
        parts = [_tile_plane(slabs >> low & 2**width - 1, width) for width, low in planes_of(format.bits)]
    if format.multiplier_bits == 4:
        multipliers = [multipliers[0] | multipliers[1] << 4]
    parts += [each.view(torch.uint8).reshape(*lead, -1).permute(_SIDE_ORDER) for each in multipliers]
    if len(parts) == 1:
        return parts[0]
    return torch.cat([part.reshape(*slabs.shape[:2], k_tiles * _SLAB_TILES, -1) for part in parts], 3).flatten(2)


def untile_codes(section: Tensor, layout: Layout, lines: Lines) -> Tensor:
    """[E, 2 * lines, K]."""
    bits, lead, k_tiles = layout.format.bits, _lead(section, layout), layout.padded_columns // TILE_K
    if bits == 8:
        return lines(_unpermute(section, (*lead, k_tiles, 2, 2, 2, 4, 2), _BYTE_ORDER)).flatten(3).flatten(1, 2)
    planes = []
    for width, low in planes_of(bits):
        words = _in_tiles(layout.format.code.shuffle(section, inverse=True), layout, 128 * low, 128 * width)
        pairs = lines(_unpermute(words, (*lead[:-1], k_tiles, width, 2, 4, 2), _NIBBLE_ORDER))
        if width < 4:
            pairs = torch.stack([pairs >> shift for shift in range(0, 4, width)], -4) & 0x11 * (2**width - 1)
        pairs = pairs.flatten(2)
        fields = torch.stack((pairs & 15, pairs >> 4), 2).flatten(1, 2)
        planes.append(fields << low if low else fields)
    return functools.reduce(torch.bitwise_or, planes)


def untile_multipliers(section: Tensor, layout: Layout, lines: Lines) -> list[Tensor]:
    """Of the scales and of any minima, int8 [E, 2 * lines, groups]."""
    groups = layout.multiplied_groups
    shape = (*_lead(section, layout), layout.padded_columns // TILE_K, groups)
    starts = range(128 * layout.format.bits, layout.tile_code_bytes, TILE_ROWS * groups)
    parts = [_by_row(_in_tiles(section, layout, start, starts.step), shape, lines) for start in starts]
    if layout.format.multiplier_bits == 4:
        parts = [parts[0] & 15, parts[0] >> 4]
    return [part.to(torch.int8) for part in parts]


def _side_shape(values: Tensor, layout: Layout) -> tuple[int, ...]:
    return (*_lead(values, layout), layout.padded_columns // layout.span, layout.tile_groups)


def _by_row(values: Tensor, shape: tuple[int, ...], lines: Lines) -> Tensor:
    return lines(_unpermute(values, shape, _SIDE_ORDER)).flatten(3).flatten(1, 2)


def tile_side(values: Tensor, layout: Layout) -> Tensor:
    """Scales, zero points or minima [E, N, groups]."""
    shape = _side_shape(values, layout)
    values = values.expand(-1, -1, shape[-2] * shape[-1])  # per-channel zeros repeat in every span
    return values.reshape(shape).permute(_SIDE_ORDER)


def untile_side(section: Tensor, layout: Layout, lines: Lines) -> Tensor:
    """[E, 2 * lines, groups]."""
    return _by_row(section, _side_shape(section, layout), lines)
