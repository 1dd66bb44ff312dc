"""RoPE's tables, from the model's own rotary module."""

import copy
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from ..targets import fixed_rope_length, has_dynamic_rope


def angles_at(rotary: Any, positions: Tensor) -> tuple[Tensor, Tensor]:
    """Float32 cosines and sines, a row for each position. Most models give each angle twice."""
    cos, sin = rotary(positions.new_empty(0, dtype=torch.float32), positions[None])
    return cos[0], sin[0]


class Tables:
    """Dynamic RoPE and LongRoPE turn a token by the length that its request had when the token was first run.

    So where a call goes past their fixed length, each request has its own table.
    """

    def __init__(self, config: Any, batch: int, capacity: int, angles: int, stretches: bool, device: Any) -> None:
        self._fixed, self._is_dynamic = fixed_rope_length(config), has_dynamic_rope(config)
        self._stretches, self.are_constant = stretches, self._fixed is None
        shape = (batch, capacity) if stretches else (min(capacity, self._fixed or capacity),)
        self.cos, self.sin = (torch.zeros(*shape, angles, dtype=torch.float32, device=device) for _ in range(2))

    def of(self, rows: Tensor | None = None) -> tuple[Tensor, Tensor]:
        return (self.cos[rows], self.sin[rows]) if self._stretches and rows is not None else (self.cos, self.sin)

    def fill(self, rotary: Any, lengths: list[int], total: int) -> None:
        if not self._stretches:
            self._write(self._as_new(rotary), None, 0, len(self.cos))
            return
        assert self._fixed is not None
        for length in set(lengths):
            first, *others = (row for row, each in enumerate(lengths) if each == length)
            stretched = max(length, self._fixed)
            ends = range(stretched + 1, total + 1) if self._is_dynamic else [total]
            own = self._as_new(rotary)
            for start, end in pairwise(sorted({0, length, stretched, *ends})):
                self._write(own, first, start, end)
            self.cos[others], self.sin[others] = self.cos[first].clone(), self.sin[first].clone()

    def _as_new(self, rotary: Any) -> Any:
        """Such a module remembers the longest sequence that it has seen, until it sees a short one."""
        if self._fixed is None:
            return rotary
        rotary = copy.deepcopy(rotary)
        angles_at(rotary, self.cos.new_zeros(1, dtype=torch.int64))
        return rotary

    def _write(self, rotary: Any, row: int | None, start: int, end: int) -> None:
        values = angles_at(rotary, torch.arange(start, end, device=self.cos.device))
        for table, new in zip((self.cos, self.sin), values, strict=True):
            (table if row is None else table[row])[start:end] = new[:, : table.shape[-1]]
