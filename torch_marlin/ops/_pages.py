"""Attention over keys and values in pages."""

import torch
from torch import Tensor


def paged_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    pages: Tensor,
    page_table: Tensor,
    positions: Tensor,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    *,
    page_scales: Tensor | None = None,
    q_norm: Tensor | None = None,
    k_norm: Tensor | None = None,
    eps: float = 1e-6,
    sinks: Tensor | None = None,
    window: int | None = None,
    scale: float | None = None,
    causal: bool = True,
    settled: bool = False,
) -> Tensor:
    """`decode_attention` over pages: adds up to 32 tokens a request, and returns their attention, shaped as q.

    pages: [pages, key heads, 2, page tokens, width], contiguous, with the keys before the values. A page holds a
        multiple of 16 tokens. They are in q's dtype, or float8_e4m3fn (sm_89 and later).
    page_table: int32 [B, columns]. Position p of a request lies in page page_table[request, p // page tokens].
        Requests may share the pages that they only read. A request that lacks a page which it needs gets NaN. Give
        no more columns than the longest request can need, since their number sets how the keys are split.
    positions: int64 [B], of each request's first new token. A negative one is padding: it stores nothing and gets 0.
    cos, sin: float32 [B, T, angles], for the new tokens themselves.
    page_scales: for FP8 pages, float32 [pages, key heads, 2, page tokens]. Each key and value gets a power of two.
    settled: as in `fused_linear`, for the pages, their table and the positions.
    """
    heads = (cos, sin, page_scales, q_norm, k_norm, eps)
    return torch.ops.marlin.paged_attention.default(
        q, k, v, pages, page_table, positions, *heads, sinks, window, scale, causal, settled
    )


def store_pages(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    pages: Tensor,
    page_table: Tensor,
    requests: Tensor,
    positions: Tensor,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    *,
    page_scales: Tensor | None = None,
    q_norm: Tensor | None = None,
    k_norm: Tensor | None = None,
    eps: float = 1e-6,
) -> tuple[Tensor, Tensor]:
    """The first half of `paged_attention`, for any tokens of any requests. Returns the rotated q and k.

    q: [T, heads, width]; k, v: [T, key heads, width]; cos, sin: [T, angles].
    requests, positions: int64 [T], each token's row of the table and its position. One without a page is not stored.

    On CUDA this and `attend_pages` take heads of up to 512 columns. Above 128 they take no FP8 pages, and no norm over
    all of a token's heads.
    """
    return torch.ops.marlin.store_pages.default(
        q, k, v, pages, page_table, requests, positions, cos, sin, page_scales, q_norm, k_norm, eps
    )


def attend_pages(
    q: Tensor,
    pages: Tensor,
    page_table: Tensor,
    requests: Tensor,
    positions: Tensor,
    *,
    page_scales: Tensor | None = None,
    sinks: Tensor | None = None,
    window: int | None = None,
    scale: float | None = None,
    distance_bias: Tensor | None = None,
) -> Tensor:
    """The second half, after `store_pages`: each token of q [T, heads, width] attends to its request's keys so far.

    It is fastest where a request's tokens follow each other in order. Such a run may get NaN as a whole if one of its
    tokens lacks a page. A token at a negative position is padding, and gets 0.

    distance_bias: [T, heads, D], added to the scaled score of the key that lies 0 to D - 1 positions back. On CUDA it
        takes no FP8 pages.
    """
    return torch.ops.marlin.attend_pages.default(
        q, pages, page_table, requests, positions, page_scales, sinks, window, scale, distance_bias
    )


def store_latents(
    q: Tensor,
    kv: Tensor,
    pages: Tensor,
    page_table: Tensor,
    requests: Tensor,
    positions: Tensor,
    norm_weight: Tensor,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    *,
    eps: float = 1e-6,
    interleaved: bool = False,
) -> Tensor:
    """`store_pages` for latent attention: stores each token's normalized latent and rotated key. Returns the rotated q.

    q: [T, heads, rotated], the queries' columns that turn. kv: [T, rank + rotated]. norm_weight: [rank].
    pages: [pages, page tokens, rank + rotated], contiguous. cos, sin: float32 [T, rotated / 2].
    interleaved: neighbouring columns turn with each other, rather than the two halves.
    """
    return torch.ops.marlin.store_latents.default(
        q, kv, pages, page_table, requests, positions, norm_weight, cos, sin, eps, interleaved
    )


def attend_latents(
    q: Tensor, q_rotated: Tensor, pages: Tensor, page_table: Tensor, requests: Tensor, positions: Tensor, scale: float
) -> Tensor:
    """`attend_pages` after `store_latents`. Returns each head's weighted sum of latents, [T, heads, rank].

    q: [T, heads, rank], the queries times each head's matrix that would expand a latent to its key.
    scale: of the scores, as the model has it for expanded heads.
    """
    return torch.ops.marlin.attend_latents.default(q, q_rotated, pages, page_table, requests, positions, scale)
