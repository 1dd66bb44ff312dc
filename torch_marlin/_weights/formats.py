"""The weight formats: a code, its scales, and how floats are rounded to them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from .codes import E2M1, E4M3, INTEGERS, IQ4, Code
from .scales import BFLOAT16, E4M3_SCALE, E8M0_SCALE, FLOAT16, FLOAT32, ScaleType, scale_values

PER_CHANNEL = -1
ACTIVATION_FORMATS = ("fp8", "fp8_token")
FP8_BLOCK = 128
SUPERBLOCK = 128  # columns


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
    zeros: Tensor | None = None  # with minima they are no integers
    minima: Tensor | None = None  # as they are stored
    superblock_scales: Tensor | None = None

    @staticmethod
    def from_minima(scales: Tensor, steps: Tensor, minima: Tensor, values: Tensor) -> "Grid":
        """values: of the minima. Where the step is zero they must be too."""
        return Grid(scales, steps, torch.where(steps == 0, 0.0, -values / steps), minima)


@dataclass(frozen=True)
class Format:
    """Float codes under a scale for each group."""

    name: str
    code: Code
    group_sizes: tuple[int, ...]  # the usual one first
    scale_types: tuple[ScaleType, ...]
    activation_formats: tuple[str, ...] = ()  # both need codes that are E4M3 numbers, and "fp8" groups of 32 or more

    is_integer: ClassVar[bool] = False  # and so may have zero points
    has_superblocks: ClassVar[bool] = False
    has_global_scale: ClassVar[bool] = False
    holds_short_group: ClassVar[bool] = False  # a row's last group may be short
    rounds_short_group: ClassVar[bool] = False  # and `quantize` makes such a group, since other tools read it

    @property
    def bits(self) -> int:
        return self.code.bits

    @property
    def middle(self) -> int:
        """What is subtracted from the codes' values where there are no zero points."""
        return 0

    @property
    def has_minima(self) -> bool:
        return False

    @property
    def multiplier_bits(self) -> int:
        """With superblocks, the width of a group's scale and of its minimum."""
        return 0

    def column_unit(self, group_size: int) -> int:
        """A run of columns that can be taken by itself starts at a multiple of this."""
        return 16 if group_size == PER_CHANNEL else group_size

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
        if self.code.is_float:
            return self.scale_types[-1]
        return FLOAT16 if weight_dtype == torch.float16 else BFLOAT16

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

    @property
    def middle(self) -> int:
        return 2 ** (self.bits - 1)

    def grid(self, low: Tensor, high: Tensor, scale_type: ScaleType, symmetric: bool, unit: Tensor | None) -> Grid:
        top = self.code.largest
        if not symmetric:
            scales = scale_type.covering((high - low) / top)
            return Grid(scales, scales.float(), (-low / scales.float()).nan_to_num(0).round().clamp(0, top))
        if self.bits == 8:
            scales = scale_type.covering(torch.maximum(-low, high) / (top / 2))
        else:  # there is one more code below zero, and the scale's sign gives it to the largest weight
            scales = scale_type.covering(torch.where(-low >= high, low.abs(), -high) / self.middle)
        return Grid(scales, scales.float(), torch.full_like(low, self.middle))

    def round_(self, values: Tensor, zeros: Tensor | None) -> Tensor:
        if zeros is None:
            return values.round_().clamp_(-self.middle, self.middle - 1)
        return values.round_().add_(zeros).clamp_(0, self.code.largest).sub_(zeros)


class AffineFormat(Format):
    """A weight is code * scale + minimum, and a group's minimum is a float as its scale is."""

    @property
    def has_minima(self) -> bool:
        return True

    def grid(self, low: Tensor, high: Tensor, scale_type: ScaleType, symmetric: bool, unit: Tensor | None) -> Grid:
        scales = scale_type.covering((high - low) / self.code.largest)
        minima = scale_type.covering(torch.where(scales == 0, 0.0, low))
        return Grid.from_minima(scales, scales.float(), minima, minima.float())

    def round_(self, values: Tensor, zeros: Tensor | None) -> Tensor:
        assert zeros is not None
        return values.add_(zeros).round_().clamp_(0, self.code.largest).sub_(zeros)


class TableFormat(Format):
    def grid(self, low: Tensor, high: Tensor, scale_type: ScaleType, symmetric: bool, unit: Tensor | None) -> Grid:
        # The table reaches further below zero, and the scale's sign gives that side to the largest weight.
        scales = scale_type.covering(torch.where(-low >= high, low.abs(), -high) / self.code.largest)
        return Grid(scales, scales.float())


@dataclass(frozen=True)
class SuperblockFormat(Format):
    """As `base`, but a group's scale and minimum are small integers, which multiply a float for each 128 columns."""

    base: Format = field(kw_only=True)
    multipliers: range = field(kw_only=True)

    has_superblocks = True

    @property
    def middle(self) -> int:
        return self.base.middle

    @property
    def has_minima(self) -> bool:
        return self.base.has_minima

    @property
    def multiplier_bits(self) -> int:
        return (len(self.multipliers) - 1).bit_length()

    def column_unit(self, group_size: int) -> int:
        return SUPERBLOCK

    def rounded_scale_type(self, weight_dtype: torch.dtype) -> ScaleType:
        return BFLOAT16  # float16 would underflow for small weights, and the multipliers make up for fewer bits

    def grid(self, low: Tensor, high: Tensor, scale_type: ScaleType, symmetric: bool, unit: Tensor | None) -> Grid:
        exact = self.base.grid(low, high, FLOAT32, True, unit)
        scales, factors, steps = self._in_two_levels(exact.steps, scale_type)
        if exact.minima is None:
            return Grid(scales, steps, exact.zeros, superblock_scales=factors[..., None])
        minima, minimum_factors, depths = self._in_two_levels(torch.where(steps == 0, 0.0, -exact.minima), scale_type)
        grid = Grid.from_minima(scales, steps, minima, -depths)
        return grid._replace(superblock_scales=torch.stack((factors, -minimum_factors), -1))

    def _in_two_levels(self, exact: Tensor, scale_type: ScaleType) -> tuple[Tensor, Tensor, Tensor]:
        """The groups' multipliers, the superblocks' floats, and their products."""
        count, groups, largest = SUPERBLOCK // self.group_sizes[0], exact.shape[-1], self.multipliers[-1]
        sizes = pad(exact.abs(), (0, -groups % count)).unflatten(-1, (-1, count))
        factors = scale_type.covering(sizes.amax(-1) / largest)
        units = factors.float().repeat_interleave(count, -1)[..., :groups]
        multipliers = (exact.abs() / units).nan_to_num(0).round().clamp(1, largest) * exact.sign().nan_to_num(0)
        return multipliers.to(torch.int8), factors, multipliers * units

    def round_(self, values: Tensor, zeros: Tensor | None) -> Tensor:
        return self.base.round_(values, zeros)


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
_INTEGER = {
    bits: IntegerFormat(f"int{bits}", code, (128, 16, 32, 64, PER_CHANNEL), _FLOATS, ACTIVATION_FORMATS * (bits == 4))
    for bits, code in INTEGERS.items()
}
_AFFINE = {bits: AffineFormat(f"affine{bits}", code, (32, 16, 64, 128), _FLOATS) for bits, code in INTEGERS.items()}
_IQ4_NL = TableFormat("iq4_nl", IQ4, (32,), _FLOATS)


def _with_superblocks(name: str, base: Format, group_size: int, multipliers: range = range(-128, 128)) -> Format:
    return SuperblockFormat(name, base.code, (group_size,), (FLOAT16, BFLOAT16), base=base, multipliers=multipliers)


FORMATS = {
    format.name: format
    for format in (
        *_INTEGER.values(),
        BlockFormat("fp8", E4M3, (FP8_BLOCK, PER_CHANNEL), _FLOATS, activation_formats=ACTIVATION_FORMATS),
        Format("mxfp4", E2M1, (32,), (E8M0_SCALE,), activation_formats=ACTIVATION_FORMATS),
        TwoLevelFormat("nvfp4", E2M1, (16,), (E4M3_SCALE,), activation_formats=("fp8_token",)),
        Format("mxfp8", E4M3, (32,), (E8M0_SCALE,), activation_formats=ACTIVATION_FORMATS),
        *_AFFINE.values(),
        _with_superblocks("q2_k", _AFFINE[2], 16, multipliers=range(16)),
        _with_superblocks("q3_k", _INTEGER[3], 16),
        _with_superblocks("q4_k", _AFFINE[4], 32),
        _with_superblocks("q5_k", _AFFINE[5], 32),
        _with_superblocks("q6_k", _INTEGER[6], 16),
        _IQ4_NL,
        _with_superblocks("iq4_xs", _IQ4_NL, 32),
    )
}


def find_format(name: str) -> Format:
    if not isinstance(name, str) or name not in FORMATS:
        raise ValueError(f"format: must be one of {list(FORMATS)}, got {name!r}")
    return FORMATS[name]
