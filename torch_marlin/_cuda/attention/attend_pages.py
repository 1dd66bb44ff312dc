"""`attend_pages`."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..._runtime.chain import Chain
from ..._runtime.params import Reads
from ..._runtime.spec import Spec
from ..._weights.formats import ceil_div
from ...meta.attention import MAX_HEAD_WIDTH, score_scale, window_of
from ...meta.pages import AttendPages
from ...meta.registry import on_cuda
from ..tensors import aligned
from .decode import ResultsParams, tile_bytes
from .heads import PageSettings, PagesParams
from .wide import attend_wide

_ROWS = 128  # kRows
_RING_TILES = 3 * 4 * 2  # kStages of kStageTiles, for keys and for values


class AttendParams(NamedTuple):
    queries: Reads
    pages: PagesParams
    requests: Reads
    positions: Reads
    results: ResultsParams
    tokens: int
    window: int
    scale: float


@dataclass(frozen=True)
class AttendKernel(Spec):
    source = "attention/attend_pages.cu"
    params = AttendParams
    dynamic_shared = True

    dtype: torch.dtype
    width: int
    group: int
    pages: PageSettings
    shared_bytes: int

    @staticmethod
    def of(dtype: torch.dtype, width: int, group: int, pages: PageSettings) -> "AttendKernel":
        return AttendKernel(dtype, width, group, pages, shared_bytes=_RING_TILES * tile_bytes(width) + 8 * _ROWS)

    @property
    def min_capability(self) -> int:
        return self.pages.min_capability


@on_cuda
def attend_pages(out: Tensor, call: AttendPages) -> None:
    tokens, heads, width = out.shape
    if width > MAX_HEAD_WIDTH or call.distance_bias is not None:
        attend_wide(out, call, window_of(call), score_scale(call), call.sinks)
        return
    key_heads = call.pages.shape[1]
    kernel = AttendKernel.of(out.dtype, width, heads // key_heads, PageSettings.of(call))
    params = AttendParams(
        queries=aligned(call.q),
        pages=PagesParams.of(call),
        requests=call.requests.contiguous(),
        positions=call.positions.contiguous(),
        results=ResultsParams.of(out, call.sinks),
        tokens=tokens,
        window=window_of(call),
        scale=score_scale(call),
    )
    grid = (ceil_div(tokens * kernel.group, _ROWS), key_heads, 1)
    Chain(out.get_device()).launch(kernel, params, grid, (2 * _ROWS, 1, 1), kernel.shared_bytes)
