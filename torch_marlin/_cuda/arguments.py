"""Tensors as the kernels' parameter structs take them."""

from typing import NamedTuple

import torch
from torch import Tensor

from .._weights.formats import FP8_BLOCK, ceil_div

FLOAT_TYPES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2}  # FloatType in csrc/numbers.cuh
NO_ROUTING = (0,) * 9


def pointer(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def float_type(tensor: Tensor | None) -> int:
    return 0 if tensor is None else FLOAT_TYPES[tensor.dtype]


def contiguous(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


def aligned_rows(x: Tensor) -> Tensor:
    """`x` itself if each of its rows is contiguous and starts at a multiple of 16 bytes, else a copy."""
    strides = x.stride()
    if strides[-1] == 1 and strides[-2] < 1 << 30 and not ((strides[0] | strides[-2]) * x.itemsize | x.data_ptr()) % 16:
        return x
    return x.new_empty(x.shape).copy_(x)


class Tokens(NamedTuple):
    """`Tokens` of csrc/tokens.cuh."""

    values: Tensor
    scales: Tensor | None = None

    @staticmethod
    def empty_fp8(rows: int, columns: int, device: torch.device) -> "Tokens":
        groups = ceil_div(columns, FP8_BLOCK)
        codes = torch.empty(rows, groups * FP8_BLOCK, dtype=torch.uint8, device=device)
        return Tokens(codes, torch.empty(rows, groups, dtype=torch.float32, device=device))

    def params(self) -> tuple[int, int, int, int]:
        values, size = self.values, self.values.itemsize
        return values.data_ptr(), pointer(self.scales), values.stride(0) * size, values.shape[1] * size


class Routing:
    """`Routing` of csrc/routing.cuh. It keeps alive the tensors that it points to."""

    def __init__(self, ids: Tensor, weights: Tensor | None, expert_map: Tensor | None, experts: int) -> None:
        self.tokens, self.top_k = ids.shape
        self.routes = self.tokens * self.top_k
        self.experts = self.global_experts = experts
        if expert_map is not None:
            self.global_experts = len(expert_map)
            expert_map = (expert_map.clamp(-1, experts).int() if expert_map.itemsize == 8 else expert_map).contiguous()
        ids, weights = ids.contiguous(), contiguous(weights)
        self._tensors = ids, weights, expert_map
        self.params = (
            ids.data_ptr(),
            pointer(weights),
            pointer(expert_map),
            ids.itemsize == 8,
            float_type(weights),
            self.global_experts,
            experts,
            self.top_k,
            self.routes,
        )
