"""What every reader produces, and how it becomes a packed weight."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from .._weights.formats import PER_CHANNEL, Format, in_units
from .._weights.plain import Plain, check_codes, checked_plain, split_nibbles
from .._weights.weight import QuantizedWeight, build
from .files import CPU


@dataclass(frozen=True)
class Matrix:
    """One quantized projection whose tensors have been checked but not read. They are as `pack` takes them."""

    name: str
    format: Format
    group_size: int
    shape: tuple[int, int]
    codes: Callable[[torch.device, slice, slice], Tensor]  # of these rows and columns, which start at multiples of 16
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

    def read_codes(self, device: torch.device) -> Tensor:
        (top, left), (rows, columns) = self.origin, self.shape
        return self.codes(device, slice(top, top + rows), slice(left, left + columns))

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

    def _cut(self, origin: tuple[int, int], shape: tuple[int, int], sides: tuple[slice, slice]) -> "Matrix":
        scales, zeros = self.scales, self.zeros
        cut_zeros = None if zeros is None else lambda: zeros()[sides]
        return replace(self, origin=origin, shape=shape, scales=lambda: scales()[sides], zeros=cut_zeros)


# Given a projection's name and [N, K]; returns None if the checkpoint holds it unquantized.
Reader = Callable[[str, int, int], Matrix | None]


def usual_group_size(group_size: int, columns: int, format: Format) -> int:
    """One group a row is per channel, whatever size the writer gave it."""
    whole_row = group_size > columns or (group_size == columns and group_size not in format.group_sizes)
    return PER_CHANNEL if whole_row and format.is_integer else group_size


def split_words(words: Tensor, bits: int) -> Tensor:
    """int32 [..., W] to its unsigned fields, the lowest first: uint8 [..., W * 32 / bits]."""
    fields = words.new_empty(words.shape).copy_(words).view(torch.uint8)
    return fields if bits == 8 else split_nibbles(fields)


def check_alike(matrices: Sequence[Matrix]) -> None:
    first = matrices[0]
    for matrix in matrices:
        if (matrix.format, matrix.group_size) != (first.format, first.group_size):
            raise ValueError(
                f"{matrix.name}: must be {first.format.name} with group size {first.group_size}, like {first.name} "
                f"with which it is fused; got {matrix.format.name} with group size {matrix.group_size}"
            )


def _side_tensors(matrices: Sequence[Matrix], experts: int) -> Plain:
    """Everything but the codes, which a tensor without storage stands in for."""
    first = matrices[0]
    (rows, columns), halves = first.shape, len(matrices) // experts
    scales = torch.stack([matrix.scales() for matrix in matrices])
    zeros = g_idx = global_scale = None
    if any(matrix.zeros for matrix in matrices):
        middle = torch.full_like(scales[0], 2 ** (first.format.bits - 1), dtype=torch.uint8)
        zeros = torch.stack([matrix.zeros() if matrix.zeros else middle for matrix in matrices])
        zeros = None if (zeros == middle).all() else zeros.view(experts, halves * rows, -1)
    if any(matrix.g_idx for matrix in matrices):
        g_idx = torch.stack([matrix.groups() for matrix in matrices]).view(experts, halves, columns).squeeze(1)
    if first.global_scale:
        by_matrix = [matrix.global_scale().reshape(()) for matrix in matrices if matrix.global_scale]
        global_scale = torch.stack(by_matrix).view(experts, halves)
    codes = torch.zeros((), dtype=torch.uint8, device=CPU).expand(experts, halves * rows, columns)
    scales = scales.view(experts, halves * rows, -1)
    return checked_plain(codes, scales, first.format, first.group_size, zeros, g_idx, global_scale)


def _source(matrices: Sequence[Matrix], sides: Plain, device: torch.device) -> Callable[[slice], Plain]:
    halves = len(matrices) // len(sides.codes)

    def read(part: slice) -> Plain:
        codes = torch.stack(
            [matrix.read_codes(device) for matrix in matrices[halves * part.start : halves * part.stop]]
        )
        if not codes.is_meta:
            check_codes(codes, sides.format)
        plain = replace(sides.select(part), codes=codes.view(-1, *sides.codes.shape[1:]))
        return plain.map(lambda tensor: tensor.to(device))

    return read


def pack_matrices(matrices: Sequence[Matrix], experts: int | None, device: torch.device) -> QuantizedWeight:
    """One matrix, one for each expert, or each expert's gate and up in turn. Reads a few experts' codes at a time."""
    try:
        sides = _side_tensors(matrices, experts or 1)
        shape = sides.codes.shape if experts else sides.codes.shape[1:]
        return build(_source(matrices, sides, device), sides.layout(len(matrices) > (experts or 1)), shape, device)
    except ValueError as error:
        for matrix in matrices if len(matrices) > 1 else ():
            pack_matrices([matrix], None, device)  # raises for the one at fault
        raise ValueError(f"{matrices[0].name}: {error}") from None


def expand_matrix(matrix: Matrix, device: torch.device) -> Tensor:
    """float32 [N, K], for the small projections that stay unpacked, such as a router."""
    try:
        return _source([matrix], _side_tensors([matrix], 1), device)(slice(0, 1)).dequantize()[0]
    except ValueError as error:
        raise ValueError(f"{matrix.name}: {error}") from None
