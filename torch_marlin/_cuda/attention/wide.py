"""Attention with wide heads, latents or a bias by distance. See csrc/attention/attend_wide.cu."""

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
from ..tensors import contiguous
from ..tuning import rules
from .decode import TILE, MergeSplits, ResultsParams, merge_splits, tile_bytes
from .heads import PagesParams

_TEAM_THREADS = 128
_MAX_ROWS = 2 * TILE
_SCORE_BYTES = 4 * 2 * 32 * 16  # for each tile of rows


class QueriesParams(NamedTuple):
    data: Reads = None
    token_stride: I64 = 0
    head_stride: I64 = 0

    @staticmethod
    def of(heads: Tensor) -> "QueriesParams":
        token, head, column = heads.stride()
        if column != 1 or (2 * (token | head) | heads.data_ptr()) % 4:
            heads = heads.new_empty(heads.shape).copy_(heads)
        return QueriesParams(heads, heads.stride(0) // 2, heads.stride(1) // 2)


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
    row_tiles: int
    stages: int
    shared_bytes: int

    @staticmethod
    def of(target: Target, shape: WideShape, rows: int) -> "AttendWide":
        row_tiles = ceil_div(rows, TILE)
        stage_bytes = tile_bytes(shape.width) * (1 if shape.latent else 2)
        other_bytes = row_tiles * _SCORE_BYTES
        stages = min(rules.attention_stages(stage_bytes), (target.shared_bytes - other_bytes) // stage_bytes)
        return AttendWide(*shape, row_tiles, stages, stages * stage_bytes + other_bytes)


def wide_kernels(target: Target, shape: WideShape) -> list[Spec]:
    return [AttendWide.of(target, shape, _MAX_ROWS), AttendWide.of(target, shape, TILE), MergeSplits(shape.dtype)]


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
    head_blocks = ceil_div(group, _MAX_ROWS)
    block_heads = ceil_div(group, head_blocks)
    block_tokens = rules.wide_block_tokens(target, tokens * key_heads * head_blocks, _MAX_ROWS // block_heads)
    blocks = ceil_div(tokens, block_tokens) * head_blocks
    splits = rules.key_splits(target, blocks * key_heads, min(window, call.page_table.shape[1] * page_tokens))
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
    shape = WideShape(out.dtype, width, value_width, page_tokens, is_latent, biased=bias is not None)
    kernel = AttendWide.of(target, shape, block_tokens * block_heads)
    chain = Chain(out.get_device())
    chain.launch(
        kernel, params, (blocks, key_heads, splits), (_TEAM_THREADS * kernel.row_tiles, 1, 1), kernel.shared_bytes
    )
    merge_splits(chain, out, params.results)
