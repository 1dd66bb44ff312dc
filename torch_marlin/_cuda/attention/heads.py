"""What the attention kernels take. See csrc/attention/heads.cuh and cache.cuh."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..._runtime.params import I64, Pointer, Reads, Writes
from ..._runtime.target import target_of
from ...meta.attention import NewTokens, RingCall
from ...meta.pages import Paged, PagesCall
from ..tensors import aligned, check_start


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
        return HeadSettings.with_norms(call.q.dtype, call.q.shape[-1], rotated, call.q_norm, call.k_norm)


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


class RingParams(NamedTuple):
    keys: Writes
    values: Writes
    requests: int
    capacity: int

    @staticmethod
    def of(call: RingCall) -> "RingParams":
        check_start("key_cache", call.key_cache)
        check_start("value_cache", call.value_cache)
        return RingParams(call.key_cache, call.value_cache, len(call.key_cache), call.key_cache.shape[2])

    @property
    def memory(self) -> tuple[Pointer, ...]:
        return self.keys, self.values


class PageSettings(NamedTuple):
    page_tokens: int
    fp8: bool

    @staticmethod
    def of(call: PagesCall) -> "PageSettings":
        if call.page_scales is not None:
            target_of(call.pages.get_device()).require_fp8("pages")
        return PageSettings(call.pages.shape[3], fp8=call.page_scales is not None)

    @property
    def min_capability(self) -> int:
        return 89 if self.fp8 else 80


class PagesParams(NamedTuple):
    data: Writes
    scales: Writes
    table: Reads
    table_stride: I64
    requests: int
    columns: int
    pages: int

    @staticmethod
    def of(call: Paged) -> "PagesParams":
        check_start("pages", call.pages)
        table = call.page_table if call.page_table.stride(1) == 1 else call.page_table.contiguous()
        scales = getattr(call, "page_scales", None)
        return PagesParams(call.pages, scales, table, table.stride(0), len(table), table.shape[1], len(call.pages))

    @property
    def memory(self) -> tuple[Pointer, ...]:
        return self.data, self.scales, self.table
