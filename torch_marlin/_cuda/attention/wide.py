"""Attention with wide heads, latents or a bias by distance. See csrc/attention/attend_wide.cu."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..._runtime.chain import Chain
from ..._runtime.params import I64, Reads
from ..._runtime.spec import Spec
from ..._runtime.target import Target, target_of
from ..._weights.formats import ceil_div
from ...meta.latents import AttendLatents
from ...meta.pages import AttendPages
from ..routing.routing import check_route_count
from ..tensors import aligned_rows, contiguous
from ..tuning import rules
from .decode import MergeSplits, ResultsParams, merge_splits, tile_bytes
from .heads import PagesParams

_WARP_ROWS = 8  # kWarpRows
_MAX_WARPS = 8
_TEAM_WARPS = (1, 4, _MAX_WARPS)
_MAX_BLOCK_TOKENS = 32
_MAX_STAGES = 4


class QueriesParams(NamedTuple):
    data: Reads = None
    token_stride: I64 = 0
    head_stride: I64 = 0

    @staticmethod
    def of(heads: Tensor) -> "QueriesParams":
        heads = aligned_rows(heads)
        return QueriesParams(heads, heads.stride(0) // 8, heads.stride(1) // 8)


class WideParams(NamedTuple):
    queries: QueriesParams
    rotated: QueriesParams
    pages: PagesParams
    requests: Reads
    positions: Reads
    results: ResultsParams
    tokens: int
    group: int
    block_tokens: int
    block_heads: int
    window: int
    scale: float
    bias: Reads
    distances: int


class WideShape(NamedTuple):
    dtype: torch.dtype
    width: int
    value_width: int
    page_tokens: int
    latent: bool
    biased: bool = False


@dataclass(frozen=True)
class AttendWide(Spec):
    source = "attention/attend_wide.cu"
    params = WideParams
    dynamic_shared = True

    dtype: torch.dtype
    width: int
    value_width: int
    page_tokens: int
    latent: bool
    biased: bool
    teams: int
    team_warps: int
    stages: int
    shared_bytes: int

    @staticmethod
    @functools.cache
    def family(target: Target, shape: WideShape) -> list["AttendWide"]:
        """From the fewest rows to the most. Each has as many teams as have room for two stages."""
        stage_bytes = tile_bytes(shape.width) * (1 if shape.latent else 2)
        kernels = []
        for team_warps in _TEAM_WARPS:
            query_bytes = team_warps * _WARP_ROWS * (2 * shape.width + 16)
            room = (target.shared_bytes - query_bytes) // stage_bytes
            if teams := min(_MAX_WARPS // team_warps, room // 2):
                stages = min(_MAX_STAGES, room // teams)
                kernels.append(
                    AttendWide(*shape, teams, team_warps, stages, query_bytes + teams * stages * stage_bytes)
                )
        return kernels

    @property
    def rows(self) -> int:
        return self.team_warps * _WARP_ROWS


def wide_kernels(target: Target, shape: WideShape) -> list[Spec]:
    return [*AttendWide.family(target, shape), MergeSplits(shape.dtype)]


def attend_wide(
    out: Tensor, call: AttendPages | AttendLatents, window: int, scale: float, sinks: Tensor | None = None
) -> None:
    tokens, heads, value_width = out.shape
    check_route_count("q", tokens * heads)
    is_latent = isinstance(call, AttendLatents)
    bias = call.distance_bias if isinstance(call, AttendPages) else None
    key_heads = 1 if is_latent else call.pages.shape[1]
    page_tokens, width = call.pages.shape[-2:]
    target = target_of(out.get_device())
    group = heads // key_heads
    keys = min(window, call.page_table.shape[1] * page_tokens)
    is_small = rules.is_small_attention(target, tokens * key_heads * ceil_div(group, _WARP_ROWS), keys)
    shape = WideShape(out.dtype, width, value_width, page_tokens, is_latent, biased=bias is not None)
    kernels = AttendWide.family(target, shape)
    most_rows = kernels[0 if is_small else -1].rows
    head_blocks = ceil_div(group, most_rows)
    block_heads = ceil_div(group, head_blocks)
    # Tokens in one block share their keys if they are of one request, and else take turns.
    request_tokens = max(1, tokens // max(1, len(call.page_table)))
    block_tokens = min(request_tokens, most_rows // block_heads, _MAX_BLOCK_TOKENS)
    blocks = ceil_div(tokens, block_tokens) * head_blocks
    kernel = next(each for each in kernels if block_tokens * block_heads <= each.rows)
    splits = rules.key_splits(target, blocks * key_heads, keys, blocks_per_sm=1)
    params = WideParams(
        queries=QueriesParams.of(call.q),
        rotated=QueriesParams.of(call.q_rotated) if isinstance(call, AttendLatents) else QueriesParams(),
        pages=PagesParams.of(call),
        requests=call.requests.contiguous(),
        positions=call.positions.contiguous(),
        results=ResultsParams.of(out, sinks, splits),
        tokens=tokens,
        group=group,
        block_tokens=block_tokens,
        block_heads=block_heads,
        window=window,
        scale=scale,
        bias=contiguous(bias),
        distances=0 if bias is None else bias.shape[2],
    )
    chain = Chain(out.get_device())
    threads = 32 * kernel.teams * kernel.team_warps
    chain.launch(kernel, params, (blocks, key_heads, splits), (threads, 1, 1), kernel.shared_bytes)
    merge_splits(chain, out, params.results)
