"""What every reader produces."""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from .._weights.codes import split_nibbles
from .._weights.formats import PER_CHANNEL, Format, in_units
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
    stored: Callable[[slice, slice], Tensor]  # on the CPU: what holds these rows and columns, from multiples of 16
    decode: Decode
    scales: Callable[[], Tensor]
    zeros: Callable[[], Tensor] | None = None
    g_idx: Callable[[], Tensor] | None = None
    global_scale: Callable[[], Tensor] | None = None
    origin: tuple[int, int] = (0, 0)  # the row and column of the stored matrix at which this one starts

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
        return self._cut((rows.start, 0), (rows.stop - rows.start, self.shape[1]), (rows, slice(None)))

    def with_columns(self, columns: slice) -> "Matrix":
        """They must be whole groups, and in order."""
        groups = slice(None) if self.group_size == PER_CHANNEL else in_units(columns, self.group_size)
        part = self._cut((0, columns.start), (self.shape[0], columns.stop - columns.start), (slice(None), groups))
        return replace(part, g_idx=None)

    def widened(self, format: Format, group_size: int) -> "Matrix":
        """Integers with the same values, in as many bits or more and in groups as small or smaller."""
        offset, scales, zeros = 2 ** (format.bits - 1) - 2 ** (self.format.bits - 1), self.scales, self.zeros
        old_groups: Tensor | slice = slice(None)
        if group_size != self.group_size:
            old_groups = replace(self, g_idx=None).groups()[::group_size]
        wide = replace(self, format=format, group_size=group_size, scales=lambda: scales()[:, old_groups])
        if self.g_idx and group_size != self.group_size:
            wide = replace(wide, g_idx=lambda: self.groups().argsort(stable=True).argsort() // group_size)
        wide_zeros = None if zeros is None else lambda: zeros()[:, old_groups] + offset
        return replace(wide, decode=lambda stored: self.decode(stored) + offset, zeros=wide_zeros)

    def _cut(self, origin: tuple[int, int], shape: tuple[int, int], sides: tuple[slice, slice]) -> "Matrix":
        scales, zeros = self.scales, self.zeros
        cut_zeros = None if zeros is None else lambda: zeros()[sides]
        origin = (self.origin[0] + origin[0], self.origin[1] + origin[1])
        return replace(self, origin=origin, shape=shape, scales=lambda: scales()[sides], zeros=cut_zeros)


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
    if not all(matrix.format.is_integer for matrix in matrices):
        return None
    format = max((matrix.format for matrix in matrices), key=lambda format: format.bits)
    group_size = min((matrix.group_size for matrix in matrices if matrix.group_size > 0), default=PER_CHANNEL)
    return [matrix.widened(format, group_size) for matrix in matrices]


def usual_group_size(group_size: int, columns: int, format: Format) -> int:
    """One group a row is per channel, whatever size the writer gave it."""
    whole_row = group_size > columns or (group_size == columns and group_size not in format.group_sizes)
    return PER_CHANNEL if whole_row and format.is_integer else group_size


def split_words(words: Tensor, bits: int) -> Tensor:
    """int32 [..., W] to its unsigned fields, the lowest first: uint8 [..., W * 32 / bits]."""
    fields = words.new_empty(words.shape).copy_(words).view(torch.uint8)
    return fields if bits == 8 else split_nibbles(fields)


@functools.cache
def word_decoder(bits: int, transposed: bool = False) -> Decode:
    return lambda words: split_words(words.mT if transposed else words, bits)
