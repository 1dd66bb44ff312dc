"""The weight formats: a code, its scales, and how floats are rounded to them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from .codes import E2M1, E4M3, INT4, INT8, Code
from .scales import BFLOAT16, E4M3_SCALE, E8M0_SCALE, FLOAT16, FLOAT32, ScaleType, scale_values

PER_CHANNEL = -1
ACTIVATION_FORMATS = ("fp8", "fp8_token")
FP8_BLOCK = 128


def ceil_div(a: int, b: int) -> int:
    return (a + b - 1) // b


def in_units(elements: slice, unit: int) -> slice:
    """The groups, or the packed words, that hold a run of elements."""
    return slice(elements.start // unit, ceil_div(elements.stop, unit))


def group_count(columns: int, group_size: int) -> int:
    return 1 if group_size == PER_CHANNEL else ceil_div(columns, group_size)


class Grid(NamedTuple):
    """For each group [matrices, rows, groups], the values that its codes can stand for: (code - zero) * step."""

    scales: Tensor  # as they are stored
    steps: Tensor
    zeros: Tensor | None = None


@dataclass(frozen=True)
class Format:
    """Float codes under a scale for each group."""

    name: str
    code: Code
    group_sizes: tuple[int, ...]  # the usual one first
    scale_types: tuple[ScaleType, ...]
    activation_formats: tuple[str, ...] = ()  # both need codes that are E4M3 numbers, and "fp8" groups of 32 or more

    is_integer: ClassVar[bool] = False  # and so may have zero points
    has_global_scale: ClassVar[bool] = False
    holds_short_group: ClassVar[bool] = False  # a row's last group may be short
    rounds_short_group: ClassVar[bool] = False  # and `quantize` makes such a group, since other tools read it

    @property
    def bits(self) -> int:
        return self.code.bits

    def group_size_for(self, group_size: int | None, columns: int, rounding: bool = False) -> int:
        """`group_size`, or the usual one, after checking it against rows of `columns` weights."""
        if group_size is None:
            group_size = self.group_sizes[0]
        if not isinstance(group_size, int) or group_size not in self.group_sizes:
            raise ValueError(f"group_size: {self.name} takes one of {sorted(self.group_sizes)}, got {group_size!r}")
        if columns % group_size and not (self.rounds_short_group if rounding else self.holds_short_group):
            fitting = sorted(size for size in self.group_sizes if columns % size == 0)
            advice = f"; these would: {fitting}" if fitting else ""
            raise ValueError(f"group_size: must divide the weight's {columns} columns, got {group_size}{advice}")
        return group_size

    def scale_type_of(self, dtype: torch.dtype) -> ScaleType:
        for scale_type in self.scale_types:
            if dtype in (scale_type.dtype, scale_type.alias):
                return scale_type
        names = " or ".join(scale_type.name for scale_type in self.scale_types)
        raise ValueError(f"scales: {self.name} takes {names} scales, got {dtype}")

    def by_row(self, scales: Tensor, rows: int, group_size: int, gated: bool) -> Tensor:
        """The scales that `pack` was given, with one for each row where rows share them."""
        return scales

    # Rounding.

    def rounded_scale_type(self, weight_dtype: torch.dtype) -> ScaleType:
        return self.scale_types[-1]

    def global_scale(self, matrices: Tensor) -> Tensor | None:
        """[matrices, 1, 1]."""
        return None

    def shared(self, by_group: Tensor, group_size: int, reduce: Callable[[Tensor, int], Tensor]) -> Tensor:
        """The same value for all groups that share a scale."""
        return by_group

    def grid(self, low: Tensor, high: Tensor, scale_type: ScaleType, symmetric: bool, unit: Tensor | None) -> Grid:
        """The grid that reaches from low <= 0 to high >= 0. `unit` is the global scale."""
        exact = torch.maximum(-low, high).abs() / self.code.largest
        scales = scale_type.covering(exact if unit is None else exact / unit)
        return Grid(scales, scale_values(scales) if unit is None else scale_values(scales) * unit)

    def round_(self, values: Tensor, zeros: Tensor | None) -> Tensor:
        """Moves values, which are given in steps, to the nearest points of the grid. No zeros: a symmetric one."""
        return values.copy_(self.code.values(self.code.nearest(values)))


class IntegerFormat(Format):
    is_integer = holds_short_group = True

    def rounded_scale_type(self, weight_dtype: torch.dtype) -> ScaleType:
        return FLOAT16 if weight_dtype == torch.float16 else BFLOAT16

    def grid(self, low: Tensor, high: Tensor, scale_type: ScaleType, symmetric: bool, unit: Tensor | None) -> Grid:
        top = self.code.largest
        middle = 2 ** (self.bits - 1)
        if not symmetric:
            scales = scale_type.covering((high - low) / top)
            return Grid(scales, scales.float(), (-low / scales.float()).nan_to_num(0).round().clamp(0, top))
        if self.bits == 8:
            scales = scale_type.covering(torch.maximum(-low, high) / (top / 2))
        else:  # there is one more code below zero, and the scale's sign gives it to the largest weight
            scales = scale_type.covering(torch.where(-low >= high, low.abs(), -high) / middle)
        return Grid(scales, scales.float(), torch.full_like(low, middle))

    def round_(self, values: Tensor, zeros: Tensor | None) -> Tensor:
        if zeros is None:
            middle = 2 ** (self.bits - 1)
            return values.round_().clamp_(-middle, middle - 1)
        return values.round_().add_(zeros).clamp_(0, self.code.largest).sub_(zeros)


class BlockFormat(Format):
    """128 rows share their groups' scales. With one group a row, they may share it all."""

    holds_short_group = rounds_short_group = True

    def by_row(self, scales: Tensor, rows: int, group_size: int, gated: bool) -> Tensor:
        for parts in (2, 1) if gated else (1,):  # a gate and its up projection were quantized apart
            height = rows // parts
            block_rows = height if group_size == PER_CHANNEL else FP8_BLOCK
            if scales.dim() >= 2 and height and scales.shape[-2] == parts * ceil_div(height, block_rows):
                spread = scales.unflatten(-2, (parts, -1)).repeat_interleave(block_rows, -2)
                return spread[..., :height, :].flatten(-3, -2)
        return scales

    def shared(self, by_group: Tensor, group_size: int, reduce: Callable[[Tensor, int], Tensor]) -> Tensor:
        if group_size == PER_CHANNEL:
            return by_group
        rows = by_group.shape[1]
        blocks = pad(by_group, (0, 0, 0, -rows % FP8_BLOCK)).unflatten(1, (-1, FP8_BLOCK))
        return reduce(blocks, 2).repeat_interleave(FP8_BLOCK, 1)[:, :rows]


class TwoLevelFormat(Format):
    """Its groups' scales are relative to one for the matrix."""

    has_global_scale = True

    def global_scale(self, matrices: Tensor) -> Tensor:
        low, high = matrices.flatten(1).aminmax(dim=1)
        largest = torch.maximum(-low, high).float().clamp(min=2.0**-100)
        # As a reciprocal it survives compressed-tensors, which stores its reciprocal, bit for bit.
        return (self.code.largest * E4M3.largest / largest).reciprocal()[:, None, None]


_FLOATS = (FLOAT16, BFLOAT16, FLOAT32)
FORMATS = {
    format.name: format
    for format in (
        IntegerFormat("int4", INT4, (128, 32, 64, PER_CHANNEL), _FLOATS, activation_formats=ACTIVATION_FORMATS),
        IntegerFormat("int8", INT8, (128, 32, 64, PER_CHANNEL), _FLOATS),
        BlockFormat("fp8", E4M3, (FP8_BLOCK, PER_CHANNEL), _FLOATS, activation_formats=ACTIVATION_FORMATS),
        Format("mxfp4", E2M1, (32,), (E8M0_SCALE,), activation_formats=ACTIVATION_FORMATS),
        TwoLevelFormat("nvfp4", E2M1, (16,), (E4M3_SCALE,), activation_formats=("fp8_token",)),
        Format("mxfp8", E4M3, (32,), (E8M0_SCALE,), activation_formats=ACTIVATION_FORMATS),
    )
}


def find_format(name: str) -> Format:
    if not isinstance(name, str) or name not in FORMATS:
        raise ValueError(f"format: must be one of {list(FORMATS)}, got {name!r}")
    return FORMATS[name]
