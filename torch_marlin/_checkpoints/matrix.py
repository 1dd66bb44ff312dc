"""What every reader produces."""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import cast

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._weights.codes import IQ4, split_fields
from .._weights.formats import FORMATS, PER_CHANNEL, SUPERBLOCK, Format, in_units
from .._weights.plain import Plain
from .files import CPU

# From a stack of stored tensors to codes [..., N or more, K or more]. Matrices that share one are decoded together.
Decode = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Matrix:
    """One quantized projection whose tensors have been checked but not read. They are as `pack` takes them."""

    name: str
    format: Format
    group_size: int
    shape: tuple[int, int]
    stored: Callable[[slice, slice], Tensor]  # on the CPU: what holds rows from a multiple of 16, and columns of 32
    decode: Decode
    scales: Callable[[], Tensor]
    zeros: Callable[[], Tensor] | None = None
    g_idx: Callable[[], Tensor] | None = None
    global_scale: Callable[[], Tensor] | None = None
    origin: tuple[int, int] = (0, 0)  # the row and column of the stored matrix at which this one starts
    widened_from: str | None = None  # the stored format, if that is narrower

    def __post_init__(self) -> None:
        try:
            self.format.group_size_for(self.group_size, self.shape[1])
        except ValueError as error:
            raise ValueError(f"{self.name}: {error}") from None

    def read_stored(self) -> Tensor:
        (top, left), (rows, columns) = self.origin, self.shape
        return self.stored(slice(top, top + rows), slice(left, left + columns))

    def groups(self) -> Tensor:
        """Each column's group."""
        if self.g_idx:
            return self.g_idx().long()
        columns = self.shape[1]
        return torch.arange(columns, device=CPU) // (columns if self.group_size == PER_CHANNEL else self.group_size)

    def is_in_order(self) -> bool:
        return self.g_idx is None or torch.equal(self.groups(), replace(self, g_idx=None).groups())

    def with_rows(self, rows: slice) -> "Matrix":
        return self._cut(rows, slice(0, self.shape[1]))

    def with_columns(self, columns: slice) -> "Matrix":
        """They must be whole groups or superblocks, and in order."""
        return replace(self._cut(slice(0, self.shape[0]), columns), g_idx=None)

    def flattened(self) -> "Matrix":
        """The same values as integers without a table, under one level of scales and of any minima."""
        is_table = self.format.code == IQ4
        if not is_table and not self.format.has_superblocks:
            return self

        def sides() -> Plain:
            zeros, factors = (each() if each else None for each in (self.zeros, self.global_scale))
            return Plain(self.format, self.group_size, torch.empty(0), self.scales(), zeros, None, factors)

        kind = "affine" if self.format.has_minima else "int"
        flat = replace(
            self,
            format=FORMATS[f"{kind}{8 if is_table else self.format.bits}"],
            scales=lambda: sides().steps(),
            zeros=(lambda: cast(Tensor, sides().minima())) if self.format.has_minima else None,
            global_scale=None,
            widened_from=self.format.name,
        )
        if not is_table:
            return flat
        return replace(flat, decode=lambda stored: (IQ4.values(self.decode(stored)) + 128).to(torch.uint8))

    def with_minima(self) -> "Matrix":
        """Integers, with a minimum in place of each zero point."""
        if self.format.has_minima:
            return self

        def minima() -> Tensor:
            return -self.scales().float() * (self.zeros() if self.zeros else self.format.middle)

        format = FORMATS[f"affine{self.format.bits}"]
        return replace(self, format=format, scales=lambda: self.scales().float(), zeros=minima)

    def widened(self, format: Format, group_size: int) -> "Matrix":
        """Integers with the same values, in as many bits or more and in groups as small or smaller."""
        offset, scales, zeros = format.middle - self.format.middle, self.scales, self.zeros
        old_groups: Tensor | slice = slice(None)
        if group_size != self.group_size:
            old_groups = replace(self, g_idx=None).groups()[::group_size]
        wide = replace(self, format=format, group_size=group_size, scales=lambda: scales()[:, old_groups])
        if format != self.format:
            wide = replace(wide, widened_from=self.widened_from or self.format.name)
        if self.g_idx and group_size != self.group_size:
            wide = replace(wide, g_idx=lambda: self.groups().argsort(stable=True).argsort() // group_size)
        wide_zeros = None if zeros is None else lambda: zeros()[:, old_groups] + offset
        return replace(wide, decode=lambda stored: self.decode(stored) + offset, zeros=wide_zeros)

    def _cut(self, rows: slice, columns: slice) -> "Matrix":
        def part(side: Callable[[], Tensor], unit: int) -> Callable[[], Tensor]:
            return lambda: side()[rows, slice(None) if unit == PER_CHANNEL else in_units(columns, unit)]

        factors = self.global_scale
        return replace(
            self,
            origin=(self.origin[0] + rows.start, self.origin[1] + columns.start),
            shape=(rows.stop - rows.start, columns.stop - columns.start),
            scales=part(self.scales, self.group_size),
            zeros=part(self.zeros, self.group_size) if self.zeros else None,
            global_scale=part(factors, SUPERBLOCK) if factors and self.format.has_superblocks else factors,
        )


# Given a projection's name and [N, K]; returns None if the checkpoint holds it unquantized.
Reader = Callable[[str, int, int], Matrix | None]


def read_codes(matrices: Sequence[Matrix], device: torch.device) -> Tensor:
    """uint8 [matrices, N, K]."""
    rows, columns = matrices[0].shape
    runs = [
        decode(torch.stack([matrix.read_stored().to(device) for matrix in run]))[:, :rows, :columns]
        for decode, run in itertools.groupby(matrices, lambda matrix: matrix.decode)
    ]
    return (runs[0] if len(runs) == 1 else torch.cat(runs)).contiguous()


def in_one_format(matrices: Sequence[Matrix]) -> list[Matrix] | None:
    """The matrices in a format and group size that holds them all exactly, if there is one."""
    if len({(matrix.format.name, matrix.group_size) for matrix in matrices}) == 1:
        return list(matrices)
    if any(matrix.format.code.is_float for matrix in matrices):
        return None
    group_size = min((matrix.group_size for matrix in matrices if matrix.group_size > 0), default=PER_CHANNEL)
    flat = [matrix.flattened() for matrix in matrices]
    if any(matrix.format.has_minima for matrix in flat):
        if not all(matrix.is_in_order() for matrix in flat):
            return None
        flat = [matrix.widened(matrix.format, group_size).with_minima() for matrix in flat]
    format = max((matrix.format for matrix in flat), key=lambda format: format.bits)
    return [matrix.widened(format, group_size) for matrix in flat]


def usual_group_size(group_size: int, columns: int, format: Format) -> int:
    """One group a row is per channel, whatever size the writer gave it."""
    whole_row = group_size > columns or (group_size == columns and group_size not in format.group_sizes)
    return PER_CHANNEL if whole_row and format.is_integer else group_size


def words_of(fields: slice, bits: int) -> slice:
    """The 32-bit words that hold a run of fields."""
    return in_units(slice(fields.start * bits, fields.stop * bits), 32)


def split_words(words: Tensor, bits: int) -> Tensor:
    """int32 [..., W] to its unsigned fields, the lowest first: uint8 [..., W * 32 / bits or more]."""
    data = words.new_empty(words.shape).copy_(words).view(torch.uint8)
    missing = -data.shape[-1] % bits if 32 % bits else 0
    return split_fields(pad(data, (0, missing)) if missing else data, bits)


@functools.cache
def word_decoder(bits: int, transposed: bool = False) -> Decode:
    return lambda words: split_words(words.mT if transposed else words, bits)
