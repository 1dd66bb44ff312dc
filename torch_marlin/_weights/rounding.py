"""Round-to-nearest quantization, in any format."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from .formats import FP8_BLOCK, PER_CHANNEL, Format, Grid, ceil_div, group_count
from .layout import Layout
from .plain import Plain
from .tiling import chunks

CLIPPINGS = tuple(1 - step / 40 for step in range(1, 17))  # of a group's range, from 0.975 down to 0.6
# With zero points a grid of 8 bits can end short of its range: by half a step since its zero is a whole code, and by
# 2^-8 of its length where the scale is rounded down to bfloat16.
_MARGIN_STEPS = 1.53


def round_to_nearest(
    weight: Tensor,
    layout: Layout,
    clippings: Sequence[float] = (),
    importance: Tensor | None = None,
    are_experts: bool = False,
    dither: torch.Generator | None = None,
) -> Plain:
    """weight: [E, N, K]. If it is gated, the two halves of the rows are quantized as two matrices.

    clippings: shares of each group's range to try besides the whole.
    importance: [E, K], what an error costs in each column. By default an error in a large weight costs more.
    dither: first moves each weight by up to half a step at random, which makes integer codes right on average.
        A grid with zero points is then widened, since both of its ends would clip and so erase small changes. A
        symmetric one clips only its top, by under a step. That keeps over 99% of a change, and a wider one is noisier.
    """
    (experts, rows, columns), format = weight.shape, layout.format
    matrices = weight.reshape(experts * (1 + layout.gated), rows // (1 + layout.gated), columns)
    count, height, _ = matrices.shape
    groups = group_count(columns, layout.group_size)
    width = columns if layout.group_size == PER_CHANNEL else layout.group_size
    codes = torch.empty_like(matrices, dtype=torch.uint8, memory_format=torch.contiguous_format)
    unit = format.global_scale(matrices)
    sides: dict[str, list[Tensor]] = defaultdict(list)

    def in_groups(values: Tensor) -> Tensor:
        if groups * width != columns:
            values = pad(values, (0, groups * width - columns))
        return values.unflatten(-1, (groups, width))

    if importance is not None:
        importance = in_groups(importance.repeat_interleave(1 + layout.gated, 0)[:, None])
    for blocks in chunks(ceil_div(height, FP8_BLOCK), max(1, count) * FP8_BLOCK * columns, weight.device):
        part = slice(blocks.start * FP8_BLOCK, blocks.stop * FP8_BLOCK)
        values = in_groups(matrices[:, part].to(torch.float32, memory_format=torch.contiguous_format, copy=True))
        costs = _by_size(values, are_experts) if clippings and importance is None else importance
        grid = _choose_grid(values, layout, unit, clippings, costs, has_margin=dither is not None and layout.has_zeros)
        if dither is not None:
            noise = torch.rand(values.shape, generator=dither, dtype=torch.float32, device=values.device)
            values.addcmul_(noise.sub_(0.5), grid.steps[..., None])
        codes[:, part] = _nearest(values, format, grid).flatten(2)[..., :columns]
        zeros = grid.zeros.to(torch.uint8) if layout.has_zeros and grid.zeros is not None else grid.minima
        for name, side in (("scales", grid.scales), ("zeros", zeros), ("global_scale", grid.superblock_scales)):
            if side is not None:
                sides[name].append(side)

    if unit is not None:
        sides["global_scale"].append(unit[:, 0].expand(-1, height))
    plain = Plain(format, layout.group_size, codes, **{name: torch.cat(parts, 1) for name, parts in sides.items()})
    return plain.map(lambda tensor: tensor.reshape(experts, rows, *tensor.shape[2:]))


def _divisors(grid: Grid) -> Tensor:
    return torch.where(grid.steps == 0, 1.0, grid.steps)[..., None]


def _nearest(values: Tensor, format: Format, grid: Grid) -> Tensor:
    """It overwrites `values`."""
    values.div_(_divisors(grid))
    if grid.zeros is not None:
        (values if format.has_minima else values.round_()).add_(grid.zeros[..., None])
    return format.code.nearest(values)


def _by_size(values: Tensor, are_experts: bool) -> Tensor:
    """The importance of weights whose inputs are unknown. The idea is llama.cpp's.

    By the plain squared error a search would shrink every layer's output by a few percent. It would also clip the few
    large weights on which attention's scores hang, so those of a linear layer count for even more.
    """
    squares = values.square()
    squares += squares.mean(-1, keepdim=True)
    return squares.sqrt_() if are_experts else squares


def _choose_grid(
    values: Tensor,
    layout: Layout,
    unit: Tensor | None,
    clippings: Sequence[float],
    costs: Tensor | None,
    has_margin: bool,
) -> Grid:
    format = layout.format
    low = format.shared(values.amin(-1).clamp(max=0), layout.group_size, torch.amin)
    high = format.shared(values.amax(-1).clamp(min=0), layout.group_size, torch.amax)

    def clipped(kept: Tensor | float) -> Grid:
        return format.grid(low * kept, high * kept, layout.scale_type, not layout.has_zeros, unit)

    if has_margin:
        margin = clipped(1.0).steps * _MARGIN_STEPS
        low -= margin
        high += margin
    if costs is None:
        return clipped(1.0)
    errors = torch.empty_like(values)

    def cost_of(grid: Grid) -> Tensor:
        zeros = grid.zeros[..., None] if layout.zero_bytes and grid.zeros is not None else None
        format.round_(torch.div(values, _divisors(grid), out=errors), zeros)
        torch.addcmul(values, errors, grid.steps[..., None], value=-1, out=errors)
        return format.shared(errors.square_().mul_(costs).sum(-1), layout.group_size, torch.sum)

    best = torch.ones_like(low)
    least = cost_of(clipped(1.0))
    for kept in clippings:
        cost = cost_of(clipped(kept))
        best = torch.where(cost < least, kept, best)
        least = torch.minimum(cost, least)
    return clipped(best)
