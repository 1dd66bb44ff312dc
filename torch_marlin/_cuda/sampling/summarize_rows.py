"""The first pass over vocabulary-wide rows."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..._runtime.chain import Chain
from ..._runtime.params import Writes
from .choosing import BLOCK, Choosing, Chunks, RowsParams


class SummarizeParams(NamedTuple):
    scores: RowsParams
    summaries: Writes
    columns: int
    chunk_columns: int
    with_mass: bool


@dataclass(frozen=True)
class SummarizeRows(Choosing):
    source = "sampling/summarize_rows.cu"
    params = SummarizeParams


def summarize_rows(chain: Chain, scores: Tensor, chunks: Chunks, with_mass: bool) -> Tensor:
    rows = scores.shape[:-1].numel()
    summaries = scores.new_empty(rows, chunks.number, 2, dtype=torch.int64)
    params = SummarizeParams(
        scores=RowsParams.of(scores),
        summaries=summaries,
        columns=chunks.columns,
        chunk_columns=chunks.size,
        with_mass=with_mass,
    )
    chain.launch(SummarizeRows(), params, (rows, chunks.number, 1), BLOCK)
    return summaries
