"""Plain weights to the kernels' tiles and back, without loss. The picture is in csrc/weights.cuh."""

import functools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.nn.functional import pad

from .formats import PER_CHANNEL, SCALE_DTYPES, group_count, scale_values
from .layout import SLAB_ROWS, TILE_K, Layout
from .plain import Plain

# Rows split as (slab, warp, quad, tile of the warp, half); columns as (k tile, step, register pair,
# lane of the quad, neighbour). These put the axes in the order of the bytes.
_ROW_AXES = (4, 8, 2, 2)
_NIBBLE_ORDER = (0, 1, 5, 2, 4, 3, 8, 6, 9, 7)  # the half is the nibble
_BYTE_ORDER = (0, 1, 6, 2, 4, 7, 3, 10, 8, 5, 11, 9)  # the step is split in two: plane, and word pair
_SIDE_ORDER = (0, 1, 6, 2, 4, 3, 7, 5)  # columns are (span, group of the span)

_FLOAT_TOP = 14  # a row's largest float scale is stored in [2^14, 2^15)
_E8M0_TOP = 253
_E4M3_UNIT = 256.0


def chunks(count: int, elements_each: int, device: torch.device) -> Iterator[slice]:
    """Cuts `count` things into runs whose temporaries stay small: within the caches on a CPU."""
    step = max(1, (1 << 21 if device.type == "cpu" else 1 << 24) // elements_each)
    return (slice(start, min(start + step, count)) for start in range(0, count, step))


def tile(source: Callable[[slice], Plain], layout: Layout, experts: int, device: torch.device) -> Tensor:
    """uint8 [experts, bytes], asking `source` for a few experts at a time."""
    data = torch.zeros(experts, layout.expert_bytes, dtype=torch.uint8, device=device)
    if data.is_meta:
        return data
    faults = torch.zeros((), dtype=torch.bool, device=device)
    for part in chunks(experts, layout.rows * layout.columns, device):
        faults |= _tile_experts(source(part), layout, data[part])
    if faults:
        raise ValueError(
            "scales: must be finite, and within the range of their type when divided by their row's largest; "
            "got one that is not (a NaN or infinite weight gives such a scale)"
        )
    return data


def untile(data: Tensor, layout: Layout) -> Plain:
    codes = _untile_codes(data[:, layout.sections["codes"]], layout)
    row_scales = data[:, layout.sections["row_scales"]].view(torch.float32)[..., None]
    dtype = SCALE_DTYPES[layout.scale_type]
    stored = _untile_side(data[:, layout.sections["scales"]].view(dtype), layout) if layout.scale_bytes else None
    groups = group_count(layout.columns, layout.group_size)
    scales = _from_stored(_absolute_scales(stored, row_scales, layout), layout, groups)
    zeros = g_idx = global_scale = None
    if layout.has_zeros:
        zeros = _from_stored(_untile_side(data[:, layout.sections["zeros"]], layout), layout, groups)
    if layout.scale_type == "e4m3":
        global_scale = _caller_rows(row_scales / _E4M3_UNIT, layout)[..., 0]
    codes = _from_stored(codes, layout, layout.columns)
    if layout.orders:
        places = data[:, layout.sections["places"]].view(torch.uint16).long().unflatten(1, (layout.orders, -1))
        g_idx = (places // layout.group_size).int()
        codes = _gather_columns(codes, places)
    return Plain(layout.format, layout.group_size, codes, scales, zeros, g_idx, global_scale)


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

    scales = plain.scales.view(torch.uint8) if layout.scale_type == "e4m3" else plain.scales
    scales = _to_stored(scales, layout, layout.padded_groups)
    if layout.group_size == PER_CHANNEL:
        write("row_scales", scales.float())
        return ~scales.isfinite().all()
    if layout.scale_type == "e4m3":
        assert plain.global_scale is not None
        stored, row_scales = scales, _stored_rows(plain.global_scale[..., None], layout) * _E4M3_UNIT
        sound = ((scales & 0x7F) != 0x7F).all() & row_scales.isfinite().all()
    elif layout.scale_type == "e8m0":
        largest = scales.amax(-1, keepdim=True)
        stored, row_scales = scales + (_E8M0_TOP - largest), scale_values(largest)
        sound = (largest <= _E8M0_TOP).all()
    else:
        # Clearing the mantissa of the row's largest scale leaves the power of two at or below it.
        largest = scales.float().abs().amax(-1, keepdim=True).clamp(min=2.0**-126)
        row_scales = (largest.view(torch.int32) & 0x7F800000).view(torch.float32)
        stored = (scales.float() / row_scales * 2.0**_FLOAT_TOP).to(scales.dtype)
        sound = (_absolute_scales(stored, row_scales, layout) == scales).all()
    write("scales", _tile_side(stored, layout))
    write("row_scales", row_scales)
    return ~sound


def _absolute_scales(stored: Tensor | None, row_scales: Tensor, layout: Layout) -> Tensor:
    if stored is None:
        return row_scales.to(SCALE_DTYPES[layout.scale_type])
    if layout.scale_type == "e4m3":
        return stored
    if layout.scale_type == "e8m0":
        return stored - (_E8M0_TOP - (row_scales.view(torch.int32) >> 23)).to(torch.uint8)
    return (stored.float() * 2.0**-_FLOAT_TOP * row_scales).to(stored.dtype)


def _gather_columns(codes: Tensor, index: Tensor) -> Tensor:
    halves = codes.unflatten(1, (index.shape[1], -1))
    return halves.gather(-1, index[:, :, None].expand(halves.shape)).flatten(1, 2)


def _stored_rows(values: Tensor, layout: Layout) -> Tensor:
    if layout.gated:
        values = values.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2)
    return values if layout.rows == layout.padded_rows else pad(values, (0, 0, 0, layout.padded_rows - layout.rows))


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


def _tile_codes(slabs: Tensor, layout: Layout) -> Tensor:
    lead = (*slabs.shape[:2], *_ROW_AXES, layout.padded_columns // TILE_K)
    if layout.format.bits == 8:
        return slabs.reshape(*lead, 2, 2, 2, 4, 2).permute(_BYTE_ORDER).flatten(2)
    low, high = slabs.reshape(*lead, 4, 2, 4, 2).unbind(5)
    pairs = (low | high << 4).permute(_NIBBLE_ORDER).flatten(2)
    return _shuffle_e2m1(pairs, inverse=False) if layout.format.code == "e2m1" else pairs


def _untile_codes(codes: Tensor, layout: Layout) -> Tensor:
    lead = (len(codes), layout.padded_rows // SLAB_ROWS, *_ROW_AXES)
    shape = (len(codes), layout.padded_rows, layout.padded_columns)
    if layout.format.bits == 8:
        return _unpermute(codes, (*lead, layout.padded_columns // TILE_K, 2, 2, 2, 4, 2), _BYTE_ORDER).reshape(shape)
    if layout.format.code == "e2m1":
        codes = _shuffle_e2m1(codes, inverse=True)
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


@functools.cache
def _e2m1_table(device: torch.device, inverse: bool) -> Tensor:
    """Four nibbles to the places that `LaneWeights::place` reads them from."""
    source = torch.arange(1 << 16, dtype=torch.int32, device=device)
    table = torch.zeros_like(source)
    for nibble, (sign, low) in enumerate(((15, 6), (12, 3), (13, 0), (14, 9))):
        code = source >> 4 * nibble
        table |= (code >> 3 & 1) << sign | (code & 7) << low
    return (table.argsort() if inverse else table).to(torch.int16)


def _shuffle_e2m1(pairs: Tensor, inverse: bool) -> Tensor:
    index = pairs.contiguous().view(torch.uint16).int()
    return _e2m1_table(pairs.device, inverse).index_select(0, index.flatten()).view(torch.uint8).view(pairs.shape)
