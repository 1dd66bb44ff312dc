"""Quantized weights as plain tensors: the form between checkpoints, quantizers and tiles."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from .codes import check_range
from .formats import PER_CHANNEL, SUPERBLOCK, Format, SuperblockFormat, ceil_div, group_count
from .layout import Layout
from .scales import scale_values

TENSOR_FIELDS = ("codes", "scales", "zeros", "g_idx", "global_scale")


@dataclass(frozen=True)
class Plain:
    """A stack of matrices, in the caller's row and column order."""

    format: Format
    group_size: int
    codes: Tensor  # uint8 [E, N, K]
    scales: Tensor  # [E, N, groups]; with superblocks, int8
    zeros: Tensor | None = None  # [E, N, groups]: uint8 zero points, or minima in the scales' dtype
    g_idx: Tensor | None = None  # int32 [E, 1, K], or [E, 2, K] for the two halves of the rows
    global_scale: Tensor | None = None  # float32 [E, N]; or for scales and minima [E, N, superblocks, 1 or 2]

    def tensors(self) -> dict[str, Tensor]:
        return {name: tensor for name in TENSOR_FIELDS if (tensor := getattr(self, name)) is not None}

    def map(self, change: Callable[[Tensor], Tensor]) -> "Plain":
        return replace(self, **{name: change(tensor) for name, tensor in self.tensors().items()})  # type: ignore[arg-type]

    def select(self, part: slice) -> "Plain":
        return self.map(lambda tensor: tensor[part])

    def with_rows(self, count: int) -> "Plain":
        """The first so many."""
        return replace(replace(self, g_idx=None).map(lambda tensor: tensor[:, :count]), g_idx=self.g_idx)

    def layout(self, gated: bool, any_rows: bool = False) -> Layout:
        """any_rows: the layout has the next multiple of 8."""
        _, rows, columns = self.codes.shape
        rows += -rows % 8 * any_rows
        orders = 0 if self.g_idx is None else self.g_idx.shape[1]
        scale_type = self.format.scale_type_of(self.float_sides()[0].dtype)
        has_zeros = self.format.is_integer and self.zeros is not None
        return Layout(self.format, rows, columns, self.group_size, scale_type, has_zeros, gated, orders)

    def float_sides(self) -> tuple[Tensor, ...]:
        """The scales and any minima; with superblocks, theirs."""
        if self.format.has_superblocks and self.global_scale is not None:
            return self.global_scale.unbind(-1)
        return (self.scales, self.zeros) if self.format.has_minima and self.zeros is not None else (self.scales,)

    def _multiplied(self, multipliers: Tensor, side: int) -> Tensor:
        factors = self.float_sides()[side].float().repeat_interleave(SUPERBLOCK // self.group_size, -1)
        return factors[..., : multipliers.shape[-1]] * multipliers

    def steps(self) -> Tensor:
        """What multiplies each group's codes, in float32."""
        if self.format.has_superblocks:
            return self._multiplied(self.scales, 0)
        scales = scale_values(self.scales)
        return scales if self.global_scale is None else scales * self.global_scale[..., None]

    def minima(self) -> Tensor | None:
        """What is added to those products, in float32."""
        if not self.format.has_minima or self.zeros is None:
            return None
        return self._multiplied(self.zeros, 1) if self.format.has_superblocks else self.zeros.float()

    def dequantize(self) -> Tensor:
        """float32 [E, N, K]."""
        values = self.format.code.values(self.codes)
        experts, rows, columns = values.shape
        groups = self.scales.shape[-1]
        width = columns if self.group_size == PER_CHANNEL else self.group_size
        whole_groups = self.g_idx is None and groups * width == columns
        target = values.view(experts, rows, groups, width) if whole_groups else values

        def spread(by_group: Tensor) -> Tensor:
            if whole_groups:
                return by_group[..., None]
            if self.g_idx is None:
                return by_group.repeat_interleave(width, -1)[..., :columns]
            halves = by_group.unflatten(1, (self.g_idx.shape[1], -1))
            return halves.take_along_dim(self.g_idx[:, :, None].long(), -1).flatten(1, 2)

        if self.format.middle:
            target -= self.format.middle if self.zeros is None else spread(self.zeros.float())
        target *= spread(self.steps())
        if (minima := self.minima()) is not None:
            target += spread(minima)
        return values


def checked_plain(
    codes: Tensor,
    scales: Tensor,
    format: Format,
    group_size: int | None,
    zeros: Tensor | None,
    g_idx: Tensor | None,
    global_scale: Tensor | None,
    gated: bool = False,
) -> Plain:
    """The arguments of `pack`, brought to the shapes of `Plain`. All is checked but the codes' values."""
    given = zip(TENSOR_FIELDS, (codes, scales, zeros, g_idx, global_scale), strict=True)
    for name, tensor in given:
        if not isinstance(tensor, Tensor) and (tensor is not None or name in ("codes", "scales")):
            raise TypeError(f"{name}: must be a tensor, got {type(tensor).__name__}")
        if tensor is not None and tensor.device != codes.device:
            raise ValueError(f"{name}: must be on the codes' device {codes.device}, got {tensor.device}")
    if codes.dtype == format.code.dtype:
        codes = codes.view(torch.uint8)
    if codes.dtype != torch.uint8 or codes.dim() < 2:
        raise ValueError(f"codes: must be uint8 [..., N, K], got {codes.dtype} {list(codes.shape)}")
    *lead, rows, columns = codes.shape
    experts = codes.shape[:-2].numel()
    group_size = format.group_size_for(group_size, columns)
    shape = (*lead, rows, group_count(columns, group_size))
    scales = _checked_scales(scales.detach(), format, group_size, shape, gated).reshape(experts, *shape[-2:])
    if format.has_minima:
        zeros = _checked_minima(zeros, scales.dtype, format, shape).reshape(scales.shape)
    elif zeros is not None:
        if not format.is_integer:
            raise ValueError(f"zeros: only integer formats have zero points, got format {format.name!r}")
        if zeros.shape != shape or zeros.is_floating_point():
            raise ValueError(f"zeros: must be integers of shape {list(shape)}, got {zeros.dtype} {list(zeros.shape)}")
        check_range("zeros", zeros, 2**format.bits - 1)
        zeros = zeros.to(torch.uint8).reshape(scales.shape)
    if g_idx is not None:
        g_idx = _checked_g_idx(g_idx, codes.shape, group_size)
    if format.has_global_scale:
        global_scale = _checked_global_scale(global_scale, codes)
    elif format.has_superblocks:
        global_scale = _checked_superblock_scales(global_scale, format, codes.shape)
    elif global_scale is not None:
        raise ValueError(f"global_scale: only nvfp4 and formats with superblocks have one, got {format.name!r}")
    return Plain(format, group_size, codes.reshape(experts, rows, columns), scales, zeros, g_idx, global_scale)


def _described(tensor: Tensor | None) -> str:
    return "None" if tensor is None else f"{tensor.dtype} {list(tensor.shape)}"


def _checked_multipliers(name: str, values: Tensor | None, format: SuperblockFormat, shape: tuple[int, ...]) -> Tensor:
    if values is None or values.shape != shape or values.is_floating_point():
        raise ValueError(f"{name}: {format.name} takes integers of shape {list(shape)}, got {_described(values)}")
    check_range(name, values, format.multipliers[-1], least=format.multipliers[0])
    return values.to(torch.int8)


def _checked_minima(minima: Tensor | None, dtype: torch.dtype, format: Format, shape: tuple[int, ...]) -> Tensor:
    if isinstance(format, SuperblockFormat):
        return _checked_multipliers("zeros", minima, format, shape)
    if minima is None or minima.shape != shape or minima.dtype != dtype:
        raise ValueError(
            f"zeros: {format.name} takes its minima there, as {dtype} {list(shape)}, got {_described(minima)}"
        )
    return minima.detach()


def _checked_superblock_scales(scales: Tensor | None, format: Format, codes_shape: torch.Size) -> Tensor:
    shape = (*codes_shape[:-1], ceil_div(codes_shape[-1], SUPERBLOCK), 1 + format.has_minima)
    if scales is None or scales.shape != shape or scales.dtype not in [each.dtype for each in format.scale_types]:
        raise ValueError(
            f"global_scale: {format.name} takes 16-bit floats of shape {list(shape)}, got {_described(scales)}"
        )
    return scales.detach().reshape(codes_shape[:-2].numel(), *shape[-3:])


def _checked_scales(scales: Tensor, format: Format, group_size: int, shape: tuple[int, ...], gated: bool) -> Tensor:
    if isinstance(format, SuperblockFormat):
        return _checked_multipliers("scales", scales, format, shape)
    scale_type, given = format.scale_type_of(scales.dtype), list(scales.shape)
    scales = scales.view(scale_type.dtype)
    if scales.shape != shape:
        scales = format.by_row(scales, shape[-2], group_size, gated)
    if scales.shape != shape:
        raise ValueError(f"scales: must have shape {list(shape)} at group_size {group_size}, got {given}")
    scale_type.check(scales)
    return scales


def _checked_g_idx(g_idx: Tensor, codes_shape: torch.Size, group_size: int) -> Tensor | None:
    *lead, _, columns = codes_shape
    if g_idx.is_floating_point() or g_idx.shape not in ((columns,), (*lead, columns), (*lead, 2, columns)):
        raise ValueError(
            f"g_idx: must be integers of shape {[*lead, columns]} or {[*lead, 2, columns]}, "
            f"got {g_idx.dtype} {list(g_idx.shape)}"
        )
    halves = 2 if g_idx.dim() == len(codes_shape) else 1
    g_idx = g_idx if halves == 2 else g_idx.expand(*lead, columns)
    g_idx = g_idx.reshape(codes_shape[:-2].numel(), halves, columns)
    width = columns if group_size == PER_CHANNEL else group_size
    natural = torch.arange(columns, device=g_idx.device) // width
    if g_idx.is_meta or not len(g_idx):
        return g_idx.int()
    if (g_idx == natural).all():
        return None
    if not (g_idx.sort().values == natural).all():
        raise ValueError(
            f"g_idx: must name each of the groups 0..{(columns - 1) // width} exactly {width} times, "
            f"got values from {int(g_idx.min())} to {int(g_idx.max())} in other numbers"
        )
    return (g_idx[:, :1] if torch.equal(g_idx[:, 0], g_idx[:, -1]) else g_idx).int()


def _checked_global_scale(scale: Tensor | None, codes: Tensor) -> Tensor:
    *lead, rows, _ = codes.shape
    scale = torch.ones((), device=codes.device) if scale is None else scale.detach().float()
    if scale.numel() == 1:
        scale = scale.reshape(()).expand(*lead, 1)
    elif scale.shape == tuple(lead):
        scale = scale[..., None]
    if scale.shape not in ((*lead, 1), (*lead, 2), (*lead, rows)):
        raise ValueError(
            f"global_scale: must have shape {lead}, {[*lead, 2]} or {[*lead, rows]}, got {list(scale.shape)}"
        )
    return scale.repeat_interleave(rows // scale.shape[-1], -1).reshape(codes.shape[:-2].numel(), rows)
