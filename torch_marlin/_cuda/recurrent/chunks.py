"""`gated_recurrence`'s long runs, on the tensor cores. See csrc/recurrent/chunks.cuh."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..._runtime.chain import Chain
from ..._runtime.params import Writes
from ..._runtime.spec import Spec
from ..._weights.formats import ceil_div
from .inputs import FloatsParams, RecurrenceParams, TokensParams
from .runs import RunsParams

MAX_CHUNK_KEY_WIDTH = 128  # a warp's share of a wider state would spill
_CHUNK_TOKENS = 16
_WARPS = 4
_COLUMNS = 64
_STAGES = 3


class ChunksParams(NamedTuple):
    runs: RunsParams
    tables: Writes
    heads: int
    group: int
    most_logged: int


class TablesParams(NamedTuple):
    chunks: ChunksParams
    q: TokensParams
    k: TokensParams
    dt: TokensParams
    beta: TokensParams
    a_log: FloatsParams
    dt_bias: FloatsParams


class ScanParams(NamedTuple):
    chunks: ChunksParams
    q: TokensParams
    k: TokensParams
    v: TokensParams
    skip: FloatsParams
    states: Writes
    folded: Writes
    out: Writes
    value_width: int


@dataclass(frozen=True)
class ChunkTables(Spec):
    source = "recurrent/chunk_tables.cu"
    params = TablesParams

    dtype: torch.dtype
    key_width: int
    corrects: bool
    table_floats: int


@dataclass(frozen=True)
class ScanChunks(Spec):
    source = "recurrent/scan_chunks.cu"
    params = ScanParams
    dynamic_shared = True

    dtype: torch.dtype
    key_width: int
    corrects: bool
    table_floats: int
    shared_bytes: int


class ChunkKernels(NamedTuple):
    tables: ChunkTables
    scan: ScanChunks

    @staticmethod
    def of(dtype: torch.dtype, key_width: int, corrects: bool) -> "ChunkKernels":
        table_rows = 4 + _CHUNK_TOKENS + (_CHUNK_TOKENS if corrects else 1)
        settings = (dtype, key_width, corrects, table_rows * _CHUNK_TOKENS)
        token_bytes = 2 * (2 * (key_width + 8) + _COLUMNS + 8) + 4 * table_rows
        return ChunkKernels(ChunkTables(*settings), ScanChunks(*settings, _STAGES * _CHUNK_TOKENS * token_bytes))

    def launch(self, chain: Chain, given: RecurrenceParams, out: Tensor) -> None:
        """After the kernel that took `given`."""
        tokens, heads, value_width = out.shape
        count = tokens // _CHUNK_TOKENS + given.runs.runs
        tables = chain.empty(out, count, heads, self.tables.table_floats, dtype=torch.float32)
        chunks = ChunksParams(given.runs, tables, heads, given.group, most_logged=given.log_rows // 2)
        block = (32 * _WARPS, 1, 1)
        first = TablesParams(chunks, given.q, given.k, given.dt, given.beta, given.a_log, given.dt_bias)
        chain.launch(self.tables, first, (count, ceil_div(heads, _WARPS), 1), block)
        second = ScanParams(chunks, given.q, given.k, given.v, given.skip, given.states, given.folded, out, value_width)
        blocks = given.runs.runs * heads * ceil_div(value_width, _COLUMNS)
        chain.launch(self.scan, second, (blocks, 1, 1), block, self.scan.shared_bytes)
