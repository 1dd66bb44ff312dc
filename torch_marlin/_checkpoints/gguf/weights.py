"""A GGUF tensor as floats, or as the codes and scales of the format of ours that holds it exactly."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import gguf
import torch
from torch import Tensor

from ..._weights.formats import FORMATS, SUPERBLOCK
from ..files import CPU
from ..matrix import Matrix
from .blocks import KEPT, Field, Type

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
        if self.type not in (known := (*FLOATS, *KEPT)):
            names = ", ".join(each.name for each in known)
            raise ValueError(f"{self.name}: its type must be one of {names}, got {self.type.name}")

    def _ordered(self, values: Tensor, columns_each: int = 1) -> Tensor:
        if self.row_order is not None:
            values = values[self.row_order]
        return values if self.column_order is None else values[:, self.column_order[::columns_each] // columns_each]

    def floats(self) -> Tensor:
        """float32."""
        return self._ordered(torch.tensor(gguf.dequantize(self.data, self.type), device=CPU))

    def _keeps_runs(self, length: int) -> bool:
        if self.column_order is None:
            return True
        runs = self.column_order.view(-1, length) // length
        return bool((runs == runs[:, :1]).all())

    def _blocks(self) -> Tensor:
        return torch.tensor(self.data, device=CPU).unflatten(1, (-1, gguf.GGML_QUANT_SIZES[self.type][1]))

    def _read(self, field: Field, columns_each: int) -> Tensor:
        return self._ordered(field(self._blocks()).flatten(1), columns_each).contiguous()

    def _superblock_scales(self, field: Field) -> Tensor:
        return self._ordered(field(self._blocks()).repeat_interleave(2, 1), SUPERBLOCK)

    def matrix(self) -> Matrix | None:
        if self.type not in KEPT or len(self.shape) != 2:
            return None
        kept = KEPT[self.type]
        format = FORMATS[kept.format]
        if not (self._keeps_runs(kept.group_size) and self._keeps_runs(format.column_unit(kept.group_size))):
            return None
        rows, columns = self.shape
        return Matrix(
            self.name,
            format,
            kept.group_size,
            (rows, columns),
            stored=lambda n, k: self._read(kept.codes, 1)[n, k],
            decode=_as_they_are,
            scales=partial(self._read, kept.scales, kept.group_size),
            zeros=partial(self._read, kept.minima, kept.group_size) if kept.minima else None,
            global_scale=partial(self._superblock_scales, kept.factors) if kept.factors else None,
            widened_from=self.type.name if kept.is_widened else None,
        )
