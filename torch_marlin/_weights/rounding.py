"""Round-to-nearest quantization, in any format."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from .formats import FP8_BLOCK, PER_CHANNEL, Format, Grid, ceil_div, group_count
from .layout import Layout
from .plain import Plain
from .tiling import chunks

_CLIPPINGS = tuple(1 - step / 40 for step in range(1, 17))  # of a group's range, from 0.975 down to 0.6


def round_to_nearest(weight: Tensor, layout: Layout, search_clipping: bool) -> Plain:
    """weight: [E, N, K]. If it is gated, the two halves of the rows are quantized as two matrices."""
    (experts, rows, columns), format = weight.shape, layout.format
    matrices = weight.reshape(experts * (1 + layout.gated), rows // (1 + layout.gated), columns)
    count, height, _ = matrices.shape
    groups = group_count(columns, layout.group_size)
    width = columns if layout.group_size == PER_CHANNEL else layout.group_size
    codes = torch.empty_like(matrices, dtype=torch.uint8, memory_format=torch.contiguous_format)
    scales = weight.new_empty(count, height, groups, dtype=layout.scale_type.dtype)
    zeros = torch.empty_like(scales, dtype=torch.uint8) if layout.has_zeros else None
    unit = format.global_scale(matrices)

    for blocks in chunks(ceil_div(height, FP8_BLOCK), max(1, count) * FP8_BLOCK * columns, weight.device):
        part = slice(blocks.start * FP8_BLOCK, blocks.stop * FP8_BLOCK)
        values = matrices[:, part].to(torch.float32, memory_format=torch.contiguous_format, copy=True)
        if groups * width != columns:
            values = pad(values, (0, groups * width - columns))
        values = values.unflatten(-1, (groups, width))
        grid = _choose_grid(values, layout, unit, search_clipping)
        codes[:, part] = _nearest(values, format, grid).flatten(2)[..., :columns]
        scales[:, part] = grid.scales
        if zeros is not None and grid.zeros is not None:
            zeros[:, part] = grid.zeros

    global_scale = None if unit is None else unit[:, 0].expand(-1, height)
    plain = Plain(format, layout.group_size, codes, scales, zeros, None, global_scale)
    return plain.map(lambda tensor: tensor.reshape(experts, rows, *tensor.shape[2:]))


def _nearest(values: Tensor, format: Format, grid: Grid) -> Tensor:
    """It overwrites `values`."""
    values.div_(torch.where(grid.steps == 0, 1.0, grid.steps)[..., None])
    return format.code.nearest(values if grid.zeros is None else values.round_().add_(grid.zeros[..., None]))


def _choose_grid(values: Tensor, layout: Layout, unit: Tensor | None, search_clipping: bool) -> Grid:
    format = layout.format
    low = format.shared(values.amin(-1).clamp(max=0), layout.group_size, torch.amin)
    high = format.shared(values.amax(-1).clamp(min=0), layout.group_size, torch.amax)

    def clipped(kept: Tensor | float) -> Grid:
        return format.grid(low * kept, high * kept, layout.scale_type, not layout.has_zeros, unit)

    def squared_error(grid: Grid) -> Tensor:
        rounded = format.code.values(_nearest(values.clone(), format, grid))
        if grid.zeros is not None:
            rounded -= grid.zeros[..., None]
        errors = rounded.mul_(grid.steps[..., None]).sub_(values).square_().sum(-1)
        return format.shared(errors, layout.group_size, torch.sum)

    if not search_clipping:
        return clipped(1.0)
    best, least = torch.ones_like(low), squared_error(clipped(1.0))
    for kept in _CLIPPINGS:
        error = squared_error(clipped(kept))
        best, least = torch.where(error < least, kept, best), torch.minimum(error, least)
    return clipped(best)
