"""`store_pages`."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from ..._runtime.chain import Chain
from ..._runtime.params import Reads, Writes
from ..._runtime.repeats import Work
from ..._runtime.spec import Spec
from ..._runtime.target import target_of
from ..._weights.formats import ceil_div
from ...meta.attention import MAX_HEAD_WIDTH
from ...meta.pages import StorePages, as_requests_of_one
from ...meta.registry import on_cuda_repeating
from ..tuning import rules
from .heads import HeadSettings, NewTokensParams, PageSettings, PagesParams

_THREADS = 128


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
    heads += 2 * call.k.shape[1]
    chain = Chain(call.q.get_device())
    kind = StoreWide if width > MAX_HEAD_WIDTH else StoreKernel
    if kind is StoreWide:
        head_blocks = ceil_div(heads, _THREADS // 32)
    else:
        turns = ceil_div(heads * width // 8, _THREADS)
        head_blocks = rules.store_blocks(turns, tokens, target_of(chain.device_index))
    kernel = kind(HeadSettings.of(call), PageSettings.of(call))
    chain.launch(kernel, params, (tokens, head_blocks, 1), (_THREADS, 1, 1))
    return chain.work()
