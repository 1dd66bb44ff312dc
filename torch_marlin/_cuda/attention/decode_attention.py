"""`decode_attention`."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from ...meta.attention import DecodeAttention
from ...meta.registry import on_cuda
from .decode import DecodeKernel, ResultsParams
from .heads import NewTokensParams, RingParams


class RingDecodeParams(NamedTuple):
    fresh: NewTokensParams
    cache: RingParams
    results: ResultsParams
    window: int
    causal: bool
    early: bool
    scale: float


@dataclass(frozen=True)
class RingDecode(DecodeKernel):
    source = "attention/decode_attention.cu"
    params = RingDecodeParams


@on_cuda
def decode_attention(out: Tensor, call: DecodeAttention) -> None:
    cache = RingParams.of(call)
    RingDecode.run(out, call, cache, settled=cache.memory, reach=call.window or cache.capacity)
