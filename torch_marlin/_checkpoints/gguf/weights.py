"""A GGUF tensor as floats, or as the codes and scales of one of our formats where that holds it exactly."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import gguf
import torch
from torch import Tensor

from ..._weights.formats import FORMATS
from ..files import CPU
from ..matrix import Matrix

Type = gguf.GGMLQuantizationType
GROUP = 32  # of all the types that are kept


def _halves(data: Tensor) -> Tensor:
    """Byte j of a group holds its columns j and j + 16."""
    return torch.cat((data & 15, data >> 4), -1)


def _first_half_float(blocks: Tensor) -> Tensor:
    return blocks[..., :2].contiguous().view(torch.float16)


def _q5_codes(blocks: Tensor) -> Tensor:
    fifth_bits = blocks[..., 2:6, None] >> torch.arange(8, dtype=torch.uint8, device=CPU) & 1
    return (_halves(blocks[..., 6:]) | fifth_bits.flatten(-2) << 4) + (128 - 16)


def _through_table(data: Tensor) -> Tensor:
    table = torch.tensor(gguf.quants.IQ4_NL.kvalues, device=CPU) + 128
    return table.to(torch.uint8)[_halves(data).long()]


def _iq4_xs_scales(blocks: Tensor) -> Tensor:
    """A half-precision float for the block, times six bits for each group."""
    high = (blocks[..., 2:4, None] >> torch.arange(0, 8, 2, dtype=torch.uint8, device=CPU) & 3).flatten(-2)
    low = torch.stack((blocks[..., 4:8] & 15, blocks[..., 4:8] >> 4), -1).flatten(-2)
    return _first_half_float(blocks).float() * ((low | high << 4).float() - 32)


class _Kept(NamedTuple):
    """Both functions take a type's blocks [..., bytes]."""

    format: str
    codes: Callable[[Tensor], Tensor]
    scales: Callable[[Tensor], Tensor] = _first_half_float


KEPT = {
    Type.Q4_0: _Kept("int4", lambda blocks: _halves(blocks[..., 2:])),
    Type.Q8_0: _Kept("int8", lambda blocks: blocks[..., 2:] ^ 128),
    Type.MXFP4: _Kept("mxfp4", lambda blocks: _halves(blocks[..., 1:]), lambda blocks: blocks[..., :1]),
    Type.Q5_0: _Kept("int8", _q5_codes),
    Type.IQ4_NL: _Kept("int8", lambda blocks: _through_table(blocks[..., 2:])),
    Type.IQ4_XS: _Kept("int8", lambda blocks: _through_table(blocks[..., 8:].unflatten(-1, (8, 16))), _iq4_xs_scales),
}
FLOATS = (Type.F32, Type.F16, Type.BF16)


def _as_they_are(codes: Tensor) -> Tensor:
    return codes


@dataclass(frozen=True)
class Weight:
    name: str
    type: Any  # a `Type`
    data: Any  # the file's own array, with a row's bytes last if it is quantized
    row_order: Tensor | None = None
    column_order: Tensor | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        block, block_bytes = gguf.GGML_QUANT_SIZES[self.type]
        *lead, last = self.data.shape
        return (*lead, last * self.data.itemsize // block_bytes * block)

    def __getitem__(self, index: int | slice) -> "Weight":
        """Along its first dimension, before any reordering."""
        return replace(self, data=self.data[index])

    def check_readable(self) -> None:
        try:
            gguf.dequantize(self.data.reshape(-1, self.data.shape[-1])[:1], self.type)
        except NotImplementedError:
            raise ValueError(
                f"{self.name}: must be of a type that the gguf package decodes, got {self.type.name}"
            ) from None

    def _ordered(self, values: Tensor, columns_each: int = 1) -> Tensor:
        if self.row_order is not None:
            values = values[self.row_order]
        return values if self.column_order is None else values[:, self.column_order[::columns_each] // columns_each]

    def floats(self) -> Tensor:
        """float32."""
        return self._ordered(torch.tensor(gguf.dequantize(self.data, self.type), device=CPU))

    def _keeps_groups(self) -> bool:
        if self.column_order is None:
            return True
        groups = self.column_order.view(-1, GROUP) // GROUP
        return bool((groups == groups[:, :1]).all())

    def matrix(self) -> Matrix | None:
        if self.type not in KEPT or len(self.shape) != 2 or not self._keeps_groups():
            return None
        kept = KEPT[self.type]

        def blocks() -> Tensor:
            return torch.tensor(self.data, device=CPU).unflatten(1, (-1, gguf.GGML_QUANT_SIZES[self.type][1]))

        def codes(rows: slice, columns: slice) -> Tensor:
            return self._ordered(kept.codes(blocks()).flatten(1))[rows, columns]

        def scales() -> Tensor:
            return self._ordered(kept.scales(blocks()).flatten(1), GROUP).clone()

        rows, columns = self.shape
        return Matrix(self.name, FORMATS[kept.format], GROUP, (rows, columns), codes, _as_they_are, scales)
