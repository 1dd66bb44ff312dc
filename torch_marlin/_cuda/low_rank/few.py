"""The sizes of csrc/low_rank/few.cuh."""

from ..._runtime.target import Target
from ..._weights.formats import ceil_div

THREADS = 256
COLUMNS = 256
MAX_RANK = 64
TOKENS = 8
REGISTERS = 64  # so that a block fits an SM beside those of a few-token product
TERMS_BYTES = 4 * TOKENS * (8 * 17 + MAX_RANK)
_TILE_RANKS = 16


def plan_stage(target: Target, columns: int, other_rows: int, other_bytes: int) -> tuple[int, int]:
    """The columns that a stage holds, and the block's shared bytes. other_rows: the tokens and the norm's weight."""
    rows = _TILE_RANKS + other_rows
    most = ((target.shared_bytes - other_bytes) // (2 * rows) - 8) // 32 * 32
    span = ceil_div(columns, 32 * ceil_div(columns, most)) * 32
    return span, other_bytes + 2 * rows * (span + 8)
