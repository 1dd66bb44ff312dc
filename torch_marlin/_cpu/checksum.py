"""`checksum` on the CPU: the sum, modulo 2^64, of a hash of each 64-bit word and its place. Zeros fill the last word.

The hash takes shifts and odd factors in turn, as SplitMix64 does. It has to be far from linear, or values
that change places or signs would cancel out.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..meta.registry import on_cpu
from . import calls

_STEP = 0x9E3779B97F4A7C15 - (1 << 64)
_FACTOR = 0xD6E8FEB86659FD93 - (1 << 64)
_PIECE_BYTES = 1 << 20


def _folded(words: Tensor) -> Tensor:
    return words ^ (words >> 32 & 0xFFFFFFFF)


def _sum_hashes(data: Tensor, first_word: int) -> Tensor:
    words = pad(data, (0, -len(data) % 8)).view(torch.int64)
    words = words + (torch.arange(len(words), device=data.device) + first_word + 1) * _STEP
    return _folded(_folded(_folded(words) * _FACTOR) * _FACTOR).sum()


@on_cpu
def checksum(out: Tensor, x: Tensor) -> None:
    data = x.detach().contiguous().as_strided((x.numel(),), (1,)).view(torch.uint8)
    if calls.checksum(out, data):
        return
    out.zero_()
    for start in range(0, len(data), _PIECE_BYTES):
        out += _sum_hashes(data[start : start + _PIECE_BYTES].clone(), start // 8)
