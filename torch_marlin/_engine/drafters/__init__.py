"""What proposes tokens for the model to verify."""

from collections.abc import Mapping
from typing import NamedTuple, Protocol

from torch import Tensor

from ..._decoder.blocks import Build
from ..._decoder.cache import KeyShape, PagedCache, Window
from ..._decoder.passes import Chunks
from ..._runtime.spec import Spec


class DraftSampling(NamedTuple):
    uniforms: Tensor  # [rows, draft tokens]
    temperatures: Tensor
    greedy_mask: Tensor
    valid_vocab: int
    with_probs: bool


class Draft(NamedTuple):
    """As `ops.verify_sampling` takes them."""

    tokens: Tensor
    probs: Tensor | None = None
    ids: Tensor | None = None


class DrafterCache(NamedTuple):
    pages: PagedCache
    tables: Mapping[Window, Tensor]
    columns: int | None = None  # as in `Steps`


class Proposer(Protocol):
    @property
    def draft_tokens(self) -> int: ...

    @property
    def taps(self) -> tuple[int, ...]:
        """The model's layers after which it reads the residual stream. -1 is the embedding."""

    @property
    def states(self) -> list[KeyShape]: ...

    def append(self, cache: DrafterCache, tapped: Tensor, chunks: Chunks) -> None:
        """Takes in the model's pass over some tokens. tapped: [tokens, taps * hidden]."""

    def propose(self, cache: DrafterCache, anchors: Tensor, positions: Tensor, sampling: DraftSampling) -> Draft: ...

    def kernels(self, build: Build) -> list[Spec]: ...
