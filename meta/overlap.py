"""Refuses a written tensor that shares memory with itself or with another argument.

It needs real tensors, so it is no part of the checks that a fake shares. As in PyTorch's own ops, tensors in different
storages are taken to lie apart. Views of one storage may interleave in any way, as long as no byte belongs to both.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

_storage_of = torch._C._storage_address  # type: ignore[attr-defined]


class _View(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    itemsize: int

    @staticmethod
    def of(tensor: Tensor) -> "_View":
        return _View(tensor.shape, tensor.stride(), tensor.itemsize)


def _can_reach(counts: Sequence[tuple[int, int]], low: int, high: int) -> bool:
    """Whether a sum of strides can lie in low..high. counts: each stride, falling, and the most times it is taken."""
    if not counts:
        return low <= 0 <= high
    (stride, most), *others = counts
    reach = sum(own * times for own, times in others)
    choices = range(max(0, -((reach - low) // stride)), min(most, high // stride) + 1)
    return any(_can_reach(others, low - times * stride, high - times * stride) for times in choices)


@lru_cache(1024)
def _meet(first: _View, second: _View, distance_bytes: int) -> bool:
    """Whether a byte lies in both, if the second starts so far after the first."""
    if 0 in first.shape or 0 in second.shape:
        return False
    # Counting the second's elements back from its last makes every term of the sum positive.
    counts: Counter[int] = Counter()
    for view in (first, second):
        for size, stride in zip(view.shape, view.strides, strict=True):
            counts[stride * view.itemsize] += size - 1
    del counts[0]
    spans = (stride * (size - 1) for size, stride in zip(second.shape, second.strides, strict=True))
    last = distance_bytes + sum(spans) * second.itemsize
    return _can_reach(sorted(counts.items(), reverse=True), last - first.itemsize + 1, last + second.itemsize - 1)


@lru_cache(1024)
def _meets_itself(view: _View) -> bool:
    """Two elements first differ in some dimension, so its first slice is compared with the others."""
    for dim, size in enumerate(view.shape):
        inner = view.shape[dim + 1 :]
        first = _View(inner, view.strides[dim + 1 :], 1)
        others = _View((size - 1, *inner), view.strides[dim:], 1)
        if _meet(first, others, view.strides[dim]):
            return True
    return False


def find_overlap(args: Sequence[Any], written: Mapping[int, str], compared: Mapping[int, str]) -> str | None:
    """The error's message, if there is one.

    written, compared: names by their places in `args`. The second has the first, and all that those must not overlap.
    """
    count = len(args)  # the dispatcher drops those at the end that have their default
    storages = [_storage_of(args[at]) for at in compared if at < count and args[at] is not None]
    for at, name in written.items():
        if at >= count or (tensor := args[at]) is None:
            continue
        if not tensor.is_contiguous() and _meets_itself(_View.of(tensor)):
            return (
                f"{name}: is written, so no two of its elements may share memory, "
                f"got shape {list(tensor.shape)} with strides {list(tensor.stride())}"
            )
        if storages.count(storage := _storage_of(tensor)) == 1:
            continue
        view = _View.of(tensor)
        for place, other in enumerate(args):
            if place == at or place not in compared or other is None or _storage_of(other) != storage:
                continue
            start = tensor.storage_offset() * tensor.itemsize
            other_start = other.storage_offset() * other.itemsize
            if _meet(view, _View.of(other), other_start - start):
                return (
                    f"{name}: is written, so it must not overlap {compared[place]}, "
                    f"got views that start at bytes {start} and {other_start} of one storage"
                )
    return None
