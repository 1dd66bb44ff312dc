"""Plain weights to the kernels' tiles and back, without loss. The picture is in csrc/formats/layout.cuh."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.nn.functional import pad

from .formats import group_count
from .layout import SLAB_ROWS, TILE_K, Layout
from .plain import Plain

# Rows split as (slab, warp, quad, tile of the warp, half); columns as (k tile, step, register pair,
# lane of the quad, neighbour). These put the axes in the order of the bytes.
_ROW_AXES = (4, 8, 2, 2)
_NIBBLE_ORDER = (0, 1, 5, 2, 4, 3, 8, 6, 9, 7)  # the half is the nibble
_BYTE_ORDER = (0, 1, 6, 2, 4, 7, 3, 10, 8, 5, 11, 9)  # the step is split in two: plane, and word pair
_SIDE_ORDER = (0, 1, 6, 2, 4, 3, 7, 5)  # columns are (span, group of the span)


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
    codes = _from_stored(_untile_codes(data[:, layout.sections["codes"]], layout), layout, layout.columns)
    row_scales = data[:, layout.sections["row_scales"]].view(torch.float32)[..., None]
    scale_type, groups = layout.scale_type, group_count(layout.columns, layout.group_size)
    if layout.scale_bytes:
        relative = _untile_side(data[:, layout.sections["scales"]].view(scale_type.dtype), layout)
        scales, global_scale = scale_type.join(relative, row_scales)
    else:
        scales, global_scale = row_scales.to(scale_type.dtype), None
    zeros = _untile_side(data[:, layout.sections["zeros"]], layout) if layout.has_zeros else None
    return Plain(
        layout.format,
        layout.group_size,
        codes=_gather_columns(codes, _places(data, layout)) if layout.orders else codes,
        scales=_from_stored(scales, layout, groups),
        zeros=None if zeros is None else _from_stored(zeros, layout, groups),
        g_idx=untile_g_idx(data, layout),
        global_scale=None if global_scale is None else _caller_rows(global_scale, layout)[..., 0],
    )


def untile_rows(data: Tensor, layout: Layout, rows: Tensor, count: int) -> Plain:
    """Reads only these rows [n] of one ungated matrix of integers in their own order. Each must be below `count`."""
    row_scales = data[0, layout.sections["row_scales"]].view(torch.float32)[:count].index_select(0, rows)[None, :, None]
    place = (rows // SLAB_ROWS, rows // 32 % 4, rows // 4 % 8, rows // 2 % 2, rows % 2)
    lead = (1, layout.padded_rows // SLAB_ROWS, *_ROW_AXES)
    tiles = layout.padded_columns // TILE_K
    codes = data[:, layout.sections["codes"]]
    if layout.format.bits == 8:
        codes = _unpermute(codes, (*lead, tiles, 2, 2, 2, 4, 2), _BYTE_ORDER)[0][place].flatten(1)
    else:
        pairs = _unpermute(codes, (*lead[:-1], tiles, 4, 2, 4, 2), _NIBBLE_ORDER)[0][place[:-1]].flatten(1)
        codes = torch.where(place[-1][:, None] == 1, pairs >> 4, pairs & 15)

    def side(section: str, dtype: torch.dtype) -> Tensor:
        values = _unpermute(data[:, layout.sections[section]].view(dtype), _side_shape(1, layout), _SIDE_ORDER)
        return values[0][place].flatten(1)[None, :, : group_count(layout.columns, layout.group_size)]

    scale_type = layout.scale_type
    scales = scale_type.join(side("scales", scale_type.dtype), row_scales)[0] if layout.scale_bytes else row_scales
    zeros = side("zeros", torch.uint8) if layout.has_zeros else None
    return Plain(layout.format, layout.group_size, codes[None, :, : layout.columns], scales, zeros)


def untile_row_scales(data: Tensor, layout: Layout) -> Tensor:
    """[E, N, 1]."""
    return _caller_rows(data[:, layout.sections["row_scales"]].view(torch.float32)[..., None], layout)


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
    slabs = data[:, layout.sections["codes"]].unflatten(1, (codes.shape[1], -1))
    for part in chunks(codes.shape[1], len(data) * SLAB_ROWS * layout.padded_columns, data.device):
        slabs[:, part] = _tile_codes(codes[:, part], layout)
    if plain.zeros is not None:
        write("zeros", _tile_side(_to_stored(plain.zeros, layout, layout.padded_groups), layout))

    as_paddable = plain.scales.view(torch.uint8) if plain.scales.itemsize == 1 else plain.scales
    scales = _to_stored(as_paddable, layout, layout.padded_groups)
    if not layout.scale_bytes:
        write("row_scales", scales.float())
        return ~scales.isfinite().all()
    global_scale = None if plain.global_scale is None else _stored_rows(plain.global_scale[..., None], layout)
    relative, row_scales, sound = layout.scale_type.split(scales, global_scale)
    write("scales", _tile_side(relative, layout))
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


def _tile_codes(slabs: Tensor, layout: Layout) -> Tensor:
    lead = (*slabs.shape[:2], *_ROW_AXES, layout.padded_columns // TILE_K)
    if layout.format.bits == 8:
        return _permuted(slabs.reshape(*lead, 2, 2, 2, 4, 2), _BYTE_ORDER, inner=5)
    low, high = slabs.reshape(*lead, 4, 2, 4, 2).unbind(5)
    pairs = _permuted(low | high << 4, _NIBBLE_ORDER, inner=4)
    return layout.format.code.shuffle(pairs, inverse=False)


def _untile_codes(codes: Tensor, layout: Layout) -> Tensor:
    lead = (len(codes), layout.padded_rows // SLAB_ROWS, *_ROW_AXES)
    shape = (len(codes), layout.padded_rows, layout.padded_columns)
    if layout.format.bits == 8:
        return _unpermute(codes, (*lead, layout.padded_columns // TILE_K, 2, 2, 2, 4, 2), _BYTE_ORDER).reshape(shape)
    codes = layout.format.code.shuffle(codes, inverse=True)
    pairs = _unpermute(codes, (*lead[:-1], layout.padded_columns // TILE_K, 4, 2, 4, 2), _NIBBLE_ORDER)
    pairs = pairs.reshape(len(codes), layout.padded_rows // 2, layout.padded_columns)
    return torch.stack((pairs & 15, pairs >> 4), 2).view(shape)


def _side_shape(experts: int, layout: Layout) -> tuple[int, ...]:
    spans = layout.padded_columns // layout.span
    return (experts, layout.padded_rows // SLAB_ROWS, *_ROW_AXES, spans, layout.tile_groups)


def _tile_side(values: Tensor, layout: Layout) -> Tensor:
    shape = _side_shape(len(values), layout)
    values = values.expand(-1, -1, shape[-2] * shape[-1])  # per-channel zeros repeat in every span
    return values.reshape(shape).permute(_SIDE_ORDER)


def _untile_side(values: Tensor, layout: Layout) -> Tensor:
    return _unpermute(values, _side_shape(len(values), layout), _SIDE_ORDER).flatten(6).flatten(1, 5)
