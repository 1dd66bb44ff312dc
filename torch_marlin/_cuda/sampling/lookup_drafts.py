"""`lookup_drafts`."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from ..._runtime.chain import Chain
from ..._runtime.params import I64, Reads, Writes
from ...meta.registry import on_cuda
from .choosing import BLOCK, Choosing


class LookupParams(NamedTuple):
    text: Reads
    positions: Reads
    tokens: Writes
    lengths: Writes
    row_stride: I64
    columns: int
    drafts: int
    longest: int


@dataclass(frozen=True)
class LookupDrafts(Choosing):
    source = "sampling/lookup_drafts.cu"
    params = LookupParams


@on_cuda
def lookup_drafts(out: tuple[Tensor, Tensor], text: Tensor, positions: Tensor, count: int, longest: int = 16) -> None:
    text = text if text.stride(1) == 1 else text.contiguous()
    params = LookupParams(text, positions.contiguous(), *out, text.stride(0), text.shape[1], count, longest)
    Chain(text.get_device()).launch(LookupDrafts(), params, (len(text), 1, 1), BLOCK)
