"""The host's side of a generation: it starts steps, and now and then looks at what came of them."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .loop import Loop
from .options import Options

_STEPS_BETWEEN_LOOKS = 8


class StopStrings:
    """Finds the token that completes one of a request's strings, which may begin in its prompt."""

    def __init__(self, strings: list[str], prompt: Tensor, tokenizer: Any) -> None:
        self._strings, self._tokenizer = strings, tokenizer
        self._reach = max(len(each.encode()) for each in strings) + 1  # a token has at least one byte
        self._prompt, self._checked = prompt[-self._reach :].tolist(), 0

    def _count(self, tokens: list[int]) -> int:
        text = self._tokenizer.decode(tokens, clean_up_tokenization_spaces=False)
        return sum(text.startswith(each, at) for each in self._strings if each in text for at in range(len(text)))

    def find(self, new: Tensor) -> int | None:
        """The number of new tokens to keep."""
        start = max(0, self._checked - self._reach)
        before = (self._prompt + new[start : self._checked].tolist())[-self._reach :]
        fresh, checked, self._checked = new[self._checked :].tolist(), self._checked, len(new)
        earlier = self._count(before)
        if self._count(before + fresh) <= earlier:
            return None
        return checked + next(n for n in range(1, len(fresh) + 1) if self._count(before + fresh[:n]) > earlier)


class Drive:
    def __init__(
        self, loop: Loop, rows: list[Tensor], options: Options, pad: int, tokenizer: Any, streamer: Any
    ) -> None:
        self._loop, self._pad, self._streamer, self._streamed = loop, pad, streamer, 0
        self._lengths = torch.tensor([len(row) for row in rows], device="cpu")
        self._limits = torch.tensor(options.max_new_tokens, device="cpu")
        strings = enumerate(zip(options.stop_strings, rows, strict=True))
        self._watched = {index: StopStrings(each, row, tokenizer) for index, (each, row) in strings if each}
        self._reads_tokens = streamer is not None or bool(self._watched)
        self.counts = self.computed = self._limits  # of each request's new tokens: those that count, and all

    def run(self, step: Callable[[], None]) -> None:
        """Steps until every request has ended."""
        loop = self._loop
        looks = self._reads_tokens or loop.kind.stop_count
        while left := self._look():
            needed = math.ceil(left / (loop.sizes.slots + 1))  # even if every draft is accepted
            for _ in range(min(needed, _STEPS_BETWEEN_LOOKS if loop.anchor.is_cuda else 1) if looks else needed):
                step()

    def _look(self) -> int:
        """Returns the most tokens that a request has yet to emit."""
        anchor, end = self._loop.bounds.to("cpu", copy=True)
        self.counts = self.computed = anchor + 1 - self._lengths
        if not self._reads_tokens:
            return int((end - anchor).max())
        new = self.tokens()
        for index, strings in list(self._watched.items()):
            if (count := strings.find(new[index, : self.counts[index]])) is not None:
                self._limits[index] = count
                self._loop.end[index] = end[index] = anchor[index]
                del self._watched[index]
        self.counts = self.computed.minimum(self._limits)
        running = anchor < end
        complete = int(self.counts[running].min() if running.any() else self.counts.max())
        if self._streamer is not None and complete > self._streamed:
            beyond = torch.arange(complete, device="cpu") >= self.counts[:, None]
            self._streamer.put(new[:, :complete].masked_fill(beyond, self._pad)[:, self._streamed :])
            self._streamed = complete
        return int((end - anchor).max())

    def tokens(self) -> Tensor:
        return self.new(self._loop.tokens, self._pad)

    def new(self, by_position: Tensor, filler: float, counts: Tensor | None = None) -> Tensor:
        """[B, new tokens, ...] on the CPU, from a tensor [B, capacity, ...] of the loop."""
        counts = self.counts if counts is None else counts
        columns = torch.arange(int(counts.max()), device="cpu")
        first = int(self._lengths.min())
        part = by_position[:, first : int((self._lengths + counts).max())].cpu()
        places = (self._lengths[:, None] - first + columns).clamp(max=part.shape[1] - 1)
        new = part[torch.arange(len(part), device="cpu")[:, None], places]
        new[columns >= counts[:, None]] = filler
        return new
