"""Drawing one slot's tokens in a Markov walk."""

from dataclasses import dataclass
from typing import NamedTuple

from ..._runtime.params import Reads, Writes
from .choosing import THREADS, Choosing

PIECE_COLUMNS = 8 * THREADS  # of a block that writes probabilities


class DrawParams(NamedTuple):
    scores: Reads
    summaries: Reads
    uniforms: Reads
    temperatures: Reads
    greedy_mask: Reads
    tokens: Writes
    q: Writes
    slots: int
    columns: int
    chunk_columns: int
    chunks: int
    q_columns: int


@dataclass(frozen=True)
class DrawTokens(Choosing):
    source = "sampling/draw_tokens.cu"
    params = DrawParams
