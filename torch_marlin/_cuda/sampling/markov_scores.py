"""One slot's scores in a Markov walk."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..._runtime.params import I64, Reads, Writes
from ..._runtime.spec import Order, Spec
from .choosing import RowsParams

CHUNK_COLUMNS = 128  # kChunk
BLOCK_REQUESTS = 32


class MarkovParams(NamedTuple):
    base: RowsParams
    w1: RowsParams
    w2: RowsParams
    previous: Reads
    previous_stride: I64
    temperatures: Reads
    z: Writes
    summaries: Writes
    requests: int
    columns: int
    rank: int
    w1_rows: int
    slot: int
    w2_is_settled: bool


@dataclass(frozen=True)
class MarkovScores(Spec):
    source = "sampling/markov_scores.cu"
    params = MarkovParams

    dtype: torch.dtype
    tensor_cores: bool

    @staticmethod
    def of(tensor_core_dtype: torch.dtype | None) -> "MarkovScores":
        return MarkovScores(tensor_core_dtype or torch.float16, tensor_core_dtype is not None)

    @staticmethod
    def for_tables(w1: Tensor, w2: Tensor) -> "MarkovScores":
        aligned = all(table.stride(1) == 1 and table.stride(0) % 8 == table.data_ptr() % 16 == 0 for table in (w1, w2))
        fits = aligned and w1.dtype == w2.dtype != torch.float32 and w1.shape[1] % 32 == 0
        return MarkovScores.of(w1.dtype if fits else None)

    def order(self, params: MarkovParams) -> Order:
        return Order(early=(params.w2.data,), releases_first=True) if params.w2_is_settled else Order()
