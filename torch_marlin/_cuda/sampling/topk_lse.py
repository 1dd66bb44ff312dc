"""`topk_lse`."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from ..._runtime.chain import Chain
from ..._runtime.params import Reads, Writes
from ...meta.registry import on_cuda
from .choosing import BLOCK, Choosing, Chunks, RowsParams
from .summarize_rows import summarize_rows


class TopkParams(NamedTuple):
    logits: RowsParams
    summaries: Reads
    kept: Writes
    values: Writes
    ids: Writes
    lse: Writes
    columns: int
    chunk_columns: int
    chunks: int
    k: int
    merging: bool


@dataclass(frozen=True)
class TopkLse(Choosing):
    source = "sampling/topk_lse.cu"
    params = TopkParams


@on_cuda
def topk_lse(out: tuple[Tensor, Tensor, Tensor], logits: Tensor, k: int, valid_vocab: int | None = None) -> None:
    values, ids, lse = out
    logits = logits if logits.dim() == 3 else logits.reshape(-1, logits.shape[-1])
    chain, chunks = Chain(logits.get_device()), Chunks.of(valid_vocab or logits.shape[-1])
    summaries = summarize_rows(chain, logits, chunks, with_mass=True)
    rows = len(summaries)
    params = TopkParams(
        logits=RowsParams.of(logits),
        summaries=summaries,
        kept=summaries.new_empty(rows, k, chunks.number),
        values=values,
        ids=ids,
        lse=lse,
        columns=chunks.columns,
        chunk_columns=chunks.size,
        chunks=chunks.number,
        k=k,
        merging=False,
    )
    chain.launch(TopkLse(), params, (rows, chunks.number, 1), BLOCK)
    chain.launch(TopkLse(), params._replace(merging=True), (rows, 1, 1), BLOCK)
