"""What `decode_attention` and `paged_attention` share. See csrc/attention/decode.cuh."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._runtime.chain import Chain
from ..._runtime.params import FloatType, Pointer, Reads, Writes, float_type
from ..._runtime.spec import Order, Spec
from ..._runtime.target import Target, target_of
from ..._weights.formats import ceil_div
from ...meta.attention import DecodeAttention, score_scale, window_of
from ...meta.pages import PagedAttention
from ..tensors import contiguous
from ..tuning import rules
from .heads import HeadSettings, NewTokensParams, PagesParams, RingParams

TILE = 16  # of keys, and of rows


def tile_bytes(width: int) -> int:
    """Those of a `HeadTile`."""
    return TILE * (2 * width + (16 if width % 64 else 0))


class ResultsParams(NamedTuple):
    out: Writes
    split_sums: Writes
    split_stats: Writes
    sinks: Reads
    sinks_type: FloatType
    splits: int

    @staticmethod
    def of(out: Tensor, sinks: Tensor | None, splits: int = 1) -> "ResultsParams":
        split_sums = None
        split_stats = None
        if splits > 1:
            rows = out.shape[:-1].numel()
            split_sums = out.new_empty(rows, splits, out.shape[-1], dtype=torch.float32)
            split_stats = out.new_empty(rows, splits, 2, dtype=torch.float32)
        return ResultsParams(out, split_sums, split_stats, contiguous(sinks), float_type(sinks), splits)


class MergeParams(NamedTuple):
    results: ResultsParams
    heads: int
    quads: int


@dataclass(frozen=True)
class MergeSplits(Spec):
    source = "attention/merge_splits.cu"
    params = MergeParams

    dtype: torch.dtype


def merge_splits(chain: Chain, out: Tensor, results: ResultsParams) -> None:
    """out: [..., heads, width]."""
    heads, width = out.shape[-2:]
    grid = (out.shape[:-1].numel() if results.splits > 1 else 0, ceil_div(width, 128), 1)
    params = MergeParams(results, heads=heads, quads=width // 4)
    chain.launch(MergeSplits(out.dtype), params, grid, (32, min(16, ceil_div(results.splits, 8)), 1))


@dataclass(frozen=True)
class DecodeKernel(Spec):
    """A subclass for each kind of cache names the source and the parameters, and may add settings."""

    dynamic_shared = True

    heads: HeadSettings
    group: int
    row_tiles: int
    warps: int
    stages: int
    shared_bytes: int
    narrow: bool  # see csrc/attention/narrow_tiles.cuh

    @classmethod
    def of(
        cls, target: Target, heads: HeadSettings, group: int, tokens: int, is_small: bool, *more: Any
    ) -> "DecodeKernel":
        """is_small: latency counts and traffic does not, so the rows go to more blocks and the keys to more warps."""
        tile = tile_bytes(heads.width)
        row_tiles = next((count for count in (1, 2) if group * tokens <= count * TILE), 4)
        warps = 4
        if is_small and tokens <= TILE:
            row_tiles = 1
            warps = 8 if (2 * 2 * 8 + 3) * tile <= target.shared_bytes else 4  # two stages must fit
        stage_bytes = 2 * warps * tile
        other_bytes = (2 * min(row_tiles, 2) + row_tiles) * tile
        stages = min(rules.attention_stages(stage_bytes), (target.shared_bytes - other_bytes) // stage_bytes)
        narrow = group * tokens <= TILE // 2
        return cls(heads, group, row_tiles, warps, stages, stages * stage_bytes + other_bytes, narrow, *more)

    @classmethod
    def family(
        cls, target: Target, heads: HeadSettings, group: int, token_counts: Iterable[int], *more: Any
    ) -> list[Spec]:
        kernels = (cls.of(target, heads, group, n, is_small, *more) for n in token_counts for is_small in (False, True))
        return [*dict.fromkeys(kernels), MergeSplits(heads.dtype)]

    def order(self, params: Any) -> Order:
        return Order(early=(params.fresh.positions, *params.cache.memory) if params.early else ())

    @classmethod
    def run(
        cls,
        out: Tensor,
        call: DecodeAttention | PagedAttention,
        cache: RingParams | PagesParams,
        settled: Iterable[Pointer],
        reach: int,
        *more: Any,
    ) -> None:
        """settled: the caller's own tensors of the cache. reach: the most keys that a token sees."""
        requests, tokens, heads, _ = out.shape
        key_heads = call.k.shape[2]
        group = heads // key_heads
        target = target_of(out.get_device())
        is_small = rules.is_small_attention(target, requests * key_heads * ceil_div(group * tokens, TILE), reach)
        kernel = cls.of(target, HeadSettings.of(call), group, tokens, is_small, *more)
        row_blocks = ceil_div(group * tokens, kernel.row_tiles * TILE)
        splits = rules.key_splits(target, requests * key_heads * row_blocks, reach)
        results = ResultsParams.of(out, call.sinks, splits)
        fresh = NewTokensParams.of(call)
        chain = Chain(out.get_device(), settled=(call.positions, *settled) if call.settled else ())
        early = chain.is_settled(fresh.positions, *cache.memory)
        params = cls.params(fresh, cache, results, window_of(call), call.causal, early, score_scale(call))
        grid = (requests * key_heads, splits, row_blocks)
        chain.launch(kernel, params, grid, (32 * kernel.warps, 1, 1), kernel.shared_bytes)
        merge_splits(chain, out, results)
