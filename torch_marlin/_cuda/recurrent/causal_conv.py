"""`causal_conv`."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..._runtime.chain import Chain
from ..._runtime.params import I64, Reads, Writes
from ..._runtime.repeats import Work
from ..._runtime.spec import Order, Spec
from ..._weights.formats import ceil_div
from ...meta.recurrent import CausalConv
from ...meta.registry import on_cuda_repeating
from ..tensors import aligned, aligned_rows, check_start
from .runs import RunsParams

_THREADS = 128
_MANY_TOKENS = 512  # from here on a thread takes several, which then share its weights and meet their inputs in L1


class ConvParams(NamedTuple):
    runs: RunsParams
    x: Reads
    x_stride: I64
    weight: Reads
    bias: Reads
    inputs: Writes
    out: Writes
    chunks: int
    capacity: int
    block_tokens: int


@dataclass(frozen=True)
class ConvKernel(Spec):
    source = "recurrent/causal_conv.cu"
    params = ConvParams

    dtype: torch.dtype
    taps: int
    silu: bool

    def order(self, params: ConvParams) -> Order:
        return Order(early=(params.weight, params.bias, *params.runs.memory) if params.runs.early else ())


@on_cuda_repeating
def causal_conv(out: Tensor, call: CausalConv) -> Work:
    check_start("inputs", call.inputs)
    x = aligned_rows(call.x)
    weight = aligned(call.weight)
    bias = None if call.bias is None else aligned(call.bias)
    runs = RunsParams.of(call, len(x), call.inputs)
    promised = (call.weight, call.bias, call.slots, call.positions, call.ends)
    chain = Chain(out.get_device(), settled=promised if call.settled else ())
    params = ConvParams(
        runs=runs._replace(early=chain.is_settled(weight, bias, *runs.memory)),
        x=x,
        x_stride=x.stride(0) // 8,
        weight=weight,
        bias=bias,
        inputs=call.inputs,
        out=out,
        chunks=x.shape[1] // 8,
        capacity=call.inputs.shape[1],
        block_tokens=8 if len(x) >= _MANY_TOKENS else 1,
    )
    grid = (ceil_div(len(x), params.block_tokens), ceil_div(params.chunks, _THREADS), 1)
    chain.launch(ConvKernel(x.dtype, weight.shape[1], call.silu), params, grid, (_THREADS, 1, 1))
    return chain.work()
