"""`store_pages`."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from ..._runtime.chain import Chain
from ..._runtime.params import Reads, Writes
from ..._runtime.repeats import Work
from ..._runtime.spec import Spec
from ..._weights.formats import ceil_div
from ...meta.attention import MAX_HEAD_WIDTH
from ...meta.pages import StorePages, as_requests_of_one
from ...meta.registry import on_cuda_repeating
from .heads import HeadSettings, NewTokensParams, PageSettings, PagesParams


class StoreParams(NamedTuple):
    fresh: NewTokensParams
    pages: PagesParams
    requests: Reads
    queries: Writes
    keys: Writes


@dataclass(frozen=True)
class StoreKernel(Spec):
    source = "attention/store_pages.cu"
    params = StoreParams

    heads: HeadSettings
    pages: PageSettings

    @property
    def min_capability(self) -> int:
        return self.pages.min_capability


@dataclass(frozen=True)
class StoreWide(StoreKernel):
    source = "attention/store_wide.cu"


@on_cuda_repeating
def store_pages(out: tuple[Tensor, Tensor], call: StorePages) -> Work:
    fresh = NewTokensParams.of(as_requests_of_one(call))
    params = StoreParams(fresh, PagesParams.of(call), call.requests.contiguous(), queries=out[0], keys=out[1])
    tokens, heads, width = call.q.shape
    kind = StoreWide if width > MAX_HEAD_WIDTH else StoreKernel
    head_blocks = ceil_div(heads + 2 * call.k.shape[1], 4) if kind is StoreWide else 1
    kernel = kind(HeadSettings.of(call), PageSettings.of(call))
    chain = Chain(call.q.get_device())
    chain.launch(kernel, params, (tokens, head_blocks, 1), (128, 1, 1))
    return chain.work()
