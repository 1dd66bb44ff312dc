"""`decode_attention`."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..._runtime.chain import Chain
from ..._runtime.params import FloatType, Reads, Writes, float_type
from ..._runtime.spec import Order, Spec
from ..._runtime.target import Target, target_of
from ..._weights.formats import ceil_div
from ...meta.attention import DecodeAttention
from ...meta.registry import on_cuda
from ..tensors import contiguous
from ..tuning import rules
from .heads import CacheParams, HeadSettings, NewTokensParams
from .prepare_attention import PrepareKernel

_TILE = 16  # of keys, and of rows


class ResultsParams(NamedTuple):
    out: Writes
    split_sums: Writes
    split_stats: Writes
    sinks: Reads
    sinks_type: FloatType
    splits: int


class DecodeParams(NamedTuple):
    fresh: NewTokensParams
    cache: CacheParams
    results: ResultsParams
    window: int
    causal: bool
    early: bool
    scale: float


class MergeParams(NamedTuple):
    results: ResultsParams
    heads: int
    quads: int


@dataclass(frozen=True)
class DecodeKernel(Spec):
    source = "attention/decode_attention.cu"
    params = DecodeParams
    dynamic_shared = True

    heads: HeadSettings
    group: int
    row_tiles: int
    warps: int
    stages: int
    shared_bytes: int

    @staticmethod
    def of(target: Target, heads: HeadSettings, group: int, tokens: int, is_small: bool) -> "DecodeKernel":
        """is_small: latency counts and traffic does not, so the rows go to more blocks and the keys to more warps."""
        tile_bytes = _TILE * (2 * heads.width + (16 if heads.width % 64 else 0))
        row_tiles, warps = next((count for count in (1, 2) if group * tokens <= count * _TILE), 4), 4
        if is_small and tokens <= _TILE:
            row_tiles, warps = 1, 8 if (2 * 2 * 8 + 3) * tile_bytes <= target.shared_bytes else 4  # two stages must fit
        stage_bytes, other_bytes = 2 * warps * tile_bytes, (2 * min(row_tiles, 2) + row_tiles) * tile_bytes
        stages = min(rules.attention_stages(stage_bytes), (target.shared_bytes - other_bytes) // stage_bytes)
        return DecodeKernel(heads, group, row_tiles, warps, stages, stages * stage_bytes + other_bytes)

    def order(self, params: DecodeParams) -> Order:
        return Order(early=(params.fresh.positions, params.cache.keys, params.cache.values) if params.early else ())


@dataclass(frozen=True)
class MergeSplits(Spec):
    source = "attention/merge_splits.cu"
    params = MergeParams

    dtype: torch.dtype


def attention_kernels(
    target: Target, heads: HeadSettings, group: int, token_counts: range | tuple[int, ...]
) -> list[Spec]:
    decoding = dict.fromkeys(
        DecodeKernel.of(target, heads, group, tokens, is_small) for tokens in token_counts for is_small in (False, True)
    )
    return [*decoding, MergeSplits(heads.dtype), PrepareKernel(heads)]


@on_cuda
def decode_attention(out: Tensor, call: DecodeAttention) -> None:
    (requests, tokens, heads, width), key_heads, device = out.shape, call.k.shape[2], out.get_device()
    target, group = target_of(device), heads // key_heads
    is_small = rules.is_small_attention(target, requests * key_heads * ceil_div(group * tokens, _TILE), call.reach)
    kernel = DecodeKernel.of(target, HeadSettings.of(call), group, tokens, is_small)
    row_blocks, rows = ceil_div(group * tokens, kernel.row_tiles * _TILE), requests * tokens * heads
    splits = rules.key_splits(target, requests * key_heads * row_blocks, call.reach)
    results = ResultsParams(
        out=out,
        split_sums=out.new_empty(rows, splits, width, dtype=torch.float32) if splits > 1 else None,
        split_stats=out.new_empty(rows, splits, 2, dtype=torch.float32) if splits > 1 else None,
        sinks=contiguous(call.sinks),
        sinks_type=float_type(call.sinks),
        splits=splits,
    )
    fresh, cache = NewTokensParams.of(call), CacheParams.of(call)
    chain = Chain(device, settled=(call.positions, call.key_cache, call.value_cache) if call.settled else ())
    early = chain.is_settled(fresh.positions, cache.keys, cache.values)
    params = DecodeParams(fresh, cache, results, call.reach, causal=call.causal, early=early, scale=call.score_scale)
    chain.launch(
        kernel, params, (requests * key_heads, splits, row_blocks), (32 * kernel.warps, 1, 1), kernel.shared_bytes
    )
    merging = MergeParams(results, heads=heads, quads=width // 4)
    chain.launch(MergeSplits(out.dtype), merging, (rows * (splits > 1), 1, 1), (32, min(16, ceil_div(splits, 4)), 1))
