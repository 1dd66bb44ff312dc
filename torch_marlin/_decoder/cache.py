"""The pages that hold a decoder's state. Which request has which page is the scheduler's affair."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from ..meta.recurrent import log_rows, log_width

PAGE_TOKENS = 32
FP8 = torch.float8_e4m3fn

Window = int | None  # the keys that a token sees. Layers of one window share their page numbers
RECURRENT = 0  # the window of layers that see no keys. A request's whole state is one page of theirs: its slot

Contents = list[tuple[tuple[int, ...], torch.dtype]]  # the shape and dtype of each tensor in a page


@dataclass(frozen=True)
class KeyShape:
    """The state of an attention layer."""

    key_heads: int
    width: int
    window: Window
    is_biased: bool = False  # its scores, by distance

    def contents(self, dtype: torch.dtype) -> Contents:
        rows = (self.key_heads, 2, PAGE_TOKENS)
        return [((*rows, self.width), dtype), *([(rows, torch.float32)] if dtype == FP8 else [])]


@dataclass(frozen=True)
class LatentShape:
    """That of latent attention."""

    width: int
    window: Window = None

    def contents(self, dtype: torch.dtype) -> Contents:
        return [((PAGE_TOKENS, self.width), dtype)]


@dataclass(frozen=True)
class SlotShape:
    """That of a short convolution, and of the recurrence after it if there are heads."""

    dtype: torch.dtype
    channels: int
    taps: int
    heads: int = 0
    key_width: int = 0
    value_width: int = 0
    decays_by_channel: bool = False
    step_tokens: int = 1
    window: Window = RECURRENT

    def contents(self, dtype: torch.dtype) -> Contents:
        row = log_width(self.key_width, self.value_width, self.decays_by_channel)
        recurrence: Contents = [
            ((self.heads, self.value_width, self.key_width), torch.float32),
            ((self.heads, log_rows(self.step_tokens), row), torch.float32),
            ((self.heads, self.value_width), torch.int32),
        ]
        return [((self.taps - 1 + self.step_tokens, self.channels), self.dtype), *(recurrence if self.heads else ())]


StateShape = KeyShape | LatentShape | SlotShape


def with_step_tokens(states: Sequence[StateShape], step_tokens: int) -> tuple[StateShape, ...]:
    return tuple(replace(each, step_tokens=step_tokens) if isinstance(each, SlotShape) else each for each in states)


def page_bytes(shape: StateShape, dtype: torch.dtype) -> int:
    return sum(math.prod(sizes) * own.itemsize for sizes, own in shape.contents(dtype))


class LayerPages(NamedTuple):
    pages: Tensor
    scales: Tensor | None = None


class PagedCache:
    """shapes: of each layer that has state. counts: the pages of each window."""

    def __init__(
        self, shapes: Sequence[StateShape], counts: Mapping[Window, int], dtype: torch.dtype, device: torch.device
    ) -> None:
        self._tensors: list[tuple[Window, Tensor]] = []  # each [layers, pages, ...], so that one copy serves them all
        self.windows = list(dict.fromkeys(shape.window for shape in shapes))
        self._by_shape: dict[StateShape, list[Tensor]] = {}
        unused = {}
        for shape, layers in Counter(shapes).items():
            lead = (layers, counts[shape.window])
            tensors = [torch.empty(*lead, *sizes, dtype=own, device=device) for sizes, own in shape.contents(dtype)]
            self._tensors += [(shape.window, each.view(torch.uint8) if each.dtype == FP8 else each) for each in tensors]
            self._by_shape[shape] = tensors
            unused[shape] = zip(*tensors, strict=True)
        self.layers: list[tuple[Tensor, ...]] = [next(unused[shape]) for shape in shapes]

    def stacked(self, shape: KeyShape) -> LayerPages:
        """The pages of all the layers that have this shape, with a dimension for those layers."""
        return LayerPages(*self._by_shape[shape])

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for _, tensor in self._tensors)

    def copy_pages(self, window: Window, sources: Tensor, targets: Tensor) -> None:
        for own, tensor in self._tensors:
            if own == window:
                tensor[:, targets] = tensor[:, sources]

    def copy_slot(self, source: int, target: int) -> None:
        """A slot is too large to go through scratch memory."""
        for own, tensor in self._tensors:
            if own == RECURRENT and source != target:
                tensor[:, target].copy_(tensor[:, source])
