"""The memory in which a model's requests run, and the graphs that name it. It serves one call after another."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from .._decoder.cache import PAGE_TOKENS, PagedCache, StateShape, Window, page_bytes
from .batch import Batch, BatchKind
from .drafters import DrafterCache, DrafterLayout
from .pages import PagePool
from .replay import new_replays

_MAX_BATCH_KINDS = 16


@dataclass(frozen=True)
class Layout:
    """What a model's cache is made of."""

    states: tuple[StateShape, ...]
    drafter: DrafterLayout
    draft_tokens: int
    angles: int
    dtype: torch.dtype
    cache_dtype: torch.dtype
    device: torch.device

    @property
    def reach(self) -> int:
        return self.drafter.reach(self.draft_tokens)

    def page_bytes(self) -> dict[Window, int]:
        """Over all the layers of each window."""
        sizes: dict[Window, int] = {}
        for shapes, dtype in ((self.states, self.cache_dtype), (self.drafter.states, self.dtype)):
            for shape, layers in Counter(shapes).items():
                sizes[shape.window] = sizes.get(shape.window, 0) + layers * page_bytes(shape, dtype)
        return sizes

    @property
    def token_bytes(self) -> float:
        """Those that the model reads at each step for each earlier token, in the layers without a window."""
        return sum(page_bytes(shape, self.cache_dtype) for shape in self.states if shape.window is None) / PAGE_TOKENS


class Sizes(NamedTuple):
    rows: int
    positions: int  # of one request
    pages: Mapping[Window, int]

    def covers(self, other: "Sizes") -> bool:
        has_pages = all(self.pages[window] >= count for window, count in other.pages.items())
        return has_pages and self.rows >= other.rows and self.positions >= other.positions


class Buffers:
    """Tensors that keep their addresses from call to call, for a description that asks for them in the same order."""

    def __init__(self) -> None:
        self._tensors: list[Tensor] = []

    def handing_out(self) -> Callable[[Sequence[int], torch.dtype, torch.device], Tensor]:
        unused = iter(list(self._tensors))

        def next_tensor(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
            if (tensor := next(unused, None)) is None:
                self._tensors.append(tensor := torch.empty(shape, dtype=dtype, device=device))
            return tensor

        return next_tensor

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self._tensors)


class Workspace:
    def __init__(self, layout: Layout, sizes: Sizes) -> None:
        self.layout = layout
        self.sizes = sizes
        device = layout.device
        self.cache = PagedCache(layout.states, sizes.pages, layout.cache_dtype, device)
        self.windows = list(sizes.pages)
        shape = (len(self.windows), sizes.rows, sizes.positions // PAGE_TOKENS)
        self.tables = torch.full(shape, -1, dtype=torch.int32, device=device)
        self.by_window = dict(zip(self.windows, self.tables, strict=True))
        self.angles = torch.zeros(2, sizes.positions, layout.angles, dtype=torch.float32, device=device)
        self.drafter_cache = DrafterCache.new(
            layout.drafter, sizes.rows, sizes.positions, sizes.pages, self.by_window, layout.dtype, device
        )
        self.drafter_cache.model_pages = self.cache
        self.buffers = Buffers()
        self.replays = new_replays(device)
        self.inputs: dict[int, Tensor] = {}  # of the captured passes over prompts, by their size
        self._batches: dict[BatchKind, Batch] = {}
        # With `reuse_cache`: the last call's pages, and the checksum of the weights that computed them.
        self.kept_pools: tuple[dict[Window, PagePool], int] | None = None

    @property
    def cache_bytes(self) -> int:
        return self.cache.nbytes + self.drafter_cache.pages.nbytes

    @property
    def nbytes(self) -> int:
        rows_bytes = self.drafter_cache.carried.nbytes + sum(batch.nbytes for batch in self._batches.values())
        return self.cache_bytes + self.buffers.nbytes + rows_bytes

    def batch(self, kind: BatchKind) -> Batch:
        if kind not in self._batches:
            if len(self._batches) == _MAX_BATCH_KINDS:
                self._batches.clear()
                self.forget_graphs()
            self._batches[kind] = Batch(kind, self.sizes.rows, self.layout.draft_tokens, self.layout.device)
        return self._batches[kind]

    def forget_graphs(self) -> None:
        self.replays = new_replays(self.layout.device)
