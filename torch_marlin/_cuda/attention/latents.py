"""`store_latents` and `attend_latents`."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..._runtime.chain import Chain
from ..._runtime.params import I64, Reads, Writes
from ..._runtime.repeats import Work
from ..._runtime.spec import Spec
from ..._runtime.target import Target
from ...meta.attention import ANY_POSITION
from ...meta.latents import AttendLatents, StoreLatents
from ...meta.registry import on_cuda, on_cuda_repeating
from ..tensors import aligned, aligned_rows, contiguous
from .heads import PagesParams
from .wide import WideShape, attend_wide, wide_kernels


class StoreLatentsParams(NamedTuple):
    q: Reads
    kv: Reads
    q_token_stride: I64
    q_head_stride: I64
    kv_stride: I64
    norm: Reads
    cos: Reads
    sin: Reads
    pages: PagesParams
    requests: Reads
    positions: Reads
    queries: Writes
    heads: int
    rank: int
    rotated: int
    page_tokens: int
    interleaved: bool
    eps: float


@dataclass(frozen=True)
class StoreLatentsKernel(Spec):
    source = "attention/store_latents.cu"
    params = StoreLatentsParams

    dtype: torch.dtype


def latent_kernels(target: Target, dtype: torch.dtype, rank: int, rotated: int, page_tokens: int) -> list[Spec]:
    shape = WideShape(dtype, rank + rotated, rank, page_tokens, latent=True)
    return [*wide_kernels(target, shape), StoreLatentsKernel(dtype)]


@on_cuda_repeating
def store_latents(out: Tensor, call: StoreLatents) -> Work:
    q = call.q if call.q.stride(2) == 1 else call.q.contiguous()
    kv = aligned_rows(call.kv)
    params = StoreLatentsParams(
        q=q,
        kv=kv,
        q_token_stride=q.stride(0),
        q_head_stride=q.stride(1),
        kv_stride=kv.stride(0),
        norm=aligned(call.norm_weight),
        cos=contiguous(call.cos),
        sin=contiguous(call.sin),
        pages=PagesParams.of(call),
        requests=call.requests.contiguous(),
        positions=call.positions.contiguous(),
        queries=out,
        heads=q.shape[1],
        rank=len(call.norm_weight),
        rotated=q.shape[2],
        page_tokens=call.pages.shape[1],
        interleaved=call.interleaved,
        eps=call.eps,
    )
    chain = Chain(out.get_device())
    chain.launch(StoreLatentsKernel(out.dtype), params, (len(q), 1, 1), (256, 1, 1))
    return chain.work()


@on_cuda
def attend_latents(out: Tensor, call: AttendLatents) -> None:
    attend_wide(out, call, ANY_POSITION, call.scale)
