"""Plain weights to the kernels' tiles and back, without loss."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import pad

from .formats import group_count
from .layout import SLAB_ROWS, Layout
from .plain import Plain
from .tile_bytes import Lines, all_lines, lines_of, tile_codes, tile_side, untile_codes, untile_multipliers, untile_side


def chunks(count: int, elements_each: int, device: torch.device) -> Iterator[slice]:
    """Cuts `count` things into runs whose temporaries stay small: within the caches on a CPU."""
    step = max(1, (1 << 21 if device.type == "cpu" else 1 << 24) // elements_each)
    return (slice(start, min(start + step, count)) for start in range(0, count, step))


def tile(
    source: Callable[[slice], Plain], layout: Layout, experts: int, parts: Iterator[slice], device: torch.device
) -> Tensor:
    """uint8 [experts, bytes], asking `source` for one part of the experts at a time."""
    data = torch.zeros(experts, layout.expert_bytes, dtype=torch.uint8, device=device)
    if data.is_meta:
        return data
    faults = torch.zeros((), dtype=torch.bool, device=device)
    for part in parts:
        faults |= _tile_experts(source(part), layout, data[part])
    if faults:
        raise ValueError(
            "scales: must be finite, and within the range of their type when divided by their row's largest; "
            "got one that is not (a NaN or infinite weight gives such a scale)"
        )
    return data


def untile(data: Tensor, layout: Layout) -> Plain:
    plain = _untile_lines(data, layout, all_lines, _row_scales(data, layout), partial(_from_stored, layout=layout))
    if not layout.orders:
        return plain
    return replace(plain, codes=_gather_columns(plain.codes, _places(data, layout)), g_idx=untile_g_idx(data, layout))


def untile_rows(data: Tensor, layout: Layout, rows: Tensor, count: int) -> Plain:
    """Reads only these rows [n] of one ungated matrix without activation order. Each must be below `count`."""
    row_scales = _row_scales(data, layout)[:, :count].index_select(1, rows)

    def own_halves(values: Tensor, width: int) -> Tensor:
        first, second = values[..., :width].unflatten(1, (-1, 2)).unbind(2)
        return torch.where(rows[:, None] % 2 == 1, second, first)

    return _untile_lines(data, layout, lines_of(rows), row_scales.repeat_interleave(2, 1), own_halves)


def _untile_lines(data: Tensor, layout: Layout, lines: Lines, row_scales: Tensor, own: Callable[..., Tensor]) -> Plain:
    """row_scales: of both halves of these lines. own: takes the caller's rows from those, and `width` columns."""
    format, scale_type = layout.format, layout.scale_type
    groups, scale_groups = (group_count(layout.columns, size) for size in (layout.group_size, layout.scale_group))

    def side(section: str, dtype: torch.dtype) -> Tensor:
        return untile_side(data[:, layout.sections[section]].view(dtype), layout, lines)

    zeros = global_scale = None
    if layout.scale_bytes:
        scales, global_scale = scale_type.join(side("scales", scale_type.dtype), row_scales)
    else:
        scales = row_scales.to(scale_type.dtype)
    scales = own(scales, width=scale_groups)
    if global_scale is not None:
        global_scale = _caller_rows(global_scale, layout)[..., 0]
    if format.has_minima:
        zeros = own(scale_type.join(side("zeros", scale_type.dtype), row_scales)[0], width=scale_groups)
    elif layout.has_zeros:
        zeros = own(side("zeros", torch.uint8), width=groups)
    tiles = data[:, layout.sections["codes"]]
    if format.has_superblocks:
        global_scale = torch.stack([scales] if zeros is None else [scales, zeros], -1)
        scales, *minima = (own(each, width=groups) for each in untile_multipliers(tiles, layout, lines))
        zeros = minima[0] if minima else None
    codes = own(untile_codes(tiles, layout, lines), width=layout.columns)
    return Plain(format, layout.group_size, codes, scales, zeros, None, global_scale)


def _row_scales(data: Tensor, layout: Layout) -> Tensor:
    return data[:, layout.sections["row_scales"]].view(torch.float32)[..., None]


def untile_row_scales(data: Tensor, layout: Layout) -> Tensor:
    """[E, N, 1]."""
    return _caller_rows(_row_scales(data, layout), layout)


def untile_g_idx(data: Tensor, layout: Layout) -> Tensor | None:
    return (_places(data, layout) // layout.group_size).int() if layout.orders else None


def _places(data: Tensor, layout: Layout) -> Tensor:
    return data[:, layout.sections["places"]].view(torch.uint16).long().unflatten(1, (layout.orders, -1))


def _tile_experts(plain: Plain, layout: Layout, data: Tensor) -> Tensor:
    """Fills `data`, and returns whether a scale could not be stored."""

    def write(section: str, values: Tensor) -> None:
        data[:, layout.sections[section]] = values.flatten(1).contiguous().view(torch.uint8)

    codes = plain.codes
    if plain.g_idx is not None:
        order = plain.g_idx.argsort(stable=True)
        write("order", order.short())
        write("places", order.argsort().short())
        codes = _gather_columns(codes, order)
    codes = _to_stored(codes, layout, layout.padded_columns).unflatten(1, (-1, SLAB_ROWS))
    multipliers = [
        _to_stored(each, layout, layout.padded_columns // layout.group_size).unflatten(1, (-1, SLAB_ROWS))
        for each in (plain.scales, plain.zeros)
        if each is not None and layout.format.has_superblocks
    ]
    slabs = data[:, layout.sections["codes"]].unflatten(1, (codes.shape[1], -1))
    for part in chunks(codes.shape[1], len(data) * SLAB_ROWS * layout.padded_columns, data.device):
        slabs[:, part] = tile_codes(codes[:, part], [each[:, part] for each in multipliers], layout)
    if layout.has_zeros and plain.zeros is not None:
        write("zeros", tile_side(_to_stored(plain.zeros, layout, layout.padded_groups), layout))

    paddable = (each.view(torch.uint8) if each.itemsize == 1 else each for each in plain.float_sides())
    sides = [_to_stored(each, layout, layout.padded_groups) for each in paddable]
    if not layout.scale_bytes:
        write("row_scales", sides[0].float())
        return ~sides[0].isfinite().all()
    global_scale = None
    if layout.format.has_global_scale and plain.global_scale is not None:
        global_scale = _stored_rows(plain.global_scale[..., None], layout)
    relative, row_scales, sound = layout.scale_type.split(torch.cat(sides, -1), global_scale)
    for section, values in zip(("scales", "zeros"), relative.chunk(len(sides), -1), strict=False):
        write(section, tile_side(values, layout))
    write("row_scales", row_scales)
    return ~sound


def _gather_columns(codes: Tensor, index: Tensor) -> Tensor:
    halves = codes.unflatten(1, (index.shape[1], -1))
    return halves.gather(-1, index[:, :, None].expand(halves.shape)).flatten(1, 2)


def _stored_rows(values: Tensor, layout: Layout) -> Tensor:
    if layout.gated:
        values = values.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2)
    missing = layout.padded_rows - values.shape[1]
    return pad(values, (0, 0, 0, missing)) if missing else values


def _caller_rows(values: Tensor, layout: Layout) -> Tensor:
    values = values[:, : layout.rows]
    return values.unflatten(1, (-1, 2)).transpose(1, 2).flatten(1, 2) if layout.gated else values


def _to_stored(values: Tensor, layout: Layout, padded_width: int) -> Tensor:
    width = values.shape[-1]
    if layout.orders == 2:
        first, second = values.chunk(2, 1)
        values = torch.cat((pad(first, (0, width)), pad(second, (width, 0))), 1)
    if values.shape[-1] != padded_width:
        values = pad(values, (0, padded_width - values.shape[-1]))
    return _stored_rows(values, layout)


def _from_stored(values: Tensor, layout: Layout, width: int) -> Tensor:
    values = _caller_rows(values, layout)
    if layout.orders == 2:
        first, second = values.chunk(2, 1)
        return torch.cat((first[..., :width], second[..., width : 2 * width]), 1)
    return values[..., :width]
