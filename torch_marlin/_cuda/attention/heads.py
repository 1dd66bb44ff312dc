"""What both attention kernels take. See csrc/attention/heads.cuh."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..._runtime.params import I64, Reads, Writes
from ...meta.attention import NewTokens
from ..tensors import aligned


class HeadSettings(NamedTuple):
    dtype: torch.dtype
    width: int
    rotated: int
    head_norm: str

    @staticmethod
    def with_norms(dtype: torch.dtype, width: int, rotated: int, *norms: Tensor | None) -> "HeadSettings":
        sizes = {len(norm) for norm in norms if norm is not None}
        return HeadSettings(dtype, width, rotated, "token" if sizes - {width} else "head" if sizes else "none")

    @staticmethod
    def of(call: NewTokens) -> "HeadSettings":
        rotated = 0 if call.cos is None else 2 * call.cos.shape[-1]
        return HeadSettings.with_norms(call.q.dtype, call.q.shape[3], rotated, call.q_norm, call.k_norm)


class ProjectedParams(NamedTuple):
    data: Reads
    norm: Reads
    request_stride: I64
    token_stride: I64
    heads: int

    @staticmethod
    def of(heads: Tensor, norm: Tensor | None) -> "ProjectedParams":
        request, token, head, column = heads.stride()
        if (head, column) != (heads.shape[3], 1) or ((request | token) * heads.itemsize | heads.data_ptr()) % 16:
            heads = heads.new_empty(heads.shape).copy_(heads)
        weight = None if norm is None else aligned(norm)
        return ProjectedParams(heads, weight, heads.stride(0), heads.stride(1), heads.shape[2])


class NewTokensParams(NamedTuple):
    queries: ProjectedParams
    keys: ProjectedParams
    values: ProjectedParams
    positions: Reads
    cos: Reads
    sin: Reads
    table_request_stride: I64
    table_positions: int
    tokens: int
    eps: float

    @staticmethod
    def of(call: NewTokens) -> "NewTokensParams":
        cos, sin = (None if table is None else aligned(table) for table in (call.cos, call.sin))
        return NewTokensParams(
            queries=ProjectedParams.of(call.q, call.q_norm),
            keys=ProjectedParams.of(call.k, call.k_norm),
            values=ProjectedParams.of(call.v, None),
            positions=call.positions.contiguous(),
            cos=cos,
            sin=sin,
            table_request_stride=cos.shape[1:].numel() if cos is not None and cos.dim() == 3 else 0,
            table_positions=0 if cos is None else cos.shape[-2],
            tokens=call.q.shape[1],
            eps=call.eps,
        )


class CacheParams(NamedTuple):
    keys: Writes
    values: Writes
    requests: int
    capacity: int

    @staticmethod
    def of(call: NewTokens) -> "CacheParams":
        for name, cache in (("key_cache", call.key_cache), ("value_cache", call.value_cache)):
            if cache.data_ptr() % 16:
                raise ValueError(f"{name}: must start at a multiple of 16 bytes, got address {cache.data_ptr():#x}")
        return CacheParams(call.key_cache, call.value_cache, len(call.key_cache), call.key_cache.shape[2])
