"""Between PEFT's layout of b and the kernels'."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from ..._runtime.chain import Chain
from ..._runtime.params import FloatType, Reads, Writes, float_type
from ..._runtime.spec import Spec
from ..._weights.formats import ceil_div

_SIDE = 64


class TransposeParams(NamedTuple):
    source: Reads
    out: Writes
    source_type: FloatType
    out_type: FloatType
    rows: int
    columns: int
    source_has_halves: bool
    out_has_halves: bool


@dataclass(frozen=True)
class TransposeFactor(Spec):
    source = "low_rank/transpose_factor.cu"
    params = TransposeParams


def transpose_factor(
    chain: Chain, out: Tensor, source: Tensor, source_has_halves: bool = False, out_has_halves: bool = False
) -> None:
    rows, columns = source.shape
    params = TransposeParams(
        source=source.contiguous(),
        out=out,
        source_type=float_type(source),
        out_type=float_type(out),
        rows=rows,
        columns=columns,
        source_has_halves=source_has_halves,
        out_has_halves=out_has_halves,
    )
    grid = (ceil_div(columns, _SIDE), ceil_div(rows, _SIDE), 1)
    chain.launch(TransposeFactor(), params, grid, (256, 1, 1))
