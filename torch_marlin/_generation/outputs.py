"""The requests' tokens as the columns of one tensor."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .._engine.request import Request
from .._engine.transfer import as_tensor


def new_tokens(requests: Sequence[Request], pad: int, start: int = 0, end: int | None = None) -> Tensor:
    """Those columns [requests, tokens] on the CPU. A request that has ended is continued with the padding token."""
    if end is None:
        end = max(request.new_count for request in requests)
    flat = requests[0].tokens[:0]
    for request in requests:
        own = request.tokens[request.prompt_length + start : request.prompt_length + end]
        flat += own
        flat.extend([pad] * (end - start - len(own)))
    return as_tensor(flat).view(len(requests), end - start).clone()


def logprobs_of(requests: Sequence[Request], count: int) -> tuple[Tensor, Tensor, Tensor]:
    """The fields of `Logprobs`, on the CPU."""
    width = max(request.new_count for request in requests)
    values = torch.zeros(len(requests), width, 1 + 2 * count, dtype=torch.float64, device="cpu")
    for row, request in zip(values, requests, strict=True):
        if request.logprobs:
            row[: len(request.logprobs)] = torch.tensor(request.logprobs, dtype=torch.float64, device="cpu")
    return values[..., 0].float(), values[..., 1 : 1 + count].float(), values[..., 1 + count :].long()


class Columns:
    """Hands on the columns that every request has filled. take: gets them, and returns the requests that it ended."""

    def __init__(
        self, requests: Sequence[Request], pad: int, take: Callable[[Tensor], Sequence[Request] | None]
    ) -> None:
        self._requests = requests
        self._pad = pad
        self._take = take
        self._handed = 0

    def __call__(self) -> Sequence[Request]:
        counts = [request.new_count for request in self._requests if not request.is_finished]
        complete = min(counts) if counts else max(request.new_count for request in self._requests)
        if complete <= self._handed:
            return ()
        columns = new_tokens(self._requests, self._pad, self._handed, complete)
        self._handed = complete
        return self._take(columns) or ()
