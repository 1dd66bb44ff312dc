"""One of an update's two factors, as the kernels take it."""

from typing import NamedTuple

from torch import Tensor

from ..._runtime.params import I64, Reads, Writes


class FactorParams(NamedTuple):
    data: Reads = None
    expert_stride: I64 = 0
    rank_stride: I64 = 0
    rank: int = 0
    width: int = 0


class FactorOutParams(NamedTuple):
    data: Writes = None
    expert_stride: I64 = 0
    rank_stride: I64 = 0
    rank: int = 0
    width: int = 0


def describe(factor: Tensor) -> FactorParams:
    """factor: [experts, rank, width] with contiguous rows."""
    _, rank, width = factor.shape
    return FactorParams(factor, expert_stride=factor.stride(0), rank_stride=factor.stride(1), rank=rank, width=width)


def describe_out(factor: Tensor) -> FactorOutParams:
    return FactorOutParams(*describe(factor))


class Addend(NamedTuple):
    """What a grouped product adds to its sums: `terms` times `factor`."""

    terms: Tensor
    factor: Tensor
