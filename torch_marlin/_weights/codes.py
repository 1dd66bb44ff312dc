"""The kinds of number that a weight is stored as. Each code is held in a uint8."""

import functools
import struct
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

_IQ4_VALUES = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)  # llama.cpp's


def check_range(name: str, values: Tensor, largest: int, least: int = 0) -> None:
    for value in map(int, values.aminmax() if values.numel() and not values.is_meta else ()):
        if not least <= value <= largest:
            raise ValueError(f"{name}: values must lie in {least}..{largest}, got {value}")


def join_nibbles(codes: Tensor) -> Tensor:
    """Two neighbouring 4-bit codes to a byte, the even one low."""
    return codes[..., 0::2] | codes[..., 1::2] << 4


def split_nibbles(pairs: Tensor) -> Tensor:
    return torch.stack((pairs & 15, pairs >> 4), -1).flatten(-2)


def join_fields(fields: Tensor, bits: int) -> Tensor:
    """The bytes of a stream of fields without gaps, the first one lowest. There must be a multiple of 8."""
    if bits in (4, 8):
        return join_nibbles(fields) if bits == 4 else fields
    eights = fields.unflatten(-1, (-1, 8))
    data = eights.new_zeros(*eights.shape[:-1], bits)
    for index, field in enumerate(eights.unbind(-1)):
        byte, shift = divmod(index * bits, 8)
        data[..., byte] |= field << shift
        if shift + bits > 8:
            data[..., byte + 1] |= field >> (8 - shift)
    return data.flatten(-2)


def split_fields(data: Tensor, bits: int) -> Tensor:
    """The inverse of `join_fields`. Bytes after the last whole eight fields are dropped."""
    if bits in (4, 8):
        return split_nibbles(data) if bits == 4 else data
    eights = data.shape[-1] // bits
    data = data[..., : eights * bits].unflatten(-1, (eights, bits))
    fields = []
    for index in range(8):
        byte, shift = divmod(index * bits, 8)
        fields.append(data[..., byte] >> shift)
        if shift + bits > 8:
            fields[-1] |= data[..., byte + 1] << (8 - shift)
    return torch.stack(fields, -1).flatten(-2) & (2**bits - 1)


def planes_of(bits: int) -> list[tuple[int, int]]:
    """A code of fewer than 8 bits is cut into planes, from its low end: each one's width, and its lowest bit."""
    return [(width, bits // (2 * width) * 2 * width) for width in (4, 2, 1) if bits & width]


@dataclass(frozen=True)
class Code:
    """Unsigned integers. The subclasses stand for other values."""

    name: str  # as `Code` in csrc/formats/layout.cuh
    bits: int
    largest: float
    dtype: torch.dtype = torch.uint8  # in which `pack` takes them too

    is_float: ClassVar[bool] = False

    def values(self, codes: Tensor) -> Tensor:
        """A fresh float32 tensor; integers still with their zero point."""
        return codes.float()

    def nearest(self, values: Tensor) -> Tensor:
        """It may overwrite `values`."""
        byte = torch.int8 if self.bits < 8 else torch.uint8  # a CPU converts to signed bytes several times as fast
        return values.round_().clamp_(0, self.largest).to(byte).view(torch.uint8)

    def check(self, codes: Tensor) -> None:
        if self.bits < 8:
            check_range("codes", codes, 2**self.bits - 1)

    def shuffle(self, tiled: Tensor, inverse: bool) -> Tensor:
        """Moves the bits of tiled bytes to where the kernels' decoder reads them."""
        return tiled


class Table(Code):
    """Indexes of sixteen integers, which lie closest together around zero."""

    def values(self, codes: Tensor) -> Tensor:
        # A tensor of the table would be copied to the device, which a CUDA graph cannot record.
        low, high = struct.unpack("<2q", struct.pack("16b", *_IQ4_VALUES))
        return (torch.where(codes < 8, low, high) >> 8 * (codes & 7)).to(torch.int8).float()

    def nearest(self, values: Tensor) -> Tensor:
        return torch.bucketize(values.contiguous(), _iq4_bounds(values.device), out_int32=True).to(torch.uint8)


@functools.cache
def _iq4_bounds(device: torch.device) -> Tensor:
    table = torch.tensor(_IQ4_VALUES, dtype=torch.float32, device=device)
    return (table[:-1] + table[1:]) / 2


class E4m3(Code):
    is_float = True

    def values(self, codes: Tensor) -> Tensor:
        return codes.view(self.dtype).float()

    def nearest(self, values: Tensor) -> Tensor:
        return values.clamp_(-self.largest, self.largest).to(self.dtype).view(torch.uint8)

    def check(self, codes: Tensor) -> None:
        if codes.numel() and not codes.is_meta and (codes.view(torch.int8).max() == 0x7F or codes.max() == 0xFF):
            raise ValueError("codes: must be finite, got an E4M3 NaN (0x7F or 0xFF)")


class E2m1(Code):
    is_float = True

    def values(self, codes: Tensor) -> Tensor:
        wide = codes.to(torch.int16)  # its bits, placed as those of a float16, read 2^-14 of its value
        return ((wide & 8) << 12 | (wide & 7) << 9).view(torch.float16).float().mul_(2.0**14)

    def nearest(self, values: Tensor) -> Tensor:
        # Its steps are 0.5 below 2, 1 below 4, then 2. Rounding the code sends ties to even codes.
        sign = values.signbit().to(torch.uint8) << 3
        size = values.abs_()
        code = torch.minimum(torch.minimum(size * 2, size + 2), size / 2 + 4)
        return code.round_().clamp_(max=7).to(torch.uint8) | sign

    def shuffle(self, tiled: Tensor, inverse: bool) -> Tensor:
        index = tiled.contiguous().view(torch.uint16).int()
        return _e2m1_table(tiled.device, inverse).index_select(0, index.flatten()).view(torch.uint8).view(tiled.shape)


@functools.cache
def _e2m1_table(device: torch.device, inverse: bool) -> Tensor:
    """Four nibbles to the places that `LaneWeights::place` reads them from."""
    source = torch.arange(1 << 16, dtype=torch.int32, device=device)
    table = torch.zeros_like(source)
    for nibble, (sign, low) in enumerate(((15, 6), (12, 3), (13, 0), (14, 9))):
        code = source >> 4 * nibble
        table |= (code >> 3 & 1) << sign | (code & 7) << low
    return (table.argsort() if inverse else table).to(torch.int16)


INTEGERS = {bits: Code(f"int{bits}", bits, largest=2**bits - 1) for bits in (2, 3, 4, 5, 6, 8)}
IQ4 = Table("iq4", 4, largest=127)
E2M1 = E2m1("e2m1", 4, largest=6.0)
E4M3 = E4m3("e4m3", 8, largest=448.0, dtype=torch.float8_e4m3fn)
