"""The kinds of number that a weight is stored as. Each code is held in a uint8."""

import functools
from dataclasses import dataclass

import torch
from torch import Tensor


def check_range(name: str, values: Tensor, largest: int) -> None:
    for value in map(int, values.aminmax() if values.numel() and not values.is_meta else ()):
        if not 0 <= value <= largest:
            raise ValueError(f"{name}: values must lie in 0..{largest}, got {value}")


def join_nibbles(codes: Tensor) -> Tensor:
    """Two neighbouring 4-bit codes to a byte, the even one low."""
    return codes[..., 0::2] | codes[..., 1::2] << 4


def split_nibbles(pairs: Tensor) -> Tensor:
    return torch.stack((pairs & 15, pairs >> 4), -1).flatten(-2)


@dataclass(frozen=True)
class Code:
    """Unsigned integers. The subclasses are floats."""

    name: str  # as `Code` in csrc/formats/layout.cuh
    bits: int
    largest: float
    dtype: torch.dtype = torch.uint8  # in which `pack` takes them too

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

    def to_bytes(self, codes: Tensor) -> Tensor:
        """As files hold them."""
        return join_nibbles(codes) if self.bits == 4 else codes

    def from_bytes(self, data: Tensor) -> Tensor:
        return split_nibbles(data) if self.bits == 4 else data

    def shuffle(self, tiled: Tensor, inverse: bool) -> Tensor:
        """Moves the bits of tiled bytes to where the kernels' decoder reads them."""
        return tiled


class E4m3(Code):
    def values(self, codes: Tensor) -> Tensor:
        return codes.view(self.dtype).float()

    def nearest(self, values: Tensor) -> Tensor:
        return values.clamp_(-self.largest, self.largest).to(self.dtype).view(torch.uint8)

    def check(self, codes: Tensor) -> None:
        if codes.numel() and not codes.is_meta and (codes.view(torch.int8).max() == 0x7F or codes.max() == 0xFF):
            raise ValueError("codes: must be finite, got an E4M3 NaN (0x7F or 0xFF)")


class E2m1(Code):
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


INT4, INT8 = Code("int4", 4, largest=15), Code("int8", 8, largest=255)
E2M1, E4M3 = E2m1("e2m1", 4, largest=6.0), E4m3("e4m3", 8, largest=448.0, dtype=torch.float8_e4m3fn)
