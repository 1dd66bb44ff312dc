"""Two branches of a layer at the same time. With few tokens neither fills the GPU."""

from collections.abc import Callable
from typing import Protocol, TypeVar

import torch

First = TypeVar("First")
Second = TypeVar("Second")


class SecondStream(Protocol):
    def both(self, aside: Callable[[], First], main: Callable[[], Second]) -> tuple[First, Second]:
        """Neither may read what the other writes, and the caller keeps their inputs until this returns."""


class CudaStream:
    """torch's allocator needs no more than this: memory of the second stream is used again only by a later branch,
    which starts after all that the main stream was given before."""

    def __init__(self, device: torch.device) -> None:
        self.stream = torch.cuda.Stream(device)

    def both(self, aside: Callable[[], First], main: Callable[[], Second]) -> tuple[First, Second]:
        current = torch.cuda.current_stream(self.stream.device)
        self.stream.wait_stream(current)
        try:
            with torch.cuda.stream(self.stream):
                first = aside()
            return first, main()
        finally:
            current.wait_stream(self.stream)
