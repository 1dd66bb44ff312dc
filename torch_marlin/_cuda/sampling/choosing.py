"""What the kernels that choose from rows of scores share. See csrc/sampling/choosing.cuh and verdict.cuh."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from ..._runtime.params import I64, FloatType, Reads, Writes, float_type
from ..._runtime.spec import Order, Spec
from ..._weights.formats import ceil_div
from ..tensors import contiguous

THREADS = 256  # kThreads
BLOCK = (THREADS, 1, 1)
_CHUNK_COLUMNS = 4096

Verdict = tuple[Tensor, Tensor, Tensor]


@dataclass(frozen=True)
class Choosing(Spec):
    """These kernels are short, and read nothing early, so each lets the next one start at once."""

    def order(self, params: Any) -> Order:
        return Order(releases_first=True)


class RowsParams(NamedTuple):
    data: Reads = None
    outer_stride: I64 = 0
    inner_stride: I64 = 0
    column_stride: I64 = 0
    inner: int = 1
    type: FloatType = 0

    @staticmethod
    def of(tensor: Tensor | None) -> "RowsParams":
        """For two or three dimensions."""
        if tensor is None:
            return RowsParams()
        inner, inner_stride = (tensor.shape[1], tensor.stride(1)) if tensor.dim() == 3 else (1, 0)
        return RowsParams(
            data=tensor,
            outer_stride=tensor.stride(0),
            inner_stride=inner_stride,
            column_stride=tensor.stride(-1),
            inner=inner,
            type=float_type(tensor),
        )


class VerdictParams(NamedTuple):
    drafts: Reads
    verify_lens: Reads
    num_accepted: Writes
    bonus: Writes
    tokens: Writes
    slots: int

    @staticmethod
    def of(out: Verdict, drafts: Tensor, verify_lens: Tensor | None) -> "VerdictParams":
        num_accepted, bonus, tokens = out
        return VerdictParams(
            drafts=drafts.contiguous(),
            verify_lens=contiguous(verify_lens),
            num_accepted=num_accepted,
            bonus=bonus,
            tokens=tokens,
            slots=drafts.shape[1],
        )


class Chunks(NamedTuple):
    """A row of `columns`, cut into at most THREADS chunks."""

    columns: int
    size: int
    number: int

    @staticmethod
    def of(columns: int) -> "Chunks":
        size = _CHUNK_COLUMNS * ceil_div(columns, _CHUNK_COLUMNS * THREADS)
        return Chunks(columns, size, ceil_div(columns, size))
