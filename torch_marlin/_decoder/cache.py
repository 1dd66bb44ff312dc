"""The pages that hold a decoder's keys and values. Which request has which page is the scheduler's affair."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

PAGE_TOKENS = 32
FP8 = torch.float8_e4m3fn

Window = int | None  # the keys that a token sees. Layers of one window share their page numbers


class KeyShape(NamedTuple):
    """The state of an attention layer."""

    key_heads: int
    width: int
    window: Window

    def page_bytes(self, dtype: torch.dtype) -> int:
        scale_bytes = 4 if dtype == FP8 else 0
        return self.key_heads * 2 * PAGE_TOKENS * (self.width * dtype.itemsize + scale_bytes)


class LayerPages(NamedTuple):
    pages: Tensor
    scales: Tensor | None


class PagedCache:
    """shapes: of each layer. counts: the pages of each window."""

    def __init__(
        self, shapes: Sequence[KeyShape], counts: Mapping[Window, int], dtype: torch.dtype, device: torch.device
    ) -> None:
        self._tensors: list[tuple[Window, Tensor]] = []  # each [layers, pages, ...], so that one copy serves them all
        unused = {}
        for shape, layers in Counter(shapes).items():
            sizes = (layers, counts[shape.window], shape.key_heads, 2, PAGE_TOKENS)
            pages = torch.empty(*sizes, shape.width, dtype=dtype, device=device)
            self._tensors.append((shape.window, pages.view(torch.uint8)))
            scales: Sequence[Tensor | None] = [None] * layers
            if dtype == FP8:
                all_scales = torch.empty(sizes, dtype=torch.float32, device=device)
                self._tensors.append((shape.window, all_scales))
                scales = all_scales.unbind()
            unused[shape] = map(LayerPages, pages.unbind(), scales)
        self.layers = [next(unused[shape]) for shape in shapes]

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for _, tensor in self._tensors)

    def copy_pages(self, window: Window, sources: Tensor, targets: Tensor) -> None:
        for own, tensor in self._tensors:
            if own == window:
                tensor[:, targets] = tensor[:, sources]
