"""`prepare_attention`."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from ..._runtime.chain import Chain
from ..._runtime.params import Reads, Writes
from ..._runtime.spec import Spec
from ...meta.attention import PrepareAttention
from ...meta.registry import on_cuda
from ..tensors import contiguous
from .heads import HeadSettings, NewTokensParams, RingParams


class PrepareParams(NamedTuple):
    fresh: NewTokensParams
    cache: RingParams
    lengths: Reads
    cache_rows: Reads
    queries: Writes
    keys: Writes


@dataclass(frozen=True)
class PrepareKernel(Spec):
    source = "attention/prepare_attention.cu"
    params = PrepareParams

    heads: HeadSettings


@on_cuda
def prepare_attention(out: tuple[Tensor, Tensor], call: PrepareAttention) -> None:
    params = PrepareParams(
        fresh=NewTokensParams.of(call),
        cache=RingParams.of(call),
        lengths=contiguous(call.lengths),
        cache_rows=contiguous(call.cache_rows),
        queries=out[0],
        keys=out[1],
    )
    grid = (call.q.shape[:2].numel(), 1, 1)
    Chain(call.q.get_device()).launch(PrepareKernel(HeadSettings.of(call)), params, grid, (128, 1, 1))
