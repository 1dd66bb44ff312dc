"""`gated_norm`."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..._runtime.chain import Chain
from ..._runtime.params import I64, FloatType, Reads, Writes, float_type
from ..._runtime.repeats import Work
from ..._runtime.spec import Spec
from ..._weights.formats import ceil_div
from ...meta.recurrent import GatedNorm
from ...meta.registry import on_cuda_repeating
from ..routing.routing import check_route_count
from ..tensors import aligned, aligned_rows

_THREADS = 256


class GroupsParams(NamedTuple):
    data: Reads
    token_stride: I64
    group_stride: I64

    @staticmethod
    def of(groups: Tensor) -> "GroupsParams":
        groups = aligned_rows(groups)
        return GroupsParams(groups, groups.stride(0) // 8, groups.stride(1) // 8)


class GatedNormParams(NamedTuple):
    x: GroupsParams
    gate: GroupsParams
    weight: Reads
    out: Writes
    rows: int
    weight_type: FloatType
    weight_group_stride: int
    groups: int
    chunks: int
    eps: float


@dataclass(frozen=True)
class GatedNormKernel(Spec):
    source = "recurrent/gated_norm.cu"
    params = GatedNormParams

    dtype: torch.dtype
    lanes: int
    silu: bool
    gate_first: bool

    @staticmethod
    def of(dtype: torch.dtype, width: int, activation: str, gate_first: bool) -> "GatedNormKernel":
        lanes = min(_THREADS, 1 << (width // 8 - 1).bit_length())
        return GatedNormKernel(dtype, lanes, activation == "silu", gate_first)


@on_cuda_repeating
def gated_norm(out: Tensor, call: GatedNorm) -> Work:
    tokens, groups, width = out.shape
    check_route_count("x", tokens * groups)
    kernel = GatedNormKernel.of(out.dtype, width, call.activation, call.gate_first)
    params = GatedNormParams(
        x=GroupsParams.of(call.x),
        gate=GroupsParams.of(call.gate),
        weight=None if call.weight is None else aligned(call.weight),
        out=out,
        rows=tokens * groups,
        weight_type=float_type(call.weight),
        weight_group_stride=width // 8 if call.weight is not None and call.weight.dim() == 2 else 0,
        groups=groups,
        chunks=width // 8,
        eps=call.eps,
    )
    grid = (ceil_div(params.rows, _THREADS // kernel.lanes), 1, 1)
    chain = Chain(out.get_device())
    chain.launch(kernel, params, grid, (_THREADS, 1, 1))
    return chain.work()
