"""Changing the type of a run of floats."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from ..._runtime.chain import Chain
from ..._runtime.params import I64, FloatType, Reads, Writes, float_type
from ..._runtime.spec import Spec
from ..._weights.formats import ceil_div

_BLOCK_FLOATS = 4096


class ConvertParams(NamedTuple):
    source: Reads
    out: Writes
    length: I64
    source_type: FloatType
    out_type: FloatType


@dataclass(frozen=True)
class ConvertFloats(Spec):
    source = "low_rank/convert_floats.cu"
    params = ConvertParams


def convert_floats(chain: Chain, out: Tensor, source: Tensor) -> None:
    params = ConvertParams(source.contiguous(), out, out.numel(), float_type(source), float_type(out))
    chain.launch(ConvertFloats(), params, (ceil_div(out.numel(), _BLOCK_FLOATS), 1, 1), (256, 1, 1))
