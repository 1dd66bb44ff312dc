"""`paged_attention`."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from ..._runtime.spec import Spec
from ..._runtime.target import Target
from ...meta.attention import MAX_HEAD_WIDTH
from ...meta.pages import PagedAttention, reach_of
from ...meta.registry import on_cuda
from .attend_pages import AttendKernel
from .decode import DecodeKernel, ResultsParams
from .heads import HeadSettings, NewTokensParams, PageSettings, PagesParams
from .store_pages import StoreKernel, StoreWide
from .wide import WideShape, wide_kernels


class PagedDecodeParams(NamedTuple):
    fresh: NewTokensParams
    cache: PagesParams
    results: ResultsParams
    window: int
    causal: bool
    early: bool
    scale: float


@dataclass(frozen=True)
class PagedDecode(DecodeKernel):
    source = "attention/paged_attention.cu"
    params = PagedDecodeParams

    pages: PageSettings

    @property
    def min_capability(self) -> int:
        return self.pages.min_capability


def paged_kernels(
    target: Target, heads: HeadSettings, group: int, pages: PageSettings, token_counts: range | tuple[int, ...]
) -> list[Spec]:
    """Those of all three ops on pages."""
    if heads.width > MAX_HEAD_WIDTH:
        shape = WideShape(heads.dtype, heads.width, heads.width, pages.page_tokens, latent=False)
        return [*wide_kernels(target, shape), StoreWide(heads, pages)]
    attending = AttendKernel.of(heads.dtype, heads.width, group, pages)
    return [attending, *PagedDecode.family(target, heads, group, token_counts, pages), StoreKernel(heads, pages)]


@on_cuda
def paged_attention(out: Tensor, call: PagedAttention) -> None:
    settled = (call.pages, call.page_scales, call.page_table)
    PagedDecode.run(out, call, PagesParams.of(call), settled, reach_of(call), PageSettings.of(call))
