"""Ending a factor's gradient, for the experts that have more positions than one block takes."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from ..._runtime.chain import Chain
from ..._runtime.params import Reads
from ..._runtime.spec import Spec
from ..._weights.formats import ceil_div
from ..routing.tables import Tables
from .factor import FactorOutParams, FactorParams, describe, describe_out

_THREADS, _BLOCK_RANKS = 256, 4


class LaterParams(NamedTuple):
    out: FactorOutParams
    later: FactorParams
    extents: Reads


@dataclass(frozen=True)
class AddLaterRuns(Spec):
    source = "low_rank/add_later_runs.cu"
    params = LaterParams


def add_later_runs(chain: Chain, out: Tensor, later: Tensor, tables: Tables) -> None:
    experts, rank, width = out.shape
    grid = (ceil_div(width, 4 * _THREADS), experts, ceil_div(rank, _BLOCK_RANKS))
    chain.launch(
        AddLaterRuns(), LaterParams(describe_out(out), describe(later), tables.extents), grid, (_THREADS, 1, 1)
    )
