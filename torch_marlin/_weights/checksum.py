"""Whether weights have been written to. A fused optimizer, or a write through `.data`, leaves no other trace."""

from collections.abc import Iterable

import torch
from torch import Tensor

_ELEMENTWISE_WORDS = 1 << 16  # a larger tensor's checksum weighs whole runs of words
_RUN_WORDS = 64


def checksum(tensors: Iterable[Tensor]) -> int:
    """Of all their bits."""
    return hash(tuple(checksums(tensors).tolist()))


def checksums(tensors: Iterable[Tensor]) -> Tensor:
    """One for each that has elements, on their device. It does not wait for the device."""
    sums = []
    for tensor in filter(Tensor.numel, tensors):
        data = tensor.detach().reshape(-1).view(torch.uint8)
        is_in_words = data.numel() % 8 == 0 and data.storage_offset() % 8 == 0
        words = data.view(torch.int64) if is_in_words else data.long()
        if len(words) > _ELEMENTWISE_WORDS:
            whole = len(words) // _RUN_WORDS * _RUN_WORDS
            words = torch.cat((words[:whole].view(-1, _RUN_WORDS).sum(1), words[whole:]))
        words = words ^ (words >> 29)  # a change in the top bits alone would else cancel out in pairs
        sums.append((words * torch.arange(1, 2 * len(words), 2, device=words.device)).sum())
    return torch.stack(sums)
